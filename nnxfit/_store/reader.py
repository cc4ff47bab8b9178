"""The one reader of runs, behind `load_run`, `list_runs`, the command and resuming. It imports no JAX."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nnxfit._base import buckets, files
from nnxfit._base.files import DamagedError, Row
from nnxfit._store import locks, runs
from nnxfit._store.runs import HISTORY, HPARAMS, MANIFEST, POINTS, RECORD, BestModel, Record
from nnxfit._types import Json


@dataclass(frozen=True)
class StoredRun:
    """A run, as one of its two folders tells it."""

    folder: Path
    record: Record
    ckpt_dir: Path | None
    log_dir: Path | None

    def history(self) -> list[Row]:
        for path in (place / HISTORY for place in (self.log_dir, self.folder, self.ckpt_dir) if place):
            if files.is_file(path) and (rows := files.read_rows(path)):
                return rows
        for point in runs.own_checkpoints(self.ckpt_dir, *POINTS) if self.ckpt_dir else ():
            with suppress(FileNotFoundError, DamagedError):
                return _history_in(point)
        return []

    def hparams(self) -> dict[str, Json] | None:
        """Format 1 has them only in the logs."""
        if self.record.hparams is None and self.log_dir and files.is_file(self.log_dir / HPARAMS):
            with suppress(DamagedError):
                return files.read_json(self.log_dir / HPARAMS)
        return self.record.hparams

    def best(self) -> BestModel | None:
        """The best model. It has no path if its checkpoint is gone."""
        if not self.record.best:
            return None
        best = BestModel.from_stored(self.record.best, self.folder)
        path = self.ckpt_dir and self.ckpt_dir / runs.checkpoint_name("best", best.step)
        return replace(best, path=path if path and runs.is_checkpoint(path) and runs.is_own(path) else None)

    def size(self) -> int:
        """In bytes. A linked folder of another name belongs to the run that this one was copied from."""
        linked = (each for each in (self.ckpt_dir, self.log_dir) if each and each.name == self.folder.name)
        return size_of({self.folder, *linked})


def find_run(given: Path) -> Path:
    """The run that a path is or lies in, or the newest run of a root."""
    inside = runs.is_of_a_run(given.name) or files.is_file(given)
    for folder in (given, *given.parents[: 2 * inside]):
        if files.is_file(folder / RECORD):
            return folder
    for folder in runs.newest_first(given):
        if files.is_file(folder / RECORD):
            return folder
    raise FileNotFoundError(f"No run at {given}: expected a folder with {RECORD}, or a root of such folders.")


def read_run(folder: Path, *, leaves_the_disk: bool = True) -> StoredRun:
    """Reads a run, and takes no lock. Without `leaves_the_disk`, a link from a disk to a bucket is not followed."""
    record = Record.read(folder)

    def follow(link: str | None) -> Path | None:
        is_followed = leaves_the_disk or files.in_bucket(folder) or "://" not in (link or "")
        return runs.follow(link, folder) if is_followed else None

    run = StoredRun(folder=folder, record=record, ckpt_dir=follow(record.ckpt_dir), log_dir=follow(record.log_dir))
    if record.status != "running":
        return run
    if run.ckpt_dir and files.is_dir(run.ckpt_dir) and locks.is_held(run.ckpt_dir) is False:
        record = Record.read(folder)  # the run may have ended since the first reading
        if record.status != "running":
            return replace(run, record=record)
        record.status = "killed"
    return replace(run, record=_up_to_date(record, run.ckpt_dir, run.log_dir))


def best_models(ckpt_dir: Path) -> list[BestModel]:
    """A run's best checkpoints, the best first."""
    found = []
    for path in runs.own_checkpoints(ckpt_dir, "best"):
        with suppress(FileNotFoundError):  # a live run removes checkpoints meanwhile
            found.append(replace(BestModel.from_stored(_manifest(path), path), path=path))
    return runs.ranked(found)


def size_of(folders: set[Path]) -> int:
    """In bytes. Checkpoints share the files that have not changed, as hard links, and those count once."""
    total = sum(sum(buckets.sizes_under(folder).values()) for folder in folders if files.in_bucket(folder))
    waiting, shared = [str(folder) for folder in folders if not files.in_bucket(folder)], {}
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:  # a live run removes checkpoints meanwhile
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                elif (status := entry.stat(follow_symlinks=False)).st_nlink > 1:
                    shared[status.st_dev, status.st_ino] = status.st_size
                elif stat.S_ISREG(status.st_mode):
                    total += status.st_size
    return total + sum(shared.values())


def _up_to_date(record: Record, ckpt_dir: Path | None, log_dir: Path | None) -> Record:
    """The record of a running or killed run dates from its start. Its checkpoints and logs say how far it came."""
    record = replace(record)
    if ckpt_dir:
        with suppress(FileNotFoundError, DamagedError):
            for point in runs.own_checkpoints(ckpt_dir, *POINTS)[:1]:
                loop = _manifest(point)["loop"]
                record.done, record.epoch = loop["done"], loop["epoch"]
        with suppress(DamagedError):
            recorded = [BestModel.from_stored(record.best, ckpt_dir)] if record.best else []
            for best in runs.ranked([*best_models(ckpt_dir), *recorded])[:1]:
                record.best = best.stored()
    with suppress(FileNotFoundError, DamagedError):
        for row in files.read_rows(log_dir / HISTORY)[-1:] if log_dir else ():
            if row["step"] > record.done.get("steps", 0):
                record.done, record.epoch = record.done | {"steps": row["step"]}, row["epoch"]
    return record


def _manifest(checkpoint: Path) -> dict[str, Json]:
    if files.is_dir(checkpoint) and not files.is_file(checkpoint / MANIFEST):
        raise DamagedError(f"Checkpoint {checkpoint} is damaged: {MANIFEST} is missing. Restore it from a copy.")
    about = files.read_json(checkpoint / MANIFEST)
    files.require_version(about, checkpoint / MANIFEST)
    if not runs.is_intact(about):
        raise DamagedError(
            f"Checkpoint {checkpoint} is damaged: {MANIFEST} has changed since it was written. Restore it from a copy."
        )
    return about


def _history_in(point: Path) -> list[Row]:
    from nnxfit._store.format import SavedCheckpoint  # this imports JAX, and only a run without logs needs it

    return SavedCheckpoint(point).history()
