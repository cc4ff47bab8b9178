"""Writing a folder of safetensors files and settings, as Transformers and PEFT lay it out.

All files are first written to a hidden draft. Renaming the draft commits the save, and its files are then moved out.
If a kill interrupts that, the next save or load finishes it.
"""

import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnxfit._base import cluster, files, text
from nnxfit._types import Shape
from nnxfit._weights import tensor_files
from nnxfit._weights.tensor_files import INDEX_SUFFIX, SUFFIX

SHARD_BYTES = 4 * 10**9

_COMMITTED, _HAS_SHARDS = ".nnxfit-save", "has-shards"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors")
_WHOLE, _INDEX = "model" + SUFFIX, "model" + INDEX_SUFFIX


class Pending(NamedTuple):
    """An array that is fetched only when it is written. All processes call `read`."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @staticmethod
    def of(array: np.ndarray) -> "Pending":
        return Pending(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def save(
    folder: Path,
    stem: str,
    arrays: Mapping[str, Pending],
    metadata: Mapping[str, str],
    settings: Mapping[str, str],
    most_bytes: float | None = None,
) -> None:
    """`settings` are text files by name. Only an array that is larger than a shard makes a larger file."""
    draft, shards = files.draft_beside(folder / _COMMITTED), _shards(arrays, most_bytes or SHARD_BYTES)

    def begin() -> list[str]:
        files.require_writable(folder, "Pass a writable folder.")
        finish(folder)
        files.delete_drafts(folder / _COMMITTED)
        draft.mkdir()
        if len(shards) == 1:
            return [stem + SUFFIX]
        # New names leave the earlier model whole until its index is replaced.
        usual = (f"{stem}-{i + 1:05}-of-{len(shards):05}" for i in range(len(shards)))
        taken = {name.removesuffix(SUFFIX) for name in files.names_in(folder)}
        return [text.unique(name, taken, "{}-{}".format) + SUFFIX for name in usual]

    def commit() -> None:
        for name, content in settings.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(content, encoding="utf-8")
        if len(shards) > 1:
            places = {array: name for name, shard in zip(names, shards, strict=True) for array in shard}
            index = {"metadata": {"total_size": sum(each.nbytes for each in arrays.values())}, "weight_map": places}
            (draft / (stem + INDEX_SUFFIX)).write_text(json.dumps(index, indent=2) + "\n")
            (draft / _HAS_SHARDS).touch()
        for path in (*draft.rglob("*"), draft):
            files.sync(path)
        draft.rename(folder / _COMMITTED)
        finish(folder)

    try:
        names = cluster.on_leader(begin)
        for name, shard in zip(names, shards, strict=True):
            _write(draft / name, shard, metadata)
        cluster.on_leader(commit)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _shards(arrays: Mapping[str, Pending], most_bytes: float) -> list[dict[str, Pending]]:
    shards, size = [dict[str, Pending]()], 0
    for name, array in arrays.items():
        if shards[-1] and size + array.nbytes > most_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = array
        size += array.nbytes
    return shards


def _write(path: Path, arrays: Mapping[str, Pending], metadata: Mapping[str, str]) -> None:
    """The safetensors library takes all of a file's arrays at once, and this takes one at a time."""
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))  # so that each is aligned
    header, at = {"__metadata__": dict[str, object](format="pt", **metadata)}, 0
    for name, each in arrays.items():
        span = [at, at := at + each.nbytes]
        header[name] = {"dtype": tensor_files.code_of(each.dtype, name), "shape": each.shape, "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)

    def append(content: bytes | np.ndarray) -> None:
        with path.open("ab") as file:
            file.write(content if isinstance(content, bytes) else content.ravel().view(np.uint8).data)

    cluster.on_leader(lambda: append(len(encoded).to_bytes(8, "little") + encoded))
    for each in arrays.values():
        cluster.on_leader(partial(append, each.read()))


def finish(folder: Path) -> None:
    """Moves the files of a committed save into place, if there is one."""
    committed = folder / _COMMITTED
    if committed.is_symlink() or not committed.is_dir():
        return
    names = files.files_under(committed)
    configs = [name for name in names if name in ("config.json", "adapter_config.json")]
    # Another library must never find new weights with an old config that they seem to fit.
    for name in configs:
        with suppress(FileNotFoundError):
            if (folder / name).read_bytes() != (committed / name).read_bytes():
                (folder / name).unlink()
    for name in sorted(set(names) - {*configs, _HAS_SHARDS}, key=lambda name: not _SHARD.fullmatch(name)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (committed / name).replace(folder / name)
    if "config.json" in configs:
        wanted = [_INDEX, *tensor_files.parts(folder / _INDEX)] if _HAS_SHARDS in names else [_WHOLE]
        for name in sorted(set(files.names_in(folder)) - set(wanted), key=lambda name: bool(_SHARD.fullmatch(name))):
            if name in (_WHOLE, _INDEX) or _SHARD.fullmatch(name):
                (folder / name).unlink()
    for name in configs:
        (committed / name).replace(folder / name)
    shutil.rmtree(committed)
    files.sync(folder)
