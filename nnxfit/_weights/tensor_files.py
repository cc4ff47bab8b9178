"""Safetensors files, alone or split over several by an index. A model's arrays are named by their dotted paths."""

import json
import os
import tempfile
import zlib
from pathlib import Path
from urllib.parse import unquote

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base import buckets, checks, devices, files, text
from nnxfit._base.files import VERSION, DamagedError, require_version
from nnxfit._base.graph import KeyPath, Loaded, Types, Wanted
from nnxfit._types import Json, Node, Shape

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_ESCAPES = str.maketrans({"%": "%25", ".": "%2E"})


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
            if not files.is_file(part):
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
    library = checks.import_extra("safetensors", extra="pretrained")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        local = path
        if files.in_bucket(path):
            buckets.download(path, local := Path(folder, path.name))
        try:
            return library.safe_open(local, "numpy", backend="pread")  # a mapped file would count as a second copy
        except library.SafetensorError as error:
            raise DamagedError(
                f"{path} is truncated or is not a safetensors file ({error}). Download or save it again."
            ) from None


def code_of(dtype: np.dtype, name: str) -> str:
    """The format's name for a dtype."""
    for code, known in _DTYPES.items():
        if known == dtype.name:
            return code
    raise ValueError(f"{name} is {dtype}, which a safetensors file cannot hold.")


def is_named(path: Path) -> bool:
    return path.name.lower().endswith((SUFFIX, INDEX_SUFFIX))


def dotted(path: KeyPath) -> str:
    return ".".join(key.translate(_ESCAPES) for key in path)


def write(path: Path, arrays: dict[KeyPath, np.ndarray], about: dict[str, Json]) -> None:
    """The file appears whole or not at all."""
    if path.name.lower().endswith(INDEX_SUFFIX):
        raise ValueError(f"save_ckpt writes one file, and no index. Pass a path that ends in {SUFFIX}.")
    # safetensors ignores strides.
    named = {dotted(keys): np.asarray(x, order="C") for keys, x in arrays.items()}
    if odd := [f"{name} is {x.dtype}" for name, x in named.items() if x.dtype.name not in _DTYPES.values()]:
        raise ValueError(f"Cannot write {path.name}: {text.some(odd)}. Save to a folder, which takes every dtype.")
    checksums = {name: checksum(array) for name, array in named.items()}
    metadata = {"nnxfit": files.format_json({"format": VERSION, **about, "crc32": checksums}, path.name)}
    library = checks.import_extra("safetensors.numpy", extra="pretrained")
    if files.in_bucket(path):
        files.write_atomically(path, library.save(named, metadata))
        return
    draft = files.draft_beside(path := path.resolve())
    try:
        draft.touch()
        mode = draft.stat().st_mode
        with files.writing(path):
            library.save_file(named, draft, metadata)
        draft.chmod(mode)  # safetensors makes a file that only its owner can read
        files.sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.ravel().view(np.uint8).data)


class SavedFile:
    """Anyone's safetensors, opened for reading. `about` is empty unless nnxfit wrote it."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, TensorFiles(path)
        self._names = {tuple(map(unquote, name.split("."))): name for name in self._file.types}
        self.types: Types = {path: self._file.types[name] for path, name in self._names.items()}
        self.from_pytorch = self._file.metadata.get("format") == "pt"
        self.about: dict[str, Json] = {}
        self._checksums: dict[str, int] = {}
        if "nnxfit" in self._file.metadata:
            try:
                self.about = dict(json.loads(self._file.metadata["nnxfit"]))
                self._checksums = dict(self.about.get("crc32", {}))
            except (ValueError, TypeError, RecursionError):
                raise DamagedError(f"{path} is damaged: nnxfit's metadata in it is not a JSON object.") from None
            require_version(self.about, path)

    def read(self, wanted: Wanted) -> Loaded:
        largest_first = sorted(wanted, key=lambda path: -np.prod(self.types[path][0]))  # to limit peak memory
        return {path: placed(self.array(path), wanted[path]) for path in largest_first}

    def array(self, path: KeyPath) -> np.ndarray:
        array = self._file.read(name := self._names[path])
        if name in self._checksums and self._checksums[name] != checksum(array):
            raise DamagedError(f"{self._path} is damaged: {name!r} has changed since nnxfit saved it.")
        return array


def is_wide(dtype: np.dtype) -> bool:
    """Whether JAX narrows this type, as it does those of 64 bits unless `jax_enable_x64` is set."""
    return jax.dtypes.canonicalize_dtype(dtype) != dtype


def cast(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Floats may be rounded, but an integer must keep its value."""
    converted = array.astype(dtype, copy=False)
    if converted is not array and array.dtype.kind in "iu" and not np.array_equal(converted, array):
        raise ValueError(
            f"{name} is {array.dtype} in the checkpoint, with values that the model's {dtype} cannot hold. Make it a "
            f"NumPy array of {array.dtype} in the model."
        )
    return converted


def placed(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> np.ndarray | jax.Array:
    """Waits for the copy, so that the host's array is freed before the next is read.

    Without a sharding, an array that JAX would narrow stays in NumPy.
    """
    if sharding is None and is_wide(array.dtype):
        return array
    return jax.block_until_ready(devices.place([array], [sharding]) if sharding else devices.from_host([array]))[0]
