"""Fully sharded data parallelism."""

import math
from typing import TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nnxfit._base import checks, devices
from nnxfit._base.graph import Graph, without_intermediates
from nnxfit._engine.layout import BatchAxis, Layout
from nnxfit._types import Leaf

M = TypeVar("M", bound=nnx.Module)


def fsdp(model: M, mesh: Mesh | None = None, *, min_size: int = 1024, batch_axis: BatchAxis = None) -> M:
    """Shards the model's parameters over the mesh axes that split the batch, in place.

    `fit` then shards the optimizer's state in the same way. Axes that are already sharded keep their sharding.

    Args:
        model: any NNX module. It may come from `nnx.eval_shape`; `load_ckpt` then reads only each device's own part.
        mesh: the devices to shard over, as for `fit`.
        min_size: arrays with fewer elements are not sharded. Nor are arrays that have no axis whose size is a multiple
            of the number of shards.
        batch_axis: the mesh axis or axes to shard over. None means the axis named "fsdp", or else the axes that `fit`
            splits the batch over.

    Returns:
        The same model.

    >>> from nnxfit import fsdp
    >>> kernel = fsdp(nnx.Linear(64, 32, rngs=nnx.Rngs(0))).kernel[...]
    >>> kernel.addressable_shards[0].data.shape == (64 // jax.device_count(), 32)
    True
    """
    checks.model(model, "fsdp(model, mesh)")
    graph = Graph(without_intermediates(model))
    layout = Layout(mesh, graph.arrays, batch_axis)
    if layout.mesh is None:
        return model
    axes = ("fsdp",) if batch_axis is None and "fsdp" in layout.mesh.axis_names else layout.batch_axes
    if not axes:
        raise ValueError(f"fsdp needs an axis to split over. Pass one of {layout.mesh.axis_names} as batch_axis=.")
    parts = math.prod(layout.mesh.shape[axis] for axis in axes)
    shardings: list[Leaf] = layout.shardings(graph)
    for i in graph.select(nnx.Param):
        shape = jax.numpy.shape(graph.arrays[i])
        spec = [*shardings[i].spec, *[None] * (len(shape) - len(shardings[i].spec))]
        free = [axis for axis, size in enumerate(shape) if not spec[axis] and size % parts == 0]
        if free and math.prod(shape) >= min_size and set(axes).isdisjoint(jax.tree.leaves(spec)):
            spec[max(free, key=shape.__getitem__)] = axes
            shardings[i] = shardings[i].update(spec=PartitionSpec(*spec))

    # On Explicit axes, a model must say where each result lies. One that was not written for them gets Auto axes.
    is_explicit = devices.ambient_mesh() is not None or any(map(devices.mesh_of, graph.arrays))
    target = layout.users_mesh() if is_explicit else layout.mesh

    def place(array: Leaf, sharding: NamedSharding) -> Leaf:
        sharding = sharding.update(mesh=target)
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        return devices.place([array], [sharding])[0]

    graph.write(model, list(map(place, graph.arrays, shardings)))
    return model
