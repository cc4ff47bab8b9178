"""Arrays in and out of an orbax directory. orbax is imported on first use, because that is slow."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import jax
import numpy as np
from jax.sharding import Sharding

from nnxfit._base import graph
from nnxfit._base.files import DamagedError
from nnxfit._base.types import PyTree, Shape
from nnxfit._compat import orbax_files

if TYPE_CHECKING:
    from orbax.checkpoint import PyTreeCheckpointHandler

Types = dict[graph.KeyPath, tuple[Shape, np.dtype]]
Wanted = Mapping[graph.KeyPath, Sharding | None]
Loaded = dict[graph.KeyPath, np.ndarray | jax.Array]

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "\\": "%5C", ".": "%2E"})  # orbax splits keys at these
_MIN_BYTES_PER_READ = 16 * 2**20


def check_path(folder: Path) -> None:
    if os.sep == "/" and "\\" in str(folder):
        raise ValueError(
            f"orbax takes the backslash in {folder} for a slash. Keep checkpoints under a path without one."
        )


def write_arrays(folder: Path, arrays: dict[graph.KeyPath, np.ndarray]) -> None:
    """Writes straight from the arrays' memory, so they must not change until this returns."""
    from etils import epath

    folder.mkdir()
    if not arrays:
        return
    # orbax finishes its OCDBT format by globbing. Under a path with "[" it finds nothing, reports success, and
    # leaves a checkpoint that cannot be read. Its format of one folder an array has no such step.
    use_ocdbt = "[" not in str(folder)
    handler = _handler(use_ocdbt)
    handler.save(epath.Path(folder), _nested(arrays))
    if use_ocdbt:
        handler.finalize(epath.Path(folder))
    orbax_files.mark_complete(folder)


def require_readable(folder: Path, arrays: dict[graph.KeyPath, np.ndarray]) -> None:
    """Has orbax open what `write_arrays` wrote: every array, or in a small save, where that is slow, one."""
    import orbax.checkpoint as ocp
    from etils import epath

    if sum(array.nbytes for array in arrays.values()) > _MIN_BYTES_PER_READ:
        sound = Reader(folder, escaped=True).types == {path: (a.shape, a.dtype) for path, a in arrays.items()}
    else:
        path = min(arrays, key=lambda path: arrays[path].nbytes)
        request = ocp.args.PyTreeRestore(_nested({path: arrays[path]}), partial_restore=True)
        (found,) = jax.tree.leaves(_handler().restore(epath.Path(folder), args=request))
        sound = found is not arrays[path] and found.tobytes() == arrays[path].tobytes()
    if not sound:
        raise ValueError(f"orbax does not read back the arrays that it wrote to {folder}.")


class Reader:
    """The arrays of an orbax directory. With `escaped`, it is one that `write_arrays` wrote."""

    def __init__(self, folder: Path, *, escaped: bool = False) -> None:
        from etils import epath

        check_path(folder)
        self._folder, self._handler = epath.Path(folder), _handler()
        try:
            leaves, self._structure = jax.tree.flatten_with_path(self._handler.metadata(self._folder).tree)
            self._paths = [tuple(map(unquote if escaped else str, graph.path_of(keys))) for keys, _ in leaves]
            self.types: Types = {
                path: (tuple(leaf.shape), np.dtype(leaf.dtype))
                for path, (_, leaf) in zip(self._paths, leaves, strict=True)
                if getattr(leaf, "shape", None) is not None
            }
        except Exception as error:
            raise self._damaged(error) from error

    def read(self, wanted: Wanted) -> Loaded:
        """Each wanted array with its sharding, of which each device reads only its part, or in NumPy."""
        try:
            return {path: array for group in self._groups(wanted) for path, array in self._restore(group).items()}
        except Exception as error:
            raise self._damaged(error) from error

    def _groups(self, wanted: Wanted) -> Iterator[Wanted]:
        """orbax buffers the files of all the arrays that it reads at once, so it gets a sixteenth at a time."""
        sizes = {path: math.prod(self.types[path][0]) * self.types[path][1].itemsize for path in wanted}
        limit = max(sum(sizes.values()) // 16, _MIN_BYTES_PER_READ)
        group: dict[graph.KeyPath, Sharding | None] = {}
        held = 0
        for path in sorted(wanted, key=lambda path: (-sizes[path], path)):  # the largest while memory is emptiest
            if group and held + sizes[path] > limit:
                yield group
                group, held = {}, 0
            group[path], held = wanted[path], held + sizes[path]
        if group:
            yield group

    def _restore(self, wanted: Wanted) -> Loaded:
        import orbax.checkpoint as ocp

        item = [0 if path in wanted else ocp.PLACEHOLDER for path in self._paths]
        how = [
            ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(restore_type=np.ndarray)
            for sharding in map(wanted.get, self._paths)
        ]
        request = ocp.args.PyTreeRestore(*(jax.tree.unflatten(self._structure, leaves) for leaves in (item, how)))
        pairs = zip(self._paths, jax.tree.leaves(self._handler.restore(self._folder, args=request)), strict=True)
        return {path: array for path, array in pairs if path in wanted}

    def _damaged(self, error: Exception) -> DamagedError:
        return DamagedError(f"Checkpoint {self._folder} is damaged: orbax cannot read it ({error!s:.200}).")


def _nested(arrays: dict[graph.KeyPath, np.ndarray]) -> PyTree:
    tree: PyTree = {}
    for path, array in arrays.items():
        *parents, name = (key.translate(_ESCAPES) for key in path)
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array
    return tree


def _handler(use_ocdbt: bool = True) -> "PyTreeCheckpointHandler":
    """A handler, not a Checkpointer: that would add a commit of its own, and note this machine's path in it."""
    import orbax.checkpoint as ocp

    me, handlers = jax.process_index(), ocp.type_handlers
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=use_ocdbt,
        # Compressing and deep-copying would each hold a second copy of all the arrays.
        use_compression=False,
        type_handler_registry=handlers.create_type_handler_registry(
            *((kind, handlers.get_type_handler(kind)) for kind in handlers.supported_types() if kind is not np.ndarray),
            (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)),
        ),
        # It waits for no other process, so a dead one cannot hang a write.
        multiprocessing_options=ocp.options.MultiprocessingOptions(
            primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"nnxfit{me}"
        ),
    )
