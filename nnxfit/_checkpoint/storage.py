"""Arrays in and out of an orbax directory. orbax is imported on first use, because that is slow."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

import jax
import numpy as np
from jax.sharding import Sharding

from nnxfit._base import graph
from nnxfit._base.files import DamagedError

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", ".": "%2E"})  # orbax joins keys with these


def is_orbax(folder: Path) -> bool:
    return (folder / "_METADATA").is_file()


def write_arrays(folder: Path, arrays: dict[graph.Path, np.ndarray]) -> None:
    tree: dict[str, Any] = {}
    for path, array in arrays.items():
        *parents, name = (key.translate(_ESCAPES) for key in path)
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array
    if not tree:
        folder.mkdir()
        return
    # orbax finishes its OCDBT format by globbing. Under a path with "[" it finds nothing, reports success, and
    # leaves a checkpoint that cannot be read. Its format of one folder an array has no such step.
    _checkpointer(use_ocdbt="[" not in str(folder)).save(folder, tree)


class Reader:
    """The arrays of an orbax directory, ours or not."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._checkpointer = folder, _checkpointer()
        try:
            self._tree = self._checkpointer.metadata(folder).item_metadata.tree
            self.types = {
                _path(keys): (tuple(leaf.shape), np.dtype(leaf.dtype))
                for keys, leaf in jax.tree.leaves_with_path(self._tree)
                if getattr(leaf, "shape", None) is not None
            }
        except Exception as error:
            raise self._damaged(error) from error

    def read(self, wanted: dict[graph.Path, Sharding | None]) -> dict[graph.Path, Any]:
        """Each wanted array with its sharding, of which each device reads only its part, or in NumPy."""
        import orbax.checkpoint as ocp

        def how(keys: Any, _: Any) -> Any:
            sharding = wanted.get(_path(keys))
            return ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(restore_type=np.ndarray)

        item = jax.tree.map_with_path(lambda keys, _: 0 if _path(keys) in wanted else ocp.PLACEHOLDER, self._tree)
        request = ocp.args.PyTreeRestore(item, restore_args=jax.tree.map_with_path(how, self._tree))
        try:
            restored = self._checkpointer.restore(self._folder, args=request)
        except Exception as error:
            raise self._damaged(error) from error
        return {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(restored) if _path(keys) in wanted}

    def _damaged(self, error: Exception) -> DamagedError:
        return DamagedError(f"Checkpoint {self._folder} is damaged: orbax cannot read it ({error!s:.200}).")


def _checkpointer(**options: Any) -> Any:
    """A checkpointer that waits for no other process, so that a dead one cannot hang a write."""
    import orbax.checkpoint as ocp

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"nnxfit{me}"
    )
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, **options), multiprocessing_options=alone
    )


def _path(keys: Any) -> graph.Path:
    return tuple(map(unquote, graph.path_of(keys)))
