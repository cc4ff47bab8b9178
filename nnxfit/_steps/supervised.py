"""The steps of a job with inputs, labels and a loss function."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnxfit._steps import classes
from nnxfit._steps.clock import Clock
from nnxfit._steps.readings import loss_and_metrics, with_loss
from nnxfit.data._fields import inputs_and_labels


class Supervised:
    """An objective and a default score for one data set, and a check of its labels."""

    def __init__(self, loss_fn: Callable[..., Any] | None, first_batch: Any = None) -> None:
        self.loss_fn = loss_fn
        self._is_default = loss_fn is None or loss_fn is classes.loss_fn
        self._of_three = _with_epoch(loss_fn or classes.loss_fn)
        self._first_batch = first_batch
        # Learned when a step is traced, which saves tracing the model just to ask.
        self._seen: tuple[classes.Shape, classes.Form] | None = None

    def objective(self, model: Any, batch: Any, clock: Clock) -> Any:
        inputs, labels = inputs_and_labels(batch)
        return self.of_outputs(model(inputs), labels, clock)

    def score(self, model: Any, batch: Any, clock: Clock) -> dict[str, Any]:
        inputs, labels = inputs_and_labels(batch)
        outputs = model(inputs)
        return self.accuracy(outputs, labels) | with_loss(*self.of_outputs(outputs, labels, clock))

    def of_outputs(self, outputs: Any, labels: Any, clock: Clock) -> tuple[Any, dict[str, Any]]:
        if self._is_default:
            self._seen = (np.shape(outputs), classes.require_form(outputs, labels))
        one, other = sorted((getattr(x, "shape", ()) for x in (outputs, labels)), key=len)
        may_broadcast = bool(one) and other == (*one, 1) and not self._is_default
        try:
            with jax.numpy_rank_promotion("raise") if may_broadcast else nullcontext():
                return loss_and_metrics(self._of_three(outputs, labels, clock.epoch))
        except ValueError as error:
            if not may_broadcast or "rank_promotion" not in str(error):
                raise
            raise ValueError(
                f"loss_fn would broadcast outputs of shape {outputs.shape} against labels of shape "
                f"{labels.shape}, and so compare every example with every other. Reshape the labels to "
                f"{outputs.shape}."
            ) from error

    def accuracy(self, outputs: Any, labels: Any) -> dict[str, Any]:
        """Accuracy where the targets are classes, else nothing."""
        if self._is_default or self._are_classes(outputs, labels):
            return {"accuracy": classes.accuracy(outputs, labels)}
        return {}

    def check(self, batch: Any) -> None:
        """Refuses labels that the default loss cannot take. `batch` is on the host, and of any length."""
        if self._seen is not None:
            shape, form = self._seen
            if problem := classes.label_problem(shape, inputs_and_labels(batch)[1], form):
                raise ValueError(problem)

    def _are_classes(self, outputs: Any, labels: Any) -> bool:
        if not isinstance(outputs, jax.Array) or not isinstance(labels, jax.Array):
            return False
        if (form := classes.label_form(outputs.shape, labels.shape)) is None:
            return False
        values = inputs_and_labels(self._first_batch)[1]
        if form == "index" and values.dtype.kind in "iu":
            return bool(values.max() < outputs.shape[-1])
        return classes.label_problem(outputs.shape, values, form) is None


def objective_score(objective: Callable[..., Any], first_batch: Any) -> Callable[[Any, Any, Clock], Any]:
    """The default score of a job that has its own objective.

    A plain classifier gets cross-entropy and accuracy, free of the objective's penalties and augmentation.
    Any other job gets its objective, in eval mode.
    """

    def score(model: Any, batch: Any, clock: Clock) -> dict[str, Any]:
        if _is_classifier(model, first_batch):
            return Supervised(None).score(model, batch, clock)
        return with_loss(*loss_and_metrics(objective(model, batch, clock)))

    return score


def _is_classifier(model: Any, batch: Any) -> bool:
    if len(jax.tree.leaves(batch)) != 2:
        return False
    try:
        inputs, labels = inputs_and_labels(batch)
        logits = jax.eval_shape(lambda x: nnx.clone(model)(x), inputs).shape
    except (
        TypeError,
        ValueError,
        AttributeError,
    ):  # the batch has no labels, or the model is called otherwise
        return False
    form = classes.label_form(logits, labels.shape) if 0 < len(logits) <= 2 else None
    return form is not None and classes.label_problem(logits, labels, form) is None


def _with_epoch(loss_fn: Callable[..., Any]) -> Callable[[Any, Any, Any], Any]:
    """`loss_fn` as a function of three arguments."""
    try:
        parameters = inspect.signature(loss_fn).parameters
    except ValueError:  # it has no signature to read
        return loss_fn
    positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    takes_any = any(p.kind == p.VAR_POSITIONAL for p in parameters.values())
    if len(positional) < 2 and not takes_any:
        raise TypeError(
            f"loss_fn must take (outputs, labels) or (outputs, labels, epoch), and takes {list(parameters)}."
        )
    if positional and positional[0].name == "model":
        raise TypeError(
            "loss_fn takes (outputs, labels), and this one takes a model. For a loss that sees the model, "
            "pass train_step=gradient_step(objective), with objective(model, batch, clock)."
        )
    # An optional third argument is not the epoch unless it says so: optax's losses have `delta` and `axis`.
    if takes_any or any(p.default is p.empty or p.name == "epoch" for p in positional[2:3]):
        return loss_fn
    if "epoch" in parameters:
        return lambda outputs, labels, epoch: loss_fn(outputs, labels, epoch=epoch)
    return lambda outputs, labels, epoch: loss_fn(outputs, labels)
