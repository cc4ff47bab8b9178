"""A tiny GPT-2 in Transformers' layout, written and run without PyTorch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

CONFIG = {"model_type": "gpt2", "vocab_size": 20, "n_positions": 12, "n_embd": 8, "n_head": 2, "n_layer": 1}
NORMS = ("h.0.ln_1", "h.0.ln_2", "ln_f")


def arrays():
    shapes = {"wte.weight": (20, 8), "wpe.weight": (12, 8)}
    linear = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    for name, shape in ({f"h.0.{n}": s for n, s in linear.items()} | dict.fromkeys(NORMS, (8,))).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}


def write(weights=None, folder="tiny", **config):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(CONFIG | config))
    save_file(arrays() if weights is None else weights, Path(folder, "model.safetensors"))
    return folder


def logits(ids, weights=None):
    """For one text with no padding."""
    w = {name: array.astype(np.float64) for name, array in (weights or arrays()).items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"h.0.{name}.weight"] + w[f"h.0.{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    q, k, v = dense(norm(x, "h.0.ln_1"), "attn.c_attn").reshape(-1, 3, 2, 4).transpose(1, 2, 0, 3)
    scores = np.tril(np.exp(q @ k.mT / 2))
    x = x + dense((scores / scores.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(-1, 8), "attn.c_proj")
    h = dense(norm(x, "h.0.ln_2"), "mlp.c_fc")
    x = x + dense(h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), "mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T
