"""The user's callbacks and early stopping, and their states in a resume point."""

import base64
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import jax
import numpy as np

from nnxfit._base import checks
from nnxfit._base.period import Period, Progress, as_period, reached
from nnxfit._compat.classes import instance_of
from nnxfit._engine.engine import Engine
from nnxfit._run.actions import Action, Boundary
from nnxfit._run.criterion import Criterion, check_settings
from nnxfit._run.resume_point import progress_from_list, progress_to_list
from nnxfit._run.run import Run, prune
from nnxfit._run.watch import Watch, Watcher
from nnxfit._store.runs import merit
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


@dataclass(frozen=True, kw_only=True)
class EarlyStop:
    """Stops the run when a metric has not improved for `patience`. It checks each time the metric is measured.

    Attributes:
        patience: a `Period`, or a number of epochs.
        metric: a metric's name, as for `Best`. None means the metric that picks the best model.
        mode: "min" or "max". None takes it from `Best` or from the name.
        min_delta: a change counts as an improvement only if it is larger than this.

    >>> from nnxfit import EarlyStop, fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, data, optax.sgd(0.0), callbacks=[EarlyStop(patience=2)], progress=False)
    >>> run.status, run.best.epoch, run.epoch
    ('stopped', 1, 3)
    """

    patience: Period | int
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        as_period("patience", self.patience)
        check_settings(self.metric, self.mode)
        if not self.min_delta >= 0:
            raise ValueError(f"min_delta must be 0 or more, in either mode, got {self.min_delta}.")


def start_callbacks(
    callbacks: Sequence[object],
    criteria: Mapping[EarlyStop, Criterion],
    run: Run,
    engine: Engine,
    saved: Mapping[str, Json],
) -> list[Action]:
    """The actions, each with its state from `saved`. Early stops come last, so that they see what the others log."""
    seen: Counter[str] = Counter()

    def key_and_state(kind: str) -> tuple[str, Json]:
        """Resume points hold these keys, so they must never change."""
        seen[kind] += 1
        return (key := f"{kind} {seen[kind]}"), saved.get(key)

    actions: list[Action] = []
    for each in callbacks:
        if isinstance(each, Callback):
            name = getattr(each.fn, "__name__", type(each.fn).__name__)
            actions.append(_CallUser(each, run, engine, *key_and_state(f"callback {name}")))
        elif isinstance(each, Watch):
            actions.append(Watcher(each, engine, *key_and_state("watch")))
    stops = [each for each in callbacks if isinstance(each, EarlyStop)]
    return actions + [_StopEarly(each, criteria[each], run, *key_and_state("early stop")) for each in stops]


class _CallUser(Action):
    def __init__(self, callback: Callback, run: Run, engine: Engine, key: str, saved: Json) -> None:
        self.key = key
        self.every = as_period("every", callback.every)
        self.after = None if callback.after is None else as_period("after", callback.after)
        self._fn = callback.fn
        self._run = run
        self._engine = engine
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


class _StopEarly(Action):
    def __init__(self, stop: EarlyStop, criterion: Criterion, run: Run, key: str, saved: Json) -> None:
        self.key = key
        self._stop = stop
        self._criterion = criterion
        self._run = run
        # The best value as a rank, and how far the run was then.
        self._merit = float(saved[0]) if saved else -math.inf
        self._improved_at = progress_from_list(saved[1]) if saved else Progress()
        self._batches_then = int(saved[2]) if saved else 0

    def act(self, at: Boundary) -> None:
        if (value := self._criterion.read(at.row)) is None:
            return
        if (new := merit(value, self._criterion.mode)) > self._merit + self._stop.min_delta:
            self._merit, self._improved_at, self._batches_then = new, at.done, at.batches
            return
        # Patience in epochs counts from the step of the last improvement, not from the start of that epoch.
        done = at.done._replace(epochs=at.done.epochs - (at.batches < self._batches_then))
        if reached(as_period("patience", self._stop.patience), done, since=self._improved_at):
            self._run.stop()

    def state(self) -> Json:
        return [self._merit, progress_to_list(self._improved_at), self._batches_then]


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
