"""LoRA adapters in PEFT's files, in both directions.

An adapter's file may also hold whole arrays, such as a new head, which take the place of the base model's.
"""

import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from flax import nnx

from nnxfit._base import devices, text
from nnxfit._base.graph import KeyPath
from nnxfit._types import Json, Node, Shape
from nnxfit._weights import tensor_files
from nnxfit._weights.origin import Origin
from nnxfit._weights.tensor_files import TensorFiles
from nnxfit.models import _lora
from nnxfit.models._hub import Config, Repository
from nnxfit.models._recipe import Family, HeadKind, SavedArray, Source, Weight, layers_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model" + tensor_files.SUFFIX
PREFIX = "base_model.model."
NOTES = "nnxfit_adapter"  # in the file's metadata: what PEFT has no field for

HEAD_OPTIONS = ("id2label", "label2id", "label_names", "problem_type")
_TASK_TYPES = {"language": "CAUSAL_LM", "text": "SEQ_CLS", "tokens": "TOKEN_CLS", "none": "FEATURE_EXTRACTION"}
# Which layers are adapted is read from the arrays. The rest say how an adapter was made, or only go with other options.
_HARMLESS = """
    target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out bias auto_mapping inference_mode
    peft_version megatron_core qalora_group_size eva_config runtime_config
"""
_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights
_MOST_REPEATS, _LONGEST_PATTERN = 3, 500


class Update(NamedTuple):
    """A saved layer's update `scale * b @ a`, in PEFT's layout."""

    a: np.ndarray
    b: np.ndarray
    scale: float


class SavedAdapter:
    def __init__(self, repository: Repository, config: Config, file: TensorFiles) -> None:
        self._repository, self._config = repository, config
        self._notes = Config(repository.name, _parsed(file.metadata.get(NOTES, "{}")), WEIGHTS)
        self._file = file
        self._whole: set[str] = set()  # the short names of the base's arrays that it replaces
        self._pairs: dict[str, dict[str, SavedArray]] = {}  # by the short name of the layer, and by "A" or "B"
        self._prefix = ""
        self._module_name: Callable[[str], str] = str

    @staticmethod
    def find(repository: Repository) -> "SavedAdapter | None":
        if (config := repository.optional_config(CONFIG)) is None:
            return None
        config.require("peft_type", "LORA")
        config.choice("init_lora_weights", True, _INITS)
        config.choice("task_type", "", ["", *_TASK_TYPES.values()])
        followed = "r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern modules_to_save ensure_weight_tying"
        config.ignore(f"{_HARMLESS} {followed} base_model_name_or_path revision")
        if lacking := [name for name in config.unread() if config.options[name]]:
            raise config.error(
                f"nnxfit lacks the LoRA option {text.some(lacking)}. Merge the adapter in PEFT with "
                "merge_and_unload(), save that model, and load it"
            )
        if (path := repository.file(WEIGHTS)) is None:
            raise FileNotFoundError(
                f"{repository.name} has {CONFIG} and no {WEIGHTS}. nnxfit never reads pickles such as "
                "adapter_model.bin. If you trust it, load it in PEFT and save it again."
            )
        return SavedAdapter(repository, config, TensorFiles(path))

    def base(self) -> Repository:
        name, revision = self._config.get("base_model_name_or_path", ""), self._config.get("revision", "")
        try:
            return Repository(name, revision or None, is_base=True)
        except FileNotFoundError as error:
            raise self._config.error(
                f"its base model {name!r:.200} is not there. Correct base_model_name_or_path, or put the base model's "
                "files beside the adapter"
            ) from error

    def lay_over(self, source: Source) -> None:
        """Puts the adapter's whole arrays in the place of the base's, and makes the config fit them."""
        family, arrays, options = source.family, source.arrays, source.config.options
        self._prefix, self._module_name, whole = family.prefix, family.module_name, {}
        for name in self._file.types:
            short = family.short(family.saved_name(name.removeprefix(PREFIX).replace(".base_layer.", ".")))
            if found := re.fullmatch(r"(.+)\.lora_([AB])\.weight", short):
                self._pairs.setdefault(found[1], {})[found[2]] = SavedArray(self._file, name)
            elif ".lora_" in short:
                raise self._error(f"it has {short}, and nnxfit adapts only the kernels of linear and conv layers")
            else:
                whole[short] = SavedArray(self._file, name)
        self._whole = set(whole)
        for kind, head in family.heads.items():
            if kind != "language" and f"{head.layer}.weight" in whole:
                if self._config.options.get("task_type") == _TASK_TYPES.get(kind):
                    options["architectures"] = [head.architecture]
                options.update(dict.fromkeys(HEAD_OPTIONS))
        options.update(
            {key: value for key, value in self._notes.section("config").options.items() if key in HEAD_OPTIONS}
        )
        table = f"{family.layers.get('tokens')}.weight"
        if table in whole and whole[table].shape:
            options["vocab_size"] = whole[table].shape[0]
        if "language" in family.heads:
            self._untie(source, whole, table)
        arrays.update(whole)

    def _untie(self, source: Source, whole: dict[str, SavedArray], table: str) -> None:
        """A module in modules_to_save is a copy, which no longer shares its array with another."""
        head, arrays = f"{source.family.heads['language'].layer}.weight", source.arrays
        if not source.config.get("tie_word_embeddings", head not in arrays) or not {table, head} & whole.keys():
            return
        shared, copies = arrays.pop(head, None) or arrays.get(table), self._copies()
        if head in whole and table in whole:
            is_tied = np.array_equal(whole[head].read(), whole[table].read())
        else:
            is_copy = any(f".{name}".endswith(f".{each}.weight") for name in (head, table) for each in copies)
            is_copy |= any(f"{self._prefix}{table}" == f"{each}.weight" for each in copies)
            is_tied = not is_copy or self._config.get("ensure_weight_tying", False)
        source.config.options["tie_word_embeddings"] = is_tied
        self._whole |= {head, table} if is_tied else {head}
        if is_tied:
            whole[table] = whole.pop(head) if head in whole else whole[table]
        elif shared:
            arrays.update({head: shared, table: arrays.get(table, shared)})

    def _copies(self) -> list[str]:
        return self._config.get("modules_to_save", [""]) if self._config.options.get("modules_to_save") else []

    def replaces(self, name: str) -> bool:
        return name.removeprefix(self._prefix) in self._whole

    def check(self, source: Source, weights: Mapping[KeyPath, Weight]) -> None:
        kernels = _kernels(source.family, weights)
        for name in [name for name in self._pairs if name not in kernels]:
            if not (source.classes and any(name in (each.layer, each.hidden) for each in source.family.heads.values())):
                raise self._error(f"it adapts {name}, and the model has no such layer with a kernel of its own")
            del self._pairs[name]  # the head is replaced
        for name, pair in self._pairs.items():
            weight, found = kernels[name][0], {key: array.shape for key, array in sorted(pair.items())}
            rank = self._setting("r", "rank_pattern", weight, 8)
            if found != (expected := dict(zip("AB", _shapes(weight, int(rank)), strict=True))):
                raise self._error(f"{name} has the arrays {found}, where the model and the rank give {expected}")
            self._scale(weight)
        if not self._pairs:
            raise self._error("it adapts no layer")

    def attach(self, model: nnx.Module, source: Source, weights: Mapping[KeyPath, Weight], rngs: nnx.Rngs) -> None:
        layers, dropout = layers_of(model), self._config.get("lora_dropout", 0.0)
        ranks = self._notes.section("ranks").options
        for name, parts in _kernels(source.family, weights).items():
            if name not in self._pairs:
                continue
            a, b = (self._pairs[name][key].read().astype(np.float32) for key in "AB")
            update = Update(a, b, self._scale(parts[0]))
            for weight, own in zip(parts, _split(update, len(parts), ranks.get(name)), strict=True):
                if len(own.a):
                    a = own.a.transpose(2, 3, 1, 0) if own.a.ndim == 4 else own.a.T
                    layer, alpha = layers[weight.path[:-1]], own.scale * len(own.a)
                    _lora.adapt(layer, a, own.b.reshape(len(own.b), -1).T, alpha, dropout, rngs, is_training=False)

    def warn_of_another_base(self, sums: dict[str, int]) -> None:
        saved = self._notes.section("base").options
        if any(saved.get(dtypes, value) != value for dtypes, value in sums.items()):
            warnings.warn(
                f"The base model of the adapter {text.printable(self._repository.name)} has other weights than it had "
                "when the adapter was saved. If a merged model was saved over it, the adapter is now applied twice.",
                stacklevel=3,
            )

    def _scale(self, weight: Weight) -> float:
        rank = self._setting("r", "rank_pattern", weight, 8)
        divisor = math.sqrt(rank) if self._config.get("use_rslora", False) else rank
        return self._setting("lora_alpha", "alpha_pattern", weight, 8) / divisor

    def _setting(self, key: str, exceptions: str, weight: Weight, default: float) -> float:
        """As in PEFT, the first pattern that matches the end of the layer's name decides."""
        config, layer = self._config, weight.name.removesuffix(".weight")
        patterns = config.section(exceptions)
        for pattern in patterns.options:
            names = {layer, self._module_name(layer)}
            if any(self._matches(pattern, each) for name in names for each in (name, name.removeprefix(self._prefix))):
                return patterns.positive(pattern)
        return config.positive(key, default)

    def _matches(self, pattern: str, name: str) -> bool:
        if re.fullmatch(r"[\w.]+", pattern):
            return f".{name}".endswith(f".{pattern}")
        # More repeats than these could take the matcher any length of time.
        repeats = len(re.findall(r"[*+?{(]", pattern))
        if len(pattern) <= _LONGEST_PATTERN and repeats <= _MOST_REPEATS and not re.search(r"\)[*+{]", pattern):
            try:
                return bool(re.fullmatch(rf"(.*\.)?({pattern})", name))
            except re.error:
                pass
        raise self._config.error(
            f"{pattern!r:.80} is not a regular expression with at most {_MOST_REPEATS} groups and repeats"
        )

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"Cannot load the adapter of {self._repository.name}: {text.printable(problem)}.")


def _parsed(notes: str) -> dict[str, Json]:
    try:
        return dict(json.loads(notes))
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"{WEIGHTS} is damaged: nnxfit's metadata in it is not a JSON object.") from None


def _kernels(family: Family, weights: Mapping[KeyPath, Weight]) -> dict[str, list[Weight]]:
    """By the short name of each saved layer, the kernels that it holds."""
    found: dict[str, list[Weight]] = {}
    for weight in sorted(weights.values(), key=lambda weight: weight.part or 0):
        if weight.path[-1] == "kernel":
            found.setdefault(family.short(weight.name).removesuffix(".weight"), []).append(weight)
    return found


def _shapes(weight: Weight, rank: int) -> tuple[Shape, Shape]:
    *window, inputs, outputs = weight.conversion.merged
    return (rank, inputs, *window), (outputs * (1 if weight.part is None else 3), rank, *[1] * len(window))


def _joined(parts: list[Update | None]) -> Update:
    """The updates of layers that are saved as one, as a block-diagonal one. Its rank is the sum of theirs."""
    present = [part for part in parts if part]
    a, scale, rows = np.concatenate([part.a for part in present]), present[0].scale, len(present[0].b)
    b, at = np.zeros((rows * len(parts), len(a), *present[0].b.shape[2:]), a.dtype), 0
    for i, part in enumerate(parts):
        if part:
            b[i * rows : (i + 1) * rows, at : at + len(part.a)] = part.b * (part.scale / scale)
            at += len(part.a)
    return Update(a, b, scale)


def _split(update: Update, count: int, ranks: Json) -> list[Update]:
    """Undoes `_joined`, if the update still has its blocks. Otherwise every part gets the whole of `a`."""
    shared = [Update(update.a, b, update.scale) for b in np.split(update.b, count)]
    if not (isinstance(ranks, list) and list(map(type, ranks)) == [int] * count and sum(ranks) == len(update.a)):
        return shared
    spans = [slice(end - rank, end) for rank, end in zip(ranks, np.cumsum(ranks), strict=True)]
    own = [Update(each.a[span], each.b[:, span], each.scale) for each, span in zip(shared, spans, strict=True)]
    return own if sum(np.count_nonzero(each.b) for each in own) == np.count_nonzero(update.b) else shared


class Exported(NamedTuple):
    config: dict[str, Json]
    arrays: dict[str, np.ndarray]
    ranks: dict[str, list[int]]  # of the parts of each layer that is saved as one


def export(
    layers: Mapping[str, list[Node]], whole: Iterable[str], family: Family, head: HeadKind, origin: Origin
) -> Exported:
    """The adapters of a model.

    Args:
        layers: by the saved name of each layer that may have an adapter, our layers that it stands for.
        whole: the saved layers that go into the file as copies.
    """
    layers = {family.module_name(name): parts for name, parts in layers.items()}
    updates, ranks = {}, dict[str, list[int]]()
    for name, parts in layers.items():
        if any(own := list(map(_update_of, parts))):
            updates[name] = _joined(own)
            ranks |= {family.short(name): [len(each.a) if each else 0 for each in own]} if len(own) > 1 else {}
    if not updates:
        raise ValueError("Only the model's head has an adapter, and PEFT cannot hold that. Call merge_lora first.")
    settings = {name: (len(each.a), float(np.float32(each.scale * len(each.a)))) for name, each in updates.items()}
    targets, ((rank, alpha), _) = _shortened(settings, list(layers)), Counter(settings.values()).most_common(1)[0]
    config = {
        "peft_type": "LORA",
        "task_type": None if "image" in family.heads else _TASK_TYPES[head],
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "inference_mode": True,
        "target_modules": list(targets),
        "r": rank,
        "lora_alpha": _plain(alpha),
        "rank_pattern": {name: own for name, (own, _) in targets.items() if own != rank},
        "alpha_pattern": {name: _plain(own) for name, (_, own) in targets.items() if own != alpha},
        "lora_dropout": max(_lora.dropout_rate(part) for name in updates for part in layers[name]),
        "fan_in_fan_out": family.has_flax_kernels,
        "bias": "none",
        "modules_to_save": sorted(map(family.module_name, whole)) or None,
    }
    arrays = {f"{PREFIX}{name}.lora_A.weight": each.a for name, each in updates.items()}
    return Exported(config, arrays | {f"{PREFIX}{name}.lora_B.weight": each.b for name, each in updates.items()}, ranks)


def _update_of(layer: Node) -> Update | None:
    if not _lora.is_adapted(layer):
        return None
    a, b, alpha = devices.to_host([each.get_value() for each in (layer.lora_a, layer.lora_b, layer.lora_alpha)])
    rank = len(b)
    if isinstance(layer, nnx.Conv):
        return Update(a.transpose(3, 2, 0, 1), b.T[..., None, None], float(alpha) / rank)
    return Update(a.reshape(-1, rank).T, b.reshape(rank, -1).T, float(alpha) / rank)


def _shortened(settings: dict[str, tuple[int, float]], names: list[str]) -> dict[str, tuple[int, float]]:
    """Layers that are adapted alike in every block are named once, by what follows the block's number."""
    ends = {name: re.sub(r".*\.\d+\.", "", name) for name in settings}
    found = {end: {settings.get(name) for name in names if f".{name}".endswith(f".{end}")} for end in {*ends.values()}}
    return {ends[name] if len(found[ends[name]]) == 1 else name: each for name, each in settings.items()}


def _plain(number: float) -> float:
    return int(number) if number.is_integer() else number
