"""A run's current arrays. The engine also keeps earlier ones of a small state: see `guard.py`."""

import sys
import warnings
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import devices
from nnxfit._base.graph import (
    Arrays,
    Graph,
    is_key,
    name_of,
    replaced,
    require_concrete,
    set_mode_for_now,
    without_sown,
)
from nnxfit._engine.layout import Layout
from nnxfit._types import Optimizers
from nnxfit.data._reader import wraps_around

_BYTES_COPIED_AT_ONCE = 2**26
# The Pythons on which the tests show that a count of references tells who holds an array. 3.14 borrows references.
COUNTS_ARE_TESTED = (
    sys.implementation.name == "cpython" and sys.version_info < (3, 14) and "t" not in getattr(sys, "abiflags", "")
)


class TrainState:
    """The arrays of the model and the optimizer, which the user's own objects hold too.

    A step overwrites the buffers of the arrays that it changes. The user may hold any array that their code has
    seen, so such an array is first swapped for a copy. The original is then freed, unless they do hold it.

    Attributes:
        graph: the structure of `(model, optimizer)` in train mode, without arrays.
    """

    def __init__(
        self, model: nnx.Module, optimizer: Optimizers, set_mode: Callable[[nnx.Module], None], layout: Layout
    ) -> None:
        self.model, self.optimizer, self._set_mode, self._layout = model, optimizer, set_mode, layout
        self.graph, self.arrays = self._read()
        as_given = Graph((model, optimizer))
        self._structure_as_given, self._variables = as_given.structure, self._find_variables(as_given)
        self._private: set[int] = set()  # the positions of the arrays that have not been handed to the user's code

    def make_private(self, positions: Iterable[int]) -> None:
        """Gives these arrays buffers that a step may overwrite. Only a few exist twice at a time."""
        waiting = [i for i in positions if i not in self._private or self._is_held(i)]
        while waiting:
            group, size = [], 0
            while waiting and size < _BYTES_COPIED_AT_ONCE:
                group.append(waiting.pop())
                size += self.arrays[group[-1]].nbytes
            shardings = [self.arrays[i].sharding for i in group]
            copies = jax.block_until_ready(devices.place([self.arrays[i] for i in group], shardings, copy=True))
            self.update(dict(zip(group, copies, strict=True)))

    def update(self, changes: dict[int, jax.Array]) -> None:
        """Takes new arrays, which nothing else holds. The user's Variables get them too."""
        self._private.update(changes)
        for i, array in changes.items():
            self.arrays[i] = array
            if i in self._variables:
                self._variables[i].set_raw_value(array)

    def hand_over(self) -> Arrays:
        """Brings all of the user's objects up to date, in a form that their code can mix with its own arrays."""
        self.graph.write((self.model, self.optimizer), given := self._layout.for_user(self.arrays))
        self._private.clear()  # their code may also make other arrays that share these buffers
        return list(given)

    def lend(self, use: Callable[[], object]) -> None:
        """Calls `use` with the user's objects up to date, and then goes on from whatever it has made of them.

        The model is in eval mode meanwhile, so that calling it disturbs neither statistics nor random streams.
        """
        given = self.hand_over()
        restore_mode = set_mode_for_now(self.model, training=False)
        try:
            use()
        finally:
            restore_mode()
            as_given = Graph((self.model, self.optimizer))
            if as_given.structure == self._structure_as_given and len(as_given.arrays) == len(self.arrays):
                # The others stay the very same objects, which is how a save knows that they are frozen.
                new = {i: array for i, array in enumerate(as_given.arrays) if array is not given[i]}
                shardings = self._layout.shardings(as_given, trains=True) if new else []
                placed = devices.place(list(new.values()), [shardings[i] for i in new])
                self.arrays = replaced(self.arrays, dict(zip(new, placed, strict=True)))
            else:
                graph, self.arrays = self._read()
                self.graph = self.graph if graph.structure == self.graph.structure else graph
            self._structure_as_given, self._variables = as_given.structure, self._find_variables(as_given)

    def is_intact(self) -> bool:
        """False once a step has failed on the device, and taken its buffers with it."""
        try:
            jax.block_until_ready(self.arrays)
        except (RuntimeError, ValueError):
            return False
        return True

    def _is_held(self, position: int) -> bool:
        """A loader can take an array from the model at any time. Copying after each of its batches would be slow."""
        if not COUNTS_ARE_TESTED:
            return True
        unheld = [object()]
        return sys.getrefcount(self.arrays[position]) > sys.getrefcount(unheld[0]) + (position in self._variables)

    def _read(self) -> tuple[Graph, Arrays]:
        objects = without_sown((self.model, self.optimizer))
        self._set_mode(objects[0])
        graph = Graph(objects)
        require_concrete(graph)
        _warn_of_wrapping(graph)
        return graph.without_arrays(), devices.place(graph.arrays, self._layout.shardings(graph, trains=True))

    def _find_variables(self, as_given: Graph) -> dict[int, nnx.Variable]:
        """The user's Variables that hold a plain array, by its position. The rest wait for `hand_over`."""
        found = as_given.variables()
        held = {i: found[path] for i, path in enumerate(self.graph.paths) if path in found}
        return {i: variable for i, variable in held.items() if not is_key(variable.get_raw_value())}


def _warn_of_wrapping(graph: Graph) -> None:
    for path, array in zip(graph.paths, graph.arrays, strict=True):
        if isinstance(array, np.ndarray | np.generic) and (
            value := wraps_around(np.asarray(array), jnp.result_type(array))
        ):
            warnings.warn(
                f"{name_of(path[1:])} holds the integer {value}, which does not fit in 32 bits and wraps around on the "
                "device. Keep it outside the model, or turn on jax_enable_x64.",
                stacklevel=1,
            )
