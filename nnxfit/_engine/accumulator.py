"""Metrics that add up on the device."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.devices import to_host, unsplit
from nnxfit._base.graph import Arrays, Graph
from nnxfit._base.text import add_uniquely
from nnxfit._steps.readings import Latest, Reading, Sum, Tally, divide, watched_for_nan, widen, without_repeated_loss
from nnxfit._types import Leaf, Metric, PyTree


class Entry(NamedTuple):
    """One step's readings, packed so that adding them up costs few operations."""

    sums: jax.Array
    latest: jax.Array
    finite: jax.Array
    tally_inputs: list[tuple[dict[str, PyTree], jax.Array | None]]  # each with whether it counts


class Totals(NamedTuple):
    # A sum is high + low. The pair keeps about 48 bits, where one float32 stops counting at 2**24.
    high: Leaf
    low: Leaf
    latest: Leaf
    failed_at: Leaf  # the first step whose loss or guarded weights were not finite, or 0
    tallies: list[Arrays]


class _Counter:
    """The structure and the reset state of an `nnx.Metric`."""

    def __init__(self, metric: nnx.Metric) -> None:
        self.graph = Graph(metric)
        # A metric built inside the step holds tracers, of which only the shapes can be kept.
        self.graph.arrays = [
            np.zeros(a.shape, a.dtype) if isinstance(a, jax.core.Tracer) else a for a in self.graph.arrays
        ]

    def apply(self, arrays: Arrays, method: str, **inputs: PyTree) -> Arrays:
        metric = self.graph.merge(list(map(jnp.asarray, arrays)))
        getattr(metric, method)(**inputs)
        after = self.graph.read(metric, arrays)
        return [jnp.asarray(new, jnp.result_type(old)) for new, old in zip(after, self.graph.arrays, strict=True)]

    def update(self, arrays: Arrays, inputs: dict[str, PyTree], counts: jax.Array | None) -> Arrays:
        after = self.apply(arrays, "update", **inputs)
        return after if counts is None else [jnp.where(counts, *pair) for pair in zip(after, arrays, strict=True)]


class Accumulator:
    """Knows which readings a step gives, and how to add them up and read them off."""

    def __init__(self, readings: dict[str, Reading]) -> None:
        self._names = list(readings)
        self._sums = {
            name: (reading.finish, [jnp.shape(value) for value in reading.values])
            for name, reading in readings.items()
            if isinstance(reading, Sum)
        }
        self._latest = [name for name, reading in readings.items() if isinstance(reading, Latest)]
        self._counters = {n: _Counter(r.metric) for n, r in readings.items() if isinstance(r, Tally)}

    def pack(self, readings: dict[str, PyTree]) -> Entry:
        shapes = {name: each for name, (_, each) in self._sums.items()}
        other_shapes = {name: list(map(jnp.shape, r.values)) for name, r in readings.items() if isinstance(r, Sum)}
        if readings.keys() != set(self._names) or shapes != other_shapes:
            raise ValueError(
                f"A step must report the same metrics, of the same shapes, for every batch. It gave "
                f"{shapes or self._names} and then {other_shapes or list(readings)}."
            )
        return Entry(
            _vector([value for name in self._sums for value in readings[name].values]),
            _vector([readings[name].value for name in self._latest]),
            jnp.isfinite(_vector(watched_for_nan(readings))).all(),
            [(readings[name].inputs, readings[name].counts) for name in self._counters],
        )

    @cached_property
    def zeros(self) -> Totals:
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        size = sum(math.prod(shape) for _, shapes in self._sums.values() for shape in shapes)
        with jax.ensure_compile_time_eval():
            tallies = [to_host(counter.apply(counter.graph.arrays, "reset")) for counter in self._counters.values()]
        high, low, latest = (np.zeros(n, dtype) for n in (size, size, len(self._latest)))
        return Totals(high=high, low=low, latest=latest, failed_at=np.zeros((), np.int32), tallies=tallies)

    def add(self, totals: Totals, entry: Entry, step: jax.Array) -> Totals:
        # Knuth's two-sum: `lost` is exactly what rounding took from `high`.
        high = totals.high + entry.sums
        taken = high - totals.high
        lost = (totals.high - (high - taken)) + (entry.sums - taken)
        failed_at = jnp.where((totals.failed_at > 0) | entry.finite, totals.failed_at, step + 1)
        counting = zip(self._counters.values(), totals.tallies, entry.tally_inputs, strict=True)
        tallies = [counter.update(arrays, *inputs) for counter, arrays, inputs in counting]
        return Totals(high=high, low=totals.low + lost, latest=entry.latest, failed_at=failed_at, tallies=tallies)

    def read(self, totals: Totals) -> dict[str, Metric]:
        """Every metric, from totals on the host."""
        return without_repeated_loss(self._finish(totals))

    def _finish(self, totals: Totals) -> dict[str, Metric]:
        with np.errstate(all="ignore"):
            values = {name: finish(*sums) for name, finish, sums in self._unpack(_exact(totals))}
        values |= zip(self._latest, totals.latest, strict=True)
        for (name, counter), arrays in zip(self._counters.items(), totals.tallies, strict=True):
            values[name] = counter.graph.merge(list(map(jnp.asarray, arrays))).compute()
        flat: dict[str, Metric] = {}
        for name, value in _flatten({name: values[name] for name in self._names}, ""):
            add_uniquely(flat, name, value)
        return flat

    def names(self) -> list[str]:
        """What `read` may give. Sums of 1 stand in, since a user's `finish` may divide by them."""
        return list(self._finish(self.zeros._replace(high=self.zeros.high + 1)))

    def read_recent(self, totals: Totals, since: Totals | None) -> dict[str, float]:
        """The plain means between two totals on the host, and the latest values."""
        with np.errstate(all="ignore"):
            change = _exact(totals) - (0 if since is None else _exact(since))
            means = {name: float(divide(*sums)) for name, finish, sums in self._unpack(change) if finish is divide}
        return without_repeated_loss(means) | dict(zip(self._latest, map(float, totals.latest), strict=True))

    def _unpack(self, vector: np.ndarray) -> Iterator[tuple[str, Callable[..., Metric], list[np.ndarray]]]:
        at = 0
        for name, (finish, shapes) in self._sums.items():
            sums = []
            for shape in shapes:
                sums.append(vector[at : (at := at + math.prod(shape))].reshape(shape))
            yield name, finish, sums


def fetch(totals: Totals) -> Totals:
    """The totals on the host. This waits for the device."""
    leaves, structure = jax.tree.flatten(totals)
    return jax.tree.unflatten(structure, to_host(leaves))


def _vector(values: list[Leaf]) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    return jnp.concatenate([unsplit(widen(v)).astype(dtype).ravel() for v in values] or [jnp.zeros(0, dtype)])


def _exact(totals: Totals) -> np.ndarray:
    return totals.high.astype(np.float64) + np.where(np.isfinite(totals.high), totals.low, 0)


def _flatten(value: Metric, name: str) -> Iterator[tuple[str, Metric]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, f"{name}/{key}" if name else str(key))
    else:
        yield name, np.asarray(value) if np.ndim(value) else float(value)
