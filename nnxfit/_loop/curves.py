"""A run's history as a picture."""

from collections import defaultdict
from typing import TYPE_CHECKING

from nnxfit._base.figures import figure, literal
from nnxfit._base.files import PathLike, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_curves(history: list[Row], best_step: int | None, path: PathLike | None) -> "Figure":
    """A panel for each metric, with a curve for each data set that it was measured on."""
    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in history:
        for name, value in row.items():
            if name not in ("step", "epoch") and not isinstance(value, list):
                data_set, metric = name.split("/", 1) if "/" in name else ("logged", name)
                panels[metric][data_set].append((row["step"], value))
    if not panels:
        raise ValueError("There is nothing to plot: the run's history has no metrics yet.")

    colours: dict[str, str] = {}
    with figure(path, len(panels)) as drawn:
        for axes, (metric, curves) in zip(drawn.axes, panels.items(), strict=True):
            for data_set, points in curves.items():
                colour = colours.setdefault(data_set, f"C{len(colours)}")
                marker = "." if len(points) < 40 else None
                axes.plot(*zip(*points, strict=True), marker=marker, color=colour, label=literal(data_set))
            if best_step is not None:
                axes.axvline(best_step, color="grey", linestyle=":", label=f"best (step {best_step:,})")
            axes.set(title=literal(metric), xlabel="step")
            axes.legend(frameon=False, fontsize="small")
    return drawn
