"""Saving a pretrained model as Transformers or PEFT would."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import checks, cluster, devices, files, text
from nnxfit._base.files import PathLike
from nnxfit._base.graph import Graph, by_path, name_of, require_concrete
from nnxfit._base.names import classes_of, outputs_of
from nnxfit._types import Json, Leaf, Node
from nnxfit._weights import model_folder
from nnxfit._weights.model_folder import Pending
from nnxfit._weights.origin import Origin, base_sum, changed, origin_of, pretrained_parts
from nnxfit.models import _lora, _peft
from nnxfit.models._encoder import TwoLayerHead
from nnxfit.models._families import family_of
from nnxfit.models._hub import Config
from nnxfit.models._pretrained import PROBLEM_TYPES
from nnxfit.models._recipe import Family, Weight, arrays_of, layers_of

_TINY = 2.0**-12
_ZERO = Pending.of(np.zeros((), np.int64))


class _Part(NamedTuple):
    weight: Weight
    layer: Node
    array: Leaf


def save_pretrained(model: Node, folder: PathLike) -> None:
    """Saves a model from `pretrained` for Transformers or PEFT. `pretrained` reads both kinds back.

    A model with adapters is saved as a PEFT adapter, together with every other weight that differs from its base
    model's, such as a new head. Any other is saved whole, in files of at most 4 GB. An earlier save in the folder is
    replaced only when the new one is complete, and other files stay.

    Args:
        model: a model from `pretrained`. With several processes, all of them must call this.
        folder: a local folder, which is made if it is missing.

    >>> import os
    >>> from nnxfit.models import add_lora, pretrained, save_pretrained
    >>> save_pretrained(add_lora(pretrained("distilbert/distilgpt2"), rank=2, rngs=nnx.Rngs(0)), "adapter")
    >>> sorted(os.listdir("adapter"))
    ['adapter_config.json', 'adapter_model.safetensors']
    """
    checks.model(model, "save_pretrained(model, folder)")
    path = files.local_path("folder", folder)
    if (origin := origin_of(model)) is None:
        inner = [name_of(keys) for keys, _ in pretrained_parts(model)]
        advice = f" Its part {inner[0]} is one, and can be saved alone." if inner else ""
        raise TypeError(f"This {type(model).__name__} is not a model from pretrained. Use save_ckpt for it.{advice}")
    require_concrete(Graph(model))
    settings = dict(origin.files)
    options = json.loads(settings["config.json"])
    family = family_of(Config(origin.name, options))
    if model.head_kind == "text" and family.has_pooler and not family.heads["text"].hidden:
        model = _with_pooler(model)
    saved = _by_saved_name(model, family, origin)
    options = _config(model, family, options, saved)
    if any(map(_lora.is_adapted, layers_of(model).values())):
        cluster.on_leader(lambda: _require_own_base(path, origin))
        _save_adapter(model, path, family, origin, options, saved)
    else:
        cluster.on_leader(lambda: _refuse_an_adapter(path))
        arrays = {name: _pending(parts) for name, parts in saved.items()} | dict(_unloaded(model, family, origin))
        if pooling := getattr(model, "pooling", None):
            settings |= pooling.files(len(model.norm.scale))
        model_folder.save(path, "model", arrays, {}, settings | {"config.json": _as_json(options)})


def _with_pooler(model: Node) -> Node:
    """Transformers' BERT classifier always has a pooler, `tanh(dense(x))`. A tiny multiple of x passes it unchanged."""
    if model.pooler is not None:
        return model
    model, width = nnx.clone(model), model.head.kernel.shape[0]
    model.pooler = nnx.data(nnx.Linear(width, width, rngs=nnx.Rngs(0)))
    model.pooler.kernel.set_value(jnp.eye(width) * _TINY)
    for variable in (model.head.kernel, *([model.head.lora_b] if _lora.is_adapted(model.head) else [])):
        variable.set_value(variable.get_value() / _TINY)
    if cluster.leads():
        print("The base model has no pooler, so one that changes nothing is saved. Freeze it if you train further.")
    return model


def _by_saved_name(model: Node, family: Family, origin: Origin) -> dict[str, list[_Part]]:
    """Raises for a model that Transformers would not compute in the same way."""
    saved: dict[str, list[_Part]] = {}
    for path, layer, variable in arrays_of(model):
        weight = family.weight(path, layer, variable.shape, model.head_kind)
        saved.setdefault(weight.name, []).append(_Part(weight, layer, variable.get_value()))
    known = {part.weight.path for parts in saved.values() for part in parts}
    adapters = {path for path, layer in layers_of(model).items() if _lora.is_adapted(layer)}
    others = [path for path in by_path(nnx.state(model, nnx.Param)) if path not in known and path[:-1] not in adapters]
    removed = [path for path, _ in origin.fingerprints if path not in known and path[0] not in ("head", "pooler")]
    if others or removed:
        change = f"has gained {text.some(map(name_of, others))}" if others else f"has lost {name_of(removed[0])}"
        raise ValueError(f"The model {change} since it was loaded, so its config does not fit. Save it with save_ckpt.")
    if model.head_kind == "text" and not getattr(model, "skips_pad_id", True) and model.pad_id is not None:
        warnings.warn(
            f"The head reads the last token that the mask marks, and once saved it reads the last that is not the pad "
            f"token {model.pad_id}. The outputs differ for texts that end in that token.",
            stacklevel=3,
        )
    return {name: sorted(parts, key=lambda part: part.weight.part or 0) for name, parts in saved.items()}


def _config(model: Node, family: Family, options: dict[str, Json], saved: dict[str, list[_Part]]) -> dict[str, Json]:
    """The config that the model came with, for its present head, tokens and dtype."""
    kind, last = model.head_kind, model.head.out if isinstance(model.head, TwoLayerHead) else model.head
    if last is not None:
        is_deep, wanted = last is not model.head, family.heads[kind]
        is_plain = type(last) in (nnx.Linear, _lora.AdaptedLinear)
        if not is_plain or (last.bias is not None) != wanted.has_bias or is_deep != bool(wanted.hidden):
            form = "two layers" if wanted.hidden else f"an nnx.Linear with use_bias={wanted.has_bias}"
            raise ValueError(f"In Transformers this head is {form}, and the model's is not. Save it with save_ckpt.")
    outputs, names = outputs_of(model) or 0, classes_of(model)
    if not family.heads[kind].architecture:  # timm's
        kept = {key: value for key, value in options.items() if not key.startswith("label_")}
        arguments = {"model_args": options["model_args"] | {"num_classes": outputs}} if "model_args" in kept else {}
        return kept | arguments | {"num_classes": outputs} | ({"label_names": names} if names else {})
    sizes: Counter[str] = Counter()
    for parts in saved.values():
        sizes[parts[0].array.dtype.name] += parts[0].array.size
    stale = ("torch_dtype", "num_labels", "_num_labels", *_peft.HEAD_OPTIONS)
    config = {key: value for key, value in options.items() if key not in stale}
    config |= {"architectures": [family.heads[kind].architecture], "dtype": sizes.most_common(1)[0][0]}
    if hasattr(model, "tokens"):
        config["vocab_size"] = len(model.tokens.embedding)
    if kind == "language":
        config["tie_word_embeddings"] = model.head is None
        if outputs not in (0, config["vocab_size"]):
            raise ValueError(f"The table has {config['vocab_size']} tokens and the head {outputs}. Grow both alike.")
    elif outputs:
        names = names or [f"LABEL_{i}" for i in range(outputs)]
        config |= {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
        for problem, task in PROBLEM_TYPES.items():
            if model.task.kind == task.kind and (outputs > 1 or task.kind != "classes"):
                config["problem_type"] = problem
    return config


def _pending(parts: list[_Part], *, merges: bool = False) -> Pending:
    def read() -> np.ndarray:
        arrays = [
            _lora.merged_kernel(layer) if merges and weight.path[-1] == "kernel" else array
            for weight, layer, array in parts
        ]
        pairs = zip(parts, devices.to_host(arrays), strict=True)
        converted = [part.weight.conversion.to_saved(array) for part, array in pairs]
        return converted[0] if len(parts) == 1 else np.concatenate(converted, -1)

    return Pending(parts[0].weight.saved_shape, np.result_type(*(part.array.dtype for part in parts)), read)


def _counters(model: Node, family: Family) -> list[str]:
    """PyTorch's BatchNorm counts its batches."""
    norms = (path for path, layer in layers_of(model).items() if isinstance(layer, nnx.BatchNorm))
    return [f"{family.layer_name(path, model.head_kind)}.num_batches_tracked" for path in norms]


def _unloaded(model: Node, family: Family, origin: Origin) -> Iterator[tuple[str, Pending]]:
    """The arrays that Transformers' class has and ours has no use for."""
    yield from ((name, _ZERO) for name in _counters(model, family))
    spare = {name: np.frombuffer(content, np.float32).reshape(shape) for name, shape, content in origin.spare}
    if family.has_pooler and model.head_kind == "none" and getattr(model, "pooler", None) is None:
        width = len(model.norm.scale)  # where the base has none, Transformers would make one at random
        rows = json.loads(dict(origin.files)["config.json"]).get("pooler_output_size") or width
        spare = {
            "pooler.dense.weight": np.eye(rows, width, dtype="f"),
            "pooler.dense.bias": np.zeros(rows, "f"),
        } | spare
    for name, array in spare.items():
        if model.head_kind == "none" or not name.startswith("pooler."):
            yield family.prefix * (model.head_kind != "none") + name, Pending.of(array)


def _save_adapter(
    model: Node, folder: Path, family: Family, origin: Origin, options: dict[str, Json], saved: dict[str, list[_Part]]
) -> None:
    kind, trained = model.head_kind, set(changed(model))
    if kind == "language" and model.head is None and ("head", "kernel") in dict(origin.fingerprints):
        raise ValueError(
            "The base model has a head of its own, and an adapter cannot remove it. Call merge_lora first."
        )
    by_layer: dict[str, dict[str, list[_Part]]] = {}
    for name, parts in saved.items():
        by_layer.setdefault(name.rpartition(".")[0], {})[name] = parts
    layers, copies, replaced, arrays = {}, set[str](), set[str](), dict[str, Pending]()
    for layer, own in by_layer.items():
        first = next(iter(own.values()))
        path, is_adapted = first[0].weight.path, any(_lora.is_adapted(part.layer) for part in first)
        has_changed = any(part.weight.path in trained for parts in own.values() for part in parts)
        if path[0] == "head" and kind != "language":  # PEFT always saves a classifier whole
            copies.add(layer.partition(".")[0])
            arrays |= {name: _pending(parts, merges=is_adapted) for name, parts in own.items()}
            continue
        layers[layer] = [part.layer for part in first]
        if has_changed:
            replaced.add(layer)
            inner = family.module_name(layer) + ".base_layer" * is_adapted
            arrays |= {inner + name.removeprefix(layer): _pending(parts) for name, parts in own.items()}
            # A copy of a tied table would leave the head with the old one, and a copy of a parent needs all its parts.
            is_tied = path[0] == "tokens" and kind == "language" and model.head is None
            if not (is_adapted or is_tied or any(other.startswith(f"{layer}.") for other in by_layer)):
                copies.add(layer)
    counters = (name for name in _counters(model, family) if name.rpartition(".")[0] in copies)
    arrays |= dict.fromkeys(counters, _ZERO)
    exported = _peft.export(layers, copies, family, kind, origin)
    pending = {name: Pending.of(x) for name, x in exported.arrays.items()}
    pending |= {_peft.PREFIX + name: each for name, each in arrays.items()}
    notes: dict[str, Json] = {
        "ranks": exported.ranks,
        "config": {key: options[key] for key in _peft.HEAD_OPTIONS if key in options},
    }
    written = {part.weight.path for name in saved if name.rpartition(".")[0] in replaced for part in saved[name]}
    notes["base"] = base_sum({path: each for path, each in origin.fingerprints if path not in written}, model)
    settings = {_peft.CONFIG: _as_json(exported.config)}
    model_folder.save(folder, "adapter_model", pending, {_peft.NOTES: json.dumps(notes)}, settings, most_bytes=math.inf)


def _require_own_base(folder: Path, origin: Origin) -> None:
    if (folder / "config.json").exists() and folder.resolve() != Path(origin.name).resolve():
        raise FileExistsError(
            f"{folder} holds a whole model, and an adapter beside it would be applied to that model and not to "
            f"{origin.name}. Pass another folder."
        )


def _refuse_an_adapter(folder: Path) -> None:
    if (folder / _peft.CONFIG).exists():
        raise FileExistsError(
            f"{folder} holds an adapter, which would be applied to this model when it is loaded. Pass another folder."
        )


def _as_json(options: dict[str, Json]) -> str:
    return json.dumps(options, indent=2) + "\n"
