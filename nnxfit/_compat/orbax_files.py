"""The files of an orbax directory. If orbax changes them, reading each save back shows it."""

import re
from pathlib import Path

TREE = "_METADATA"  # describes the arrays
# Each of these shows that orbax wrote a folder, even if the rest of it is lost.
SIGNS = ("_METADATA", "default/_METADATA", "_CHECKPOINT_METADATA", "orbax.checkpoint", "manifest.ocdbt", "_sharding")
DESCRIPTIONS = ("_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt")  # of the whole checkpoint
WRITTEN = re.compile(
    r"_(CHECKPOINT_)?METADATA|commit_success\.txt|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
    r"|[^/]+/(\.zarray|\d+(\.\d+)*)"
)


def array_file(keys: tuple[str, ...], chunk: tuple[int, ...] | None = None) -> str:
    """The file of an array's chunk, or the one that describes the array."""
    return f"{'.'.join(keys)}/{'.zarray' if chunk is None else '.'.join(map(str, chunk)) or 0}"


def mark_complete(folder: Path) -> None:
    """orbax's readers need the first file in a bucket, and warn without the second. Its own would hold a path."""
    (folder / "commit_success.txt").touch()
    (folder / "_CHECKPOINT_METADATA").write_text("{}")


def is_marked_by_us(folder: Path) -> bool:
    """Whether `mark_complete` has finished this folder, and not orbax."""
    file = folder / "_CHECKPOINT_METADATA"
    return file.is_file() and file.stat().st_size == len("{}")
