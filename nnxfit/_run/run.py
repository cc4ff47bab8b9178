"""A run, as callbacks and the caller of `fit` see it."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import jax
import numpy as np
from flax import nnx

from nnxfit._base import checks, files
from nnxfit._base.files import PathLike, Row
from nnxfit._base.period import Progress
from nnxfit._report.figures import draw_curves
from nnxfit._report.series import Media, histogram_of
from nnxfit._run.best import BestModels
from nnxfit._store.reader import find_run, read_run
from nnxfit._store.runs import BestModel
from nnxfit._types import Json, Metric, Node, Optimizers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from nnxfit._run.actions import Boundary

T = TypeVar("T")
Loggable = jax.typing.ArrayLike | Sequence[float] | str

_MAX_METRIC_NAME = 200


@dataclass(kw_only=True)
class RunState:
    """What the loop knows of a run, on the host. `Run` shows it."""

    model: nnx.Module | None = None
    optimizer: Optimizers | None = None
    done: Progress = field(default_factory=Progress)
    epoch: int = 0
    status: str = "running"
    history: list[Row] = field(default_factory=list)
    ckpt_dir: Path | None = None
    log_dir: Path | None = None
    hparams: dict[str, Json] = field(default_factory=dict)
    classes: list[str] | None = None
    timing: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(init=False)
    best: BestModels | BestModel | None = None  # their owner while the run is going, and afterwards its last word
    stop_requested: str = ""  # "stopped" or "pruned"
    pruned: Exception | None = None  # Optuna's, which `fit` raises again when the run has ended
    boundary: "Boundary | None" = None  # set while the actions of a step run

    def __post_init__(self) -> None:
        latest = {k: v for row in self.history for k, v in row.items() if k not in ("step", "epoch")}
        self.metrics = _copy_of(latest)

    def best_so_far(self) -> BestModel | None:
        return self.best.best if isinstance(self.best, BestModels) else self.best


class _Shown(Generic[T]):
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: "Run | None", owner: type) -> T:
        return self if run is None else getattr(run._state, self._name)  # type: ignore[return-value]  # noqa: SLF001

    def __set__(self, run: "Run", value: object) -> None:
        raise AttributeError(f"Run.{self._name} is read-only. A callback can call run.log and run.stop.")


class Run:
    """The state and the results of a training run. `fit` returns one, and callbacks receive it. It is read-only.

    Args:
        model: the model that is trained.
        optimizer: its optimizer, or a tuple or dict of optimizers.

    Attributes:
        epoch: the epoch of the latest step, from 1.
        metrics: the latest value of every metric, under names such as "train/loss" and "test/accuracy".
        status: "running", "finished", "stopped" (early), "pruned" (by Optuna), "interrupted", "diverged" or "failed".
            From `load_run`, it may also be "killed".
        hparams: those given to `fit`, as nested plain data.
        classes: the names of the classes, where the training data or the model has them, and otherwise None.
        ckpt_dir: this run's own folder of checkpoints, or None.
        log_dir: this run's own folder of logs, or None.
        timing: the seconds that this call of `fit` spent on each activity.

    >>> from nnxfit import fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=3, batch_size=1, progress=False)
    >>> run.status, run.epoch, run.step, len(run.history)
    ('finished', 3, 6, 3)
    """

    def __init__(self, model: nnx.Module | None = None, optimizer: Optimizers | None = None) -> None:
        self._state = RunState(model=model, optimizer=optimizer)

    # Read-only views of the loop's state.
    epoch = _Shown[int]()
    metrics = _Shown[dict[str, Metric]]()
    hparams = _Shown[dict[str, Json]]()
    classes = _Shown[list[str] | None]()
    status = _Shown[str]()
    ckpt_dir = _Shown[Path | None]()
    log_dir = _Shown[Path | None]()
    timing = _Shown[dict[str, float]]()

    @property
    def model(self) -> Node:
        """The model that was passed to `fit`. If a callback changes it, training continues with the changes."""
        return self._state.model

    @property
    def optimizer(self) -> Node:
        """The optimizer, which a callback may change too."""
        return self._state.optimizer

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._state.done.steps

    @property
    def best(self) -> BestModel | None:
        """The best model so far (`metric`, `mode`, `value`, `step`, `epoch`, `path`). Waits until it is written."""
        if isinstance(self._state.best, BestModels):
            self._state.best.flush()
        return self._state.best_so_far()

    @property
    def history(self) -> list[Row]:
        """A flat dict for each step at which something was measured, as in `metrics.jsonl`. Each read makes a copy."""
        has_arrays = any(isinstance(value, list) for value in self._state.metrics.values())
        return list(map(_copy_of if has_arrays else dict.copy, self._state.history))

    def log(self, values: Mapping[str, Loggable] | None = None, /, **named: Loggable) -> None:
        """Logs numbers, images, histograms and text at the current step. Call it from a callback.

        A number goes to the history and to every logger. Other values go to TensorBoard, W&B and MLflow. A string is
        logged as text, and an array with one axis as a histogram of its finite values. An array shaped (H, W), (H, W,
        C) or (N, H, W, C), of uint8 or of floats in [0, 1], is logged as an image.

        Args:
            values: the values by name. Use this dict for names that are not Python identifiers, such as "lr/head".
            **named: more values by name.

        >>> from nnxfit import Callback, fit
        >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
        >>> note = Callback(lambda run: run.log(sparsity=0.5, story="Once upon a time"), every=1)
        >>> fit(model, data, num_epochs=1, callbacks=[note], progress=False).history[0]["sparsity"]
        0.5
        """
        if (at := self._state.boundary) is None:
            raise RuntimeError("run.log works inside a callback, while the run is going.")
        for name, value in {**(values or {}), **named}.items():
            if not isinstance(name, str) or name in ("step", "epoch") or not 0 < len(name) <= _MAX_METRIC_NAME:
                raise ValueError(
                    f"A logged name must be a string of 1 to {_MAX_METRIC_NAME} characters, other than 'step' and "
                    f"'epoch', got {checks.brief(name)}."
                )
            item = _as_logged(name, value)
            if isinstance(item, float):
                at.log(name, item)
            else:
                at.media[name] = item

    def stop(self) -> None:
        """Ends the run at the current step.

        Call it from a callback. The step is evaluated and saved like any last step.

        >>> from nnxfit import Callback, fit
        >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
        >>> run = fit(model, data, callbacks=[Callback(lambda run: run.stop(), every=2)], progress=False)
        >>> run.status, run.epoch
        ('stopped', 2)
        """
        self._state.stop_requested = self._state.stop_requested or "stopped"

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draws the curve of each metric, and marks the best step. Needs the extra `plot`.

        Args:
            path: a file to save the picture to. None saves nothing.

        Returns:
            The matplotlib figure, with a panel for each metric.

        >>> from nnxfit import fit
        >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
        >>> figure = fit(model, data, num_epochs=2, progress=False).plot("curves.png")
        >>> figure.axes[0].get_title()
        'loss'
        """
        return draw_curves(self._state.history, best.step if (best := self._state.best_so_far()) else None, path)

    def __repr__(self) -> str:
        return f"Run(status={self.status!r}, step={self.step}, epoch={self.epoch}, best={self._state.best_so_far()})"


def _as_logged(name: str, value: Loggable) -> float | Media:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    array = np.array(value)
    is_image = array.ndim == 2 or (array.ndim in (3, 4) and array.shape[-1] in (1, 3, 4))
    if array.dtype.kind not in "biufV" or not array.size or not (array.size == 1 or array.ndim == 1 or is_image):
        raise ValueError(
            f"{name!r} must be a number, a string, an array of one axis for a histogram, or an image shaped (H, W), "
            f"(H, W, C) or (N, H, W, C) with 1, 3 or 4 channels, got {checks.brief(value)} of shape {array.shape}."
        )
    if is_image and array.size > 1 and array.dtype != np.uint8 and (np.abs(array - 0.5) > 1).any():
        warnings.warn(
            f"The image {name!r} has values far outside [0, 1], which are clipped. Scale it, or pass uint8.",
            stacklevel=3,
        )
    return float(array.item()) if array.size == 1 else array if is_image else histogram_of(array)


def _copy_of(row: Row) -> Row:
    return {name: copy.deepcopy(value) if isinstance(value, list) else value for name, value in row.items()}


def view_of(state: RunState) -> Run:
    run = Run()
    run._state = state  # noqa: SLF001
    return run


def prune(run: Run, error: Exception) -> None:
    run._state.stop_requested, run._state.pruned = "pruned", error  # noqa: SLF001


def load_run(path: PathLike) -> Run:
    """Reads a run's history, hparams, best score and status back from its folder.

    Args:
        path: a run's folder under `log_dir` or `ckpt_dir`, or a checkpoint or file in that folder, such as
            `run.best.path`. For `log_dir` or `ckpt_dir` itself, the newest run is read.

    Returns:
        A `Run` whose `model` and `optimizer` are None.

    >>> from nnxfit import fit, load_run
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=2, hparams={"width": 2}, progress=False)
    >>> load_run("checkpoints").hparams, load_run("checkpoints").history == run.history
    ({'width': 2}, True)
    """
    stored = read_run(find_run(files.as_path("path", path)))
    state = RunState(
        done=Progress(steps=stored.record.done.get("steps", 0)),
        epoch=stored.record.epoch,
        status=stored.record.status,
        history=stored.history(),
        ckpt_dir=stored.ckpt_dir,
        log_dir=stored.log_dir,
        hparams=stored.hparams() or {},
        classes=stored.record.classes,
        best=stored.best(),
    )
    return view_of(state)
