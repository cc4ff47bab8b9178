"""Scoring data sets during a run."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass

from flax import nnx

from nnxfit._base import checks
from nnxfit._base.graph import Arrays, Graph
from nnxfit._base.period import Period, as_period
from nnxfit._engine.engine import Engine
from nnxfit._engine.inference import Moment, Scorer
from nnxfit._run.actions import Action, Stage
from nnxfit._run.checkpointer import refuse_nan
from nnxfit._run.signals import Signals
from nnxfit._run.state import Boundary
from nnxfit._store.shards import Copier, Tree
from nnxfit._types import Data, PyTree

# After a signal, an evaluation that needs a loader or takes longer than this is dropped, and done on resuming.
_SECONDS_OF_SCORING_AFTER_A_SIGNAL = 1.0


@dataclass(frozen=True, eq=False)
class Evaluate:
    """Evaluates the model on an extra data set, once every period and at the last step.

    Attributes:
        data: the data set, in any form that `test_ds` may have.
        eval_step: as for `fit`. None computes the same metrics as for `test_ds`.
        every: a `Period`, or a number of epochs.
        name: the metrics are logged as `<name>/<metric>`.
        max_batches: evaluates only this many batches from the start. None means all.

    >>> from nnxfit import Evaluate, fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=3, callbacks=[Evaluate(data, every=2, name="valid")], progress=False)
    >>> [row["epoch"] for row in run.history if "valid/loss" in row]
    [2, 3]
    """

    data: Data
    eval_step: Callable[..., PyTree] | None = None
    _: KW_ONLY
    every: Period | int
    name: str
    max_batches: int | None = None

    def __post_init__(self) -> None:
        as_period("every", self.every)
        if not isinstance(self.name, str) or not self.name or self.name in ("train", "live", "metric"):
            raise ValueError(
                f"name must be a string other than 'train', 'live' and 'metric', got {checks.brief(self.name)}."
            )
        if self.eval_step is not None:
            checks.function("eval_step", self.eval_step, "eval_step(model, batch)")
        if self.max_batches is not None:
            object.__setattr__(self, "max_batches", checks.whole("max_batches", self.max_batches))


class Evaluator:
    """Scores the run's data sets, each by its own scorer.

    Args:
        fraction: gives the part of the run that is done at a step.
    """

    def __init__(
        self, engine: Engine, scorers: Mapping[str, Scorer], signals: Signals, fraction: Callable[[Boundary], float],
        copier: Copier,
    ) -> None:  # fmt: skip
        self._copier = copier
        self._engine, self._scorers, self._signals, self._fraction = engine, scorers, signals, fraction
        self._scored: dict[str, tuple[Graph, Arrays]] = {}  # at the present step

    def prepare(self) -> dict[str, list[str] | None]:
        """Traces the steps, and gives the names of each set's metrics where they can be known yet."""
        return {name: scorer.prepare(*self._engine.scored_model()) for name, scorer in self._scorers.items()}

    def prepare_short_batches(self) -> None:
        for scorer in self._scorers.values():
            scorer.prepare_short_batch()

    def score(self, name: str, at: Boundary) -> None:
        scorer, started = self._scorers[name], time.monotonic()

        def reading() -> AbstractContextManager[None]:
            brief = scorer.source.in_memory and time.monotonic() - started < _SECONDS_OF_SCORING_AFTER_A_SIGNAL
            return nullcontext() if brief else self._signals.interruptible()

        graph, arrays = self._scored[name] = self._engine.scored_model()
        moment = Moment(at.done.steps, at.epoch, self._fraction(at), self._engine.seed)
        values = scorer(graph, arrays, moment, reading)
        at.record(name, {f"{name}/{metric}": value for metric, value in values.items()})

    def measured(self, metric: str | None) -> tuple[Graph, Arrays]:
        """Exactly the model that this metric was measured on, even if a callback has changed it since."""
        scored = (each for name, each in self._scored.items() if (metric or "").startswith(f"{name}/"))
        return next(scored, None) or self._engine.scored_model()

    def weights(self, graph: Graph, arrays: Arrays, step: int) -> Tree:
        """A copy on the host, for a checkpoint."""
        unsaved = set(graph.select(nnx.Intermediate))
        weights = self._copier.copy({path: arrays[i] for i, path in enumerate(graph.paths) if i not in unsaved}, step)
        refuse_nan(graph, list(map(weights.get, graph.paths)), step)
        return weights

    def forget(self) -> None:
        """Frees the models that were scored at this step."""
        self._scored.clear()


class Score(Action):
    stage = Stage.EVALUATE

    def __init__(self, settings: Evaluate, evaluator: Evaluator) -> None:
        self.every, self._name, self._evaluator = as_period("every", settings.every), settings.name, evaluator

    def act(self, at: Boundary) -> None:
        self._evaluator.score(self._name, at)
