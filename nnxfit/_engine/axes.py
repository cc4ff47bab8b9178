"""Which axes of a mesh split the batch."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
from jax.sharding import Mesh

from nnxfit._base import checks, devices
from nnxfit._base.graph import Arrays

BatchAxis: TypeAlias = str | Sequence[str] | None

_FOR_BATCHES = frozenset({"data", "batch", "dp", "ddp", "fsdp", "replica", "replicas"})
_FOR_MODELS = frozenset({"model", "tensor", "tp", "mp", "expert", "ep", "stage", "pp", "sequence", "seq", "sp"})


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
