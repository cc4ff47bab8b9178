"""Qwen2 and Qwen2.5 (Yang et al., 2024), and Qwen3 (Yang et al., 2025)."""

from dataclasses import replace

from nnxfit.models._decoder import Decoder
from nnxfit.models._families import llama
from nnxfit.models._recipe import Recipe, Source

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Qwen2(Decoder):
    """A Llama with biases in its query, key and value."""


class Qwen3(Decoder):
    """A Llama that normalises each head's query and key."""


def _read_qwen2(source: Source) -> Recipe:
    source.config.require("use_mrope", False)
    block = replace(llama.read_block(source.config, key_heads=32), biases=("inputs",))
    return llama.recipe(Qwen2, source, block, _windows(source))


def _read_qwen3(source: Source) -> Recipe:
    block = llama.read_block(source.config, key_heads=32, head_width=128)
    biases = ("inputs", "out") * source.config.get("attention_bias", False)
    return llama.recipe(Qwen3, source, replace(block, biases=biases, normalises_heads=True), _windows(source))


def _windows(source: Source) -> tuple[int | None, ...]:
    config, depth = source.config, llama.read_depth(source)
    window = config.size_or_none("sliding_window", 4096)
    window = window if config.get("use_sliding_window", False) else None
    first = config.get("max_window_layers", 28, least=0)
    kinds = config.get("layer_types", [_SLIDING if window and i >= first else _FULL for i in range(depth)])
    if len(kinds) != depth or not set(kinds) <= ({_FULL, _SLIDING} if window else {_FULL}):
        raise config.error(f"layer_types must be {depth} times {_FULL!r} or, with use_sliding_window, {_SLIDING!r}")
    return tuple(window if kind == _SLIDING else None for kind in kinds)


QWEN2, QWEN3 = llama.family(_read_qwen2, "Qwen2"), llama.family(_read_qwen3, "Qwen3")
