"""The format's version and the names of its files. Reading a run's record needs these, and must not import JAX."""

import re
from pathlib import Path

from nnxfit._base import files
from nnxfit._base.files import DamagedError
from nnxfit._base.types import Json
from nnxfit._compat import orbax_files

VERSION = 2
MANIFEST = "nnxfit.json"
HISTORY = "metrics.jsonl"
KINDS = ("step", "resume", "best")


class NewerFormatError(ValueError):
    """A later release wrote this."""


def require_version(content: dict[str, Json], path: Path) -> None:
    version = content.get("format")
    if not isinstance(version, int) or version < 1:
        raise DamagedError(f"{path} is damaged: it names no format version.")
    if version > VERSION:
        raise NewerFormatError(
            f"{path} has format {version}, and this release reads up to format {VERSION}. Upgrade nnxfit."
        )


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder in a run is a checkpoint, even a damaged one. In a bucket, it must have its manifest."""
    return files.is_file(folder / MANIFEST) or (not files.in_bucket(folder) and orbax_files.holds_a_tree(folder))


def is_of_a_run(name: str, *kinds: str) -> bool:
    """Whether this is the name of a run's checkpoint, of one of these kinds or of any."""
    return bool(re.fullmatch(rf"({'|'.join(kinds or KINDS)})-\d+", name))
