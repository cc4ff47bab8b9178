"""Finding out what a loss does with labels. It is tried on made-up ones, so the data's order does not matter."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base.graph import types_of
from nnxfit._compiler import jaxprs, sharing
from nnxfit._engine import cache
from nnxfit._steps.classes import Form, Head
from nnxfit._steps.losses import LossFn
from nnxfit._steps.readings import scalar_loss
from nnxfit._types import PyTree
from nnxfit.data._fields import Batch, count_examples

_MOST_OUTPUTS = 2**22  # in one try, where an example has fewer
# With more classes than this, only the first ones, the last ones and the loss's own constants are tried.
_MOST_CLASSES = 4096
_CLASSES_AT_EACH_END = 256
_MOST_TRIED_ALONE = 64
_LABELS_FOR_WEIGHTS = 256


def compile_apart(fn: Callable[..., PyTree], *types: PyTree) -> tuple[Callable[..., PyTree], set[int]] | None:
    """`fn` as a program for one device, and its integer constants. None if it cannot be traced that way."""

    def nnxfit_probe(*arguments: PyTree) -> PyTree:
        return fn(*arguments)

    with jax.set_mesh(None), jax.disable_jit(False):
        try:
            traced = jax.jit(nnxfit_probe).trace(*types)
        except Exception:  # a real mistake in the user's code is raised when the step itself is traced
            return None
        if not jaxprs.are_known():
            executable, integers = traced.lower().compile(), set()
        else:
            key = (sharing.fingerprint(traced.jaxpr), jax.tree.structure((types, traced.out_info)))
            executable, integers = cache.compiled(key, traced.lower).result(), jaxprs.integers(traced.jaxpr)

    def run(*arguments: PyTree) -> PyTree:
        with jax.set_mesh(None), jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return jax.tree.map(np.asarray, executable(*arguments))

    return run, integers


def rows_to_try(outputs: jax.ShapeDtypeStruct) -> int:
    return min(outputs.shape[0], max(_MOST_OUTPUTS // math.prod(outputs.shape[1:]), 1))


class _Response(NamedTuple):
    """How the loss's gradient responds to each label in one trial."""

    counts: PyTree  # whether the gradient tells the classes apart
    favoured: PyTree  # whether it favours the label's own, if any
    strength: PyTree


class LossProbe:
    """Tries a loss on labels. A label is a class if the gradient favours its logit, and left out if it favours none.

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

        def gradient(values: jax.Array, spread: float) -> jax.Array:
            # Near 0.25, which is valid as a logit and as a probability, and is no loss's minimum.
            made_up = 0.25 + spread * jnp.sin(jnp.arange(math.prod(shape), dtype=jnp.float32) ** 1.5).reshape(shape)
            values = jax.nn.one_hot(values.astype(jnp.int32), shape[-1]) if form == "one-hot" else values
            given = values.astype(labels.dtype).reshape(self._labels.shape)
            return jnp.nan_to_num(jax.grad(lambda x: loss(x.astype(outputs.dtype), given))(made_up), nan=0)

        def respond(values: jax.Array) -> _Response:
            own = gradient(values, 0.01)
            if not self._by_class:
                return _Response(own != 0, own != 0, jnp.abs(own))
            # With equal outputs, a penalty that is blind to the label has the same gradient for every class.
            even = gradient(values, 0)
            # Terms that do not depend on the label, such as a teacher's, cancel in the difference.
            pulls = (own, own - gradient((values + 1) % shape[-1], 0.01))
            favoured = [(pull.argmin(-1) == values) & (pull.min(-1) < 0) for pull in pulls]
            counts = jnp.ptp(even, axis=-1) > 1e-4 * jnp.abs(even).max(-1)
            # Far from equal outputs too, where a label that the loss counts cannot be at its minimum by chance.
            strength = jnp.maximum(jnp.abs(own).sum(-1), jnp.abs(gradient(values, 3)).sum(-1))
            return _Response(counts, favoured[0] | favoured[1] | (own == 0).all(-1), strength)

        self._program = compile_apart(respond, jax.ShapeDtypeStruct(self._shape, np.float32))
        self._to_label: dict[float, _Response] = {}

    def left_out_classes(self) -> tuple[int, ...] | None:
        """The classes that the loss leaves out, or None if it was not seen to treat the labels as classes."""
        if not self.works:
            return None
        suspects, size = self._candidates(), math.prod(self._shape)
        first_round = True
        while suspects.size:
            tries = [np.resize(suspects[at : at + size], self._shape) for at in range(0, suspects.size, size)]
            counts, favoured, _ = map(np.stack, zip(*map(self._respond, tries), strict=True))
            if first_round and (not counts.any() or favoured[counts].mean() < 0.9):
                return None
            if not counts.any():
                break
            # A loss may also skip a label for its place, or because it keeps only the hardest. So try again.
            suspects, first_round = np.setdiff1d(suspects, np.stack(tries)[counts]), False
        return tuple(int(each) for each in suspects if suspects.size > _MOST_TRIED_ALONE or self.leaves_out(each))

    @property
    def works(self) -> bool:
        return self._program is not None and self._usual_strength() > 0

    def leaves_out(self, label: float) -> bool:
        """Whether a batch of this label alone gets no gradient, or only a small one that is blind to classes."""
        if not self.works:
            return False
        response = self._respond_to(label)
        return not response.counts.any() and response.strength.mean() < 0.05 * self._usual_strength()

    def _usual_strength(self) -> float:
        usual = {0, 1, self._classes - 1} if self._by_class else {0, 1}
        return max(float(self._respond_to(label).strength.mean()) for label in usual)

    def _respond_to(self, label: float) -> _Response:
        if label not in self._to_label:
            self._to_label[label] = self._respond(np.full(self._shape, label))
        return self._to_label[label]

    def _respond(self, values: np.ndarray) -> _Response:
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


def takes_probabilities(
    loss: Callable[[jax.Array, jax.Array], jax.Array], outputs: jax.ShapeDtypeStruct, labels: jax.ShapeDtypeStruct
) -> bool | None:
    """Whether a loss for labels of 0 and 1 takes probabilities or logits. None if it shows neither."""
    rows = rows_to_try(outputs)
    shape = (rows, *outputs.shape[1:])

    def value(no: jax.Array, yes: jax.Array) -> jax.Array:
        """The loss where each label of 0 has the output `no`, and each label of 1 the output `yes`."""
        true = sum(jnp.indices(shape, sparse=True)) % 2
        mixed = [true, 1 - true]  # both, since a batch may have a single label
        given = [(jnp.where(x, yes, no).astype(outputs.dtype), x.astype(labels.dtype)) for x in map(jnp.asarray, mixed)]
        return sum(loss(x, y.reshape(rows, *labels.shape[1:])) for x, y in given)  # type: ignore[return-value]

    if (program := compile_apart(value, *[jax.ShapeDtypeStruct((), np.float32)] * 2)) is None:
        return None
    points = ((0.01, 0.99), (0.01, 0.5), (0.99, 0.01), (-1, 0.99), (-16, 16), (-32, 32))
    right, unsure, wrong, below_zero, far, farther = (float(program[0](*map(np.float32, each))) for each in points)
    if not wrong > right:
        return None
    gain = right - below_zero  # a logit gains from falling below 0, up to a limit
    if 1e-5 < gain / (wrong - right) < 10 and not far - farther > gain / 2:
        return False
    return True if abs(right) < 0.1 * unsure else None  # true probabilities leave no loss


def is_mean(loss_fn: LossFn, outputs: PyTree, first: Batch, head: Head | None, *, by_label: bool = False) -> bool:
    """Whether weights of 1 leave the loss as it is, on made-up outputs and labels."""
    size, random = count_examples(first), np.random.default_rng(0)

    def resized(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        rows = max(min(_LABELS_FOR_WEIGHTS // math.prod(jax.tree.leaves(first.labels)[0].shape[1:]), 256), 2)
        return x.update(shape=(rows, *x.shape[1:])) if x.shape[:1] == (size,) else x

    def both(outputs: PyTree, labels: PyTree) -> jax.Array:
        ones = jnp.ones(labels.shape if by_label else resized(types_of(first.weights)).shape)
        results = (loss_fn(outputs, labels, jnp.int32(1)), loss_fn.weighted(outputs, labels, jnp.int32(1), ones))
        return jnp.stack([scalar_loss(loss) for loss, _ in results])

    def made_up_labels(kind: jax.ShapeDtypeStruct, given: np.ndarray) -> np.ndarray:
        if head and head.form == "index":
            return random.permutation(np.arange(kind.size) % head.classes).reshape(kind.shape).astype(kind.dtype)
        return np.resize(np.maximum(given, 0) if head else given, kind.shape).astype(kind.dtype)

    types = jax.tree.map(resized, (outputs, types_of(first.labels)))
    if (program := compile_apart(both, *types)) is None:
        return False
    labels = jax.tree.map(made_up_labels, types[1], first.labels)
    for low, high in ((0.05, 0.95), (-8, 8), (-1e4, 1e4)):  # as probabilities, as logits, and as wild guesses
        made_up = jax.tree.map(
            lambda t, low=low, high=high: random.uniform(low, high, t.shape).astype(t.dtype), types[0]
        )
        whole, weighted = program[0](made_up, labels)
        precise = all(kind.dtype.itemsize != 2 for kind in jax.tree.leaves(types))
        if np.isfinite(whole) and not np.isclose(whole, weighted, rtol=1e-4 if precise else 5e-2):
            return False
    return True
