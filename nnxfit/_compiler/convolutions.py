"""Convolutions, in the forms that XLA's CPU backend runs fast. The gradients of a convolution are convolutions too."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnxfit._compiler.jaxprs import Params

Convolve = Callable[[Params, jax.Array, jax.Array], jax.Array]

_MAX_TAPS = 49  # each is an operation to compile
_MAX_PARTS = 8
_NARROW = 16  # output channels


def faster_form(
    image: jax.ShapeDtypeStruct,
    kernel: jax.ShapeDtypeStruct,
    params: Params,
    readers: list[Params],
    *,
    one_device: bool,
) -> Callable[..., jax.Array] | None:
    """Only channels-last has a fast kernel. XLA moves the axes itself, but not inside a loop."""
    lhs, rhs, _ = params["dimension_numbers"]
    ordered = params | {"dimension_numbers": _channels_last(image.ndim)}
    image_shape = [image.shape[axis] for axis in (lhs[0], *lhs[2:], lhs[1])]
    kernel_shape = [kernel.shape[axis] for axis in (*rhs[2:], rhs[1], rhs[0])]
    float32 = image.dtype == kernel.dtype == jnp.float32 and params["preferred_element_type"] in (None, jnp.float32)
    convolve = _choose(image_shape, kernel_shape, ordered) if one_device and float32 else _plain
    # The check costs a sixth of a step. A NaN that also enters a kernel's gradient spoils the update in any case.
    if convolve is _in_pairs and not any(each["dimension_numbers"][0][0] for each in readers):
        convolve = _in_pairs_if_finite
    if convolve is _plain and ordered == params:
        return None
    return partial(_in_order, partial(convolve, ordered), params["dimension_numbers"])


def _choose(image: list[int], kernel: list[int], params: Params) -> Convolve:
    *window, inputs, outputs = kernel
    extent = _extent(image, kernel, params)
    if not window or min(*image, *kernel, *extent) <= 0:
        return _plain
    if params["batch_group_count"] > 1:
        is_depthwise = params["batch_group_count"] == image[0] == outputs and math.prod(extent) <= _MAX_TAPS
        return _depthwise_kernel_gradient if is_depthwise else _plain
    if params["feature_group_count"] > 1:
        is_depthwise = inputs == 1 and outputs == image[-1] and math.prod(window) <= _MAX_TAPS
        return _depthwise if is_depthwise else _plain
    is_spread = set(params["lhs_dilation"]) != {1}
    is_dense = {*params["window_strides"], *params["rhs_dilation"]} == {1}
    if math.prod(window) > _MAX_TAPS:  # most often a cotangent, which stands for the kernel in a kernel's gradient
        if math.prod(extent) == 1:
            return _pointwise_kernel_gradient
        is_transposed = is_spread and is_dense and math.prod(image[1:-1]) < math.prod(window)
        return _transposed_kernel_gradient if is_transposed else _plain
    if is_spread:
        return _plain
    if math.prod(window) == 1 or math.prod(image[1:-1]) < math.prod(window):
        return _as_product
    return _in_pairs if is_dense and outputs <= _NARROW and window[-1] >= 3 and extent[-1] % 2 == 0 else _plain


def _channels_last(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _in_order(
    convolve: Callable[..., jax.Array], axes: lax.ConvDimensionNumbers, image: jax.Array, kernel: jax.Array
) -> jax.Array:
    lhs, rhs, out = axes
    if lhs[0] != 0:  # A kernel's gradient. XLA would compute its operands again inside the transposes, with no vectors.
        image, kernel = lax.optimization_barrier(image), lax.optimization_barrier(kernel)
    result = convolve(image.transpose(lhs[0], *lhs[2:], lhs[1]), kernel.transpose(*rhs[2:], rhs[1], rhs[0]))
    return result.transpose(np.argsort((out[0], *out[2:], out[1])))


def _extent(image: Sequence[int], kernel: Sequence[int], params: Params) -> list[int]:
    """The result's length along each spatial axis."""
    settings = (params[name] for name in ("padding", "lhs_dilation", "rhs_dilation", "window_strides"))
    return [
        ((length - 1) * spread + sum(padding) - (width - 1) * gap) // stride + 1
        for length, width, padding, spread, gap, stride in zip(image[1:-1], kernel[:-2], *settings, strict=True)
    ]


def _plain(params: Params, image: jax.Array, kernel: jax.Array) -> jax.Array:
    return lax.conv_general_dilated_p.bind(image, kernel, **params)


def _in_pairs_if_finite(params: Params, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """Pairs pad the kernel with zeros, which would carry a NaN or an infinity out of its window."""
    return lax.cond(jnp.isfinite(image.sum()), partial(_in_pairs, params), partial(_plain, params), image, kernel)


def _in_pairs(params: Params, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """Two neighbouring pixels at once. So few output channels would leave half of the processor's vectors empty."""
    others = [(0, 0)] * (kernel.ndim - 3)
    both = jnp.concatenate([jnp.pad(kernel, [*others, side, (0, 0), (0, 0)]) for side in ((0, 1), (1, 0))], -1)
    pairs = _plain(params | {"window_strides": (*params["window_strides"][:-1], 2)}, image, both)
    return pairs.reshape(*pairs.shape[:-2], -1, kernel.shape[-1])


def _as_product(params: Params, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """For a kernel of one pixel, or an image that is smaller than the kernel, as at the end of a ResNet."""
    extent = _extent(image.shape, kernel.shape, params)
    views = _shifted(params, image, kernel.shape[:-2], params["rhs_dilation"], extent, params["window_strides"])
    rows = jnp.concatenate(views, -1).reshape(len(image) * math.prod(extent), -1)
    product = jnp.matmul(rows, kernel.reshape(-1, kernel.shape[-1]), precision=params["precision"])
    return product.reshape(len(image), *extent, -1)


def _depthwise(params: Params, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """XLA has no fast kernel for groups. With one channel in each, this is a sum of shifted images."""
    extent = _extent(image.shape, kernel.shape, params)
    views = _shifted(params, image, kernel.shape[:-2], params["rhs_dilation"], extent, params["window_strides"])
    return reduce(lax.add, (view * tap for view, tap in zip(views, kernel.reshape(len(views), -1), strict=True)))


def _depthwise_kernel_gradient(params: Params, image: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Here the image has its channels first and its examples last, and the cotangent stands for a huge kernel.

    XLA copies an array before it sums it. So parts of the batch are first added up in one pass, which needs no copy.
    """
    extent = _extent(image.shape, cotangent.shape, params)
    image, cotangent = lax.optimization_barrier(_padded(params, image.swapaxes(0, -1))), jnp.moveaxis(cotangent, -2, 0)
    parts = max(count for count in range(1, _MAX_PARTS + 1) if len(image) % count == 0)
    size, strides = len(image) // parts, (1, *params["rhs_dilation"], 1)
    spans = [(length - 1) * stride + 1 for length, stride in zip((size, *cotangent.shape[1:]), strides, strict=True)]

    def one_tap(corner: jax.Array) -> jax.Array:
        def product(first: int) -> jax.Array:
            view = lax.dynamic_slice(
                image, (np.int32(first), *corner, np.int32(0)), spans, allow_negative_indices=False
            )
            return lax.slice(view, (0,) * view.ndim, spans, strides) * cotangent[first : first + size]

        total = reduce(lax.add, map(product, range(0, len(image), size)))
        return lax.optimization_barrier(total).sum(range(image.ndim - 1))

    corners = np.multiply(list(np.ndindex(*extent)), params["window_strides"]).astype(np.int32)
    return lax.map(one_tap, corners).reshape(1, *extent, -1)


def _pointwise_kernel_gradient(params: Params, image: jax.Array, cotangent: jax.Array) -> jax.Array:
    """The gradient of a kernel of one pixel is a product, which needs no transposed copy of either operand."""
    ones = (1,) * (image.ndim - 2)
    (view,) = _shifted(params, image.swapaxes(0, -1), ones, ones, cotangent.shape[:-2], params["rhs_dilation"])
    rows, cotangents = (x.reshape(-1, x.shape[-1]) for x in (view, jnp.moveaxis(cotangent, -2, 0)))
    return jnp.einsum("ri,ro->io", rows, cotangents, precision=params["precision"]).reshape(len(image), *ones, -1)


def _transposed_kernel_gradient(params: Params, image: jax.Array, cotangent: jax.Array) -> jax.Array:
    """XLA has no fast kernel for an image that is spread out with zeros. So the two operands change places."""
    extent, spreads = _extent(image.shape, cotangent.shape, params), params["lhs_dilation"]
    padding = tuple(
        (size - 1 - low, size - 1 - high) for size, (low, high) in zip(extent, params["padding"], strict=True)
    )
    swapped = params | {"lhs_dilation": params["rhs_dilation"], "rhs_dilation": spreads, "padding": padding}
    result = _plain(swapped, jnp.moveaxis(cotangent, -1, 0), jnp.moveaxis(image, 0, -1))
    return jnp.flip(result, range(1, image.ndim - 1)).swapaxes(0, -1)


def _padded(params: Params, image: jax.Array) -> jax.Array:
    padding = [(*sides, spread - 1) for sides, spread in zip(params["padding"], params["lhs_dilation"], strict=True)]
    return lax.pad(image, np.float32(0), [(0, 0, 0), *padding, (0, 0, 0)])


def _shifted(
    params: Params,
    image: jax.Array,
    counts: Sequence[int],
    steps: Sequence[int],
    lengths: Sequence[int],
    strides: Sequence[int],
) -> list[jax.Array]:
    """Views of the padded image: `counts` of them along each axis, which start `steps` apart."""
    padded = _padded(params, image)
    starts = (np.multiply(position, steps) for position in np.ndindex(*counts))
    spans = (np.array(lengths) - 1) * strides + 1
    return [padded[:, *map(slice, start.tolist(), (start + spans).tolist(), strides)] for start in starts]
