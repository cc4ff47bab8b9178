"""One TensorBoard run, with its hparams."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nnxfit._base.files import Row
from nnxfit._base.text import printable
from nnxfit._base.types import Json
from nnxfit._compat.events import import_tensorboardx, open_event_file
from nnxfit._loop.loggers import Status
from nnxfit._report.hparams import flat

_SECONDS_BETWEEN_LIVE_POINTS = 1.0


class TensorBoard:
    """A logger.

    Args:
        lost: the rows up to the point that the run resumes from, if their events are gone.
        first_step: TensorBoard forgets what an earlier attempt logged from this step on.
    """

    def __init__(self, folder: Path, hparams: Mapping[str, Json], lost: Sequence[Row], first_step: int) -> None:
        self._tb, self._file = import_tensorboardx(), open_event_file(folder)
        self._status, self._live_at, self._mark = Status(), -math.inf, (0, 0.0)
        self._tags: dict[tuple[str, str], str] = {}
        marker = self._tb.proto.event_pb2.SessionLog
        # TensorBoard's Python reader ignores the first such marker, so a fresh run has one too.
        self._write(0 if lost else first_step, session_log=marker(status=marker.START))
        values = {printable(name): _hparam(value) for name, value in flat(hparams).items()}
        # Without the experiment summary, TensorBoard takes its columns from all runs, not from one.
        self._write(0, summary=self._tb.summary.hparams(values, {})[1])
        for row in lost:
            self._scalars(row["step"], "row", row)

    def start(self, status: Status) -> None:
        self._mark = (status.done.samples, 0.0)

    def update(self, status: Status) -> None:
        self._status = status

    def log(self, row: Row) -> None:
        self._scalars(row["step"], "row", row)
        own = {"train/examples_per_second": self._throughput()} if any(k.startswith("train/") for k in row) else {}
        if (best := self._status.best) and best.metric and best.metric in row and best.value is not None:
            own["metric/" + best.metric.split("/", 1)[-1]] = best.value
        self._scalars(row["step"], "own", own)

    def log_recent(self, step: int, means: Mapping[str, float]) -> None:
        if time.monotonic() - self._live_at >= _SECONDS_BETWEEN_LIVE_POINTS:
            self._live_at = time.monotonic()
            self._scalars(step, "own", {f"live/{name}": value for name, value in means.items()})

    def log_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        for name, image in images.items():
            summary = self._tb.summary.image("image", _as_picture(image), dataformats="HWC")
            summary.value[0].tag = self._tag("image", name)
            self._write(step, summary=summary)

    def finish(self, status: Status) -> None:
        self._file.close()

    def _throughput(self) -> float:
        """Examples a second since the last row, over the time spent stepping and waiting for data."""
        timing = self._status.timing
        now = (self._status.done.samples, timing.get("stepping", 0) + timing.get("waiting for data", 0))
        (samples, seconds), self._mark = self._mark, now
        return (now[0] - samples) / max(now[1] - seconds, 1e-9)

    def _tag(self, source: str, name: str) -> str:
        """Two series never share a tag, even where the user's name is one of ours."""
        if (source, name) not in self._tags:
            tag = printable(name)
            while tag in self._tags.values():
                tag += "'"
            self._tags[source, name] = tag
        return self._tags[source, name]

    def _scalars(self, step: int, source: str, values: Row) -> None:
        summary = self._tb.proto.summary_pb2.Summary
        scalars = {k: v for k, v in values.items() if k not in ("step", "epoch") and not isinstance(v, list)}
        tagged = [summary.Value(tag=self._tag(source, name), simple_value=value) for name, value in scalars.items()]
        self._write(step, summary=summary(value=tagged))

    def _write(self, step: int, **content: object) -> None:
        self._file.write(self._tb.proto.event_pb2.Event(wall_time=time.time(), step=step, **content))


def _hparam(value: Json) -> bool | float | str:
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
