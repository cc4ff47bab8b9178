"""The user's loss function: how it is called, and how weights are applied to it."""

import inspect
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base.task import Task
from nnxfit._steps.classes import spread
from nnxfit._steps.readings import (
    Mean,
    Sum,
    Tally,
    as_readings,
    explaining_tracers,
    loss_and_metrics,
    scalar_loss,
    total_and_count,
    tracing_a_step,
    widen,
)
from nnxfit._types import PyTree

# The name of a reading that gives no metric, and warns if the loss of a batch was not the mean of its examples'.
_CHECK = "nnxfit: is the loss a mean"

F = TypeVar("F", bound=Callable[..., PyTree])
Loss = jax.Array | Mean
Result = tuple[Loss, dict[str, PyTree]]


class OurLoss(NamedTuple):
    """What one of our own losses says of the job. `left_out` has the classes that it gives no weight."""

    function: Callable[..., PyTree]
    task: Task
    left_out: tuple[int, ...] = ()


def carrying(task: Task, left_out: tuple[int, ...] = ()) -> Callable[[F], F]:
    """Marks a loss as ours."""

    def mark(function: F) -> F:
        vars(function)["nnxfit"] = OurLoss(function, task, left_out)
        return function

    return mark


class LossFn:
    """A `loss_fn` of two or three arguments, as one of three that returns `(loss, metrics)`."""

    def __init__(self, function: Callable[..., PyTree]) -> None:
        self.function, self._of_three = function, _with_epoch(function)
        self.name: str = getattr(function, "__name__", "loss_fn").replace("<lambda>", "loss_fn")
        mark = getattr(function, "nnxfit", None)  # functools.wraps copies it to a function that may do anything
        self.ours = mark if isinstance(mark, OurLoss) and mark.function is function else None
        self.is_cross_entropy = self.ours is not None and self.ours.task.kind == "classes"

    def __call__(self, outputs: PyTree, labels: PyTree, epoch: jax.Array) -> Result:
        one, other = sorted((getattr(x, "shape", ()) for x in (outputs, labels)), key=len)
        may_broadcast = bool(one) and other == (*one, 1)
        try:
            with jax.numpy_rank_promotion("raise") if may_broadcast else nullcontext(), explaining_tracers(self.name):
                return loss_and_metrics(self._of_three(outputs, labels, epoch))
        except ValueError as error:
            if not may_broadcast:
                raise
            self._of_three(outputs, labels, epoch)  # raises again if broadcasting was not the cause
            raise ValueError(
                f"loss_fn would broadcast outputs of shape {outputs.shape} against labels of shape "
                f"{labels.shape}, and so compare every example with every other. Reshape the labels to "
                f"{outputs.shape}."
            ) from error

    def type_for(self, outputs: PyTree, labels: PyTree) -> PyTree:
        """The type of the loss, for arguments of these types."""
        return jax.eval_shape(lambda outputs, labels: self(outputs, labels, jnp.int32(1))[0], outputs, labels)

    @tracing_a_step()  # it may also be called outside a step, to try the loss
    def weighted(self, outputs: PyTree, labels: PyTree, epoch: jax.Array, weights: jax.Array) -> Result:
        """Applies the loss to each example alone, or to each label where each has a weight, and weights the results.

        This is correct if the loss and its metrics are means. Each batch checks that the loss is one.
        """
        shape = jax.tree.leaves(labels)[0].shape
        weights = spread(weights, shape[: min(jnp.ndim(weights), len(shape))])
        axes, flat, counts = weights.shape, weights.ravel(), weights.ravel() != 0
        leaves, structure = jax.tree.flatten((outputs, labels))
        has_rows = [jnp.shape(leaf)[: len(axes)] == axes for leaf in leaves]

        def only_counted(rows: jax.Array) -> jax.Array:
            # For the outputs, this also keeps NaN out of the gradient of the rows that do not count.
            return jnp.where(counts.reshape(-1, *[1] * (rows.ndim - 1)), rows, jnp.zeros((), rows.dtype))

        def of_one(*fields: jax.Array) -> tuple[tuple[jax.Array, jax.Array], dict[str, PyTree]]:
            its_outputs, its_labels = jax.tree.unflatten(structure, fields)
            loss, metrics = self(its_outputs, its_labels, epoch)
            readings = as_readings({name: m for name, m in metrics.items() if name != "loss" or m is not loss}, 1, "")
            return total_and_count(loss, 1), {name: r for name, r in readings.items() if isinstance(r, Sum)}

        def add_up(rows: jax.Array) -> jax.Array:
            return (flat.reshape(-1, *[1] * (rows.ndim - 1)) * only_counted(rows)).sum(0)

        fields = [
            only_counted(leaf.reshape(math.prod(axes), *[1] * len(axes), *leaf.shape[len(axes) :])) if rows else leaf
            for leaf, rows in zip(leaves, has_rows, strict=True)
        ]
        sums, readings = jax.vmap(of_one, in_axes=[0 if rows else None for rows in has_rows])(*fields)
        metrics = {name: replace(each, values=tuple(map(add_up, each.values))) for name, each in readings.items()}
        together = [
            field.reshape(jnp.shape(leaf)) if rows else field
            for field, leaf, rows in zip(fields, leaves, has_rows, strict=True)
        ]
        its_outputs, its_labels = jax.tree.unflatten(structure, together)
        loss, unweighted = self(its_outputs, its_labels, epoch)
        # The rows that do not count now have the label 0, which the loss may count or leave out.
        whole, (total, count) = scalar_loss(loss), sums
        apart = jnp.stack(
            [total.sum() / count.sum(), only_counted(total).sum() / jnp.maximum(only_counted(count).sum(), 1)]
        )
        tolerance = 1e-3 if all(jnp.result_type(leaf).itemsize != 2 for leaf in leaves) else 5e-2
        differs = (jnp.abs(whole - apart) > tolerance * (jnp.abs(whole) + 1e-3)).all()
        if any(isinstance(each, Tally) for each in as_readings(unweighted, 1, "").values()):
            as_given = as_readings(self(outputs, labels, epoch)[1], 1, "")
            metrics |= {name: _weighted(each, weights) for name, each in as_given.items() if isinstance(each, Tally)}
        return Mean(*map(add_up, sums)), metrics | {_CHECK: Sum((widen(1.0), widen(~differs)), self._warn_unless_all)}

    def _warn_unless_all(self, batches: np.ndarray, agreeing: np.ndarray) -> dict[str, float]:
        if agreeing < batches:
            warnings.warn(
                f"For some batches, {self.name} is not the mean of its values for the examples alone. Weights and "
                "labels of -100 are applied to one example at a time, so the run trains on a different loss than it "
                "defines. Return a loss for each example, or a Mean.",
                stacklevel=1,
            )
        return {}


def _weighted(tally: Tally, weights: jax.Array) -> Tally:
    if tally.weights is None:
        warnings.warn("A tally cannot be weighted, so it counts every example equally.", stacklevel=1)
        return tally
    own = tally.inputs[tally.weights]
    return replace(tally, inputs=tally.inputs | {tally.weights: own * spread(weights, own.shape)})


def _with_epoch(loss_fn: Callable[..., PyTree]) -> Callable[[PyTree, PyTree, jax.Array], PyTree]:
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
            "pass train_step=gradient_step(objective), with objective(model, batch)."
        )
    # An optional third argument is not the epoch unless it says so: optax's losses have `delta` and `axis`.
    if takes_any or any(p.default is p.empty or p.name == "epoch" for p in positional[2:3]):
        return loss_fn
    if "epoch" in parameters:
        return lambda outputs, labels, epoch: loss_fn(outputs, labels, epoch=epoch)
    return lambda outputs, labels, epoch: loss_fn(outputs, labels)
