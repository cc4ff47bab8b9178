"""Equivalent forms of operations that XLA runs slowly on a CPU, or wrongly. `benchmarks/rewrites.py` times them."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh, PartitionSpec

from nnxfit._compiler import convolutions, jaxprs, recurrences
from nnxfit._compiler.jaxprs import Params
from nnxfit._types import Leaf

_LARGE_KERNEL = 2**16


def for_cpu(program: ClosedJaxpr, *, one_device: bool) -> ClosedJaxpr:
    """The program with every rewrite that applies."""
    program = recurrences.with_products_outside(program) if one_device else program
    return jaxprs.rewrite(program, partial(_faster_form, one_device=one_device))


def _faster_form(
    name: str, operands: list[jax.ShapeDtypeStruct], params: Params, readers: list[Params], *, one_device: bool
) -> Callable[..., jax.Array] | None:
    """A rule for `jaxprs.rewrite`."""
    if name == "conv_general_dilated":
        return convolutions.faster_form(operands[0], operands[1], params, readers, one_device=one_device)
    if name == "dot_general" and one_device and _sums_over_leading_axes(params):
        return partial(_dense_kernel_gradient, params)
    if name == "reduce_sum" and one_device and _sums_within_groups(operands[0], params["axes"]):
        return partial(_sum_in_two_stages, params["axes"])
    if name == "select_and_scatter_add" and params["select_prim"] is lax.ge_p and _tiles(params):
        return partial(_max_pool_gradient, params["window_dimensions"])
    if name == "reduce_window_sum" and _is_plain_sum(operands[0], params) and _tiles(params):
        fits = np.less_equal(params["window_dimensions"], operands[0].shape).all()
        return partial(_sum_pool, params["window_dimensions"]) if fits else None
    if name == "pad+reduce_window_sum" and _is_plain_sum(operands[0], params) and _spreads_over_tiles(params):
        return partial(_sum_pool_gradient, params)
    return None


def one_row_form(
    name: str, operands: list[jax.ShapeDtypeStruct], params: Params, readers: list[Params]
) -> Callable[..., jax.Array] | None:
    """A rule for the products of generation, where a single row meets a large kernel."""
    if name != "dot_general":
        return None
    (left, right), (batched, _) = params["dimension_numbers"]
    rows, kernel = operands
    inner = math.prod(kernel.shape[: len(right)])
    is_plain = tuple(right) == tuple(range(len(right))) and tuple(left) == tuple(range(rows.ndim))[-len(left) :]
    is_slow = kernel.size >= _LARGE_KERNEL and rows.size == inner and kernel.dtype == jnp.float32
    return partial(_in_halves, params) if is_plain and is_slow and not batched and inner % 2 == 0 else None


def _in_halves(params: Params, rows: jax.Array, kernel: jax.Array) -> jax.Array:
    # XLA reads the kernel of such a product with one core, and that of a batch of two with both.
    count = len(params["dimension_numbers"][0][0])
    half = math.prod(kernel.shape[:count]) // 2
    product = jnp.einsum(
        "rgk,gkn->grn", rows.reshape(-1, 2, half), kernel.reshape(2, half, -1), precision=params["precision"]
    )
    return product.sum(0).reshape(rows.shape[:-count] + kernel.shape[count:])


def _sums_over_leading_axes(params: Params) -> bool:
    (left, right), (batched, _) = params["dimension_numbers"]
    return not batched and len(left) > 1 and tuple(left) == tuple(right) == tuple(range(len(left)))


def _dense_kernel_gradient(params: Params, left: jax.Array, right: jax.Array) -> jax.Array:
    # To sum over both examples and tokens, XLA first makes a transposed copy. Over one axis it needs none.
    count = len(params["dimension_numbers"][0][0])
    rows = math.prod(left.shape[:count])
    matrices = (x.reshape(rows, math.prod(x.shape[count:])) for x in (left, right))
    product = lax.dot_general_p.bind(*matrices, **params | {"dimension_numbers": (((0,), (0,)), ((), ()))})
    return product.reshape(left.shape[count:] + right.shape[count:])


def _sums_within_groups(array: jax.ShapeDtypeStruct, axes: Sequence[int]) -> bool:
    """As GroupNorm does: over pixels, and over the few channels of each group."""
    is_apart = array.ndim - 1 in axes and array.ndim - 2 not in axes
    pixels = math.prod(array.shape[axis] for axis in sorted(axes)[:-1])
    return is_apart and array.dtype == jnp.float32 and pixels >= array.shape[-1] > 1


def _sum_in_two_stages(axes: Sequence[int], array: jax.Array) -> jax.Array:
    # XLA starts with the short last axis, which leaves its vectors nearly empty. It would merge two sums in a row.
    return lax.optimization_barrier(array.sum(sorted(axes)[:-1])).sum(-1)


def _tiles(params: Params) -> bool:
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


def _is_plain_sum(image: Leaf, params: Params) -> bool:
    dilated = {*params["base_dilation"], *params["window_dilation"]} != {1}
    return image.dtype == jnp.float32 and image.size > 0 and not dilated and not np.any(params["padding"])


def _sum_pool(window: tuple[int, ...], image: jax.Array) -> jax.Array:
    # XLA fuses slices with the activation before them, and does not fuse a window.
    covered = [full // width * width for full, width in zip(image.shape, window, strict=True)]
    return reduce(lax.add, (lax.slice(image, offset, covered, window) for offset in np.ndindex(window)))


def _spreads_over_tiles(params: Params) -> bool:
    """A sum pool's gradient pads between the cotangent's elements, so that a sliding window holds one of them."""
    axes = zip(params["padding_config"], params["window_dimensions"], params["window_strides"], strict=True)
    return all(low == between == width - 1 <= high and stride == 1 for (low, high, between), width, stride in axes)


def _sum_pool_gradient(params: Params, cotangent: jax.Array, filler: jax.Array) -> jax.Array:
    window = params["window_dimensions"]
    spread = cotangent + (math.prod(window) - 1) * filler if math.prod(window) > 1 else cotangent
    for axis, width in enumerate(window):
        spread = jnp.repeat(spread, width, axis)
    uncovered = [(0, high - low, 0) for low, high, _ in params["padding_config"]]
    return lax.pad(spread, math.prod(window) * filler, uncovered)


_SOUND_FROM = (0, 12, 1)
_SCATTERS = {
    primitive.name: primitive
    for primitive in (lax.scatter_p, lax.scatter_add_p, lax.scatter_mul_p, lax.scatter_min_p, lax.scatter_max_p)
}


def without_padding(program: Any, mesh: Mesh | None, parts: int) -> Any:
    """A guard against a fault in XLA's partitioner, which JAX 0.10.2 has and 0.12.1 does not.

    On a mesh with several axes, a scatter whose rows the devices do not divide also scatters their padding. That
    gives wrong counts and wrong gradients of embeddings, so such a scatter gets its rows whole. `parts` is the number
    of parts that a batch is split into.
    """
    if mesh is None or mesh.size in mesh.axis_sizes or jax.__version_info__ >= _SOUND_FROM:
        return program
    whole = PartitionSpec()

    def rule(
        name: str, operands: list[jax.ShapeDtypeStruct], params: Params, _: object
    ) -> Callable[..., jax.Array] | None:
        if name not in _SCATTERS or not any(size % parts for size in operands[1].shape[:-1]):
            return None
        return lambda target, *rows: _SCATTERS[name].bind(target, *lax.with_sharding_constraint(rows, whole), **params)

    return jaxprs.rewrite(program, rule)
