"""Norms and histograms of the gradients, the updates and the parameters."""

import math
import warnings
from collections import defaultdict
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from nnxfit._base import cluster
from nnxfit._base.devices import to_host
from nnxfit._base.graph import KeyPath, name_of
from nnxfit._base.period import Period, as_period
from nnxfit._engine.engine import Engine
from nnxfit._engine.guard import Weights
from nnxfit._engine.observer import Observer
from nnxfit._engine.program import Work
from nnxfit._report.series import Histogram, histogram_of
from nnxfit._run.actions import Action, Boundary
from nnxfit._types import Json


@dataclass(frozen=True, kw_only=True)
class Watch:
    """Logs the size of the gradients, the updates and the trained parameters. It does not change the results.

    The L2 norms are logged as "grad_norm", "update_norm" and "param_norm", and for each layer under names such as
    "grad_norm/layers/0". The gradient is that of the latest step, before the optimizer clips it.

    Attributes:
        every: a `Period` of steps, samples or epochs, or a number of epochs.
        histograms: whether each parameter and its gradient also get a histogram.

    >>> from nnxfit import Watch, fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, optimizer=optax.sgd(0.1), num_epochs=1, callbacks=[Watch(every=1)], progress=False)
    >>> round(run.metrics["update_norm"] / run.metrics["grad_norm"], 3)  # SGD's learning rate
    0.1
    """

    every: Period | int
    histograms: bool = True

    def __post_init__(self) -> None:
        if as_period("every", self.every).seconds:
            raise ValueError(
                "Watch must know in advance which step to measure, so every= must be in steps, samples or epochs."
            )


class Watcher(Action):
    """Computes the gradient separately just before a step, and compares the parameters before and after it."""

    sees_step = True

    def __init__(self, watch: Watch, engine: Engine, key: str, saved: Json) -> None:
        self.key = key
        self.every = as_period("every", watch.every)
        self._engine = engine
        self._gradients = _Measures(watch.histograms)
        self._observer: Observer | None = None
        self._params: dict[KeyPath, int] = {}
        self._before: dict[KeyPath, np.ndarray] | None = None
        self._measured = saved  # until it is logged

    def before_step(self, work: Work) -> None:
        runner, graph, state = self._engine.runner, self._engine.state.graph, self._engine.state.arrays
        if self._observer is None or self._observer.graph is not graph:
            self._observer = Observer(runner, graph, self._gradients.add)
            self._params = {graph.paths[i][1:]: i for i in sorted(Weights.of(graph).params)}
        self._gradients.clear()
        self._observer(runner.typed(state), work)
        names = {tuple(path) for found in cluster.gather(list(self._gradients.squares)) for path in found}
        if not names:
            warnings.warn("Watch logs no gradients, since the step does not call optimizer.update.", stacklevel=1)
        trained = [path for path in self._params if path in names] if names <= self._params.keys() else []
        self._before = self._read(trained or list(self._params))

    def after_step(self) -> None:
        if (before := self._before) is not None:
            updates, params = _Measures(False), _Measures(self._gradients.has_histograms)
            for path, after in self._read(list(before)).items():
                updates.add(path, after - before[path])
                params.add(path, after)
            measured = {
                "norms": self._gradients.norms("grad_norm") | updates.norms("update_norm") | params.norms("param_norm"),
                "histograms": self._gradients.named("gradients") | params.named("parameters"),
            }
            self._before, self._measured = None, max(cluster.gather(measured), key=lambda each: len(each["norms"]))

    def act(self, at: Boundary) -> None:
        if measured := self._measured:
            at.record(self.key, measured["norms"])
            for name, (edges, counts) in measured["histograms"].items():
                at.media[name] = Histogram(edges=np.array(edges), counts=np.array(counts))
        self._measured = None

    def state(self) -> Json:
        return self._measured

    def _read(self, paths: list[KeyPath]) -> dict[KeyPath, np.ndarray]:
        arrays = to_host([self._engine.state.arrays[self._params[path]] for path in paths])
        return {
            p: x.astype(jnp.promote_types(x.dtype, np.float32), copy=False) for p, x in zip(paths, arrays, strict=True)
        }


class _Measures:
    """The sum of squares and the histogram of each of some arrays."""

    def __init__(self, has_histograms: bool) -> None:
        self.has_histograms = has_histograms
        self.squares: dict[KeyPath, float] = {}
        self._histograms: dict[KeyPath, Histogram] = {}

    def clear(self) -> None:
        self.squares.clear()
        self._histograms.clear()

    def add(self, path: KeyPath, values: np.ndarray) -> None:
        values = (np.abs(values) if np.iscomplexobj(values) else values).ravel()
        self.squares[path] = float(np.einsum("i,i", values, values, dtype=np.float64))
        if self.has_histograms:
            self._histograms[path] = histogram_of(values)

    def norms(self, name: str) -> dict[str, float]:
        sums: defaultdict[str, float] = defaultdict(float)
        for path, squares in sorted(self.squares.items()):
            sums[name] += squares
            sums[f"{name}/{name_of(path[:-1] or path)}"] += squares
        return {each: math.sqrt(total) for each, total in sums.items()}

    def named(self, name: str) -> dict[str, Json]:
        return {
            f"{name}/{name_of(path)}": [each.edges.tolist(), each.counts.tolist()]
            for path, each in sorted(self._histograms.items())
        }
