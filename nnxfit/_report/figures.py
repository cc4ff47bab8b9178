"""Plots of the curves of one run or of several, and the figure that every plot draws on. matplotlib is optional."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from nnxfit._base import checks
from nnxfit._base.files import PathLike, Row
from nnxfit._base.text import printable, some

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_OF_A_LAYER = ("grad_norm/", "update_norm/", "param_norm/")  # Watch logs hundreds for a deep model
_MAX_PANELS_OF_RUNS = 12
_MAX_RUNS_IN_A_LEGEND = 20

Curve = list[tuple[int, float]]


def draw_curves(history: list[Row], best_step: int | None, path: PathLike | None) -> "Figure":
    """A panel for each metric, with a curve for each data set that it was measured on."""
    panels: dict[str, dict[str, Curve]] = defaultdict(dict)
    for name, curve in _curves(history).items():
        if not name.startswith(_OF_A_LAYER):
            data_set, metric = name.split("/", 1) if "/" in name else ("logged", name)
            panels[metric][data_set] = curve
    if not panels:
        raise ValueError("There is nothing to plot: the run's history has no metrics yet.")

    colours: dict[str, str] = {}
    with figure(path, len(panels)) as drawn:
        for axes, (metric, curves) in zip(drawn.axes, panels.items(), strict=True):
            for data_set, points in curves.items():
                colour = colours.setdefault(data_set, f"C{len(colours)}")
                _draw(axes, points, colour, data_set)
            if best_step is not None:
                axes.axvline(best_step, color="grey", linestyle=":", label=f"best (step {best_step:,})")
            axes.set(title=literal(metric), xlabel="step")
            axes.legend(frameon=False, fontsize="small")
    return drawn


def draw_runs(histories: Mapping[str, list[Row]], metrics: Sequence[str], path: PathLike | None) -> "Figure":
    """A panel for each of these metrics, or for the first few that there are, with a curve for each run."""
    runs = {run: _curves(history) for run, history in histories.items()}
    known = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    if not known:
        raise ValueError("There is nothing to plot: no run has metrics yet.")
    if unknown := [name for name in metrics if name not in known]:
        raise ValueError(f"No run has the metric {some(unknown)}. They have {some(known, 20)}.")
    shown = metrics or [name for name in known if not name.startswith(_OF_A_LAYER)][:_MAX_PANELS_OF_RUNS]
    lines = {}
    with figure(path, len(shown)) as drawn:
        for axes, metric in zip(drawn.axes, shown, strict=True):
            for i, (run, curves) in enumerate(runs.items()):
                if metric in curves:
                    _draw(axes, curves[metric], f"C{i}", run)
                    lines[run] = axes.lines[-1]
                    lines[run].set_linestyle("--" if i % 20 >= 10 else "-")  # there are ten colours
            axes.set(title=literal(metric), xlabel="step")
        if len(lines) <= _MAX_RUNS_IN_A_LEGEND:
            columns = min(len(shown), 3)
            drawn.set_figheight(drawn.get_figheight() + 0.2 * -(-len(lines) // columns))
            drawn.legend(
                handles=list(lines.values()), loc="outside lower center", ncols=columns, frameon=False, fontsize="small"
            )
    return drawn


@contextmanager
def figure(path: PathLike | None, panels: int = 1, size: tuple[float, float] = (4.2, 3.2)) -> Iterator["Figure"]:
    """Gives a figure with `panels` axes to draw on, and saves it to `path` if there is one."""
    pyplot = checks.import_extra("matplotlib.pyplot", extra="plot")
    columns = min(panels, 3)
    rows = -(-panels // columns)
    drawn = pyplot.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    for panel in range(panels):
        drawn.add_subplot(rows, columns, panel + 1).grid(alpha=0.25)
    yield drawn
    if path is not None:
        drawn.savefig(path, dpi=120)
        pyplot.close(drawn)
    elif "inline" in pyplot.get_backend():
        # A notebook shows a cell's result, and then each figure that is still open. It asks the result for HTML.
        vars(drawn)["_repr_html_"] = partial(pyplot.close, drawn)


def literal(text: object) -> str:
    """Keeps matplotlib from reading a user's text as mathematics, or drawing its control characters."""
    return printable(text).replace("$", r"\$")


def _curves(history: list[Row]) -> dict[str, Curve]:
    curves = defaultdict(list)
    for row in history:
        for name, value in row.items():
            if name not in ("step", "epoch") and not isinstance(value, list):
                curves[name].append((row["step"], value))
    return curves


def _draw(axes: "Axes", curve: Curve, colour: str, label: str) -> None:
    # A legend leaves out a label that starts with an underscore.
    shown = " " * label.startswith("_") + literal(label)
    axes.plot(*zip(*curve, strict=True), marker="." if len(curve) < 40 else None, color=colour, label=shown)
