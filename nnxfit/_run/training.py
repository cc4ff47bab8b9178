"""Building the parts of a run, each from those before it, and running it."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from nnxfit._base import cluster
from nnxfit._base.period import as_period, fraction_done
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.engine import Engine
from nnxfit._engine.fast_runner import FastRunner
from nnxfit._engine.inference import Scorer
from nnxfit._engine.runner import Runner
from nnxfit._engine.state import TrainState
from nnxfit._report.loggers import Loggers
from nnxfit._run import resume
from nnxfit._run.best import KeepBest
from nnxfit._run.checkpoint import Checkpoint
from nnxfit._run.checkpointer import Checkpointer
from nnxfit._run.evaluate import Evaluator
from nnxfit._run.feed import Feed
from nnxfit._run.identity import identity_of
from nnxfit._run.loop import Loop
from nnxfit._run.make_actions import Criteria, make_actions
from nnxfit._run.make_loggers import make_loggers
from nnxfit._run.plan import Plan
from nnxfit._run.run import Run, view_of
from nnxfit._run.settings import Settings
from nnxfit._run.signals import Signals
from nnxfit._run.state import Boundary, MetricNames, RunState
from nnxfit._run.user import Callback
from nnxfit._steps.complete import named_optimizers
from nnxfit._store.model import fill
from nnxfit._store.shards import Copier
from nnxfit._store.store import RunStore
from nnxfit.optim._rates import warn_if_spent


def train(plan: Plan, settings: Settings, signals: Signals, watch: Stopwatch) -> Run:
    source, identity = plan.training.source, identity_of(plan, settings)
    with ExitStack() as stack:
        stack.callback(source.close)
        stack.callback(_free_flax_cycles)
        start = resume.find_start(plan, settings, identity, stack)
        point, status = start.point, start.point.ended or "running"
        engine = _engine(plan, settings, start, watch)
        copier = Copier(engine.state.arrays)
        evaluator = _evaluator(plan, settings, engine, copier, signals, watch)
        criteria = Criteria.of(settings, plan.job.usual_metrics)
        holds = settings.restore_best and settings.ckpt_root is None
        keep_best = KeepBest(settings.best.keep, criteria.best, evaluator, start.best_models, point, holds=holds)
        names: dict[str, list[str] | None] = {}
        if status == "running":
            # Most mistakes show here, while no folder has been made and no step taken.
            engine.runner.prepare(source)
            names = evaluator.prepare() | {"train": engine.runner.metric_names()}
            criteria.resolve(names, users_may_log=any(isinstance(each, Callback) for each in settings.callbacks))
            if point.done.steps == 0:
                warn_if_spent(named_optimizers(plan.optimizer))

        store = RunStore.open(start.record, start.name, start.lock, settings.ckpt_root, settings.log_root, stack)
        periodic = next((each for each in settings.callbacks if isinstance(each, Checkpoint)), None)
        every, keep = (as_period("every", periodic.every), periodic.keep) if periodic else (None, 0)
        checkpointer = Checkpointer(
            store, copier, lambda: identity | {"data": source.describe()}, every, keep, keeps_last=settings.resume
        )
        state = RunState(
            plan.model, plan.optimizer, point.done, point.epoch, status, list(point.history),
            checkpointer.keep_best(keep_best.ranking()), store.ckpt_dir, store.log_dir, start.hparams,
        )  # fmt: skip
        run = view_of(state)

        def prepare_short_batches() -> None:
            engine.runner.prepare_short_batch(source)
            evaluator.prepare_short_batches()

        _free_flax_cycles()
        loggers: list[object] = []
        cluster.on_leader(lambda: loggers.extend(make_loggers(plan, settings, start, criteria, store)))
        loop = Loop(
            state, engine, Feed(source, point.cursor, engine, signals, watch),
            actions=make_actions(settings, criteria, keep_best, evaluator, engine, run, point.actions),
            checkpointer=checkpointer, loggers=Loggers(loggers),
            signals=signals, watch=watch, until=settings.until, rows_every=settings.eval_freq,
            pending=point.pending, while_waiting=prepare_short_batches, names=MetricNames(names),
        )  # fmt: skip
        with _restoring_best(plan, state, keep_best) if settings.restore_best else nullcontext():
            loop.run()
    if state.pruned:
        raise state.pruned
    if status == "pruned" and "optuna" in sys.modules:  # or a trial that is tried again would count as complete
        raise sys.modules["optuna"].TrialPruned(f"The run was pruned at step {run.step:,}.")
    return run


@contextmanager
def _restoring_best(plan: Plan, state: RunState, keep_best: KeepBest) -> Iterator[None]:
    """Restores the best weights after the run's last save, so that a resume continues from the last weights."""

    def restore() -> None:
        if keep_best.held:
            keep_best.held.put_into(plan.model, plan.layout)
        elif state.best and state.best.path:
            fill(plan.model, state.best.path)

    try:
        yield
    except BaseException as error:
        if state.best and not cluster.several():  # the other processes may be gone
            with suppress(Exception):
                restore()
                error.add_note(f"restore_best then gave the model its weights from step {state.best.step:,}.")
        raise
    restore()


def _free_flax_cycles() -> None:
    """Frees the reference cycles that Flax leaves when it flattens a state. They keep the arrays in memory."""
    gc.collect(1)


def _engine(plan: Plan, settings: Settings, start: resume.Start, watch: Stopwatch) -> Engine:
    _, step, check = plan.training
    runner = Runner(step, check, plan.layout, watch)
    if settings.why_plain is None:
        runner = FastRunner(
            step, check, plan.layout, watch, trains=True, steps_per_call=settings.steps_per_call,
            looped=start.point.looped,
        )  # fmt: skip
    state = TrainState(plan.model, plan.optimizer, plan.set_mode, plan.layout)
    return Engine(state, runner, settings.seed, start.point.totals)


def _evaluator(
    plan: Plan, settings: Settings, engine: Engine, copier: Copier, signals: Signals, watch: Stopwatch
) -> Evaluator:
    scorers, steps = {}, plan.training.source.steps
    for each, (source, step, check) in zip(settings.evaluations, plan.job.scoring, strict=True):
        if source.one_shot and each.max_batches is None and each.every != settings.until:
            raise ValueError(
                f"{source.name} is a generator or iterator, which would run out after one evaluation. Pass the "
                "generator function itself, or a list."
            )
        runner = (Runner if settings.why_plain else FastRunner)(step, check, plan.layout, watch)
        scorers[each.name] = Scorer(source, runner, each.max_batches)

    def fraction(at: Boundary) -> float:
        return float(fraction_done(settings.until, at.done, at.batches, steps))

    return Evaluator(engine, scorers, signals, fraction, copier)
