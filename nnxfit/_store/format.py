"""One checkpoint: an orbax directory with a manifest, and reading it."""

import hashlib
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base import buckets, devices, files
from nnxfit._base.files import VERSION, DamagedError, NewerFormatError, Row, require_version
from nnxfit._base.graph import KeyPath, Loaded, Types, Wanted
from nnxfit._base.threads import FILES_AT_ONCE, in_parallel
from nnxfit._compat import orbax_files
from nnxfit._store import storage
from nnxfit._store.runs import HISTORY, MANIFEST, is_intact, manifest_checksum
from nnxfit._store.shards import Grid
from nnxfit._types import Json

FROZEN = "frozen"  # in a bucket, the folder of a run that holds the chunks that its checkpoints share


class Checksum(NamedTuple):
    size: int
    digest: str | int  # SHA-256, or in format 1 CRC-32


def manifest_text(content: dict[str, Json]) -> str:
    content = json.loads(files.format_json({"format": VERSION, **content}, MANIFEST))  # as a reader will see it
    return files.format_json({"checksum": manifest_checksum(content), **content}, MANIFEST)


def checksum_of(file: Path) -> Checksum:
    with file.open("rb") as opened:
        return Checksum(file.stat().st_size, hashlib.file_digest(opened, "sha256").hexdigest())


class SavedCheckpoint:
    """A checkpoint of ours, opened for reading.

    Attributes:
        files: every file but the manifest, by its name in the orbax directory.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not files.is_file(folder / MANIFEST):
            raise self._damaged(f"{MANIFEST} is missing")
        self.about = about = files.read_json(folder / MANIFEST)
        intact, checksum = is_intact(about), about.pop("checksum", None)
        try:
            require_version(about, folder / MANIFEST)
        except NewerFormatError as error:
            if intact or checksum is None:
                raise
            raise DamagedError(f"{error} It also fails its checksum, so it may be damaged.") from None
        try:
            arrays = {tuple(path): rest for path, *rest in about["arrays"]}
            self.types: Types = {path: (tuple(shape), jnp.dtype(dtype)) for path, (shape, dtype, *_) in arrays.items()}
            self._grids = {
                path: Grid(shape=tuple(rest[0]), chunk_shape=tuple(rest[2]))
                for path, rest in arrays.items()
                if rest[2:]
            }
            self.files = {name: Checksum(*sums) for name, sums in about["files"].items()}
            self._prefix, self.frozen = str(about.get("prefix", "")), set(about.get("frozen", ()))
            self.step, self.has_optimizer = int(about["step"]), about["kind"] == "resume"
            places = [self._prefix, *self.files, *(str(self.files[name].digest) for name in self.frozen)]
            outside = [place for place in map(PurePosixPath, places) if place.is_absolute() or ".." in place.parts]
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise self._damaged(f"{MANIFEST} is incomplete ({error!r})") from None
        if outside:
            raise self._damaged(f"{outside[0].name} is missing from the folder")
        if not intact:
            raise self._damaged(f"{MANIFEST} has changed since it was written")

    def location(self, name: str) -> Path:
        if name in self.frozen:
            return self.folder.parent / FROZEN / str(self.files[name].digest)
        return self.folder / self.name_in_folder(name)

    def own_files(self) -> list[str]:
        """The files that lie in the checkpoint's folder, but for the manifest, by their names below it."""
        return [self.name_in_folder(name) for name in self.files if name not in self.frozen]

    def name_in_folder(self, name: str) -> str:
        return str(PurePosixPath(self._prefix, name))

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Checks all files, or a part of them."""
        names = list(self.files)[part::parts]
        for start in range(0, len(names), 8 * FILES_AT_ONCE):
            with self._checked(names[start : start + 8 * FILES_AT_ONCE]):
                pass

    def read(self, wanted: Wanted) -> Loaded:
        """Each wanted array with its sharding, or in NumPy. Only the chunks that this process needs are touched."""
        stored = {path: sharding for path, sharding in wanted.items() if 0 not in self.types[path][0]}
        arrays = self._read_format_1(stored) if self.about["format"] == 1 else dict(self._read(stored))
        for path in wanted.keys() - stored.keys():
            empty, sharding = np.zeros(*self.types[path]), wanted[path]
            arrays[path] = devices.place([empty], [sharding])[0] if sharding else empty
        return arrays

    def history(self) -> list[Row]:
        with self._checked([HISTORY]) as folder:
            return files.read_rows(folder / HISTORY)

    def _read_format_1(self, wanted: Wanted) -> Loaded:
        with self._checked(self.files) as folder:
            return storage.OrbaxFolder(folder, escaped=True).read(wanted) if wanted else {}

    def _read(self, wanted: Wanted) -> Iterator[tuple[KeyPath, np.ndarray | jax.Array]]:
        keys = storage.stored_keys(self.types)
        for group in storage.in_groups(wanted, self.types):
            names = list(orbax_files.DESCRIPTIONS)
            for path, sharding in group.items():
                chunks = [None, *self._grids[path].chunks_for(sharding)]
                names += [orbax_files.array_file(keys[path], chunk) for chunk in chunks]
            with self._checked(names) as folder:
                arrays = storage.read_arrays(folder, {keys[path]: sharding for path, sharding in group.items()})
            yield from ((path, arrays[keys[path]]) for path in group)

    @contextmanager
    def _checked(self, names: Iterable[str]) -> Iterator[Path]:
        """A local folder that holds these files. orbax does not notice a changed byte, so each is checked."""
        if not (files.in_bucket(self.folder) or self._prefix or self.frozen):
            in_parallel(lambda name: self._check(name, self.folder / name), names)
            yield self.folder
            return
        with tempfile.TemporaryDirectory(prefix="nnxfit-") as copy:
            in_parallel(lambda name: self._check(name, self._fetch(name, Path(copy))), names)
            yield Path(copy)

    def _fetch(self, name: str, folder: Path) -> Path:
        source, file = self.location(name), folder / name
        if name in self.files:
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                buckets.download(source, file) if files.in_bucket(source) else shutil.copyfile(source, file)
            except FileNotFoundError:
                hint = f". It lies in the folder {FROZEN} of its run, so copy the whole run" * (name in self.frozen)
                raise self._damaged(f"{name} is missing{hint}") from None
        return file

    def _check(self, name: str, file: Path) -> None:
        if name not in self.files or not file.is_file():
            raise self._damaged(f"{name} is missing")
        expected = self.files[name]
        if (size := file.stat().st_size) < expected.size:
            raise self._damaged(f"{name} is truncated")
        if size > expected.size or (_crc(file) if self.about["format"] == 1 else checksum_of(file)) != expected:
            raise self._damaged(f"{name} has changed since it was written")

    def _damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"Checkpoint {self.folder} is damaged: {problem}. Restore it from a copy.")


def _crc(path: Path) -> Checksum:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return Checksum(size, crc)
