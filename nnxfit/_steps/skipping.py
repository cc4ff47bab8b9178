"""Batches that `optax.apply_if_finite` skips."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnxfit._base.graph import Graph, replaced
from nnxfit._base.text import add_uniquely
from nnxfit._compat.optax_parts import Part, anatomy
from nnxfit._steps.readings import Reading, Sum, Tally, widen
from nnxfit._types import PyTree


class Skipping:
    """Made before a step, so that it can tell afterwards whether an optimizer has skipped it."""

    def __init__(self, model: nnx.Module, optimizers: Iterable[nnx.Optimizer]) -> None:
        self._model, self._optimizers = model, list(optimizers)
        self._before = limits_and_states(self._optimizers)
        self._graph = Graph(model) if self._before else None

    def settle(self, readings: dict[str, Reading]) -> dict[str, Reading]:
        """Undoes a skipped batch's effect on the readings and the model's statistics. Random streams still advance."""
        if (graph := self._graph) is None:
            return readings
        pairs = list(zip(self._before, limits_and_states(self._optimizers), strict=True))
        refused = jnp.array([after.total_notfinite > before.total_notfinite for (_, before), (_, after) in pairs])
        has_given_up = jnp.array([after.notfinite_count > limit for _, (limit, after) in pairs])
        skipped = refused.any() & ~has_given_up.any()

        changes, goes_on = graph.changes(self._model, graph.arrays), graph.select((nnx.Param, nnx.RngState))
        if undone := {i: jnp.where(skipped, graph.arrays[i], x) for i, x in changes.items() if i not in goes_on}:
            graph.write(self._model, replaced(graph.arrays, changes | undone))
        settled = {name: _unless(skipped, reading) for name, reading in readings.items()}
        add_uniquely(settled, "skipped_batches", Sum((widen(skipped),), float))
        return settled


def limits_and_states(optimizers: Iterable[nnx.Optimizer]) -> list[tuple[int, optax.ApplyIfFiniteState]]:
    """For each `apply_if_finite`, the most batches that it skips in a row, and its state."""

    def within(part: Part, state: PyTree) -> Iterator[tuple[int, optax.ApplyIfFiniteState]]:
        if isinstance(state, optax.ApplyIfFiniteState) and "max_consecutive_errors" in part.settings:
            yield part.settings["max_consecutive_errors"], state
        for _, child, its_state in part.with_states(state):
            yield from within(child, its_state)

    parts = [(part, each) for each in optimizers if "apply_if_finite" in (part := anatomy(each.tx)).names()]
    return [found for part, each in parts for found in within(part, nnx.as_pure(each.opt_state))]


def _unless(skipped: jax.Array, reading: Reading) -> Reading:
    if isinstance(reading, Sum):
        return replace(reading, values=tuple(jnp.where(skipped, 0, value) for value in reading.values))
    return replace(reading, counts=~skipped) if isinstance(reading, Tally) else reading
