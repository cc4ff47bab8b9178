"""One step for one shape of batch: traced once, and compiled to run over a range of a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from nnxfit._base.graph import Arrays
from nnxfit._compiler import jaxprs, rewrites, sharing
from nnxfit._engine import cache
from nnxfit._engine.accumulator import Accumulator, Entry, Totals
from nnxfit._engine.layout import Layout
from nnxfit._engine.memory import Needs
from nnxfit._steps.clock import Clock
from nnxfit._types import Leaf, PyTree
from nnxfit.data._fields import BatchSpec


@jax.tree_util.register_static
@dataclass(frozen=True)
class Findings:
    """What tracing a step shows. It holds no arrays, so a traced function can return it.

    Attributes:
        guards: whether each step checks its new weights, because the earlier state is not kept.
    """

    accumulator: Accumulator | None = None
    guards: bool | None = None


# (state, a batch's fields, clock, totals.failed_at) -> (the arrays that changed, the step's readings, the findings)
FlatStep = Callable[[Arrays, Arrays, Clock, jax.Array], tuple[dict[int, Leaf], Entry, Findings]]


class StepRange(NamedTuple):
    """Which slots of a block a call runs, and what the clock shows at each.

    These are inputs and never constants, so no period, epoch or seed causes a compilation.
    """

    bounds: Leaf  # start, stop, epoch, seed
    slots: Leaf  # for each slot: step, the number that its key is drawn from, and the bits of its progress

    @staticmethod
    def of(
        *, capacity: int, start: int, epoch: int, seed: int, steps: Leaf, draws: Leaf, progress: Leaf
    ) -> "StepRange":
        slots = np.zeros((capacity, 3), np.uint32)
        used = slots[start : start + len(draws)]
        used[:, 0], used[:, 1], used[:, 2] = steps, draws, np.asarray(progress, np.float32).view(np.uint32)
        return StepRange(np.array([start, start + len(draws), epoch, seed], np.uint32), slots)

    @property
    def length(self) -> int:
        return int(self.bounds[1] - self.bounds[0])

    @property
    def first_step(self) -> int:
        return int(self.slots[self.bounds[0], 0])

    def only(self, offset: int) -> "StepRange":
        start = int(self.bounds[0]) + offset
        return self._replace(bounds=np.array([start, start + 1, *self.bounds[2:]], np.uint32))


class Work(NamedTuple):
    """Steps to run, over slots of a block."""

    spec: BatchSpec
    block: Arrays
    steps: StepRange


def clock_at(bounds: jax.Array, slot: jax.Array) -> Clock:
    key = jax.random.fold_in(jax.random.key(bounds[3]), slot[1])
    progress = jax.lax.bitcast_convert_type(slot[2], jnp.float32)
    return Clock(slot[0].astype(jnp.int32), bounds[2].astype(jnp.int32), progress, key)


class Trace:
    """A step as a jaxpr. This is the only time that the user's Python runs."""

    def __init__(self, step: FlatStep, state: Arrays, fields: Arrays, layout: Layout) -> None:
        def one(state: Arrays, fields: Arrays, bounds: jax.Array, slot: jax.Array, failed_at: jax.Array) -> PyTree:
            return step(state, fields, clock_at(bounds, slot), failed_at)

        counters = [jax.ShapeDtypeStruct((n,), np.uint32) for n in (4, 3)] + [jax.ShapeDtypeStruct((), np.int32)]
        closed, outputs = jax.make_jaxpr(one, return_shape=True)(state, fields, *counters)
        self.changes, self.entry, self.findings = outputs
        self.work = jaxprs.work(closed)
        if layout.on_cpu:
            closed = rewrites.for_cpu(closed, one_device=layout.mesh is None)
        self.lifted = sharing.lift_constants(rewrites.without_padding(closed, layout.mesh, layout.parts))


class Program:
    """A trace, compiled for blocks of one capacity.

    The looped form runs any range of slots, and gives the same bits however steps are grouped into calls.
    The plain form runs one slot, and its bits may differ from the looped form's. It is compiled for blocks of one
    slot, and is called for each slot of a larger block.
    """

    def __init__(self, trace: Trace, state: Arrays, block: Arrays, layout: Layout, *, looped: bool) -> None:
        accumulator, donate = trace.findings.accumulator, trace.findings.guards
        self.changing = sorted(trace.changes)
        self.has_run, self._looped, self._layout = False, looped, layout
        self._fixed = [i for i in range(len(state)) if i not in trace.changes]
        self._constants = [*layout.constants(trace.lifted.arrays), *layout.replicate(trace.lifted.scalars)]
        constants = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), self._constants)

        def everywhere(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.everywhere), tree)

        totals = everywhere(accumulator.zeros)
        add = jax.make_jaxpr(accumulator.add)(totals, trace.entry, jax.ShapeDtypeStruct((), np.int32))
        steps = everywhere(StepRange(bounds=np.zeros(4, np.uint32), slots=np.zeros((block[0].shape[0], 3), np.uint32)))
        changing, fixed = self._separate(state)
        inputs = (changing, totals, fixed, constants, block, steps)
        call = _over_block(trace.lifted.program, add, self.changing + self._fixed, looped)
        outputs = jax.tree.map(lambda x: x.sharding, (changing, totals))
        function = jax.jit(call, donate_argnums=(0,) if donate else (), out_shardings=outputs)
        types = tuple((x.shape, x.dtype, x.sharding) for x in jax.tree.leaves(inputs))
        programs = (sharing.fingerprint(trace.lifted.program), sharing.fingerprint(add))
        key = (programs, types, jax.tree.structure(inputs), tuple(self.changing), looped, donate)
        self._next_slot = jax.jit(_next_slot, out_shardings=jax.tree.map(lambda x: x.sharding, (block, steps, steps)))
        self._future = cache.compiled(key, lambda: function.lower(*inputs))

    def wait(self) -> jax.stages.Compiled:
        """Waits for the compiler."""
        return self._future.result()

    def needs(self) -> Needs | None:
        return None if self._future.exception() else Needs.of(self.wait())

    def __call__(
        self, state: Arrays, totals: Totals, block: Arrays, steps: StepRange
    ) -> tuple[dict[int, jax.Array], Totals]:
        changing, fixed = self._separate(state)
        executable, count = self._future.result(), steps.length
        if self._layout.mesh is not None or not self._layout.on_cpu:
            steps = self._layout.replicate(steps)
        if self._looped or len(steps.slots) == 1:
            changing, totals = executable(changing, totals, fixed, self._constants, block, steps)
        else:
            for _ in range(count):
                batch, step, steps = self._next_slot(block, steps)
                changing, totals = executable(changing, totals, fixed, self._constants, batch, step)
        self.has_run = True
        return dict(zip(self.changing, changing, strict=True)), totals

    def _separate(self, state: Arrays) -> tuple[Arrays, Arrays]:
        return [state[i] for i in self.changing], [state[i] for i in self._fixed]


def _over_block(step: ClosedJaxpr, add: ClosedJaxpr, positions: list[int], looped: bool) -> Callable[..., PyTree]:
    """The function that gets compiled. It holds jaxprs only, and nothing of the run that traced them."""

    def nnxfit_steps(
        changing: Arrays, totals: Totals, fixed: Arrays, constants: Arrays, block: Arrays, steps: StepRange
    ) -> PyTree:
        def one(i: jax.Array, carry: tuple[Arrays, Totals]) -> tuple[Arrays, Totals]:
            changing, totals = carry
            *fields, slot = (_slot(x, i) for x in (*block, steps.slots))
            state = _in_order(positions, changing + fixed)
            results = jaxprs.call(step, *constants, *state, *fields, steps.bounds, slot, totals.failed_at)
            new, entry = results[: len(changing)], results[len(changing) :]
            added = jaxprs.call(add, *jax.tree.leaves(totals), *entry, slot[0].astype(jnp.int32))
            # A step may give weakly typed arrays, and the next step must get the types that this one got.
            flat = zip([*new, *added], jax.tree.leaves(carry), strict=True)
            return jax.tree.unflatten(jax.tree.structure(carry), [_typed_like(x, old) for x, old in flat])

        start, stop = steps.bounds[0], steps.bounds[1]
        return jax.lax.fori_loop(start, stop, one, (changing, totals)) if looped else one(start, (changing, totals))

    return nnxfit_steps


def _next_slot(block: Arrays, steps: StepRange) -> tuple[Arrays, StepRange, StepRange]:
    """The first slot of the range as a block of its own, its step, and the rest of the range."""
    *fields, slot = (jax.lax.dynamic_index_in_dim(x, steps.bounds[0]) for x in (*block, steps.slots))
    return (
        fields,
        StepRange(steps.bounds, slot),
        steps._replace(bounds=steps.bounds + np.array([1, 0, 0, 0], np.uint32)),
    )


def _slot(array: jax.Array, i: jax.Array) -> jax.Array:
    return array[0] if len(array) == 1 else jax.lax.dynamic_index_in_dim(array, i, keepdims=False)


def _typed_like(new: Leaf, old: jax.Array) -> jax.Array:
    kind = jax.typeof(new)
    return new if kind.dtype == old.dtype and not kind.weak_type else jax.lax.convert_element_type(new, old.dtype)


def _in_order(positions: list[int], values: Arrays) -> Arrays:
    return [value for _, value in sorted(zip(positions, values, strict=True), key=lambda pair: pair[0])]
