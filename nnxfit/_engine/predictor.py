"""A model's outputs over a whole data set."""

from collections import deque
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax import nnx

from nnxfit._base import devices
from nnxfit._base.graph import Arrays, Graph, replaced
from nnxfit._base.types import Leaf, PyTree
from nnxfit._compat import jaxprs, scatter
from nnxfit._engine import cache
from nnxfit._engine.fast_runner import why_not_fast
from nnxfit._engine.layout import Layout
from nnxfit._steps.call import Call
from nnxfit.data._blocks import Destination
from nnxfit.data._fields import BatchSpec
from nnxfit.data._source import Cursor, Source

_Forward = Callable[[Arrays, Arrays], tuple[Arrays, PyTree]]


def outputs(graph: Graph, state: Arrays, call: Call, source: Source, layout: Layout) -> Iterator[PyTree]:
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


def _forward(graph: Graph, state: Arrays, call: Call, fields: Arrays, spec: BatchSpec, layout: Layout) -> _Forward:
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
        closed = scatter.without_padding(closed, layout.mesh, layout.parts)
        placed = ({i: state[i].sharding for i in shapes[0]}, jax.tree.map(lambda _: layout.everywhere, shapes[1]))
        function = jax.jit(lambda *arrays: jaxprs.call(closed, *arrays), out_shardings=jax.tree.leaves(placed))
        key = (jaxprs.fingerprint(closed), tuple(x.sharding for x in (*state, *fields)))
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
