"""A guard against a fault in XLA's partitioner, which JAX 0.10.2 has and 0.12.1 does not.

On a mesh with several axes, a scatter whose rows the devices do not divide also scatters their padding. That
gives wrong counts and wrong gradients of embeddings, so such a scatter gets its rows whole.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from nnxfit._compat import jaxprs

_SOUND_FROM = (0, 12, 1)
_SCATTERS = {
    primitive.name: primitive
    for primitive in (lax.scatter_p, lax.scatter_add_p, lax.scatter_mul_p, lax.scatter_min_p, lax.scatter_max_p)
}


def without_padding(program: Any, mesh: Mesh | None, parts: int) -> Any:
    """`parts` is the number of parts that a batch is split into."""
    if mesh is None or mesh.size in mesh.axis_sizes or jax.__version_info__ >= _SOUND_FROM:
        return program
    whole = PartitionSpec()

    def rule(
        name: str, operands: list[jax.ShapeDtypeStruct], params: dict[str, Any]
    ) -> Callable[..., jax.Array] | None:
        if name not in _SCATTERS or not any(size % parts for size in operands[1].shape[:-1]):
            return None
        return lambda target, *rows: _SCATTERS[name].bind(target, *lax.with_sharding_constraint(rows, whole), **params)

    return jaxprs.rewrite(program, rule)
