"""Checkpoints in a local or mounted folder. A rename commits one, and hard links share chunks between them."""

import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nnxfit._base import cluster, files
from nnxfit._base.files import DamagedError, NewerFormatError
from nnxfit._base.threads import in_parallel
from nnxfit._compat import orbax_files
from nnxfit._store import format, in_bucket, storage
from nnxfit._store.format import Checksum, SavedCheckpoint
from nnxfit._store.runs import HISTORY, MANIFEST, is_checkpoint, is_of_a_run
from nnxfit._types import Json

_MAX_REMEMBERED_FILES = 2**16
_checked: dict[tuple[int, ...], Checksum] = {}


def begin(folder: Path, names: list[str]) -> str:
    """Makes a hidden folder to write in, and gives its name."""
    storage.check_path(folder := folder.resolve())
    workspace = files.draft_beside(folder)
    workspace.mkdir()
    (workspace / folder.name).mkdir()  # so that the check meets every character of the final path
    return workspace.name


class DiskDraft:
    """A checkpoint while all processes write it."""

    def __init__(self, folder: Path, token: str, earlier: Callable[[], list[SavedCheckpoint]], step: int) -> None:
        self._folder, self._earlier = folder.resolve(), earlier
        self.local = self._folder.with_name(token) / self._folder.name

    def share(self, name: str, checksum: Checksum, *, is_frozen: bool) -> bool:
        """Hard-links an earlier checkpoint's file that has this content. Returns whether that was possible."""
        with suppress(OSError):
            for source in self._files_by_content.get(checksum, ()):
                if _is_intact(source, checksum):
                    (self.local / name).parent.mkdir(exist_ok=True)
                    os.link(source, self.local / name)
                    return True
        return False

    def store(self, written: Mapping[str, Checksum], guard: Callable[[], None]) -> list[str]:
        """Syncs this process's new files. Returns those stored outside the checkpoint, which on a disk are none."""
        in_parallel(files.sync, [self.local / name for name in written])
        return []

    def commit(self, manifest: dict[str, Json], guard: Callable[[], None]) -> None:
        """Puts the checkpoint in place. An earlier one of this name is removed only when the new one is on disk."""
        draft, folder = self.local, self._folder
        (draft / MANIFEST).write_text(format.manifest_text(manifest))
        for name, (size, _) in SavedCheckpoint(draft).files.items():
            if not (draft / name).is_file() or (draft / name).stat().st_size != size:
                raise OSError(f"{name} did not arrive in {folder}. All processes must see the same folder.")
        in_parallel(files.sync, [draft, *draft.iterdir()])
        guard()
        recover(folder)
        if folder.exists():
            folder.rename(_aside(folder, "replaced"))
        draft.rename(folder)
        files.sync(folder.parent)

    def close(self) -> None:
        if cluster.leads():
            shutil.rmtree(self.local.parent, ignore_errors=True)
            recover(self._folder)

    @cached_property
    def _files_by_content(self) -> dict[Checksum, list[Path]]:
        found: dict[Checksum, list[Path]] = {}
        for checkpoint in self._earlier():
            for name, checksum in checkpoint.files.items():
                found.setdefault(checksum, []).append(checkpoint.location(name))
        return found


def remove(folder: Path) -> None:
    """Hides a checkpoint before deleting it, so that half of one is never found. The user's files stay."""
    if not folder.is_symlink():  # nnxfit makes no links
        recover(folder)
        folder.rename(_aside(folder, "removed"))
        recover(folder)
        in_bucket.delete_unused_chunks(folder.parent)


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
        if found := in_bucket.SET_ASIDE.fullmatch(path.name):
            recover(run_folder / found[1])
        elif files.DRAFT_NAME.fullmatch(path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        elif is_of_a_run(path.name):
            in_bucket.recover(path)
    in_bucket.delete_unused_chunks(run_folder)


def _aside(folder: Path, why: str) -> Path:
    return folder.with_name(f".{folder.name}.{why}")


def _delete(aside: Path, folder: Path) -> None:
    """Moves the user's files from a checkpoint that was set aside back to `folder`, and only then deletes it."""
    try:
        ours = set(SavedCheckpoint(aside).own_files())
    except (DamagedError, NewerFormatError):  # then only the names that we always use are known to be ours
        ours = set(filter(orbax_files.WRITTEN.fullmatch, files.files_under(aside))) if is_checkpoint(aside) else set()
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
                f"The new checkpoint needs the name {place}, so the earlier file is now {target}.", stacklevel=1
            )
    shutil.rmtree(aside.rename(files.draft_beside(aside)), ignore_errors=True)


def _others(folder: Path, own_files: set[Path], own_folders: set[Path]) -> Iterator[Path]:
    for path in list(folder.iterdir()):
        if path in own_folders and path.is_dir() and not path.is_symlink():
            yield from _others(path, own_files, own_folders)
        elif path not in own_files or path.is_dir():
            yield path


def _is_intact(file: Path, expected: Checksum) -> bool:
    """Checks a file before a new checkpoint links to it. The result is remembered until the file changes."""
    status = file.stat()
    if (key := (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)) not in _checked:
        if len(_checked) == _MAX_REMEMBERED_FILES:
            _checked.clear()
        _checked[key] = format.checksum_of(file)
    return _checked[key] == expected
