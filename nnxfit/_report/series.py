"""The curves and media that TensorBoard and the trackers all get, and the names that they get them under."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from nnxfit._base.files import Row
from nnxfit._base.text import primed, printable, unique
from nnxfit._report.loggers import Reporter, Status

_SECONDS_BETWEEN_LIVE_POINTS = 1.0
_MAX_CURVES_OF_A_VECTOR = 100
_BUCKETS = 30

T = TypeVar("T")


class Histogram(NamedTuple):
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`. The edges are finite and never fall."""

    edges: np.ndarray
    counts: np.ndarray


Media: TypeAlias = np.ndarray | Histogram | str


class Point(NamedTuple):
    """What is drawn at one step. Its images are uint8 RGB or RGBA, and a live point has no epoch."""

    step: int
    epoch: int | None
    scalars: dict[str, float]
    media: dict[str, Media]
    time: float


class Names:
    """Gives each name one that its destination accepts and that no other name has, and remembers it.

    A resumed run continues a curve only under the same name, so these rules must not change.

    Args:
        accepted: gives the nearest name that the destination accepts beside those that are taken.
        reserved: names that are taken from the start.
        numbered: whether a name that is taken gets `_2`, which any tracker accepts, instead of `'`.
    """

    def __init__(
        self, accepted: Callable[[str, set[str]], str], reserved: Iterable[str] = (), *, numbered: bool = True
    ) -> None:
        self._accepted = accepted
        self._variant = self._numbered if numbered else primed
        self._taken = set(reserved)
        self._given: dict[tuple[str, str], str] = {}

    def of(self, name: str, source: str = "") -> str:
        """Equal names from different sources stay apart."""
        if (source, name) not in self._given:
            free = unique(self._accepted(name, self._taken), self._taken, self._variant)
            self._taken.add(free)
            self._given[source, name] = free
        return self._given[source, name]

    def rename(self, values: Mapping[str, T]) -> dict[str, T]:
        """The values under their given names. Names that need no change choose first."""
        new = [name for name in values if ("", name) not in self._given]
        for name in sorted(new, key=lambda name: self._accepted(name, self._taken) != name):
            self.of(name)
        return {self.of(name): value for name, value in values.items()}

    def _numbered(self, name: str, copy: int) -> str:
        is_long = len(name.encode()) >= 150  # so that the destination's rule might cut the number off again
        return f"{name}_{copy}" if is_long else self._accepted(f"{name}_{copy}", self._taken)


class Series(Reporter):
    """A logger that turns rows, recent means and the status into points, for its subclass to write."""

    def __init__(self) -> None:
        self._names = Names(lambda name, taken: printable(name), numbered=False)
        self._live_at = -math.inf
        self._mark = (0, 0.0)  # the examples and the seconds at the last row

    def write(self, point: Point) -> None:
        raise NotImplementedError

    def start(self, status: Status) -> None:
        self._mark = (status.done.samples, 0.0)

    def log_step(self, status: Status, row: Row, media: Mapping[str, Media]) -> None:
        point = self.point_of(row)
        has_trained = any(name.startswith("train/") for name in row)
        own = {"train/examples_per_second": self._throughput(status)} if has_trained else {}
        if (best := status.best) and best.metric and best.metric in row and best.value is not None:
            own["metric/" + best.metric.split("/", 1)[-1]] = best.value
        point.scalars.update({self._names.of(name, "own"): value for name, value in own.items()})
        for name, item in media.items():
            shown = _as_picture(item) if isinstance(item, np.ndarray) else item
            point.media[self._names.of(name, type(item).__name__)] = shown
        self.write(point)

    def log_recent(self, status: Status, step: int, means: Mapping[str, float]) -> None:
        if time.monotonic() - self._live_at >= _SECONDS_BETWEEN_LIVE_POINTS:
            self._live_at = time.monotonic()
            scalars = {self._names.of(f"live/{name}", "own"): float(value) for name, value in means.items()}
            self.write(Point(step=step, epoch=None, scalars=scalars, media={}, time=time.time()))

    def point_of(self, row: Row) -> Point:
        """A short vector becomes a curve for each entry, a matrix an image, and any other array a histogram."""
        point = Point(step=row["step"], epoch=row["epoch"], scalars={}, media={}, time=time.time())
        for name, value in row.items():
            if not isinstance(value, list):
                if name not in ("step", "epoch"):
                    point.scalars[self._names.of(name, "row")] = float(value)
            elif (array := np.array(value, np.float64)).ndim == 1 and array.size <= _MAX_CURVES_OF_A_VECTOR:
                point.scalars.update({self._names.of(f"{name}/{i}", "entry"): float(x) for i, x in enumerate(array)})
            elif array.size:
                point.media[self._names.of(name, "array")] = _shaded(array) if array.ndim == 2 else histogram_of(array)
        return point

    def _throughput(self, status: Status) -> float:
        """Examples a second since the last row, over the time spent stepping and waiting for data."""
        now = (status.done.samples, status.timing.get("stepping", 0) + status.timing.get("waiting for data", 0))
        (samples, seconds), self._mark = self._mark, now
        return (now[0] - samples) / max(now[1] - seconds, 1e-9)


def histogram_of(values: np.ndarray) -> Histogram:
    """Of the finite values, in buckets of equal width."""
    values = values.ravel() if values.dtype == np.float32 else values.astype(np.float64).ravel()
    finite = values if (are_finite := np.isfinite(values)).all() else values[are_finite]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low == high:
        return Histogram(edges=np.array([low, high]), counts=np.array([finite.size]))
    edges = np.unique(np.linspace(low, high, _BUCKETS + 1))
    # Several times as fast as np.histogram, which Watch would spend most of its time in.
    places = np.subtract(finite, low, dtype=np.float64)
    places /= (high - low) / (len(edges) - 1)
    counts = np.bincount(places.astype(np.uint8), minlength=len(edges))
    counts = np.add.reduceat(counts, range(len(edges) - 1))  # the last bucket includes its upper edge
    return Histogram(edges=edges, counts=counts)


def _as_picture(image: np.ndarray) -> np.ndarray:
    """One uint8 RGB or RGBA picture. A batch becomes a grid."""
    if image.dtype != np.uint8:
        image = (np.clip(np.nan_to_num(image.astype(np.float32)), 0, 1) * 255).round().astype(np.uint8)
    batch = image[None, ..., None] if image.ndim == 2 else image[None] if image.ndim == 3 else image
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    padded = np.pad(batch, [(0, rows * columns - count), (0, 0), (0, 0), (0, 0)])
    cells = padded.reshape(rows, columns, height, width, channels)
    grid = cells.swapaxes(1, 2).reshape(rows * height, columns * width, channels)
    return np.repeat(grid, 3, axis=-1) if channels == 1 else grid


def _shaded(matrix: np.ndarray) -> np.ndarray:
    """From black for zero, or for the lowest value below it, to white for the highest."""
    matrix = np.nan_to_num(matrix, posinf=0, neginf=0)
    matrix -= min(matrix.min(), 0)
    return _as_picture(matrix / (matrix.max() or 1))
