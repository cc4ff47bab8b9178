"""A run, as callbacks and the caller of `fit` see it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import jax
import numpy as np
from flax import nnx

from nnxfit._base import checks
from nnxfit._base.files import PathLike, Row
from nnxfit._base.types import Json, Metric, Node, Optimizers
from nnxfit._loop.curves import draw_curves
from nnxfit._loop.media import Media, histogram_of
from nnxfit._loop.state import BestModel, RunState

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")
Loggable = jax.typing.ArrayLike | Sequence[float] | str

_MAX_METRIC_NAME = 200


class _Shown(Generic[T]):
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: "Run | None", owner: type) -> T:
        return self if run is None else getattr(run._state, self._name)  # type: ignore[return-value]  # noqa: SLF001

    def __set__(self, run: "Run", value: object) -> None:
        raise AttributeError(f"Run.{self._name} is read-only. A callback can call run.log and run.stop.")


class Run:
    """What `fit` returns, and what callbacks receive.

    Attributes:
        epoch: the epoch of the latest step, from 1.
        metrics: the latest value of every metric, under names such as "train/loss" and "test/accuracy".
        history: a flat dict for each step at which something was measured: the rows of `metrics.jsonl`.
        status: "running", "finished", "stopped" (early), "pruned" (by Optuna), "interrupted", "diverged" or "failed".
        hparams: those given to `fit`, as nested plain data.
        ckpt_dir: this run's own folder of checkpoints, or None.
        log_dir: this run's own folder of logs, or None.
        timing: the seconds that this call of `fit` spent on each activity.
    """

    def __init__(self, model: nnx.Module | None = None, optimizer: Optimizers | None = None) -> None:
        self._state = RunState(model, optimizer)

    # Read-only views of the loop's state.
    epoch = _Shown[int]()
    metrics = _Shown[dict[str, Metric]]()
    history = _Shown[list[Row]]()
    hparams = _Shown[dict[str, Json]]()
    status = _Shown[str]()
    ckpt_dir = _Shown[Path | None]()
    log_dir = _Shown[Path | None]()
    timing = _Shown[dict[str, float]]()

    @property
    def model(self) -> Node:
        """The user's own model. What a callback changes in it is trained on."""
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
        """The best model so far (`metric`, `value`, `step`, `epoch`, `path`). Its checkpoint is complete."""
        if self._state.wait_for_best:
            self._state.wait_for_best()
        return self._state.best

    def log(self, values: Mapping[str, Loggable] | None = None, /, **named: Loggable) -> None:
        """From a callback, logs numbers, images, histograms and text at the present step.

        A number goes to the history and to every logger. The rest go to TensorBoard, W&B and MLflow: a string as
        text, an array of one axis as a histogram of its finite values, and an array shaped (H, W), (H, W, C) or
        (N, H, W, C), of uint8 or of floats in [0, 1], as an image.

        Example:
            run.log(sparsity=0.9, weights=kernel.ravel(), samples=images[:16], story="Once upon a time")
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
        """From a callback, ends the run at the present step, which is scored and saved as any last step is."""
        self._state.stop_requested = self._state.stop_requested or "stopped"

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draws the curves, marks the best step, and returns the matplotlib figure. Needs the extra `plot`.

        Args:
            path: a file to save the picture to.
        """
        return draw_curves(self.history, best.step if (best := self._state.best) else None, path)

    def __repr__(self) -> str:
        return f"Run(status={self.status!r}, step={self.step}, epoch={self.epoch}, best={self._state.best})"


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
    return float(array.item()) if array.size == 1 else array if is_image else histogram_of(array)


def view_of(state: RunState) -> Run:
    run = Run()
    run._state = state  # noqa: SLF001
    return run


def prune(run: Run, error: Exception) -> None:
    run._state.stop_requested, run._state.pruned = "pruned", error  # noqa: SLF001
