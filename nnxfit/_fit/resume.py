"""Taking up an earlier run where it left off."""

import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

from nnxfit._base import cluster, text
from nnxfit._base.files import DamagedError
from nnxfit._callbacks.best import Best, KeepBest
from nnxfit._checkpoint import format, runs
from nnxfit._checkpoint.model import differences, fill, type_of
from nnxfit._engine.ledger import Totals
from nnxfit._fit.folders import Folders, stored_paths
from nnxfit._fit.plan import Plan
from nnxfit._fit.reopen import load_run
from nnxfit._loop.loop import Loop, is_over
from nnxfit._loop.period import Progress
from nnxfit._steps.complete import named_optimizers
from nnxfit.data._source import Cursor
from nnxfit.optim._anatomy import anatomy


def identity(plan: Plan, best: Best, seed: int) -> dict[str, Any]:
    """What must stay the same over a resume, beside the shapes of the model and the optimizer."""
    parts = [part for each in named_optimizers(plan.optimizer).values() for part in anatomy(each.tx).describe()]
    return {
        "run": {"seed": seed, "metric of the best model": best.metric, "mode of the best model": best.mode},
        "data": plan.training.source.describe(),
        "shares": plan.training.source.shares,
        "optimizer": parts,
        "optax": optax.__version__,
        "devices": [jax.__version__, jax.default_backend(), jax.device_count()],
    }


def take_up_newest(loop: Loop, folders: Folders, keep_best: KeepBest) -> None:
    """Puts the loop where the newest run of this name left off. Without such a run, it does nothing."""
    assert folders.ckpt_root is not None
    name, point = cluster.on_leader(lambda: _choose(loop, folders))
    if name is None:
        return
    folder, folders.name = folders.ckpt_root / name, name
    if point is None:
        _reopen_finished(loop, folders, folder, keep_best)
        return
    checkpoint = format.Checkpoint(folder / point)
    about = checkpoint.about
    _restore_arrays(loop, checkpoint, _changes(about["identity"], folders.record.identity))
    loop.restore(about["loop"])
    loop.run._set_history(checkpoint.history())
    keep_best.reconcile(cluster.on_leader(lambda: _best_models(folder)), loop.run)
    if loop.run.status == "running":
        _restore_position(loop, about, folders.record.identity)


def _choose(loop: Loop, folders: Folders) -> tuple[str | None, str | None]:
    """The names of the run to continue and of its newest sound resume point."""
    assert folders.ckpt_root is not None
    for folder in runs.newest_first(folders.ckpt_root, folders.record.log_name)[:1]:
        folders.lock = runs.lock_run(folder)
        format.tidy(folder)
        record = None
        with suppress(FileNotFoundError, DamagedError):  # a resume point holds all that is needed
            record = runs.Record.read(folder)
            folders.record.created = record.created
        points = runs.checkpoints(folder, "resume", "step")
        over = record and is_over(record.status, record.until, Progress(**record.done), loop.until)
        if record and over and not any(runs.step_of(p) == record.done["steps"] for p in points):
            return folder.name, None
        if points:
            if record and record.status in ("finished", "stopped") and runs.step_of(points[0]) < record.done["steps"]:
                _warn(f"The run ended without a resume point, so it goes back to {points[0].name}.")
            return folder.name, _newest_sound(points).name
        if record and record.status in ("finished", "stopped"):
            raise ValueError(
                f"The run {text.place(folder)} ended without resume=True, so it kept no optimizer state and cannot "
                "be extended. To train on from its best model, call load_ckpt and pass another log_name."
            )
        _warn(f"The run {text.place(folder)} ended before its first resume point, so a new one starts.")
        folders.lock.release()
        folders.lock, folders.record.created = None, time.time_ns()
    return None, None


def _best_models(folder: Path) -> list[dict[str, Any]]:
    """The scores of the best models that are sound. A damaged one may be beaten or written again."""
    found = []
    for path in runs.checkpoints(folder, "best"):
        try:
            checkpoint = format.Checkpoint(path)
            checkpoint.verify()
        except DamagedError as error:
            _warn(str(error))
        else:
            found.append({key: checkpoint.about[key] for key in ("metric", "value", "step", "epoch")})
    return found


def _newest_sound(points: list[Path]) -> Path:
    failures = []
    for point in points:
        try:
            format.Checkpoint(point).verify()
        except DamagedError as error:
            failures.append(str(error))
            continue
        if failures:
            _warn(f"{failures[0]} Falling back to the earlier {point.name}.")
        return point
    raise DamagedError(f"{failures[0]} There is no sound earlier one. To start afresh, pass resume=False.")


def _changes(there: dict[str, Any], here: dict[str, Any]) -> list[str]:
    groups = ["run", "data"] if there["shares"] == here["shares"] else ["run"]
    found = [
        f"the {name} was {there[group][name]} and is {value}"
        for group in groups
        for name, value in here[group].items()
        if there[group].get(name, value) != value
    ]
    # Another release of optax may name the same parts differently.
    if there["optax"] == here["optax"] and there["optimizer"] != here["optimizer"]:
        was, now = ([p for p in a["optimizer"] if p not in b["optimizer"]] for a, b in ((there, here), (here, there)))
        found.append(f"the optimizer had {text.some(was) or 'other parts'} and has {text.some(now) or 'other parts'}")
    return found


def _refuse(folder: Path, found: list[str]) -> None:
    if found:
        raise ValueError(
            f"Cannot resume {text.place(folder)}: {text.some(found, separator='; ')}. Make the call as it was, or "
            "start a new run with resume=False or another log_name."
        )


def _restore_arrays(loop: Loop, checkpoint: format.Checkpoint, changes: list[str]) -> None:
    engine = loop.engine
    paths = stored_paths(engine.graph)
    ours = dict(zip(paths, map(type_of, engine.state), strict=True))
    # Which intermediates a model holds depends on how it was last called, so they need not fit.
    saved, needed = (
        {path: kind for path, kind in types.items() if path[0] in ("model", "optimizer")}
        for types in (checkpoint.types, ours)
    )
    exact = {paths[i] for i in engine.graph.select(nnx.Param)}
    _refuse(checkpoint.folder.parent, changes + differences(saved, needed, exact))

    shardings = [array.sharding for array in engine.state]
    wanted = {path: None if s.is_fully_replicated else s for path, s in zip(paths, shardings, strict=True)}
    fitting = [
        p for p, (shape, _) in checkpoint.types.items() if p[0] == "totals" or (p in ours and ours[p][0] == shape)
    ]
    arrays = checkpoint.read({path: wanted.get(path) for path in fitting})
    engine.adopt([arrays.get(path, own) for path, own in zip(paths, engine.state, strict=True)], shardings)
    totals = {path[1:]: arrays[path] for path in checkpoint.types if path[0] == "totals"}
    if totals:
        tallies: dict[str, list[Any]] = {}
        for path, array in totals.items():
            if path[0] == "tallies":
                tallies.setdefault(path[1], []).append(array)
        plain = (totals[(name,)] for name in Totals._fields[:-1])
        engine.totals = engine.layout.replicate(Totals(*plain, list(tallies.values())))  # type: ignore[call-arg]


def _restore_position(loop: Loop, about: dict[str, Any], here: dict[str, Any]) -> None:
    feed, there = loop.feed, about["identity"]
    if there["devices"] != here["devices"]:
        _warn(
            f"The run's JAX version, backend and device count were {there['devices']} and are {here['devices']}, so "
            "it goes on within rounding error and not bit for bit."
        )
    if there["shares"] != here["shares"]:
        feed.cursor = Cursor(feed.cursor.epoch)
        _warn(f"The data is shared out between the processes in another way, so epoch {feed.cursor.epoch} starts over.")
        return
    feed.cursor = feed.cursor._replace(state=about["loaders"][jax.process_index() if here["shares"] > 1 else 0])
    if feed.source.replays:
        _warn(
            f"train_ds cannot seek, so {feed.cursor.batches:,} batches of epoch {feed.cursor.epoch} are read again and "
            "skipped. The model, optimizer, random keys and metrics resume exactly. The data does so only if "
            "the loader yields what it did before; arrays and grain always do."
        )
    elif feed.source.hooks.have_memory and feed.cursor.epoch > 1:
        _warn(
            f"The epoch hooks of train_ds are called again for the {feed.cursor.epoch - 1:,} epochs that are done. The "
            "data resumes exactly only if they do what they did before, as they do when their shuffling is seeded."
        )


def _reopen_finished(loop: Loop, folders: Folders, folder: Path, keep_best: KeepBest) -> None:
    """A run that ended without a resume point has only its best model to give back."""
    earlier, run = load_run(folder), loop.run
    _refuse(folder, _changes(runs.Record.read(folder).identity, folders.record.identity))
    run._done, run.epoch, run.status = earlier._done, earlier.epoch, earlier.status
    run._set_history(earlier.history)
    keep_best.reconcile(_best_models(folder), run)
    if earlier.best and earlier.best.path:
        fill(run._model, earlier.best.path)
        loop.engine.reread()
        _warn(f"The run {text.place(folder)} has ended and kept no last state, so the model gets its best one.")


def _warn(message: str) -> None:
    if cluster.leads():
        warnings.warn(message, stacklevel=1)
