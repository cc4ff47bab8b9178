"""Checkpoints in a bucket, which has no renames and no links. Writing the manifest commits one.

Before files are added or deleted, a journal in the checkpoint's folder names them. After that work, or after a kill,
those that the manifest does not list are deleted. So nothing is left behind, and no file of the user's is touched.
"""

import tempfile
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from nnxfit._base import buckets, files
from nnxfit._base.files import DamagedError
from nnxfit._base.threads import in_parallel
from nnxfit._store import format
from nnxfit._store.format import FROZEN, Checksum, SavedCheckpoint
from nnxfit._store.runs import MANIFEST, is_checkpoint, is_of_a_run
from nnxfit._types import Json

JOURNAL = ".unfinished.json"


def begin(folder: Path, names: list[str]) -> str:
    """Returns the subfolder to write in, which is "" unless some of the new files' names are already taken."""
    recover(folder)
    prefix = "" if buckets.sizes_under(folder).keys().isdisjoint([MANIFEST, *names]) else uuid.uuid4().hex
    _note(folder, [*(str(PurePosixPath(prefix, name)) for name in names), *_own_files(folder)])
    return prefix


class Draft:
    """orbax cannot write to every kind of bucket, so each process writes to its local disk and uploads that."""

    def __init__(self, folder: Path, prefix: str, earlier: Callable[[], list[SavedCheckpoint]], step: int) -> None:
        self._folder, self._prefix, self._earlier, self._step = folder, prefix, earlier, step
        self._staging = tempfile.TemporaryDirectory(prefix="nnxfit-")
        self.local = Path(self._staging.name)
        self._frozen: list[str] = []

    def share(self, name: str, checksum: Checksum, *, is_frozen: bool) -> bool:
        """Stores an unchanged chunk in the run's shared folder. Returns whether it is there already."""
        if not is_frozen and checksum not in self._at_earlier_steps:
            return False
        self._frozen.append(name)
        return self._in_the_run.get(str(checksum.digest)) == checksum.size

    def store(self, written: Mapping[str, Checksum]) -> list[str]:
        """Uploads this process's new files, and returns the names of its chunks in the run's shared folder."""
        places = {name: self._folder / str(PurePosixPath(self._prefix, name)) for name in written}
        places |= {n: self._folder.parent / FROZEN / str(written[n].digest) for n in self._frozen if n in written}
        sources = {place: self.local / name for name, place in places.items()}
        in_parallel(lambda place: buckets.upload(sources[place], place), sources)
        return self._frozen

    def commit(self, manifest: dict[str, Json]) -> None:
        text = format.manifest_text(manifest | ({"prefix": self._prefix} if self._prefix else {}))
        (self.local / MANIFEST).write_text(text)
        checkpoint, own = SavedCheckpoint(self.local), buckets.sizes_under(self._folder)
        shared = buckets.sizes_under(self._folder.parent / FROZEN) if checkpoint.frozen else {}
        for name, (size, digest) in checkpoint.files.items():
            found = shared.get(str(digest)) if name in checkpoint.frozen else own.get(_below(checkpoint, name))
            if found != size:
                raise OSError(f"{name} did not arrive in {self._folder}.")
        files.write_atomically(self._folder / MANIFEST, text)
        recover(self._folder)

    def close(self) -> None:
        """Deletes the local files. Uploads of a failed write stay in the journal, since the server may be down."""
        self._staging.cleanup()

    @cached_property
    def _at_earlier_steps(self) -> set[Checksum]:
        return {file for each in self._earlier() if each.step < self._step for file in each.files.values()}

    @cached_property
    def _in_the_run(self) -> dict[str, int]:
        return buckets.sizes_under(self._folder.parent / FROZEN)


def remove(folder: Path) -> None:
    recover(folder)
    _note(folder, _own_files(folder))
    frozen = _frozen_digests(folder)
    buckets.delete(folder / MANIFEST)
    recover(folder)
    _delete_unused(folder.parent, frozen or set())


def tidy(run_folder: Path) -> None:
    for name in filter(is_of_a_run, files.names_in(run_folder)):
        recover(run_folder / name)
    _delete_unused(run_folder, set(buckets.sizes_under(run_folder / FROZEN)))


def _delete_unused(run_folder: Path, digests: set[str]) -> None:
    for name in filter(is_of_a_run, files.names_in(run_folder) if digests else ()):
        if digests and is_checkpoint(run_folder / name):
            used = _frozen_digests(run_folder / name)
            digests = set() if used is None else digests - used
    in_parallel(buckets.delete, [run_folder / FROZEN / digest for digest in digests])


def _frozen_digests(folder: Path) -> set[str] | None:
    """The digests of the shared chunks that a checkpoint uses, or None if its manifest is damaged."""
    with suppress(DamagedError):
        checkpoint = SavedCheckpoint(folder)
        return {str(checkpoint.files[name].digest) for name in checkpoint.frozen}
    return None


def _note(folder: Path, names: list[str]) -> None:
    files.write_atomically(folder / JOURNAL, files.format_json({"files": names}, JOURNAL))


def recover(folder: Path) -> None:
    if files.is_file(folder / JOURNAL):
        noted = set(files.read_json(folder / JOURNAL).get("files", ())) & buckets.sizes_under(folder).keys()
        in_parallel(buckets.delete, [folder / name for name in noted - set(_own_files(folder))])
        buckets.delete(folder / JOURNAL)


def _own_files(folder: Path) -> list[str]:
    """What the manifest lists in this folder. If it is missing or damaged, nothing is known to be ours."""
    with suppress(DamagedError):
        checkpoint = SavedCheckpoint(folder)
        return [_below(checkpoint, name) for name in checkpoint.files if name not in checkpoint.frozen]
    return []


def _below(checkpoint: SavedCheckpoint, name: str) -> str:
    return str(PurePosixPath(checkpoint.about.get("prefix", ""), name))
