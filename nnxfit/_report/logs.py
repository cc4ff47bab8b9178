"""The loggers that fill a run's log folder: the history and the hparams as JSON, and TensorBoard's events."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nnxfit._base import files
from nnxfit._base.files import Row
from nnxfit._base.text import printable
from nnxfit._compat.trackers import import_tensorboardx, open_event_file
from nnxfit._report.hparams import flat
from nnxfit._report.loggers import Reporter, Status
from nnxfit._report.series import Histogram, Point, Series
from nnxfit._store.runs import HISTORY, HPARAMS
from nnxfit._types import Json


class JsonFiles(Reporter):
    """A logger that writes `metrics.jsonl` and `hparams.json`.

    Args:
        history: the rows up to the point that the run resumes from.
    """

    def __init__(self, folder: Path, hparams: Mapping[str, Json], history: Sequence[Row]) -> None:
        self._path = folder / HISTORY
        self._hparams = hparams
        self._rows = list(history)

    def start(self, status: Status) -> None:
        # On a resume, this drops the rows that came after the resume point. They will be written again.
        if self._rows or status.status == "running":
            self._write_all()

    def log(self, status: Status, row: Row) -> None:
        adds_to_last = bool(self._rows) and self._rows[-1]["step"] == row["step"]
        self._rows.append(self._rows.pop() | row if adds_to_last else row)
        if adds_to_last or not self._path.exists():  # the logs may be deleted while a run goes on
            self._write_all()
        else:
            line = files.format_rows([row])
            if self._path.stat().st_size + len(line) > files.MAX_HISTORY_BYTES:
                raise ValueError(f"{self._path} would pass its limit of 1 GiB. Log less often, or smaller arrays.")
            with self._path.open("a", newline="") as file:
                file.write(line)

    def _write_all(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(self._path.with_name(HPARAMS), json.dumps(self._hparams, indent=2) + "\n")
        files.write_atomically(self._path, files.format_rows(self._rows))


class TensorBoard(Series):
    """A logger that writes one TensorBoard run, with its hparams.

    Args:
        lost: the rows up to the point that the run resumes from, if their events are gone.
        first_step: TensorBoard forgets what an earlier attempt logged from this step on.
    """

    def __init__(self, folder: Path, hparams: Mapping[str, Json], lost: Sequence[Row], first_step: int) -> None:
        super().__init__()
        self._tb, self._file = import_tensorboardx(), open_event_file(folder)
        marker = self._tb.proto.event_pb2.SessionLog
        # TensorBoard's Python reader ignores the first such marker, so a fresh run has one too.
        self._write(0 if lost else first_step, session_log=marker(status=marker.START))
        values = {printable(name): _hparam(value) for name, value in flat(hparams).items()}
        # Without the experiment summary, TensorBoard takes its columns from all runs, not from one.
        self._write(0, summary=self._tb.summary.hparams(values, {})[1])
        for row in lost:
            self.write(self.point_of(row))

    def write(self, point: Point) -> None:
        summary = self._tb.proto.summary_pb2.Summary
        values = [summary.Value(tag=tag, simple_value=value) for tag, value in point.scalars.items()]
        for tag, item in point.media.items():
            if isinstance(item, Histogram):
                edges, counts = (np.asarray(part, np.float64) for part in item)
                middles = edges[:-1] / 2 + edges[1:] / 2
                made = self._tb.summary.histogram_raw(
                    "_",
                    min=edges[0],
                    max=edges[-1],
                    num=counts.sum(),
                    sum=counts @ middles,
                    sum_squares=counts @ middles**2,
                    bucket_limits=edges[1:],
                    bucket_counts=counts,
                )
            elif isinstance(item, str):  # TensorBoard reads Markdown, where an indented block stays as it is
                made = self._tb.summary.text("_", "\n".join(f"    {line}" for line in item.splitlines()))
            else:
                made = self._tb.summary.image("_", item, dataformats="HWC")
            made.value[0].tag = tag
            values.append(made.value[0])
        self._write(point.step, summary=summary(value=values))

    def finish(self, status: Status) -> None:
        self._file.close()

    def _write(self, step: int, **content: object) -> None:
        self._file.write(self._tb.proto.event_pb2.Event(wall_time=time.time(), step=step, **content))


def _hparam(value: Json) -> bool | float | str:
    """TensorBoard knows three types, and drops the rest."""
    if isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= 2**53):
        return value
    return "None" if value is None else json.dumps(value)
