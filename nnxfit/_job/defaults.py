"""Our own loss and steps, for the user's code to call. They follow the task of the job that they run in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._base import checks
from nnxfit._job.declared import require_head
from nnxfit._job.fields import CallReader
from nnxfit._steps import classes
from nnxfit._steps.gradient import TrainStep
from nnxfit._steps.losses import LossFn
from nnxfit._steps.natural import HESSIAN_SQRTS, HessianSqrt, NaturalStep
from nnxfit._steps.readings import Sum, divide, scalar_loss, standing_for
from nnxfit._steps.supervised import Supervised, paired
from nnxfit._types import PyTree
from nnxfit.data._fields import Batch


def loss_fn(
    logits: jax.Array, labels: jax.Array, epoch: jax.Array | None = None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The default loss: mean cross-entropy, in float32. Labels of -100 are left out.

    Inside a run it follows the run's `Task`, so tags get a sigmoid and a regression gets the squared error. It never
    shifts labels.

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
    declared = classes.convention.value.declared
    form = "values" if declared and declared.kind == "regression" else classes.known_form(logits, labels)
    mean = classes.weighted_mean(*classes.default_loss(logits, labels, form), None)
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
    steps, batch = _read(None, model, batch)
    outputs = steps.call(model, batch.inputs, jax.random.key(0), training=False)
    (logits, labels), *others = paired(outputs, batch.labels).values()
    if others:
        raise TypeError("nnxfit.eval_step scores one output. Leave eval_step out, and each gets its own accuracy.")
    task, weights = classes.convention.value.declared, batch.weights
    if task and task.kind in ("regression", "other"):
        raise ValueError(f"nnxfit.eval_step gives an accuracy, and the task {task.kind!r} has none. Leave it out.")
    if task and task.kind == "next_token":
        head = require_head(task, logits, labels)
        steps = replace(steps, heads={"": head}, shifts=task.shift, pad_tokens=head.left_out)
        logits, labels, weights = steps.aligned(logits, batch, masks=True)
    form = classes.require_form(logits, labels)
    correct = classes.accuracy(logits, labels, form, weights)
    if form != "one-hot":
        return standing_for(correct.total / correct.count, correct)
    tags = classes.accuracy(logits, labels, "tags", weights)
    sums = (classes.rows_of_tags(labels), correct.total, correct.count, tags.total, tags.count)
    scalar = jnp.where(sums[0] > 0, tags.total / tags.count, correct.total / correct.count)
    return standing_for(scalar, Sum(sums, lambda are_tags, *means: divide(*(means[2:] if are_tags else means[:2]))))


def natural_gradient_step(
    loss_fn: Callable[..., PyTree] | None = None, hessian_sqrt: str | HessianSqrt | None = None
) -> TrainStep:
    """Makes a `train_step` that gets both the gradient and a sample of the Fisher matrix from one forward pass.

    The optimizer must contain `nnxfit.optim.precondition`, which uses the sample. With such an optimizer and the
    default loss, `fit` picks this step by itself.

    Args:
        loss_fn: as for `fit`.
        hessian_sqrt: "cross_entropy" (the mean over examples), "squared_error" (the mean over elements,
            summed over a nested output's arrays), or a function `(outputs, noise)` that returns `S @ noise`,
            where `S @ S.T` is the loss's Hessian in the outputs. A custom `loss_fn` must come with one.

    Returns:
        A `train_step` for `fit`.

    >>> from nnxfit import fit, metrics, natural_gradient_step, optim
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.eye(2))
    >>> tx = optax.chain(optim.precondition(optim.diagonal_fisher()), optax.sgd(0.1))
    >>> step = natural_gradient_step(metrics.mse, "squared_error")
    >>> run = fit(model, data, optimizer=tx, num_epochs=20, train_step=step, progress=False)
    >>> run.history[-1]["train/loss"] < run.history[0]["train/loss"] / 2
    True
    """
    if hessian_sqrt is None and loss_fn is None:
        hessian_sqrt = "cross_entropy"
    sqrt = HESSIAN_SQRTS.get(hessian_sqrt) if isinstance(hessian_sqrt, str) else hessian_sqrt
    if not callable(sqrt):
        raise ValueError(
            f"hessian_sqrt must be one of {list(HESSIAN_SQRTS)} or a function (outputs, noise) that suits "
            f"loss_fn, got {checks.brief(hessian_sqrt)}."
        )
    loss = None if loss_fn is None else LossFn(loss_fn)
    return NaturalStep(partial(_read, loss), loss, sqrt)


def _read(loss: LossFn | None, model: nnx.Module, batch: PyTree) -> tuple[Supervised, Batch]:
    """For a batch in the user's own structure, inside a step."""
    reader = CallReader(model, task=classes.convention.value.declared)
    return Supervised(call=reader.call, loss_fn=loss), reader.on_device(batch)
