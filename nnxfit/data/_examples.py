"""Telling whole fields from examples in a data set, and reading either by number."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from nnxfit._base.text import some
from nnxfit._compat.classes import instance_of
from nnxfit._types import Data, PyTree, RawItem
from nnxfit.data._fields import Batch, common_length, map_columns
from nnxfit.data._reader import NotConverted, is_column, to_numpy

_READ_AT_ONCE = 256


class Examples:
    """A data set of ours. Its items are known to be examples, so `fit` needs no `batch_size`."""


class Seeded(Examples):
    """Examples that may be changed at random when they are read."""

    def read(self, indices: np.ndarray, seeds: Sequence[tuple[int, ...] | None]) -> list[RawItem]:
        raise NotImplementedError

    def warn_of_randomness(self, name: str, *, trains: bool) -> None:
        raise NotImplementedError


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


def is_whole_set(data: Data) -> bool:
    """Whether `data` is fields with a row for each example, and not a sequence of items."""
    if isinstance(data, tuple):
        return isinstance(data, Batch) or len(data) == 1 or any(map(is_column, data)) or _are_unlike_fields(data)
    return isinstance(data, Mapping) or (is_column(data) and not isinstance(data, list))


def may_be_whole_set(data: Data) -> bool:
    """Whether `data` is a pair such as `((a, b), (c, d))`, which is two batches or else inputs and labels."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    try:
        return common_length(to_numpy(data)) > 0
    except (NotConverted, ValueError):
        return False


def is_fields(data: Data) -> bool:
    """As `is_whole_set`, where the rows of a field need not be numbers of one shape."""
    if is_whole_set(data) or may_be_whole_set(data):
        return True
    return isinstance(data, tuple) and any(isinstance(field, list) for field in data)


def is_indexable(data: Data) -> bool:
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    only_iterable = any(base.__name__ == "IterableDataset" for base in type(data).__mro__)
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not only_iterable


def refuse_splits(data: Data, name: str = "The data") -> None:
    if instance_of(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"{name} holds the splits {list(data)}. Pick one, as in data[{next(iter(data))!r}].")


def are_examples(data: Data) -> bool:
    """Whether the items are known to be examples."""
    return are_examples(data.dataset) if isinstance(data, Subset) else isinstance(data, Examples)


def read_many(data: Data, indices: list[int]) -> Iterable[RawItem]:
    together = getattr(data, "__getitems__", None)
    return together(indices) if together else (data[i] for i in indices)


def read_all(data: Data) -> Iterator[RawItem]:
    for start in range(0, len(data), _READ_AT_ONCE):
        yield from read_many(data, list(range(start, min(start + _READ_AT_ONCE, len(data)))))


def by_position(column: RawItem) -> RawItem:
    return column.iloc if instance_of(column, "pandas", "DataFrame", "Series") else column


def _are_unlike_fields(pair: tuple[RawItem, ...]) -> bool:
    """Whether the two items differ in fields or ranks, and so cannot be two batches."""
    if not may_be_whole_set(pair):
        return False
    first, second = (jax.tree.map(np.ndim, to_numpy(part)) for part in pair)
    return first != second


def _length(column: RawItem) -> int:
    shape = getattr(column, "shape", None)
    if shape == () or isinstance(column, str) or not (shape or hasattr(column, "__len__")):
        raise ValueError(f"Each field must have a row for each example, got the single value {column!r:.60}.")
    return shape[0] if shape else len(column)
