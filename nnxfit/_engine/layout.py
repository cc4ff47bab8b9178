"""Where state and batches lie on the devices."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from nnxfit._base import checks, devices
from nnxfit._base.graph import Arrays, Graph, caller, name_of
from nnxfit._engine import explicit
from nnxfit._engine.explicit import Changes
from nnxfit._types import Leaf, PyTree
from nnxfit.data._blocks import Block
from nnxfit.data._fields import BatchSpec

Check = Callable[[PyTree], None]
BatchAxis: TypeAlias = str | Sequence[str] | None

_FOR_BATCHES = frozenset({"data", "batch", "dp", "ddp", "fsdp", "replica", "replicas"})
_FOR_MODELS = frozenset({"model", "tensor", "tp", "mp", "expert", "ep", "stage", "pp", "sequence", "seq", "sp"})


class Layout:
    """One device, or a mesh.

    Attributes:
        mesh: the mesh with Auto axes, as the engine's own code sees it.
        batch_axes: the axes that split each batch, into `parts` parts.
    """

    def __init__(self, mesh: Mesh | None, arrays: Arrays, batch_axis: BatchAxis = None) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh or None, got {checks.brief(mesh)}.")
        ambient, own = devices.ambient_mesh(), next(filter(None, map(devices.mesh_of, arrays)), None)
        # Where the user's own code has the arrays: on a mesh, or on one device, or wherever JAX puts them.
        self._home = ambient if not own or (ambient and _are_alike(ambient, own)) else own
        pinned = {device for array in arrays if getattr(array, "committed", False) for device in array.devices()}
        self._home_device = pinned.pop() if len(pinned) == 1 else None
        mesh = mesh or ambient or own
        self._default_device = None if batch_axis else _default_device()
        if mesh is None and not self._default_device and (jax.device_count() > 1 or batch_axis):
            mesh = devices.all_devices_mesh()
        self._as_given, self.mesh = mesh, mesh and devices.with_auto_axes(mesh)
        self.batch_axes = batch_axes(mesh, batch_axis, arrays) if mesh else ()
        self.parts = math.prod(mesh.shape[axis] for axis in self.batch_axes) if mesh else 1
        self.everywhere = self._split()
        used: set[jax.Device] = self.everywhere.device_set
        self.on_cpu = next(iter(used)).platform == "cpu"

    def describe(self) -> str:
        used: set[jax.Device] = self.everywhere.device_set
        kind = f"{len(used)} x {next(iter(used)).device_kind}"
        hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
        if self.mesh is None:
            return kind + hosts
        axes = ", ".join(f"{name}={size}" for name, size in self.mesh.shape.items())
        split = f"split over {' and '.join(map(str, self.batch_axes))}" if self.batch_axes else "not split"
        return f"{kind}{hosts} ({axes}); batches are {split}"

    @contextmanager
    def active(self) -> Iterator[None]:
        if self.mesh is None:
            yield
            return
        token = caller.set(lambda graph, fn, *inputs: self.call(graph, fn, self.shardings(graph), *inputs)[1])
        try:
            with jax.set_mesh(self.mesh):
                yield
        finally:
            caller.reset(token)

    def call(
        self, graph: Graph, fn: Callable[..., PyTree], shardings: Sequence[Leaf], arrays: Arrays, *inputs: PyTree
    ) -> tuple[Changes, PyTree]:
        """What `fn(objects, batch, ...)` changes and returns, on the mesh as the user made it.

        Offloaded arrays are on the device for the length of the call.
        """
        offloaded = {i for i, x in enumerate(arrays) if jax.typeof(x).memory_space == jax.memory.Space.Host}
        arrays = [jax.device_put(x, jax.memory.Space.Device) if i in offloaded else x for i, x in enumerate(arrays)]
        if self._as_given is not None and self._as_given.explicit_axes:
            specs = [sharding.spec for sharding in shardings]
            changes, result = explicit.call(self._as_given, self.batch_axes, graph, fn, arrays, specs, *inputs)
        else:
            result = fn(objects := graph.merge(arrays), *inputs)
            changes = graph.changes(objects, arrays)
        return changes | {i: jax.device_put(changes[i], jax.memory.Space.Host) for i in offloaded & {*changes}}, result

    def shardings(self, graph: Graph, *, trains: bool = False) -> list[Sharding]:
        """The sharding of each array: its own, that in its Variable's metadata, or that of its parameter.

        With `trains`, the graph is of `(model, optimizer)`.
        """
        shardings = [self.everywhere] * len(graph.arrays)
        if self.mesh is not None:
            shardings = [NamedSharding(self.mesh, spec) for spec in self._specs(graph, trains)]
        return list(map(_in_memory_of, graph.arrays, shardings))

    def _specs(self, graph: Graph, trains: bool) -> list[PartitionSpec]:
        assert self.mesh is not None
        specs, variables = list(map(devices.spec_of, graph.arrays)), graph.variables()
        for i, path in enumerate(graph.paths):
            if specs[i] is None and path in variables:
                declared = _declared(variables[path])
                fits = len(declared) <= np.ndim(graph.arrays[i]) and _has_axes(self.mesh, declared)
                specs[i] = declared if fits and any(declared) else None
        # An optimizer's moments have paths that end with their parameter's path in the model.
        shapes = list(map(np.shape, graph.arrays))
        split = {
            (p[1:], shape): spec
            for p, shape, spec in zip(graph.paths, shapes, specs, strict=True)
            if spec and p[0] == "0" and trains
        }
        for i, path in enumerate(graph.paths):
            if specs[i] is None and trains and path[0] == "1":
                spec = next(filter(None, (split.get((path[n:], shapes[i])) for n in range(len(path)))), ())
                # Replicated moments stay replicated, unless the parameter is split as `fsdp` splits it.
                if not devices.mesh_of(graph.arrays[i]) or set(jax.tree.leaves(tuple(spec))) & set(self.batch_axes):
                    specs[i] = spec or None
            if (spec := specs[i] or ()) and not _has_axes(self.mesh, spec):
                raise ValueError(
                    f"{name_of(path)} is sharded as {spec}, and the mesh has only the axes {self.mesh.axis_names}. "
                    "Pass the mesh that the model was built on."
                )
        return [spec or _own_spec(array) for spec, array in zip(specs, graph.arrays, strict=True)]

    def for_user(self, arrays: Arrays) -> Arrays:
        """The arrays where the user had them, so that their code can mix them with its own."""
        if self.mesh is None:
            return arrays
        home, specs = self._home, list(map(_own_spec, arrays))
        reachable = home is not None and (jax.process_count() == 1 or _are_alike(home, self.mesh))
        if home is not None and reachable and all(_has_axes(home, spec) for spec in specs):
            return devices.place(arrays, [_in_memory_of(a, NamedSharding(home, _own_spec(a))) for a in arrays])
        if any(map(any, specs)):
            return arrays
        copies = devices.from_host(devices.to_host(arrays))
        if self._home_device is None:
            return copies
        there = jax.sharding.make_single_device_sharding(self._home_device)
        return jax.device_put(copies, [_in_memory_of(array, there) for array in arrays])

    def users_mesh(self) -> Mesh | None:
        """The mesh with the types of axes that the user's own code has for it."""
        return self._home if self._home and self.mesh and _are_alike(self._home, self.mesh) else self.mesh

    def constants(self, arrays: Arrays) -> Arrays:
        """Places what a step closes over. What lies on the mesh's devices already, as a sharded teacher does, stays."""

        def stays(array: Leaf) -> bool:
            own = devices.mesh_of(array)
            return bool(own and self.mesh and list(own.devices.flat) == list(self.mesh.devices.flat))

        moved = iter(self.replicate([array for array in arrays if not stays(array)]))
        return [array if stays(array) else next(moved) for array in arrays]

    def replicate(self, tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, devices.place(leaves, [self.everywhere] * len(leaves)))

    def block_types(self, spec: BatchSpec, capacity: int) -> list[jax.ShapeDtypeStruct]:
        """The arrays that `put` makes. Batches are padded until the devices can share them evenly."""
        rows = self._segment(spec) * len(spec.shares or [0])
        split = self._split(None, self.batch_axes)
        return [
            jax.ShapeDtypeStruct((capacity, rows, *shape[1:]), dtype, sharding=split)
            if batched
            else jax.ShapeDtypeStruct((capacity, *shape), dtype, sharding=self.everywhere)
            for shape, dtype, batched in zip(spec.shapes, spec.dtypes, spec.batched, strict=True)
        ]

    def unpad(self, fields: Arrays, spec: BatchSpec) -> PyTree:
        """One batch of a block as the user's step gets it: the real rows only, however many they are."""
        if self.mesh is None:
            return jax.tree.unflatten(spec.treedef, fields)
        segment, split = self._segment(spec), self._split(self.batch_axes)

        def real_rows(field: jax.Array) -> jax.Array:
            if len(field) == spec.size:
                return field
            sizes = enumerate(spec.shares or (spec.size,))
            rows = jnp.concatenate([field[i * segment : i * segment + size] for i, size in sizes])
            return jax.lax.with_sharding_constraint(rows, split) if isinstance(rows, jax.core.Tracer) else rows

        leaves = [real_rows(field) if batched else field for field, batched in zip(fields, spec.batched, strict=True)]
        return jax.tree.unflatten(spec.treedef, leaves)

    def put(self, block: Block, check: Check | None) -> Arrays:
        """Sends a block to the devices. Each process reads only the rows that its devices hold."""
        spec = block.spec
        if block.placed is not None:
            return self._stack(block.placed, spec, block.count)

        @functools.cache
        def read(lo: int, hi: int) -> list[np.ndarray]:
            fields = block.read(lo, hi)
            if check is not None:
                check(jax.tree.unflatten(spec.treedef, [field[: block.count] for field in fields]))
            return fields

        if self.mesh is None:
            return jax.device_put(read(0, spec.size), self.everywhere)
        segment = self._segment(spec)
        own = spec.shares[jax.process_index()] if spec.shares else spec.size
        offset = jax.process_index() * segment if spec.shares else 0
        total = segment * len(spec.shares or [0])
        ranges = self._ranges(total)
        if spec.shares and (ranges[0][0], ranges[-1][1]) != (offset, offset + segment):
            raise ValueError(
                f"Each process has its own share of the data, so the axes that split the batch, {self.batch_axes}, "
                "must go through the processes in order. Reorder the mesh, pass batch_axis=, or give every process "
                "the same data."
            )

        def part(field: int, index: tuple[slice, ...]) -> np.ndarray:
            lo, hi = index[1].indices(total)[:2] if spec.batched[field] else ranges[0]
            rows = read(min(lo - offset, own), min(hi - offset, own))[field]
            if spec.batched[field] and (missing := hi - lo - rows.shape[1]):
                return np.pad(rows, [(0, 0), (0, missing), *[(0, 0)] * (rows.ndim - 2)])
            return rows

        capacity = len(read(*(min(row - offset, own) for row in ranges[0]))[0])
        return [
            jax.make_array_from_callback(kind.shape, kind.sharding, functools.partial(part, field))
            for field, kind in enumerate(self.block_types(spec, capacity))
        ]

    def own_rows(self, spec: BatchSpec) -> list[tuple[int, int]]:
        """The ranges of a batch that `put` reads, where all processes hold the same data."""
        return [(min(lo, spec.size), min(hi, spec.size)) for lo, hi in self._ranges(self._segment(spec))]

    def _ranges(self, rows: int) -> list[tuple[int, int]]:
        indices = self._split(self.batch_axes).addressable_devices_indices_map((rows,))
        return sorted({index[0].indices(rows)[:2] for index in indices.values() if index})

    def _stack(self, fields: list[Arrays], spec: BatchSpec, count: int) -> Arrays:
        """A block of batches that are on devices already. They never go through the host, and are not checked."""
        kinds, stacked = self.block_types(spec, len(fields[0])), []
        for slots, kind, batched in zip(fields, kinds, spec.batched, strict=True):
            sharding = self._split(self.batch_axes) if batched and spec.size % self.parts == 0 else self.everywhere
            placed = devices.place(slots[:count], [sharding] * count)
            with self.active():
                stacked.append(_stacker(kind)(placed + placed[:1] * (len(slots) - count)))
        return stacked

    def _segment(self, spec: BatchSpec) -> int:
        """The padded rows of one share of a batch."""
        sizes = spec.shares or (spec.size,)
        shards = max(self.parts // len(sizes), 1)
        return -(-max(sizes) // shards) * shards

    def _split(self, *axes: str | tuple[str, ...] | None) -> Sharding:
        if self.mesh is None:
            return jax.sharding.make_single_device_sharding(self._default_device or jax.devices()[0])
        return NamedSharding(self.mesh, PartitionSpec(*axes))


@functools.lru_cache(64)
def _stacker(kind: jax.ShapeDtypeStruct) -> Callable[[Arrays], jax.Array]:
    def nnxfit_stack(slots: Arrays) -> jax.Array:
        block = jnp.stack(slots)
        return jnp.pad(block, [(0, full - size) for full, size in zip(kind.shape, block.shape, strict=True)])

    return jax.jit(nnxfit_stack, out_shardings=kind.sharding)


def _default_device() -> jax.Device | None:
    """The device that the user has chosen with `jax.default_device`. Several processes train together in any case."""
    chosen = jax.config.jax_default_device if jax.process_count() == 1 else None
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen


def _declared(variable: nnx.Variable) -> PartitionSpec:
    """The sharding in a Variable's metadata, with logical axes as the mesh's."""
    declared = variable.get_metadata().get("out_sharding")
    if isinstance(declared, tuple | PartitionSpec) and any(declared):
        return nnx.get_partition_spec(variable).get_raw_value()
    return declared.spec if isinstance(declared, NamedSharding) else PartitionSpec()


def _own_spec(array: Leaf) -> PartitionSpec:
    return getattr(getattr(array, "sharding", None), "spec", PartitionSpec())


def _in_memory_of(array: Leaf, sharding: Sharding) -> Sharding:
    kind = devices.host_memory_of(array)
    return sharding.with_memory_kind(kind) if kind else sharding


def _are_alike(one: Mesh, other: Mesh) -> bool:
    return one.axis_names == other.axis_names and np.array_equal(one.devices, other.devices)


def _has_axes(mesh: Mesh, spec: PartitionSpec | tuple[()]) -> bool:
    return set(jax.tree.leaves(tuple(spec))) <= set(mesh.axis_names)


def batch_axes(mesh: Mesh, chosen: BatchAxis, arrays: Arrays) -> tuple[str, ...]:
    """The user's choice, or the axes that are named as for batches, or the first that the model leaves free."""
    if chosen is not None:
        names = (chosen,) if isinstance(chosen, str) else chosen
        if not isinstance(names, tuple | list) or not all(name in mesh.axis_names for name in names):
            raise ValueError(
                f"batch_axis must be one of the mesh's axes {mesh.axis_names} or a tuple of them, got "
                f"{checks.brief(chosen)}. Pass the mesh as mesh=, or set it with jax.set_mesh."
            )
        return tuple(dict.fromkeys(names))
    if named := tuple(name for name in mesh.axis_names if str(name).lower() in _FOR_BATCHES):
        return named
    used = set(jax.tree.leaves([tuple(devices.spec_of(array) or ()) for array in arrays]))
    others = [name for name in mesh.axis_names if str(name).lower() not in _FOR_MODELS]
    return tuple(sorted(others, key=lambda name: (mesh.shape[name] == 1, name in used))[:1])
