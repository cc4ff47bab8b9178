"""A sweep's results."""

import json
import math
import statistics
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from nnxfit._base import text
from nnxfit._base.files import PathLike
from nnxfit._report import hparams
from nnxfit._report.figures import figure, literal
from nnxfit._run.run import Run
from nnxfit._sweep.settings import Setting, differences

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Where nothing is scored, runs are ranked by how they ended.
_FALLBACK_METRIC = "train/loss"


def _score(run: Run) -> tuple[str, float]:
    if run.best is not None and run.best.metric is not None and run.best.value is not None:
        return run.best.metric, run.best.value
    return _FALLBACK_METRIC, run.metrics.get(_FALLBACK_METRIC, math.nan)


def describe(setting: Setting) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def outcome(run: Run) -> str:
    metric, value = _score(run)
    return "diverged" if run.status == "diverged" else f"{metric} {text.number(value)}"


class Sweep:
    """Settings, ranked by the mean over seeds of each run's best score. It prints as a table.

    A setting with a diverged run ranks below all that have none, and its mean is over its other runs.

    Attributes:
        metric: the name of the score.
        rows: for each setting, best first: "hparams" (without the seed), "mean", "std" (over seeds, with
            n - 1), "scores", "diverged" (a count) and "pending" (runs that other processes still hold).
        runs: `(hparams, Run)` for each run that has ended, in the order of the settings.
        best: the kept model of the best setting's best run, as `Run.best`; `best.path` is its checkpoint.
    """

    def __init__(self, planned: list[tuple[Setting, Run | None]]) -> None:
        self.runs = [(settings, run) for settings, run in planned if run is not None]
        sound = [run for _, run in self.runs if run.status != "diverged"]
        metrics = {_score(run)[0] for run in sound} or {_FALLBACK_METRIC}
        if len(metrics) > 1:
            raise ValueError(f"The runs are scored by different metrics, {sorted(metrics)}, and cannot be ranked.")
        (self.metric,) = metrics
        sign = -1 if any(run.best and run.best.metric and run.best.mode == "max" for run in sound) else 1

        groups: dict[str, list[tuple[Setting, Run | None]]] = defaultdict(list)
        for settings, run in planned:
            setting = {key: value for key, value in settings.items() if key != "seed"}
            groups[json.dumps(hparams.flat(hparams.plain(setting)), sort_keys=True)].append((setting, run))
        ranked = []
        for group in groups.values():
            scored = [run for _, run in group if run is not None and run.status != "diverged"]
            scores, pending = [_score(run)[1] for run in scored], sum(run is None for _, run in group)
            mean = statistics.fmean(scores) if scores else math.nan
            row = {
                "hparams": group[0][0],
                "mean": mean,
                "std": statistics.stdev(scores) if len(scores) > 1 and math.isfinite(mean) else math.nan,
                "scores": scores,
                "diverged": len(group) - len(scores) - pending,
                "pending": pending,
            }
            ranked.append(
                ((math.isnan(mean), row["diverged"] != 0, 0 if math.isnan(mean) else sign * mean), row, scored)
            )
        ranked.sort(key=lambda entry: entry[0])
        self.rows: list[dict[str, Any]] = [row for _, row, _ in ranked]
        winner = min(ranked[0][2], key=lambda run: sign * _score(run)[1], default=None)
        self.best = winner.best if winner else None

    def __repr__(self) -> str:
        settings = differences(row["hparams"] for row in self.rows)
        columns = list(dict.fromkeys(name for setting in settings for name in setting))
        extras = [name for name in ("diverged", "pending") if any(row[name] for row in self.rows)]
        lines = [
            [
                rank,
                *(setting.get(column, "") for column in columns),
                *("" if math.isnan(row[name]) else text.number(row[name]) for name in ("mean", "std")),
                len(row["scores"]),
                *(row[name] or "" for name in extras),
            ]
            for rank, (row, setting) in enumerate(zip(self.rows, settings, strict=True), start=1)
        ]
        return text.table(["rank", *columns, self.metric, "std", "seeds", *extras], lines)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draws each setting's runs and mean, saves them to `path` if given, and returns the figure."""
        settings = differences(row["hparams"] for row in self.rows)
        with figure(path, size=(6.5, 1.2 + 0.3 * len(self.rows))) as drawn:
            (axes,) = drawn.axes
            labels = []
            for height, (row, setting) in enumerate(zip(self.rows, settings, strict=True)):
                axes.plot(row["scores"], [height] * len(row["scores"]), "o", color="C0", alpha=0.4)
                axes.plot(row["mean"], height, "|", color="black", markersize=12)
                label = describe(setting)
                labels.append(literal(label + (f" ({row['diverged']} diverged)" if row["diverged"] else "")))
            axes.set_yticks(range(len(labels)), labels)
            axes.set(xlabel=literal(f"{self.metric} (each seed, and the mean)"), ylim=(len(labels) - 0.5, -0.5))
        return drawn
