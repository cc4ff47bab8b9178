"""Checkpoints in a bucket, which has no renames and no links. Writing the manifest commits one.

Before files are added or deleted, a journal in the checkpoint's folder names them. After that work, or after a kill,
those that the manifest does not list are deleted. So nothing is left behind, and no file of the user's is touched.

A run that was copied to a disk brings its journals and shared chunks along, so `recover` and `delete_unused_chunks`
work there too.
"""

import re
import tempfile
import time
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
from nnxfit._store.runs import JOURNAL, KINDS, MANIFEST, is_checkpoint, is_of_a_run
from nnxfit._types import Json

SET_ASIDE = re.compile(rf"\.(({'|'.join(KINDS)})-\d+)\.(replaced|removed)")  # by a writer on a disk
_SECONDS_BETWEEN_GUARDS = 1.0  # far less than a takeover needs
_DIGEST = re.compile(r"[0-9a-f]{64}")


def begin(folder: Path, names: list[str]) -> str:
    """Returns the subfolder to write in, which is "" unless some of the new files' names are already taken."""
    recover(folder)
    prefix = "" if buckets.sizes_under(folder).keys().isdisjoint([MANIFEST, *names]) else uuid.uuid4().hex
    _note(folder, [*(str(PurePosixPath(prefix, name)) for name in names), *_own_files(folder)])
    return prefix


class BucketDraft:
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

    def store(self, written: Mapping[str, Checksum], guard: Callable[[], None]) -> list[str]:
        """Uploads this process's new files, and returns the names of its chunks in the run's shared folder."""
        places = {name: self._folder / str(PurePosixPath(self._prefix, name)) for name in written}
        places |= {n: self._folder.parent / FROZEN / str(written[n].digest) for n in self._frozen if n in written}
        sources = {place: self.local / name for name, place in places.items()}
        guarded_at = 0.0

        def upload(place: Path) -> None:
            # A job that has taken the run over may have a checkpoint of this name.
            nonlocal guarded_at
            if abs((now := time.time()) - guarded_at) > _SECONDS_BETWEEN_GUARDS:  # this clock runs during a suspend
                guard()
                guarded_at = now
            buckets.upload(sources[place], place)

        in_parallel(upload, sources)
        return self._frozen

    def commit(self, manifest: dict[str, Json], guard: Callable[[], None]) -> None:
        text = format.manifest_text(manifest | ({"prefix": self._prefix} if self._prefix else {}))
        (self.local / MANIFEST).write_text(text)
        checkpoint, own = SavedCheckpoint(self.local), buckets.sizes_under(self._folder)
        shared = buckets.sizes_under(self._folder.parent / FROZEN) if checkpoint.frozen else {}
        guard()
        for name, (size, digest) in checkpoint.files.items():
            found = shared.get(str(digest)) if name in checkpoint.frozen else own.get(checkpoint.name_in_folder(name))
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
    delete_unused_chunks(folder.parent, frozen or set())


def tidy(run_folder: Path) -> None:
    for name in files.names_in(run_folder):
        if is_of_a_run(name):
            recover(run_folder / name)
        elif files.DRAFT_NAME.fullmatch(name):  # this and the next are left by a run that was killed on a disk
            files.delete_under(run_folder / name, files.files_under(run_folder / name))
            files.delete(run_folder / name)
        elif found := SET_ASIDE.fullmatch(name):
            _settle(run_folder / name, run_folder / found[1], was_replaced=found[3] == "replaced")
    delete_unused_chunks(run_folder)


def _settle(aside: Path, folder: Path, *, was_replaced: bool) -> None:
    """Puts a checkpoint back if its replacement never came, and deletes what was set aside but the user's files."""
    if was_replaced and is_checkpoint(aside) and not is_checkpoint(folder):
        with buckets.downloaded(aside) as copy:
            for name in sorted(files.files_under(copy), key=lambda name: name == MANIFEST):
                buckets.upload(copy / name, folder / name)
    remove(aside)


def delete_unused_chunks(run_folder: Path, digests: set[str] | None = None) -> None:
    """Deletes the run's shared chunks that no checkpoint uses, out of these or out of all."""
    if digests is None:
        digests = set(filter(_DIGEST.fullmatch, files.names_in(run_folder / FROZEN)))
    for name in filter(is_of_a_run, files.names_in(run_folder) if digests else ()):
        if digests and is_checkpoint(run_folder / name):
            used = _frozen_digests(run_folder / name)
            digests = set() if used is None else digests - used
    files.delete_under(run_folder / FROZEN, digests)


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
        noted = set(files.read_json(folder / JOURNAL).get("files", ())) & files.files_under(folder)
        files.delete_under(folder, noted - set(_own_files(folder)))
        files.delete_under(folder, [JOURNAL])


def _own_files(folder: Path) -> list[str]:
    """What the manifest lists in this folder. If it is missing or damaged, nothing is known to be ours."""
    with suppress(DamagedError):
        return SavedCheckpoint(folder).own_files()
    return []
