"""What a step may report, and how each kind of report adds up over batches."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.checks import brief

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mean:
    """A loss or metric with its own weight. Over many batches it is the sum of `total` over the sum of `count`.

    For a loss over the real tokens of padded sequences: `Mean((losses * mask).sum(), mask.sum())`.
    Arrays are summed.
    """

    total: Any
    count: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """Arrays that are summed over batches, and then go through `finish` on the host, in float64."""

    values: tuple[Any, ...]
    finish: Callable[..., Any] = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """A call of `metric.update(**inputs)` that the engine makes on its own copy of the metric."""

    inputs: dict[str, Any]
    metric: nnx.Metric = dataclasses.field(metadata=_STATIC)


@dataclasses.dataclass(frozen=True)
class Latest:
    """A value of which only the last counts."""

    value: Any


Reading = Sum | Tally | Latest


def divide(total: Any, count: Any) -> Any:
    return total / count if count else np.nan


def total_and_count(value: Any, size: int) -> tuple[jax.Array, jax.Array]:
    """A Mean's two sums, or those of a batch mean over `size` examples. Never below float32."""
    if isinstance(value, Mean):
        return widen(value.total).sum(), widen(value.count).sum()
    return widen(value).mean() * size, jnp.asarray(size, jnp.float32)


def widen(value: Any) -> jax.Array:
    array = jnp.asarray(value)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def as_readings(report: Any, size: int, default_name: str) -> dict[str, Reading]:
    """A step's return value, flat and with every value in a form that says how it adds up."""
    if report is None:
        return {}
    readings: dict[str, Reading] = {}
    for name, value in (report if isinstance(report, Mapping) else {default_name: report}).items():
        if not isinstance(name, str):
            raise TypeError(f"Metric names must be strings, got {brief(name)}.")
        if isinstance(value, Mapping):
            readings |= {f"{name}/{k}": v for k, v in as_readings(value, size, default_name).items()}
        elif isinstance(value, Reading):
            readings[name] = value
        elif isinstance(value, Mean | jax.Array | np.ndarray | np.number | int | float):
            readings[name] = Sum(total_and_count(value, size), divide)
        else:
            raise TypeError(
                f"The metric {name!r} must be a number, an array or a Mean, got {brief(value)}. Return several "
                "metrics as a dict, and an nnx.metrics object as nnxfit.metrics.tally(metric, **inputs)."
            )
    return readings


def watched_for_nan(readings: dict[str, Reading]) -> list[Any]:
    """What ends a run if it is not finite: the loss, or else whatever is named like one, or else every mean."""
    means = {name: r.values[0] for name, r in readings.items() if isinstance(r, Sum) and r.finish is divide}
    losses = [total for name, total in means.items() if name.rpartition("/")[2] in ("loss", "total_loss")]
    return losses or [total for name, total in means.items() if "loss" in name.lower()] or list(means.values())


def loss_and_metrics(result: Any) -> tuple[Any, dict[str, Any]]:
    """The two parts of what a loss function or an objective returns."""
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(loss, Mean | jax.Array | np.ndarray | float) or not isinstance(metrics, Mapping):
        raise TypeError(
            f"Expected a loss or (loss, dict of metrics), got {brief(loss)} with {brief(metrics)} as metrics."
        )
    return loss, dict(metrics)


def with_loss(loss: Any, metrics: dict[str, Any]) -> dict[str, Any]:
    """The metrics and the loss. Where the user reports another value as "loss", theirs keeps the name."""
    if metrics.get("loss", loss) is loss:
        return {"loss": loss} | metrics
    return metrics | {"total_loss": loss}
