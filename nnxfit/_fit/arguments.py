"""Checks of `fit`'s arguments that need neither data nor a device."""

import zlib
from collections.abc import Mapping
from typing import Any

from flax import nnx

from nnxfit._base import checks, cluster, devices
from nnxfit._base.graph import Graph, without_intermediates
from nnxfit._callbacks.best import Best
from nnxfit._callbacks.checkpoint import Checkpoint
from nnxfit._callbacks.early_stop import EarlyStop
from nnxfit._callbacks.evaluate import Evaluate
from nnxfit._callbacks.user import Callback
from nnxfit._loop.period import Period

_ORDER = "fit(model, train_ds, test_ds, optimizer, loss_fn, num_epochs, eval_step, ...)"


def is_transformation(value: Any) -> bool:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))


def check_order(
    model: Any, train_ds: Any, test_ds: Any, optimizer: Any, loss_fn: Any, eval_step: Any, train_step: Any
) -> None:
    checks.model(model, _ORDER)
    for name, data in (("train_ds", train_ds), ("test_ds", test_ds)):
        if isinstance(data, nnx.Optimizer | nnx.Module) or is_transformation(data):
            raise TypeError(
                f"{name} must be data, got {checks.brief(data)}. The order is {_ORDER}. Without a test set, "
                "pass optimizer= by name."
            )
    if not (optimizer is None or isinstance(optimizer, nnx.Optimizer) or is_transformation(optimizer)):
        several = list(optimizer.values()) if isinstance(optimizer, Mapping) else optimizer
        if (
            not isinstance(several, tuple | list)
            or not several
            or not all(isinstance(x, nnx.Optimizer) for x in several)
        ):
            raise TypeError(
                "optimizer must be an nnx.Optimizer, an optax transformation such as optax.adam(1e-3), or None, "
                f"got {checks.brief(optimizer)}. The order is {_ORDER}."
            )
        if train_step is None:
            raise TypeError("Several optimizers need a train_step(model, optimizer, batch, clock) that uses them.")
    forms = {
        "loss_fn": (loss_fn, f"loss_fn(outputs, labels), in the order {_ORDER}"),
        "eval_step": (eval_step, "eval_step(model, batch)"),
        "train_step": (train_step, "train_step(model, optimizer, batch, clock)"),
    }
    for name, (function, form) in forms.items():
        if function is not None:
            checks.function(name, function, form)


def period(name: str, value: Any) -> Period:
    if not isinstance(value, Period):
        raise TypeError(f"{name} must be a Period, such as Period(steps=1000), got {checks.brief(value)}.")
    return value


def best(value: Any) -> Best:
    if value is not None and not isinstance(value, Best):
        raise TypeError(f"best must be a Best, such as Best('loss'), got {checks.brief(value)}.")
    return value or Best()


def callbacks(values: Any) -> list[Any]:
    values = list(values) if hasattr(values, "__iter__") else [values]
    for value in values:
        if not isinstance(value, Callback | Evaluate | Checkpoint | EarlyStop):
            raise TypeError(
                f"callbacks takes Callback, Evaluate, Checkpoint and EarlyStop, got {checks.brief(value)}. Wrap a "
                "function as Callback(fn, every=Period(epochs=1)), and pass a Best as best=."
            )
    if sum(isinstance(value, Checkpoint) for value in values) > 1:
        raise ValueError("A run takes one Checkpoint: two would remove each other's checkpoints.")
    return values


def evaluations(test_ds: Any, eval_freq: Period, callbacks: list[Any]) -> list[Evaluate]:
    """Every scored data set, `test_ds` first."""
    found = [] if test_ds is None else [Evaluate(test_ds, every=eval_freq, name="test")]
    found += [callback for callback in callbacks if isinstance(callback, Evaluate)]
    if len(set(names := [each.name for each in found])) < len(names):
        raise ValueError(f"Each evaluated set needs a name of its own ('test' is test_ds), got {names}.")
    return found


def refuse_saving(resume: bool, callbacks: list[Any]) -> None:
    if resume or any(isinstance(callback, Checkpoint) for callback in callbacks):
        raise ValueError(f"{'resume=True' if resume else 'Checkpoint'} needs a ckpt_dir, got None.")


def require_agreement(model: nnx.Module, callbacks: list[Any], **settings: Any) -> None:
    """Processes that disagree would hang, or silently train different models."""
    if not cluster.several():
        return
    graph = Graph(without_intermediates(model))
    local = [a for a in graph.arrays if getattr(a, "is_fully_addressable", True)]
    weights = 0
    for array in local:
        weights = zlib.crc32(devices.to_host([array])[0].tobytes(), weights)
    periods = [(type(c).__name__, *(getattr(c, k, None) for k in ("every", "after", "max_batches"))) for c in callbacks]
    derived = {"the callbacks": periods, "the model's initial state (a checksum; use one seed)": weights}
    cluster.require_equal({name: repr(value) for name, value in (settings | derived).items()})
