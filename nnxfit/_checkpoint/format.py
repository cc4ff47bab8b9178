"""One checkpoint: an orbax directory with a manifest, which appears whole or not at all."""

import json
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from nnxfit._base import devices, files, graph
from nnxfit._base.files import DamagedError, Row
from nnxfit._checkpoint import storage

VERSION = 1
MANIFEST = "nnxfit.json"
HISTORY = "metrics.jsonl"

Types = dict[graph.Path, tuple[tuple[int, ...], np.dtype]]


class NewerFormatError(ValueError):
    """A later release wrote this."""


def require_version(content: dict[str, Any], path: Path) -> None:
    version = content.get("format")
    if not isinstance(version, int) or version < 1:
        raise DamagedError(f"{path} is damaged: it names no format version.")
    if version > VERSION:
        raise NewerFormatError(
            f"{path} has format {version}, and this release reads up to format {VERSION}. Upgrade nnxfit."
        )


def write(
    folder: Path, arrays: dict[graph.Path, np.ndarray], about: dict[str, Any], history: list[Row] | None = None
) -> None:
    """Writes under a hidden name, syncs, and renames. An earlier `folder` goes only after that."""
    workspace = folder.with_name(f".{uuid.uuid4().hex}.partial")
    draft = workspace / "checkpoint"
    try:
        workspace.mkdir()
        storage.write_arrays(draft, {path: a for path, a in arrays.items() if a.size})  # orbax refuses empty ones
        if history is not None:
            (draft / HISTORY).write_text(files.format_rows(history))
        for marker in draft.rglob("commit_success.txt"):  # orbax notes the absolute path, and people share models
            marker.write_text("Checkpoint commit was successful\n")
        written = sorted(path for path in draft.rglob("*") if path.is_file())
        manifest = {
            "format": VERSION,
            **about,
            "arrays": [[path, array.shape, array.dtype.name] for path, array in arrays.items()],
            "files": {path.relative_to(draft).as_posix(): _checksum(path) for path in written},
        }
        (draft / MANIFEST).write_text(json.dumps(manifest))
        for path in [*draft.rglob("*"), draft]:
            files.sync(path)
        recover(folder)
        if folder.exists():
            folder.rename(_set_aside(folder))
        draft.rename(folder)
        files.sync(folder.parent)
    finally:
        recover(folder)
        shutil.rmtree(workspace, ignore_errors=True)


def recover(folder: Path) -> None:
    """Finishes or undoes a replacement of `folder` that was cut short between its two renames."""
    if (earlier := _set_aside(folder)).exists():
        if folder.exists():
            remove(earlier)
        else:
            earlier.rename(folder)


def remove(folder: Path) -> None:
    """Hides a checkpoint before deleting it, so that half of one is never found."""
    shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}.partial")), ignore_errors=True)


def tidy(run_folder: Path) -> None:
    """Clears up after a writer that was killed. The caller holds the run's lock."""
    for earlier in run_folder.glob(".*.replaced"):
        recover(earlier.with_name(earlier.name[1:].removesuffix(".replaced")))
    for leftover in run_folder.glob(".*.partial"):
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or storage.is_orbax(folder)


class Checkpoint:
    """A checkpoint of ours, opened for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MANIFEST).is_file():
            raise DamagedError(f"Checkpoint {folder} is damaged: {MANIFEST} is missing.")
        self.about = files.read_json(folder / MANIFEST)
        require_version(self.about, folder / MANIFEST)
        try:
            self.types: Types = {
                tuple(path): (tuple(shape), jnp.dtype(dtype)) for path, shape, dtype in self.about["arrays"]
            }
            self._files = {folder / name: list(sums) for name, sums in self.about["files"].items()}
            self.step = int(self.about["step"])
            self.has_optimizer = self.about["kind"] == "resume"
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DamagedError(f"Checkpoint {folder} is damaged: {MANIFEST} is incomplete ({error!r}).") from None

    def verify(self) -> None:
        """orbax does not notice every changed byte, so each file is checked against the manifest."""
        for path, expected in self._files.items():
            if ".." in path.parts or not path.is_relative_to(self.folder) or not path.is_file():
                problem = "is missing"
            elif (found := _checksum(path)) != expected:
                problem = "is truncated" if found[:1] < expected[:1] else "has changed since it was written"
            else:
                continue
            raise DamagedError(f"Checkpoint {self.folder} is damaged: {path.name} {problem}. Restore it from a copy.")

    def read(self, wanted: dict[graph.Path, Sharding | None]) -> dict[graph.Path, Any]:
        self.verify()
        stored = {path: sharding for path, sharding in wanted.items() if 0 not in self.types[path][0]}
        arrays = storage.Reader(self.folder).read(stored) if stored else {}
        for path in wanted.keys() - stored.keys():
            empty, sharding = np.zeros(*self.types[path]), wanted[path]
            arrays[path] = devices.place([empty], [sharding])[0] if sharding else empty
        return arrays

    def history(self) -> list[Row]:
        return files.read_rows(self.folder / HISTORY)


def _set_aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def _checksum(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return [size, crc]


SavedCheckpoint = Checkpoint
