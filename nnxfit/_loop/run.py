"""A run, as callbacks and the caller of `fit` see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnxfit._base import checks
from nnxfit._base.files import PathLike, Row
from nnxfit._loop.curves import draw_curves
from nnxfit._loop.period import Progress

_MAX_METRIC_NAME = 200


@dataclass(frozen=True)
class BestModel:
    """The model that a run keeps. `metric` and `value` are None where it keeps the final one unscored."""

    metric: str | None
    value: float | None
    step: int
    epoch: int
    path: Path | None
    mode: str | None


class Run:
    """What `fit` returns, and what callbacks receive.

    Attributes:
        epoch: the epoch of the latest step, from 1.
        metrics: the latest value of every metric, under names such as "train/loss" and "test/accuracy".
        history: a flat dict for each step at which something was measured: the rows of `metrics.jsonl`.
        status: "running", "finished", "stopped" (early), "interrupted", "diverged" or "failed".
        ckpt_dir: this run's own folder of checkpoints, or None.
        log_dir: this run's own folder of logs, or None.
        timing: the seconds that this call of `fit` spent on each activity.
    """

    def __init__(self, model: Any = None, optimizer: Any = None) -> None:
        self.epoch = 0
        self.metrics: dict[str, Any] = {}
        self.history: list[Row] = []
        self.status = "running"
        self.ckpt_dir: Path | None = None
        self.log_dir: Path | None = None
        self.timing: dict[str, float] = {}
        self._model, self._optimizer = model, optimizer
        self._done = Progress()
        self._batches = 0  # done in the present epoch
        self._best: BestModel | None = None
        self._stopping = False
        self._resumable = False
        # What the actions at the present step have measured. None between such steps.
        self._row: Row | None = None
        self._images: dict[str, np.ndarray] = {}
        self._lend: Callable[[], None] | None = None
        self._write_best: Callable[[], None] | None = None

    @property
    def model(self) -> Any:
        """The user's own model, brought up to date. What a callback changes in it is trained on."""
        if self._lend:
            self._lend()
        return self._model

    @property
    def optimizer(self) -> Any:
        """The optimizer, brought up to date in the same way."""
        if self._lend:
            self._lend()
        return self._optimizer

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._done.steps

    @property
    def best(self) -> BestModel | None:
        """The best model so far (`metric`, `value`, `step`, `epoch`, `path`). Its checkpoint is complete."""
        if self._write_best:
            self._write_best()
        return self._best

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """From a callback, logs scalars and images at the present step.

        Scalars go to the history and TensorBoard. Images, shaped (H, W), (H, W, C) or (N, H, W, C), as
        uint8 or as floats in [0, 1], go to TensorBoard.
        """
        if self._row is None:
            raise RuntimeError("run.log works inside a callback, while the run is going.")
        for name, value in {**(values or {}), **named}.items():
            if not isinstance(name, str) or name in ("step", "epoch") or not 0 < len(name) <= _MAX_METRIC_NAME:
                raise ValueError(
                    f"A logged name must be a string of 1 to {_MAX_METRIC_NAME} characters, other than 'step' and "
                    f"'epoch', got {checks.brief(name)}."
                )
            array = np.array(value)
            is_image = array.ndim == 2 or (array.ndim in (3, 4) and array.shape[-1] in (1, 3, 4))
            if array.dtype.kind not in "biufV" or not array.size or (array.size > 1 and not is_image):
                raise ValueError(
                    f"{name!r} must be a number, or an image shaped (H, W), (H, W, C) or (N, H, W, C) with 1, 3 or "
                    f"4 channels, got {checks.brief(value)} of shape {array.shape}."
                )
            if array.size == 1:
                self._row[name] = self.metrics[name] = float(array.item())
            else:
                self._images[name] = array

    def stop(self) -> None:
        """From a callback, ends the run at the present step, which is scored and saved as any last step is."""
        self._stopping = True

    def plot(self, path: PathLike | None = None) -> Any:
        """Draws the curves, marks the best step, and returns the matplotlib figure. Needs the extra `plot`.

        Args:
            path: a file to save the picture to.
        """
        return draw_curves(self.history, self._best.step if self._best else None, path)

    def __repr__(self) -> str:
        return f"Run(status={self.status!r}, step={self.step}, epoch={self.epoch}, best={self._best})"

    def _record(self, prefix: str, values: dict[str, Any]) -> None:
        assert self._row is not None
        named = {f"{prefix}/{k}": v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}
        self._row.update(named)
        self.metrics.update(named)

    def _set_history(self, history: list[Row]) -> None:
        self.history = history
        self.metrics = {k: v for row in history for k, v in row.items() if k not in ("step", "epoch")}
