"""Run folders: their names, locks and records."""

import json
import re
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nnxfit._base import checks, files
from nnxfit._base.files import DamagedError
from nnxfit._checkpoint.format import VERSION, require_version

RECORD = "run.json"
MAX_NAME_BYTES = 120


@dataclass
class Record:
    """What `run.json` says of a run."""

    log_name: str
    created: int  # nanoseconds since 1970, which orders runs where their names' local times cannot
    status: str = "running"
    done: dict[str, Any] = field(default_factory=dict)
    epoch: int = 0
    until: str = ""
    best: dict[str, Any] | None = None
    identity: dict[str, Any] = field(default_factory=dict)
    # Both relative to the folder that holds the record, so that a project can be moved.
    ckpt_dir: str | None = None
    log_dir: str | None = None

    def write(self, folder: Path) -> None:
        files.write_atomically(folder / RECORD, json.dumps({"format": VERSION, **asdict(self)}, indent=1))

    @staticmethod
    def read(folder: Path) -> "Record":
        content = files.read_json(folder / RECORD)
        require_version(content, folder / RECORD)
        try:
            return Record(**{name: content[name] for name in Record.__dataclass_fields__})
        except KeyError as error:
            raise DamagedError(f"{folder / RECORD} is damaged: it lacks {error}.") from None


def check_name(argument: str, name: Any) -> str:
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
    stem = f"{log_name}_{time.strftime('%Y%m%d-%H%M%S')}"
    roots, attempt = list(dict.fromkeys(roots)), 0
    while True:
        attempt += 1
        name, made = stem if attempt == 1 else f"{stem}-{attempt}", []
        try:
            for root in roots:
                _make_root(root)
                (root / name).mkdir()
                made.append(root / name)
        except OSError as error:
            for folder in made:
                folder.rmdir()
            if not isinstance(error, FileExistsError):
                raise type(error)(
                    f"Cannot write under {root} ({error.strerror}). Pass a ckpt_dir and a log_dir that are "
                    "writable folders, or None to write nothing."
                ) from error
        else:
            return name


def newest_first(root: Path, log_name: str | None = None) -> list[Path]:
    """The run folders under `root`, or those of one `log_name`."""
    stem = ".+" if log_name is None else re.escape(log_name)
    named = re.compile(rf"{stem}_\d{{8}}-\d{{6}}(-\d+)?")
    folders = [p for p in root.iterdir() if p.is_dir()] if root.is_dir() else []
    runs = [p for p in folders if named.fullmatch(p.name) or (log_name is None and (p / RECORD).is_file())]
    return sorted(runs, key=_created, reverse=True)


def checkpoints(run: Path, *kinds: str) -> list[Path]:
    """A run's checkpoints of the given kinds, from the highest step down."""
    found = [p for p in run.iterdir() if re.fullmatch(rf"({'|'.join(kinds)})-\d+", p.name) and p.is_dir()]
    return sorted(found, key=lambda p: (step_of(p), -kinds.index(p.name.partition("-")[0])), reverse=True)


def checkpoint_name(kind: str, step: int) -> str:
    return f"{kind}-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def try_lock(path: Path) -> Any:
    """A held lock, or None if another holds it. The system frees a dead process's lock."""
    import filelock

    lock = filelock.FileLock(path, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


def lock_run(run: Path) -> Any:
    if (lock := try_lock(run / ".lock")) is None:
        raise RuntimeError(
            f"The run {run} is locked: another process is writing it. Wait for that one to end, or pass another "
            "log_name."
        )
    return lock


def _make_root(root: Path) -> None:
    try:
        root.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise NotADirectoryError(error.errno, "it is a file") from None


def _created(run: Path) -> int:
    try:
        return int(files.read_json(run / RECORD)["created"])
    except (OSError, ValueError, KeyError, TypeError):
        return run.stat().st_mtime_ns
