"""BERT (Devlin et al., 2019). RoBERTa is built on this file."""

from dataclasses import replace

from nnxfit.models import _encoder
from nnxfit.models._encoder import Encoder, EncoderConfig
from nnxfit.models._layers import ACTIVATIONS, BlockConfig
from nnxfit.models._recipe import Family, Recipe, SavedHead, Source


class BERT(Encoder):
    """An encoder with token types, and a pooler before its head for whole texts."""


def _read(source: Source) -> Recipe:
    source.config.ignore(
        "directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type"
    )
    config = read_config(source)
    has_pooler = config.head == "text" and ("pooler.dense.weight" in source.arrays or source.classes is None)
    return _encoder.recipe(BERT, source, replace(config, has_pooler=has_pooler))


def read_config(source: Source) -> EncoderConfig:
    config = source.config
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
    whole = EncoderConfig(
        block=block,
        depth=source.depth(config.get("num_hidden_layers", 12)),
        vocabulary=config.get("vocab_size", 30522),
        positions=config.get("max_position_embeddings", 512),
        token_types=config.get("type_vocab_size", 2),
        head=source.head_kind(otherwise="none"),
        head_dropout=config.get("classifier_dropout", dropout),
    )
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("embedding_size", block.width)
    config.finish("")
    return whole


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
    has_pooler=True,
)
