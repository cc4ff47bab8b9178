"""Equivalent forms of operations that XLA's CPU backend runs badly. `benchmarks/operations.py` times them."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnxfit._base.types import Leaf

_PATCH_BYTES = 2**20
_MAX_KERNEL_POSITIONS = 49


def faster_form(
    name: str, operands: list[jax.ShapeDtypeStruct], params: dict[str, Any], *, one_device: bool
) -> Callable[..., jax.Array] | None:
    """A rule for `jaxprs.rewrite`."""
    if name == "conv_general_dilated" and params["dimension_numbers"] != _channels_last(operands[0].ndim):
        if one_device and _is_kernel_gradient(operands[0], operands[1], params):
            return partial(_kernel_gradient, params)
        return partial(_convolve_channels_last, params)
    if name == "select_and_scatter_add" and params["select_prim"] is lax.ge_p and _tiles(params):
        return partial(_max_pool_gradient, params["window_dimensions"])
    if name == "reduce_window_sum" and _is_plain_sum(operands[0], params) and _tiles(params):
        fits = np.less_equal(params["window_dimensions"], operands[0].shape).all()
        return partial(_sum_pool, params["window_dimensions"]) if fits else None
    if name == "pad+reduce_window_sum" and _is_plain_sum(operands[0], params) and _spreads_over_tiles(params):
        return partial(_sum_pool_gradient, params)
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
        **params | {"dimension_numbers": _channels_last(image.ndim)},
    )
    return result.transpose(np.argsort((out[0], *out[2:], out[1])))


def _result_extent(image: Leaf, kernel: Leaf, params: dict[str, Any]) -> list[int]:
    lhs, rhs, _ = params["dimension_numbers"]
    axes = zip(lhs[2:], rhs[2:], params["padding"], params["rhs_dilation"], params["window_strides"], strict=True)
    return [
        (image.shape[i] + sum(pad) - (kernel.shape[k] - 1) * gap - 1) // stride + 1 for i, k, pad, gap, stride in axes
    ]


def _is_kernel_gradient(image: Leaf, kernel: Leaf, params: dict[str, Any]) -> bool:
    """A kernel's gradient is a convolution with a huge window, the cotangent, and a tiny result."""
    window = math.prod(kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    positions = math.prod(max(extent, 0) for extent in _result_extent(image, kernel, params))
    plain = params["feature_group_count"] == params["batch_group_count"] == 1 and set(params["lhs_dilation"]) == {1}
    float32 = image.dtype == jnp.float32 and params["preferred_element_type"] in (None, jnp.float32)
    return plain and float32 and image.size > 0 and 0 < positions <= min(window, _MAX_KERNEL_POSITIONS)


def _kernel_gradient(params: dict[str, Any], image: jax.Array, cotangent: jax.Array) -> jax.Array:
    # As matrix products over a few examples at a time, whose patches stay in the processor's cache.
    lhs, rhs, out = params["dimension_numbers"]
    extent = _result_extent(image, cotangent, params)
    image, cotangent = (image.transpose(lhs[1], *lhs[2:], lhs[0]), cotangent.transpose(rhs[1], *rhs[2:], rhs[0]))
    (examples, *window, outputs), inputs = cotangent.shape, image.shape[-1]
    columns = math.prod(extent) * inputs
    parts = math.ceil(examples / max(_PATCH_BYTES // (4 * math.prod(window) * columns), 1))
    size = math.ceil(examples / parts)

    def in_parts(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, parts * size - examples)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(parts, size, *array.shape[1:])

    def add(total: jax.Array, part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        padding = [(low, high, 0) for low, high in ((0, 0), *params["padding"], (0, 0))]
        padded = lax.pad(part[0], np.float32(0), padding)
        views = []
        for position in np.ndindex(*extent):
            axes = zip(position, params["window_strides"], window, params["rhs_dilation"], strict=True)
            views.append(
                padded[:, *(slice(i * stride, i * stride + (n - 1) * gap + 1, gap) for i, stride, n, gap in axes)]
            )
        patches = jnp.concatenate(views, axis=-1).reshape(-1, columns)
        return total + jnp.matmul(patches.T, part[1].reshape(-1, outputs), precision=params["precision"]), None

    total, _ = lax.scan(add, jnp.zeros((columns, outputs), jnp.float32), (in_parts(image), in_parts(cotangent)))
    return total.reshape(*extent, inputs, outputs).transpose(np.argsort((*out[2:], out[0], out[1])))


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


def _is_plain_sum(image: Leaf, params: dict[str, Any]) -> bool:
    dilated = {*params["base_dilation"], *params["window_dilation"]} != {1}
    return image.dtype == jnp.float32 and image.size > 0 and not dilated and not np.any(params["padding"])


def _sum_pool(window: tuple[int, ...], image: jax.Array) -> jax.Array:
    # XLA fuses slices with the activation before them, and does not fuse a window.
    covered = [full // width * width for full, width in zip(image.shape, window, strict=True)]
    return reduce(lax.add, (lax.slice(image, offset, covered, window) for offset in np.ndindex(window)))


def _spreads_over_tiles(params: dict[str, Any]) -> bool:
    """A sum pool's gradient pads between the cotangent's elements, so that a sliding window holds one of them."""
    axes = zip(params["padding_config"], params["window_dimensions"], params["window_strides"], strict=True)
    return all(low == between == width - 1 <= high and stride == 1 for (low, high, between), width, stride in axes)


def _sum_pool_gradient(params: dict[str, Any], cotangent: jax.Array, filler: jax.Array) -> jax.Array:
    window = params["window_dimensions"]
    spread = cotangent + (math.prod(window) - 1) * filler if math.prod(window) > 1 else cotangent
    for axis, width in enumerate(window):
        spread = jnp.repeat(spread, width, axis)
    uncovered = [(0, high - low, 0) for low, high, _ in params["padding_config"]]
    return lax.pad(spread, math.prod(window) * filler, uncovered)
