"""Matrix products and convolutions with bfloat16 operands."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from nnxfit._base.types import PyTree
from nnxfit._compat import jaxprs

F = TypeVar("F", bound=Callable[..., PyTree])


def with_bfloat16_products(fn: F) -> F:
    if jaxprs.are_known():
        # Done on the traced program, this reaches every layer and every bare `@`, and changes no other type.
        return jaxprs.rewritten(fn, _rule)  # type: ignore[return-value]
    warnings.warn("With this release of JAX, compute_dtype only sets JAX's default precision.", stacklevel=1)
    return jax.default_matmul_precision("bfloat16")(fn)


def _rule(name: str, operands: Sequence[jax.ShapeDtypeStruct], params: Mapping[str, PyTree]) -> jaxprs.Replacement:
    primitive = {"dot_general": jax.lax.dot_general_p, "conv_general_dilated": jax.lax.conv_general_dilated_p}.get(name)
    if primitive is None or any(x.dtype != jnp.float32 for x in operands):
        return None
    params = {**params, "preferred_element_type": jnp.dtype(params["preferred_element_type"] or jnp.float32)}
    return lambda a, b: primitive.bind(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), **params)
