"""BERT (Devlin et al., 2019)."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.task import USUAL, CarriedTask
from nnxfit.models._common import run_block
from nnxfit.models._layers import (
    ACTIVATIONS,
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
from nnxfit.models._recipe import Family, HeadKind, Recipe, SavedHead, Source


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    block: BlockConfig
    depth: int
    vocabulary: int
    positions: int
    token_types: int = 2
    head: HeadKind = "none"
    classes: int | None = None
    has_pooler: bool = False  # a layer between the first token and a head for whole texts
    head_dropout: float = 0.0


class BERT(nnx.Module):
    """Returns the last hidden state, or with classes, logits for each text or for each token."""

    head: nnx.Linear | None
    task = CarriedTask["BERT"](lambda model: USUAL["other" if model.head is None else "classes"])

    def __init__(self, config: BertConfig, *, remat: bool = False, rngs: nnx.Rngs) -> None:
        width = config.block.width
        self.is_tagger, self.remat = config.head == "tokens", remat
        self.tokens = nnx.Embed(config.vocabulary, width, rngs=rngs)
        self.positions = nnx.Embed(config.positions, width, rngs=rngs)
        self.token_types = nnx.Embed(config.token_types, width, rngs=rngs)
        self.norm, self.dropout = config.block.new_norm(rngs), nnx.Dropout(config.block.dropout or 0.0, rngs=rngs)
        self.blocks = nnx.List([Block(config.block, rngs) for _ in range(config.depth)])
        self.pooler = nnx.Linear(width, width, rngs=rngs) if config.has_pooler else None
        self.head_dropout = nnx.Dropout(config.head_dropout, rngs=rngs)
        self.head = nnx.Linear(width, config.classes, rngs=rngs) if config.classes else None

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
        if self.head is None:
            return x
        if not self.is_tagger:
            x = at_position(x, real_tokens(input_ids, attention_mask).argmax(-1))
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
        if position_ids is None:
            require_room(real.shape[-1], self.positions.num_embeddings)
        x = look_up(self.tokens, input_ids, "input_ids")
        x += look_up(self.positions, positions_of(real) if position_ids is None else position_ids, "position_ids")
        x += look_up(self.token_types, np.zeros(1, int) if token_type_ids is None else token_type_ids, "token_type_ids")
        rows = as_rows(self.dropout(self.norm(x)), real)
        context = Context(mask=None if attention_mask is None else as_rows(real, real)[:, None, None, :])
        for block in self.blocks:
            rows = run_block(block, rows, context, remat=self.remat)
        return rows.reshape(x.shape)


def _read(source: Source) -> Recipe:
    config, head = source.config, source.head_kind(otherwise="none")
    dropout = float(config.get("hidden_dropout_prob", 0.1))
    block = BlockConfig(
        width=config.get("hidden_size", 768),
        mlp_width=config.get("intermediate_size", 3072),
        heads=config.get("num_attention_heads", 12),
        activation=config.choice("hidden_act", "gelu", ACTIVATIONS),
        epsilon=config.get("layer_norm_eps", 1e-12),
        norm_first=False,
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        dropout=dropout,
    )
    whole = BertConfig(
        block=block,
        depth=source.depth(config.get("num_hidden_layers", 12)),
        vocabulary=config.get("vocab_size", 30522),
        positions=config.get("max_position_embeddings", 512),
        token_types=config.get("type_vocab_size", 2),
        head=head,
        classes=source.outputs(head),
        has_pooler=head == "text" and ("pooler.dense.weight" in source.arrays or source.classes is None),
        head_dropout=config.get("classifier_dropout", dropout),
    )
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("embedding_size", block.width)
    config.finish(
        "directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type"
    )

    def build(most: int | None, *, remat: bool, rngs: nnx.Rngs) -> BERT:
        return BERT(replace(whole, depth=min(whole.depth, most or whole.depth)), remat=remat, rngs=rngs)

    return Recipe(build, {("blocks",): whole.depth})


FAMILY = Family(
    read=_read,
    prefix="bert.",
    layers={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "blocks.{}.attention.query": "encoder.layer.{}.attention.self.query",
        "blocks.{}.attention.key": "encoder.layer.{}.attention.self.key",
        "blocks.{}.attention.value": "encoder.layer.{}.attention.self.value",
        "blocks.{}.attention.out": "encoder.layer.{}.attention.output.dense",
        "blocks.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "blocks.{}.up": "encoder.layer.{}.intermediate.dense",
        "blocks.{}.down": "encoder.layer.{}.output.dense",
        "blocks.{}.mlp_norm": "encoder.layer.{}.output.LayerNorm",
        "pooler": "pooler.dense",
    },
    heads={
        "none": SavedHead("BertModel"),
        "text": SavedHead("BertForSequenceClassification", "classifier"),
        "tokens": SavedHead("BertForTokenClassification", "classifier"),
    },
    other_heads=r"(cls|qa_outputs)\..*",
    unused=r"embeddings\.(position|token_type)_ids|pooler\.dense\.(weight|bias)",
)
