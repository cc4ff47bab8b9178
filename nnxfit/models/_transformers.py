"""GPT-2 (Radford et al., 2019) and BERT (Devlin et al., 2019)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.task import USUAL, CarriedTask

HeadReads = Literal["pooler", "first token", "every token"]
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    "relu": jax.nn.relu,
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
}


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    positions: int
    width: int
    mlp_width: int
    heads: int
    layers: int
    activation: str
    epsilon: float
    embedding_dropout: float
    attention_dropout: float
    dropout: float


class TransformerBlock(nnx.Module):
    """Attention and an MLP. GPT-2 normalises before each of them, and BERT after."""

    def __init__(self, sizes: Sizes, *, norm_first: bool, rngs: nnx.Rngs) -> None:
        self.norm_first, self.activation = norm_first, sizes.activation
        self.attention = nnx.MultiHeadAttention(
            sizes.heads,
            sizes.width,
            dropout_rate=sizes.attention_dropout,
            broadcast_dropout=False,
            decode=False,
            rngs=rngs,
        )
        self.up = nnx.Linear(sizes.width, sizes.mlp_width, rngs=rngs)
        self.down = nnx.Linear(sizes.mlp_width, sizes.width, rngs=rngs)
        self.attention_norm, self.mlp_norm = _norm(sizes, rngs), _norm(sizes, rngs)
        self.dropout = nnx.Dropout(sizes.dropout, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        if self.norm_first:
            x = x + self.dropout(self.attention(self.attention_norm(x), mask=mask))
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x + self.dropout(self.attention(x, mask=mask)))
        return self.mlp_norm(x + self.mlp(x))

    def mlp(self, x: jax.Array) -> jax.Array:
        return self.dropout(self.down(ACTIVATIONS[self.activation](self.up(x))))


class GPT2(nnx.Module):
    """Returns the logits of the next token at each position, or with `classes`, those of each text's class."""

    classes: int | None
    task = CarriedTask["GPT2"](lambda model: USUAL["classes" if model.classes else "next_token"])

    def __init__(self, sizes: Sizes, *, classes: int | None, tied: bool, pad_id: int | None, rngs: nnx.Rngs) -> None:
        self.classes, self.pad_id = classes, pad_id
        self.tokens = nnx.Embed(sizes.vocabulary, sizes.width, rngs=rngs)
        self.positions = nnx.Embed(sizes.positions, sizes.width, rngs=rngs)
        self.dropout = nnx.Dropout(sizes.embedding_dropout, rngs=rngs)
        self.blocks = nnx.List([TransformerBlock(sizes, norm_first=True, rngs=rngs) for _ in range(sizes.layers)])
        self.norm = _norm(sizes, rngs)
        outputs = classes or (None if tied else sizes.vocabulary)
        self.head = nnx.Linear(sizes.width, outputs, use_bias=False, rngs=rngs) if outputs else None

    def __call__(
        self, input_ids: jax.Array, attention_mask: jax.Array | None = None, *, position_ids: jax.Array | None = None
    ) -> jax.Array:
        x = self.features(input_ids, attention_mask, position_ids=position_ids)
        if self.classes:  # only the last token has seen the whole text
            if attention_mask is None and self.pad_id is not None:
                attention_mask = jnp.asarray(input_ids) != self.pad_id
            x = _at(x, x.shape[-2] - 1 - _real(input_ids, attention_mask)[..., ::-1].argmax(-1))
        return self.tokens.attend(x) if self.head is None else self.head(x)

    def features(
        self, input_ids: jax.Array, attention_mask: jax.Array | None = None, *, position_ids: jax.Array | None = None
    ) -> jax.Array:
        """The last hidden state."""
        real = _real(input_ids, attention_mask)
        x = _look_up(self.tokens, input_ids, "input_ids") + _positions(self.positions, real, position_ids)
        mask = real[..., None, None, :] & jnp.tri(real.shape[-1], dtype=bool)
        # Padding on the left sees itself. With nothing to see, it would attend to all tokens, the later ones too.
        mask |= jnp.eye(real.shape[-1], dtype=bool) & ~mask.any(-1, keepdims=True)
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


class BERT(nnx.Module):
    """Returns the last hidden state, or with `classes`, logits for each text or for each token."""

    head: nnx.Linear | None
    task = CarriedTask["BERT"](lambda model: USUAL["other" if model.head is None else "classes"])

    def __init__(
        self,
        sizes: Sizes,
        *,
        token_types: int,
        classes: int | None,
        head_reads: HeadReads,
        head_dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_reads = head_reads
        self.tokens = nnx.Embed(sizes.vocabulary, sizes.width, rngs=rngs)
        self.positions = nnx.Embed(sizes.positions, sizes.width, rngs=rngs)
        self.token_types = nnx.Embed(token_types, sizes.width, rngs=rngs)
        self.norm, self.dropout = _norm(sizes, rngs), nnx.Dropout(sizes.embedding_dropout, rngs=rngs)
        self.blocks = nnx.List([TransformerBlock(sizes, norm_first=False, rngs=rngs) for _ in range(sizes.layers)])
        self.pooler = nnx.Linear(sizes.width, sizes.width, rngs=rngs) if classes and head_reads == "pooler" else None
        self.head_dropout = nnx.Dropout(head_dropout, rngs=rngs)
        self.head = nnx.Linear(sizes.width, classes, rngs=rngs) if classes else None

    def __call__(
        self,
        input_ids: jax.Array,
        attention_mask: jax.Array | None = None,
        token_type_ids: jax.Array | None = None,
        *,
        position_ids: jax.Array | None = None,
    ) -> jax.Array:
        x = self.features(input_ids, attention_mask, token_type_ids, position_ids=position_ids)
        if self.head is None:
            return x
        if self.head_reads != "every token":
            x = _at(x, _real(input_ids, attention_mask).argmax(-1))
        return self.head(self.head_dropout(x if self.pooler is None else jnp.tanh(self.pooler(x))))

    def features(
        self,
        input_ids: jax.Array,
        attention_mask: jax.Array | None = None,
        token_type_ids: jax.Array | None = None,
        *,
        position_ids: jax.Array | None = None,
    ) -> jax.Array:
        """The last hidden state."""
        real = _real(input_ids, attention_mask)
        x = _look_up(self.tokens, input_ids, "input_ids") + _positions(self.positions, real, position_ids)
        x += _look_up(
            self.token_types, np.zeros(1, int) if token_type_ids is None else token_type_ids, "token_type_ids"
        )
        x = self.dropout(self.norm(x))
        for block in self.blocks:
            x = block(x, real[..., None, None, :])
        return x


def _norm(sizes: Sizes, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(sizes.width, epsilon=sizes.epsilon, use_fast_variance=False, rngs=rngs)


def _real(input_ids: jax.Array, attention_mask: jax.Array | None) -> jax.Array:
    """Which tokens are not padding."""
    shape = np.shape(input_ids)
    if attention_mask is not None and np.shape(attention_mask) != shape:
        raise ValueError(f"attention_mask must have the shape of input_ids, {shape}, got {np.shape(attention_mask)}.")
    return jnp.ones(shape, bool) if attention_mask is None else jnp.asarray(attention_mask) != 0


def _positions(table: nnx.Embed, real: jax.Array, position_ids: jax.Array | None) -> jax.Array:
    """They count from each text's first real token, so padding on the left changes nothing."""
    if position_ids is not None:
        return _look_up(table, position_ids, "position_ids")
    if isinstance(length := real.shape[-1], int) and length > table.num_embeddings:  # export's may be symbolic
        raise ValueError(
            f"The model takes at most {table.num_embeddings} tokens, and input_ids has {length}. Truncate the texts."
        )
    return _look_up(table, jnp.maximum(jnp.arange(length) - real.argmax(-1, keepdims=True), 0), "positions")


def _look_up(table: nnx.Embed, ids: jax.Array | np.ndarray, name: str) -> jax.Array:
    """An id outside the table is an error. Under `jit`, where no value can raise one, it gives NaN."""
    size = table.num_embeddings
    if not isinstance(ids, jax.core.Tracer) and (values := np.asarray(ids)).size:
        low, high = values.min(), values.max()
        if low < 0 or high >= size:
            raise ValueError(
                f"{name} must be from 0 to {size - 1}, got {low if low < 0 else high}. Use the model's own tokenizer, "
                "and pad with one of its tokens."
            )
        return table(jnp.asarray(ids))
    ids = jnp.asarray(ids)
    ids = ids.astype(jnp.int32) if jnp.issubdtype(ids.dtype, jnp.integer) else ids  # the size may not fit their type
    return jnp.where(((ids >= 0) & (ids < size))[..., None], table(ids), jnp.nan)


def _at(x: jax.Array, position: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, position[..., None, None], -2)[..., 0, :]


Block = TransformerBlock  # pickles of whole models from earlier releases use this name
