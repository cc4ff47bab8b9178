"""Moving arrays between the host, devices and meshes."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from nnxfit._base.graph import is_key
from nnxfit._types import Leaf, PyTree


def ambient_mesh() -> Mesh | None:
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


def all_devices_mesh() -> Mesh:
    # By process, so that each process's share of a batch lies on its own devices.
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,))


def with_auto_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def unsplit(array: jax.Array) -> jax.Array:
    """Inside a step, replicates the array over the mesh's Explicit axes, so that any operation accepts it."""
    return jax.sharding.reshard(array, PartitionSpec()) if any(jax.typeof(array).sharding.spec) else array


def sharded_like(like: PyTree, fn: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`fn(*arguments)` with the shardings of `like`. Inside `fn`, the rules of explicit sharding do not apply."""
    if not (axes := jax.sharding.get_abstract_mesh().explicit_axes):
        return fn(*arguments)
    specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, like)
    return jax.sharding.auto_axes(fn, axes=axes, out_sharding=specs)(*arguments)


def host_memory_of(array: Leaf) -> str | None:
    """The kind of host memory that an array is offloaded to, if it is."""
    kind = getattr(getattr(array, "sharding", None), "memory_kind", None)
    return None if kind == "device" else kind


def mesh_of(array: Leaf) -> Mesh | None:
    sharding = getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return sharding.mesh
    return None


def spec_of(array: Leaf) -> PartitionSpec | None:
    """How an array is split over a mesh, or None if it is whole on each of its devices."""
    sharding = getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding) and any(sharding.spec):
        return sharding.spec
    return None


def place(arrays: Sequence[Leaf], shardings: Sequence[Sharding], *, copy: bool = False) -> list[jax.Array]:
    """The arrays with the given shardings and no weak types. With `copy`, they share no buffer with the inputs."""
    if any(map(is_key, arrays)):  # NumPy cannot hold a typed key, so its integers are placed
        placed = place([jax.random.key_data(a) if is_key(a) else a for a in arrays], shardings, copy=copy)
        pairs = zip(arrays, placed, strict=True)
        return [jax.random.wrap_key_data(new, impl=jax.random.key_impl(a)) if is_key(a) else new for a, new in pairs]
    arrays = [
        np.asarray(a) if getattr(a, "weak_type", True) and not spec_of(a) else a  # also Python numbers
        for a in arrays
    ]
    if all(sharding.is_fully_addressable for sharding in shardings):
        # The CPU backend cannot copy what a program has written to offloaded memory. NumPy reads it in place.
        arrays = [
            np.asarray(a) if host_memory_of(a) and (copy or a.sharding != s) and jax.default_backend() == "cpu" else a
            for a, s in zip(arrays, shardings, strict=True)
        ]
        owned = [np.array(a) if copy and isinstance(a, np.ndarray) else a for a in arrays]
        placed = jax.device_put(owned, list(shardings))
        return jax.device_put(placed, list(shardings), may_alias=False) if copy else placed
    return [_place_globally(a, s, copy) for a, s in zip(arrays, shardings, strict=True)]


def to_host(arrays: Sequence[Leaf]) -> list[np.ndarray]:
    """NumPy copies. Where an array is split between processes, all of them must call this."""
    for array in arrays:
        if isinstance(array, jax.Array) and array.is_fully_addressable:
            array.copy_to_host_async()
    # On the CPU, np.asarray is a view of the device's buffer, and the next step overwrites that.
    return [np.array(_whole(array)) for array in arrays]


def from_host(arrays: Sequence[Leaf]) -> list[jax.Array]:
    """Arrays on the default device, which any other can be mixed with."""
    with jax.set_mesh(None):
        return jax.device_put(list(arrays))


def _whole(array: Leaf) -> Leaf:
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return array
    if not array.is_fully_replicated:
        assert isinstance(array.sharding, NamedSharding)
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))
    return array.addressable_data(0)


def _place_globally(array: Leaf, sharding: Sharding, copy: bool) -> jax.Array:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return jax.device_put(array, sharding, may_alias=False if copy else None)
    host = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
    return jax.make_array_from_callback(host.shape, sharding, lambda index: np.array(host[index]))
