"""Following a declared task. It is checked against the shapes and the labels, and nothing is tried out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.graph import types_of
from nnxfit._base.task import PADDING, Task, ignored_by, is_usual
from nnxfit._compiler import means
from nnxfit._job.labels import by_name, has_label, pad_tokens
from nnxfit._job.uses import Use
from nnxfit._steps import classes
from nnxfit._steps.classes import Head
from nnxfit._steps.losses import LossFn
from nnxfit._steps.readings import as_mean, tracing_a_step
from nnxfit._steps.supervised import Supervised, paired, real_positions
from nnxfit._types import PyTree
from nnxfit.data._fields import count_examples

_SHAPES = {
    "classes": "class numbers with the outputs' shape but for its last axis, or one-hot rows",
    "tags": "a label of 0 or 1 for each output",
    "regression": "a target for each output",
    "next_token": "tokens shaped (batch, length), and outputs shaped (batch, length, vocabulary)",
}


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """What the caller and the model say of the job.

    Attributes:
        task: what is followed as it stands.
        usual: what a pretrained model is usually trained for. That model is not tried out, but its labels are read.
        wants_accuracy: whether the user has named an accuracy to rank models by, so that one must be reported.
    """

    task: Task | None
    usual: Task | None
    origin: str
    wants_accuracy: bool

    @staticmethod
    def of(model: nnx.Module, task: Task | None, *, wants_accuracy: bool = False) -> "Declaration":
        carried = each if isinstance(each := getattr(model, "task", None), Task) and not task else None
        usual = carried if is_usual(carried) else None
        origin = "from task=" if task else "from the model"
        return Declaration(
            task=None if usual else task or carried, usual=usual, origin=origin, wants_accuracy=wants_accuracy
        )


def head_for(task: Task, outputs: PyTree, labels: PyTree) -> Head | None:
    """None if the shapes do not go with the task."""
    if not (hasattr(outputs, "shape") and hasattr(labels, "shape")):
        return None
    form, count = classes.label_form(outputs.shape, labels.shape), classes.count_classes(outputs.shape)
    if task.kind in ("tags", "regression"):
        form = {"tags": "tags", "regression": "values"}[task.kind] if form in ("one-hot", "binary") else None  # type: ignore[assignment]
    elif task.kind == "other" or (task.kind == "next_token" and (labels.ndim, labels.shape) != (2, outputs.shape[:-1])):
        form = None
    left_out = tuple(label for label in ignored_by(task) if 0 <= label < count and form in ("index", "one-hot"))
    return form and Head(form=form, classes=count, left_out=left_out, are_probabilities=task.outputs != "logits")


def require_head(task: Task, outputs: PyTree, labels: PyTree) -> Head:
    if head := head_for(task, outputs, labels):
        return head
    raise ValueError(
        f"The task {task.kind!r} needs {_SHAPES[task.kind]}. The outputs have the shape "
        f"{jax.tree.map(jnp.shape, outputs)} and the labels {jax.tree.map(jnp.shape, labels)}. Change the task, the "
        "model's head or the labels. With task='other', a loss_fn gets both as they are."
    )


def steps_for(
    task: Task, call: Callable[..., PyTree], loss_fn: LossFn | None, outputs: PyTree, uses: Sequence[Use]
) -> tuple[Supervised, bool]:
    """The steps, and whether labels that are left out were seen. For the default loss, `outputs` are by name."""
    first, is_text = uses[-1].first, task.kind == "next_token"
    if loss_fn is None and task.kind == "other":
        raise ValueError("The task 'other' has no default loss. Pass loss_fn=.")
    if loss_fn and loss_fn.is_cross_entropy and task.kind == "regression":
        raise ValueError("The task is 'regression', and the loss is a cross-entropy. Change one of them.")
    if is_text and not hasattr(first.labels, "shape"):
        raise ValueError("The task 'next_token' takes one array of labels. Shift several yourself, with 'classes'.")
    heads, has_accuracy = _heads(task, loss_fn, outputs, uses[-1])
    ignored = ignored_by(task)
    steps = Supervised(
        call=call,
        loss_fn=loss_fn,
        heads=heads,
        shifts=is_text and task.shift,
        masks=is_text,
        pad_tokens=pad_tokens(uses[-1], heads[""].left_out) if is_text else (),
        ignored=ignored,
        has_accuracy=has_accuracy,
    )
    # The task "other" leaves the labels alone, unless it names one.
    leaves_out = task.ignore not in (None, PADDING) or (task.ignore == PADDING and task.kind != "other")
    padded = leaves_out and has_label(uses, ignored)
    if loss_fn is None or loss_fn.is_cross_entropy:
        return steps, padded
    return _around_a_loss(steps, outputs, uses[-1], padded or task.ignore not in (None, PADDING), leaves_out), padded


def _heads(task: Task, loss_fn: LossFn | None, outputs: PyTree, use: Use) -> tuple[dict[str, Head], bool]:
    labels = use.first.labels
    if loss_fn is None:
        return {name: require_head(task, outputs[name], each) for name, each in by_name(labels).items()}, True
    if task.kind in ("regression", "other"):  # a loss may take anything, such as a mean and a variance
        return {}, False
    pairs = (
        paired(outputs, labels) if hasattr(labels, "shape") or by_name(labels).keys() <= by_name(outputs).keys() else {}
    )
    if pairs and all(hasattr(logits, "shape") for logits, _ in pairs.values()):
        left_out = loss_fn.ours.left_out if loss_fn.ours else ()
        heads = {name: require_head(task, *pair) for name, pair in pairs.items()}
        return {name: replace(head, left_out=head.left_out + left_out) for name, head in heads.items()}, True
    if not use.trains:
        use.source.reader.warn_once(
            "No accuracy is reported, since it is not clear which output goes with the labels. Return a dict, and name "
            "that output 'logits', or as its labels are named."
        )
    if not hasattr(labels, "shape"):
        return {}, False
    fitting = (each for each in jax.tree.leaves(outputs) if head_for(task, each, labels))
    return {"": require_head(task, next(fitting, outputs), labels)}, False


def _around_a_loss(steps: Supervised, outputs: PyTree, use: Use, padded: bool, leaves_out: bool) -> Supervised:
    """Decides from the loss's trace how weights are applied to it, and labels kept out of it."""
    first, loss_fn, warn = use.first, steps.loss_fn, use.source.reader.warn_once
    assert loss_fn is not None
    labels, head, steps = types_of(first.labels), steps.heads.get(""), replace(steps, masks_loss=False)
    is_plain = hasattr(labels, "shape")
    if padded or (leaves_out and steps.masks and real_positions(first) is not None):
        axes = labels.ndim - bool(head and head.form == "one-hot") if is_plain else 0
        if axes and not obstacle(loss_fn, outputs, labels, axes):
            return replace(steps, padding="weight", masks_loss=True)
        warn(
            f"{loss_fn.name} is not a mean over single labels, so nnxfit cannot keep {list(steps.ignored)} out of "
            "it. Leave them out in the loss, and say so with Task(..., ignore=None)."
        )
    elif leaves_out and is_plain and not use.source.in_memory and has_each_loss(loss_fn, outputs, labels):
        steps = replace(steps, padding="mask")
    if first.weights is not None:
        axes = min(first.weights.ndim, jax.tree.leaves(labels)[0].ndim)
        steps = replace(steps, takes_weights=not obstacle(loss_fn, outputs, labels, axes))
    return steps


def has_each_loss(loss_fn: LossFn, outputs: PyTree, labels: jax.ShapeDtypeStruct) -> bool:
    loss = loss_fn.type_for(outputs, labels)
    return getattr(loss, "size", None) == labels.size and loss.shape[:1] == labels.shape[:1]


def obstacle(loss_fn: LossFn, outputs: PyTree, labels: PyTree, axes: int = 1) -> str | None:
    """Why the loss is not a mean over the labels' first `axes`, as far as its trace shows."""
    leading = jax.tree.leaves(labels)[0].shape[:axes]

    def as_rows(x: PyTree) -> PyTree:
        has_rows = np.shape(x)[:axes] == leading
        return jax.ShapeDtypeStruct((math.prod(leading), *x.shape[axes:]) if has_rows else np.shape(x), x.dtype)

    @tracing_a_step()
    def loss(*pair: PyTree) -> jax.Array:
        rows = count_examples(pair[1])
        given = jax.tree.map(lambda x: x.reshape((1,) * (axes - 1) + x.shape) if x.shape[:1] == (rows,) else x, pair)
        return as_mean(loss_fn(given[0], given[1], jnp.int32(1))[0], rows)

    outputs, labels = jax.tree.map(as_rows, (outputs, types_of(labels)))
    return means.obstacle(loss, outputs, labels, math.prod(leading), are_outputs=True)
