"""The user's own callbacks."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

import jax
import numpy as np

from nnxfit._base import checks
from nnxfit._base.period import Period, as_period
from nnxfit._compat.classes import instance_of
from nnxfit._engine.engine import Engine
from nnxfit._run.actions import Action, Stage
from nnxfit._run.run import Run, prune
from nnxfit._run.state import Boundary
from nnxfit._types import Json

MAX_STATE_DEPTH = 32
MAX_STATE_ARRAY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Callback:
    """Calls `fn(run)` once every period, after any evaluation at that step.

    `fn` may read or change `run.model` and `run.optimizer`, and may call `run.log` and `run.stop`. If it has the
    methods `state_dict()` and `load_state_dict(state)`, a resumed run restores its state. That state may hold numbers,
    strings, small arrays, and lists, tuples and dicts of them. If `fn` raises `optuna.TrialPruned`, the run ends at
    that step with the status "pruned", and `fit` raises the error again.

    Attributes:
        fn: the function, or a callable object.
        every: a `Period`, or a number of epochs.
        after: `fn` is not called until this much training is done. A `Period`, or a number of epochs.

    >>> from nnxfit import Callback, fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> report = Callback(lambda run: print("epoch", run.epoch), every=2)
    >>> run = fit(model, data, num_epochs=4, callbacks=[report], progress=False)
    epoch 2
    epoch 4
    """

    fn: Callable[[Run], object]
    _: KW_ONLY
    every: Period | int
    after: Period | int | None = None

    def __post_init__(self) -> None:
        checks.function("fn", self.fn, "of the run")
        as_period("every", self.every)
        if self.after is not None:
            as_period("after", self.after)
        if hasattr(self.fn, "state_dict") != hasattr(self.fn, "load_state_dict"):
            raise TypeError("A callback with state needs both state_dict() and load_state_dict(state).")


class CallUser(Action):
    stage = Stage.CALLBACK

    def __init__(self, callback: Callback, run: Run, engine: Engine, key: str, saved: Json) -> None:
        self.key, self._fn, self._run, self._engine = key, callback.fn, run, engine
        self.every = as_period("every", callback.every)
        self.after = None if callback.after is None else as_period("after", callback.after)
        if saved is not None and hasattr(self._fn, "load_state_dict"):
            self._fn.load_state_dict(_decode(saved))

    def act(self, at: Boundary) -> None:
        at.callback = self.key
        try:
            self._engine.state.lend(lambda: self._fn(self._run))
        except Exception as error:
            if not instance_of(error, "optuna", "TrialPruned"):
                raise
            prune(self._run, error)
        self._engine.bind()

    def state(self) -> Json:
        return saved_state(self._fn)


def saved_state(fn: object) -> Json:
    return _encode(fn.state_dict(), 0) if hasattr(fn, "state_dict") else None


def _encode(value: object, depth: int) -> Json:
    if depth > MAX_STATE_DEPTH:
        raise ValueError(f"A callback's state may be nested at most {MAX_STATE_DEPTH} deep.")
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
        array = np.asarray(value)
        if array.nbytes > MAX_STATE_ARRAY_BYTES:
            raise ValueError("An array in a callback's state may have 16 MiB. Keep larger ones in the model.")
        dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str
        return {"array": [dtype, array.shape, base64.b64encode(array.tobytes()).decode()]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(k, depth + 1), _encode(v, depth + 1)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"state_dict() may hold numbers, strings, arrays, lists, tuples and dicts, got {checks.brief(value)}."
    )


def _decode(value: Json) -> object:
    match value:
        case {"array": [dtype, shape, content]}:
            return np.frombuffer(base64.b64decode(content), jax.numpy.dtype(dtype)).reshape(shape).copy()[()]
        case {"dict": pairs}:
            return {_decode(k): _decode(v) for k, v in pairs}
        case {"tuple": items}:
            return tuple(map(_decode, items))
        case list():
            return list(map(_decode, value))
    return value
