"""A step over blocks of any shape, and the plain way to run it."""

import warnings
import weakref
from collections.abc import Sequence
from functools import cached_property, partial

import jax
import numpy as np
from flax import nnx

from nnxfit._base import devices
from nnxfit._base.graph import Arrays, Graph, replaced
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.accumulator import Accumulator, Entry, Totals
from nnxfit._engine.explicit import Changes
from nnxfit._engine.guard import Weights, is_small
from nnxfit._engine.layout import Check, Layout
from nnxfit._engine.program import StepRange, clock_at
from nnxfit._steps.clock import Clock
from nnxfit._steps.complete import Step
from nnxfit._types import Leaf, PyTree
from nnxfit.data._blocks import Block, Destination
from nnxfit.data._fields import BatchSpec
from nnxfit.data._source import Source


class Runner:
    """Runs one step a call under `nnx.jit`, and uses nothing of JAX's insides. `FastRunner` improves on it.

    Attributes:
        accumulator: None until the step has been traced.
        looped: whether calls hold a loop over steps. One form serves a whole run, since the two differ in their bits.
        guards: whether each step checks its new weights, because the earlier state is not kept. None until traced.
    """

    def __init__(self, step: Step, check: Check | None, layout: Layout, watch: Stopwatch) -> None:
        self.layout, self.step, self._check, self._watch = layout, step, check, watch
        self.accumulator: Accumulator | None = None
        self.looped: bool | None = False
        self.guards: bool | None = None
        self._graph: Graph = Graph(())
        self._weights: Weights | None = None
        self._types: list[jax.ShapeDtypeStruct] = []
        one_step = weakref.WeakMethod(self._one_step)  # a cycle would keep the model alive after the run
        self._jitted = nnx.jit(lambda *arguments: one_step()(*arguments), static_argnums=0)  # type: ignore[misc]

    def bind(self, graph: Graph, state: Arrays, weights: Weights | None = None) -> None:
        """Says what the state is and, for training, where the model lies in it."""
        self._weights, self.guards = weights, self.guards if graph is self._graph else None
        self._graph, self._types = graph, [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in state]

    def prepare(self, source: Source) -> None:
        """Traces the step for a source's usual batch, and checks what is at hand of its data."""
        self.capacity(source.specs[0], source.most_in_a_row(source.specs[0]))
        try:
            if self._check is not None:
                self._check(source.first if source.arrays is None else source.arrays)
        except ValueError as error:
            raise ValueError(f"{source.name}: {error}") from None

    def prepare_short_batch(self, source: Source) -> None:
        self.capacity(source.specs[-1], source.most_in_a_row(source.specs[-1]))

    def capacity(self, spec: BatchSpec, most_in_a_row: int) -> int:
        """The slots in a block of this shape."""
        if self.accumulator is None and not jax.config.jax_disable_jit:  # so that mistakes show before the first step
            with self._watch("compiling"), self.layout.active():
                clock = jax.eval_shape(clock_at, *(jax.ShapeDtypeStruct((n,), np.uint32) for n in (4, 3)))
                jax.eval_shape(partial(self._flat_step, spec), self._types, self._field_types(spec), clock, 0)
        return 1

    def metric_names(self) -> list[str] | None:
        """None until the step has been traced, or under `jax.disable_jit()` has run."""
        return self.accumulator.names() if self.accumulator else None

    def typed(self, state: Arrays) -> Arrays:
        """The state in the types that the step takes."""
        return state

    def changing(self, spec: BatchSpec) -> Sequence[int]:
        """The positions of the arrays whose buffers a call reuses if it guards. This waits for the compiler."""
        return ()

    def closes_over(self, arrays: Arrays) -> bool:
        """Whether a step that was traced since the last such question has one of these arrays as a constant."""
        return False

    def destination(self) -> Destination:
        return Destination(self.capacity, self.layout.own_rows, self._check or (lambda block: None))

    def put(self, block: Block) -> Arrays:
        return self.layout.put(block, self._check)

    def run(
        self, state: Arrays, totals: Totals | None, spec: BatchSpec, block: Arrays, steps: StepRange
    ) -> tuple[Changes, Totals]:
        """Starts the steps, and returns without waiting for them."""
        with self.layout.active():
            objects, counters = self._graph.merge(state), self.layout.replicate((steps.bounds, steps.slots[0]))
            totals = self._jitted(spec, objects, totals and self._fitting(totals), block, *counters)
            changes = self._graph.changes(objects, state)
        placed = devices.place(list(changes.values()), [state[i].sharding for i in changes])
        return dict(zip(changes, placed, strict=True)), jax.device_put(totals, self.layout.everywhere)

    def _one_step(
        self, spec: BatchSpec, objects: PyTree, totals: Totals | None, block: Arrays, bounds: jax.Array, slot: jax.Array
    ) -> Totals:
        clock = clock_at(bounds, slot)
        state = Graph(objects).arrays
        changes, entry = self._flat_step(
            spec, state, [field[0] for field in block], clock, totals.failed_at if totals else 0
        )
        self._graph.write(objects, replaced(state, changes))
        assert self.accumulator is not None
        return self.accumulator.add(totals or jax.tree.map(jax.numpy.asarray, self._zeros), entry, clock.step)

    def _readings(self, objects: PyTree, batch: PyTree, clock: Clock) -> Entry:
        readings = self.step(objects, batch, clock)
        self.accumulator = self.accumulator or Accumulator(readings)
        return self.accumulator.pack(readings)

    def _flat_step(
        self, spec: BatchSpec, state: Arrays, fields: Arrays, clock: Clock, failed_at: Leaf
    ) -> tuple[Changes, Entry]:
        shardings, batch = [each.sharding for each in self._types], self.layout.unpad(fields, spec)
        changes, entry = self.layout.call(self._graph, self._readings, shardings, state, batch, clock)
        if self.guards is None:
            # Weights that are split over processes could only be checked by gathering them after each call.
            are_at_hand = all(each.is_fully_addressable or each.is_fully_replicated for each in shardings)
            is_kept = are_at_hand and is_small(changes, on_cpu=self.layout.on_cpu)
            self.guards = self._weights is not None and not is_kept
        if self._weights is None or not self.guards:
            return changes, entry
        changes, ruins = self._weights.guarded(state, changes, (failed_at > 0) | ~entry.finite)
        return changes, entry._replace(finite=entry.finite & ~ruins)

    def _field_types(self, spec: BatchSpec) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self.layout.block_types(spec, 1)]

    @cached_property
    def _zeros(self) -> Totals:
        assert self.accumulator is not None
        with jax.ensure_compile_time_eval():
            return self.accumulator.zeros()

    def _fitting(self, totals: Totals) -> Totals | None:
        if self.accumulator is None or jax.tree.map(np.shape, totals) == jax.tree.map(np.shape, self._zeros):
            return totals
        warnings.warn("The step reports other metrics than before the resume, so their means restart.", stacklevel=1)
        return None
