"""Run folders: their names, their records, and which checkpoints in them are the run's own. It imports no JAX."""

import json
import math
import os
import posixpath
import re
import time
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType

from nnxfit._base import buckets, checks, files
from nnxfit._base.files import VERSION, DamagedError, require_version
from nnxfit._compat import orbax_files
from nnxfit._types import Json

MANIFEST = "nnxfit.json"
JOURNAL = ".unfinished.json"  # in a checkpoint that is being written to a bucket, or was copied from one meanwhile
HISTORY = "metrics.jsonl"
RECORD = "run.json"
HPARAMS = "hparams.json"
KINDS = ("step", "resume", "best")
POINTS = ("resume", "step")  # the kinds of checkpoint that a run can resume from
ENDED = ("finished", "stopped", "pruned")  # the statuses of a run that was not cut short
MAX_NAME_BYTES = 120

_TIMESTAMP = "%Y%m%d-%H%M%S"
_RUN_NAME = re.compile(r"(?P<log_name>.+)_(?P<timestamp>\d{8}-\d{6})(-\d+)?")
_RUNS_THAT_CHECK_THE_CLOCK = 16
_CLAIM = ".created"  # in a bucket, which has no folders, this object reserves a name

Schema = dict[str, type | UnionType]
_RECORD: Schema = {"log_name": str, "created": int, "status": str, "done": dict, "epoch": int, "until": str}
_RECORD |= {"best": dict | None, "identity": dict, "ckpt_dir": str | None, "log_dir": str | None}
# The runs of earlier releases lack these.
_OPTIONAL: Schema = {"hparams": dict | None, "launches": list, "classes": list | None, "columns": list | None}
_DONE: Schema = {"steps": int, "epochs": int | float, "samples": int | float, "seconds": int | float}
_BEST: Schema = {"metric": str | None, "value": int | float | None, "step": int, "epoch": int, "mode": str | None}


@dataclass(frozen=True)
class BestModel:
    """A model that a run keeps.

    `metric` and `value` are None where it keeps the final one unscored. `path` is None where it has no checkpoint.
    """

    metric: str | None
    value: float | None
    step: int
    epoch: int
    path: Path | None
    mode: str | None

    def stored(self) -> dict[str, Json]:
        """As its manifest and the run's record hold it."""
        return {"metric": self.metric, "value": self.value, "step": self.step, "epoch": self.epoch, "mode": self.mode}

    @staticmethod
    def from_stored(stored: dict[str, Json], source: Path) -> "BestModel":
        return BestModel(**_typed(stored, _BEST, source), path=None)


def merit(value: float, mode: str | None) -> float:
    """A score as a rank: higher is better, and NaN is worst."""
    return -math.inf if math.isnan(value) else value if mode == "max" else -value


def ranked(models: Iterable[BestModel]) -> list[BestModel]:
    """The best first. With equal scores the earliest wins, and without scores the latest wins."""

    def order(model: BestModel) -> tuple[float, int]:
        return (math.inf, -model.step) if model.value is None else (-merit(model.value, model.mode), model.step)

    return sorted(models, key=order)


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
    classes: list[str] | None = None  # their names, where the data or the model has them
    columns: list[str] | None = None  # the names of the inputs, where the data is a table

    def write(self, folder: Path) -> None:
        content = {"format": VERSION} | {key: getattr(self, key) for key in _RECORD | _OPTIONAL}
        files.write_atomically(folder / RECORD, files.format_json(content, RECORD, 1))

    @staticmethod
    def read(folder: Path) -> "Record":
        path = folder / RECORD
        content = files.read_json(path)
        require_version(content, path)
        record = Record(**_typed(content, _RECORD | {k: v for k, v in _OPTIONAL.items() if k in content}, path))
        record.done = record.done and _typed(record.done, _DONE, path)
        record.best = record.best and _typed(record.best, _BEST, path)
        if not all(isinstance(name, str) for name in (*(record.classes or ()), *(record.columns or ()))):
            raise DamagedError(f"{path} is damaged: the names of its classes or columns are not all text.")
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
    token = uuid.uuid4().hex.encode()  # tells a claim of ours whose reply was lost from that of another run
    while True:
        attempt += 1
        name, made = stem if attempt == 1 else f"{stem}-{attempt}", []
        try:
            for root in roots:
                buckets.create(root / name / _CLAIM, token) if files.in_bucket(root) else (root / name).mkdir()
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
    """The run folders under `root`, or those of one `log_name`. A name that was claimed and never used is no run."""
    names = files.names_in(root)
    if log_name is None:
        found = [root / name for name in names if log_name_of(name) or files.is_file(root / name / RECORD)]
    else:
        found = [root / name for name in names if log_name_of(name) == log_name]
    return sorted(filter(_is_used, found), key=created_at, reverse=True)


def _is_used(folder: Path) -> bool:
    return files.is_file(folder / RECORD) or any(not name.startswith(".") for name in files.names_in(folder))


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


def log_name_of(folder_name: str) -> str | None:
    return match["log_name"] if (match := _RUN_NAME.fullmatch(folder_name)) else None


def holds_a_tree(folder: Path) -> bool:
    return files.is_file(folder / orbax_files.TREE)


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder in a run is a checkpoint, even a damaged one. In a bucket, it must have its manifest."""
    if files.is_file(folder / MANIFEST):
        return True
    return not files.in_bucket(folder) and holds_a_tree(folder) and not files.is_file(folder / JOURNAL)


def is_of_a_run(name: str, *kinds: str) -> bool:
    """Whether this is the name of a run's checkpoint, of one of these kinds or of any."""
    return bool(re.fullmatch(rf"({'|'.join(kinds or KINDS)})-\d+", name))


def checkpoints(run: Path, *kinds: str) -> list[Path]:
    """The checkpoints with the names of these kinds, from the highest step down. Some may be the user's."""
    found = [run / name for name in files.names_in(run) if is_of_a_run(name, *kinds) and is_checkpoint(run / name)]
    return sorted(found, key=lambda p: (step_of(p), -kinds.index(p.name.partition("-")[0])), reverse=True)


def own_checkpoints(run: Path, *kinds: str) -> list[Path]:
    """As `checkpoints`, without those that somebody else has saved or copied there."""
    return list(filter(is_own, checkpoints(run, *kinds)))


def signature(created: int, name: str) -> dict[str, Json]:
    """What a run adds to the manifest of its checkpoint `name`, to know it from a copy."""
    return {"run": created, "name": name}


def is_own(checkpoint: Path) -> bool:
    """Whether the run wrote this checkpoint, under this name. One that is damaged is judged by its name."""
    kind, step = checkpoint.name.partition("-")[0], step_of(checkpoint)
    if checkpoint.name != checkpoint_name(kind, step):
        return False
    try:
        about = files.read_json(checkpoint / MANIFEST)
    except FileNotFoundError:
        return holds_a_tree(checkpoint) and orbax_files.is_marked_by_us(checkpoint)
    except DamagedError:
        return True
    if not is_intact(about):
        return True
    if "run" in about:
        created = recorded_time(checkpoint.parent)  # a tool that edits JSON may have rounded it to a float
        return about["name"] == checkpoint.name and (created is None or float(created) == float(about["run"]))
    # Format 2 may lack the signature. `save_ckpt` writes neither a score nor a resume point.
    return about.get("step") == step and ("metric" in about if kind == "best" else about.get("kind") == "resume")


def is_intact(manifest: dict[str, Json]) -> bool:
    """Whether a manifest has its checksum. In format 1 it may have none."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    checksum = manifest.get("checksum")
    return checksum == manifest_checksum(content) or (checksum is None and manifest.get("format") == 1)


def manifest_checksum(content: dict[str, Json]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def checkpoint_name(kind: str, step: int) -> str:
    return f"{kind}-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def recorded_time(run: Path) -> int | None:
    """`Record.created`, if it can be read."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, IsADirectoryError, DamagedError):
        if isinstance(created := files.read_json(run / RECORD).get("created"), int):
            return created
    return None


def created_at(run: Path) -> int:
    if (created := recorded_time(run)) is not None:
        return created
    for point in checkpoints(run, *POINTS):
        with suppress(OSError, DamagedError):
            if is_intact(about := files.read_json(point / MANIFEST)) and "run" in about:
                return about["run"]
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
