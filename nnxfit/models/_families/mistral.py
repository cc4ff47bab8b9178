"""Mistral (Jiang et al., 2023)."""

from nnxfit.models._decoder import Decoder
from nnxfit.models._families import llama
from nnxfit.models._recipe import Recipe, Source


class Mistral(Decoder):
    """A Llama whose attention may see only a window of the latest tokens."""


def _read(source: Source) -> Recipe:
    config = source.config
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    windows = (config.size_or_none("sliding_window", 4096),) * llama.read_depth(source)
    return llama.recipe(Mistral, source, llama.read_block(config, key_heads=8), windows)


FAMILY = llama.family(_read, "Mistral")
