"""The forms that labels take, and their loss and accuracy."""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from nnxfit._base.checks import brief
from nnxfit._base.task import PADDING, Task, ignored_by
from nnxfit._steps.readings import Mean, widen
from nnxfit._types import PyTree, Shape

# "tags" has the shape of "one-hot", and each of its columns is a yes or no of its own. "values" are a regression's.
Form = Literal["index", "one-hot", "binary", "tags", "values"]

_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True, kw_only=True)
class Head:
    """What one output and its array of labels mean."""

    form: Form
    classes: int
    left_out: tuple[int, ...] = ()  # the classes that the loss leaves out
    are_probabilities: bool = False
    may_be_padded: bool = True  # False where all labels were seen, and none is left out


class Convention(NamedTuple):
    """What our losses and metrics know of the job, when the user's own code calls them."""

    declared: Task | None = None
    left_out: tuple[int, ...] = ()
    are_tags: bool = False
    are_probabilities: bool = False

    @staticmethod
    def of(declared: Task | None, head: Head | None) -> "Convention":
        if declared:
            left_out = (*(label for label in ignored_by(declared) if label >= 0), *(head.left_out if head else ()))
            return Convention(declared, left_out, declared.kind == "tags", declared.outputs == "probabilities")
        return Convention(None, head.left_out, head.form == "tags", head.are_probabilities) if head else Convention()


class Compared(NamedTuple):
    """Class numbers, and which of them count. For tags, the last axis is the tags, and the classes are 0 and 1."""

    predicted: jax.Array
    true: jax.Array
    counted: jax.Array


# `with convention(value)` sets it while a step is traced. It is in JAX's cache keys.
convention = jax.make_user_context(default_value=Convention())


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
    """As `require_form`, and "tags" where the job's labels are."""
    form = require_form(logits, labels)
    return "tags" if form == "one-hot" and convention.value.are_tags else form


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


def is_kept(labels: jax.Array, form: Form | None, ignored: tuple[int, ...]) -> jax.Array:
    """Which labels are not among the ignored ones. A one-hot row is one label."""
    if form == "one-hot":
        return (widen(labels) != PADDING).any(-1) & is_kept(labels.argmax(-1), "index", ignored)
    return reduce(operator.and_, (widen(labels) != each for each in ignored), jnp.ones(labels.shape, bool))


def default_loss(outputs: jax.Array, labels: jax.Array, form: Form) -> tuple[jax.Array, jax.Array]:
    """The loss of each label under the job's convention, and which labels count."""
    declared = convention.value.declared
    if form != "values":
        are_probabilities = declared is not None and declared.outputs == "probabilities"
        losses, kept = cross_entropy(outputs, labels, form, ignored_by(declared), are_probabilities)
        # NaN for a label that is no class. A constant NaN would stop every run under jax.debug_nans.
        return losses + jax.lax.stop_gradient(losses - losses), kept
    targets = widen(labels).reshape(outputs.shape)
    kept = is_kept(targets, form, ignored_by(declared))
    return squared(jnp.where(kept, widen(outputs) - targets, 0)), kept


def squared(values: jax.Array) -> jax.Array:
    return jnp.square(values.real) + jnp.square(values.imag) if jnp.iscomplexobj(values) else jnp.square(values)


@partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))  # so that it is traced once for each shape, and not for each run
@jax.numpy_rank_promotion("allow")
def cross_entropy(
    outputs: jax.Array,
    labels: jax.Array,
    form: Form,
    ignored: tuple[int, ...],
    are_probabilities: bool,
    smoothing: float = 0.0,
    class_weights: tuple[float, ...] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The loss of each label, and its weight in the mean, as PyTorch defines them.

    A label that is not a class gives an infinite loss, so that the mistake cannot go unnoticed.
    """
    outputs, labels, is_yes_or_no = widen(outputs), widen(labels), form in ("binary", "tags")
    if is_yes_or_no:  # each output is a choice between two classes
        labels = labels.reshape(outputs.shape)
        targets = jnp.stack([1 - labels, labels], -1)
        outputs = jnp.stack([1 - outputs if are_probabilities else -outputs, outputs], -1)
    elif form == "index":
        labels = labels.reshape(outputs.shape[:-1])
        targets = labels[..., None] == jnp.arange(outputs.shape[-1])
    else:
        targets = labels
    if are_probabilities:
        log_probs = jnp.log(jnp.maximum(outputs, _LEAST_PROBABILITY))
    else:
        log_probs = jax.nn.log_sigmoid(outputs) if is_yes_or_no else jax.nn.log_softmax(outputs)

    count, kept = outputs.shape[-1], is_kept(labels, form, ignored)
    pull, weight = targets * (1 - smoothing) + smoothing / count if smoothing else targets, kept
    if class_weights is not None:
        if len(class_weights) != count:
            raise ValueError(f"class_weights needs a weight for each of the {count} classes, got {len(class_weights)}.")
        scale = jnp.array(class_weights, outputs.dtype)
        pull, weight = pull * scale, kept if form == "one-hot" else kept * (targets * scale).sum(-1)
    losses = -(pull * jnp.where(pull != 0, log_probs, 0)).sum(-1)
    if form != "one-hot":
        losses = jnp.where((labels >= 0) & (labels <= count - 1), losses, jnp.inf)
    return jnp.where(kept, losses, 0), weight


def compare(logits: jax.Array, labels: jax.Array, form: Form) -> Compared:
    """A label counts if it is a class, and the job's loss does not leave it out."""
    if form in ("binary", "tags"):
        true = widen(labels).reshape(logits.shape)  # a soft label counts as the nearer class
        predicted = logits > (0.5 if convention.value.are_probabilities else 0)
        counted = (true >= 0) & (true <= 1) & is_kept(true, form, ignored_by(convention.value.declared))
        return Compared(predicted.astype(jnp.int32), (true > 0.5).astype(jnp.int32), counted)
    if form == "one-hot":
        true, counted = labels.argmax(-1), labels.max(-1) > 0
    else:
        true = labels.reshape(logits.shape[:-1]).astype(jnp.int32)
        counted = (true >= 0) & (true < logits.shape[-1])
    if left_out := convention.value.left_out:
        counted &= ~jnp.isin(true, jnp.asarray(left_out))
    return Compared(logits.argmax(-1).astype(jnp.int32), true.astype(jnp.int32), counted)


@partial(jax.jit, static_argnums=2)
def accuracy(logits: jax.Array, labels: jax.Array, form: Form, weights: jax.Array | None = None) -> Mean:
    predicted, true, counted = compare(logits, labels, form)
    return weighted_mean(predicted == true, counted, weights)


def rows_of_tags(labels: jax.Array) -> jax.Array:
    """How many rows show that labels of the logits' shape are tags. Over a whole set, one is enough."""
    return ((labels == 1).sum(-1) > 1).sum() + convention.value.are_tags
