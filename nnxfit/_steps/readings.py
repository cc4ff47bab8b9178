"""What a step may report, and how each kind of report adds up over batches."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.checks import brief
from nnxfit._base.text import add_uniquely
from nnxfit._compiler import means
from nnxfit._types import Leaf, Metric, PyTree

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mean:
    """A loss or metric with its own weight. Over many batches, it is the sum of `total` divided by the sum of `count`.

    For a loss over the real tokens of padded sequences, write `Mean((losses * mask).sum(), mask.sum())`.

    Attributes:
        total: the sum of the values in this batch. An array is summed.
        count: the number of those values, or their total weight. An array is summed. If both are arrays and their
            shapes differ, there is a warning.

    >>> from nnxfit import Mean, evaluate
    >>> def eval_step(model, batch):
    ...     return {"length": Mean(batch["length"] * batch["mask"], batch["mask"])}
    >>> data = {"length": np.array([2.0, 4.0, 9.0]), "mask": np.array([1, 1, 0])}
    >>> evaluate(nnx.Sequential(), data, eval_step)
    {'length': 3.0}
    """

    total: Leaf
    count: Leaf


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """Arrays that are summed over batches, and then go through `finish` on the host, in float64."""

    values: tuple[Leaf, ...]
    finish: Callable[..., Metric] = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """A call of `metric.update(**inputs)` that the engine makes on its own copy of the metric.

    `weights` names the input that sample weights multiply, if there is one. Where `counts` is false, no call is made.
    """

    inputs: dict[str, PyTree]
    metric: nnx.Metric = dataclasses.field(metadata=_STATIC)
    weights: str | None = dataclasses.field(default=None, metadata=_STATIC)
    counts: Leaf = None


@dataclasses.dataclass(frozen=True)
class Latest:
    """A value of which only the last counts."""

    value: Leaf


Reading = Sum | Tally | Latest


def divide(total: Leaf, count: Leaf) -> Metric:
    return total / count if count else np.nan


# For the step that is being traced: the scalars of `standing_for` by id, each with what it stands for.
_exact: ContextVar[dict[int, tuple[jax.Array, Mean | Sum]]] = ContextVar("exact")


@contextmanager
def tracing_a_step() -> Iterator[None]:
    token = _exact.set(_exact.get({}))
    try:
        yield
    finally:
        _exact.reset(token)


def standing_for(scalar: jax.Array, exact: Mean | Sum) -> jax.Array:
    """Returns `scalar`. If a step reports this very array, `exact` is added up in its place.

    So a function can return a plain number, and its metric is still exact when batches differ in their padding.
    """
    _exact.get({})[id(scalar)] = (scalar, exact)
    return scalar


def _as_exact(value: PyTree) -> PyTree:
    return _exact.get({}).get(id(value), (None, value))[1]


def total_and_count(value: PyTree, size: int) -> tuple[jax.Array, jax.Array]:
    """A Mean's two sums, or those of a batch mean over `size` examples. Never below float32."""
    if isinstance(mean := _as_exact(value), Mean):
        return widen(mean.total).sum(), widen(mean.count).sum()
    return widen(value).mean() * size, jnp.asarray(size, jnp.float32)


def scalar_loss(loss: Mean | Leaf) -> jax.Array:
    """What the gradient is taken of. A batch with nothing to count has the loss 0."""
    if isinstance(loss, Mean):
        total, count = total_and_count(loss, 0)
        return total / jax.lax.stop_gradient(jnp.where(count > 0, count, 1))
    return widen(loss).mean()


def widen(value: Leaf) -> jax.Array:
    array = jnp.asarray(value)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def as_readings(report: PyTree, size: int, default_name: str) -> dict[str, Reading]:
    """A step's return value, flat and with every value in a form that says how it adds up."""
    if report is None:
        return {}
    readings: dict[str, Reading] = {}
    for name, value in (report if isinstance(report, Mapping) else {default_name: report}).items():
        if not isinstance(name, str):
            raise TypeError(f"Metric names must be strings, got {brief(name)}.")
        if isinstance(value, Mapping):
            for inner, reading in as_readings(value, size, default_name).items():
                add_uniquely(readings, f"{name}/{inner}", reading)
        elif isinstance(exact := _as_exact(value), Reading):
            add_uniquely(readings, name, exact)
        elif isinstance(value, Mean | jax.Array | np.ndarray | np.number | int | float):
            _check_mean(name, value)
            add_uniquely(readings, name, Sum(total_and_count(value, size), divide))
        else:
            raise TypeError(
                f"The metric {name!r} must be a number, an array or a Mean, got {brief(value)}. Return several "
                "metrics as a dict, and an nnx.metrics object as nnxfit.metrics.tally(metric, **inputs)."
            )
    return readings


def _check_mean(name: str, value: PyTree) -> None:
    total, count = (value.total, value.count) if isinstance(value, Mean) else (value, 1)
    if jnp.iscomplexobj(total):
        raise TypeError(f"{name!r} must be real, and is complex. Take jnp.abs of it, or its real part.")
    shapes = [jnp.shape(total), jnp.shape(count)]
    if all(shapes) and len({tuple(size for size in shape if size != 1) for shape in shapes}) > 1:
        warnings.warn(
            f"The Mean for {name!r} has a total of shape {shapes[0]} and a count of shape {shapes[1]}. Each is "
            "summed as it is, with no broadcasting. To count each value of the total, pass "
            "jnp.broadcast_to(count, total.shape). If the sums are what you want, pass count.sum().",
            stacklevel=1,
        )


def watched_for_nan(readings: dict[str, Reading]) -> list[Leaf]:
    """The values that end a run if not finite: the loss, or else metrics named like a loss, or else all means."""
    means = {name: r.values[0] for name, r in readings.items() if isinstance(r, Sum) and r.finish is divide}
    losses = [total for name, total in means.items() if name.rpartition("/")[2] in ("loss", "total_loss")]
    return losses or [total for name, total in means.items() if "loss" in name.lower()] or list(means.values())


def as_mean(loss: PyTree, rows: int) -> jax.Array:
    """The loss as a mean over examples. One that has a count of its own is divided by the examples instead."""
    return total_and_count(loss, rows)[0] / rows if is_a_mean(loss) else scalar_loss(loss)


def is_a_mean(loss: PyTree) -> bool:
    """Whether a loss has a count of its own."""
    return isinstance(_as_exact(loss), Mean)


def loss_and_metrics(result: PyTree) -> tuple[PyTree, dict[str, PyTree]]:
    """The two parts of what a loss function or an objective returns. Logits in the place of the metrics give none."""
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    metrics = {} if logits_in(result) is not None else metrics
    if not isinstance(loss, Mean | jax.Array | np.ndarray | float) or not isinstance(metrics, Mapping):
        found = ["an array" if isinstance(each, jax.Array) else brief(each) for each in (loss, metrics)]
        raise TypeError(
            f"Expected a loss, (loss, metrics) or (loss, logits), got {found[0]} and {found[1]}. Return several "
            "metrics as a dict."
        )
    return loss, dict(metrics)


def logits_in(result: PyTree) -> jax.Array | None:
    is_pair = isinstance(result, tuple) and len(result) == 2
    return result[1] if is_pair and isinstance(result[1], jax.Array) and result[1].ndim else None


def over_batches(loss: Callable[[PyTree, PyTree], jax.Array], model: PyTree, batch: PyTree, rows: int) -> Sum | None:
    """A reading that adds up to the loss of all batches as one, where `loss` has means with counts of their own."""
    if (terms := means.counted_means(loss, model, batch)) is None:
        return None

    def value(added: jax.Array) -> tuple[jax.Array, PyTree]:
        found, *sums = terms.compute(added=added)
        return found, sums

    (whole, (totals, counts)), slopes = jax.value_and_grad(value, has_aux=True)(jnp.zeros(len(terms.means)))
    rest = whole - (slopes * totals / terms.divisors(counts)).sum()
    sums = (rest * rows, widen(rows), *jnp.stack([slopes * totals, counts], 1).ravel())
    return Sum(sums, SumOfMeans((means.Guard(), *terms.guards)))


@dataclasses.dataclass(frozen=True)
class SumOfMeans:
    """Takes totals and counts, in turns."""

    guards: tuple[means.Guard, ...]

    def __call__(self, *sums: Leaf) -> float:
        return sum(total / guard(count) for guard, total, count in zip(self.guards, sums[::2], sums[1::2], strict=True))


@contextmanager
def explaining_tracers(name: str) -> Iterator[None]:
    """Around the user's code, whose mistakes JAX words in terms of tracers."""
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        is_numpy = isinstance(error, jax.errors.TracerArrayConversionError)
        what = "hands an array to NumPy" if is_numpy else "needs an array's value, as .item(), float() and `if` do"
        fix = "Use jax.numpy in place of NumPy." if is_numpy else "Return the array itself, and branch with jnp.where."
        raise TypeError(
            f"{name} {what}, but it is compiled, and its arrays have no values while it is traced. {fix} To work on "
            "real values, use a Callback or nnxfit.metrics.summed. The error above shows the line."
        ) from error


def with_loss(loss: Mean | Leaf, metrics: dict[str, PyTree], exact: Sum | None = None) -> dict[str, PyTree]:
    """The metrics and the loss, or `exact` for it. If the user reports another "loss", theirs keeps the name."""
    if metrics.get("loss", loss) is loss:
        return {"loss": loss} | metrics | ({"loss": exact} if exact else {})
    return metrics | {"total_loss": exact or loss}


def without_repeated_loss(values: dict[str, Metric]) -> dict[str, Metric]:
    """Leaves out a "total_loss" that equals "loss". Only the values can tell, as when `jax.jit` returns both."""

    def repeats(name: str) -> bool:
        prefix, _, last = name.rpartition("/")
        loss = values.get(f"{prefix}/loss" if prefix else "loss")
        return last == "total_loss" and loss is not None and np.allclose(values[name], loss, rtol=1e-6, atol=0)

    return {name: value for name, value in values.items() if not repeats(name)}
