"""Losses, and metrics that need the whole set.

A step returns these metrics in its dict. Their sums build up on the device, and they are finished once
for each evaluation or history row, so they do not depend on the batch size.

The examples need no model, so they pass an empty `nnx.Sequential()` and take the outputs from the data.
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
from nnxfit._base.task import PADDING, Task, ignored_by
from nnxfit._steps import classes, roc
from nnxfit._steps.losses import carrying
from nnxfit._steps.readings import Mean, Sum, Tally, scalar_loss, standing_for, widen
from nnxfit._steps.supervised import paired
from nnxfit._types import Metric, PyTree

__all__ = [
    "auroc",
    "confusion_matrix",
    "cross_entropy",
    "iou",
    "l1",
    "macro_f1",
    "mse",
    "perplexity",
    "precision",
    "psnr",
    "recall",
    "snr",
    "summed",
    "tally",
    "top_k",
]

_Finish = Callable[[np.ndarray], np.ndarray]


@carrying(Task("regression"))
def mse(outputs: PyTree, targets: PyTree) -> jax.Array:
    """The mean squared error, for use as `loss_fn`.

    Args:
        outputs: the model's outputs: an array, or a dict or tuple of arrays.
        targets: the wanted outputs, in the same structure.

    Returns:
        A scalar. With several outputs, it is the sum of their mean errors.

    >>> from nnxfit import metrics
    >>> float(metrics.mse(np.array([1.0, 5.0]), np.array([1.0, 2.0])))
    4.5
    """
    return reduce(add, (classes.squared(_errors(*pair)).mean() for pair in _pairs(outputs, targets)))


@carrying(Task("regression"))
def l1(outputs: PyTree, targets: PyTree) -> jax.Array:
    """The mean absolute error, for use as `loss_fn`.

    Args:
        outputs: the model's outputs: an array, or a dict or tuple of arrays.
        targets: the wanted outputs, in the same structure.

    Returns:
        A scalar. With several outputs, it is the sum of their mean errors.

    >>> from nnxfit import metrics
    >>> float(metrics.l1(np.array([1.0, 5.0]), np.array([1.0, 2.0])))
    1.5
    """
    return reduce(add, (jnp.abs(_errors(*pair)).mean() for pair in _pairs(outputs, targets)))


def summed(finish: Callable[..., Metric], *values: jax.typing.ArrayLike) -> Sum:
    """Makes a metric of your own from sums over all batches.

    Args:
        finish: `finish(*sums)` gets the sums as float64 NumPy arrays, and returns a number, an array or a dict of them.
        *values: this batch's real numbers or arrays. Each is added up over the batches.

    Returns:
        A metric for a step to return. Its value is `finish(*sums)`.

    >>> from nnxfit import evaluate, metrics
    >>> def eval_step(model, batch):
    ...     errors = batch[0] - batch[1]
    ...     return {"rmse": metrics.summed(lambda total, n: (total / n) ** 0.5, (errors**2).sum(), errors.size)}
    >>> evaluate(nnx.Sequential(), (np.array([1.0, 7.0]), np.zeros(2)), eval_step, batch_size=1)
    {'rmse': 5.0}
    """
    checks.function("finish", finish, "of the sums")
    if any(map(jnp.iscomplexobj, values)):
        raise TypeError("summed takes real values. Pass the real and the imaginary part of a complex value separately.")
    return Sum(tuple(map(widen, values)), finish)


def tally(metric: nnx.Metric, **inputs: PyTree) -> Tally:
    """Lets a step report an `nnx.metrics` object, which is reset and then updated with each batch.

    Args:
        metric: an `nnx.Metric`. It is copied, so one object can serve in training and in several evaluations at once.
        **inputs: this batch's arguments for `metric.update`.

    Returns:
        A metric for a step to return. Its value is `metric.compute()`.

    >>> from nnxfit import evaluate, metrics
    >>> average = nnx.metrics.Average()
    >>> def eval_step(model, batch):
    ...     return {"mean": metrics.tally(average, values=batch["x"])}
    >>> evaluate(nnx.Sequential(), {"x": np.array([1.0, 7.0])}, eval_step, batch_size=1)
    {'mean': 4.0}
    """
    if not isinstance(metric, nnx.Metric):
        raise TypeError(f"tally needs an nnx.Metric, such as nnx.metrics.Accuracy(), got {checks.brief(metric)}.")
    return Tally(jax.tree.map(jnp.asarray, inputs), metric)


def psnr(outputs: jax.Array, targets: jax.Array, peak: float = 1.0) -> Sum:
    """The peak signal-to-noise ratio in dB, from the mean squared error over the whole data set.

    Args:
        outputs: the model's outputs.
        targets: the clean signal, with the shape of `outputs`.
        peak: the largest value that the signal can have, such as 1 or 255.

    Returns:
        A metric for a step to return.

    >>> from nnxfit import evaluate, metrics
    >>> outputs, targets = np.array([9.0, 1.0]), np.array([10.0, 0.0])
    >>> def eval_step(model, batch):
    ...     return {"psnr": metrics.psnr(*batch, peak=10)}
    >>> evaluate(nnx.Sequential(), (outputs, targets), eval_step)
    {'psnr': 20.0}
    """
    errors = _errors(outputs, targets)
    return summed(_decibels, checks.positive("peak", peak) ** 2 * errors.size, classes.squared(errors).sum())


def snr(outputs: jax.Array, targets: jax.Array) -> Sum:
    """The signal-to-noise ratio in dB: the variance of all targets, divided by the mean squared error.

    Args:
        outputs: the model's outputs.
        targets: the clean signal, with the shape of `outputs`.

    Returns:
        A metric for a step to return.

    >>> from nnxfit import evaluate, metrics
    >>> outputs, targets = np.array([9.0, -9.0]), np.array([10.0, -10.0])
    >>> def eval_step(model, batch):
    ...     return {"snr": metrics.snr(*batch)}
    >>> evaluate(nnx.Sequential(), (outputs, targets), eval_step)
    {'snr': 20.0}
    """
    signal = widen(targets)
    total, noise = signal.sum(), classes.squared(_errors(outputs, targets)).sum()
    sums = (signal.size, total.real, total.imag, classes.squared(signal).sum(), noise)
    return summed(lambda n, real, imag, squares, noise: _decibels(squares - (real**2 + imag**2) / n, noise), *sums)


def confusion_matrix(logits: jax.Array, labels: jax.Array) -> Sum:
    """Counts how often each class is predicted as each other class.

    Args:
        logits: the model's outputs, with the classes on the last axis.
        labels: class numbers, one-hot rows or multi-label tags. A label does not count if it is not a class, such as
            -100, or if the run's loss leaves it out.

    Returns:
        A metric for a step to return. Its value has a row for each true class and a column for each predicted class.
        With multi-label tags, it is a 2 x 2 matrix for each tag.

    >>> from nnxfit import evaluate, metrics
    >>> logits, labels = np.eye(2)[[0, 1, 1, 1]], np.array([0, 0, 1, 1])  # predicts 0, 1, 1, 1
    >>> def eval_step(model, batch):
    ...     return {"confusion": metrics.confusion_matrix(*batch)}
    >>> evaluate(nnx.Sequential(), (logits, labels), eval_step)["confusion"].tolist()
    [[1, 1], [0, 2]]
    """
    form, count = classes.require_form(logits, labels), classes.count_classes(logits.shape)
    predicted, true, counted = map(unsplit, classes.compare(logits, labels, form))
    counts = jnp.zeros((count, count), jnp.int32).at[true.ravel(), predicted.ravel()].add(counted.ravel())
    return _for_classes_or_tags(logits, labels, counts, _whole_if_unweighted, _whole_if_unweighted)


def macro_f1(logits: jax.Array, labels: jax.Array) -> Sum:
    """The F1 score of each class or multi-label tag, averaged with equal weights.

    Args:
        logits: the model's outputs, with the classes on the last axis.
        labels: class numbers, one-hot rows or multi-label tags. A label does not count if it is not a class, such as
            -100, or if the run's loss leaves it out.

    Returns:
        A metric for a step to return. Its value is the mean over the classes or tags that occur in the labels or the
        predictions.

    >>> from nnxfit import evaluate, metrics
    >>> logits, labels = np.eye(2)[[0, 1, 1, 1]], np.array([0, 0, 1, 1])  # predicts 0, 1, 1, 1
    >>> def eval_step(model, batch):
    ...     return {"f1": metrics.macro_f1(*batch)}
    >>> evaluate(nnx.Sequential(), (logits, labels), eval_step)
    {'f1': 0.733...}
    """
    return _of_each_class(logits, labels, lambda hits, true, predicted: 2 * hits / (true + predicted), per_class=False)


def precision(logits: jax.Array, labels: jax.Array, *, per_class: bool = False) -> Sum:
    """For each class, the fraction of its predictions that are right. It is 0 for a class that is never predicted.

    Args:
        logits: the model's outputs, with the classes on the last axis.
        labels: class numbers, one-hot rows or multi-label tags. A label does not count if it is not a class, such as
            -100, or if the run's loss leaves it out.
        per_class: whether to give a value for each class or tag, in place of their mean.

    Returns:
        A metric for a step to return. A class that occurs in neither the labels nor the predictions is left out of the
        mean, and is NaN with `per_class`.

    >>> from nnxfit import evaluate, metrics
    >>> logits, labels = np.eye(2)[[0, 1, 1, 1]], np.array([0, 0, 1, 1])  # predicts 0, 1, 1, 1
    >>> def eval_step(model, batch):
    ...     return {"precision": metrics.precision(*batch, per_class=True)}
    >>> evaluate(nnx.Sequential(), (logits, labels), eval_step)["precision"].round(2).tolist()
    [1.0, 0.67]
    """
    return _of_each_class(logits, labels, lambda hits, true, predicted: hits / predicted, per_class)


def recall(logits: jax.Array, labels: jax.Array, *, per_class: bool = False) -> Sum:
    """For each class, the fraction of its examples that are predicted right. It is 0 for a class without examples.

    Args:
        logits: the model's outputs, with the classes on the last axis.
        labels: class numbers, one-hot rows or multi-label tags. A label does not count if it is not a class, such as
            -100, or if the run's loss leaves it out.
        per_class: whether to give a value for each class or tag, in place of their mean.

    Returns:
        A metric for a step to return. A class that occurs in neither the labels nor the predictions is left out of the
        mean, and is NaN with `per_class`.

    >>> from nnxfit import evaluate, metrics
    >>> logits, labels = np.eye(2)[[0, 1, 1, 1]], np.array([0, 0, 1, 1])  # predicts 0, 1, 1, 1
    >>> def eval_step(model, batch):
    ...     return {"recall": metrics.recall(*batch)}
    >>> evaluate(nnx.Sequential(), (logits, labels), eval_step)
    {'recall': 0.75}
    """
    return _of_each_class(logits, labels, lambda hits, true, predicted: hits / true, per_class)


def iou(logits: jax.Array, labels: jax.Array, *, per_class: bool = False) -> Sum:
    """Intersection over union, computed over all pixels of the whole data set at once.

    Args:
        logits: the model's outputs, with the classes on the last axis.
        labels: class numbers, one-hot rows or multi-label tags. A label does not count if it is not a class, such as
            -100, or if the run's loss leaves it out.
        per_class: whether to give a value for each class or tag, in place of their mean.

    Returns:
        A metric for a step to return. A class that occurs in neither the labels nor the predictions is left out of the
        mean, and is NaN with `per_class`.

    >>> from nnxfit import evaluate, metrics
    >>> logits, labels = np.eye(2)[[0, 1, 1, 1]], np.array([0, 0, 1, 1])  # predicts 0, 1, 1, 1
    >>> def eval_step(model, batch):
    ...     return {"iou": metrics.iou(*batch, per_class=True)}
    >>> evaluate(nnx.Sequential(), (logits, labels), eval_step)["iou"].round(2).tolist()
    [0.5, 0.67]
    """
    return _of_each_class(logits, labels, lambda hits, true, predicted: hits / (true + predicted - hits), per_class)


def top_k(logits: jax.Array, labels: jax.Array, k: int = 5) -> Sum:
    """The fraction of labels that are among the `k` highest logits. If logits are equal, the first ranks higher.

    Args:
        logits: the model's outputs, with the classes on the last axis.
        labels: class numbers, one-hot rows or multi-label tags. A label does not count if it is not a class, such as
            -100, or if the run's loss leaves it out.
        k: how many of the highest logits count as a hit.

    Returns:
        A metric for a step to return. With multi-label tags, its value is NaN.

    >>> from nnxfit import evaluate, metrics
    >>> logits, labels = np.array([[3.0, 2.0, 1.0], [3.0, 2.0, 1.0]]), np.array([1, 2])
    >>> def eval_step(model, batch):
    ...     return {"top_2": metrics.top_k(*batch, k=2)}
    >>> evaluate(nnx.Sequential(), (logits, labels), eval_step)
    {'top_2': 0.5}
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
        outputs: logits or probabilities. A single output is the score of class 1. With several classes, each is
            compared with the rest by its probability. With multi-label tags, each tag is scored by its own output.
        labels: class numbers, one-hot rows or multi-label tags. A label does not count if it is not a class, such as
            -100, or if the run's loss leaves it out.

    Returns:
        A metric for a step to return. Its value is the mean over the classes or tags that have both positive and
        negative examples, or NaN if there are none.

    >>> from nnxfit import evaluate, metrics
    >>> scores, labels = np.array([[0.1], [0.4], [0.3], [0.8]]), np.array([0, 0, 1, 1])
    >>> def eval_step(model, batch):
    ...     return {"auroc": metrics.auroc(*batch)}
    >>> evaluate(nnx.Sequential(), (scores, labels), eval_step)
    {'auroc': 0.75}
    """
    return roc.tally(outputs, labels)


def perplexity(logits: jax.Array, labels: jax.Array) -> Sum:
    """The exponential of the mean cross-entropy over the whole data set.

    Each output is compared with the label at the same position. A `loss_fn` gets a language model's labels already
    aligned in this way.

    Args:
        logits: the model's outputs, with the classes on the last axis.
        labels: class numbers, one-hot rows or multi-label tags. A label does not count if it is not a class, such as
            -100, or if the run's loss leaves it out.

    Returns:
        A metric for a step to return.

    >>> from nnxfit import evaluate, metrics
    >>> logits, labels = np.zeros((2, 8)), np.array([3, 5])
    >>> def eval_step(model, batch):
    ...     return {"perplexity": metrics.perplexity(*batch)}
    >>> round(evaluate(nnx.Sequential(), (logits, labels), eval_step)["perplexity"], 3)
    8.0
    """
    form = classes.known_form(logits, labels)
    losses, _ = classes.cross_entropy(logits, labels, form, (PADDING,), classes.convention.value.are_probabilities)
    mean = classes.weighted_mean(losses, classes.compare(logits, labels, form).counted, None)
    return summed(lambda total, count: np.exp(total / count), mean.total, mean.count)


def cross_entropy(
    *, smoothing: float = 0.0, class_weights: Sequence[float] | jax.typing.ArrayLike | None = None, ignore: int = -100
) -> Callable[[PyTree, jax.Array], jax.Array]:
    """Makes a `loss_fn` that equals PyTorch's `cross_entropy`, with the classes on the last axis.

    Args:
        smoothing: the part of each target that is spread evenly over all classes.
        class_weights: a weight for each class. A single logit, or a tag, has the two classes 0 and 1.
        ignore: a label to leave out of the loss and of the class metrics. -100 is always left out too.

    Returns:
        A function of logits and labels, which may be class numbers, one-hot rows or probabilities.

    >>> from nnxfit import metrics
    >>> loss_fn = metrics.cross_entropy(smoothing=0.1, class_weights=[1, 3], ignore=255)
    >>> round(float(jax.jit(loss_fn)(np.array([[2.0, 0.0], [5.0, 1.0]]), np.array([0, 255]))), 4)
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

    scale = None if weights is None else tuple(weights.tolist())
    left_out = sorted({*(i for i, weight in enumerate(scale or ()) if weight == 0), *([int(ignore)] * (ignore >= 0))})

    @carrying(Task("classes", ignore=ignore), tuple(left_out))
    def cross_entropy(logits: PyTree, labels: jax.Array) -> jax.Array:
        logits, labels = paired(logits, jnp.asarray(labels))[""]
        form, declared = classes.known_form(logits, labels), classes.convention.value.declared
        are_probabilities = declared is not None and declared.outputs == "probabilities"
        ignored = (*ignored_by(declared), int(ignore))
        losses, weight = classes.cross_entropy(
            logits, labels, form, ignored, are_probabilities, float(smoothing), scale
        )
        if form == "one-hot":  # a row of zeros is padding too
            losses, weight = (jnp.where(labels.max(-1) > 0, each, 0) for each in (losses, weight))
        mean = Mean(losses.sum(), weight.sum())
        return standing_for(scalar_loss(mean), mean)

    return cross_entropy


def _of_each_class(logits: jax.Array, labels: jax.Array, score: Callable[..., np.ndarray], per_class: bool) -> Sum:
    """`score(hits, true, predicted)` gets the whole set's counts for each class or tag."""
    form, zeros = classes.require_form(logits, labels), jnp.zeros(classes.count_classes(logits.shape), jnp.int32)
    predicted, true, counted = (unsplit(x).ravel() for x in classes.compare(logits, labels, form))
    counts = [zeros.at[true].add(counted & (predicted == true)), *(zeros.at[x].add(counted) for x in (true, predicted))]
    left_out = classes.convention.value.left_out if classes.known_form(logits, labels) in ("index", "one-hot") else ()

    def finish(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        scores = np.nan_to_num(score(hits, true, predicted))
        occurs = (true + predicted > 0) & ~np.isin(np.arange(len(true)), left_out)
        return np.where(occurs, scores, np.nan) if per_class else scores[occurs].sum() / occurs.sum()

    def of_tags(matrices: np.ndarray) -> np.ndarray:
        return finish(matrices[:, 1, 1], matrices[:, 1].sum(-1), matrices[:, :, 1].sum(-1))

    return _for_classes_or_tags(logits, labels, jnp.stack(counts), lambda sums: finish(*sums), of_tags)


def _for_classes_or_tags(
    logits: jax.Array, labels: jax.Array, sums: jax.Array, of_classes: _Finish, of_tags: _Finish
) -> Sum:
    """Counts both as classes and as tags. One batch cannot show which the labels are, so the whole set decides."""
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


def _errors(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    if outputs.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*outputs.shape, 1):
        raise ValueError(
            f"Outputs of shape {outputs.shape} cannot be compared with targets of shape {targets.shape}. "
            "Give the model an output for each target."
        )
    return widen(outputs) - widen(targets).reshape(outputs.shape)


def _decibels(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return 10 * np.log10(signal / noise)
