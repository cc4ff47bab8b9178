"""The banner, the progress bar, a line for each evaluation, and the summary."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from nnxfit._base.files import Row
from nnxfit._base.text import duration, number, place, printable
from nnxfit._loop.actions import Reporter
from nnxfit._loop.run import Run

_SECONDS_BETWEEN_LINES_IN_A_LOG = 30
_METRICS_IN_THE_BAR = 3
_ENDINGS = {"stopped": "Stopped early", "running": "Failed"}


class Console(Reporter):
    """A terminal or a notebook gets a bar. A log file gets whole lines only.

    Args:
        facts: the lines of the banner.
        progress: gives the part of the run that is done.
        sets: the names of the data sets whose rows get a line.
    """

    def __init__(self, facts: dict[str, str], epochs: int | None, progress: Callable[[], Any], sets: list[str]) -> None:
        self._facts, self._epochs, self._progress, self._sets = facts, epochs, progress, sets
        self._bar: Any = None
        self._started = False

    def start(self, run: Run) -> None:
        folders = {"checkpoints": run.ckpt_dir, "logs": run.log_dir}
        facts = self._facts | {name: place(folder) for name, folder in folders.items() if folder}
        if run.step:
            facts["resuming"] = f"at step {run.step:,} (epoch {run.epoch})"
        self._say("\n".join(f"{name:<12}{printable(fact)}" for name, fact in facts.items()))
        self._first = self._mark = run._done
        self._started, self._marked_at = True, _seconds_at_work(run)
        self._rate = 0.0
        if run.status == "running" and _redraws(sys.stdout):
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            done = float(self._progress())
            self._bar = tqdm(
                total=1.0, initial=done, bar_format=layout, file=sys.stdout, leave=False, dynamic_ncols=True
            )

    def progress(self, run: Run, step: int, recent: dict[str, float]) -> None:
        if self._bar is not None:
            self._redraw(run, recent)
        elif time.monotonic() - self._said_at >= _SECONDS_BETWEEN_LINES_IN_A_LOG:
            self._say(f"{self._epoch(run)}  step {step:,}  {self._progress():.0%}  {self._pace(run, recent)}")

    def row(self, run: Run, row: Row, images: dict[str, np.ndarray]) -> None:
        shown = {k: v for k, v in row.items() if k.partition("/")[0] in self._sets and not isinstance(v, list)}
        if not shown:
            return
        values = "  ".join(f"{printable(k)} {number(v)}" for k, v in shown.items() if "learning_rate" not in k)
        best = run._best is not None and run._best.step == run.step and run._best.value is not None
        self._say(f"{self._epoch(run)}  step {run.step:,}  {values}{'  * best' * best}")
        if self._bar is not None:
            self._redraw(run, {k.removeprefix("train/"): v for k, v in shown.items() if k.startswith("train/")})

    def close(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        if not self._started:
            return
        total = sum(run.timing.values())
        ending = _ENDINGS.get(run.status, run.status.capitalize())
        lines = [f"{ending} at step {run.step:,} (epoch {run.epoch}) after {duration(total)}"]
        if best := run._best:
            what = "final model" if best.value is None else f"{printable(best.metric)} {number(best.value)}"
            lines.append(
                f"{'kept' if best.value is None else 'best':<12}{what} at step {best.step:,} (epoch {best.epoch})"
            )
            if best.path:
                lines.append(f"{'':<12}{place(best.path)}")
        spent = sorted(run.timing.items(), key=lambda item: -item[1])
        if parts := [f"{name} {duration(seconds)}" for name, seconds in spent if seconds >= 0.05]:
            lines.append(f"{'time':<12}{', '.join(parts)}")
        waited = run.timing.get("waiting for data", 0)
        if waited > max(total / 3, 1):
            lines.append(
                f"The loader is the bottleneck: the device waited for data {waited / total:.0%} of the time. "
                "Pass arrays, cache the data, or give the loader more workers."
            )
        if run.status in ("interrupted", "failed") and run._resumable:
            lines.append("To go on, make the same call with resume=True.")
        self._say("\n".join(lines))

    def _redraw(self, run: Run, recent: dict[str, float]) -> None:
        self._bar.set_description_str(self._epoch(run), refresh=False)
        self._bar.set_postfix_str(self._pace(run, recent), refresh=False)
        self._bar.update(max(float(self._progress()) - self._bar.n, 0))

    def _epoch(self, run: Run) -> str:
        return f"epoch {run.epoch:>{len(str(self._epochs))}}/{self._epochs}" if self._epochs else f"epoch {run.epoch}"

    def _pace(self, run: Run, recent: dict[str, float]) -> str:
        now = _seconds_at_work(run)
        if now - self._marked_at >= 1 or self._mark is self._first:
            self._rate = (run._done.samples - self._mark.samples) / max(now - self._marked_at, 1e-9)
            self._mark, self._marked_at = run._done, now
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


def _seconds_at_work(run: Run) -> float:
    return sum(seconds for activity, seconds in run.timing.items() if activity != "compiling")


def _redraws(stream: Any) -> bool:
    in_notebook = type(stream).__module__.startswith("ipykernel")
    return in_notebook or (stream is not None and stream.isatty())
