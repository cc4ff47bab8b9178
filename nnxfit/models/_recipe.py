"""What a family of pretrained models says of itself, and the two-way table between its weights and the saved ones."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from flax import nnx

from nnxfit._base.graph import KeyPath, name_of
from nnxfit._types import Shape
from nnxfit._weights.layouts import OLD_NAMES, PYTORCH_NAMES, Conversion, conversion
from nnxfit._weights.tensor_files import TensorFiles
from nnxfit.models._hub import Config, Repository

# What the outputs are: the next token, a class for each text, token or image, or features.
HeadKind = Literal["language", "text", "tokens", "image", "none"]


class Recipe(NamedTuple):
    """How to build one model.

    Attributes:
        build: `build(most, remat=, rngs=)` makes the model, with at most `most` blocks in each list, or all for None.
        lists: the path and the length of each list of blocks. From its second block on, they have the same shapes.
    """

    build: Callable[..., nnx.Module]
    lists: Mapping[KeyPath, int]


class SavedHead(NamedTuple):
    architecture: str  # Transformers' class
    layer: str = ""  # the saved name of its last layer
    hidden: str = ""  # and of the one before that, if it has two
    has_bias: bool = True


class Weight(NamedTuple):
    """One of the model's arrays, and how it is saved."""

    path: KeyPath
    name: str
    conversion: Conversion
    part: int | None  # which third of the saved last axis it is, where query, key and value are saved as one

    @property
    def saved_shape(self) -> Shape:
        shape = self.conversion.saved_shape
        return shape if self.part is None else (*shape[:-1], 3 * shape[-1])

    def from_saved(self, array: np.ndarray) -> np.ndarray:
        return self.conversion.to_ours(array if self.part is None else np.split(array, 3, -1)[self.part])


@dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of model, as its files have it.

    Attributes:
        read: reads the config.
        prefix: what the backbone's saved names start with in a model that has a head, such as "bert.".
        layers: from the path of each of our backbone's layers to its saved name. `{}` stands for a number in the
            path, and `{+1}` for one that the saved names count from 1.
        modules: the same for the layers that Transformers renames as it loads them. PEFT goes by these names.
        heads: the heads that the model can have.
        other_prefix: the prefix in the files of some other heads.
        other_heads: a pattern of the saved heads that it cannot, which are left out with a note.
        unused: a pattern of the saved arrays that are not weights, or that some heads have no use for.
        kept: a pattern of those of them that Transformers needs back.
        has_pooler: whether Transformers' class without a head needs a pooler, which we have no use for.
        fused: the layers that are saved as one, in their order.
        has_flax_kernels: whether the backbone's kernels are saved as (inputs, outputs), unlike most of PyTorch's.
    """

    read: Callable[["Source"], Recipe]
    prefix: str
    layers: Mapping[str, str]
    modules: Mapping[str, str] = field(default_factory=dict)
    heads: Mapping[HeadKind, SavedHead]
    other_prefix: str = ""
    other_heads: str = ""
    unused: str = ""
    kept: str = ""
    has_pooler: bool = False
    fused: tuple[str, ...] = ()
    has_flax_kernels: bool = False

    def short(self, name: str) -> str:
        """A saved name without the prefix, which only some files have, and with today's names for a norm's arrays."""
        layer, dot, leaf = name.removeprefix(self.prefix).removeprefix(self.other_prefix).rpartition(".")
        return layer + dot + OLD_NAMES.get(leaf, leaf)

    def layer_name(self, path: KeyPath, head: HeadKind) -> str:
        """The name that Transformers gives this layer, in the architecture with that head."""
        saved = self.heads[head]
        if name := {("head",): saved.layer, ("head", "out"): saved.layer, ("head", "hidden"): saved.hidden}.get(path):
            return name
        pattern = self.layers.get(".".join("{}" if key.isdecimal() else key for key in path))
        if pattern is None:
            raise ValueError(
                f"The model has the layer {name_of(path)}, which Transformers has no place for. Save it with save_ckpt."
            )
        numbers = map(int, filter(str.isdecimal, path))
        name = re.sub(r"\{(\+1)?\}", lambda found: str(next(numbers) + bool(found[1])), pattern)
        return self.prefix * (head != "none") + name

    def module_name(self, saved: str) -> str:
        """What Transformers calls a saved layer or array once it has loaded it."""
        return _renamed(saved, ((self.layers[path], name) for path, name in self.modules.items()))

    def saved_name(self, module: str) -> str:
        return _renamed(module, ((name, self.layers[path]) for path, name in self.modules.items()))

    def weight(self, path: KeyPath, layer: nnx.Module, shape: Shape, head: HeadKind) -> Weight:
        change = conversion(layer, path[-1], shape) or Conversion.none(shape)
        if self.has_flax_kernels and path[0] != "head":
            change = change._replace(order=tuple(range(len(change.merged))))
        return Weight(
            path=path,
            name=f"{self.layer_name(path[:-1], head)}.{PYTORCH_NAMES.get(path[-1], path[-1])}",
            conversion=change,
            part=self.fused.index(path[-2]) if path[-2] in self.fused else None,
        )


def _renamed(name: str, patterns: Iterable[tuple[str, str]]) -> str:
    for old, new in patterns:
        name = re.sub(r"\b" + re.escape(old).replace(r"\{\}", r"(\d+)") + r"\b", new.replace("{}", r"\1"), name)
    return name


def layers_of(model: nnx.Module) -> dict[KeyPath, nnx.Module]:
    return {tuple(map(str, path)): layer for path, layer in nnx.iter_modules(model)}


def arrays_of(model: nnx.Module) -> Iterator[tuple[KeyPath, nnx.Module, nnx.Variable]]:
    """Each weight and statistic outside the adapters, with its layer."""
    for path, layer in layers_of(model).items():
        for name, value in vars(layer).items():
            if isinstance(value, nnx.Param | nnx.BatchStat) and not isinstance(value, nnx.LoRAParam):
                yield (*path, name), layer, value


class SavedArray(NamedTuple):
    file: TensorFiles
    name: str

    @property
    def shape(self) -> Shape:
        return self.file.types[self.name][0]

    @property
    def dtype(self) -> np.dtype:
        return self.file.types[self.name][1]

    def read(self) -> np.ndarray:
        return self.file.read(self.name)


def by_short_name(family: Family, file: TensorFiles) -> dict[str, SavedArray]:
    found: dict[str, SavedArray] = {}
    for name in file.types:
        short = family.short(name)
        found[f"a second {short}" if short in found else short] = SavedArray(file, name)
    return found


@dataclass(frozen=True, kw_only=True)
class Source:
    """What a family reads a model from.

    Attributes:
        arrays: by their short names.
        classes: the outputs of a new head, if the user asks for one.
        head: the kind of head that the user asks for, if any.
    """

    family: Family
    repository: Repository
    config: Config
    arrays: dict[str, SavedArray] = field(repr=False)
    classes: int | None
    head: Literal["text", "tokens", "embedding"] | None

    def depth(self, blocks: int) -> int:
        """Keeps what a config can make us do within the size of its files."""
        if blocks > len(self.arrays):
            raise self.config.error(f"it has {blocks:,} blocks, and the weights are only {len(self.arrays):,} arrays")
        return blocks

    def head_kind(self, *, otherwise: HeadKind) -> HeadKind:
        """The user's choice, or else that of the saved classifier. A new head is otherwise for texts or images."""
        heads = self.family.heads
        if self.head == "embedding":
            return "none"
        saved = [
            kind
            for kind, head in heads.items()
            if kind != "language"
            and all(f"{name}.weight" in self.arrays for name in (head.layer, head.hidden or head.layer))
        ]
        saved = [kind for kind in saved if heads[kind].hidden] or saved
        named = [kind for kind in saved if self.config.options.get("architectures") == [heads[kind].architecture]]
        if self.head and not self.classes and self.head not in (named or saved):
            raise ValueError(
                f"{self.repository.name} has no saved head={self.head!r}. For a new one, pass classes= too."
            )
        if self.head:
            return self.head
        if len(saved) > 1 and not named and self.classes is None:  # classifiers may have the same names and shapes
            self.config.choice("architectures", [""], [[heads[kind].architecture] for kind in saved])
        return next(iter(named or saved), ("image" if "image" in heads else "text") if self.classes else otherwise)

    def outputs(self, kind: HeadKind) -> int | None:
        saved = self.arrays.get(f"{self.family.heads[kind].layer}.weight")
        return self.classes or (next(iter(saved.shape), None) if saved else None)

    def ties(self, is_tied: bool) -> bool:
        """Where the head is the table of tokens, leaves only the table among the arrays."""
        head, table = f"{self.family.heads['language'].layer}.weight", f"{self.family.layers['tokens']}.weight"
        if is_tied and head in self.arrays:
            copy = self.arrays.pop(head)  # safetensors may keep either name of a shared array
            if self.arrays.setdefault(table, copy) is not copy and not np.array_equal(
                self.arrays[table].read(), copy.read()
            ):
                raise self.config.error(
                    f"tie_word_embeddings is true, but the saved {head.removesuffix('.weight')} differs from "
                    f"{table.removesuffix('.weight')}. Set it to false"
                )
        return is_tied
