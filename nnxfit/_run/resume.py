"""Where a run starts: at the beginning, or where an earlier one left off."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from nnxfit._base import cluster, devices, names, text
from nnxfit._base.cluster import warn
from nnxfit._base.files import DamagedError
from nnxfit._base.graph import Graph, name_of, without_sown
from nnxfit._base.period import Period, Progress, reached, stored_name
from nnxfit._run import resume_point
from nnxfit._run.plan import Plan
from nnxfit._run.record import (
    changes_of_job,
    changes_of_optimizer,
    changes_of_rounding,
    true_hparams,
    with_this_launch,
)
from nnxfit._run.resume_point import ResumePoint
from nnxfit._run.settings import Settings
from nnxfit._steps.complete import rates_of
from nnxfit._store import locks, runs, writer
from nnxfit._store.format import SavedCheckpoint
from nnxfit._store.model import fill
from nnxfit._store.reader import StoredRun, read_run
from nnxfit._store.runs import BestModel
from nnxfit._types import Json
from nnxfit.data._source import Cursor, Source

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where a run starts.

    Attributes:
        name: that of the run's folders, or None for a new run.
        lock: the run's lock, on process 0.
        best_models: the sound ones on disk.
        lost_best_steps: the steps of the best models that are no longer there.
    """

    record: runs.Record
    point: ResumePoint
    name: str | None = None
    lock: locks.Lock | None = None
    best_models: Sequence[BestModel] = ()
    lost_best_steps: Sequence[int] = ()


class _Chosen(NamedTuple):
    run: str
    points: list[str]  # the newest first
    earlier: dict[str, Json]  # the fields of its record that stay
    after_divergence: bool


def find_start(plan: Plan, settings: Settings, identity: Json, stack: ExitStack) -> Start:
    """With `resume=True` and an earlier run, this locks it and loads its arrays into the user's objects."""
    record = runs.Record(log_name=settings.log_name, created=0, until=stored_name(settings.until), identity=identity)
    record.classes = list(plan.training.source.classes) or names.classes_of(plan.model) or None
    record.columns = names.columns_of(plan.model) or None
    root, lock = settings.ckpt_root, None

    def lock_and_choose() -> _Chosen | None:
        nonlocal lock
        for folder in runs.newest_first(root, settings.log_name)[:1] if root else ():
            stack.callback((lock := locks.lock_run(folder)).release)
            return _choose(folder, settings, identity)
        return None

    chosen = cluster.on_leader(lock_and_choose) if settings.resume else None
    if root is None or chosen is None:
        record = replace(record, hparams=settings.hparams, launches=with_this_launch([], 0))
        return Start(record=record, point=ResumePoint())

    name, points, earlier, after_divergence = chosen
    folder, record = root / name, replace(record, **earlier)
    log_dir = settings.log_root and settings.log_root / name
    if points:
        load = partial(_load, plan, here=identity, until=settings.until, after_divergence=after_divergence)
        point = _load_newest_sound([folder / each for each in points], load)
    else:
        point = _ended_without_a_point(plan, folder, log_dir, identity)

    step, has_ended = point.done.steps, point.ended is not None
    label = cluster.on_leader(StoredRun(folder=folder, record=record, ckpt_dir=folder, log_dir=log_dir).hparams)
    record = replace(
        record,
        status=point.ended or "running",
        done=point.done.stored(),
        epoch=point.epoch,
        hparams=true_hparams(settings.hparams if label is None else label, settings.hparams, step, has_ended=has_ended),
        launches=record.launches if has_ended else with_this_launch(record.launches, step),
    )
    on_disk = cluster.on_leader(lambda: list(map(runs.step_of, runs.own_checkpoints(folder, "best"))))
    named = {*point.best_steps, *([record.best["step"]] if record.best else ())}
    return Start(
        record=record,
        point=point,
        name=name,
        lock=lock,
        best_models=_sound_best_models(folder, on_disk),
        lost_best_steps=sorted(named - set(on_disk)),
    )


def _choose(folder: Path, settings: Settings, identity: Json) -> _Chosen | None:
    writer.tidy(folder)
    record = runs.Record(log_name=settings.log_name, created=runs.created_at(folder))
    with suppress(FileNotFoundError, DamagedError):  # a resume point holds all that is needed
        record = runs.Record.read(folder)
    points, done = runs.own_checkpoints(folder, *runs.POINTS), Progress.from_stored(record.done)
    has_ended = record.status in runs.ENDED
    kept = {"created": record.created, "best": record.best, "hparams": record.hparams, "launches": record.launches}
    if _is_over(record.status, record.until, done, settings.until) and done.steps not in map(runs.step_of, points):
        return _Chosen(run=folder.name, points=[], earlier=kept, after_divergence=False)
    if points:
        if has_ended and runs.step_of(points[0]) < done.steps:
            warn(f"The run ended without a resume point, so it goes back to {points[0].name}.")
        # After a divergence, a resume may bring a new optimizer. The record then has it, but the point has the old one.
        diverged = record.status == "diverged" or record.identity.get("optimizer") == identity["optimizer"]
        return _Chosen(
            run=folder.name, points=[point.name for point in points], earlier=kept, after_divergence=diverged
        )
    if has_ended:
        raise ValueError(
            f"The run {text.short_path(folder)} ended without resume=True, so it kept no optimizer state and "
            "cannot be extended. To train further from its best model, call load_ckpt and pass another log_name."
        )
    warn(f"The run {text.short_path(folder)} ended before its first resume point, so a new one starts.")
    return None


def _is_over(status: str | None, earlier_until: str, done: Progress, until: Period) -> bool:
    """Whether a run that ended has nothing left to do. A longer `until` continues even a run that stopped early."""
    return status in runs.ENDED and (reached(until, done) or earlier_until == stored_name(until))


def _unless_damaged(read: Callable[[], T]) -> T:
    """Runs `read`, where each process reads different files. If one finds damage, all raise DamagedError."""
    result: list[T] = []

    def attempt() -> str | None:
        try:
            result.append(read())
        except DamagedError as error:
            return str(error)
        return None

    for damage in filter(None, cluster.together(attempt)):
        raise DamagedError(damage)
    return result[0]


def _load_newest_sound(points: list[Path], load: Callable[[SavedCheckpoint], ResumePoint]) -> ResumePoint:
    failures = []
    for path in points:
        try:
            point = load(_unless_damaged(partial(SavedCheckpoint, path)))
        except DamagedError as error:
            failures.append(str(error))
            continue
        if failures:
            warn(f"{failures[0]} Falling back to the earlier {path.name}.")
        return point
    raise DamagedError(f"{failures[0]} There is no undamaged earlier one. To start afresh, pass resume=False.")


def _sound_best_models(folder: Path, steps: list[int]) -> list[BestModel]:
    """The best models that are not damaged. A damaged one may be beaten or written again."""

    def verified(path: Path) -> BestModel:
        (checkpoint := SavedCheckpoint(path)).verify(jax.process_index(), jax.process_count())
        return replace(BestModel.from_stored(checkpoint.about, path), path=path)

    found = []
    for step in steps:
        try:
            found.append(_unless_damaged(partial(verified, folder / runs.checkpoint_name("best", step))))
        except DamagedError as error:
            warn(str(error))
    return found


def _load(plan: Plan, checkpoint: SavedCheckpoint, here: Json, until: Period, after_divergence: bool) -> ResumePoint:
    there, objects = resume_point.saved_identity(checkpoint), (plan.model, plan.optimizer)
    graph = Graph(without_sown(objects))
    shardings, graph = plan.layout.shardings(graph, trains=True), graph.without_arrays()
    other_optimizer = changes_of_optimizer(there, here)
    other_state = resume_point.misfits(checkpoint, graph, "optimizer")
    may_change = after_divergence and bool(other_optimizer)
    refused = changes_of_job(there, here) + ([] if may_change else other_optimizer)
    _refuse(checkpoint.folder.parent, refused + resume_point.misfits(checkpoint, graph, "model"))
    _refuse(checkpoint.folder.parent, [] if may_change else other_state)
    if may_change:
        state = "Its state does not fit the saved one, and starts over" if other_state else "Its state is kept"
        warn(f"The run had diverged, and goes on from step {checkpoint.step} although {other_optimizer[0]}. {state}.")

    point, saved = _unless_damaged(
        partial(resume_point.decode, checkpoint, graph, shardings, with_optimizer=not other_state)
    )
    if not _is_over(point.ended, point.until, point.done, until):
        point = replace(point, ended=None, cursor=_cursor(point.cursor, plan.training.source, there, here))
    for i, path in enumerate(graph.paths):
        if path[0] == "1" and i in saved and _takes_new_value(name_of(path[1:]), saved[i], there, here, point):
            del saved[i]
    own = Graph(without_sown(objects)).arrays
    while saved:  # one at a time, so that a copy to the device frees its original
        i, array = saved.popitem()
        if plan.layout.mesh or devices.host_memory_of(own[i]):
            (own[i],) = plan.layout.for_user(devices.place([array], [shardings[i]]))
        else:
            (own[i],) = devices.from_host([array])
    graph.write(objects, own)
    if point.ended and not any(name.endswith("learning_rate") for name in here["injected"]):
        _warn_of_unused_rate(plan, point)
    return point


def _takes_new_value(name: str, saved: np.ndarray | jax.Array, there: Json, here: Json, point: ResumePoint) -> bool:
    """Whether an injected constant replaces the saved one: only if the script has changed, and not a callback."""
    if name not in here["injected"]:
        return False
    value, was = here["injected"][name], float(saved)
    if value in (was, there.get("injected", {}).get(name, 0)):
        return False
    applies = "injected" in there and not point.ended
    setting = name.rpartition("/")[2]
    warn(f"The optimizer's {setting} was {was:g} and is {value:g}. The run has {value if applies else was:g}.")
    return applies


def _cursor(cursor: Cursor, source: Source, there: Json, here: Json) -> Cursor:
    if changes := changes_of_rounding(there, here):
        warn(f"The run's {', and its '.join(changes)}, so it goes on within rounding error and not bit for bit.")
    if there["shares"] != here["shares"]:
        warn(f"The data is shared out between the processes in another way, so epoch {cursor.epoch} starts over.")
        return Cursor(cursor.epoch)
    if source.replays:
        warn(
            f"train_ds cannot seek, so {cursor.batches:,} batches of epoch {cursor.epoch} are read again and "
            "skipped. The model, optimizer, random keys and metrics resume exactly. The data does so only if "
            "the loader yields what it did before; arrays and grain always do."
        )
    elif source.hooks.have_memory and cursor.epoch > 1:
        warn(
            f"The epoch hooks of train_ds are called again for the {cursor.epoch - 1:,} epochs that are done. The "
            "data resumes exactly only if they do what they did before, as they do when their shuffling is seeded."
        )
    return cursor


def _warn_of_unused_rate(plan: Plan, point: ResumePoint) -> None:
    """A schedule is a function, so only the rate that it gives can show that it has changed."""
    last = point.history[-1] if point.history else {}
    for name, value in rates_of(plan.optimizer).items():
        rate = np.asarray(value).item()
        if not math.isclose(was := last.get(f"train/{name}", rate), rate, rel_tol=1e-4):
            warn(
                f"The run has ended, so nothing is trained with the new schedule: its last {name} was {was:g}, and "
                f"would now be {rate:g}. For a new run, pass another log_name."
            )


def _ended_without_a_point(plan: Plan, folder: Path, log_dir: Path | None, here: Json) -> ResumePoint:
    """Loads the best model of a run that ended without a resume point, since nothing else of it was saved."""
    stored = read_run(folder)
    record, best = stored.record, stored.best()
    _refuse(folder, changes_of_job(record.identity, here) + changes_of_optimizer(record.identity, here))
    if best is None or best.path is None:
        raise FileNotFoundError(
            f"The run {text.short_path(folder)} has ended, and no model of it is left to load: its best one has been "
            "moved or deleted. Put it back or, to train again, pass resume=False or another log_name."
        )
    fill(plan.model, best.path)
    warn(f"The run {text.short_path(folder)} has ended and kept no last state, so the model gets its best one.")
    return ResumePoint(
        done=Progress.from_stored(record.done),
        epoch=record.epoch,
        ended=record.status,
        until=record.until,
        history=stored.history() or replace(stored, log_dir=log_dir).history(),  # the logs may have been moved apart
    )


def _refuse(folder: Path, found: list[str]) -> None:
    if found:
        raise ValueError(
            f"Cannot resume {text.short_path(folder)}: {text.some(found, separator='; ')}. Call fit with the same "
            "arguments as before, or start a new run with resume=False or another log_name."
        )
