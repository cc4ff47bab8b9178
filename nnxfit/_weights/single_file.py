"""A model's arrays in one safetensors file, each under its path with dots between the parts."""

import json
import zlib
from pathlib import Path
from urllib.parse import unquote

import jax
import numpy as np

from nnxfit._base import devices, files
from nnxfit._base.files import VERSION, DamagedError, require_version
from nnxfit._base.graph import KeyPath, Loaded, Types, Wanted
from nnxfit._types import Json
from nnxfit._weights import tensor_files

_ESCAPES = str.maketrans({"%": "%25", ".": "%2E"})


def is_named(path: Path) -> bool:
    return path.name.lower().endswith((tensor_files.SUFFIX, tensor_files.INDEX_SUFFIX))


def dotted(path: KeyPath) -> str:
    return ".".join(key.translate(_ESCAPES) for key in path)


def write(path: Path, arrays: dict[KeyPath, np.ndarray], about: dict[str, Json]) -> None:
    if path.name.lower().endswith(tensor_files.INDEX_SUFFIX):
        raise ValueError(f"save_ckpt writes one file, and no index. Pass a path that ends in {tensor_files.SUFFIX}.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a safetensors file cannot replace it. Pass a new name.")
    named = {dotted(path): array for path, array in arrays.items()}
    checksums = {name: _checksum(array) for name, array in named.items()}
    ours = files.format_json({"format": VERSION, **about, "crc32": checksums}, path.name)
    tensor_files.write(path, named, {"nnxfit": ours})


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.ravel().view(np.uint8).data)


class SavedFile:
    """Anyone's safetensors, opened for reading. `about` is empty unless nnxfit wrote it."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, tensor_files.TensorFiles(path)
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
        if name in self._checksums and self._checksums[name] != _checksum(array):
            raise DamagedError(f"{self._path} is damaged: {name!r} has changed since nnxfit saved it.")
        return array


def placed(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Waits for the copy, so that the host's array is freed before the next is read."""
    return jax.block_until_ready(devices.place([array], [sharding]) if sharding else devices.from_host([array]))[0]
