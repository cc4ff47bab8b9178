"""The default loss and accuracy, for the user's own steps."""

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._steps import classes
from nnxfit._steps.fields import CallReader
from nnxfit._steps.readings import Sum, divide, scalar_loss, standing_for
from nnxfit._steps.supervised import heads
from nnxfit._types import PyTree


def loss_fn(
    logits: jax.Array, labels: jax.Array, epoch: jax.Array | None = None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The default loss: mean cross-entropy, in float32. Labels of -100 are left out.

    Args:
        logits: the model's outputs, with the classes on the last axis. A single logit means two classes.
        labels: class numbers shaped (N,) or (N, 1), or one-hot rows.
        epoch: not used. It is accepted because `fit` may pass it to any loss.

    Returns:
        `(loss, {"loss": loss})`.

    >>> from nnxfit import loss_fn
    >>> loss, metrics = jax.jit(loss_fn)(np.zeros((2, 2)), np.array([1, -100]))
    >>> round(float(loss), 3)  # log(2)
    0.693
    """
    labels = jnp.asarray(labels)
    losses, real = classes.cross_entropy(logits, labels, classes.require_form(logits, labels))
    mean = classes.weighted_mean(losses, real, None)
    loss = standing_for(scalar_loss(mean), mean)
    return loss, {"loss": loss}


def eval_step(model: nnx.Module, batch: PyTree) -> jax.Array:
    """Computes the model's accuracy on one batch. Labels that are not a class, such as -100, are left out.

    Args:
        model: a classifier with one output.
        batch: inputs and labels, in any form that `fit` accepts.

    Returns:
        The accuracy, as a scalar from 0 to 1.

    >>> from nnxfit import eval_step
    >>> model = nnx.Sequential(nnx.identity)  # its inputs are its logits
    >>> float(nnx.jit(eval_step)(model, (np.eye(3), np.array([0, 2, -100]))))
    0.5
    """
    reader = CallReader(model)
    batch = reader.on_device(batch)
    (logits, labels), *others = heads(
        reader.call(model, batch.inputs, jax.random.key(0), training=False), batch.labels
    ).values()
    if others:
        raise TypeError("nnxfit.eval_step scores one output. Leave eval_step out, and each gets its own accuracy.")
    form = classes.require_form(logits, labels)
    correct = classes.accuracy(logits, labels, form, batch.weights)
    if form != "one-hot":
        return standing_for(correct.total / correct.count, correct)
    tags = classes.accuracy(logits, labels, "tags", batch.weights)
    sums = (classes.rows_of_tags(labels), correct.total, correct.count, tags.total, tags.count)
    scalar = jnp.where(sums[0] > 0, tags.total / tags.count, correct.total / correct.count)
    return standing_for(scalar, Sum(sums, lambda are_tags, *means: divide(*(means[2:] if are_tags else means[:2]))))
