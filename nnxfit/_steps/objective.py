"""Scoring by the user's own objective."""

from collections.abc import Callable, Hashable, Mapping

from flax import nnx

from nnxfit._steps import classes
from nnxfit._steps.clock import Clock
from nnxfit._steps.gradient import Objective
from nnxfit._steps.readings import loss_and_metrics, with_loss
from nnxfit._steps.spy import noting_calls
from nnxfit._types import PyTree
from nnxfit.data._fields import INPUT_NAMES, LABEL_NAMES, keys_named


def objective_score(objective: Objective, form: classes.Form | None) -> Callable[[nnx.Module, PyTree, Clock], PyTree]:
    """The objective and its metrics. With a `form`, also the accuracy of the first `model(...)` that it computes."""

    def score(model: nnx.Module, batch: PyTree, clock: Clock) -> PyTree:
        if form is None:
            return with_loss(*loss_and_metrics(objective(model, batch, clock)))
        with noting_calls(model) as calls:
            metrics = with_loss(*loss_and_metrics(objective(model, batch, clock)))
        return {"accuracy": classes.accuracy(calls[0].outputs, batch[label_key(batch)], form)} | metrics

    return score


def label_key(batch: PyTree) -> Hashable | None:
    """Where the labels lie in a batch of the user's own structure, if that is clear."""
    if isinstance(batch, tuple):
        return 1 if len(batch) > 1 else None
    if not isinstance(batch, Mapping):
        return None
    inputs, labels = keys_named(batch, INPUT_NAMES), keys_named(batch, LABEL_NAMES)
    if not labels and len(inputs) == 1:
        labels = [key for key in batch if key not in inputs]
    return labels[0] if len(labels) == 1 else None
