"""Llama (Touvron et al., 2023), which SmolLM2 is too. Mistral and Qwen are built on this file."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from flax import nnx

from nnxfit.models._decoder import Decoder, DecoderConfig, DecoderHead
from nnxfit.models._hub import Config
from nnxfit.models._layers import ACTIVATIONS, BlockConfig
from nnxfit.models._recipe import Family, Recipe, SavedHead, Source

_WIDEST_HEAD = 4096


class Llama(Decoder):
    """A decoder with rotary positions, RMSNorm, grouped keys and a gated MLP."""


def _read(source: Source) -> Recipe:
    config = source.config
    biases = ("inputs", "out") * config.get("attention_bias", False) + ("mlp",) * config.get("mlp_bias", False)
    config.require("rope_interleaved", False)
    config.ignore("is_llama_config pretraining_tp")
    return recipe(Llama, source, replace(read_block(config), biases=biases), (None,) * read_depth(source))


def read_depth(source: Source) -> int:
    return source.depth(source.config.get("num_hidden_layers", 32))


def read_block(config: Config, *, key_heads: int | None = None, head_width: int | None = None) -> BlockConfig:
    """The keywords are what Transformers takes for a field that is absent. For null, it derives the value."""
    width, heads = config.get("hidden_size", 4096), config.get("num_attention_heads", 32)
    return BlockConfig(
        width=width,
        mlp_width=config.get("intermediate_size", 11008),
        heads=heads,
        key_heads=config.size_or_none("num_key_value_heads", key_heads) or heads,
        head_width=config.size_or_none("head_dim", head_width) or width // heads,
        activation=config.choice("hidden_act", "silu", ACTIVATIONS),
        norm="rms",
        epsilon=config.get("rms_norm_eps", 1e-6),
        biases=(),
        is_gated=True,
        attention_dropout=config.get("attention_dropout", 0.0),
    )


def recipe(kind: type[Decoder], source: Source, block: BlockConfig, windows: tuple[int | None, ...]) -> Recipe:
    config = source.config
    whole = DecoderConfig(
        block=block,
        vocabulary=config.get("vocab_size", 32000),
        windows=windows,
        frequencies=_frequencies(config, block.head_width or 0),
    )
    head = DecoderHead.of(source, tied_by_default=False)
    config.finish("max_position_embeddings")  # rotary positions go on past it, as they do in Transformers

    def build(most: int | None, *, remat: bool, rngs: nnx.Rngs) -> Decoder:
        return kind(replace(whole, windows=windows[:most]), head, remat=remat, rngs=rngs)

    return Recipe(build, {("blocks",): len(windows)})


def _frequencies(config: Config, head_width: int) -> tuple[float, ...]:
    """Transformers 5 writes `rope_parameters`, and earlier releases `rope_theta` and `rope_scaling`."""
    if head_width % 2 or not 0 < head_width <= _WIDEST_HEAD:
        raise config.error(f"a head is {head_width} wide, and must be even and at most {_WIDEST_HEAD}")
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    rope = scaling if scaling.options else parameters
    theta = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    for each in (config, rope):
        each.require("partial_rotary_factor", 1)
    kinds = ("default", "linear", "llama3")
    kind = rope.choice("rope_type", rope.choice("type", "default", kinds), kinds)
    frequencies = 1 / np.float32(theta) ** (np.arange(0, head_width, 2, dtype=np.float32) / head_width)
    if kind == "linear":
        frequencies /= rope.positive("factor")
    elif kind == "llama3":  # slow rotations are slowed by `factor`, fast ones stay, and those between are blended
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        if high <= low:
            raise config.error("high_freq_factor must be above low_freq_factor")
        length = rope.positive("original_max_position_embeddings", config.get("max_position_embeddings", 2048))
        stays = np.clip((length * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
        frequencies *= stays + (1 - stays) / rope.positive("factor")
    rope.finish("")
    return tuple(frequencies.tolist())


def family(read: Callable[[Source], Recipe], name: str) -> Family:
    """`name` starts the names of Transformers' classes."""
    return Family(
        read=read,
        prefix="model.",
        layers={
            "tokens": "embed_tokens",
            "blocks.{}.attention_norm": "layers.{}.input_layernorm",
            "blocks.{}.attention.query": "layers.{}.self_attn.q_proj",
            "blocks.{}.attention.key": "layers.{}.self_attn.k_proj",
            "blocks.{}.attention.value": "layers.{}.self_attn.v_proj",
            "blocks.{}.attention.query_ln": "layers.{}.self_attn.q_norm",
            "blocks.{}.attention.key_ln": "layers.{}.self_attn.k_norm",
            "blocks.{}.attention.out": "layers.{}.self_attn.o_proj",
            "blocks.{}.mlp_norm": "layers.{}.post_attention_layernorm",
            "blocks.{}.gate": "layers.{}.mlp.gate_proj",
            "blocks.{}.up": "layers.{}.mlp.up_proj",
            "blocks.{}.down": "layers.{}.mlp.down_proj",
            "norm": "norm",
        },
        heads={
            "language": SavedHead(f"{name}ForCausalLM", "lm_head", has_bias=False),
            "text": SavedHead(f"{name}ForSequenceClassification", "score", has_bias=False),
            "tokens": SavedHead(f"{name}ForTokenClassification", "score"),
        },
        other_prefix="transformer.",
        other_heads=r"qa_outputs\..*",
        unused=r"layers\.\d+\.self_attn\.rotary_emb\.inv_freq",
    )


FAMILY = family(_read, "Llama")
