"""The files of an orbax directory. If orbax changes them, reading each save back shows it."""

import re
from pathlib import Path

# Each of these shows that orbax wrote a folder, even if the rest of it is lost.
SIGNS = ("_METADATA", "default/_METADATA", "_CHECKPOINT_METADATA", "orbax.checkpoint", "manifest.ocdbt", "_sharding")
WRITTEN = re.compile(
    r"_(CHECKPOINT_)?METADATA|commit_success\.txt|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
)


def holds_a_tree(folder: Path) -> bool:
    return (folder / "_METADATA").is_file()


def mark_complete(folder: Path) -> None:
    """orbax's readers need the first file in a bucket, and warn without the second. Its own would hold a path."""
    (folder / "commit_success.txt").touch()
    (folder / "_CHECKPOINT_METADATA").write_text("{}")
