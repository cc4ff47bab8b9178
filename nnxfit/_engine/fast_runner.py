"""A step as a compiled loop over a block of batches."""

import warnings
from collections.abc import Sequence
from functools import cached_property, partial

import jax

from nnxfit._base.graph import Arrays, Graph
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._compiler import jaxprs
from nnxfit._engine.accumulator import Totals
from nnxfit._engine.explicit import Changes
from nnxfit._engine.guard import Weights
from nnxfit._engine.layout import Check, Layout
from nnxfit._engine.program import Program, StepRange, Trace
from nnxfit._engine.runner import Runner
from nnxfit._steps.complete import Step
from nnxfit.data._fields import BatchSpec

# A call should be long enough to hide its dispatch and, on the CPU, the mapping of its scratch memory, and
# short enough that a signal is heard within a few seconds. These are operations, never measured times,
# so that a run repeats bit for bit.
_WORK_PER_CALL = {"cpu": 1.2e11, "accelerator": 2e12}
_MAX_STEPS_PER_CALL = 256
_BLOCK_BYTES = 8 * 2**20
_MAX_BLOCK_BYTES = 2**30
_MANY_SHAPES = 12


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
        trains: whether the state lasts, and so takes the types that the step gives it.
        looped: the form that a resumed run had, or None to choose one.
    """

    def __init__(
        self,
        step: Step,
        check: Check | None,
        layout: Layout,
        watch: Stopwatch,
        *,
        trains: bool = False,
        steps_per_call: int | None = None,
        looped: bool | None = None,
    ) -> None:
        super().__init__(step, check, layout, watch)
        self._trains, self._steps_per_call = trains, steps_per_call
        self.looped = looped if layout.on_cpu else False
        self._traces: dict[BatchSpec, Trace] = {}
        self._programs: dict[BatchSpec, Program] = {}
        self._most_slots: dict[BatchSpec, int] = {}
        self._slots: dict[BatchSpec, int] = {}
        self._new_constants: Arrays = []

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

    def changing(self, spec: BatchSpec) -> Sequence[int]:
        program = self._program(spec)
        with self._watch("compiling"):
            program.wait()
        return program.changing if self._trains else ()

    def closes_over(self, arrays: Arrays) -> bool:
        constants, self._new_constants = set(map(id, self._new_constants)), []
        return bool(constants) and not constants.isdisjoint(map(id, arrays))

    def run(
        self, state: Arrays, totals: Totals | None, spec: BatchSpec, block: Arrays, steps: StepRange
    ) -> tuple[Changes, Totals]:
        program = self._program(spec)
        if not program.has_run:
            self.changing(spec)
            state, totals = self.typed(state), totals and self._fitting(totals)
        with self.layout.active():
            return program(state, totals or self._placed_zeros, block, steps)

    @cached_property
    def _placed_zeros(self) -> Totals:
        return self.layout.replicate(self._zeros)

    def _program(self, spec: BatchSpec) -> Program:
        if spec not in self._programs:
            trace, block = self._trace(spec), self.layout.block_types(spec, self._slots[spec] if self.looped else 1)
            assert self.accumulator is not None and self.looped is not None
            with self._watch("compiling"), self.layout.active():
                self._programs[spec] = Program(
                    trace,
                    self.accumulator,
                    self._types,
                    block,
                    self.layout,
                    looped=self.looped,
                    donate=bool(self.guards),
                )
        return self._programs[spec]

    def _trace(self, spec: BatchSpec) -> Trace:
        while spec not in self._traces:
            with self._watch("compiling"), self.layout.active():
                trace = Trace(partial(self._flat_step, spec), self._types, self._field_types(spec), self.layout)
            if not (self._trains and self._widen(trace)):
                self._traces[spec] = trace
                self._new_constants += trace.lifted.arrays if self._trains else ()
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
