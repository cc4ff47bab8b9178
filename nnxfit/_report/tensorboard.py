"""One TensorBoard run, with its hparams."""

import json
import math
import sys
import time
from typing import Any

import numpy as np

from nnxfit._base.files import Row
from nnxfit._base.text import printable
from nnxfit._loop.actions import Reporter
from nnxfit._loop.run import Run
from nnxfit._report import hparams as hparams_

_SECONDS_BETWEEN_LIVE_POINTS = 1.0


class TensorBoard(Reporter):
    """Writes events itself, in the caller's thread: each is on disk before any resume point that follows it.

    Args:
        first_step: TensorBoard forgets what an earlier attempt logged from this step on.
    """

    def __init__(self, hparams: dict[str, Any], first_step: int) -> None:
        self._hparams, self._first_step = hparams, first_step
        self._writer: Any = None
        self._live_at = -math.inf

    def start(self, run: Run) -> None:
        self._tb = _import_tensorboardx()
        assert run.log_dir is not None
        # The suffix keeps two writers that open within one second apart, and in order.
        self._writer = self._tb.event_file_writer.EventsWriter(str(run.log_dir / "events"), f".{time.time_ns()}")
        marker = self._tb.proto.event_pb2.SessionLog
        # TensorBoard's Python reader ignores the first such marker, so a fresh run has one too.
        self._write(self._first_step, session_log=marker(status=marker.START))
        values = {printable(k): _hparam(v) for k, v in hparams_.flat(self._hparams).items()}
        # Without the experiment summary, TensorBoard takes its columns from all runs, not from one.
        self._write(0, summary=self._tb.summary.hparams(values, {})[1])
        self._mark = (run._done.samples, 0.0)

    def progress(self, run: Run, step: int, recent: dict[str, float]) -> None:
        if time.monotonic() - self._live_at >= _SECONDS_BETWEEN_LIVE_POINTS:
            self._live_at = time.monotonic()
            self._scalars(step, {f"live/{name}": value for name, value in recent.items()})

    def row(self, run: Run, row: Row, images: dict[str, np.ndarray]) -> None:
        values = {k: v for k, v in row.items() if k not in ("step", "epoch") and not isinstance(v, list)}
        if any(name.startswith("train/") for name in values):
            values["train/examples_per_second"] = self._throughput(run)
        if (best := run._best) and best.metric in row:
            values["metric/" + best.metric.split("/", 1)[-1]] = best.value
        self._scalars(run.step, values)
        for name, image in images.items():
            summary = self._tb.summary.image("image", _as_picture(image), dataformats="HWC")
            summary.value[0].tag = printable(name)
            self._write(run.step, summary=summary)

    def close(self, run: Run) -> None:
        if self._writer is not None:
            self._writer.close()

    def _throughput(self, run: Run) -> float:
        """Examples a second since the last row, over the time spent stepping and waiting for data."""
        samples, seconds = (run._done.samples, sum(run.timing.get(k, 0) for k in ("stepping", "waiting for data")))
        (earlier_samples, earlier_seconds), self._mark = self._mark, (samples, seconds)
        return (samples - earlier_samples) / max(seconds - earlier_seconds, 1e-9)

    def _scalars(self, step: int, values: dict[str, Any]) -> None:
        summary = self._tb.proto.summary_pb2.Summary
        tagged = [summary.Value(tag=printable(name), simple_value=value) for name, value in values.items()]
        self._write(step, summary=summary(value=tagged))

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._tb.proto.event_pb2.Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def _import_tensorboardx() -> Any:
    # tensorboardX imports PyTorch wherever it is installed, for one type alias, and that takes seconds.
    hide_torch = "torch" not in sys.modules and "tensorboardX" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import tensorboardX
    finally:
        if hide_torch:
            del sys.modules["torch"]
    return tensorboardX


def _hparam(value: Any) -> bool | float | str:
    """TensorBoard knows three types, and drops the rest."""
    if isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= 2**53):
        return value
    return "None" if value is None else json.dumps(value)


def _as_picture(image: np.ndarray) -> np.ndarray:
    """One uint8 RGB or RGBA picture. A batch becomes a grid."""
    if image.dtype != np.uint8:
        image = (np.clip(np.nan_to_num(image.astype(np.float32)), 0, 1) * 255).round().astype(np.uint8)
    batch = image[None, ..., None] if image.ndim == 2 else image[None] if image.ndim == 3 else image
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.pad(batch, [(0, rows * columns - count), (0, 0), (0, 0), (0, 0)]).reshape(
        rows, columns, *batch.shape[1:]
    )
    grid = cells.swapaxes(1, 2).reshape(rows * height, columns * width, channels)
    return np.repeat(grid, 3, axis=-1) if channels == 1 else grid
