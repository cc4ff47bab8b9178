"""Saving part of a model, such as an adapter. Each save lists what it omits, so that damage can be detected."""

import warnings

import jax
import numpy as np
from flax import nnx

from nnxfit._base import text
from nnxfit._base.files import DamagedError
from nnxfit._base.graph import Graph, KeyPath, name_of
from nnxfit._types import Json, Leaf
from nnxfit._weights import origin

_ALPHA = "lora_alpha"  # as add_lora names it

LeftOut = dict[KeyPath, float | None]  # for an adapter, the value is the first number of each base array


def pick(state: Graph, only: nnx.filterlib.Filter) -> list[int]:
    """The positions of the arrays that `only` picks. An adapter's alpha is always saved with its weights."""
    picked = state.select(only)
    if not picked and only is not ...:
        raise ValueError(f"only={only!r} matches nothing among {text.some(map(name_of, state.paths), 8)}.")
    adapters = {state.paths[i][:-1] for i in state.select(nnx.LoRAParam)}
    adapted = {state.paths[i][:-1] for i in set(picked) & set(state.select(nnx.LoRAParam))}
    alphas = {i for i, path in enumerate(state.paths) if path[-1:] == (_ALPHA,) and path[:-1] in adapters}
    return sorted((set(picked) - alphas) | {i for i in alphas if state.paths[i][:-1] in adapted})


def about(state: Graph, picked: list[int]) -> dict[str, Json]:
    rest = sorted(set(range(len(state.paths))) - set(picked))
    is_adapter = set(picked) & set(state.select(nnx.LoRAParam))
    base = set(state.select(nnx.Any(nnx.Param, nnx.BatchStat)) if is_adapter else ())
    left_out = [[state.paths[i], _first_number(state.arrays[i]) if i in base else None] for i in rest]
    sums = {name_of(state.paths[i]): found for i in rest if i in base and (found := _fingerprint(state.arrays[i]))}
    return ({"left_out": left_out} if rest else {}) | ({"fingerprints": sums} if sums else {})


def warn_of_unsaved(model: nnx.Module, state: Graph, picked: list[int]) -> None:
    """An adapter is loaded onto a new base, which has only what a pretrained model's files hold."""
    if set(picked).isdisjoint(state.select(nnx.LoRAParam)):
        return
    saved = {state.paths[i] for i in picked}
    for start, part in origin.pretrained_parts(model):
        if lost := [path for each in origin.changed(part) if (path := start + each) not in saved]:
            what = "new head" if lost[0][len(start)] == "head" else "changed weights"
            warnings.warn(
                f"The adapter is saved without the model's {what} ({text.some(map(name_of, lost))}), which no "
                f"pretrained file holds. Pass only=nnx.Any(nnx.LoRAParam, nnx.PathContains({lost[0][-2]!r})), or call "
                "save_pretrained, which saves all that has changed.",
                stacklevel=3,
            )


def is_optional(path: KeyPath) -> bool:
    """An adapter's dropout is no part of its weights, so a model may have it or not."""
    return "lora_dropout" in path


def left_out(about: dict[str, Json]) -> LeftOut:
    try:
        return {tuple(path): None if first is None else float(first) for path, first in about.get("left_out", ())}
    except (TypeError, ValueError):
        raise DamagedError("The checkpoint is damaged: its list of what it leaves out cannot be read.") from None


def warn_of_changes(state: Graph, loaded: dict[int, Leaf], about: dict[str, Json], name: str) -> None:
    """Warns of a model whose alpha or base is not the one that the adapter was trained with."""
    alphas, others, firsts = set(), [], left_out(about)
    sums = about["fingerprints"] if isinstance(about.get("fingerprints"), dict) else {}
    for i, (path, array) in enumerate(zip(state.paths, state.arrays, strict=True)):
        if i in loaded and path[-1:] == (_ALPHA,):
            alphas.add((_first_number(loaded[i]), _first_number(array)))
        ours = None if (saved := firsts.get(path)) is None else _first_number(array)
        whole = sums.get(name_of(path)) if i not in loaded else None
        # The base may now be in another dtype, and then only its first number can be compared.
        if isinstance(whole, str) and whole.startswith(f"{getattr(array, 'dtype', None)} "):
            if whole != _fingerprint(array):
                others.append(name_of(path))
        elif ours is not None and ours != float(np.asarray(saved).astype(array.dtype)):
            others.append(name_of(path))
    if unlike := [pair for pair in alphas if None not in pair and pair[0] != pair[1]]:
        saved, ours = min(unlike)
        message = f"{name} was saved with LoRA's alpha={saved:g}, and the model had {ours:g}. It now has {saved:g}."
        warnings.warn(message, stacklevel=4)
    if others:
        warnings.warn(
            f"The adapter {name} was saved from a model with other values in {text.some(others)}, which it does not "
            "hold. Load it onto the base that it was trained on. If those were trained too, as a new head is, save "
            "them with it: only=nnx.Any(nnx.LoRAParam, nnx.PathContains('head')).",
            stacklevel=4,
        )


def _fingerprint(array: Leaf) -> str | None:
    has_floats = isinstance(array, jax.Array) and jax.numpy.issubdtype(array.dtype, jax.numpy.floating)
    return f"{array.dtype} {origin.fingerprint(array)}" if has_floats else None


def _first_number(array: Leaf) -> float | None:
    """None where this process does not hold it, or it is not a finite real number."""
    if not isinstance(array, jax.Array) or not array.size or not jax.numpy.issubdtype(array.dtype, jax.numpy.floating):
        return None
    for shard in array.addressable_shards:
        if not any(part.start for part in shard.index):
            with jax.set_mesh(None):
                number = float(jax.lax.slice(shard.data, (0,) * array.ndim, (1,) * array.ndim).item())
            return number if np.isfinite(number) else None
    return None
