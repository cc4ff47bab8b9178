"""DistilBERT (Sanh et al., 2019)."""

from nnxfit.models import _encoder
from nnxfit.models._encoder import Encoder, EncoderConfig
from nnxfit.models._layers import ACTIVATIONS, BlockConfig
from nnxfit.models._recipe import Family, Recipe, SavedHead, Source


class DistilBERT(Encoder):
    """A BERT without token types, whose head for whole texts has two layers."""


def _read(source: Source) -> Recipe:
    config, head = source.config, source.head_kind(otherwise="none")
    dropout, for_texts = config.get("dropout", 0.1), config.get("seq_classif_dropout", 0.2)
    block = BlockConfig(
        width=config.get("dim", 768),
        mlp_width=config.get("hidden_dim", 3072),
        heads=config.get("n_heads", 12),
        activation=config.choice("activation", "gelu", ACTIVATIONS),
        epsilon=1e-12,
        norm_first=False,
        attention_dropout=config.get("attention_dropout", 0.1),
        dropout=dropout,
        drops_attention=False,
    )
    whole = EncoderConfig(
        block=block,
        depth=source.depth(config.get("n_layers", 6)),
        vocabulary=config.get("vocab_size", 30522),
        positions=config.get("max_position_embeddings", 512),
        token_types=None,
        head=head,
        head_activation="relu",
        head_dropout=for_texts if head == "text" else dropout,
    )
    config.finish("qa_dropout tie_weights_ sinusoidal_pos_embds")  # the table of positions is saved in any case
    return _encoder.recipe(DistilBERT, source, whole)


FAMILY = Family(
    read=_read,
    prefix="distilbert.",
    layers={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "norm": "embeddings.LayerNorm",
        "blocks.{}.attention.query": "transformer.layer.{}.attention.q_lin",
        "blocks.{}.attention.key": "transformer.layer.{}.attention.k_lin",
        "blocks.{}.attention.value": "transformer.layer.{}.attention.v_lin",
        "blocks.{}.attention.out": "transformer.layer.{}.attention.out_lin",
        "blocks.{}.attention_norm": "transformer.layer.{}.sa_layer_norm",
        "blocks.{}.up": "transformer.layer.{}.ffn.lin1",
        "blocks.{}.down": "transformer.layer.{}.ffn.lin2",
        "blocks.{}.mlp_norm": "transformer.layer.{}.output_layer_norm",
    },
    heads={
        "none": SavedHead("DistilBertModel"),
        "text": SavedHead("DistilBertForSequenceClassification", "classifier", hidden="pre_classifier"),
        "tokens": SavedHead("DistilBertForTokenClassification", "classifier"),
    },
    other_heads=r"(vocab_transform|vocab_layer_norm|vocab_projector|pre_classifier|qa_outputs)\..*",
    unused=r"embeddings\.position_ids",
)
