"""From what a loader yields to what a step gets."""

import warnings
from collections.abc import Callable, Hashable, Mapping

from nnxfit._types import PyTree, RawItem
from nnxfit.data._convert import (
    NotConverted,
    holds_examples,
    is_column,
    is_list_of_rows,
    stack_rows,
    to_arrays,
    to_numpy,
)


class Reader:
    """Keeps every numeric field, in the user's own structure. That is what a step of the user's gets."""

    needs_labels = False

    def __init__(self) -> None:
        self._said: set[str] = set()

    def batch(self, item: RawItem) -> PyTree:
        return self._read(item, to_numpy)

    def placed(self, item: RawItem) -> PyTree:
        """As `batch`, except that arrays on devices stay there."""
        return self._read(item, to_arrays)

    def example(self, item: RawItem) -> PyTree:
        return self.batch(item)

    def whole_set(self, data: RawItem) -> PyTree:
        """As `batch`, except that a field may be a list with a row for each example."""
        if not (listed := listed_fields(data)):
            return self.batch(data)
        if isinstance(data, Mapping):
            return self.batch({key: stack_rows(value) if key in listed else value for key, value in data.items()})
        return self.batch(tuple(stack_rows(value) if i in listed else value for i, value in enumerate(data)))

    def prefers_whole_set(self, pair: tuple[RawItem, RawItem]) -> bool:
        """Whether two items of like structure are inputs and labels. If not, they are two batches."""
        self.warn_of_two_batches()
        return False

    def prefers_examples(self, item: RawItem) -> bool:
        """Whether a list of arrays like this one holds examples. If not, it holds batches."""
        return False

    def warn_of_two_batches(self) -> None:
        self.warn_once(
            "A tuple of two similar items is read as two batches. If it is the whole set's (inputs, labels), pass "
            "batch_size=. If it is two batches, pass them as a list."
        )

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=1)

    def _read(self, item: RawItem, convert: Callable[[RawItem], PyTree]) -> PyTree:
        try:
            return convert(item)
        except NotConverted:
            if isinstance(item, Mapping):
                return convert({key: self._or_none(key, value) for key, value in item.items()})
            if not isinstance(item, tuple | list):
                raise
            return convert(tuple(self._or_none(i, value) if i > 1 else value for i, value in enumerate(item)))

    def _or_none(self, key: Hashable, value: RawItem) -> PyTree:
        try:
            return to_arrays(value)
        except NotConverted as error:
            self.warn_once(f"The field {key!r} is left out. {error}")
            return None


def fields_of(item: RawItem) -> dict[Hashable, RawItem]:
    """A dict's fields by key, or a tuple's by position."""
    return dict(item) if isinstance(item, Mapping) else dict(enumerate(item)) if isinstance(item, tuple | list) else {}


def listed_fields(item: RawItem) -> set[Hashable]:
    """The fields of a batch or a whole set that are lists with an array or an image for each example."""
    fields = fields_of(item)
    listed = {key: value for key, value in fields.items() if is_list_of_rows(value)}
    if not listed:
        return set()
    shapes = (getattr(value, "shape", None) or (len(value),) for value in fields.values() if _has_rows(value))
    count = next(shapes, (None,))[0]
    return {key for key, rows in listed.items() if holds_examples(rows, count)}


def _has_rows(value: RawItem) -> bool:
    return is_column(value) and getattr(value, "ndim", 1) > 0
