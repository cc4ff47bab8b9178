"""The format's version and the names of its files. Reading a run's record needs these, and must not import JAX."""

import os
import posixpath
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import UnionType

from nnxfit._base import buckets, checks, files
from nnxfit._base.files import VERSION, DamagedError, Row, require_version
from nnxfit._compat import orbax_files
from nnxfit._types import Json

MANIFEST = "nnxfit.json"
HISTORY = "metrics.jsonl"
KINDS = ("step", "resume", "best")


def holds_a_tree(folder: Path) -> bool:
    return files.is_file(folder / orbax_files.TREE)


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder in a run is a checkpoint, even a damaged one. In a bucket, it must have its manifest."""
    return files.is_file(folder / MANIFEST) or (not files.in_bucket(folder) and holds_a_tree(folder))


def is_of_a_run(name: str, *kinds: str) -> bool:
    """Whether this is the name of a run's checkpoint, of one of these kinds or of any."""
    return bool(re.fullmatch(rf"({'|'.join(kinds or KINDS)})-\d+", name))


RECORD = "run.json"
HPARAMS = "hparams.json"
MAX_NAME_BYTES = 120
ENDED = ("finished", "stopped", "pruned")  # the statuses of a run that was not cut short

_TIMESTAMP = "%Y%m%d-%H%M%S"
_RUN_NAME = re.compile(r"(?P<log_name>.+)_(?P<timestamp>\d{8}-\d{6})(-\d+)?")
_RUNS_THAT_CHECK_THE_CLOCK = 16
_CLAIM = ".created"  # in a bucket, which has no folders, this object reserves a name

Schema = dict[str, type | UnionType]
_RECORD: Schema = {"log_name": str, "created": int, "status": str, "done": dict, "epoch": int, "until": str}
_RECORD |= {"best": dict | None, "identity": dict, "ckpt_dir": str | None, "log_dir": str | None}
_OPTIONAL: Schema = {"hparams": dict | None, "launches": list}  # format 1 lacks them
_DONE: Schema = {"steps": int, "epochs": int | float, "samples": int | float, "seconds": int | float}
_BEST: Schema = {"metric": str | None, "value": int | float | None, "step": int, "epoch": int, "mode": str | None}


@dataclass(frozen=True)
class BestModel:
    """The model that a run keeps. `metric` and `value` are None where it keeps the final one unscored."""

    metric: str | None
    value: float | None
    step: int
    epoch: int
    path: Path | None
    mode: str | None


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
    # Both as `link` gives them.
    ckpt_dir: str | None = None
    log_dir: str | None = None
    hparams: dict[str, Json] | None = None
    launches: list[dict[str, Json]] = field(default_factory=list)  # how the run was started, and then resumed

    def write(self, folder: Path) -> None:
        files.write_atomically(folder / RECORD, files.format_json({"format": VERSION, **asdict(self)}, RECORD, 1))

    @staticmethod
    def read(folder: Path) -> "Record":
        path = folder / RECORD
        content = files.read_json(path)
        require_version(content, path)
        record = Record(**_typed(content, _RECORD | {k: v for k, v in _OPTIONAL.items() if k in content}, path))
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


def create(log_name: str, roots: list[Path]) -> tuple[str, int]:
    """Makes a folder of one new name under each root, and returns the name and `Record.created`."""
    stem = f"{log_name}_{time.strftime(_TIMESTAMP)}"
    roots, attempt = list(dict.fromkeys(roots)), 0
    for root in roots:
        files.require_writable(
            root, "Pass a ckpt_dir and a log_dir that are writable folders, or None to write nothing."
        )
    created = next_created(roots)
    while True:
        attempt += 1
        name, made = stem if attempt == 1 else f"{stem}-{attempt}", []
        try:
            for root in roots:
                buckets.create(root / name / _CLAIM, b"") if files.in_bucket(root) else (root / name).mkdir()
                made.append(root / name)
        except OSError as error:
            for folder in made:
                buckets.delete(folder / _CLAIM) if files.in_bucket(folder) else folder.rmdir()
            if not isinstance(error, FileExistsError):
                raise
        else:
            return name, created


def next_created(roots: list[Path]) -> int:
    """`Record.created` for a new run: the time, or just after the newest run if the clock has gone back."""
    created = time.time_ns()
    for root in roots:
        with suppress(OSError):
            # The runs with the latest names show whether the clock has gone back. Only then are all records read.
            named = sorted(filter(None, map(_RUN_NAME.fullmatch, files.names_in(root))), key=lambda m: m["timestamp"])
            if any(created_at(root / match[0]) >= created for match in named[-_RUNS_THAT_CHECK_THE_CLOCK:]):
                created = max([created, *(created_at(run) + 1 for run in newest_first(root)[:1])])
    return created


def newest_first(root: Path, log_name: str | None = None) -> list[Path]:
    """The run folders under `root`, or those of one `log_name`."""
    names = files.names_in(root)
    if log_name is None:
        found = [root / name for name in names if log_name_of(name) or files.is_file(root / name / RECORD)]
    else:
        found = [root / name for name in names if log_name_of(name) == log_name]
    return sorted(filter(files.is_dir, found), key=created_at, reverse=True)


def link(target: Path, folder: Path) -> str:
    """How the record in `folder` names `target`: relative to itself if it can, so that a project can be moved."""
    if not (files.in_bucket(target) or files.in_bucket(folder)):
        return os.path.relpath(target, folder)
    is_same_bucket = str(target).split("/")[:3] == str(folder).split("/")[:3]
    return posixpath.relpath(f"/{target}", f"/{folder}") if is_same_bucket else str(target)


def follow(link: str | None, folder: Path) -> Path | None:
    """The folder that the record in `folder` names."""
    if not link:
        return None
    if "://" in link or os.path.isabs(link):
        return files.as_path("The run's other folder", link)
    for part in Path(link).parts:
        folder = folder.parent if part == ".." else folder / part
    return folder


def find_run(given: Path) -> Path:
    """The run that a path is or lies in, or the newest run of a root."""
    inside = is_of_a_run(given.name) or files.is_file(given)
    for folder in (given, *given.parents[: 2 * inside]):
        if files.is_file(folder / RECORD):
            return folder
    for folder in newest_first(given):
        if files.is_file(folder / RECORD):
            return folder
    raise FileNotFoundError(f"No run at {given}: expected a folder with {RECORD}, or a root of such folders.")


def find_history(folder: Path, record: Record, log_dir: Path | None = None) -> list[Row]:
    """The history of the run that has this record in `folder`. Its logs are at `log_dir`, or where the record says."""
    logs, ckpt_dir = (follow(link, folder) for link in (record.log_dir, record.ckpt_dir))
    for path in (place / HISTORY for place in (logs, log_dir, folder, ckpt_dir) if place):
        if files.is_file(path) and (rows := files.read_rows(path)):
            return rows
    for point in checkpoints(ckpt_dir, "resume", "step") if ckpt_dir else ():
        from nnxfit._store.format import SavedCheckpoint

        with suppress(DamagedError):
            return SavedCheckpoint(point).history()
    return []


def find_hparams(record: Record, log_dir: Path | None) -> dict[str, Json] | None:
    """The run's hparams. Format 1 has them only in the logs."""
    if record.hparams is None and log_dir and files.is_file(log_dir / HPARAMS):
        with suppress(DamagedError):
            return files.read_json(log_dir / HPARAMS)
    return record.hparams


def log_name_of(folder_name: str) -> str | None:
    return match["log_name"] if (match := _RUN_NAME.fullmatch(folder_name)) else None


def checkpoints(run: Path, *kinds: str) -> list[Path]:
    """A run's checkpoints of the given kinds, from the highest step down."""
    found = [run / name for name in files.names_in(run) if is_of_a_run(name, *kinds) and is_checkpoint(run / name)]
    return sorted(found, key=lambda p: (step_of(p), -kinds.index(p.name.partition("-")[0])), reverse=True)


def checkpoint_name(kind: str, step: int) -> str:
    return f"{kind}-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def created_at(run: Path) -> int:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, IsADirectoryError, DamagedError):
        if isinstance(created := files.read_json(run / RECORD).get("created"), int):
            return created
    changed = time.time_ns() if files.in_bucket(run) else run.stat().st_mtime_ns
    # Whatever damaged the record may have touched the folder, but the run is no newer than its name.
    with suppress(ValueError, OverflowError):
        if match := _RUN_NAME.fullmatch(run.name):
            return min(changed, int(time.mktime(time.strptime(match["timestamp"], _TIMESTAMP)) + 1) * 10**9)
    return changed


def _typed(content: dict[str, Json], schema: Schema, path: Path) -> dict[str, Json]:
    for name, kind in schema.items():
        if name not in content:
            raise DamagedError(f"{path} is damaged: it lacks {name!r}.")
        if not isinstance(content[name], kind):
            raise DamagedError(f"{path} is damaged: {name!r} cannot be {checks.brief(content[name])}.")
    return {name: content[name] for name in schema}
