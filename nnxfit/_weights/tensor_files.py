"""Named arrays in safetensors files, alone or split over several by an index."""

import importlib
import os
import shutil
import tempfile
from pathlib import Path
from types import ModuleType

import jax.numpy as jnp
import numpy as np

from nnxfit._base import files, text
from nnxfit._base.files import DamagedError
from nnxfit._types import Node, Shape

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def from_extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This needs {error.name}, from an extra: pip install 'nnxfit[pretrained]'.") from error


def write(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """The file appears whole or not at all."""
    if odd := [f"{name} is {a.dtype}" for name, a in arrays.items() if a.dtype.name not in _DTYPES.values()]:
        raise ValueError(f"Cannot write {path.name}: {text.some(odd)}. Save to a folder, which takes every dtype.")
    library = from_extra("safetensors.numpy")
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}  # safetensors ignores strides
    if files.in_bucket(path):
        files.write_atomically(path, library.save(arrays, metadata))
        return
    draft = files.draft_beside(path := path.resolve())
    try:
        draft.touch()
        mode = draft.stat().st_mode
        library.save_file(arrays, draft, metadata)
        draft.chmod(mode)  # safetensors makes a file that only its owner can read
        files.sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def parts(index: Path) -> list[str]:
    """The names of the files that an index lists."""
    places = files.read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise DamagedError(f"{index} is not an index of weights: it has no weight_map.")
    for name in places.values():
        if not isinstance(name, str) or not name.endswith(SUFFIX) or set(name) & set("/\\:\0"):
            raise DamagedError(f"{index} names {name!r:.200}, and may name only {SUFFIX} files in its own folder.")
    return sorted(set(places.values()))


class TensorFiles:
    """A safetensors file, or those of an index, opened for reading one array at a time."""

    def __init__(self, path: Path) -> None:
        self.types: dict[str, tuple[Shape, np.dtype]] = {}
        self.metadata: dict[str, str] = {}
        self._holders: dict[str, tuple[Path, Node]] = {}
        for part in [path.parent / name for name in parts(path)] if path.name.endswith(INDEX_SUFFIX) else [path]:
            if not part.is_file():
                raise FileNotFoundError(f"{part} is missing, and {path.name} lists it.")
            file = _open(part)
            self.metadata |= file.metadata() or {}
            for name in file.offset_keys():
                array = file.get_slice(name)
                if name in self.types:
                    raise DamagedError(f"{name!r} is in both {self._holders[name][0]} and {part.name}.")
                if array.get_dtype() not in _DTYPES:
                    raise ValueError(f"{name!r} in {part} is {array.get_dtype()}. Quantised weights cannot be read.")
                self.types[name] = tuple(array.get_shape()), jnp.dtype(_DTYPES[array.get_dtype()])
                self._holders[name] = part, file

    def read(self, name: str) -> np.ndarray:
        return self._holders[name][1].get_tensor(name)


def _open(path: Path) -> Node:
    library = from_extra("safetensors")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        local = path
        if files.in_bucket(path):
            with path.open("rb") as source, (local := Path(folder, path.name)).open("wb") as copy:
                shutil.copyfileobj(source, copy)
        try:
            return library.safe_open(local, "numpy", backend="pread")  # a mapped file would count as a second copy
        except library.SafetensorError as error:
            raise DamagedError(
                f"{path} is truncated or is not a safetensors file ({error}). Download or save it again."
            ) from None
