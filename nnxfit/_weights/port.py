"""Weights that were saved under other names, or in PyTorch's layouts."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import checks, text
from nnxfit._base.graph import Graph, KeyPath, Loaded, Types, Wanted
from nnxfit._weights.layouts import OLD_NAMES, PYTORCH_NAMES, conversion
from nnxfit._weights.tensor_files import SavedFile, cast, dotted, placed

Convert = Callable[[np.ndarray], np.ndarray]
Target = str | tuple[str, Convert]
Rename = Mapping[str, Target | list[Target] | None] | Callable[[str], Target | list[Target] | None]


class SavedArrays(Protocol):
    types: Types

    def read(self, wanted: Wanted) -> Loaded: ...


class _Origin(NamedTuple):
    stored: KeyPath
    name: str
    convert: Convert | None


class Ported:
    """Another source's arrays, with the model's paths, layouts and dtypes."""

    def __init__(
        self,
        source: SavedArrays,
        stored_as: dict[KeyPath, KeyPath],
        rename: Rename | None,
        model: nnx.Module,
        state: Graph,
    ) -> None:
        self._source = source
        self._ours = {
            path: array for path, array in zip(state.paths, state.arrays, strict=True) if hasattr(array, "dtype")
        }
        self._layers = {tuple(map(str, path)): layer for path, layer in nnx.iter_modules(model)}
        self._origins = _origins({dotted(path): stored for path, stored in stored_as.items()}, rename, state.paths)
        self.transposed: list[KeyPath] = []
        self.unclear: list[KeyPath] = []  # those that fit both as they are and transposed
        self._choose_layouts()
        self.types: Types = {}
        for path, origin in self._origins.items():
            blank = self._converted(path, self._blank(origin), blank=True)
            self.types[path] = blank.shape, self._dtype(path, blank.dtype)

    def read(self, wanted: Wanted) -> Loaded:
        if unclear := [self._origins[path].name for path in self.unclear if path in wanted]:
            raise ValueError(
                f"Cannot tell whether to transpose {text.some(unclear, 50)}: each fits the model both ways. Have "
                "rename give (name, np.transpose) for those stored as (outputs, inputs), as PyTorch's Linear is, "
                "and (name, np.asarray) for those stored as (inputs, outputs), as GPT-2's Conv1D is."
            )
        self._warn_of_flattening([path for path in self.transposed if path in wanted])
        if isinstance(self._source, SavedFile):
            read = self._source.array
        else:
            read = self._source.read({self._origins[path].stored: None for path in wanted}).__getitem__  # type: ignore[assignment]
        largest_first = sorted(wanted, key=lambda path: -math.prod(self.types[path][0]))
        return {p: placed(self._converted(p, read(self._origins[p].stored)), wanted[p]) for p in largest_first}

    def _choose_layouts(self) -> None:
        """Assumes that a kernel named `weight` has PyTorch's layout, unless other kernels in the file do not."""
        is_pytorch = isinstance(self._source, SavedFile) and self._source.from_pytorch
        square, misleading = [], False
        for path, origin in list(self._origins.items()):
            if origin.convert or path not in self._ours:
                continue
            shape, stored = self._ours[path].shape, self._source.types[origin.stored][0]
            layer, saved_as = self._layers.get(path[:-1]), origin.name.rpartition(".")[2]
            change = conversion(layer, path[-1], shape)
            layout = change.to_ours if change and change.saved_shape == stored else None
            fits_as_it_is = stored == shape or (len(stored) == 2 and stored[0] == stored[1])
            if layout is None:
                is_renamed_matrix = saved_as != path[-1] and path[-1] != "embedding" and len(shape) == 2
                if is_renamed_matrix and stored == shape == shape[::-1] != (1, 1):
                    self.unclear.append(path)
            elif path[-1] == "bias" or (saved_as.endswith("weight") and not fits_as_it_is):
                self._set_layout(path, layout)
            elif saved_as.endswith("weight"):
                square.append((path, layout))
            elif fits_as_it_is and (saved_as != "kernel" or is_pytorch) and math.prod(shape) > 1:
                self.unclear.append(path)
            if path[-1] == "kernel" and saved_as.endswith("weight") and len(stored) == 2:
                misleading |= stored == shape != shape[::-1]
        for path, layout in square:
            self.unclear.append(path) if misleading else self._set_layout(path, layout)

    def _set_layout(self, path: KeyPath, layout: Convert) -> None:
        self._origins[path] = self._origins[path]._replace(convert=layout)
        if path[-1] == "kernel":
            self.transposed.append(path)

    def _warn_of_flattening(self, paths: list[KeyPath]) -> None:
        layers = {path: self._layers[path[:-1]] for path in paths}
        channels = {layer.out_features for layer in layers.values() if isinstance(layer, nnx.Conv)}
        widths = {layer.out_features for layer in self._layers.values() if isinstance(layer, nnx.Conv | nnx.Linear)}
        for path, layer in layers.items():
            is_first = isinstance(layer, nnx.Linear) and layer.in_features not in widths
            if is_first and any(layer.in_features % count == 0 for count in channels):  # type: ignore[attr-defined]
                warnings.warn(
                    f"{dotted(path)} seems to take a flattened feature map. PyTorch flattens it with the channels "
                    "first, so the model must too: x.transpose(0, 3, 1, 2).reshape(len(x), -1). If it does, have "
                    f"rename give ({dotted(path)!r}, np.transpose) to stop this warning.",
                    stacklevel=5,
                )

    def _blank(self, origin: _Origin) -> np.ndarray:
        return np.zeros(*self._source.types[origin.stored])  # its pages take no memory until they are written

    def _converted(self, path: KeyPath, array: np.ndarray, *, blank: bool = False) -> np.ndarray:
        if convert := self._origins[path].convert:
            with np.errstate(all="ignore" if blank else "warn"):
                array = np.asarray(convert(array))
        layer = self._layers.get(path[:-1])
        if isinstance(layer, nnx.LinearGeneral) and path[-1] == "kernel" and array.shape == _matrix_shape(layer):
            array = array.reshape(self._ours[path].shape)  # as attention splits a matrix into heads
        return array if blank else cast(array, self._dtype(path, array.dtype), dotted(path))

    def _dtype(self, path: KeyPath, saved: np.dtype) -> np.dtype:
        ours = self._ours[path].dtype if path in self._ours else saved
        alike = any(jnp.issubdtype(saved, kind) and jnp.issubdtype(ours, kind) for kind in (jnp.floating, jnp.integer))
        return ours if alike else saved


def _origins(stored: dict[str, KeyPath], rename: Rename | None, paths: list[KeyPath]) -> dict[KeyPath, _Origin]:
    """Where each array comes from. Arrays that the model lacks are listed under their new name, for errors."""
    if not callable(rename):
        rename = _by_prefix({} if rename is None else rename, list(stored))
    known = {"/".join(path): path for path in paths} | {dotted(path): path for path in paths}
    origins: dict[KeyPath, _Origin] = {}
    for name in stored:
        targets = rename(name)
        for target in targets if isinstance(targets, list) else [] if targets is None else [targets]:
            new, convert = target if isinstance(target, tuple) and len(target) == 2 else (target, None)
            if not isinstance(new, str) or not (convert is None or callable(convert)):
                raise TypeError(
                    f"rename must give a name, (name, function), a list of those or None, and for {name!r} it gave "
                    f"{checks.brief(target)}."
                )
            layer, dot, leaf = new.rpartition(".")
            modern = OLD_NAMES.get(leaf, leaf)
            others = [modern, *(ours for ours, theirs in PYTORCH_NAMES.items() if theirs == modern)]
            spellings = [new, *(layer + dot + other for other in others)]
            spellings += [each.replace("/", ".") for each in spellings]
            path = next((known[each] for each in spellings if each in known), None)
            if path is None and leaf == "num_batches_tracked":  # Flax's BatchNorm has no such count
                continue
            if (path := path or (new if new == name else f"{new} (renamed from {name})",)) in origins:
                raise ValueError(f"Both {origins[path].name!r} and {name!r} would be loaded into {dotted(path)}.")
            origins[path] = _Origin(stored=stored[name], name=name, convert=convert)
    return origins


def _by_prefix(rename: Rename, names: list[str]) -> Callable[[str], Target | list[Target] | None]:
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must be a dict or a function of a saved name, got {checks.brief(rename)}.")

    def prefixes(name: str) -> list[str]:
        return [name, *(name[:i] for i in reversed(range(len(name))) if name[i] == "."), ""]

    if unused := rename.keys() - {prefix for name in names for prefix in prefixes(name)}:
        raise ValueError(
            f"The keys of rename must be saved names, or their leading parts, and {text.some(map(repr, unused))} "
            f"match none of {text.some(names, 12)}."
        )

    def renamed(name: str) -> Target | list[Target] | None:
        prefix = next((prefix for prefix in prefixes(name) if prefix in rename), None)
        if prefix is None:
            return name
        target, rest = rename[prefix], name[len(prefix) :].removeprefix(".")
        if isinstance(target, str):
            return ".".join(filter(None, (target, rest)))
        if rest and target is not None:
            raise ValueError(f"rename[{prefix!r}] must be a name or None. To convert, use a whole name: {name!r}.")
        return target

    return renamed


def _matrix_shape(layer: nnx.Linear | nnx.LinearGeneral) -> tuple[int, int]:
    return int(np.prod(layer.in_features)), int(np.prod(layer.out_features))
