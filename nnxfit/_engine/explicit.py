"""Running the user's code on a mesh with Explicit axes.

The engine's own code always sees the axes as Auto. Only the user's step sees them as Explicit, and there every
array must divide evenly. So the step is tried in several views of the same devices, and the first that traces is kept.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from nnxfit._base import devices
from nnxfit._base.graph import Arrays, Graph
from nnxfit._compat.classes import around_calls
from nnxfit._types import Leaf, Node, PyTree
from nnxfit.data._fields import count_examples, lengths

Changes = dict[int, Leaf]  # the arrays of the state that a step has changed, by position


class _View(NamedTuple):
    """How the user's code sees the devices."""

    mesh: Mesh
    splits: bool = True  # whether the batch's type says that it is split
    repeats: bool = False  # whether the model gets the rows over and over, until the devices divide them


def call(
    mesh: Mesh,
    batch_axes: tuple[str, ...],
    graph: Graph,
    fn: Callable[..., PyTree],
    arrays: Arrays,
    specs: Sequence[PartitionSpec],
    batch: PyTree,
    *rest: PyTree,
) -> tuple[Changes, PyTree]:
    """The changes and the result of `fn(objects, batch, *rest)`. All arrays come and go on the mesh's Auto twin."""
    size, parts = count_examples(batch) if lengths(batch) else 0, math.prod(mesh.shape[axis] for axis in batch_axes)
    twin = devices.with_auto_axes(mesh)

    def run(view: _View, arrays: Arrays, batch: PyTree, rest: PyTree) -> tuple[Changes, PyTree]:
        def rows(field: jax.Array) -> PartitionSpec:
            return PartitionSpec(batch_axes) if view.splits and field.shape[:1] == (size,) else PartitionSpec()

        with _inside(view.mesh):
            if view.mesh != twin:
                placed = (list(specs), jax.tree.map(rows, batch), jax.tree.map(lambda _: PartitionSpec(), rest))
                arrays, batch, rest = jax.tree.map(partial(_move, view.mesh), (arrays, batch, rest), placed)
            objects = graph.merge(arrays)
            with _repeating(objects, batch_axes, parts) if view.repeats else nullcontext():
                result = fn(objects, batch, *rest)
            changes = graph.changes(objects, arrays)
        if view.mesh == twin:
            return changes, result
        whole = jax.tree.map(lambda x: _move(twin, x, PartitionSpec()), result)
        return {i: _move(twin, x, specs[i]) for i, x in changes.items()}, whole

    # Auto axes suit any model that does not name an axis. One that names the batch's can still take any number of
    # rows where that axis has size 1. One that holds the mesh itself must have the mesh as it is.
    views = [_View(mesh)] * (size % parts == 0) + [_View(twin)]
    if parts > 1:
        views += [_View(_with_spare_axes(mesh, batch_axes)), _View(mesh, False), _View(mesh, False, True)]
    errors: list[Exception] = []
    for view in views:
        try:
            # A trace of its own, so that one that fails leaves nothing behind.
            outcome = jax.jit(partial(run, view), inline=True)(arrays, batch, rest)
        except Exception as error:
            errors.append(error)
            continue
        if not (view.splits or view.repeats or size % parts):
            warnings.warn(
                f"The step cannot take a batch that is split over {batch_axes}, so it gets the whole batch on each "
                f"device. To confirm that, pass batch_axis=(). With a split batch it fails with: {errors[0]}",
                stacklevel=1,
            )
        return outcome
    raise _cause(errors, size, parts)


def _cause(errors: list[Exception], size: int, parts: int) -> Exception:
    """A mistake that has nothing to do with sharding, or else the error that `nnx.jit` would give."""
    for error in errors:
        if not re.search("shard|mesh|PartitionSpec", f"{type(error).__name__} {error}", re.IGNORECASE):
            return error
    if size % parts == 0:
        return errors[0]
    errors[2].add_note(
        f"The batch has {size} rows, which {parts} devices do not divide. For such a batch, name axes by a "
        "PartitionSpec alone, with no mesh, and make any sharded teacher an attribute of the model. Or leave the "
        "batch out, with Batches(..., drop_remainder=True)."
    )
    return errors[2]


def _with_spare_axes(mesh: Mesh, batch_axes: tuple[str, ...]) -> Mesh:
    """The same devices, where each batch axis has size 1 and an Auto axis before it has taken its devices."""
    axes: list[tuple[str, int, AxisType]] = []
    for (name, size), kind in zip(mesh.shape.items(), mesh.axis_types, strict=True):
        spare = name in batch_axes
        axes += [(_spare(name), size, AxisType.Auto), (name, 1, kind)] if spare else [(name, size, kind)]
    names, sizes, kinds = zip(*axes, strict=True)
    return Mesh(mesh.devices.reshape(sizes), names, axis_types=kinds)


def _spare(axis: str) -> str:
    return f"spare {axis}"


def _inside(mesh: Mesh) -> AbstractContextManager[object]:
    return jax.set_mesh(mesh) if jax.config.jax_disable_jit else jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def _move(mesh: Mesh, array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """The array as one of this view. Its type names the Explicit axes, and the compiler is told of the others."""

    def keeping(names: Callable[[str], Sequence[str]]) -> PartitionSpec:
        return PartitionSpec(*(tuple(n for axis in jax.tree.leaves(part) for n in names(axis)) for part in spec))

    typed = keeping(lambda axis: [axis] * (axis in mesh.explicit_axes))
    if jax.config.jax_disable_jit:
        return jax.device_put(array, NamedSharding(mesh, typed))
    with _inside(devices.with_auto_axes(mesh)):
        whole = keeping(lambda axis: [name for name in (_spare(axis), axis) if name in mesh.axis_names])
        array = jax.lax.with_sharding_constraint(jax.sharding.reshard(array, PartitionSpec()), whole)
    with _inside(mesh):
        return jax.sharding.reshard(array, typed) if mesh.explicit_axes else array


@contextmanager
def _repeating(objects: Node, batch_axes: tuple[str, ...], parts: int) -> Iterator[None]:
    """Whole copies of the rows leave every mean over the batch as it is, and so BatchNorm's statistics."""

    def repeated(own_call: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        size = next(len(x) for x in jax.tree.leaves((args, kwargs)) if np.ndim(x))
        total = math.lcm(size, parts)

        def spread(x: Leaf) -> Leaf:
            if np.shape(x)[:1] != (size,):
                return x
            return jax.sharding.reshard(jnp.concatenate([x] * (total // size)), PartitionSpec(batch_axes))

        def first_copy(x: jax.Array) -> jax.Array:
            if np.shape(x)[:1] != (total,):
                raise ValueError(f"To shard a short batch, each output needs a row for each example: {np.shape(x)}.")
            return jax.sharding.reshard(x, PartitionSpec(None, *jax.typeof(x).sharding.spec[1:]))[:size]

        args, kwargs = jax.tree.map(spread, (args, kwargs), is_leaf=lambda node: isinstance(node, nnx.Rngs))
        return jax.tree.map(first_copy, own_call(*args, **kwargs))

    with around_calls(objects[0] if isinstance(objects, tuple) else objects, repeated):
        yield
