"""Losses, and metrics that need the whole set.

A step returns these metrics in its dict. Their sums build up on the device, and they are finished once
for each evaluation or history row, so they do not depend on the batch size.
"""

import numbers
from collections.abc import Callable, Sequence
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
from nnxfit._steps import classes, roc, smoothed
from nnxfit._steps.readings import Sum, Tally, scalar_loss, standing_for, widen
from nnxfit._steps.supervised import heads

__all__ = [
    "auroc", "confusion_matrix", "cross_entropy", "iou", "l1", "macro_f1", "mse", "perplexity", "precision", "psnr",
    "recall", "snr", "summed", "tally", "top_k",
]  # fmt: skip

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
    return _of_each_class(logits, labels, lambda hits, true, predicted: 2 * hits / (true + predicted), per_class=False)


def precision(logits: jax.Array, labels: jax.Array, *, per_class: bool = False) -> Sum:
    """The share of a class's predictions that are right, or 0 if it has none, as the mean over the classes or tags.

    Classes count as in `macro_f1`. With `per_class`, it is a vector, with NaN for those that never occur.

    >>> def eval_step(model, batch):
    ...     return {"precision": precision(model(batch[0]), batch[1], per_class=True)}
    """
    return _of_each_class(logits, labels, lambda hits, true, predicted: hits / predicted, per_class)


def recall(logits: jax.Array, labels: jax.Array, *, per_class: bool = False) -> Sum:
    """The share of a class's examples that are found, or 0 if it has none. The rest is as for `precision`."""
    return _of_each_class(logits, labels, lambda hits, true, predicted: hits / true, per_class)


def iou(logits: jax.Array, labels: jax.Array, *, per_class: bool = False) -> Sum:
    """Intersection over union, of all the whole set's pixels at once. The rest is as for `precision`."""
    return _of_each_class(logits, labels, lambda hits, true, predicted: hits / (true + predicted - hits), per_class)


def top_k(logits: jax.Array, labels: jax.Array, k: int = 5) -> Sum:
    """The share of labels that are among the `k` highest logits. Of equal logits, the first is the higher.

    Labels count as in `macro_f1`. It is NaN where examples have several tags.

    >>> def eval_step(model, batch):
    ...     return {"top_3": top_k(model(batch[0]), batch[1], k=3)}
    """
    form, k = classes.require_form(logits, labels), checks.whole("k", k)
    if form == "binary" or k > logits.shape[-1]:
        raise ValueError(f"top_k needs a logit for each class, and k={k} or more of them, got shape {logits.shape}.")
    _, true, counted = classes.compare(logits, labels, form)
    offset = jnp.arange(logits.shape[-1]) - true[..., None]
    own = jnp.where(offset == 0, logits, 0).sum(-1, keepdims=True)
    ahead = (~(logits <= own) | ((logits == own) & (offset < 0))).sum(-1)  # NaN is ahead of everything
    tags = classes.rows_of_tags(labels) if form == "one-hot" else 0
    return summed(
        lambda hits, n, tags: np.nan if tags else hits / n, (counted & (ahead < k)).sum(), counted.sum(), tags
    )


def auroc(outputs: jax.Array, labels: jax.Array) -> Tally:
    """The area under the ROC curve. It is exact for small sets, and within 1e-3 for any.

    Args:
        outputs: logits or probabilities. One output is the score of class 1. Of several classes, each is scored
            against the rest by its probability, and each tag by its own output.
        labels: they count as in `macro_f1`.

    Returns:
        The mean over the classes or tags that have both positive and negative examples, or NaN if none has.

    >>> def eval_step(model, batch):
    ...     return {"auroc": auroc(model(batch[0]), batch[1])}
    """
    return roc.tally(outputs, labels)


def perplexity(logits: jax.Array, labels: jax.Array) -> Sum:
    """The exponential of the whole set's mean cross-entropy, over the labels that count as in `macro_f1`.

    Each output goes with the label at its own position. A `loss_fn` gets a language model's labels that way.

    >>> def loss_fn(logits, labels):
    ...     return cross_entropy(smoothing=0.1)(logits, labels), {"perplexity": perplexity(logits, labels)}
    """
    form = classes.known_form(logits, labels)
    losses, counted = classes.cross_entropy(logits, labels, form)[0], classes.compare(logits, labels, form).counted
    mean = classes.weighted_mean(losses, counted, None)
    return summed(lambda total, count: np.exp(total / count), mean.total, mean.count)


def cross_entropy(
    *, smoothing: float = 0.0, class_weights: Sequence[float] | jax.typing.ArrayLike | None = None, ignore: int = -100
) -> Callable[[PyTree, jax.Array], jax.Array]:
    """Makes a `loss_fn` that equals PyTorch's `cross_entropy`, with the classes on the last axis.

    Args:
        smoothing: the part of each target that is spread evenly over all classes.
        class_weights: a weight for each class. A single logit, or a tag, has the two classes 0 and 1.
        ignore: a label to leave out of the loss and of the class metrics. -100 is left out in any case.

    Returns:
        A function of logits and labels, which may be class numbers, one-hot rows or probabilities.

    >>> loss_fn = cross_entropy(smoothing=0.1, class_weights=[1, 3], ignore=255)
    >>> round(float(loss_fn(jnp.array([[2.0, 0.0], [5.0, 1.0]]), jnp.array([0, 255]))), 4)
    0.4396
    """
    if not isinstance(smoothing, numbers.Real) or not 0 <= smoothing < 1:
        raise ValueError(f"smoothing must be at least 0 and below 1, such as 0.1, got {checks.brief(smoothing)}.")
    if not isinstance(ignore, numbers.Integral):
        raise TypeError(f"ignore must be one label, such as 255, got {checks.brief(ignore)}.")
    weights = None if class_weights is None else np.asarray(class_weights)
    if weights is not None and not (
        weights.ndim == 1 and weights.dtype.kind in "iuf" and np.isfinite(weights).all() and (weights >= 0).all()
    ):
        raise ValueError(f"class_weights must be a list of a finite weight of 0 or more for each class, got {weights}.")

    def cross_entropy(logits: PyTree, labels: jax.Array) -> jax.Array:
        logits, labels = heads(logits, jnp.asarray(labels))[""]
        mean = smoothed.cross_entropy(logits, labels, float(smoothing), weights, int(ignore))
        return standing_for(scalar_loss(mean), mean)

    return cross_entropy


def _of_each_class(logits: jax.Array, labels: jax.Array, score: Callable[..., np.ndarray], per_class: bool) -> Sum:
    """`score(hits, true, predicted)` gets the whole set's counts for each class or tag."""
    form, zeros = classes.require_form(logits, labels), jnp.zeros(classes.count_classes(logits.shape), jnp.int32)
    predicted, true, counted = (unsplit(x).ravel() for x in classes.compare(logits, labels, form))
    counts = [zeros.at[true].add(counted & (predicted == true)), *(zeros.at[x].add(counted) for x in (true, predicted))]

    def finish(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        scores, occurs = np.nan_to_num(score(hits, true, predicted)), true + predicted > 0
        return np.where(occurs, scores, np.nan) if per_class else scores[occurs].sum() / occurs.sum()

    def of_tags(matrices: np.ndarray) -> np.ndarray:
        return finish(matrices[:, 1, 1], matrices[:, 1].sum(-1), matrices[:, :, 1].sum(-1))

    return _for_classes_or_tags(logits, labels, jnp.stack(counts), lambda sums: finish(*sums), of_tags)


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
