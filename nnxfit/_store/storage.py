"""Arrays in and out of an orbax directory on the local disk. orbax is imported on first use, because that is slow."""

import collections
import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import unquote

import jax
import numpy as np
from jax.sharding import Sharding

from nnxfit._base import files, graph
from nnxfit._base.files import DamagedError
from nnxfit._base.graph import KeyPath, Loaded, Types, Wanted
from nnxfit._compat import orbax_files
from nnxfit._store.shards import Chunk, Shards, uncached
from nnxfit._types import PyTree

if TYPE_CHECKING:
    from orbax.checkpoint import PyTreeCheckpointHandler, RestoreArgs

T = TypeVar("T")

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "\\": "%5C", ".": "%2E"})  # orbax splits keys at these
_MIN_BYTES_PER_READ = 16 * 2**20
_MAX_FOLDER_NAME_BYTES = 240
# What a disk or a bucket's URL cannot hold, and the names of the checkpoint's other files.
_NOT_FOR_A_FOLDER = re.compile(
    r"[\x00-\x1f?]|::|^(\.*|_(CHECKPOINT_)?METADATA|_sharding|commit_success\.txt|nnxfit\.json|metrics\.jsonl)$"
)


def check_path(folder: Path) -> None:
    if os.sep == "/" and "\\" in str(folder):
        raise ValueError(
            f"orbax takes the backslash in {folder} for a slash. Keep checkpoints under a path without one."
        )


def stored_keys(paths: Iterable[KeyPath]) -> dict[KeyPath, KeyPath]:
    """Each array's keys in orbax's tree. Joined by dots, they name its folder, so some need a made-up name."""
    keys = {path: tuple(key.translate(_ESCAPES) for key in path) for path in paths}
    alike = collections.Counter(".".join(each).casefold() for each in keys.values())  # as macOS and Windows see them
    for path, each in keys.items():
        name = ".".join(each)
        if _NOT_FOR_A_FOLDER.search(name) or alike[name.casefold()] > 1 or len(name.encode()) > _MAX_FOLDER_NAME_BYTES:
            keys[path] = ("%" + hashlib.sha256(name.encode()).hexdigest()[:32],)
    return keys


def write_arrays(folder: Path, arrays: Mapping[KeyPath, tuple[Shards, Iterable[Chunk]]]) -> None:
    """Writes these chunks of each array, under its stored keys. Process 0 also writes what describes them all."""
    import orbax.checkpoint as ocp
    from etils import epath

    from nnxfit._compat.orbax_chunks import Chunked, ChunkedHandler

    tree = {
        keys: Chunked(
            shape=shards.grid.shape,
            chunk_shape=shards.grid.chunk_shape,
            dtype=shards.dtype,
            parts=[(shards.grid.region(each), uncached(shards.chunks[each])) for each in chunks],
        )
        for keys, (shards, chunks) in arrays.items()
    }
    if jax.process_index() > 0:
        tree = {keys: array for keys, array in tree.items() if array.parts}
    if tree:
        kinds = ocp.type_handlers  # orbax warns of a registry that lacks jax.Array
        registry = kinds.create_type_handler_registry((Chunked, ChunkedHandler()), (jax.Array, kinds.ArrayHandler()))
        # A handler, not a Checkpointer: that would add a commit of its own, and note this machine's path in it.
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,  # with a file for each chunk, checkpoints can share a chunk, and readers fetch only theirs
            use_compression=False,  # which would hold a second copy of all the arrays
            type_handler_registry=registry,
        )
        with files.writing(folder):
            handler.save(epath.Path(folder), _nested(tree))
        if jax.process_index() == 0:
            orbax_files.mark_complete(folder)


def read_arrays(folder: Path, wanted: Wanted) -> Loaded:
    """Arrays that `write_arrays` wrote, by their stored keys. Only the files of this process's chunks must exist."""
    import orbax.checkpoint as ocp
    from etils import epath

    check_path(folder)
    how = {keys: _restore_args(sharding) for keys, sharding in wanted.items()}
    request = ocp.args.PyTreeRestore(_nested(dict.fromkeys(wanted, 0)), _nested(how), partial_restore=True)
    try:
        return graph.by_path(_reader().restore(epath.Path(folder), args=request))
    except Exception as error:
        raise _unreadable(folder, error) from error


def in_groups(wanted: Wanted, types: Types) -> Iterator[Wanted]:
    """Splits a read into groups of about a sixteenth, because orbax buffers all the files of one read."""
    sizes = {path: math.prod(types[path][0]) * types[path][1].itemsize for path in wanted}
    limit = max(sum(sizes.values()) // 16, _MIN_BYTES_PER_READ)
    group: dict[KeyPath, Sharding | None] = {}
    held = 0
    for path in sorted(wanted, key=lambda path: (-sizes[path], path)):  # the largest first, to limit peak memory
        if group and held + sizes[path] > limit:
            yield group
            group, held = {}, 0
        group[path], held = wanted[path], held + sizes[path]
    if group:
        yield group


class OrbaxFolder:
    """The arrays of any orbax directory. With `escaped`, it is a checkpoint of our format 1."""

    def __init__(self, folder: Path, *, escaped: bool = False) -> None:
        from etils import epath

        check_path(folder)
        if files.is_file(folder / orbax_files.TREE):
            files.require_within(folder / orbax_files.TREE, files.MAX_JSON_BYTES)
        self._folder, self._handler = epath.Path(folder), _reader()
        try:
            leaves, self._structure = jax.tree.flatten_with_path(self._handler.metadata(self._folder).tree)
            self._paths = [tuple(map(unquote if escaped else str, graph.path_of(keys))) for keys, _ in leaves]
            self.types: Types = {
                path: (tuple(leaf.shape), np.dtype(leaf.dtype))
                for path, (_, leaf) in zip(self._paths, leaves, strict=True)
                if getattr(leaf, "shape", None) is not None
            }
        except Exception as error:
            raise _unreadable(folder, error) from error

    def read(self, wanted: Wanted) -> Loaded:
        """Each wanted array with its sharding, of which each device reads only its part, or in NumPy."""
        try:
            groups = in_groups(wanted, self.types)
            return {path: array for group in groups for path, array in self._restore(group).items()}
        except Exception as error:
            raise _unreadable(Path(self._folder), error) from error

    def _restore(self, wanted: Wanted) -> Loaded:
        import orbax.checkpoint as ocp

        item = [0 if path in wanted else ocp.PLACEHOLDER for path in self._paths]
        how = [_restore_args(wanted.get(path)) for path in self._paths]
        request = ocp.args.PyTreeRestore(*(jax.tree.unflatten(self._structure, leaves) for leaves in (item, how)))
        pairs = zip(self._paths, jax.tree.leaves(self._handler.restore(self._folder, args=request)), strict=True)
        return {path: array for path, array in pairs if path in wanted}


def _restore_args(sharding: Sharding | None) -> "RestoreArgs":
    import orbax.checkpoint as ocp

    return ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(restore_type=np.ndarray)


def _unreadable(folder: Path, error: Exception) -> DamagedError:
    return DamagedError(f"Checkpoint {folder} is damaged: orbax cannot read it ({error!s:.200}).")


def _nested(leaves: Mapping[KeyPath, T]) -> PyTree:
    tree: PyTree = {}
    for (*parents, name), leaf in leaves.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = leaf
    return tree


def _reader() -> "PyTreeCheckpointHandler":
    import orbax.checkpoint as ocp

    me = jax.process_index()
    # It waits for no other process, so one process can read by itself.
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"nnxfit{me}"
    )
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
