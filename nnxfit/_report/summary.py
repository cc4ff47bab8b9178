"""What a run's folders say of it, read without JAX."""

import json
import os
import stat
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from nnxfit._base import buckets, files
from nnxfit._base.files import DamagedError, Row
from nnxfit._report.hparams import flat
from nnxfit._store import runs
from nnxfit._store.runs import HISTORY, MANIFEST
from nnxfit._types import Json

HPARAM = "hparams."
COLUMNS = (
    "name", "status", "metric", "mode", "best", "best_step", "steps", "epoch", "seconds", "bytes", "started", "commit",
    "path",
)  # fmt: skip


def summarise(folder: Path, name: str, record: runs.Record) -> Row:
    """The row of `list_runs`."""
    ckpt_dir, log_dir = (_own_folder(link, folder) for link in (record.ckpt_dir, record.log_dir))
    if record.status == "running":
        record = _up_to_date(record, ckpt_dir, log_dir)
    best, launch = record.best or {}, record.launches[-1] if record.launches else {}
    values = (
        name, record.status, *map(best.get, ("metric", "mode", "value", "step")), record.done.get("steps", 0),
        record.epoch, record.done.get("seconds", 0.0), size_of({folder, *filter(None, (ckpt_dir, log_dir))}),
        datetime.fromtimestamp(record.created // 10**9).isoformat(" "), launch.get("commit"), str(folder),
    )  # fmt: skip
    hparams = flat(runs.find_hparams(record, log_dir) or {})
    cells = {HPARAM + key: json.dumps(v) if isinstance(v, list | dict) else v for key, v in hparams.items()}
    return dict(zip(COLUMNS, values, strict=True)) | cells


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


def _own_folder(link: str | None, folder: Path) -> Path | None:
    """The folder that `link` names, if it has this run's name. A link from a disk to a bucket is not followed."""
    if link == ".":
        return folder
    if not link or ("://" in link and not files.in_bucket(folder)):
        return None
    other = runs.follow(link, folder)
    return other if other and other.name == folder.name else None


def _up_to_date(record: runs.Record, ckpt_dir: Path | None, log_dir: Path | None) -> runs.Record:
    """Updates the record of a running or killed run, which dates from its start, from its checkpoints and logs."""
    record = replace(record, status="killed" if ckpt_dir and _is_unlocked(ckpt_dir) else "running")
    if ckpt_dir:
        for about in _manifests(runs.checkpoints(ckpt_dir, "resume", "step")[:1]):
            record.done, record.epoch = about["loop"]["done"], about["loop"]["epoch"]
        scored = [about for about in _manifests(runs.checkpoints(ckpt_dir, "best")) if about["value"] is not None]
        record.best = min(
            scored, key=lambda a: (-a["value"] if a["mode"] == "max" else a["value"], a["step"]), default=record.best
        )
    with suppress(FileNotFoundError, DamagedError):
        for row in files.read_rows(log_dir / HISTORY)[-1:] if log_dir else ():
            if row["step"] > record.done.get("steps", 0):
                record.done, record.epoch = record.done | {"steps": row["step"]}, row["epoch"]
    return record


def _manifests(checkpoints: list[Path]) -> list[dict[str, Json]]:
    found = []
    for folder in checkpoints:
        with suppress(FileNotFoundError, DamagedError):
            found.append(files.read_json(folder / MANIFEST))
    return found


def _is_unlocked(ckpt_dir: Path) -> bool:
    """Whether no process holds the run's lock. False if that cannot be known at once, as in a bucket."""
    if files.in_bucket(ckpt_dir) or os.name != "posix" or not files.is_dir(ckpt_dir):
        return False
    import fcntl

    if not files.is_file(ckpt_dir / ".lock"):
        return True
    with suppress(OSError), (ckpt_dir / ".lock").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False
