"""The steps of a job with inputs, labels and a loss function."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._steps import classes
from nnxfit._steps.clock import Clock
from nnxfit._steps.readings import loss_and_metrics, total_and_count, with_loss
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
        return self._accuracy(outputs, labels, clock) | with_loss(*self.of_outputs(outputs, labels, clock))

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

    def _accuracy(self, outputs: Any, labels: Any, clock: Clock) -> dict[str, Any]:
        """Accuracy where the targets are classes, else nothing."""
        if not self._is_default:
            if not _are_classes(outputs, labels, inputs_and_labels(self._first_batch)[1]):
                return {}
            if classes.label_form(outputs.shape, labels.shape) == "binary":
                # One output is a probability, and not a logit, if the loss is content with 0 for the class 0.
                loss, _ = self.of_outputs(jnp.zeros_like(outputs), jnp.zeros_like(labels), clock)
                outputs = outputs - jnp.where(total_and_count(loss, 1)[0] > 1e-3, 0, 0.5)
        return {"accuracy": classes.accuracy(outputs, labels)}

    def check(self, batch: Any) -> None:
        """Refuses labels that the default loss cannot take. `batch` is on the host, and of any length."""
        if self._seen is not None:
            shape, form = self._seen
            if problem := classes.label_problem(shape, inputs_and_labels(batch)[1], form):
                raise ValueError(problem)


def objective_score(objective: Callable[..., Any], first_batch: Any) -> Callable[[Any, Any, Clock], Any]:
    """The default score of a job with its own objective: that objective, in eval mode.

    Accuracy is added only where the objective is seen to call a classifier on the inputs as they are. After
    any scaling, augmentation or masking of its own, the outputs might not go with the labels.
    """

    def score(model: Any, batch: Any, clock: Clock) -> dict[str, Any]:
        with _noting_calls(model) as calls:
            metrics = with_loss(*loss_and_metrics(objective(model, batch, clock)))
        try:
            (inputs, labels), values = inputs_and_labels(batch), inputs_and_labels(first_batch)[1]
        except (TypeError, ValueError):  # the batch has no labels
            return metrics
        for arguments, logits in calls[:1]:
            plain = len(arguments) == 1 and arguments[0] is inputs and len(jax.tree.leaves(batch)) == 2
            if plain and _are_classes(logits, labels, values) and logits.ndim == 2 and logits.shape[-1] > 1:
                return {"accuracy": classes.accuracy(logits, labels)} | metrics
        return metrics

    return score


@contextmanager
def _noting_calls(model: Any) -> Iterator[list[tuple[tuple[Any, ...], Any]]]:
    """Collects the arguments and outputs of each `model(...)`. The model is the trace's own copy."""
    calls: list[Any] = []
    own_type: Any = type(model)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append((args, own_type.__call__(self, *args, **kwargs)))
        return calls[-1][1]

    if callable(model):
        object.__setattr__(model, "__class__", type(own_type)(own_type.__name__, (own_type,), {"__call__": call}))
    try:
        yield calls
    finally:
        object.__setattr__(model, "__class__", own_type)


def _are_classes(outputs: Any, labels: Any, values: np.ndarray) -> bool:
    """Whether labels, of which `values` are some on the host, name the classes of these outputs."""
    if not isinstance(outputs, jax.Array) or not isinstance(labels, jax.Array):
        return False
    if (form := classes.label_form(outputs.shape, labels.shape)) is None:
        return False
    if form == "index" and values.dtype.kind in "iu":
        return bool(values.max() < outputs.shape[-1])
    return classes.label_problem(outputs.shape, values, form) is None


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
