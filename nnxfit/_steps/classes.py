"""Classification: the forms that labels take, and their loss and accuracy."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnxfit._steps.readings import Mean, widen
from nnxfit.data._fields import inputs_and_labels

Form = Literal["index", "one-hot", "binary"]
Shape = tuple[int, ...]


def label_form(logits: Shape, labels: Shape) -> Form | None:
    """How labels of this shape go with logits of that shape, if they do."""
    if len(logits) == 1 or logits[-1:] == (1,):
        examples = logits[:-1] or logits
        return "binary" if labels in (examples, (*examples, 1)) else None
    if labels in (logits[:-1], (*logits[:-1], 1)):
        return "index"
    return "one-hot" if labels == logits else None


def require_form(logits: Any, labels: Any) -> Form:
    if not hasattr(logits, "shape") or not hasattr(labels, "shape"):
        raise TypeError(
            f"The default loss and accuracy need one array of logits and one of labels, got a "
            f"{type(logits).__name__} and a {type(labels).__name__}. Pass loss_fn= or eval_step=."
        )
    if form := label_form(logits.shape, labels.shape):
        return form
    raise ValueError(
        f"Labels of shape {labels.shape} do not go with logits of shape {logits.shape}. Expected class "
        f"numbers of shape {logits.shape[:-1] or logits.shape}, or one-hot rows with a column for each logit."
    )


@jax.jit  # so that JAX traces and differentiates it once for each shape, and not once for each run
def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The loss of each example. It is NaN for a class that has no logit."""
    form, logits = require_form(logits, labels), widen(logits)
    if form == "binary":
        return optax.sigmoid_binary_cross_entropy(logits, labels.reshape(logits.shape).astype(logits.dtype))
    log_probs = jax.nn.log_softmax(logits)
    if form == "one-hot":
        return -jnp.where(labels != 0, labels * log_probs, 0).sum(-1)
    classes, count = labels.reshape(*logits.shape[:-1], 1).astype(jnp.int32), logits.shape[-1]
    losses = -jnp.where(classes == jnp.arange(count), log_probs, 0).sum(-1)
    return jnp.where((classes[..., 0] >= 0) & (classes[..., 0] < count), losses, jnp.nan)


def predicted_and_true(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Class numbers, flat."""
    form = require_form(logits, labels)
    predicted = logits > 0 if form == "binary" else logits.argmax(-1)
    true = labels.argmax(-1) if form == "one-hot" else labels
    return predicted.ravel().astype(jnp.int32), true.ravel().astype(jnp.int32)


@jax.jit
def accuracy(logits: jax.Array, labels: jax.Array) -> Mean:
    """Negative labels, which custom losses use to mean "ignore", do not count."""
    predicted, true = predicted_and_true(logits, labels)
    return Mean((predicted == true).sum(), (true >= 0).sum())


def label_problem(logits: Shape, labels: np.ndarray, form: Form) -> str | None:
    """What keeps these label values from being classes, if anything. Runs on the host."""
    if labels.size == 0:
        return None
    regression = "For regression, pass a loss_fn such as nnxfit.metrics.mse."
    if form == "one-hot":
        if labels.min() >= 0 and np.abs(labels.sum(-1, dtype=np.float32) - 1).max() < 0.02:
            return None
        return (
            "Labels with the logits' shape must be one-hot rows or probabilities, which sum to 1, and these "
            f"do not. For several labels an example, pass loss_fn=optax.sigmoid_binary_cross_entropy. {regression}"
        )
    if labels.dtype.kind not in "biu" and not (is_whole := labels == np.round(labels)).all():
        return f"Labels must be class numbers, got {labels[~is_whole].flat[0]}. {regression}"
    count, low, high = 2 if form == "binary" else logits[-1], labels.min(), labels.max()
    if low < 0 or high >= count:
        outputs = "one logit" if form == "binary" else f"{count} logits"
        return (
            f"Labels must lie in 0..{count - 1} for a model with {outputs}, got {low if low < 0 else high}. "
            f"Number the classes from 0, and give the model an output for each. {regression}"
        )
    return None


def loss_fn(logits: jax.Array, labels: jax.Array, epoch: Any = None) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The default loss: mean cross-entropy, in float32.

    Labels are class numbers shaped (N,) or (N, 1), or one-hot rows. A single logit stands for two classes.

    Returns:
        `(loss, {"loss": loss})`.
    """
    loss = cross_entropy(logits, jnp.asarray(labels)).mean()
    return loss, {"loss": loss}


def eval_step(model: Any, batch: Any) -> jax.Array:
    """The model's accuracy on a batch, which is `(inputs, labels)` or a dict of them."""
    inputs, labels = inputs_and_labels(batch)
    correct = accuracy(model(inputs), jnp.asarray(labels))
    return correct.total / correct.count
