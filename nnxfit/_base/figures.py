"""Access to matplotlib, which is optional."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from nnxfit._base.files import PathLike
from nnxfit._base.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def figure(path: PathLike | None, panels: int = 1, size: tuple[float, float] = (4.2, 3.2)) -> Iterator["Figure"]:
    """Gives a figure with `panels` axes to draw on, and saves it to `path` if there is one."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install nnxfit with its extra `plot`.") from error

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
