"""Losses, and metrics that need the whole set.

A step returns these metrics in its dict. Their sums build up on the device, and they are finished once
for each evaluation or history row, so they do not depend on the batch size.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import checks
from nnxfit._base.devices import unsplit
from nnxfit._base.graph import by_path, name_of
from nnxfit._base.types import Metric, PyTree
from nnxfit._steps import classes
from nnxfit._steps.readings import Sum, Tally, widen

__all__ = ["confusion_matrix", "l1", "macro_f1", "mse", "psnr", "snr", "summed", "tally"]

_Finish = Callable[[np.ndarray], np.ndarray]


def mse(outputs: PyTree, targets: PyTree) -> jax.Array:
    """The mean squared error, for use as `loss_fn`. Of a dict or tuple of outputs, the sum of each one's."""
    return reduce(add, (_squared(_errors(*pair)).mean() for pair in _pairs(outputs, targets)))


def l1(outputs: PyTree, targets: PyTree) -> jax.Array:
    """The mean absolute error, for use as `loss_fn`. Of a dict or tuple of outputs, the sum of each one's."""
    return reduce(add, (jnp.abs(_errors(*pair)).mean() for pair in _pairs(outputs, targets)))


def summed(finish: Callable[..., Metric], *values: jax.typing.ArrayLike) -> Sum:
    """The metric `finish(*sums)`, where each of `values` is summed over all batches.

    `finish` gets float64 NumPy arrays, and returns a number, an array or a dict of them. The root mean
    squared error is `summed(lambda s, n: (s / n) ** 0.5, (errors**2).sum(), errors.size)`.
    """
    checks.function("finish", finish, "of the sums")
    if any(map(jnp.iscomplexobj, values)):
        raise TypeError("summed takes real values. Pass the real and the imaginary part of a complex one apart.")
    return Sum(tuple(map(widen, values)), finish)


def tally(metric: nnx.Metric, **inputs: PyTree) -> Tally:
    """The value of an `nnx.metrics` object that is reset, and then updated with each batch's `inputs`.

    A copy is used, so one object can serve in training and in several evaluations at once.
    """
    if not isinstance(metric, nnx.Metric):
        raise TypeError(f"tally needs an nnx.Metric, such as nnx.metrics.Accuracy(), got {checks.brief(metric)}.")
    return Tally(jax.tree.map(jnp.asarray, inputs), metric)


def psnr(outputs: jax.Array, targets: jax.Array, peak: float = 1.0) -> Sum:
    """The peak signal-to-noise ratio in dB, from the whole set's mean squared error."""
    errors = _errors(outputs, targets)
    return summed(_decibels, checks.positive("peak", peak) ** 2 * errors.size, _squared(errors).sum())


def snr(outputs: jax.Array, targets: jax.Array) -> Sum:
    """The signal-to-noise ratio in dB: the whole set's variance over its mean squared error."""
    signal = widen(targets)
    total, noise = signal.sum(), _squared(_errors(outputs, targets)).sum()
    sums = (signal.size, total.real, total.imag, _squared(signal).sum(), noise)
    return summed(lambda n, real, imag, squares, noise: _decibels(squares - (real**2 + imag**2) / n, noise), *sums)


def confusion_matrix(logits: jax.Array, labels: jax.Array) -> Sum:
    """Counts, with a row for each true class and a column for each predicted one.

    Labels that are no class, or that the job's loss leaves out, do not count. Where examples have several tags,
    it is a 2 x 2 matrix for each tag.
    """
    form, count = classes.require_form(logits, labels), classes.count_classes(logits.shape)
    predicted, true, counted = map(unsplit, classes.compare(logits, labels, form))
    counts = jnp.zeros((count, count), jnp.int32).at[true.ravel(), predicted.ravel()].add(counted.ravel())
    return _for_classes_or_tags(logits, labels, counts, _whole_if_unweighted, _whole_if_unweighted)


def macro_f1(logits: jax.Array, labels: jax.Array) -> Sum:
    """The mean F1 score of the classes, or of the tags, that occur among the labels or the predictions.

    Labels that are no class, or that the job's loss leaves out, do not count.
    """
    form, zeros = classes.require_form(logits, labels), jnp.zeros(classes.count_classes(logits.shape), jnp.int32)
    predicted, true, counted = (unsplit(x).ravel() for x in classes.compare(logits, labels, form))
    hits = zeros.at[true].add(counted & (predicted == true))
    mentions = zeros.at[true].add(counted).at[predicted].add(counted)

    def of_tags(matrices: np.ndarray) -> np.ndarray:
        return _mean_f1(matrices[:, 1, 1], matrices[:, 1].sum(-1) + matrices[:, :, 1].sum(-1))

    return _for_classes_or_tags(logits, labels, jnp.stack([hits, mentions]), lambda sums: _mean_f1(*sums), of_tags)


def _for_classes_or_tags(
    logits: jax.Array, labels: jax.Array, sums: jax.Array, of_classes: _Finish, of_tags: _Finish
) -> Sum:
    """One batch cannot tell one-hot rows from tags, so both are counted and the whole set decides."""
    if classes.require_form(logits, labels) != "one-hot":
        return summed(of_classes, sums)
    predicted, true, counted = (x.reshape(-1, x.shape[-1]) for x in classes.compare(logits, labels, "tags"))
    cells = [(counted & (true == row) & (predicted == column)).sum(0) for row in (0, 1) for column in (0, 1)]
    return summed(
        lambda are_tags, sums, matrices: of_tags(matrices) if are_tags else of_classes(sums),
        classes.rows_of_tags(labels),
        sums,
        jnp.stack(cells, axis=-1).reshape(-1, 2, 2),
    )


def _mean_f1(hits: np.ndarray, mentions: np.ndarray) -> np.ndarray:
    return np.sum(2 * hits[mentions > 0] / mentions[mentions > 0]) / np.sum(mentions > 0)


def _whole_if_unweighted(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.int64) if np.array_equal(counts, counts.round()) else counts


def _pairs(outputs: PyTree, targets: PyTree) -> list[tuple[jax.Array, jax.Array]]:
    ours, theirs = by_path(outputs), by_path(targets)
    if ours.keys() != theirs.keys():
        names = [[name_of(path) or "one array" for path in paths] for paths in (ours, theirs)]
        raise ValueError(f"The outputs are {names[0]} and the targets {names[1]}. Give them one structure.")
    return [(ours[path], theirs[path]) for path in ours]


def _squared(values: jax.Array) -> jax.Array:
    return jnp.square(values.real) + jnp.square(values.imag) if jnp.iscomplexobj(values) else jnp.square(values)


def _errors(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    if outputs.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*outputs.shape, 1):
        raise ValueError(
            f"Outputs of shape {outputs.shape} cannot be compared with targets of shape {targets.shape}. "
            "Give the model an output for each target."
        )
    return widen(outputs) - widen(targets).reshape(outputs.shape)


def _decibels(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return 10 * np.log10(signal / noise)
