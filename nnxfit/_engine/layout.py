"""Where state and batches lie on the devices."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from nnxfit._base import checks, devices
from nnxfit._base.devices import DATA_AXIS
from nnxfit._base.graph import Arrays, Graph, name_of
from nnxfit._base.types import PyTree
from nnxfit.data._blocks import Block
from nnxfit.data._fields import BatchSpec

Check = Callable[[PyTree], None]


class Layout:
    """One device, or a mesh whose `data` axis splits batches."""

    def __init__(self, mesh: Mesh | None, arrays: Arrays) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh or None, got {checks.brief(mesh)}.")
        homes = (devices.mesh_of(array) for array in arrays)
        # The mesh that the user's own code works with, if there is one.
        self._home = devices.ambient_mesh() or next(filter(None, homes), None)
        mesh = mesh or self._home or (devices.all_devices_mesh() if jax.device_count() > 1 else None)
        self.mesh: Mesh | None = None
        self.everywhere: Sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
        if mesh is not None:
            if DATA_AXIS not in mesh.axis_names:
                raise ValueError(
                    f"The mesh needs an axis named {DATA_AXIS!r} to split batches over, and has {mesh.axis_names}. "
                    f"Rename one, or add one of size 1: jax.make_mesh((1, ...), ({DATA_AXIS!r}, ...))."
                )
            # With Auto axes, the compiler places whatever a model leaves unsaid.
            self.mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
            self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.on_cpu = next(iter(self.everywhere.device_set)).platform == "cpu"

    def describe(self) -> str:
        used: set[jax.Device] = self.everywhere.device_set
        kind = f"{len(used)} x {next(iter(used)).device_kind}"
        axes = ", ".join(f"{name}={size}" for name, size in self.mesh.shape.items()) if self.mesh else ""
        hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
        return kind + hosts + (f" ({axes})" if axes else "")

    def active(self) -> AbstractContextManager[object]:
        return nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def shardings(self, graph: Graph, *, trains: bool = False) -> list[Sharding]:
        """The sharding of each array: its own, that in its Variable's metadata, or that of its parameter.

        With `trains`, the graph is of `(model, optimizer)`.
        """
        if self.mesh is None:
            return [self.everywhere] * len(graph.arrays)
        specs = [devices.spec_of(array) for array in graph.arrays]
        variables = graph.variables()
        for i, path in enumerate(graph.paths):
            declared = (variables[path].get_metadata().get("out_sharding") if path in variables else None) or ()
            fits = isinstance(declared, tuple | PartitionSpec) and len(declared) <= np.ndim(graph.arrays[i])
            if specs[i] is None and fits and any(declared) and self._has_axes(declared):
                specs[i] = PartitionSpec(*declared)
        # An optimizer's moments have paths that end in their parameter's, less the model's own index.
        shapes = list(map(np.shape, graph.arrays))
        split = {
            (p[1:], shape): spec
            for p, shape, spec in zip(graph.paths, shapes, specs, strict=True)
            if spec and p[0] == "0" and trains
        }
        for i, path in enumerate(graph.paths):
            if specs[i] is None and trains and path[0] == "1":
                specs[i] = next(filter(None, (split.get((path[n:], shapes[i])) for n in range(len(path)))), None)
            if (spec := specs[i]) and not self._has_axes(spec):
                raise ValueError(
                    f"{name_of(path)} is sharded as {spec}, and the mesh has only the axes {self.mesh.axis_names}. "
                    "Pass the mesh that the model was built on."
                )
        return [NamedSharding(self.mesh, spec or PartitionSpec()) for spec in specs]

    def for_user(self, arrays: Arrays) -> Arrays:
        """The arrays in a form that the user's code can mix with its own."""
        if self.mesh is None:
            return arrays
        if self._home is not None and np.array_equal(self._home.devices, self.mesh.devices):
            specs = [devices.spec_of(array) or PartitionSpec() for array in arrays]
            if self._home.axis_names == self.mesh.axis_names:
                return jax.device_put(arrays, [NamedSharding(self._home, spec) for spec in specs])
        if any(map(devices.spec_of, arrays)):
            return arrays
        return devices.from_host(devices.to_host(arrays))

    def replicate(self, tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, devices.place(leaves, [self.everywhere] * len(leaves)))

    def block_types(self, spec: BatchSpec, capacity: int) -> list[jax.ShapeDtypeStruct]:
        """The arrays that `put` makes. Batches are padded until the devices can share them evenly."""
        rows = self._segment(spec) * len(spec.shares or [0])
        split = NamedSharding(self.mesh, PartitionSpec(None, DATA_AXIS)) if self.mesh else self.everywhere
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
        segment, split = self._segment(spec), NamedSharding(self.mesh, PartitionSpec(DATA_AXIS))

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
        indices = NamedSharding(self.mesh, PartitionSpec(DATA_AXIS)).addressable_devices_indices_map((total,))
        ranges = sorted({index[0].indices(total)[:2] for index in indices.values() if index})
        if spec.shares and (ranges[0][0], ranges[-1][1]) != (offset, offset + segment):
            raise ValueError(
                f"Each process has its own share of the data, so the mesh's {DATA_AXIS!r} axis must go through the "
                "processes in order. Reorder the mesh, or give every process the same data."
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

    def _segment(self, spec: BatchSpec) -> int:
        """The padded rows of one share of a batch."""
        sizes = spec.shares or (spec.size,)
        shards = max(self.mesh.shape[DATA_AXIS] // len(sizes), 1) if self.mesh else 1
        return -(-max(sizes) // shards) * shards

    def _has_axes(self, spec: PartitionSpec | tuple[str | None, ...]) -> bool:
        return self.mesh is not None and set(jax.tree.leaves(tuple(spec))) <= set(self.mesh.axis_names)
