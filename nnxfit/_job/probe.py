"""Learning what a loss does with labels, by trying it on made-up ones. The data's order has no say in that."""

import math
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base import jaxprs
from nnxfit._base.types import PyTree
from nnxfit._engine import cache as programs
from nnxfit._steps.classes import Form

_MOST_OUTPUTS = 2**22  # in one try, where an example has fewer
# Of more classes, only those at both ends are tried, and those that the loss holds as constants.
_MOST_CLASSES = 4096
_CLASSES_AT_EACH_END = 256
_MOST_TRIED_ALONE = 64


def compile_apart(fn: Callable[..., PyTree], *types: PyTree) -> tuple[Callable[..., PyTree], set[int]] | None:
    """`fn` as a program for one device, and its integer constants. None if it cannot be traced that way."""
    with jax.set_mesh(None), jax.disable_jit(False):
        try:
            closed, results = jax.make_jaxpr(fn, return_shape=True)(*types)

            def nnxfit_probe(*arrays: jax.Array) -> list[jax.Array]:
                return jaxprs.call(closed, *arrays)

            key = ("probe", jaxprs.fingerprint(closed))
            executable = programs.compiled(key, lambda: jax.jit(nnxfit_probe).lower(*jax.tree.leaves(types))).result()
        except Exception:  # a real mistake in the user's code is raised when the step itself is traced
            return None

    def run(*arguments: PyTree) -> PyTree:
        with jax.set_mesh(None):
            arrays = executable(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), map(np.asarray, arrays))

    return run, jaxprs.integers(closed)


def rows_to_try(outputs: jax.ShapeDtypeStruct) -> int:
    return min(outputs.shape[0], max(_MOST_OUTPUTS // math.prod(outputs.shape[1:]), 1))


class LossProbe:
    """A label is left out if the loss has no gradient for it, and is a class if the gradient favours its logit.

    Args:
        loss: `loss(outputs, labels)` gives a scalar.
    """

    def __init__(
        self,
        loss: Callable[[jax.Array, jax.Array], jax.Array],
        outputs: jax.ShapeDtypeStruct,
        labels: jax.ShapeDtypeStruct,
        form: Form,
    ) -> None:
        rows = rows_to_try(outputs)
        shape, self._labels = (rows, *outputs.shape[1:]), labels.update(shape=(rows, *labels.shape[1:]))
        self._by_class = form in ("index", "one-hot")
        self._shape, self._classes = shape[:-1] if self._by_class else shape, shape[-1]

        def gradient(values: jax.Array) -> jax.Array:
            # Near 0.25, which is valid as a logit and as a probability, and is no loss's minimum.
            made_up = 0.25 + 0.01 * jnp.sin(jnp.arange(math.prod(shape), dtype=jnp.float32) ** 1.5).reshape(shape)
            values = jax.nn.one_hot(values.astype(jnp.int32), shape[-1]) if form == "one-hot" else values
            given = values.astype(labels.dtype).reshape(self._labels.shape)
            return jnp.nan_to_num(jax.grad(lambda x: loss(x.astype(outputs.dtype), given))(made_up), nan=0)

        def respond(values: jax.Array) -> tuple[jax.Array, jax.Array]:
            own = gradient(values)
            if not self._by_class:
                return own != 0, own != 0
            # Terms that do not depend on the label, such as a teacher's, cancel in the difference.
            pulls = (own, own - gradient((values + 1) % shape[-1]))
            favoured = [(pull.argmin(-1) == values) & (pull.min(-1) < 0) for pull in pulls]
            return (own != 0).any(-1), favoured[0] | favoured[1]

        self._program = compile_apart(respond, jax.ShapeDtypeStruct(self._shape, np.float32))
        self.leaves_out = cache(self._leaves_out)

    def left_out_classes(self) -> tuple[int, ...] | None:
        """The classes that the loss leaves out, or None if it does not take the labels for classes.

        A loss that cannot be tried, or that has no gradient at all, is taken to leave none out.
        """
        suspects, size = self._candidates(), math.prod(self._shape)
        first_round = True
        while suspects.size and self._program:
            tries = [np.resize(suspects[at : at + size], self._shape) for at in range(0, suspects.size, size)]
            heard, favoured = map(np.stack, zip(*map(self._respond, tries), strict=True))
            if not heard.any():
                break
            if first_round and favoured[heard].mean() < 0.9:
                return None
            # A loss may also skip a label for its place, or because it keeps only the hardest. So try again.
            suspects, first_round = np.setdiff1d(suspects, np.stack(tries)[heard]), False
        if first_round:
            return ()
        return tuple(int(each) for each in suspects if suspects.size > _MOST_TRIED_ALONE or self.leaves_out(each))

    @property
    def works(self) -> bool:
        return self._program is not None and not all(map(self.leaves_out, {0, 1, self._classes - 1}))

    def _leaves_out(self, label: float) -> bool:
        return self._program is not None and not self._respond(np.full(self._shape, label))[0].any()

    def _respond(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each label, whether the loss has a gradient for it, and whether that favours its class."""
        assert self._program is not None
        return self._program[0](values.astype(np.float32))

    def _candidates(self) -> np.ndarray:
        count, dtype = self._classes, self._labels.dtype
        if len(self._labels.shape) == len(self._shape) and dtype.kind in "biu":
            count = min(count, 2 if dtype.kind == "b" else int(np.iinfo(dtype).max) + 1)
        if count <= _MOST_CLASSES or not self._program:
            return np.arange(count)
        named = [value for value in self._program[1] if 0 <= value < count]
        return np.unique([*range(_CLASSES_AT_EACH_END), *range(count - _CLASSES_AT_EACH_END, count), *named])
