"""A language model's loss, from a part of its logits at a time.

The logits of a batch are often its largest array, and many of its positions have no label. So each row's labelled
positions are moved to its front, the rows are cut into parts, and a part with no label is skipped.
An accelerator skips none, since it would have to ask the host at each part which way to go.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.custom_derivatives import SymbolicZero

from nnxfit._base.graph import Arrays, replaced
from nnxfit._base.task import PADDING, ignored_by
from nnxfit._steps import classes
from nnxfit._steps.readings import Mean
from nnxfit._types import PyTree

F = TypeVar("F", bound=Callable[..., PyTree])

_LEAST_PARTS = 8
_LEAST_TOKENS = 128  # in a part. Each part reads all of the head's weights, which outweighs the work on fewer tokens.
_MOST_LOGITS = {"cpu": 2**23, "accelerator": 2**27}  # in a part, for each device


class DeferredLogits(NamedTuple):
    """`head(features, part)` gives the logits of any positions. `part` is a number for its random keys."""

    features: jax.Array
    head: jax.tree_util.Partial


class _Parts(NamedTuple):
    """Arrays shaped (parts, batch, positions in a part, ...)."""

    number: jax.Array
    features: jax.Array
    labels: jax.Array
    weights: jax.Array


def deferring(without_head: Callable[..., DeferredLogits | None]) -> Callable[[F], F]:
    """Marks a model's `__call__`. A subclass with a `__call__` of its own does not inherit the mark."""

    def mark(call: F) -> F:
        vars(call)["without_head"] = without_head
        return call

    return mark


def deferred_logits(model: nnx.Module, inputs: dict[str, PyTree]) -> DeferredLogits | None:
    without_head = getattr(type(model).__call__, "without_head", None)
    return without_head and without_head(model, **inputs)


def loss(logits: DeferredLogits, labels: jax.Array, weights: jax.Array | None, vocabulary: int) -> Mean:
    parts = _in_parts(logits, labels, weights, vocabulary)
    arrays, structure = jax.tree.flatten(logits.head)
    return Mean(_total_loss(structure, arrays, parts), parts.weights.sum())


def scores(logits: DeferredLogits, labels: jax.Array, weights: jax.Array | None, vocabulary: int) -> tuple[Mean, Mean]:
    """The loss and the accuracy."""

    def of_part(part: _Parts) -> tuple[jax.Array, Mean]:
        outputs = logits.head(part.features, part.number)
        return _loss_of(outputs, part), classes.accuracy(outputs, part.labels, "index", part.weights)

    parts = _in_parts(logits, labels, weights, vocabulary)
    total, accuracy = jax.tree.map(jnp.sum, jax.lax.map(partial(_unless_empty, of_part), parts))
    return Mean(total, parts.weights.sum()), accuracy


def _in_parts(logits: DeferredLogits, labels: jax.Array, weights: jax.Array | None, vocabulary: int) -> _Parts:
    """Rows stay rows, so that on a mesh each device keeps its own."""
    rows, length = logits.features.shape[:2]
    labels = labels.reshape(rows, length).astype(jnp.int32)
    kept = classes.is_kept(labels, "index", ignored_by(classes.convention.value.declared))
    weights = kept * (jnp.float32(1) if weights is None else classes.spread(weights, kept.shape))
    most = _MOST_LOGITS["cpu" if _on_cpu() else "accelerator"] * max(jax.sharding.get_abstract_mesh().size, 1)
    tokens = max(min(rows * length // _LEAST_PARTS, most // vocabulary), _LEAST_TOKENS)
    count = min(max(math.ceil(rows * length / tokens), 2), length)
    size = math.ceil(length / count)
    order = jnp.argsort(weights == 0, axis=1, stable=True) if _on_cpu() else None

    def cut(x: jax.Array, fill: int) -> jax.Array:
        if order is not None:
            x = jnp.take_along_axis(x, order.reshape(order.shape + (1,) * (x.ndim - 2)), 1, mode="promise_in_bounds")
        x = jnp.pad(x, [(0, 0), (0, count * size - length), *[(0, 0)] * (x.ndim - 2)], constant_values=fill)
        return x.reshape(rows, count, size, *x.shape[2:]).swapaxes(0, 1)

    return _Parts(jnp.arange(count), cut(logits.features, 0), cut(labels, PADDING), cut(weights, 0))


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _loss_of(logits: jax.Array, part: _Parts) -> jax.Array:
    return classes.weighted_mean(*classes.default_loss(logits, part.labels, "index"), part.weights).total


def _unless_empty(function: Callable[[_Parts], PyTree], part: _Parts) -> PyTree:
    def zeros(part: _Parts) -> PyTree:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, part))

    return jax.lax.cond(part.weights.any(), function, zeros, part) if _on_cpu() else function(part)


def _loss_of_part(structure: jax.tree_util.PyTreeDef, arrays: Arrays, part: _Parts) -> jax.Array:
    return _loss_of(jax.tree.unflatten(structure, arrays)(part.features, part.number), part)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total_loss(structure: jax.tree_util.PyTreeDef, arrays: Arrays, parts: _Parts) -> jax.Array:
    return jax.lax.map(partial(_unless_empty, partial(_loss_of_part, structure, arrays)), parts).sum()


@partial(_total_loss.defjvp, symbolic_zeros=True)
def _total_loss_jvp(structure: jax.tree_util.PyTreeDef, primals: PyTree, tangents: PyTree) -> PyTree:
    """Takes each part's gradient while its logits are at hand, so that they are neither kept nor computed again."""
    (arrays, parts), (d_arrays, d_parts) = primals, tangents
    trained = {i: arrays[i] for i, tangent in enumerate(d_arrays) if not isinstance(tangent, SymbolicZero)}

    def of_part(trained: dict[int, jax.Array], features: jax.Array, part: _Parts) -> jax.Array:
        return _loss_of_part(structure, replaced(arrays, trained), part._replace(features=features))

    def add(sums: PyTree, part: _Parts) -> tuple[PyTree, jax.Array]:
        value, (grads, d_features) = jax.value_and_grad(of_part, (0, 1))(trained, part.features, part)
        return jax.tree.map(jnp.add, sums, (value, grads)), d_features

    def step(sums: PyTree, part: _Parts) -> tuple[PyTree, jax.Array]:
        return jax.lax.cond(part.weights.any(), add, lambda sums, _: (sums, jnp.zeros_like(part.features)), sums, part)

    wide = jnp.promote_types(parts.features.dtype, jnp.float32)
    start = jax.tree.map(lambda x: jnp.zeros_like(x, wide), (0.0, trained))
    (total, grads), d_features = jax.lax.scan(step if _on_cpu() else add, start, parts)
    pairs = [(d_features, d_parts.features), *((grad, d_arrays[i]) for i, grad in grads.items())]
    changes = ((grad * tangent).sum() for grad, tangent in pairs if not isinstance(tangent, SymbolicZero))
    return total, sum(changes, jnp.zeros_like(total))
