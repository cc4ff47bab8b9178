"""Running a step over blocks of batches: plainly under `nnx.jit`, or as a compiled loop."""

import gc
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import jax
import numpy as np
from flax import nnx

from nnxfit._base import devices
from nnxfit._base.graph import Arrays, Graph, replaced
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._compiler import jaxprs
from nnxfit._engine.accumulator import Accumulator, Entry, Totals
from nnxfit._engine.explicit import Changes
from nnxfit._engine.guard import Weights, is_small
from nnxfit._engine.layout import Check, Layout
from nnxfit._engine.memory import Demand
from nnxfit._engine.program import Findings, Program, StepRange, Trace, clock_at
from nnxfit._steps.clock import Clock
from nnxfit._steps.complete import Step
from nnxfit._types import Leaf, PyTree
from nnxfit.data._blocks import Block, Destination
from nnxfit.data._fields import BatchSpec
from nnxfit.data._source import Source

# A call should be long enough to hide its dispatch and, on the CPU, the mapping of its scratch memory, and
# short enough that a signal is heard within a few seconds. These are operations, never measured times,
# so that a run repeats bit for bit.
_WORK_PER_CALL = {"cpu": 1.2e11, "accelerator": 2e12}
_MAX_STEPS_PER_CALL = 256
_BLOCK_BYTES = 8 * 2**20
_MAX_BLOCK_BYTES = 2**30
_MANY_SHAPES = 12


class Runner:
    """Runs one step a call under `nnx.jit`, and uses nothing of JAX's insides. `FastRunner` improves on it.

    Attributes:
        looped: whether calls hold a loop over steps. One form serves a whole run, since the two differ in their bits.
    """

    def __init__(self, step: Step, check: Check | None, layout: Layout, watch: Stopwatch) -> None:
        self.step = step
        self.layout = layout
        self.looped: bool | None = False
        self._check = check
        self._watch = watch
        self._found = Findings()
        self._graph: Graph = Graph(())
        self._weights: Weights | None = None
        self._types: list[jax.ShapeDtypeStruct] = []
        self._largest: BatchSpec | None = None
        one_step = weakref.WeakMethod(self._one_step)  # a cycle would keep the model alive after the run
        self._jitted = nnx.jit(lambda *arguments: one_step()(*arguments), static_argnums=(0, 1))  # type: ignore[misc]

    @property
    def accumulator(self) -> Accumulator | None:
        """None until the step has been traced or, under `jax.disable_jit()`, has run."""
        return self._found.accumulator

    @property
    def guards(self) -> bool:
        return bool(self._found.guards)

    def bind(self, graph: Graph, state: Arrays, weights: Weights | None = None) -> None:
        """Says what the state is and, for training, where the model lies in it."""
        if graph is not self._graph:
            self._found = replace(self._found, guards=None)
        self._graph = graph
        self._weights = weights
        self._types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in state]

    def prepare(self, source: Source) -> list[str] | None:
        """Traces the step for a source's usual batch, checks what is at hand of its data, and names the metrics."""
        self.capacity(source.specs[0], source.most_in_a_row(source.specs[0]))
        try:
            if self._check is not None:
                self._check(source.first if source.arrays is None else source.arrays)
        except ValueError as error:
            raise ValueError(f"{source.name}: {error}") from None
        return self.accumulator.names() if self.accumulator else None

    def prepare_short_batch(self, source: Source) -> None:
        self.capacity(source.specs[-1], source.most_in_a_row(source.specs[-1]))

    def capacity(self, spec: BatchSpec, most_in_a_row: int) -> int:
        """The slots in a block of this shape."""
        if self.accumulator is None and not jax.config.jax_disable_jit:  # so that mistakes show before the first step
            with self._watch("compiling"), self.layout.active():
                clock = jax.eval_shape(clock_at, *(jax.ShapeDtypeStruct((n,), np.uint32) for n in (4, 3)))
                step = partial(self._flat_step, spec, self._found)
                *_, self._found = jax.eval_shape(step, self._types, self._field_types(spec), clock, 0)
        return 1

    def typed(self, state: Arrays) -> Arrays:
        """The state in the types that the step takes."""
        return state

    def compile(self, spec: BatchSpec) -> Sequence[int]:
        """Waits for the compiler, and gives the positions of the arrays whose buffers a call reuses if it guards."""
        return ()

    def closes_over(self, arrays: Iterable[Leaf]) -> bool:
        """Whether a trace of the step has one of these arrays as a constant."""
        return False

    def destination(self) -> Destination:
        return Destination(self.capacity, self.layout.own_rows, self._check or (lambda block: None))

    def put(self, block: Block) -> Arrays:
        if self._largest is None or (block.spec != self._largest and block.spec.nbytes > self._largest.nbytes):
            self._largest = block.spec
        return self.layout.put(block, self._check)

    def demand(self) -> Demand | None:
        """None before the first batch."""
        return self._largest and Demand(self._largest.size, self._types, self.layout, needs=None)

    def run(
        self, state: Arrays, totals: Totals | None, spec: BatchSpec, block: Arrays, steps: StepRange
    ) -> tuple[Changes, Totals]:
        """Starts the steps, and returns without waiting for them."""
        with self.layout.active():
            objects, counters = self._graph.merge(state), self.layout.replicate((steps.bounds, steps.slots[0]))
            totals = totals and self._fitting(totals)
            totals, self._found = self._jitted(spec, self._found, objects, totals, block, *counters)
            changes = self._graph.changes(objects, state)
        placed = devices.place(list(changes.values()), [state[i].sharding for i in changes])
        return dict(zip(changes, placed, strict=True)), jax.device_put(totals, self.layout.everywhere)

    def _one_step(
        self,
        spec: BatchSpec,
        known: Findings,
        objects: PyTree,
        totals: Totals | None,
        block: Arrays,
        *counters: jax.Array,
    ) -> tuple[Totals, Findings]:
        clock, state, fields = clock_at(*counters), Graph(objects).arrays, [field[0] for field in block]
        changes, entry, found = self._flat_step(spec, known, state, fields, clock, totals.failed_at if totals else 0)
        self._graph.write(objects, replaced(state, changes))
        assert found.accumulator is not None
        totals = totals or jax.tree.map(jax.numpy.asarray, found.accumulator.zeros)
        return found.accumulator.add(totals, entry, clock.step), found

    def _flat_step(
        self, spec: BatchSpec, known: Findings, state: Arrays, fields: Arrays, clock: Clock, failed_at: Leaf
    ) -> tuple[Changes, Entry, Findings]:
        """`known` is what earlier traces have found, which this one must agree with."""

        def measure(objects: PyTree, batch: PyTree, clock: Clock) -> tuple[Entry, Findings]:
            readings = self.step(objects, batch, clock)
            accumulator = known.accumulator or Accumulator(readings)
            return accumulator.pack(readings), replace(known, accumulator=accumulator)

        shardings, batch = [each.sharding for each in self._types], self.layout.unpad(fields, spec)
        changes, (entry, found) = self.layout.call(self._graph, measure, shardings, state, batch, clock)
        if found.guards is None:
            # Weights that are split over processes could only be checked by gathering them after each call.
            are_at_hand = all(each.is_fully_addressable or each.is_fully_replicated for each in shardings)
            is_kept = are_at_hand and is_small(changes, on_cpu=self.layout.on_cpu)
            found = replace(found, guards=self._weights is not None and not is_kept)
        if self._weights is None or not found.guards:
            return changes, entry, found
        changes, ruins = self._weights.guarded(state, changes, (failed_at > 0) | ~entry.finite)
        return changes, entry._replace(finite=entry.finite & ~ruins), found

    def _field_types(self, spec: BatchSpec) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self.layout.block_types(spec, 1)]

    def _fitting(self, totals: Totals) -> Totals | None:
        if self.accumulator is None or jax.tree.map(np.shape, totals) == jax.tree.map(np.shape, self.accumulator.zeros):
            return totals
        warnings.warn("The step reports other metrics than before the resume, so their means restart.", stacklevel=1)
        return None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes many objects that last. Python would search them for cycles again and again, and find few."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def why_not_fast() -> str | None:
    """What rules the fast runner out at present, if anything."""
    if jax.config.jax_disable_jit or jax.config.jax_debug_nans:
        return "jax.disable_jit is on" if jax.config.jax_disable_jit else "jax.debug_nans is on"
    return None if jaxprs.are_known() else f"nnxfit does not know the insides of JAX {jax.__version__}"


class FastRunner(Runner):
    """Keeps a program for each shape of batch, and picks how many steps a call does.

    Only on a CPU is a call a compiled loop. A GPU would wait for the host at each turn of a loop whose length is
    an input. So on an accelerator, a call starts its steps one after another, with one program and one transfer.

    Args:
        looped: the form that a resumed run had, or None to choose one.
    """

    def __init__(
        self,
        step: Step,
        check: Check | None,
        layout: Layout,
        watch: Stopwatch,
        *,
        steps_per_call: int | None = None,
        looped: bool | None = None,
    ) -> None:
        super().__init__(step, check, layout, watch)
        self._steps_per_call = steps_per_call
        self.looped = looped if layout.on_cpu else False
        self._traces: dict[BatchSpec, Trace] = {}
        self._programs: dict[BatchSpec, Program] = {}
        self._most_slots: dict[BatchSpec, int] = {}
        self._slots: dict[BatchSpec, int] = {}

    @property
    def _trains(self) -> bool:
        """Whether the state lasts, and so takes the types that the step gives it."""
        return self._weights is not None

    def bind(self, graph: Graph, state: Arrays, weights: Weights | None = None) -> None:
        """Programs are kept unless the state's structure or types have changed."""
        before = (self._graph, self._types)
        super().bind(graph, state, weights)
        if before != (self._graph, self._types):
            self._traces, self._programs = {}, {}

    def capacity(self, spec: BatchSpec, most_in_a_row: int) -> int:
        """The first time for a shape, this traces the step and starts compiling."""
        if spec not in self._most_slots:
            self._most_slots[spec] = self._plan(self._trace(spec), spec)
            self.looped = self._most_slots[spec] > 1 if self.looped is None else self.looped
            if len(self._most_slots) == _MANY_SHAPES:
                warnings.warn(
                    f"The data has given {_MANY_SHAPES} shapes of batch, and each is compiled anew. Pad or bucket "
                    "it to a few shapes.",
                    stacklevel=1,
                )
        # A power of two, so that data sets of about one size share a program. A loop needs two slots to stay a loop.
        slots = min(self._most_slots[spec], max(1 << (most_in_a_row - 1).bit_length(), 2))
        if self._slots.get(spec) != slots:
            self._slots[spec] = slots
            self._programs.pop(spec, None)
        self._program(spec)
        return slots

    def typed(self, state: Arrays) -> Arrays:
        """Tracing may have widened the types."""
        return [x if x.dtype == t.dtype else x.astype(t.dtype) for x, t in zip(state, self._types, strict=True)]

    def compile(self, spec: BatchSpec) -> Sequence[int]:
        program = self._program(spec)
        with self._watch("compiling"):
            program.wait()
        return program.changing if self._trains else ()

    def closes_over(self, arrays: Iterable[Leaf]) -> bool:
        constants = {id(array) for trace in self._traces.values() for array in trace.lifted.arrays}
        return bool(constants) and not constants.isdisjoint(map(id, arrays))

    def demand(self) -> Demand | None:
        demand, program = super().demand(), self._largest and self._programs.get(self._largest)
        return demand._replace(needs=program.needs()) if demand and program else demand

    def run(
        self, state: Arrays, totals: Totals | None, spec: BatchSpec, block: Arrays, steps: StepRange
    ) -> tuple[Changes, Totals]:
        program = self._program(spec)
        if not program.has_run:
            self.compile(spec)
            state, totals = self.typed(state), totals and self._fitting(totals)
        with self.layout.active():
            return program(state, totals or self._placed_zeros, block, steps)

    @cached_property
    def _placed_zeros(self) -> Totals:
        assert self.accumulator is not None
        return self.layout.replicate(self.accumulator.zeros)

    def _program(self, spec: BatchSpec) -> Program:
        if spec not in self._programs:
            trace, block = self._trace(spec), self.layout.block_types(spec, self._slots[spec] if self.looped else 1)
            assert self.looped is not None
            with self._watch("compiling"), self.layout.active(), _collector_paused():
                self._programs[spec] = Program(trace, self._types, block, self.layout, looped=self.looped)
        return self._programs[spec]

    def _trace(self, spec: BatchSpec) -> Trace:
        while spec not in self._traces:
            with self._watch("compiling"), self.layout.active(), _collector_paused():
                step = partial(self._flat_step, spec, self._found)
                trace = Trace(step, self._types, self._field_types(spec), self.layout)
            self._found = trace.findings
            if not (self._trains and self._widen(trace)):
                self._traces[spec] = trace
        return self._traces[spec]

    def _widen(self, trace: Trace) -> bool:
        """Gives the state the types that a step gives it, as when a float is added to a Variable(0)."""
        before = list(self._types)
        for i, after in trace.changes.items():
            self._types[i] = before[i].update(dtype=jax.numpy.promote_types(before[i].dtype, after.dtype))
        if widened := before != self._types:
            self._traces, self._programs = {}, {}
        return widened

    def _plan(self, trace: Trace, spec: BatchSpec) -> int:
        if self.looped is False and self.layout.on_cpu:
            return 1
        if self._steps_per_call is not None:
            wanted, room = self._steps_per_call, _MAX_BLOCK_BYTES
        else:
            budget = _WORK_PER_CALL["cpu" if self.layout.on_cpu else "accelerator"]
            wanted, room = min(int(budget / max(trace.work, 1)), _MAX_STEPS_PER_CALL), _BLOCK_BYTES
        return max(min(wanted, room // max(spec.nbytes, 1)), 1)
