"""The causal language model that GPT-2, Llama and their relatives are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.names import HeadNames
from nnxfit._base.task import USUAL, CarriedTask
from nnxfit._steps.token_loss import DeferredLogits, deferring
from nnxfit.models._attention import Cache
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
    widened,
)
from nnxfit.models._recipe import HeadKind, Source


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A model has a table of `positions`, or else the `frequencies` of rotary ones."""

    block: BlockConfig
    vocabulary: int
    windows: tuple[int | None, ...]  # for each block, how far back it attends
    positions: int | None = None
    frequencies: tuple[float, ...] = ()
    embedding_dropout: float | None = None


@dataclass(frozen=True, kw_only=True)
class DecoderHead:
    kind: HeadKind = "language"
    classes: int | None = None
    is_tied: bool = True
    dropout: float = 0.0  # before a head for each token
    pad_id: int | None = None
    skips_pad_id: bool = True  # whether a text's class is never read at that token, even where the mask is 1

    @staticmethod
    def of(source: Source, *, tied_by_default: bool) -> "DecoderHead":
        config, kind = source.config, source.head_kind(otherwise="language")
        pad_id = config.options.get("pad_token_id")
        return DecoderHead(
            kind=kind,
            classes=None if kind == "language" else source.outputs(kind),
            is_tied=kind == "language" and source.ties(config.get("tie_word_embeddings", tied_by_default)),
            dropout=config.get("classifier_dropout", float(config.get("hidden_dropout", 0.1))),
            pad_id=pad_id if isinstance(pad_id, int) else None,
        )


def _without_head(model: "Decoder", **inputs: jax.Array) -> DeferredLogits | None:
    if model.head_kind != "language":
        return None
    layer: nnx.Module = model.tokens if model.head is None else model.head
    structure, state = nnx.split(nnx.clone(layer))
    for _, node in nnx.iter_graph(layer):
        if isinstance(node, nnx.RngCount):
            node[...] += 1
    return DeferredLogits(model.features(**inputs), jax.tree_util.Partial(partial(_part_of_logits, structure), state))


def _part_of_logits(structure: nnx.GraphDef[nnx.Module], state: nnx.State, x: jax.Array, part: jax.Array) -> jax.Array:
    layer = nnx.merge(structure, state, copy=True)
    for _, node in nnx.iter_graph(layer):
        if isinstance(node, nnx.RngKey):  # an adapter's dropout needs another mask for each part
            node[...] = jax.random.fold_in(node[...], part)
    return _logits(layer, x)


def _logits(layer: nnx.Module, x: jax.Array) -> jax.Array:
    if not isinstance(layer, nnx.Embed):
        return widened(layer(x))  # type: ignore[operator]
    # Embed.attend transposes the table, which on a CPU makes the product with one token three times as slow.
    x, table = layer.promote_dtype((x, layer.embedding[...]), dtype=layer.dtype)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    if x.ndim == 2:
        return jnp.tensordot(table, x, (1, 1), preferred_element_type=wide).T
    return jnp.tensordot(x, table, (-1, 1), preferred_element_type=wide)


class Decoder(nnx.Module):
    """Returns the logits of the next token at each position, or with classes, those of each text or each token."""

    classes: int | None
    class_names = HeadNames()
    task = CarriedTask["Decoder"](lambda model: USUAL["classes" if model.classes else "next_token"])

    def __init__(self, config: DecoderConfig, head: DecoderHead, *, remat: bool = False, rngs: nnx.Rngs) -> None:
        width, rate = config.block.width, config.embedding_dropout
        self.classes, self.remat = head.classes, remat
        self.pad_id, self.skips_pad_id, self.frequencies = head.pad_id, head.skips_pad_id, config.frequencies
        self.tokens = nnx.Embed(config.vocabulary, width, rngs=rngs)
        self.positions = nnx.Embed(config.positions, width, rngs=rngs) if config.positions else None
        self.dropout = None if rate is None else nnx.Dropout(rate, rngs=rngs)
        self.blocks = nnx.List([Block(config.block, rngs, window) for window in config.windows])
        self.norm = config.block.new_norm(rngs)
        self.head_dropout = nnx.Dropout(head.dropout, rngs=rngs) if head.kind == "tokens" else None
        outputs = head.classes or (None if head.is_tied else config.vocabulary)
        self.head = nnx.Linear(width, outputs, use_bias=head.kind == "tokens", rngs=rngs) if outputs else None

    @property
    def head_kind(self) -> HeadKind:
        return "language" if not self.classes else "text" if self.head_dropout is None else "tokens"

    @deferring(_without_head)
    def __call__(
        self,
        input_ids: jax.Array,
        attention_mask: jax.Array | None = None,
        *,
        position_ids: jax.Array | None = None,
        segments: jax.Array | None = None,
    ) -> jax.Array:
        x = self.features(input_ids, attention_mask, position_ids=position_ids, segments=segments)
        if self.head_kind == "text":  # only the last token has seen the whole text
            if segments is not None:
                raise ValueError("A classifier of whole texts cannot take packed rows. Use Batches(..., pad=True).")
            real = real_tokens(input_ids, attention_mask)
            if self.pad_id is not None and (self.skips_pad_id or attention_mask is None):
                real &= jnp.asarray(input_ids) != self.pad_id
            x = at_position(x, jnp.where(real.any(-1), x.shape[-2] - 1 - real[..., ::-1].argmax(-1), 0))
        return logits_of(self, x if self.head_dropout is None else self.head_dropout(x))

    def features(
        self,
        input_ids: jax.Array,
        attention_mask: jax.Array | None = None,
        *,
        position_ids: jax.Array | None = None,
        segments: jax.Array | None = None,
    ) -> jax.Array:
        """The last hidden state."""
        real = real_tokens(input_ids, attention_mask)
        if segments is not None and np.shape(segments) != real.shape:
            raise ValueError(f"segments must have the shape of input_ids, {real.shape}, got {np.shape(segments)}.")
        if self.positions is not None and position_ids is None and segments is None:
            require_room(real.shape[-1], self.positions.num_embeddings)
        if self.positions is None and position_ids is not None and segments is None and attention_mask is None:
            # As in Transformers, a position that does not follow the one before it starts a new example.
            segments = (jnp.diff(jnp.broadcast_to(position_ids, real.shape), prepend=0) != 1).cumsum(-1)
        segments = None if segments is None else jnp.asarray(segments)
        x, angles = _embedded(self, input_ids, positions_of(real, segments) if position_ids is None else position_ids)
        context = Context(
            causal=True,
            mask=None if attention_mask is None else as_rows(real, real)[:, None, None, :],
            segments=None if segments is None else as_rows(segments, real),
            angles=None if angles is None else as_rows(angles, real),
        )
        rows = as_rows(x, real)
        for block in self.blocks:
            rows = run_block(block, rows, context, remat=self.remat)
        return self.norm(rows).reshape(x.shape)


def logits_of(model: Decoder, x: jax.Array) -> jax.Array:
    return _logits(model.tokens if model.head is None else model.head, x)


def _embedded(model: Decoder, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The first block's inputs, and the angles of rotary positions."""
    x, angles = look_up(model.tokens, ids, "input_ids"), None
    if model.positions is None:
        each = jnp.broadcast_to(positions, np.shape(ids)).astype(jnp.float32)
        angles = jnp.multiply.outer(each, np.array(model.frequencies, np.float32))
    else:
        x += look_up(model.positions, positions, "position_ids")
    return x if model.dropout is None else model.dropout(x), angles


def read_prompts(model: Decoder, ids: jax.Array, real: jax.Array, room: int) -> tuple[jax.Array, list[Cache]]:
    """The logits after prompts that are padded on the left, and each block's cache, with room for more tokens."""
    x, angles = _embedded(model, ids, positions_of(real))
    context, caches = Context(causal=True, mask=real[:, None, None, :], angles=angles), []
    for block in model.blocks:
        x, (keys, values) = run_block(block, x, context, None, method="with_cache")
        none, more = (0, 0), (0, room)
        caches.append(Cache(jnp.pad(keys, (none, none, none, more)), jnp.pad(values, (none, none, more, none))))
    return logits_of(model, model.norm(x[:, -1])), caches


def read_token(
    model: Decoder, ids: jax.Array, starts: jax.Array, slot: jax.Array, caches: Sequence[Cache]
) -> tuple[jax.Array, list[Cache]]:
    """The logits after one more token in each row, which goes to `slot`. `starts` are the texts' first slots."""
    x, angles = _embedded(model, ids[:, None], (slot - starts)[:, None])
    slots, filled = jnp.arange(caches[0].values.shape[2])[None], []
    for block, cache in zip(model.blocks, caches, strict=True):
        first = jnp.maximum(starts, slot + 1 - window) if (window := block.attention.window) else starts
        context = Context(mask=(slots >= first[:, None]) & (slots < slot), angles=angles)
        x, own = run_block(block, x, context, cache, method="with_cache")
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot)
        filled.append(Cache(write(cache.keys, own.keys, axis=3), write(cache.values, own.values, axis=2)))
    return logits_of(model, model.norm(x[:, -1])), filled
