"""Saving and loading a model's state."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, Sharding

from nnxfit._base import buckets, checks, cluster, devices, files, graph, names, text
from nnxfit._base.files import DamagedError, PathLike
from nnxfit._base.graph import Graph, Loaded, Types, name_of, require_concrete, without_intermediates
from nnxfit._store import format, runs, storage, writer
from nnxfit._store.find import find, passed_over
from nnxfit._store.runs import MANIFEST
from nnxfit._store.shards import shards_of
from nnxfit._types import Leaf, Shape
from nnxfit._weights import partial, tensor_files
from nnxfit._weights.port import Ported, Rename

M = TypeVar("M", bound=nnx.Module)


def save_ckpt(model: nnx.Module, path: PathLike, *, only: nnx.filterlib.Filter = ...) -> None:
    """Saves the model's state as one checkpoint.

    An earlier checkpoint at `path` is replaced only when the new one is complete, and files that you added to it stay.
    A folder that holds files but no checkpoint is refused.

    Args:
        model: any NNX module.
        path: where to save. A name that ends in `.safetensors` gives a file, and any other name gives a folder.
        only: an NNX filter that picks what to save, such as `nnx.LoRAParam`. The checkpoint lists what was left out, so
            `load_ckpt` needs no filter.

    >>> from safetensors.numpy import load_file
    >>> from nnxfit import save_ckpt
    >>> save_ckpt(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), "bias.safetensors", only=nnx.PathContains("bias"))
    >>> list(load_file("bias.safetensors"))
    ['bias']
    """
    checks.model(model, "save_ckpt(model, path)")
    folder = files.as_path("path", path)
    state = Graph(without_intermediates(model))
    require_concrete(state)
    picked = partial.pick(state, only)
    arrays = {state.paths[i]: _as_array(state.arrays[i]) for i in picked}
    about = {"kind": "model", "step": 0, **partial.about(state, picked)}
    about |= names.stored(model)
    partial.warn_of_unsaved(model, state, picked)
    cluster.on_leader(lambda: _make_way(folder))
    if tensor_files.is_named(folder):
        whole = dict(zip(arrays, devices.to_host(list(arrays.values())), strict=True))
        cluster.on_leader(lambda: tensor_files.write(folder, whole, about))
    else:
        writer.write(folder, {path: shards_of(array) for path, array in arrays.items()}, about)


def _make_way(path: Path) -> None:
    files.require_writable(path.parent, advice := "Pass a path in a writable folder.")
    files.delete_drafts(path)
    if tensor_files.is_named(path):
        return
    writer.recover(path)
    if files.is_file(path) or (files.names_in(path) and not files.is_file(path / MANIFEST)):
        raise FileExistsError(f"{path} exists and is not a checkpoint of nnxfit's. Pass a new folder.")
    if files.is_dir(path):
        files.require_writable(path, advice)


def load_ckpt(
    model: M,
    ckpt_dir: PathLike | None = "checkpoints",
    *,
    which: str | int = "best",
    only: nnx.filterlib.Filter = ...,
    missing_ok: bool = False,
    rename: Rename | None = None,
) -> M:
    """Loads a checkpoint into the model, in place, and sets eval mode.

    Paths, shapes and dtypes are checked first, and on any error the model is left as it was.

    Args:
        model: the model to fill, which may come from `nnx.eval_shape`. Its arrays keep their sharding.
        ckpt_dir: a folder of runs, one run's folder, one checkpoint, a safetensors file or its index, or a plain orbax
            save of an NNX state. From a folder of runs, it loads the newest run that has the checkpoint, and prints
            which. None loads nothing, with a warning.
        which: "best", "last" (the highest step on disk) or a step.
        only: an NNX filter that picks what to load. The names that it leaves out are printed.
        missing_ok: whether to return the model unchanged if there is no checkpoint. A checkpoint that cannot be read is
            still an error.
        rename: maps saved names to the model's names, which have dots between their parts. It is a function of a saved
            name, or a dict whose keys are saved names or their leading parts. In place of a new name, it may give None
            to skip the array, `(name, function)` to convert it, or a list to load it into several places. PyTorch's
            names and layouts within a layer need no renaming.

    Returns:
        The same model.

    >>> from nnxfit import load_ckpt, save_ckpt
    >>> saved = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    >>> save_ckpt(nnx.Dict(fc=saved), "model.safetensors")
    >>> model = nnx.Dict(head=nnx.Linear(2, 2, rngs=nnx.Rngs(1)))
    >>> np.array_equal(load_ckpt(model, "model.safetensors", rename={"fc": "head"}).head.kernel, saved.kernel)
    True
    """
    checks.model(model, "load_ckpt(model, ckpt_dir)")
    if ckpt_dir is None:
        warnings.warn(
            "load_ckpt got None for ckpt_dir and loads nothing, so the model stays as it is. A run with "
            "ckpt_dir=None saves no checkpoint.",
            stacklevel=2,
        )
        return model
    if which not in ("best", "last"):
        if isinstance(which, str):
            raise ValueError(f"which must be 'best', 'last' or a step, got {which!r}.")
        which = checks.whole("which", which, 0)
    path = files.as_path("ckpt_dir", ckpt_dir)
    if path.name and not files.in_bucket(path):  # in a bucket, an interrupted save leaves the old checkpoint readable
        with suppress(OSError):  # the folder may be read-only, or its writer may be doing the same
            writer.recover(path)
    folder = path if tensor_files.is_named(path) and files.is_file(path) else find(path, which)
    if folder is None:
        if not missing_ok or files.is_file(path):
            raise FileNotFoundError(_missing(path, which))
        if not find(path, "last") and passed_over(path):
            warnings.warn(f"{_missing(path, which)} The model stays as it is.", stacklevel=2)
        return model
    left_out = fill(model, folder, only, rename)
    graph.set_mode(model, training=False)
    if folder != path and not files.is_file(path / runs.RECORD):
        _say(f"Loaded {text.short_path(folder)}")
    if left_out:
        _say(f"Left out of the load: {text.some(left_out, 12)}")
    return model


def fill(model: nnx.Module, folder: Path, only: nnx.filterlib.Filter = ..., rename: Rename | None = None) -> list[str]:
    """Loads what `only` picks, and returns the names of what `only` left out."""
    if files.in_bucket(folder) and files.is_dir(folder) and not _is_ours(folder):
        with buckets.downloaded(folder) as copy:  # orbax cannot read every kind of bucket
            return fill(model, copy, only, rename)
    state = Graph(without_intermediates(model))
    picked = partial.pick(state, only)
    saved, stored_as = _open(folder, state)
    about = {} if isinstance(saved, storage.OrbaxFolder) else saved.about
    ported = None
    if rename is not None or (isinstance(saved, tensor_files.SavedFile) and not about):
        ported = Ported(saved, stored_as, rename, model, state)
        stored_as = {path: path for path in ported.types}
    source = ported or saved
    types = {path: source.types[stored] for path, stored in stored_as.items()}
    unsaved = partial.left_out(about)
    if only is ... or any(state.paths[i] in types for i in picked):
        picked = [i for i in picked if state.paths[i] in types or state.paths[i] not in unsaved]
    picked = [i for i in picked if state.paths[i] in types or not partial.is_optional(state.paths[i])]
    types = {path: kind for path, kind in types.items() if not partial.is_optional(path) or path in state.paths}
    if ported or not about:  # people often save their states without the random streams
        streams = set(state.select(nnx.RngState))
        picked = [i for i in picked if i not in streams or state.paths[i] in types]

    wanted = {state.paths[i]: type_of(state.arrays[i]) for i in picked}
    # JAX would narrow these, so they are read into NumPy. They fit a model that has either width.
    wide = {i for i in picked if state.paths[i] in types and tensor_files.is_wide(types[state.paths[i]][1])}
    stay_wide = {i for i in wide if about or tensor_files.is_wide(_as_array(state.arrays[i]).dtype)}
    types |= {state.paths[i]: type_of(jax.ShapeDtypeStruct(*types[state.paths[i]])) for i in stay_wide}
    compared = types if only is ... else {path: types[path] for path in wanted.keys() & types.keys()}
    exact = {state.paths[i] for i in state.select(nnx.Param)}
    if found := differences(compared, wanted, exact):
        if any(path[-1:] == ("lora_a",) for path in compared) and not state.select(nnx.LoRAParam):
            raise ValueError(f"{text.short_path(folder)} holds LoRA adapters, and this model has none. Call add_lora.")
        raise ValueError(
            f"Checkpoint {text.short_path(folder)} does not fit this model: {text.some(found, 200, '; ')}. Build "
            "the model as it was saved, map its names with rename=, or load the rest with a filter, such as "
            "only=nnx.Not(nnx.PathContains('head'))."
        )
    for i in set(range(len(state.paths))) - set(picked):
        if isinstance(state.arrays[i], jax.ShapeDtypeStruct):
            raise ValueError(
                f"{name_of(state.paths[i])} would stay without values: it is abstract and is not loaded. Build the "
                "model without nnx.eval_shape."
            )

    shardings = {stored_as[state.paths[i]]: None if i in wide else _sharding_of(state.arrays[i]) for i in picked}
    loaded: Loaded = {}
    if all(sharding.is_fully_addressable for sharding in filter(None, shardings.values())):
        loaded = source.read(shardings)
    else:  # each process reads other chunks, and a damaged one must stop them all
        cluster.together(lambda: loaded.update(source.read(shardings)))
    changes = {i: loaded[stored_as[state.paths[i]]] for i in picked}
    for i, array in changes.items():
        if i not in wide:
            changes[i] = jax.numpy.asarray(array)
        elif (sharding := _sharding_of(state.arrays[i])) or i not in stay_wide:
            narrow = tensor_files.cast(np.asarray(array), type_of(array)[1], name_of(state.paths[i]))
            changes[i] = tensor_files.placed(narrow, sharding)
    partial.warn_of_changes(state, changes, about, text.short_path(folder))
    state.write(model, graph.replaced(state.arrays, changes))
    if only is ...:
        names.give_to(model, classes=about.get("classes"), columns=about.get("columns"))
    if ported and (transposed := wanted.keys() & ported.transposed):
        _say(f"Transposed {text.counted(len(transposed), 'kernel')} from PyTorch's layout")
    others = (path for path in dict.fromkeys([*state.paths, *types]) if path not in wanted and path not in unsaved)
    return [name_of(path) for path in others if not partial.is_optional(path)]


def type_of(array: Leaf) -> tuple[Shape, np.dtype]:
    """The shape and dtype that the array has on a device."""
    array = _as_array(array)
    return tuple(array.shape), np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))


def differences(saved: Types, ours: Types, exact: set[graph.KeyPath]) -> list[str]:
    """How saved arrays differ from ours. Those not in `exact` may have been widened by training."""
    found = []
    for path in ours | saved:
        if path not in ours or path not in saved:
            found.append(f"{name_of(path)} is only in the {'model' if path in ours else 'checkpoint'}")
            continue
        (saved_shape, saved_dtype), (shape, dtype) = saved[path], ours[path]
        if saved_shape != shape:
            found.append(f"{name_of(path)} is {saved_shape} in the checkpoint and {shape} in the model")
        elif saved_dtype != dtype and (path in exact or jax.numpy.promote_types(saved_dtype, dtype) != saved_dtype):
            found.append(f"{name_of(path)} is {saved_dtype} in the checkpoint and {dtype} in the model")
    return found


def _open(
    folder: Path, state: Graph
) -> tuple[format.SavedCheckpoint | tensor_files.SavedFile | storage.OrbaxFolder, dict[graph.KeyPath, graph.KeyPath]]:
    """A reader, and the stored path of each of the saved model's arrays."""
    if files.is_file(folder):
        file = tensor_files.SavedFile(folder)
        return file, {path: path for path in file.types}
    if _is_ours(folder):
        ours = format.SavedCheckpoint(folder)
        if ours.has_optimizer:
            return ours, {path[1:]: path for path in ours.types if path[0] == "model"}
        return ours, {path: path for path in ours.types}
    unboxed = dict(zip(state.boxed_paths, state.paths, strict=True))  # a saved nnx.State has a level "value"
    plain = storage.OrbaxFolder(folder) if runs.holds_a_tree(folder) else _item(folder, {*unboxed, *state.paths})
    return plain, {unboxed.get(path, path): path for path in plain.types}


def _is_ours(folder: Path) -> bool:
    return files.is_file(folder / MANIFEST) or files.is_file(folder.parent / runs.RECORD)


def _item(step: Path, paths: set[graph.KeyPath]) -> storage.OrbaxFolder:
    """The model's tree, among the named items of a step that orbax saved."""
    items = {item.name: storage.OrbaxFolder(item) for item in sorted(step.iterdir()) if runs.holds_a_tree(item)}
    if not items:
        raise DamagedError(f"Checkpoint {step} is damaged or holds no arrays: orbax's _METADATA is missing.")
    fitting = ["default"] if "default" in items else [n for n, item in items.items() if paths & item.types.keys()]
    if len(items) > 1 and len(fitting) != 1:
        raise ValueError(
            f"Checkpoint {step} holds the items {text.some(items)}, and {len(fitting)} of them have this model's "
            f"arrays. Pass the folder of one, such as {step / next(iter(fitting or items))}."
        )
    name = next(iter(fitting or items))
    if len(items) > 1:
        _say(f"Taking the item {name} from {text.some(items)}")
    return items[name]


def _sharding_of(array: Leaf) -> Sharding | None:
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return sharding if getattr(array, "committed", False) else None
    mesh = sharding.mesh if isinstance(sharding.mesh, Mesh) else devices.ambient_mesh()
    return None if mesh is None else NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)


def _as_array(value: Leaf) -> Leaf:
    """A Python number gets JAX's type for it, unless it is an integer that is too large for that."""
    if isinstance(value, np.ndarray):
        return value.astype(value.dtype.newbyteorder("="), copy=False)
    if hasattr(value, "dtype"):
        return value
    with suppress(OverflowError):
        return np.asarray(value, jax.numpy.result_type(value))
    return np.asarray(value, np.int64)


def _missing(path: Path, which: str | int) -> str:
    if not (files.is_dir(path) or files.is_file(path)):
        return f"No checkpoint at {path}: the path does not exist. Check it, or pass missing_ok=True."
    if files.is_file(path):
        return f"No checkpoint at {path}: it is a file, and a checkpoint is a folder or a .safetensors file."
    if found := sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors")):
        return f"No checkpoint at {path} itself. Pass a file in it: {text.some(map(text.short_path, found))}."
    if not find(path, "last") and (below := passed_over(path)):
        return f"No checkpoint at {path} itself. Pass one of those below it: {text.some(map(text.short_path, below))}."
    hint = "which='last' loads the newest that there is" if find(path, "last") else "train with this ckpt_dir first"
    return f"No checkpoint at {path} for which={which!r}: {hint}."


def _say(message: str) -> None:
    if cluster.leads():
        print(message)
