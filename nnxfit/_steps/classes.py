"""Classification: the forms that labels take, and their loss and accuracy."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnxfit._base.checks import brief
from nnxfit._steps.readings import Mean, widen
from nnxfit._types import PyTree, Shape

# The label of padding, as in PyTorch and Hugging Face.
PADDING = -100

# "tags" has the shape of "one-hot", and each of its columns is a yes or no of its own.
Form = Literal["index", "one-hot", "binary", "tags"]


@dataclass(frozen=True)
class Task:
    """What one array of labels means."""

    form: Form
    classes: int
    left_out: tuple[int, ...] = ()  # the classes that the user's loss leaves out
    may_be_padded: bool = True  # False where all labels were seen, and none is -100


class Compared(NamedTuple):
    """Class numbers, and which of them count. For tags, the last axis is the tags, and the classes are 0 and 1."""

    predicted: jax.Array
    true: jax.Array
    counted: jax.Array


# What a metric cannot see: (the classes that are left out, whether labels are tags). It is in JAX's cache keys.
_known = jax.make_user_context(default_value=((), False))


def applying(task: Task | None) -> AbstractContextManager[object]:
    """Within this, the class metrics that the user's code calls follow the task."""
    return _known((task.left_out, task.form == "tags") if task else ((), False))


def left_out() -> tuple[int, ...]:
    """The classes that the job's loss leaves out."""
    return _known.value[0]


def label_form(logits: Shape, labels: Shape) -> Form | None:
    """How labels of this shape go with logits of that shape, if they do."""
    if len(logits) == 1 or logits[-1:] == (1,):
        examples = logits[:-1] or logits
        return "binary" if labels in (examples, (*examples, 1)) else None
    if logits and labels in (logits[:-1], (*logits[:-1], 1)):
        return "index"
    return "one-hot" if logits and labels == logits else None


def require_form(logits: PyTree, labels: PyTree) -> Form:
    if not hasattr(logits, "shape") or not hasattr(labels, "shape"):
        raise TypeError(
            f"The default loss and accuracy need an array of logits for each array of labels, got {brief(logits)} and "
            f"{brief(labels)}. Give labels in the outputs' structure, or pass loss_fn= or eval_step=."
        )
    if form := label_form(logits.shape, labels.shape):
        return form
    raise ValueError(
        f"Labels of shape {labels.shape} do not go with logits of shape {logits.shape}. Expected class "
        f"numbers of shape {logits.shape[:-1] or logits.shape}, or one-hot rows with a column for each logit."
    )


def known_form(logits: PyTree, labels: PyTree) -> Form:
    """As `require_form`, and "tags" where the job has found that the labels are."""
    form = require_form(logits, labels)
    return "tags" if form == "one-hot" and _known.value[1] else form


def count_classes(logits: Shape) -> int:
    return max(logits[-1], 2) if len(logits) > 1 else 2


def spread(weights: jax.Array, shape: Shape) -> jax.Array:
    """Weights for the first axes of `shape`, as one for each value."""
    if not hasattr(weights, "shape"):
        raise TypeError(f"sample_weight must be one array, got {brief(weights)}.")
    axes = weights.shape
    while len(axes) > 1 and axes[-1] == 1:
        axes = axes[:-1]
    if axes != shape[: len(axes)]:
        raise ValueError(
            f"sample_weight has shape {weights.shape}, and must have a weight for each example or for each "
            f"label: shape {shape[:1]}" + (f" or {shape}." if len(shape) > 1 else ".")
        )
    return jnp.broadcast_to(widen(weights).reshape(axes + (1,) * (len(shape) - len(axes))), shape)


def weighted_mean(values: jax.Array, counted: jax.Array, weights: jax.Array | None) -> Mean:
    weight = counted if weights is None else counted * spread(weights, counted.shape)
    return Mean(jnp.where(weight != 0, widen(values) * weight, 0).sum(), widen(weight).sum())


@partial(jax.jit, static_argnums=2)  # so that JAX traces and differentiates it once for each shape, not for each run
def cross_entropy(logits: jax.Array, labels: jax.Array, form: Form) -> tuple[jax.Array, jax.Array]:
    """The loss of each label, and which labels are not padding. The loss is NaN for a class that has no logit."""
    logits = widen(logits)
    if form in ("binary", "tags"):
        labels = labels.reshape(logits.shape).astype(logits.dtype)
        return optax.sigmoid_binary_cross_entropy(logits, labels), labels != PADDING
    log_probs = jax.nn.log_softmax(logits)
    if form == "one-hot":
        return -jnp.where(labels != 0, labels * log_probs, 0).sum(-1), (widen(labels) != PADDING).any(-1)
    classes, count = labels.reshape(logits.shape[:-1]).astype(jnp.int32), logits.shape[-1]
    losses = -jnp.where(classes[..., None] == jnp.arange(count), log_probs, 0).sum(-1)
    return jnp.where((classes >= 0) & (classes < count), losses, jnp.nan), classes != PADDING


def compare(logits: jax.Array, labels: jax.Array, form: Form) -> Compared:
    """A label counts if it is a class, and the job's loss does not leave it out."""
    if form in ("binary", "tags"):
        true = widen(labels).reshape(logits.shape)  # a soft label counts as the nearer class
        return Compared((logits > 0).astype(jnp.int32), (true > 0.5).astype(jnp.int32), (true >= 0) & (true <= 1))
    if form == "one-hot":
        true, counted = labels.argmax(-1), labels.max(-1) > 0
    else:
        true = labels.reshape(logits.shape[:-1]).astype(jnp.int32)
        counted = (true >= 0) & (true < logits.shape[-1])
    if left_out():
        counted &= ~jnp.isin(true, jnp.asarray(left_out()))
    return Compared(logits.argmax(-1).astype(jnp.int32), true.astype(jnp.int32), counted)


@partial(jax.jit, static_argnums=2)
def accuracy(logits: jax.Array, labels: jax.Array, form: Form, weights: jax.Array | None = None) -> Mean:
    predicted, true, counted = compare(logits, labels, form)
    return weighted_mean(predicted == true, counted, weights)


def rows_of_tags(labels: jax.Array) -> jax.Array:
    """How many rows show that labels of the logits' shape are tags. Over a whole set, one is enough."""
    return ((labels == 1).sum(-1) > 1).sum() + _known.value[1]
