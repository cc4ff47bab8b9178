"""From an encoder's last hidden state to a sentence embedding, as the files of sentence-transformers say."""

import json
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from nnxfit._base import files
from nnxfit._types import Json
from nnxfit.models._hub import Config, Repository
from nnxfit.models._layers import at_position

_MODULES, _FOLDER = "modules.json", "1_Pooling"
# Each mode with its flag, in the order in which several are joined.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    """The defaults are what sentence-transformers does with a plain encoder."""

    modes: tuple[str, ...] = ("mean",)
    normalises: bool = False

    @staticmethod
    def of(repository: Repository) -> "Pooling":
        if (path := repository.file(_MODULES)) is None:
            return Pooling()
        modules, listing = files.read_json_list(path), Config(repository.name, {}, _MODULES)
        kinds = [str(each.get("type")).rpartition(".")[2] if isinstance(each, dict) else "?" for each in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise listing.error(f"it lists {kinds!s:.200}, and nnxfit has only Transformer, Pooling and Normalize")
        folder = str(modules[1].get("path"))
        config = repository.optional_config(f"{folder}/config.json") if re.fullmatch(r"\w+", folder) else None
        if config is None:
            raise listing.error(f"{folder!r:.80} is not a folder of the model with a config.json")
        return Pooling(_modes(config), normalises=len(kinds) == 3)

    def files(self, width: int) -> dict[str, str]:
        """What sentence-transformers needs to load the model."""
        folders = {"Transformer": "", "Pooling": _FOLDER} | ({"Normalize": "2_Normalize"} if self.normalises else {})
        modules = [
            {"idx": i, "name": str(i), "path": folder, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, folder) in enumerate(folders.items())
        ]
        config: dict[str, Json] = {flag: mode in self.modes for mode, flag in _FLAGS.items()}
        if list(self.modes) != [mode for mode in _FLAGS if mode in self.modes]:  # flags cannot give another order
            config = {"pooling_mode": self.modes}
        config["word_embedding_dimension"] = width
        return {_MODULES: json.dumps(modules, indent=2), f"{_FOLDER}/config.json": json.dumps(config, indent=2)}

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        pooled = jnp.concatenate([_pooled(mode, x, real) for mode in self.modes], -1)
        if not self.normalises:
            return pooled
        return pooled * jax.lax.rsqrt(jnp.maximum(jnp.square(pooled).sum(-1, keepdims=True), 1e-24))


def _modes(config: Config) -> tuple[str, ...]:
    named = config.options.get("pooling_mode")
    modes = [mode for mode, flag in _FLAGS.items() if config.get(flag, False)]
    modes = (named if isinstance(named, list) else [named]) if named else modes
    if not modes or len(modes) > len(_FLAGS) or any(mode not in list(_FLAGS) for mode in modes):
        raise config.error(f"the pooling modes are {modes!s:.200}, and must be among {list(_FLAGS)}")
    config.require("include_prompt", True)
    config.finish("pooling_mode word_embedding_dimension embedding_dimension")
    return tuple(modes)


def _pooled(mode: str, x: jax.Array, real: jax.Array) -> jax.Array:
    if mode in ("cls", "lasttoken"):
        return at_position(x, real.argmax(-1) if mode == "cls" else real.shape[-1] - 1 - real[..., ::-1].argmax(-1))
    if mode == "max":
        return jnp.where(real[..., None], x, -1e9).max(-2)
    weights = (real * (real.astype(jnp.int32).cumsum(-1) if mode == "weightedmean" else 1)).astype(x.dtype)[..., None]
    total = jnp.maximum(weights.sum(-2), 1e-9)
    return (x * weights).sum(-2) / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
