"""Losses, and metrics that need the whole set.

A step returns these metrics in its dict. Their sums build up on the device, and they are finished once
for each evaluation or history row, so they do not depend on the batch size.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import checks
from nnxfit._steps.classes import predicted_and_true
from nnxfit._steps.readings import Sum, Tally, widen

__all__ = ["confusion_matrix", "l1", "macro_f1", "mse", "psnr", "snr", "summed", "tally"]


def mse(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The mean squared error, for use as `loss_fn`."""
    return jnp.square(_errors(outputs, targets)).mean()


def l1(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The mean absolute error, for use as `loss_fn`."""
    return jnp.abs(_errors(outputs, targets)).mean()


def summed(finish: Callable[..., Any], *values: Any) -> Any:
    """The metric `finish(*sums)`, where each of `values` is summed over all batches.

    `finish` gets float64 NumPy arrays, and returns a number, an array or a dict of them. The root mean
    squared error is `summed(lambda s, n: (s / n) ** 0.5, (errors**2).sum(), errors.size)`.
    """
    checks.function("finish", finish, "of the sums")
    return Sum(tuple(map(widen, values)), finish)


def tally(metric: nnx.Metric, **inputs: Any) -> Any:
    """The value of an `nnx.metrics` object that is reset, and then updated with each batch's `inputs`.

    A copy is used, so one object can serve in training and in several evaluations at once.
    """
    if not isinstance(metric, nnx.Metric):
        raise TypeError(f"tally needs an nnx.Metric, such as nnx.metrics.Accuracy(), got {checks.brief(metric)}.")
    return Tally(jax.tree.map(jnp.asarray, inputs), metric)


def psnr(outputs: jax.Array, targets: jax.Array, peak: float = 1.0) -> Any:
    """The peak signal-to-noise ratio in dB, from the whole set's mean squared error."""
    errors = _errors(outputs, targets)
    return summed(_decibels, checks.positive("peak", peak) ** 2 * errors.size, jnp.square(errors).sum())


def snr(outputs: jax.Array, targets: jax.Array) -> Any:
    """The signal-to-noise ratio in dB: the whole set's variance over its mean squared error."""
    signal = widen(targets)
    sums = (signal.size, signal.sum(), jnp.square(signal).sum(), jnp.square(_errors(outputs, targets)).sum())
    return summed(lambda n, total, squares, noise: _decibels(squares - total**2 / n, noise), *sums)


def confusion_matrix(logits: jax.Array, labels: jax.Array) -> Any:
    """Counts, with a row for each true class and a column for each predicted one."""
    predicted, true, classes = _classes(logits, labels)
    counts = jnp.zeros((classes, classes), jnp.int32).at[true, predicted].add(true >= 0)
    return summed(lambda total: total.round().astype(np.int64), counts)


def macro_f1(logits: jax.Array, labels: jax.Array) -> Any:
    """The mean F1 score of the classes that occur among the labels or the predictions."""
    predicted, true, classes = _classes(logits, labels)
    zeros, counted = jnp.zeros(classes, jnp.int32), true >= 0
    hits = zeros.at[true].add(predicted == true)
    mentions = zeros.at[true].add(counted).at[predicted].add(counted)
    return summed(lambda hits, mentions: np.mean(2 * hits[mentions > 0] / mentions[mentions > 0]), hits, mentions)


def _classes(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, int]:
    return *predicted_and_true(logits, labels), max(logits.shape[-1], 2) if logits.ndim > 1 else 2


def _errors(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    if outputs.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*outputs.shape, 1):
        raise ValueError(
            f"Outputs of shape {outputs.shape} cannot be compared with targets of shape {targets.shape}. "
            "Give the model an output for each target."
        )
    return widen(outputs) - widen(targets).reshape(outputs.shape)


def _decibels(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return 10 * np.log10(signal / noise)
