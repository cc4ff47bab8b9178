"""One checkpoint: an orbax directory with a manifest, which appears whole or not at all."""

import json
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from nnxfit._base import devices, files, graph
from nnxfit._base.files import DamagedError, Row
from nnxfit._base.types import Json
from nnxfit._checkpoint import storage
from nnxfit._checkpoint.storage import Types
from nnxfit._compat import orbax_files

VERSION = 1
MANIFEST = "nnxfit.json"
HISTORY = "metrics.jsonl"
KINDS = ("step", "resume", "best")

_SET_ASIDE = re.compile(rf"\.(({'|'.join(KINDS)})-\d+)\.(replaced|removed)")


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


def write(
    folder: Path, arrays: dict[graph.KeyPath, np.ndarray], about: dict[str, Json], history: list[Row] | None = None
) -> None:
    """Writes under a hidden name, checks that it opens, syncs, and renames. An earlier one goes only after that."""
    folder = folder.resolve()
    storage.check_path(folder)
    workspace = files.draft_beside(folder)
    draft = workspace / "checkpoint"
    stored = {path: array for path, array in arrays.items() if array.size}  # orbax refuses empty ones
    try:
        workspace.mkdir()
        storage.write_arrays(draft, stored)
        if history is not None:
            (draft / HISTORY).write_text(files.format_rows(history), newline="")
        manifest = {
            "format": VERSION,
            **about,
            "arrays": [[path, array.shape, array.dtype.name] for path, array in arrays.items()],
            "files": {name: _checksum(draft / name) for name in _files_in(draft)},
        }
        manifest = json.loads(files.format_json(manifest, MANIFEST))  # as a reader will see it
        (draft / MANIFEST).write_text(files.format_json({"checksum": _json_checksum(manifest), **manifest}, MANIFEST))

        draft = draft.rename(workspace / folder.name)  # so that the check meets every character of the final path
        SavedCheckpoint(draft)
        if stored:
            storage.require_readable(draft, stored)
        for path in [*draft.rglob("*"), draft]:
            files.sync(path)
        recover(folder)
        if folder.exists():
            folder.rename(_aside(folder, "replaced"))
        draft.rename(folder)
        files.sync(folder.parent)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)
        recover(folder)


def remove(folder: Path) -> None:
    """Hides a checkpoint before deleting it, so that half of one is never found. The user's files stay."""
    if not folder.is_symlink():  # nnxfit makes no links
        recover(folder)
        folder.rename(_aside(folder, "removed"))
        recover(folder)


def recover(folder: Path) -> None:
    """Finishes or undoes a replacement or a removal of `folder` that was cut short."""
    with suppress(FileNotFoundError):  # a reader in another process may be doing the same
        if os.path.isdir(replaced := _aside(folder, "replaced")):
            if (folder / MANIFEST).is_file():
                _delete(replaced, folder)
            else:
                replaced.rename(folder)
        if os.path.isdir(removed := _aside(folder, "removed")):
            _delete(removed, folder)


def tidy(run_folder: Path) -> None:
    """Clears up after a writer that was killed. The caller holds the run's lock."""
    for path in list(run_folder.iterdir()):
        if found := _SET_ASIDE.fullmatch(path.name):
            recover(run_folder / found[1])
        elif files.DRAFT_NAME.fullmatch(path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or orbax_files.holds_a_tree(folder)


class SavedCheckpoint:
    """A checkpoint of ours, opened for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MANIFEST).is_file():
            raise self._damaged(f"{MANIFEST} is missing")
        self.about = files.read_json(folder / MANIFEST)
        checksum = self.about.pop("checksum", None)  # the first release wrote none
        intact = checksum is None or checksum == _json_checksum(self.about)
        try:
            require_version(self.about, folder / MANIFEST)
        except NewerFormatError as error:
            raise (
                error if intact else DamagedError(f"{error} It also fails its checksum, so it may be damaged.")
            ) from None
        try:
            self.types: Types = {
                tuple(path): (tuple(shape), jnp.dtype(dtype)) for path, shape, dtype in self.about["arrays"]
            }
            self._files = {folder / name: list(sums) for name, sums in self.about["files"].items()}
            self.step = int(self.about["step"])
            self.has_optimizer = self.about["kind"] == "resume"
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise self._damaged(f"{MANIFEST} is incomplete ({error!r})") from None
        for path in self._files:
            if ".." in path.parts or not path.is_relative_to(folder):
                raise self._damaged(f"{path.name} is missing from the folder")
        if not intact:
            raise self._damaged(f"{MANIFEST} has changed since it was written")

    def verify(self) -> None:
        """orbax does not notice every changed byte, so each file is checked against the manifest."""
        for path, expected in self._files.items():
            if not path.is_file():
                raise self._damaged(f"{path.name} is missing")
            if (found := _checksum(path)) != expected:
                problem = "is truncated" if found[:1] < expected[:1] else "has changed since it was written"
                raise self._damaged(f"{path.name} {problem}")

    def read(self, wanted: storage.Wanted) -> storage.Loaded:
        self.verify()
        stored = {path: sharding for path, sharding in wanted.items() if 0 not in self.types[path][0]}
        arrays = storage.Reader(self.folder, escaped=True).read(stored) if stored else {}
        for path in wanted.keys() - stored.keys():
            empty, sharding = np.zeros(*self.types[path]), wanted[path]
            arrays[path] = devices.place([empty], [sharding])[0] if sharding else empty
        return arrays

    def history(self) -> list[Row]:
        return files.read_rows(self.folder / HISTORY)

    def _damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"Checkpoint {self.folder} is damaged: {problem}. Restore it from a copy.")


def _aside(folder: Path, why: str) -> Path:
    return folder.with_name(f".{folder.name}.{why}")


def _delete(aside: Path, folder: Path) -> None:
    """Moves the user's files from a checkpoint that was set aside back to `folder`, and only then deletes it."""
    try:
        ours = set(SavedCheckpoint(aside).about["files"])
    except (DamagedError, NewerFormatError):  # then only the names that we always use are known to be ours
        ours = set(filter(orbax_files.WRITTEN.fullmatch, _files_in(aside))) if is_checkpoint(aside) else set()
        if ours and re.fullmatch(r"(step|resume)-\d+", folder.name):
            ours.add(HISTORY)
    own_files = {aside / name for name in (*ours, MANIFEST)}
    own_folders = {parent for file in own_files for parent in file.parents}
    own_folders |= {aside / path.relative_to(folder) for path in folder.glob("**/")}  # these are merged
    for path in _others(aside, own_files, own_folders):
        target = place = folder / path.relative_to(aside)
        while os.path.lexists(target):
            target = target.with_name(f"{target.name}.kept")
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        files.sync(target.parent)
        if target != place:
            warnings.warn(
                f"The new checkpoint needs the name {place}, so what was there is now {target}.", stacklevel=1
            )
    shutil.rmtree(aside.rename(files.draft_beside(aside)), ignore_errors=True)


def _others(folder: Path, own_files: set[Path], own_folders: set[Path]) -> Iterator[Path]:
    for path in list(folder.iterdir()):
        if path in own_folders and path.is_dir() and not path.is_symlink():
            yield from _others(path, own_files, own_folders)
        elif path not in own_files or path.is_dir():
            yield path


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _json_checksum(content: dict[str, Json]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _checksum(path: Path) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return [size, crc]
