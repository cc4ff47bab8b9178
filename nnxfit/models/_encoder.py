"""The text encoder that BERT and its relatives are made of, with its heads."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.names import HeadNames
from nnxfit._base.task import USUAL, CarriedTask
from nnxfit.models._common import run_block
from nnxfit.models._layers import (
    Block,
    BlockConfig,
    Context,
    as_rows,
    at_position,
    look_up,
    positions_of,
    real_tokens,
    require_room,
)
from nnxfit.models._pooling import Pooling
from nnxfit.models._recipe import HeadKind, Recipe, Source


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The defaults are BERT's.

    Attributes:
        pad_id: for RoBERTa, whose positions start after this number and skip this token.
        has_pooler: whether BERT's pooler lies between the first token and a head for whole texts.
        head_activation: that of a hidden layer which is a part of such a head, if it has one.
    """

    block: BlockConfig
    depth: int
    vocabulary: int
    positions: int
    token_types: int | None = 2
    pad_id: int | None = None
    head: HeadKind = "none"
    classes: int | None = None
    has_pooler: bool = False
    head_activation: str | None = None
    head_dropout: float = 0.0
    pooling: Pooling | None = None


class TwoLayerHead(nnx.Module):
    """Both layers lie under `head`, so that one filter trains all that is new."""

    def __init__(self, config: EncoderConfig, classes: int, rngs: nnx.Rngs) -> None:
        width, self.activation = config.block.width, config.head_activation
        self.hidden, self.out = nnx.Linear(width, width, rngs=rngs), nnx.Linear(width, classes, rngs=rngs)
        self.dropout = nnx.Dropout(config.head_dropout, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(self.dropout((jnp.tanh if self.activation == "tanh" else nnx.relu)(self.hidden(x))))


class Encoder(nnx.Module):
    """Returns the last hidden state, or a sentence embedding, or logits for each text or for each token."""

    head: nnx.Linear | TwoLayerHead | None
    class_names = HeadNames()
    task = CarriedTask["Encoder"](lambda model: USUAL["other" if model.head is None else "classes"])

    def __init__(self, config: EncoderConfig, *, remat: bool = False, rngs: nnx.Rngs) -> None:
        width, is_deep = config.block.width, config.head == "text" and config.head_activation is not None
        self.is_tagger, self.remat = config.head == "tokens", remat
        self.pad_id, self.pooling = config.pad_id, config.pooling
        self.tokens = nnx.Embed(config.vocabulary, width, rngs=rngs)
        self.positions = nnx.Embed(config.positions, width, rngs=rngs)
        self.token_types = nnx.Embed(config.token_types, width, rngs=rngs) if config.token_types else None
        self.norm, self.dropout = config.block.new_norm(rngs), nnx.Dropout(config.block.dropout or 0.0, rngs=rngs)
        self.blocks = nnx.List([Block(config.block, rngs) for _ in range(config.depth)])
        self.pooler = nnx.Linear(width, width, rngs=rngs) if config.has_pooler else None
        before_head = 0.0 if is_deep and config.head_activation == "relu" else config.head_dropout  # as in DistilBERT
        self.head_dropout = nnx.Dropout(before_head, rngs=rngs)
        new_head = partial(TwoLayerHead, config) if is_deep else partial(nnx.Linear, width)
        self.head = new_head(config.classes, rngs=rngs) if config.classes else None

    @property
    def head_kind(self) -> HeadKind:
        return "none" if self.head is None else "tokens" if self.is_tagger else "text"

    def __call__(
        self,
        input_ids: jax.Array,
        attention_mask: jax.Array | None = None,
        token_type_ids: jax.Array | None = None,
        *,
        position_ids: jax.Array | None = None,
    ) -> jax.Array:
        x = self.features(input_ids, attention_mask, token_type_ids, position_ids=position_ids)
        real = real_tokens(input_ids, attention_mask)
        if self.head is None:
            return x if self.pooling is None else self.pooling(x, real)
        if not self.is_tagger:
            x = at_position(x, real.argmax(-1))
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
        real = real_tokens(input_ids, attention_mask)
        x = look_up(self.tokens, input_ids, "input_ids")
        x += look_up(
            self.positions, _positions(self, input_ids, real) if position_ids is None else position_ids, "position_ids"
        )
        if self.token_types is not None:  # DistilBERT has none, and its tokenizer may still give them
            x += look_up(
                self.token_types, np.zeros(1, int) if token_type_ids is None else token_type_ids, "token_type_ids"
            )
        rows = as_rows(self.dropout(self.norm(x)), real)
        context = Context(mask=None if attention_mask is None else as_rows(real, real)[:, None, None, :])
        for block in self.blocks:
            rows = run_block(block, rows, context, remat=self.remat)
        return rows.reshape(x.shape)


def _positions(model: Encoder, input_ids: jax.Array, real: jax.Array) -> jax.Array:
    require_room(real.shape[-1], model.positions.num_embeddings - (0 if model.pad_id is None else model.pad_id + 1))
    if model.pad_id is None:
        return positions_of(real)
    counted = real & (jnp.asarray(input_ids) != model.pad_id)
    return jnp.where(counted, counted.astype(jnp.int32).cumsum(-1), 0) + model.pad_id


def recipe(kind: type[Encoder], source: Source, config: EncoderConfig) -> Recipe:
    pooling = Pooling.of(source.repository) if source.head == "embedding" else None
    whole = replace(config, classes=source.outputs(config.head), pooling=pooling)

    def build(most: int | None, *, remat: bool, rngs: nnx.Rngs) -> Encoder:
        return kind(replace(whole, depth=min(whole.depth, most or whole.depth)), remat=remat, rngs=rngs)

    return Recipe(build, {("blocks",): whole.depth})
