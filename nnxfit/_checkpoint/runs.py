"""Run folders: their names, locks and records."""

import os
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING

from nnxfit._base import checks, files
from nnxfit._base.files import DamagedError
from nnxfit._base.types import Json
from nnxfit._checkpoint.format import VERSION, is_checkpoint, require_version

if TYPE_CHECKING:
    from filelock import BaseFileLock

RECORD = "run.json"
MAX_NAME_BYTES = 120

_TIMESTAMP = "%Y%m%d-%H%M%S"
_RUN_NAME = re.compile(r"(?P<log_name>.+)_(?P<timestamp>\d{8}-\d{6})(-\d+)?")
_RUNS_THAT_CHECK_THE_CLOCK = 16

Schema = dict[str, type | UnionType]
_RECORD: Schema = {"log_name": str, "created": int, "status": str, "done": dict, "epoch": int, "until": str}
_RECORD |= {"best": dict | None, "identity": dict, "ckpt_dir": str | None, "log_dir": str | None}
_DONE: Schema = {"steps": int, "epochs": int | float, "samples": int | float, "seconds": int | float}
_BEST: Schema = {"metric": str | None, "value": int | float | None, "step": int, "epoch": int, "mode": str | None}


@dataclass
class Record:
    """What `run.json` says of a run."""

    log_name: str
    created: int  # nanoseconds since 1970, which orders runs where their names' local times cannot
    status: str = "running"
    done: dict[str, Json] = field(default_factory=dict)
    epoch: int = 0
    until: str = ""
    best: dict[str, Json] | None = None
    identity: dict[str, Json] = field(default_factory=dict)
    # Both relative to the folder that holds the record, so that a project can be moved.
    ckpt_dir: str | None = None
    log_dir: str | None = None

    def write(self, folder: Path) -> None:
        files.write_atomically(folder / RECORD, files.format_json({"format": VERSION, **asdict(self)}, RECORD, 1))

    @staticmethod
    def read(folder: Path) -> "Record":
        path = folder / RECORD
        content = files.read_json(path)
        require_version(content, path)
        record = Record(**_typed(content, _RECORD, path))
        record.done = record.done and _typed(record.done, _DONE, path)
        record.best = record.best and _typed(record.best, _BEST, path)
        return record


def check_name(argument: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a string, got {checks.brief(name)}.")
    if not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES or re.search(r"^\.|[/\\]", name):
        raise ValueError(
            f"{argument} becomes a folder's name, so it needs 1 to {MAX_NAME_BYTES} bytes, no slash, no leading "
            f"dot and no control character, got {checks.brief(name)}. Choose the place with ckpt_dir and log_dir."
        )
    return name


def create(log_name: str, roots: list[Path]) -> str:
    """Makes a folder of one new name under each root, and returns the name."""
    stem = f"{log_name}_{time.strftime(_TIMESTAMP)}"
    roots, attempt = list(dict.fromkeys(roots)), 0
    for root in roots:
        files.require_writable(
            root, "Pass a ckpt_dir and a log_dir that are writable folders, or None to write nothing."
        )
    while True:
        attempt += 1
        name, made = stem if attempt == 1 else f"{stem}-{attempt}", []
        try:
            for root in roots:
                (root / name).mkdir()
                made.append(root / name)
        except OSError as error:
            for folder in made:
                folder.rmdir()
            if not isinstance(error, FileExistsError):
                raise
        else:
            return name


def next_created(roots: list[Path]) -> int:
    """`Record.created` for a new run: the time, or just after the newest run if the clock has gone back."""
    created = time.time_ns()
    for root in roots:
        with suppress(OSError):  # a missing root has no runs, and `create` reports one that cannot be used
            # The runs with the latest names show whether the clock has gone back. Only then are all records read.
            named = sorted(filter(None, map(_RUN_NAME.fullmatch, os.listdir(root))), key=lambda m: m["timestamp"])
            if any(_created(root / match[0]) >= created for match in named[-_RUNS_THAT_CHECK_THE_CLOCK:]):
                created = max([created, *(_created(run) + 1 for run in newest_first(root)[:1])])
    return created


def newest_first(root: Path, log_name: str | None = None) -> list[Path]:
    """The run folders under `root`, or those of one `log_name`."""
    names = os.listdir(root) if root.is_dir() else []
    if log_name is None:
        found = [root / name for name in names if log_name_of(name) or os.path.isfile(root / name / RECORD)]
    else:
        found = [root / name for name in names if log_name_of(name) == log_name]
    return sorted(filter(Path.is_dir, found), key=_created, reverse=True)


def log_name_of(folder_name: str) -> str | None:
    return match["log_name"] if (match := _RUN_NAME.fullmatch(folder_name)) else None


def checkpoints(run: Path, *kinds: str) -> list[Path]:
    """A run's checkpoints of the given kinds, from the highest step down."""
    found = [p for p in run.iterdir() if re.fullmatch(rf"({'|'.join(kinds)})-\d+", p.name) and is_checkpoint(p)]
    return sorted(found, key=lambda p: (step_of(p), -kinds.index(p.name.partition("-")[0])), reverse=True)


def checkpoint_name(kind: str, step: int) -> str:
    return f"{kind}-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def try_lock(path: Path) -> "BaseFileLock | None":
    """A held lock, or None if another holds it. The system frees a dead process's lock."""
    import filelock

    lock = filelock.FileLock(path, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


def lock_run(run: Path) -> "BaseFileLock":
    files.require_writable(run, "To go on with this run, copy it to a writable folder and pass that as ckpt_dir.")
    if (lock := try_lock(run / ".lock")) is None:
        raise RuntimeError(
            f"The run {run} is locked: another process is writing it. Wait for that one to end, or pass another "
            "log_name."
        )
    return lock


def _typed(content: dict[str, Json], schema: Schema, path: Path) -> dict[str, Json]:
    for name, kind in schema.items():
        if name not in content:
            raise DamagedError(f"{path} is damaged: it lacks {name!r}.")
        if not isinstance(content[name], kind):
            raise DamagedError(f"{path} is damaged: {name!r} cannot be {checks.brief(content[name])}.")
    return {name: content[name] for name in schema}


def _created(run: Path) -> int:
    with suppress(OSError, DamagedError):
        if isinstance(created := files.read_json(run / RECORD).get("created"), int):
            return created
    changed = run.stat().st_mtime_ns
    # Whatever damaged the record may have touched the folder, but the run is no newer than its name.
    with suppress(ValueError, OverflowError):
        if match := _RUN_NAME.fullmatch(run.name):
            return min(changed, int(time.mktime(time.strptime(match["timestamp"], _TIMESTAMP)) + 1) * 10**9)
    return changed
