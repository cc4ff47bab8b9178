"""A model's metrics, and its outputs, over a whole data set."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from nnxfit._base import devices
from nnxfit._base.graph import Arrays, Graph, replaced
from nnxfit._compiler import jaxprs, rewrites, sharing
from nnxfit._engine import cache, memory
from nnxfit._engine.accumulator import Totals, fetch
from nnxfit._engine.layout import Layout
from nnxfit._engine.program import StepRange
from nnxfit._engine.runner import Runner, why_not_fast
from nnxfit._types import Leaf, Metric, PyTree
from nnxfit.data._blocks import Destination
from nnxfit.data._fields import BatchSpec
from nnxfit.data._source import Cursor, Source

# Training draws its keys from the step, which stays below this.
_FIRST_DRAW = 2**31

_Forward = Callable[[Arrays, Arrays], tuple[Arrays, PyTree]]


class Moment(NamedTuple):
    """What the clock shows during an evaluation."""

    step: int = 0
    epoch: int = 1
    progress: float = 1.0
    seed: int = 0


class Scorer:
    """Exact metrics over a source. What the model changes in itself meanwhile is dropped at the end."""

    def __init__(self, source: Source, runner: Runner, max_batches: int | None = None) -> None:
        if source.endless and max_batches is None:
            raise ValueError(f"{source.name} never ends. Remove its .repeat(), or score it with max_batches=.")
        self.source, self._runner, self._max_batches = source, runner, max_batches

    def prepare(self, graph: Graph, state: Arrays) -> list[str] | None:
        """Starts compiling, checks the labels, and gives the metrics' names if they can be known yet."""
        self._runner.bind(graph, state)
        names = self._runner.prepare(self.source)
        if self._max_batches is None:
            self._runner.prepare_short_batch(self.source)
        return names

    def __call__(
        self,
        graph: Graph,
        state: Arrays,
        moment: Moment,
        reading: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> dict[str, Metric]:
        """`reading` gives a context for each wait on the data."""
        with memory.explaining("evaluation", self._runner.demand):
            return self._score(graph, state, moment, reading)

    def _score(
        self, graph: Graph, state: Arrays, moment: Moment, reading: Callable[[], AbstractContextManager[None]]
    ) -> dict[str, Metric]:
        runner, done = self._runner, 0
        runner.bind(graph, state)
        recent: deque[Totals] = deque(maxlen=3)
        blocks = self.source.blocks(Cursor(), runner.destination(), self._max_batches)
        while done != self._max_batches:
            with reading():
                if (block := next(blocks, None)) is None:
                    break
            count = block.count if self._max_batches is None else min(block.count, self._max_batches - done)
            arrays, draws = runner.put(block), _FIRST_DRAW + np.arange(done, done + count)
            steps = StepRange.of(
                capacity=len(arrays[0]),
                start=0,
                epoch=moment.epoch,
                seed=moment.seed,
                steps=moment.step,
                draws=draws,
                progress=moment.progress,
            )
            changes, totals = runner.run(state, recent[-1] if recent else None, block.spec, arrays, steps)
            state, done = replaced(state, changes), done + count
            recent.append(totals)
            if len(recent) == recent.maxlen:  # keeps blocks from piling up ahead of the device
                recent[0].high.block_until_ready()
        if not recent or runner.accumulator is None:
            raise ValueError(
                f"{self.source.name} ran out: it can be read only once, and is scored more often. Pass a list, "
                "or a function that returns a new iterator."
            )
        return runner.accumulator.read(fetch(recent[-1]))


def outputs(
    graph: Graph, state: Arrays, call: Callable[..., PyTree], source: Source, layout: Layout
) -> Iterator[PyTree]:
    """The model's outputs on the host, batch by batch."""
    programs: dict[BatchSpec, _Forward] = {}
    pending: deque[tuple[PyTree, BatchSpec]] = deque()
    for number, block in enumerate(
        source.blocks(Cursor(), Destination(lambda spec, most_in_a_row: 1, layout.own_rows))
    ):
        fields = [*layout.put(block, None), layout.replicate(np.uint32(number))]
        with layout.active():
            if block.spec not in programs:
                programs[block.spec] = _forward(graph, state, call, fields, block.spec, layout)
            state, result = programs[block.spec](state, fields)
        pending.append((result, block.spec))
        if len(pending) > 1:  # one batch stays in flight while the one before is fetched
            yield _own_rows(*pending.popleft())
    yield from (_own_rows(*each) for each in pending)


def _forward(
    graph: Graph, state: Arrays, call: Callable[..., PyTree], fields: Arrays, spec: BatchSpec, layout: Layout
) -> _Forward:
    """The last of `fields` is the batch's number, which a model that needs `rngs` gets its keys from."""
    shardings = [array.sharding for array in state]

    def apply(model: nnx.Module, batch: PyTree, number: jax.Array) -> PyTree:
        return call(model, batch.inputs, jax.random.fold_in(jax.random.key(0), number), training=False)

    def forward(state: Arrays, fields: Arrays) -> tuple[dict[int, Leaf], PyTree]:
        batch = layout.unpad([field[0] for field in fields[:-1]], spec)
        changes, result = layout.call(graph, apply, shardings, state, batch, fields[-1])
        return {i: x.astype(state[i].dtype) for i, x in changes.items()}, result

    run: Callable[..., PyTree] = jax.jit(forward)
    if why_not_fast() is None:
        closed, shapes = jax.make_jaxpr(forward, return_shape=True)(state, fields)
        closed = rewrites.without_padding(closed, layout.mesh, layout.parts)
        placed = ({i: state[i].sharding for i in shapes[0]}, jax.tree.map(lambda _: layout.everywhere, shapes[1]))
        function = jax.jit(lambda *arrays: jaxprs.call(closed, *arrays), out_shardings=jax.tree.leaves(placed))
        key = (sharing.fingerprint(closed), tuple(x.sharding for x in (*state, *fields)))
        executable = cache.compiled(key, lambda: function.lower(*state, *fields)).result()

        def run(state: Arrays, fields: Arrays) -> PyTree:
            return jax.tree.unflatten(jax.tree.structure(shapes), executable(*state, *fields))

    def step(state: Arrays, fields: Arrays) -> tuple[Arrays, PyTree]:
        changes, result = run(state, fields)
        return replaced(state, changes), result

    return step


def _own_rows(result: PyTree, spec: BatchSpec) -> PyTree:
    leaves, structure = jax.tree.flatten(result)
    # Where the inputs have different lengths, as a graph's nodes and edges do, only the model knows the examples.
    if not all(spec.batched) and all(leaf.ndim for leaf in leaves):
        return jax.tree.unflatten(structure, devices.to_host(leaves))
    if any(leaf.shape[:1] != (spec.size,) for leaf in leaves):
        raise ValueError(
            f"predict joins outputs along their first axis, so each needs a row for each of {spec.size} inputs, got "
            f"shapes {[leaf.shape for leaf in leaves]}. Wrap the model so that it returns only such outputs."
        )
    start = sum(spec.shares[: jax.process_index()])
    rows = spec.shares[jax.process_index()] if spec.shares else spec.size
    return jax.tree.unflatten(structure, [leaf[start : start + rows] for leaf in devices.to_host(leaves)])
