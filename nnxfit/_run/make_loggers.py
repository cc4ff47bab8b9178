"""Building a run's loggers, on process 0."""

import hashlib
import uuid
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nnxfit._base import files, text
from nnxfit._report.console import Console
from nnxfit._report.logs import JsonFiles, TensorBoard
from nnxfit._report.mlflow import MLflow, MLflowRun
from nnxfit._report.tracker import RunInfo, Tracker
from nnxfit._report.user import Replay, UserLogger
from nnxfit._report.wandb import WandB, WandBRun
from nnxfit._run.make_actions import Criteria
from nnxfit._run.plan import Plan
from nnxfit._run.resume import Start
from nnxfit._run.settings import Settings
from nnxfit._store import runs
from nnxfit._store.store import RunStore


def make_loggers(plan: Plan, settings: Settings, start: Start, criteria: Criteria, store: RunStore) -> Iterator[object]:
    point = start.point
    if store.log_dir and store.log_folder:
        first_new_step = point.done.steps + (point.done.steps > 0 and not point.pending)
        yield JsonFiles(store.log_folder, start.hparams, point.history)
        has_events = any(name.startswith("events.out.") for name in files.names_in(store.log_dir))
        yield TensorBoard(store.log_folder, start.hparams, () if has_events else point.history, first_new_step)
    if settings.loggers:
        yield from _given(settings, start, store)
    if settings.progress:
        facts = {"devices": plan.layout.describe(), **plan.facts()}
        facts |= {"engine": f"nnx.jit, one step a call, since {settings.why_plain}"} if settings.why_plain else {}
        facts |= {"keeps": kept} if (kept := criteria.best.describe()) else {}
        folders: dict[str, Path | None] = {"checkpoints": store.ckpt_dir, "logs": store.log_dir}
        facts |= {name: text.short_path(folder) for name, folder in folders.items() if folder}
        yield Console(facts, settings.until.epochs, ["train", *(each.name for each in settings.evaluations)])


def _given(settings: Settings, start: Start, store: RunStore) -> Iterator[object]:
    folder, record, history = store.ckpt_dir or store.log_dir, store.record, start.point.history
    name = folder.name if folder else settings.log_name
    unique = f"{record.log_name} {record.created}".encode() if folder else uuid.uuid4().bytes
    info = RunInfo(hashlib.sha256(unique).hexdigest()[:16], name, start.hparams, [{}, *record.launches][-1])
    if start.name and store.ckpt_dir:
        with suppress(files.DamagedError):
            yield Replay(runs.find_history(store.ckpt_dir, record, store.log_dir), start.point.done.steps)
    seen: Counter[str] = Counter()
    for logger in settings.loggers:
        seen[kind := type(logger).__name__] += 1
        if isinstance(logger, MLflow):
            yield Tracker("MLflow", MLflowRun(logger, info), history)
        elif isinstance(logger, WandB):
            yield Tracker("W&B", WandBRun(logger, info), history)
        else:  # on a resume, a logger is identified by its class and its position
            mark = store.ckpt_dir and store.ckpt_dir / f".logger-{zlib.crc32(kind.encode()):08x}-{seen[kind]}.json"
            yield UserLogger(logger, info, history, mark)
