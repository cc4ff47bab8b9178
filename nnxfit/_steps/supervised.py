"""The steps of a job with inputs, labels and a loss function."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from nnxfit._base.graph import by_path, name_of
from nnxfit._base.text import some
from nnxfit._steps import classes
from nnxfit._steps.call import Call
from nnxfit._steps.classes import PADDING, Task
from nnxfit._steps.clock import Clock
from nnxfit._steps.losses import Loss, LossFn, Result
from nnxfit._steps.readings import Sum, divide, scalar_loss, standing_for, total_and_count, widen, with_loss
from nnxfit._types import PyTree
from nnxfit.data._fields import Batch, lengths


@dataclass(frozen=True)
class Supervised:
    """How one data set is trained on and scored.

    Attributes:
        loss_fn: None means cross-entropy.
        tasks: by the name of the output, which is "" for a single one. Labels that are not classes have none.
        padding: how labels of -100 are kept out of a `loss_fn` that would count them. "weight" gives them the
            weight 0. "mask" drops their losses, and needs a loss for each label.
        takes_weights: False for a `loss_fn` that they cannot be applied to.
        has_accuracy: False where the outputs that go with the labels are only a part of what `loss_fn` gets.
    """

    call: Call
    loss_fn: LossFn | None
    tasks: Mapping[str, Task] = field(default_factory=dict)
    padding: Literal["weight", "mask"] | None = None
    takes_weights: bool = True
    has_accuracy: bool = True

    def objective(self, model: nnx.Module, batch: Batch, clock: Clock) -> Result:
        return self.loss(self.call(model, batch.inputs, clock.key, training=True), batch, clock.epoch)

    def score(self, model: nnx.Module, batch: Batch, clock: Clock) -> dict[str, PyTree]:
        outputs = self.call(model, batch.inputs, clock.key, training=False)
        batch = batch if self.takes_weights else batch._replace(weights=None)
        return self._accuracies(outputs, batch, clock.epoch) | with_loss(*self.loss(outputs, batch, clock.epoch))

    def loss(self, outputs: PyTree, batch: Batch, epoch: jax.Array) -> Result:
        require_equal_lengths(outputs, batch)
        labels, weights = batch.labels, batch.weights if self.takes_weights else None
        if self.loss_fn is None:
            return self._cross_entropy(outputs, batch)
        if self.padding == "weight":
            weights = (widen(labels) != PADDING) * (1.0 if weights is None else classes.spread(weights, labels.shape))
        if weights is not None:
            return self.loss_fn.weighted(outputs, labels, epoch, weights)
        loss, metrics = self.loss_fn(outputs, labels, epoch)
        if self.padding == "mask" and isinstance(loss, jax.Array):
            masked = classes.weighted_mean(loss, (widen(labels) != PADDING).reshape(loss.shape), None)
            return masked, {name: masked if value is loss else value for name, value in metrics.items()}
        return loss, metrics

    def _cross_entropy(self, outputs: PyTree, batch: Batch) -> Result:
        means: dict[str, Loss] = {}
        for name, (logits, labels) in heads(outputs, batch.labels).items():
            form, task = classes.require_form(logits, labels), self.tasks.get(name)
            losses, real = classes.cross_entropy(logits, labels, task.form if task else form)
            plain = task and not task.may_be_padded and batch.weights is None
            means[name] = losses.mean() if plain else classes.weighted_mean(losses, real, batch.weights)
        if "" in means:
            return means[""], {}
        size = len(jax.tree.leaves(batch.labels)[0])
        sums = tuple(value for mean in means.values() for value in total_and_count(mean, size))
        loss = standing_for(jnp.stack(list(map(scalar_loss, means.values()))).sum(), Sum(sums, _sum_of_means))
        return loss, {f"{name}/loss": mean for name, mean in means.items()}

    def _accuracies(self, outputs: PyTree, batch: Batch, epoch: jax.Array) -> dict[str, PyTree]:
        found = {}
        for name, (logits, labels) in heads(outputs, batch.labels).items() if self.tasks and self.has_accuracy else ():
            form = self.tasks[name].form
            if self.loss_fn is not None and form in ("binary", "tags"):
                # If the loss is about 0 for the output 0 and the label 0, the outputs are probabilities and not logits.
                loss, _ = self.loss_fn(jnp.zeros_like(logits), jnp.zeros_like(labels), epoch)
                logits = logits - jnp.where(total_and_count(loss, 1)[0] > 1e-3, 0, 0.5)
            found[f"{name}/accuracy".removeprefix("/")] = classes.accuracy(logits, labels, form, batch.weights)
        return found


def heads(outputs: PyTree, labels: PyTree) -> dict[str, tuple[PyTree, PyTree]]:
    """Each array of labels with the output of the same name or position. A single one goes with "logits"."""
    if hasattr(labels, "shape"):
        named = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
        return {"": (outputs if named is None else named, labels)}
    available, wanted = by_path(outputs), by_path(labels)
    if missing := [repr(name_of(path)) for path in wanted if path not in available]:
        raise ValueError(
            f"The labels {some(missing)} have no output of the same name or position. The model returns "
            f"{some(repr(name_of(path)) if path else 'one array' for path in available)}. Match them, or pass loss_fn=."
        )
    return {name_of(path): (available[path], each) for path, each in wanted.items()}


def require_equal_lengths(outputs: PyTree, batch: Batch) -> None:
    """Inputs may have lengths of their own, as a graph's nodes do, if the model gives a row for each label."""
    inputs, labels = lengths(batch.inputs), lengths(batch.labels)
    if inputs.keys() & labels.keys():
        return
    # One example of a vector, given as a batch, would pass for a batch with one logit each.
    least_rank = 1 if inputs.total() > 1 else 2
    if not any(len(shape := jnp.shape(x)) >= least_rank and shape[0] in labels for x in jax.tree.leaves(outputs)):
        raise ValueError(
            "Inputs and labels must have equal length, with one row for each example, but the inputs have "
            f"{some(map(str, inputs))} and the labels {some(map(str, labels)) or 'are a single number'}. If the items "
            "of the data are single examples, pass batch_size=."
        )


def _sum_of_means(*sums: PyTree) -> float:
    return sum(divide(total, count) for total, count in zip(sums[::2], sums[1::2], strict=True) if count)
