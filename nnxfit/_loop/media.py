"""What is logged beside numbers, and never enters the history: images, histograms and text."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

_BUCKETS = 30


class Histogram(NamedTuple):
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`. The edges are finite and never fall."""

    edges: np.ndarray
    counts: np.ndarray


Media: TypeAlias = np.ndarray | Histogram | str


def histogram_of(values: np.ndarray) -> Histogram:
    """Of the finite values, in buckets of equal width."""
    values = values.ravel() if values.dtype == np.float32 else values.astype(np.float64).ravel()
    finite = values if (are_finite := np.isfinite(values)).all() else values[are_finite]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low == high:
        return Histogram(np.array([low, high]), np.array([finite.size]))
    edges = np.unique(np.linspace(low, high, _BUCKETS + 1))
    # Several times as fast as np.histogram, which Watch would spend most of its time in.
    places = np.subtract(finite, low, dtype=np.float64)
    places /= (high - low) / (len(edges) - 1)
    counts = np.bincount(places.astype(np.uint8), minlength=len(edges))
    return Histogram(edges, np.add.reduceat(counts, range(len(edges) - 1)))  # the last bucket includes its upper edge


def as_picture(image: np.ndarray) -> np.ndarray:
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
