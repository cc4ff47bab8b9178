"""A step over blocks of any shape."""

import warnings
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from nnxfit._base.graph import Arrays, Graph, replaced
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.layout import Check, Layout
from nnxfit._engine.ledger import Entry, Ledger, Totals
from nnxfit._engine.program import Program, Schedule, Trace, clock_at
from nnxfit._steps.clock import Clock
from nnxfit._steps.complete import Step
from nnxfit.data._blocks import Block
from nnxfit.data._fields import BatchSpec
from nnxfit.data._source import Source

# A call should be long enough to hide its dispatch and, on the CPU, the mapping of its scratch memory, and
# short enough that a signal is heard within a second or two. These are operations, never measured times,
# so that a run repeats bit for bit.
_WORK_PER_CALL = {"cpu": 5e10, "accelerator": 2e11}
_MAX_STEPS_PER_CALL = 256
_BLOCK_BYTES = 8 * 2**20
_MAX_BLOCK_BYTES = 2**30
_MANY_SHAPES = 12


class Runner:
    """Keeps a program for each shape of batch, and picks how many steps a call does."""

    def __init__(
        self,
        step: Step,
        layout: Layout,
        watch: Stopwatch,
        *,
        trains: bool,
        check: Check | None = None,
        steps_per_call: int | None = None,
    ) -> None:
        self._step, self._layout, self._watch, self._trains = step, layout, watch, trains
        self._check, self._steps_per_call = check, steps_per_call
        self._eager = bool(jax.config.jax_disable_jit)
        self._graph: Any = None
        self._types: Arrays = []
        self._programs: dict[BatchSpec, Program] = {}
        self._capacities: dict[BatchSpec, int] = {}
        self.ledger: Ledger | None = None
        self.looped: bool | None = None  # one form serves a whole run, since the two differ in their bits

    def bind(self, graph: Graph, state: Arrays) -> None:
        """Says what the state is. Programs are kept unless its structure or types have changed."""
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in state]
        if graph is not self._graph or types != self._types:
            self._graph, self._types, self._programs = graph, types, {}

    def capacity(self, spec: BatchSpec) -> int:
        """The slots in a block of this shape. The first time, this traces the step and starts compiling."""
        if self._eager:
            return 1
        if spec not in self._programs:
            with self._watch("compiling"), self._layout.active():
                self._programs[spec] = self._build(spec)
        return self._capacities[spec]

    def prepare(self, source: Source) -> None:
        """Starts compiling for a source's usual batch, and checks what is at hand of its data."""
        self.capacity(source.specs[0])
        try:
            self._check_batch(source.first if source.arrays is None else source.arrays)
        except ValueError as error:
            raise ValueError(f"{source.name}: {error}") from None

    def prepare_short_batch(self, source: Source) -> None:
        self.capacity(source.specs[-1])

    def metric_names(self) -> list[str] | None:
        """None until the step has been traced, or under `jax.disable_jit()` has run."""
        return self.ledger.names() if self.ledger else None

    def typed(self, state: Arrays) -> Arrays:
        """The state in the types that the programs take, which tracing may have widened."""
        return [x if x.dtype == t.dtype else x.astype(t.dtype) for x, t in zip(state, self._types, strict=True)]

    def put(self, block: Block) -> Arrays:
        return self._layout.put(block, self._check)

    def _check_batch(self, batch: Any) -> None:
        if self._check is not None:
            self._check(batch)

    @cached_property
    def zeros(self) -> Totals:
        assert self.ledger is not None
        return self._layout.replicate(self.ledger.zeros())

    def run(
        self, state: Arrays, totals: Totals | None, spec: BatchSpec, block: Arrays, schedule: Schedule
    ) -> tuple[Arrays, Totals]:
        """Starts the steps of a schedule, and returns without waiting for them."""
        if self._eager:
            return self._run_eagerly(state, totals, spec, block, schedule)
        self.capacity(spec)
        program = self._programs[spec]
        if "executable" not in vars(program):
            with self._watch("compiling"):
                state, _ = self.typed(state), program.executable
            if totals and jax.tree.map(np.shape, totals) != jax.tree.map(np.shape, self.zeros):
                warnings.warn(
                    "The step reports other metrics than before the resume, so their means restart.", stacklevel=1
                )
                totals = None
        with self._layout.active():
            return program(state, totals or self.zeros, block, schedule)

    def _flat_step(self, spec: BatchSpec, state: Arrays, fields: Arrays, clock: Clock) -> tuple[dict[int, Any], Entry]:
        objects = self._graph.merge(state)
        readings = self._step(objects, self._layout.unpad(fields, spec), clock)
        self.ledger = self.ledger or Ledger(readings)
        return self._graph.changes(objects, state), self.ledger.pack(readings)

    def _build(self, spec: BatchSpec) -> Program:
        fields = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self._layout.block_types(spec, 1)]
        trace = Trace(partial(self._flat_step, spec), self._types, fields, self._layout)
        if self._trains and self._widen(trace):
            trace = Trace(partial(self._flat_step, spec), self._types, fields, self._layout)
        if spec not in self._capacities:
            self._capacities[spec] = self._plan(trace, spec)
            if len(self._capacities) == _MANY_SHAPES:
                warnings.warn(
                    f"The data has given {_MANY_SHAPES} shapes of batch, and each is compiled anew. Pad or bucket "
                    "it to a few shapes.",
                    stacklevel=1,
                )
        if self.looped is None:
            self.looped = self._capacities[spec] > 1
        block = self._layout.block_types(spec, self._capacities[spec])
        assert self.ledger is not None
        return Program(trace, self.ledger, self._types, block, self._layout, looped=self.looped, donate=self._trains)

    def _widen(self, trace: Trace) -> bool:
        """Gives the state the types that a step gives it, as when a float is added to a Variable(0)."""
        widened = False
        for i, after in trace.changes.items():
            before = self._types[i]
            if (dtype := jax.numpy.promote_types(before.dtype, after.dtype)) != before.dtype:
                self._types[i], widened = before.update(dtype=dtype), True
        if widened:
            self._programs.clear()
        return widened

    def _plan(self, trace: Trace, spec: BatchSpec) -> int:
        if self.looped is False:
            return 1
        if self._steps_per_call is not None:
            wanted, room = self._steps_per_call, _MAX_BLOCK_BYTES
        else:
            budget = _WORK_PER_CALL["cpu" if self._layout.on_cpu else "accelerator"]
            wanted, room = min(int(budget / max(trace.work, 1)), _MAX_STEPS_PER_CALL), _BLOCK_BYTES
        return max(min(wanted, room // max(spec.nbytes, 1)), 1)

    def _run_eagerly(
        self, state: Arrays, totals: Totals | None, spec: BatchSpec, block: Arrays, schedule: Schedule
    ) -> tuple[Arrays, Totals]:
        """Under `jax.disable_jit()`, the step sees real values, one batch at a time."""
        with self._layout.active():
            clock = clock_at(*self._layout.replicate((schedule.bounds, schedule.slots[0])))
            changes, entry = self._flat_step(spec, state, [field[0] for field in block], clock)
            self._check_batch(jax.tree.unflatten(spec.treedef, map(np.asarray, block)))
            assert self.ledger is not None
            totals = self.ledger.add(totals or self.zeros, entry, clock.step)
        return replaced(state, changes), totals
