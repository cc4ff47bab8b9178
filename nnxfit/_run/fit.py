"""`fit`: it checks its arguments, builds the parts of a run, each from those before it, and starts the loop."""

import copy
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import Literal

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

from nnxfit._base import checks, cluster, files, text
from nnxfit._base.files import PathLike, as_path
from nnxfit._base.period import Period, as_period
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._base.task import Kind, Task, as_task
from nnxfit._engine.engine import Engine
from nnxfit._engine.inference import Scorer
from nnxfit._engine.layout import BatchAxis
from nnxfit._engine.runner import FastRunner, Runner
from nnxfit._engine.state import TrainState
from nnxfit._job.job import Augment
from nnxfit._report.console import Console
from nnxfit._report.hparams import plain
from nnxfit._report.loggers import Reporter, Reporters
from nnxfit._report.logs import JsonFiles, TensorBoard
from nnxfit._report.user import AnyLogger, Replay, checked_loggers, reporters_for
from nnxfit._run import settings as checked
from nnxfit._run.actions import Actions, Evaluate, Evaluator, MetricNames
from nnxfit._run.best import Best, BestModels
from nnxfit._run.callbacks import Callback, EarlyStop, start_callbacks
from nnxfit._run.checkpointer import Checkpoint, Checkpointer
from nnxfit._run.criterion import Criterion, describe
from nnxfit._run.feed import Feed
from nnxfit._run.loop import Loop
from nnxfit._run.plan import Plan, make_plan
from nnxfit._run.record import identity_of
from nnxfit._run.resume import Start, find_start
from nnxfit._run.run import Run, RunState, view_of
from nnxfit._run.settings import Settings
from nnxfit._run.signals import Signals
from nnxfit._steps.complete import named_optimizers
from nnxfit._steps.gradient import TrainStep, is_bfloat16
from nnxfit._store.reader import StoredRun
from nnxfit._store.runs import check_name
from nnxfit._store.shards import Copier
from nnxfit._store.store import RunStore
from nnxfit._types import Data, Optimizers, PyTree
from nnxfit.optim._rates import warn_if_spent, warn_if_zero


@checked.with_hints
def fit(
    model: nnx.Module,
    train_ds: Data,
    test_ds: Data = None,
    optimizer: Optimizers | optax.GradientTransformation | None = None,
    loss_fn: Callable[..., PyTree] | None = None,
    num_epochs: int = 100,
    eval_step: Callable[..., PyTree] | None = None,
    eval_freq: int | Period = 1,
    log_name: str = "default",
    hparams: object = None,
    *,
    batch_size: int | None = None,
    train_step: TrainStep | None = None,
    until: Period | None = None,
    best: Best | None = None,
    callbacks: Iterable[checked.AnyCallback] = (),
    ckpt_dir: PathLike | None = "checkpoints",
    log_dir: PathLike | None = "logs",
    resume: bool = False,
    seed: int = 0,
    mesh: Mesh | None = None,
    batch_axis: BatchAxis = None,
    steps_per_call: int | None = None,
    progress: bool = True,
    engine: Literal["auto", "nnx.jit"] = "auto",
    loggers: Iterable[AnyLogger] = (),
    restore_best: bool = False,
    task: Task | Kind | None = None,
    augment: Augment | None = None,
    microbatches: int = 1,
    compute_dtype: jax.typing.DTypeLike | None = None,
) -> Run:
    """Trains the model in place, logs to TensorBoard, and keeps the best model for `load_ckpt`.

    Args:
        model: any NNX module. Its `__call__` may take `rngs`, a flag such as `train`, and several or named inputs.
            Afterwards it holds the last weights (see `restore_best`), and is back in the mode that it had before.
        train_ds: a tuple or dict of whole arrays, an iterable of batches, or a function that returns one.
        test_ds: evaluated every `eval_freq` and at the last step. Without it, the final model is kept.
        optimizer: an `nnx.Optimizer`, whose `wrt` decides what trains; an optax transformation; or None for
            NAdam on a warmup-cosine schedule. With `train_step`, also a tuple or dict of optimizers.
        loss_fn: `loss_fn(outputs, labels)` or `loss_fn(outputs, labels, epoch)` returns a loss or
            `(loss, metrics)`. None means the task's default loss.
        num_epochs: the number of passes over `train_ds`.
        eval_step: `eval_step(model, batch)` returns an accuracy or a dict of metrics. It may also be an
            objective, as for `gradient_step`. None scores the loss, and accuracy where the labels are classes.
        eval_freq: how often `test_ds` is evaluated: a number of epochs, or a `Period`.
        log_name: the run's folders are named `<log_name>_<timestamp>`.
        hparams: a dict, dataclass or namespace, for TensorBoard, the loggers and `list_runs`.
        batch_size: the number of examples in a batch, over all devices. For arrays the default is 128. For other data,
            pass it only if the items are single examples and not batches.
        train_step: `train_step(model, optimizer, batch, clock)` updates the model in place and returns metrics.
            `gradient_step` makes one from an objective.
        until: the length of the run as a `Period`, in place of `num_epochs`.
        best: which models to keep. None means the highest accuracy on `test_ds` for a task of classes, and the lowest
            loss for any other, such as tags or the next token.
        callbacks: any of `Callback`, `Evaluate`, `Checkpoint`, `EarlyStop` and `Watch`.
        ckpt_dir: the root of the checkpoint folders, as a path or an `s3://` or `gs://` URL. None writes none.
        log_dir: the root of the log folders, as a path or a URL. None writes none.
        resume: whether to continue the newest run of this `log_name`, bit for bit, if there is one.
        seed: decides the order of the data, `clock.key` and the `rngs` that the model is called with.
        mesh: a mesh with any axes. None means the mesh of `jax.set_mesh`, or else the model's, or else the
            device of `jax.default_device`, or else all devices.
        batch_axis: the axis of the mesh that splits each batch, or a tuple of axes. None means the axes with names such
            as "data", "batch" and "fsdp", or else the first axis that the model is not sharded over.
        steps_per_call: the most steps in one call to the device. None picks it from the step's size.
        progress: whether to print anything.
        engine: "nnx.jit" runs one step in each call, under plain `nnx.jit`. "auto" uses the fast engine, except under
            `jax.disable_jit` or `jax.debug_nans`, or with a JAX that is newer than nnxfit knows.
        loggers: any of `nnxfit.loggers.WandB`, `nnxfit.loggers.MLflow`, and objects with a method `log(row)`. Each gets
            every row of the history once, even if the run is resumed. A logger that fails only gives a warning.
        restore_best: whether to leave the model with the weights of `run.best`, in place of the last ones.
        task: a `Task` or its kind, which says what the job is. None takes it from the model or the loss, or infers it.
        augment: `augment(key, batch)` returns the batch to train on, and may change its labels. It runs on the device,
            and gets the batch in the data's own structure.
        microbatches: splits each batch into this many parts, as in `gradient_step`.
        compute_dtype: `jnp.bfloat16` runs matrix products and convolutions in bfloat16, as in `gradient_step`.

    Returns:
        The `Run`, with its history, its best model and its folders.

    Raises:
        FloatingPointError: if the loss becomes NaN or infinite.

    >>> from nnxfit import fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, data, optax.adam(0.1), num_epochs=20, progress=False)
    >>> run.status, run.best.metric, run.best.value
    ('finished', 'test/accuracy', 1.0)
    """
    stopwatch, signals = Stopwatch(), Signals()
    checked.check_order(model, train_ds, test_ds, optimizer, loss_fn, eval_step, train_step)
    eval_freq, callbacks = as_period("eval_freq", eval_freq), checked.callbacks(callbacks)
    test = [] if test_ds is None else [Evaluate(test_ds, every=eval_freq, name="test")]
    settings = Settings(
        loss_fn=loss_fn,
        train_step=train_step,
        eval_step=eval_step,
        task=as_task(task),
        augment=augment,
        microbatches=checks.whole("microbatches", microbatches),
        bfloat16=is_bfloat16(compute_dtype),
        mesh=mesh,
        batch_axis=batch_axis,
        until=as_period("num_epochs", num_epochs) if until is None else checked.period("until", until),
        eval_freq=eval_freq,
        best=checked.best(best),
        callbacks=callbacks,
        evaluations=test + [each for each in callbacks if isinstance(each, Evaluate)],
        has_test_ds=test_ds is not None,
        log_name=check_name("log_name", log_name),
        hparams=plain(hparams),
        ckpt_root=None if ckpt_dir is None else as_path("ckpt_dir", ckpt_dir),
        log_root=None if log_dir is None else as_path("log_dir", log_dir),
        resume=resume,
        batch_size=batch_size,
        seed=checks.seed(seed),
        steps_per_call=None if steps_per_call is None else checks.whole("steps_per_call", steps_per_call),
        why_plain=checked.why_plain(engine),
        progress=progress,
        loggers=checked_loggers(loggers),
        restore_best=checked.flag("restore_best", restore_best),
    )
    with signals.during_setup(), ExitStack() as stack:
        checked.require_agreement(model, settings)
        plan = make_plan(model, train_ds, optimizer, settings)
        run = _train(plan, settings, signals, stopwatch, stack)
    signals.deliver()
    return run


def _train(plan: Plan, settings: Settings, signals: Signals, stopwatch: Stopwatch, stack: ExitStack) -> Run:
    source, identity = plan.training.source, identity_of(plan, settings)
    stack.callback(source.close)
    stack.callback(_free_flax_cycles)
    start = find_start(plan, settings, identity, stack)
    point = start.point

    # Most mistakes show here, while no folder has been made and no step taken.
    engine = _engine(plan, settings, start, stopwatch)
    evaluator = _evaluator(plan, settings, engine, signals, stopwatch)
    names = {} if point.ended else _trace(plan, engine, evaluator, is_new=point.done.steps == 0)
    criterion, stop_criteria = _criteria(plan, settings, start, names)

    store = _store(settings, start, stack)
    stack.callback(store.release)
    copier = Copier(engine.state.arrays)
    best = BestModels(criterion, settings.best.keep, store, copier, holds=settings.restore_best and not store.ckpt_dir)
    best.resume(point, start.best_models, start.lost_best_steps)
    state = RunState(
        model=plan.model,
        optimizer=plan.optimizer,
        done=point.done,
        epoch=point.epoch,
        status=point.ended or "running",
        history=list(point.history),
        ckpt_dir=store.ckpt_dir,
        log_dir=store.log_dir,
        hparams=copy.deepcopy(store.record.hparams or {}),
        classes=copy.copy(store.record.classes),
        best=best,
    )
    run = view_of(state)
    _free_flax_cycles()
    reporters: list[Reporter] = []
    cluster.on_leader(
        lambda: reporters.extend(_reporters(plan, settings, start, describe(criterion, stop_criteria.values()), store))
    )
    loop = Loop(
        run=state,
        settings=settings,
        engine=engine,
        feed=Feed(source, point.cursor, engine, signals, stopwatch),
        actions=Actions(
            evaluator=evaluator,
            callbacks=start_callbacks(settings.callbacks, stop_criteria, run, engine, point.actions),
            best=best,
            names=MetricNames(names),
            stopwatch=stopwatch,
        ),
        checkpointer=Checkpointer(
            store=store,
            best=best,
            copier=copier,
            identity=lambda: identity | {"data": source.describe()},
            periodic=next((each for each in settings.callbacks if isinstance(each, Checkpoint)), None),
            keeps_last=settings.resume,
        ),
        reporters=Reporters(reporters),
        signals=signals,
        memory_savers=plan.memory_savers,
    )
    with best.restoring(plan.model, plan.layout, signals) if settings.restore_best else nullcontext():
        loop.train(point)

    if state.pruned:
        raise state.pruned
    if point.ended == "pruned" and "optuna" in sys.modules:  # or a trial that is tried again would count as complete
        raise sys.modules["optuna"].TrialPruned(f"The run was pruned at step {run.step:,}.")
    return run


def _engine(plan: Plan, settings: Settings, start: Start, stopwatch: Stopwatch) -> Engine:
    _, step, check = plan.training
    if settings.why_plain:
        runner = Runner(step, check, plan.layout, stopwatch)
    else:
        runner = FastRunner(
            step, check, plan.layout, stopwatch, steps_per_call=settings.steps_per_call, looped=start.point.looped
        )
    state = TrainState(plan.model, plan.optimizer, plan.set_mode, plan.layout)
    return Engine(state, runner, settings.seed, start.point.totals)


def _evaluator(plan: Plan, settings: Settings, engine: Engine, signals: Signals, stopwatch: Stopwatch) -> Evaluator:
    sets = []
    for each, (source, step, check) in zip(settings.evaluations, plan.job.scoring, strict=True):
        if source.one_shot and each.max_batches is None and each.every != settings.until:
            raise ValueError(
                f"{source.name} is a generator or iterator, which would run out after one evaluation. Pass the "
                "generator function itself, or a list."
            )
        runner = (Runner if settings.why_plain else FastRunner)(step, check, plan.layout, stopwatch)
        sets.append((each, Scorer(source, runner, each.max_batches)))
    return Evaluator(sets, engine, signals)


def _trace(plan: Plan, engine: Engine, evaluator: Evaluator, *, is_new: bool) -> dict[str, list[str] | None]:
    """Traces the steps, and gives the names of each data set's metrics where they can be known yet."""
    train = engine.runner.prepare(plan.training.source)
    names = evaluator.prepare() | {"train": train}
    if is_new:
        warn_if_spent(named_optimizers(plan.optimizer))
        warn_if_zero(named_optimizers(plan.optimizer), plan.steps)
    return names


def _criteria(
    plan: Plan, settings: Settings, start: Start, names: dict[str, list[str] | None]
) -> tuple[Criterion, dict[EarlyStop, Criterion]]:
    """The metric that picks the best model, and the one that each `EarlyStop` watches."""
    best, usual, sets = settings.best, plan.job.usual_metrics, [each.name for each in settings.evaluations]
    # Extra sets are often quick checks, so only test_ds picks the best model, unless the user names a metric.
    main = Criterion(best.metric, best.mode, sets if settings.has_test_ds or best.metric else [], usual)
    earlier = [model.metric for model in start.best_models] or [(start.record.best or {}).get("metric")]
    main.resolve([name for name in earlier if name], complete=False)
    stops = {}
    for stop in (each for each in settings.callbacks if isinstance(each, EarlyStop)):
        mode = stop.mode or (best.mode if stop.metric in (None, best.metric) else None)
        stops[stop] = Criterion(stop.metric or best.metric, mode, sets, usual)
        if not stops[stop].has_metric:
            raise ValueError("EarlyStop has nothing to watch. Pass test_ds, or name a metric such as 'train/loss'.")
    if names and None not in names.values():
        known = [f"{prefix}/{name}" for prefix, found in names.items() for name in found or ()]
        users_may_log = any(isinstance(each, Callback) for each in settings.callbacks)
        for criterion in (main, *stops.values()):
            criterion.resolve(known, complete=not (users_may_log and criterion.may_be_logged))
    for watched in stops.values():
        if settings.restore_best and not best.metric and main.name and watched.name not in (None, main.name):
            cluster.warn(
                f"EarlyStop watches {watched.name}, and restore_best restores the model with the best {main.name}. To "
                f"go by one metric, pass best=Best({watched.name!r}). To keep both, pass best=Best({main.name!r})."
            )
    return main, stops


def _store(settings: Settings, start: Start, stack: ExitStack) -> RunStore:
    if start.name is None:
        return RunStore.create(start.record, settings.ckpt_root, settings.log_root, stack)
    ckpt_dir, log_dir = (root and root / start.name for root in (settings.ckpt_root, settings.log_root))
    return RunStore(start.record, ckpt_dir, log_dir, start.lock)


def _reporters(plan: Plan, settings: Settings, start: Start, kept: str | None, store: RunStore) -> Iterator[Reporter]:
    point, hparams = start.point, store.record.hparams or {}
    if store.log_dir and store.log_folder:
        first_new_step = point.done.steps + (point.done.steps > 0 and not point.pending)
        yield JsonFiles(store.log_folder, hparams, point.history)
        has_events = any(name.startswith("events.out.") for name in files.names_in(store.log_dir))
        yield TensorBoard(store.log_folder, hparams, () if has_events else point.history, first_new_step)
    if settings.loggers and start.name and store.ckpt_dir:
        stored = StoredRun(folder=store.ckpt_dir, record=store.record, ckpt_dir=store.ckpt_dir, log_dir=store.log_dir)
        with suppress(files.DamagedError):
            yield Replay(stored.history(), point.done.steps)
    yield from reporters_for(settings.loggers, store, point.history)
    if settings.progress:
        facts = {"devices": plan.layout.describe(), **plan.facts()}
        facts |= {"engine": f"nnx.jit, one step a call, since {settings.why_plain}"} if settings.why_plain else {}
        facts |= {"keeps": kept} if kept else {}
        folders = {"checkpoints": store.ckpt_dir, "logs": store.log_dir}
        facts |= {name: text.short_path(folder) for name, folder in folders.items() if folder}
        yield Console(facts, settings.until.epochs, ["train", *(each.name for each in settings.evaluations)])


def _free_flax_cycles() -> None:
    """Frees the reference cycles that Flax leaves when it flattens a state. They keep the arrays in memory."""
    gc.collect(1)
