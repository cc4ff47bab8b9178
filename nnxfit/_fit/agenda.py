"""The actions of a run, in their order."""

import time
from collections import Counter
from functools import partial
from typing import Any

from flax import nnx

from nnxfit._base import cluster, devices
from nnxfit._base.graph import Arrays, Graph
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._callbacks.best import Best, KeepBest
from nnxfit._callbacks.checkpoint import Checkpoint, SavePeriodically, SaveResumePoints
from nnxfit._callbacks.criterion import Criterion
from nnxfit._callbacks.early_stop import EarlyStop, StopEarly
from nnxfit._callbacks.evaluate import Evaluate, Score
from nnxfit._callbacks.user import Callback, CallUser
from nnxfit._checkpoint.store import HostArrays
from nnxfit._engine.runner import Runner
from nnxfit._engine.scorer import Moment, Scorer
from nnxfit._fit.folders import Folders
from nnxfit._job.job import Job
from nnxfit._loop.actions import Action
from nnxfit._loop.loop import Loop
from nnxfit._loop.period import as_period
from nnxfit._loop.signals import Interrupted

# After a signal, an evaluation that takes longer than this is dropped, and done when the run resumes.
_SECONDS_OF_SCORING_AFTER_A_SIGNAL = 1.0


class Agenda:
    """Turns `fit`'s settings into the loop's actions, and ties them to the engine."""

    def __init__(
        self,
        loop: Loop,
        job: Job,
        folders: Folders,
        watch: Stopwatch,
        evaluations: list[Evaluate],
        has_test_ds: bool,
        best: Best,
        callbacks: list[Any],
    ) -> None:
        self._loop, self._engine = loop, loop.engine
        self._scorers: dict[str, Scorer] = {}
        self._scored: dict[str, tuple[int, Graph, Arrays]] = {}
        self.sets = [evaluation.name for evaluation in evaluations]

        actions: list[Action] = []
        for each, (source, step, check) in zip(evaluations, job.scoring, strict=True):
            if source.one_shot and each.max_batches is None and each.every != loop.until:
                raise ValueError(
                    f"{source.name} is a generator or iterator, which would run dry after one evaluation. Pass the "
                    "generator function itself, or a list."
                )
            runner = Runner(step, self._engine.layout, watch, trains=False, check=check)
            self._scorers[each.name] = Scorer(source, runner, each.max_batches)
            actions.append(Score(each.name, as_period("every", each.every), partial(self._score, each.name)))

        # Further sets are often quick looks, so only test_ds picks the best model unless one is named.
        main = self.sets if has_test_ds or best.metric else []
        usual = job.usual_metrics
        self.keep_best = KeepBest(best.keep, Criterion(best.metric, best.mode, main, usual), self._weights)
        self._criteria = [self.keep_best.criterion]
        actions.append(self.keep_best)
        for callback in callbacks:
            if isinstance(callback, Callback):
                actions.append(CallUser(callback))
            elif isinstance(callback, Checkpoint):
                actions.append(SavePeriodically(callback, folders.save_point))
            elif isinstance(callback, EarlyStop):
                mode = callback.mode or (best.mode if callback.metric in (None, best.metric) else None)
                self._criteria.append(Criterion(callback.metric or best.metric, mode, self.sets, usual))
                actions.append(StopEarly(callback, self._criteria[-1]))
        if folders.saves:
            actions.append(SaveResumePoints(folders.save_point))

        seen: Counter[str] = Counter()
        for action in actions:
            seen[action.key] += 1
            action.key = f"{action.key} {seen[action.key]}"
        loop.actions = sorted(actions, key=lambda action: action.stage)
        self._users_may_log = any(isinstance(callback, Callback) for callback in callbacks)

    def prepare(self) -> None:
        """Traces the steps, and so learns whether the metrics that decide exist."""
        engine = self._engine
        engine.runner.prepare(self._loop.feed.source)
        self._loop.once_under_way = self._prepare_short_batches
        model = engine.runner.typed(engine.state)[: len(engine.scored_graph.paths)]
        names = {name: scorer.prepare(engine.scored_graph, model) for name, scorer in self._scorers.items()}
        names["train"] = engine.runner.metric_names()
        if None not in names.values():
            known = [f"{prefix}/{name}" for prefix, found in names.items() for name in found or ()]
            for criterion in self._criteria:
                criterion.resolve(known, complete=not (self._users_may_log and criterion.may_be_logged))

    def facts(self) -> dict[str, str]:
        """For the banner: which model is kept, once that is known."""
        criterion = self.keep_best.criterion
        if criterion.name is None:
            return {} if criterion.has_metric else {"keeps": "the final model"}
        return {"keeps": f"the model with the {'highest' if criterion.mode == 'max' else 'lowest'} {criterion.name}"}

    def _prepare_short_batches(self) -> None:
        self._engine.runner.prepare_short_batch(self._loop.feed.source)
        for scorer in self._scorers.values():
            scorer.prepare_short_batch()

    def _score(self, name: str) -> dict[str, Any]:
        loop, engine, started = self._loop, self._engine, time.monotonic()

        def heed_signals() -> None:
            late = time.monotonic() - started > _SECONDS_OF_SCORING_AFTER_A_SIGNAL
            if loop.signals.received and late and not cluster.several():
                raise Interrupted

        graph, arrays = engine.scored_graph, engine.scored_arrays()
        self._scored[name] = (loop.run.step, graph, arrays)
        moment = Moment(loop.run.step, loop.run.epoch, float(loop.progress()), engine.seed)
        return self._scorers[name](graph, arrays, moment, heed_signals)

    def _weights(self) -> HostArrays:
        """Exactly what was scored, even if a callback has changed the model since."""
        engine, run = self._engine, self._loop.run
        name = next((name for name in self.sets if (self.keep_best.criterion.name or "").startswith(f"{name}/")), "")
        step, graph, arrays = self._scored.get(name, (-1, engine.scored_graph, []))
        weights = devices.to_host(arrays if step == run.step else engine.scored_arrays())
        self._loop.refuse_nan(graph, weights)
        unsaved = set(graph.select(nnx.Intermediate))
        return {path: weights[i] for i, path in enumerate(graph.paths) if i not in unsaved}
