"""Equivalent forms of operations that XLA's CPU backend runs badly. `benchmarks/operations.py` times them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def faster_form(name: str, operands: list[Any], params: dict[str, Any]) -> Callable[..., Any] | None:
    """A rule for `jaxprs.rewrite`."""
    if name == "conv_general_dilated" and params["dimension_numbers"] != _channels_last(operands[0].ndim):
        return partial(_convolve_channels_last, params)
    if name == "select_and_scatter_add" and params["select_prim"] is lax.ge_p and _tiles(params):
        return partial(_max_pool_gradient, params["window_dimensions"])
    return None


def _channels_last(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _convolve_channels_last(params: dict[str, Any], image: jax.Array, kernel: jax.Array) -> jax.Array:
    # Only this order of axes has a fast kernel. XLA reorders convolutions itself, but not inside loops,
    # where every convolution's gradient then runs 10 to 30 times slower.
    lhs, rhs, out = params["dimension_numbers"]
    result = lax.conv_general_dilated_p.bind(
        image.transpose(lhs[0], *lhs[2:], lhs[1]),
        kernel.transpose(*rhs[2:], rhs[1], rhs[0]),
        **params | {"dimension_numbers": _channels_last(image.ndim), "out_sharding": None},
    )
    return result.transpose(np.argsort((out[0], *out[2:], out[1])))


def _tiles(params: dict[str, Any]) -> bool:
    window = tuple(params["window_dimensions"])
    return window == tuple(params["window_strides"]) and not np.any(params["padding"]) and math.prod(window) <= 16


def _max_pool_gradient(window: tuple[int, ...], cotangent: jax.Array, image: jax.Array) -> jax.Array:
    # XLA scatters this one element at a time. Windows that do not overlap need only comparisons.
    covered = [count * width for count, width in zip(cotangent.shape, window, strict=True)]
    tiled_shape = [n for pair in zip(cotangent.shape, window, strict=True) for n in pair]
    tiled = lax.slice(image, (0,) * image.ndim, covered).reshape(tiled_shape)
    places = [tuple(s for i in offset for s in (slice(None), slice(i, i + 1))) for offset in np.ndindex(window)]
    best, winner = tiled[places[0]], jnp.zeros((), jnp.int8)
    for number, place in enumerate(places[1:], start=1):
        keeps = best >= tiled[place]  # the first of equal values wins, as in XLA
        best, winner = jnp.where(keeps, best, tiled[place]), jnp.where(keeps, winner, jnp.int8(number))
    numbers = np.arange(len(places), dtype=np.int8).reshape([n for width in window for n in (1, width)])
    spread = jnp.where(winner == numbers, cotangent.reshape(best.shape), 0)
    gradient = jnp.broadcast_to(spread, tiled_shape).reshape(covered)
    return jnp.pad(gradient, [(0, full - part) for full, part in zip(image.shape, covered, strict=True)])
