"""The banner, the progress bar, a line for each evaluation, and the summary."""

import sys
import time
from collections.abc import Mapping
from typing import TextIO

from tqdm import tqdm

from nnxfit._base.files import Row
from nnxfit._base.text import duration, number, printable, short_path
from nnxfit._report.loggers import Reporter, Status

_SECONDS_BETWEEN_LINES_IN_A_LOG = 30
_METRICS_IN_THE_BAR = 3
_ENDINGS = {"stopped": "Stopped early", "running": "Failed"}


class Console(Reporter):
    """A logger. A terminal or a notebook gets a bar. A log file gets whole lines only.

    Args:
        facts: the lines of the banner.
        sets: the names of the data sets whose rows get a line.
    """

    def __init__(self, facts: Mapping[str, str], epochs: int | None, sets: list[str]) -> None:
        self._facts, self._epochs, self._sets = facts, epochs, sets
        self._bar: tqdm | None = None
        self._mark = self._first = Status()
        self._rate = self._said_at = 0.0

    def start(self, status: Status) -> None:
        self._mark = self._first = status
        resuming = {"resuming": f"at step {status.done.steps:,} (epoch {status.epoch})"} if status.done.steps else {}
        if resuming and status.status != "running":
            resuming["resuming"] += ", where the run had ended. For a new run, pass another log_name."
        self._say("\n".join(f"{name:<12}{printable(fact)}" for name, fact in {**self._facts, **resuming}.items()))
        if status.status == "running" and _redraws(sys.stdout):
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(
                total=1.0, initial=status.fraction, bar_format=layout, file=sys.stdout, leave=False, dynamic_ncols=True
            )

    def log_recent(self, status: Status, step: int, means: Mapping[str, float]) -> None:
        self._redraw(status, means)
        if self._bar is None and time.monotonic() - self._said_at >= _SECONDS_BETWEEN_LINES_IN_A_LOG:
            self._say(f"{self._epoch(status)}  step {step:,}  {status.fraction:.0%}  {self._pace(status, means)}")

    def log(self, status: Status, row: Row) -> None:
        shown = {k: v for k, v in row.items() if k.partition("/")[0] in self._sets and not isinstance(v, list)}
        if not shown:
            return
        values = "  ".join(f"{printable(k)} {number(v)}" for k, v in shown.items() if "learning_rate" not in k)
        is_best = (best := status.best) is not None and best.step == row["step"] and best.value is not None
        self._say(f"{self._epoch(status)}  step {row['step']:,}  {values}{'  * best' * is_best}")
        self._redraw(status, {k.removeprefix("train/"): v for k, v in shown.items() if k.startswith("train/")})

    def finish(self, status: Status) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        total = sum(status.timing.values())
        ending = _ENDINGS.get(status.status, status.status.capitalize())
        lines = [f"{ending} at step {status.done.steps:,} (epoch {status.epoch}) after {duration(total)}"]
        if best := status.best:
            what = "final model" if best.value is None else f"{printable(best.metric)} {number(best.value)}"
            lines.append(
                f"{'kept' if best.value is None else 'best':<12}{what} at step {best.step:,} (epoch {best.epoch})"
            )
            if best.path:
                lines.append(f"{'':<12}{short_path(best.path)}")
        spent = sorted(status.timing.items(), key=lambda item: -item[1])
        if parts := [f"{name} {duration(seconds)}" for name, seconds in spent if seconds >= 0.05]:
            lines.append(f"{'time':<12}{', '.join(parts)}")
        waited = status.timing.get("waiting for data", 0)
        if waited > max(total / 3, 1):
            lines.append(
                f"The loader is the bottleneck: the device waited for data {waited / total:.0%} of the time. "
                "Pass arrays, cache the data, or give the loader more workers."
            )
        if status.resumable:
            lines.append("To go on, make the same call with resume=True.")
        self._say("\n".join(lines))

    def _redraw(self, status: Status, recent: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_description_str(self._epoch(status), refresh=False)
            self._bar.set_postfix_str(self._pace(status, recent), refresh=False)
            self._bar.update(max(status.fraction - self._bar.n, 0))

    def _epoch(self, status: Status) -> str:
        epoch = status.epoch
        return f"epoch {epoch:>{len(str(self._epochs))}}/{self._epochs}" if self._epochs else f"epoch {epoch}"

    def _pace(self, status: Status, recent: Mapping[str, float]) -> str:
        seconds = _seconds_at_work(status) - _seconds_at_work(self._mark)
        if seconds >= 1 or self._mark is self._first:
            self._rate = (status.done.samples - self._mark.done.samples) / max(seconds, 1e-9)
            self._mark = status
        rates = [f"lr {value:.2e}" for name, value in recent.items() if name.startswith("learning_rate")]
        metrics = [f"{printable(k)} {number(v)}" for k, v in recent.items() if not k.startswith("learning_rate")]
        return ", ".join([*metrics[:_METRICS_IN_THE_BAR], *rates, f"{self._rate:,.0f} ex/s"])

    def _say(self, text: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        if self._bar is None:
            print(text, flush=True)
        else:
            self._bar.write(text, file=sys.stdout)
        self._said_at = time.monotonic()


def _seconds_at_work(status: Status) -> float:
    return sum(seconds for activity, seconds in status.timing.items() if activity != "compiling")


def _redraws(stream: TextIO | None) -> bool:
    in_notebook = type(stream).__module__.startswith("ipykernel")
    return in_notebook or (stream is not None and stream.isatty())
