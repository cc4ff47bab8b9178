"""Views that read a data set one example at a time, and copy nothing."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from nnxfit._base.text import some
from nnxfit._compat.classes import instance_of
from nnxfit._types import Data, PyTree, RawItem


class Examples:
    """A data set of ours. Its items are known to be examples, so `fit` needs no `batch_size`."""


class Rows(Examples):
    """The rows of fields: a column, or columns in tuples and dicts."""

    def __init__(self, fields: PyTree) -> None:
        self._fields = fields
        found: dict[int, None] = {}
        map_columns(lambda column: found.setdefault(_length(column)), fields)
        if len(found) != 1:
            raise ValueError(
                "The fields must have equal length, with one row for each example, got "
                f"{some(map(str, found)) or 'no field'}."
            )
        (self._size,) = found

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> RawItem:
        return map_columns(lambda column: by_position(column)[index], self._fields)


class Subset:
    """Some items of a data set, in the order of `indices`."""

    def __init__(self, dataset: Data, indices: np.ndarray) -> None:
        self.dataset, self.indices = dataset, indices  # PyTorch's names, by which `set_epoch` reaches the data set

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> RawItem:
        return self.dataset[int(self.indices[index])]

    def __getitems__(self, indices: list[int]) -> list[RawItem]:
        return list(read_many(self.dataset, self.indices[indices].tolist()))


def are_examples(data: Data) -> bool:
    """Whether the items are known to be examples."""
    return are_examples(data.dataset) if isinstance(data, Subset) else isinstance(data, Examples)


def read_many(data: Data, indices: list[int]) -> Iterable[RawItem]:
    together = getattr(data, "__getitems__", None)
    return together(indices) if together else (data[i] for i in indices)


def map_columns(function: Callable[[RawItem], RawItem], fields: PyTree) -> PyTree:
    """Tuples and dicts hold fields, and anything else is a column, lists included."""
    if isinstance(fields, Mapping):
        return {key: map_columns(function, value) for key, value in fields.items()}
    if isinstance(fields, tuple):
        parts = [map_columns(function, value) for value in fields]
        return type(fields)(*parts) if hasattr(fields, "_fields") else tuple(parts)
    return None if fields is None else function(fields)


def by_position(column: RawItem) -> RawItem:
    return column.iloc if instance_of(column, "pandas", "DataFrame", "Series") else column


def _length(column: RawItem) -> int:
    shape = getattr(column, "shape", None)
    if shape == () or isinstance(column, str) or not (shape or hasattr(column, "__len__")):
        raise ValueError(f"Each field must have a row for each example, got the single value {column!r:.60}.")
    return shape[0] if shape else len(column)
