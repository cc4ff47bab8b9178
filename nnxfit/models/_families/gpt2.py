"""GPT-2 (Radford et al., 2019)."""

from dataclasses import replace

from flax import nnx

from nnxfit.models._decoder import Decoder, DecoderConfig, DecoderHead
from nnxfit.models._layers import ACTIVATIONS, BlockConfig
from nnxfit.models._recipe import Family, Recipe, SavedHead, Source


class GPT2(Decoder):
    """A decoder with a table of positions, LayerNorm and biases."""


def _read(source: Source) -> Recipe:
    config = source.config
    width, depth = config.get("n_embd", 768), source.depth(config.get("n_layer", 12))
    block = BlockConfig(
        width=width,
        mlp_width=config.get("n_inner", 4 * width),
        heads=config.get("n_head", 12),
        activation=config.choice("activation_function", "gelu_new", ACTIVATIONS),
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        attention_dropout=config.get("attn_pdrop", 0.1),
        dropout=config.get("resid_pdrop", 0.1),
    )
    whole = DecoderConfig(
        block=block,
        vocabulary=config.get("vocab_size", 50257),
        windows=(None,) * depth,
        positions=config.get("n_positions", 1024),
        embedding_dropout=config.get("embd_pdrop", 0.1),
    )
    # Users' checkpoints hold new heads that were trained to read the last token that the mask marks.
    head = replace(DecoderHead.of(source, tied_by_default=True), skips_pad_id=source.classes is None)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.finish(
        "n_ctx n_special predict_special_tokens reorder_and_upcast_attn is_decoder summary_activation summary_type "
        "summary_first_dropout summary_proj_to_labels summary_use_proj"
    )

    def build(most: int | None, *, remat: bool, rngs: nnx.Rngs) -> GPT2:
        return GPT2(replace(whole, windows=whole.windows[:most]), head, remat=remat, rngs=rngs)

    return Recipe(build, {("blocks",): depth})


FAMILY = Family(
    read=_read,
    prefix="transformer.",
    layers={
        "tokens": "wte",
        "positions": "wpe",
        "blocks.{}.attention_norm": "h.{}.ln_1",
        "blocks.{}.attention.query": "h.{}.attn.c_attn",
        "blocks.{}.attention.key": "h.{}.attn.c_attn",
        "blocks.{}.attention.value": "h.{}.attn.c_attn",
        "blocks.{}.attention.out": "h.{}.attn.c_proj",
        "blocks.{}.mlp_norm": "h.{}.ln_2",
        "blocks.{}.up": "h.{}.mlp.c_fc",
        "blocks.{}.down": "h.{}.mlp.c_proj",
        "norm": "ln_f",
    },
    heads={
        "language": SavedHead("GPT2LMHeadModel", "lm_head", has_bias=False),
        "text": SavedHead("GPT2ForSequenceClassification", "score", has_bias=False),
        "tokens": SavedHead("GPT2ForTokenClassification", "classifier"),
    },
    other_heads=r"(multiple_choice_head|qa_outputs)\..*",
    unused=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask
    fused=("query", "key", "value"),
    has_flax_kernels=True,
)
