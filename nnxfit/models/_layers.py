"""The layers that transformers share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit.models._attention import Cache, Visible, attend, attend_to_cache

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    "relu": jax.nn.relu,
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
}


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """The defaults are GPT-2's.

    Attributes:
        norm_first: whether a norm comes before attention and before the MLP. If not, one comes after each.
        biases: which layers have one: "inputs" are the query, key and value, and "out" is attention's last layer.
        is_gated: whether the MLP multiplies its activation by a second projection.
        normalises_heads: whether each head's query and key go through a norm.
        is_scaled: whether the outputs of attention and of the MLP are each multiplied by a learnt vector.
        dropout: the rate after attention and after the MLP, where `drops_` says so. None makes no such layer.
    """

    width: int
    mlp_width: int
    heads: int
    key_heads: int | None = None
    head_width: int | None = None
    activation: str = "gelu_new"
    norm: Literal["layer", "rms"] = "layer"
    epsilon: float = 1e-5
    norm_first: bool = True
    biases: tuple[str, ...] = ("inputs", "out", "mlp")
    is_gated: bool = False
    normalises_heads: bool = False
    is_scaled: bool = False
    attention_dropout: float = 0.0
    dropout: float | None = None
    drops_attention: bool = True
    drops_mlp: bool = True

    def new_norm(self, rngs: nnx.Rngs, width: int | None = None) -> nnx.LayerNorm | nnx.RMSNorm:
        if self.norm == "rms":
            return nnx.RMSNorm(width or self.width, epsilon=self.epsilon, rngs=rngs)
        return nnx.LayerNorm(width or self.width, epsilon=self.epsilon, use_fast_variance=False, rngs=rngs)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["mask", "segments", "angles"], meta_fields=["causal"])
@dataclass(frozen=True, kw_only=True)
class Context:
    """What all blocks of a model need to know of a batch. The first three are as in `Visible`."""

    causal: bool = False
    mask: jax.Array | None = None
    segments: jax.Array | None = None
    angles: jax.Array | None = None  # of rotary positions: (batch, length, half of a head's width)


class Attention(nnx.MultiHeadAttention):
    """Flax's projections, around our own attention."""

    window: int | None = None

    def __init__(self, config: BlockConfig, window: int | None, rngs: nnx.Rngs) -> None:
        super().__init__(
            config.heads,
            config.width,
            config.head_width * config.heads if config.head_width else None,
            num_kv_heads=config.key_heads,
            use_bias=bool({"inputs", "out"} & set(config.biases)),
            dropout_rate=config.attention_dropout,
            broadcast_dropout=False,
            decode=False,
            rngs=rngs,
        )
        self.window = window
        for name, layer in (("inputs", self.query), ("inputs", self.key), ("inputs", self.value), ("out", self.out)):
            if name not in config.biases:
                layer.bias, layer.use_bias = None, False
        if config.normalises_heads:
            self.query_ln, self.key_ln = (config.new_norm(rngs, self.head_dim) for _ in range(2))  # type: ignore[assignment]

    def attend(self, x: jax.Array, context: Context, cache: Cache | None) -> tuple[jax.Array, Cache]:
        """The outputs, and the keys and values of `x`.

        With a cache, `x` is one token, and the context's mask marks the slots that it sees, as (batch, slots).
        """
        query, key, value = self.query(x), self.key(x), self.value(x)
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)
        if context.angles is not None:
            query, key = _rotated(query, context.angles), _rotated(key, context.angles)
        # The type of the layer's own product, which is bfloat16 where its weights are.
        dtype = self.value.promote_dtype((x, self.value.kernel[...]), dtype=self.value.dtype)[0].dtype
        query, key, value = (each.astype(dtype).swapaxes(1, 2) for each in (query, key, value))
        own = Cache(key.mT, value)
        if cache is not None and context.mask is not None:
            return self.out(attend_to_cache(query, own, cache, context.mask).swapaxes(1, 2)), own
        visible = Visible(context.causal, self.window, context.segments, context.mask)
        dropout = None
        if self.dropout_rate and not self.deterministic and self.rngs is not None:
            kept = 1 - self.dropout_rate
            dropout = jax.random.bernoulli(self.rngs(), kept, (*query.shape[:3], key.shape[2])) / kept
        return self.out(attend(query, key, value, visible, dropout).swapaxes(1, 2)), own


def _is_ours(layer: nnx.Module) -> bool:
    return type(layer) is Attention and layer.attention_fn is nnx.dot_product_attention


def _rotated(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Rotary positions (Su et al., 2021), which pair each feature of a head with the one half a head further on."""
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class LayerScale(nnx.Module):
    def __init__(self, width: int) -> None:
        self.lambda1 = nnx.Param(jnp.ones(width))  # as Transformers names it

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.lambda1[...].reshape(*[1] * (x.ndim - 1), -1)


class Block(nnx.Module):
    """Attention and an MLP, each with a norm and a skip connection."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs, window: int | None = None) -> None:
        self.norm_first, self.activation = config.norm_first, config.activation
        self.attention = Attention(config, window, rngs)
        linear = functools.partial(nnx.Linear, use_bias="mlp" in config.biases, rngs=rngs)
        self.gate = linear(config.width, config.mlp_width) if config.is_gated else None
        self.up, self.down = linear(config.width, config.mlp_width), linear(config.mlp_width, config.width)
        self.attention_norm, self.mlp_norm = config.new_norm(rngs), config.new_norm(rngs)
        self.dropout = None if config.dropout is None else nnx.Dropout(config.dropout, rngs=rngs)
        self.drops_attention, self.drops_mlp = config.drops_attention, config.drops_mlp
        self.attention_scale, self.mlp_scale = (
            LayerScale(config.width) if config.is_scaled else None for _ in range(2)
        )

    def __call__(self, x: jax.Array, context: Context | jax.Array) -> jax.Array:
        """A mask, as Flax's attention takes it, may stand for the context."""
        if isinstance(context, Context):
            if _is_ours(self.attention) or context.angles is not None:
                return self.with_cache(x, context, None)[0]
            whole = slice(0, x.shape[1])  # the user has changed the attention, so it is called as Flax's is
            context = Visible(context.causal, None, context.segments, context.mask).part(whole, whole)
        return self._after_attention(x, self.attention(self.attention_norm(x) if self.norm_first else x, mask=context))

    def with_cache(self, x: jax.Array, context: Context, cache: Cache | None) -> tuple[jax.Array, Cache]:
        if not _is_ours(self.attention):
            raise TypeError("Rotary positions and generate need the block's own attention, and it has been replaced.")
        attended, own = self.attention.attend(self.attention_norm(x) if self.norm_first else x, context, cache)
        return self._after_attention(x, attended), own

    def _after_attention(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        x += self._added(attended, self.drops_attention, self.attention_scale)
        if self.norm_first:
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x)
        return self.mlp_norm(x + self.mlp(x))

    def mlp(self, x: jax.Array) -> jax.Array:
        activation = ACTIVATIONS[self.activation]
        hidden = activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x)
        return self._added(self.down(hidden), self.drops_mlp, self.mlp_scale)

    def _added(self, x: jax.Array, drops: bool, scale: LayerScale | None) -> jax.Array:
        x = self.dropout(x) if drops and self.dropout is not None else x
        return x if scale is None else scale(x)


def real_tokens(input_ids: jax.Array, attention_mask: jax.Array | None) -> jax.Array:
    """Which tokens are not padding."""
    shape = np.shape(input_ids)
    if attention_mask is not None and np.shape(attention_mask) != shape:
        raise ValueError(f"attention_mask must have the shape of input_ids, {shape}, got {np.shape(attention_mask)}.")
    return jnp.ones(shape, bool) if attention_mask is None else jnp.asarray(attention_mask) != 0


def positions_of(real: jax.Array, segments: jax.Array | None = None) -> jax.Array:
    """They count from each text's first real token, so neither padding on the left nor packing changes them."""
    places, start = jnp.arange(real.shape[-1]), real.argmax(-1, keepdims=True)
    places = jnp.broadcast_to(places, real.shape)
    if segments is not None:
        is_first = segments != jnp.roll(segments, 1, -1)
        start = jnp.maximum(start, jax.lax.cummax(jnp.where(is_first, places, 0), real.ndim - 1))
    return jnp.maximum(places - start, 0) * (True if segments is None else real)


def require_room(length: int, most: int) -> None:
    if isinstance(length, int) and length > most:  # an exported model's may be symbolic
        raise ValueError(f"The model takes at most {most} tokens, and input_ids has {length}. Truncate the texts.")


def look_up(table: nnx.Embed, ids: jax.Array | np.ndarray, name: str) -> jax.Array:
    """An id outside the table is an error. Under `jit`, where no value can raise one, it gives NaN."""
    size = table.embedding.shape[0]
    if not isinstance(ids, jax.core.Tracer) and (values := np.asarray(ids)).size:
        require_ids(values, size, name)
        return widened(table(jnp.asarray(ids)))
    ids = jnp.asarray(ids)
    ids = ids.astype(jnp.int32) if jnp.issubdtype(ids.dtype, jnp.integer) else ids  # the size may not fit their type
    return jnp.where(((ids >= 0) & (ids < size))[..., None], widened(table(ids)), jnp.nan)


def require_ids(ids: np.ndarray, size: int, name: str) -> None:
    if (low := ids.min()) < 0 or ids.max() >= size:
        raise ValueError(
            f"{name} must be from 0 to {size - 1}, got {low if low < 0 else ids.max()}. Use the model's own "
            "tokenizer, and pad with one of its tokens."
        )


def widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def at_position(x: jax.Array, position: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, position[..., None, None], -2)[..., 0, :]


def as_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """With exactly one batch axis, where `like` is shaped (..., length) and has any number."""
    return x if like.ndim == 2 else x.reshape(-1, *x.shape[like.ndim - 1 :])
