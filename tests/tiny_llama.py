"""A tiny Llama in Transformers' layout, written without PyTorch, and examples for it."""

import json
from pathlib import Path

import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from nnxfit.models import add_lora

CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def arrays(*, tied=True):
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 64)}
    layer |= {f"self_attn.{name}_proj": (16 if name in "qo" else 8, 16) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (64, 16) for name in ("gate", "up")}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (32, 16), "model.norm": (16,)} | ({} if tied else {"lm_head": (32, 16)})
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.standard_normal(shape, np.float32) / 3 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def write(weights=None, folder="llama", **config):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(CONFIG | config))
    save_file(weights or arrays(tied=config.get("tie_word_embeddings", True)), Path(folder, "model.safetensors"))
    return folder


def examples(count=24, seed=0):
    """Of 2 to 11 tokens, with labels on their ends."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        ids = random.integers(1, 20, random.integers(2, 12)).tolist()
        start = random.integers(len(ids))
        found.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * start + ids[start:]})
    return found


def with_trained_adapters(model, rank=2, **options):
    """Random values stand in for training."""
    add_lora(model, rank=rank, rngs=nnx.Rngs(0), **options)
    random = np.random.default_rng(1)
    for path, variable in nnx.iter_graph(model):
        if path[-1:] == ("lora_b",):
            variable[...] += random.standard_normal(variable.shape, np.float32) / 3
    return model
