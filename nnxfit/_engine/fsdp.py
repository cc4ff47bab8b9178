"""Fully sharded data parallelism."""

import math
from typing import TypeVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nnxfit._base import checks, devices
from nnxfit._base.graph import Graph, without_intermediates
from nnxfit._base.types import Leaf
from nnxfit._engine.axes import BatchAxis
from nnxfit._engine.layout import Layout

M = TypeVar("M", bound=nnx.Module)


def fsdp(model: M, mesh: Mesh | None = None, *, min_size: int = 1024, batch_axis: BatchAxis = None) -> M:
    """Splits the model's parameters over the axes that split the batch, in place, and returns the model.

    `fit` then splits the optimizer's state alike. The model may come from `nnx.eval_shape`, and `load_ckpt`
    then reads each device's part alone. Axes that the model already shards keep their sharding.

    Args:
        mesh: as for `fit`.
        min_size: smaller arrays stay whole, as do those that have no axis that the devices divide.
        batch_axis: the axis or axes to split over. None means the axis named "fsdp", or else those that `fit` takes.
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

    def place(array: Leaf, sharding: NamedSharding) -> Leaf:
        sharding = sharding.update(mesh=layout.users_mesh())
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        return devices.place([array], [sharding])[0]

    graph.write(model, list(map(place, graph.arrays, shardings)))
    return model
