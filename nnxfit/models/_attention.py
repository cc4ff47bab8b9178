"""Scaled dot-product attention, in blocks of queries or by a fused kernel."""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LEAST_BLOCK = 128
_MOST_BLOCKS = 8  # each is compiled by itself
_HIDDEN = -1e30  # added to the score of a key that a query may not see. It is finite, so that no row becomes NaN.


class Visible(NamedTuple):
    """Which keys each query sees. All conditions must hold."""

    causal: bool = False
    window: int | None = None  # a query sees this many keys, up to its own position
    segments: jax.Array | None = None  # (batch, length)
    mask: jax.Array | None = None  # (batch, heads, queries, keys), where any axis may be 1

    def keys_for(self, queries: slice, keys: int) -> slice:
        """The range outside which these queries see nothing."""
        start = max(queries.start - self.window + 1, 0) if self.window else 0
        return slice(start, min(queries.stop, keys) if self.causal else keys)

    def part(self, queries: slice, keys: slice) -> jax.Array:
        """The mask for these queries and keys, with four axes."""
        seen = jnp.ones((1, 1, 1, 1), bool)
        if self.causal:
            back = jnp.arange(queries.start, queries.stop)[:, None] - jnp.arange(keys.start, keys.stop)
            seen &= ((back >= 0) & (back < self.window) if self.window else back >= 0)[None, None]
        if self.segments is not None:
            seen &= self.segments[:, None, queries, None] == self.segments[:, None, None, keys]
        if (mask := self.mask) is not None:
            mask = mask if mask.shape[2] == 1 else mask[:, :, queries]
            seen &= mask if mask.shape[3] == 1 else mask[..., keys]
        return seen


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    causal: bool = False,
    segments: jax.Array | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Computes `softmax(query @ key.T / sqrt(width)) @ value` for each head, with the softmax in float32.

    It works on blocks of queries, and skips the keys that `causal` rules out. On a recent NVIDIA GPU, inputs of 16 bits
    go to cuDNN's fused kernel. A query that may see no key gives zeros.

    Args:
        query: shaped (batch, length, heads, width). The batch axis may be left out of all arguments.
        key: shaped (batch, key length, key heads, width). Each key head serves `heads / key heads` heads in a row.
        value: shaped as `key`.
        causal: whether the query at position i sees only the keys up to position i.
        segments: integers shaped (batch, length). A query sees only the keys with its own number.
        mask: booleans that broadcast to (batch, heads, length, key length). A query sees only the keys marked True.

    Returns:
        An array with the shape and the dtype of `query`.

    >>> from nnxfit.models import attention
    >>> zeros, value = np.zeros((4, 1, 1)), np.array([1.0, 3.0, 5.0, 9.0]).reshape(4, 1, 1)
    >>> attention(zeros, zeros, value, causal=True, segments=np.array([1, 1, 2, 2])).ravel().tolist()
    [1.0, 2.0, 5.0, 7.0]
    """
    query, key, value = map(jnp.asarray, (query, key, value))
    _check_shapes(query, key, value)
    if segments is not None:
        segments = jnp.asarray(segments)
        if not segments.shape == query.shape[:-2] == key.shape[:-2]:
            raise ValueError(
                f"segments needs a number for each position of the query, {query.shape[:-2]}, and of the key, "
                f"{key.shape[:-2]}, got the shape {segments.shape}."
            )
    whole = (*(query.shape[:-3] or (1,)), query.shape[-2], query.shape[-3], key.shape[-3])
    mask = None if mask is None else _checked_mask(jnp.asarray(mask), whole)
    visible = Visible(causal=bool(causal), segments=None if segments is None else jnp.atleast_2d(segments), mask=mask)
    queries, keys, values = (x.reshape(whole[0], *x.shape[-3:]).swapaxes(1, 2) for x in (query, key, value))
    return attend(queries, keys, values, visible).swapaxes(1, 2).reshape(query.shape)


def _check_shapes(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    fits = query.ndim == key.ndim and query.ndim in (3, 4) and key.shape == value.shape
    if not fits or (query.shape[:-3], query.shape[-1]) != (key.shape[:-3], key.shape[-1]):
        raise ValueError(
            "attention takes a query shaped (batch, length, heads, width), and a key and a value shaped (batch, key "
            f"length, key heads, width), got {query.shape}, {key.shape} and {value.shape}."
        )
    if query.shape[-2] % key.shape[-2]:
        raise ValueError(f"The query's {query.shape[-2]} heads must be a multiple of the key's {key.shape[-2]}.")
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (query, key, value)):
        raise TypeError(f"attention takes floats, got {query.dtype}, {key.dtype} and {value.dtype}.")


def _checked_mask(mask: jax.Array, whole: tuple[int, ...]) -> jax.Array:
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, with True for a key that is seen, got {mask.dtype}. Pass mask != 0.")
    shape = (1,) * (4 - mask.ndim) + mask.shape
    if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, whole, strict=True)):
        raise ValueError(
            f"mask must broadcast to (batch, heads, length, key length), {whole}, got {mask.shape}. For a mask of "
            "padding, pass mask[:, None, None, :]."
        )
    return mask.reshape(shape)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, visible: Visible, dropout: jax.Array | None = None
) -> jax.Array:
    """Attention on arrays shaped (batch, heads, length, width). `dropout` has a factor for each attention weight."""
    if dropout is None and _has_fused_kernel(query, key, value):
        return fused(query, key, value, visible, "cudnn")
    (batch, heads, length, width), groups = query.shape, key.shape[1]

    def grouped(x: jax.Array) -> jax.Array:
        return x[:, :, None] if x.shape[1] == 1 else x.reshape(x.shape[0], groups, heads // groups, *x.shape[2:])

    def folded(x: jax.Array, queries: int) -> jax.Array:
        """The heads that share a key head become more queries of that head."""
        x = jnp.broadcast_to(x, (*x.shape[:2], heads // groups, queries, x.shape[4]))
        return x.reshape(*x.shape[:2], heads // groups * queries, x.shape[4])

    scaled, outputs = grouped(query * width**-0.5), []
    for queries, keys in _blocks(length, key.shape[2], visible):
        seen = grouped(visible.part(queries, keys))
        size = queries.stop - queries.start
        factors = None if dropout is None else folded(grouped(dropout[:, :, queries, keys]), size)
        bias = folded(jnp.where(seen, np.float32(0), np.float32(_HIDDEN)), size)
        block = _one_block(folded(scaled[..., queries, :], size), key[:, :, keys], value[:, :, keys], bias, factors)
        block = block.reshape(batch, groups, heads // groups, size, width)
        outputs.append(block if visible.mask is None else jnp.where(seen.any(-1, keepdims=True), block, 0))
    return jnp.concatenate(outputs, -2).reshape(batch, heads, length, width).astype(query.dtype)


def _blocks(queries: int, keys: int, visible: Visible) -> list[tuple[slice, slice]]:
    if not (isinstance(queries, int) and isinstance(keys, int)):  # an exported model's lengths may be symbolic
        return [(slice(0, queries), slice(0, keys))]
    size = _LEAST_BLOCK * max(math.ceil(queries / (_LEAST_BLOCK * _MOST_BLOCKS)), 1)
    parts = (slice(start, min(start + size, queries)) for start in range(0, max(queries, 1), size))
    return [(part, visible.keys_for(part, keys)) for part in parts]


def _product(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
    wide = jnp.promote_types(right.dtype, jnp.float32)
    return jnp.einsum(spec, left.astype(right.dtype), right, preferred_element_type=wide)


def _weights(query: jax.Array, key: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The softmax's numerators and their sums. Dividing the outputs is cheaper than dividing every weight."""
    scores = _product("bgqd,bgkd->bgqk", query, key) + bias
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights, weights.sum(-1, keepdims=True)


def _mixed(weights: jax.Array, value: jax.Array, dropout: jax.Array | None) -> jax.Array:
    return _product("bgqk,bgkd->bgqd", weights if dropout is None else weights * dropout, value)


@jax.custom_jvp
def _one_block(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array, dropout: jax.Array | None
) -> jax.Array:
    weights, total = _weights(query, key, bias)
    return _mixed(weights, value, dropout) / total


@_one_block.defjvp
def _one_block_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule makes more passes over the weights, which are by far the largest array."""
    (query, key, value, bias, dropout), (d_query, d_key, d_value, *_) = primals, tangents
    weights, total = _weights(query, key, bias)
    outputs = _mixed(weights, value, dropout) / total
    d_scores = _product("bgqd,bgkd->bgqk", d_query, key) + _product("bgqd,bgkd->bgqk", query, d_key)
    d_weights = weights * d_scores
    d_mixed = _mixed(d_weights, value, dropout) + _mixed(weights, d_value, dropout)
    return outputs, (d_mixed - outputs * d_weights.sum(-1, keepdims=True)) / total


class Cache(NamedTuple):
    """The keys and values of earlier tokens, each in the layout that its product needs."""

    keys: jax.Array  # (batch, key heads, width, slots)
    values: jax.Array  # (batch, key heads, slots, width)


def attend_to_cache(query: jax.Array, own: Cache, cache: Cache, seen: jax.Array) -> jax.Array:
    """One token's attention to itself, and to the slots that `seen` marks for each row.

    The caller writes the token to the cache afterwards. If that came first, XLA would copy the cache.
    """
    scaled = (query * query.shape[-1] ** -0.5).reshape(*own.keys.shape[:2], -1, query.shape[-1])
    earlier, itself = (_product("bgnd,bgdk->bgnk", scaled, each.keys) for each in (cache, own))
    weights = jax.nn.softmax(jnp.concatenate([jnp.where(seen[:, None, None], earlier, _HIDDEN), itself], -1))
    outputs = _product("bgnk,bgkd->bgnd", weights[..., :-1], cache.values) + weights[..., -1:] * own.values
    return outputs.reshape(query.shape).astype(query.dtype)


def _has_fused_kernel(query: jax.Array, key: jax.Array, value: jax.Array) -> bool:
    """cuDNN's limits on an Ampere card, which later cards meet too."""
    if jax.default_backend() != "gpu" or "NVIDIA" not in (device := jax.local_devices()[0]).device_kind.upper():
        return False
    is_half = query.dtype == key.dtype == value.dtype and query.dtype in (jnp.bfloat16, jnp.float16)
    are_even = all(isinstance(x.shape[2], int) and x.shape[2] % 2 == 0 for x in (query, key))
    return is_half and are_even and query.shape[3] in range(8, 129, 8) and float(device.compute_capability) >= 8


def fused(
    query: jax.Array, key: jax.Array, value: jax.Array, visible: Visible, implementation: Literal["cudnn", "xla"]
) -> jax.Array:
    """As `attend`, by JAX's own function. The tests run it with "xla", which needs no GPU."""
    (batch, _, queries, _), keys, mask, sees_any = query.shape, key.shape[2], None, None
    if visible.window or visible.segments is not None or visible.mask is not None:
        mask = visible.part(slice(0, queries), slice(0, keys))
        sees_any = mask.any(-1, keepdims=True)
        mask = jnp.broadcast_to(mask | ~sees_any, (batch, mask.shape[1], queries, keys))  # an empty row may give NaN
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    outputs = jax.nn.dot_product_attention(
        query, key, value, mask=mask, is_causal=visible.causal, implementation=implementation
    )
    return outputs.swapaxes(1, 2) if sees_any is None else jnp.where(sees_any, outputs.swapaxes(1, 2), 0)
