"""From what a loader yields, whatever holds its numbers, to the arrays that a step gets."""

import numbers
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping

import jax
import numpy as np

from nnxfit._base import devices
from nnxfit._base.task import Task
from nnxfit._base.text import some
from nnxfit._compat.classes import instance_of
from nnxfit._types import Leaf, PyTree, RawItem
from nnxfit.data._fields import Batch
from nnxfit.data._tables import Tables

# A list of up to this many arrays may be a model's several inputs. A longer one holds a row for each example.
_MOST_INPUTS = 8


class NotConverted(TypeError):
    """Numbers in a form that nnxfit does not take. The message gives the line that converts them."""


class BatchReader:
    """Keeps every numeric field, in the user's own structure. That is what a step of the user's gets.

    Args:
        tables: takes a table apart into inputs and labels. Without it, a table is one array, unless the task names one
            of its columns.
    """

    needs_labels = False

    def __init__(self, task: Task | None = None, *, tables: Tables | None = None) -> None:
        self.task = task
        self.tables = tables or (Tables(task.labels) if task and task.labels is not None else None)
        self._said: set[str] = set()

    def batch(self, item: RawItem) -> PyTree:
        return self._read(item, to_numpy)

    def placed(self, item: RawItem) -> PyTree:
        """As `batch`, except that arrays on devices stay there."""
        return self._read(item, _to_arrays)

    def example(self, item: RawItem) -> PyTree:
        return self.batch(item)

    def whole_set(self, data: RawItem) -> PyTree:
        """As `batch`, except that a field may be a list with a row for each example."""
        if self.tables and is_table(data) and (self.needs_labels or self.tables.columns(data)[1] is not None):
            return self.batch(self.tables.fields(data))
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
            return _to_arrays(value)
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
    return {key for key, rows in listed.items() if _holds_examples(rows, count)}


def is_table(value: object) -> bool:
    return instance_of(value, "pandas", "DataFrame")


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def is_column(value: RawItem) -> bool:
    """Whether `value` can only be one field, and not several fields or batches."""
    if isinstance(value, list):
        return _starts_with_a_number(value) or (is_list_of_rows(value) and len(value) > _MOST_INPUTS)
    return is_array(value) or isinstance(value, range) or hasattr(value, "toarray") or _is_hub_column(value)


def is_list_of_rows(value: object) -> bool:
    """Whether `value` is a list of arrays or images that could be stacked."""
    if not isinstance(value, list) or not value or not all(is_array(row) or _is_image(row) for row in value):
        return False
    return _is_image(value[0]) or len({tuple(row.shape) for row in value}) == 1


def _holds_examples(rows: list[RawItem], count: int | None) -> bool:
    """Whether a list of rows has one for each of `count` examples. If not, it is several inputs."""
    if count is None:
        return len(rows) > _MOST_INPUTS
    return len(rows) == count and (count > _MOST_INPUTS or np.shape(rows[0])[:1] != (count,))


def is_on_device(value: object) -> bool:
    """Whether `value` is a JAX array that NumPy cannot read in place, as it reads those of a lone CPU device."""
    if not isinstance(value, jax.Array):
        return False
    used: set[jax.Device] = value.devices()
    return jax.device_count() > 1 or any(device.platform != "cpu" for device in used)


def is_global(leaves: Iterable[Leaf]) -> bool:
    """Whether a batch has arrays that span several processes."""
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in leaves)


def on_host(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: devices.to_host([leaf])[0] if isinstance(leaf, jax.Array) else leaf, batch)


def labels_on_host(batch: PyTree) -> PyTree:
    """The labels, the weights, and the tokens or masks that go with them. Of a user's own structure, every field."""
    if not isinstance(batch, Batch):
        return on_host(batch)
    shape = getattr(batch.labels, "shape", None)
    inputs = jax.tree.map(lambda x: on_host(x) if x.shape == shape and x.dtype.kind in "biu" else x, batch.inputs)
    return Batch(inputs, *on_host(tuple(batch[1:])))


def to_numpy(value: RawItem) -> PyTree:
    """The numeric fields as NumPy arrays. Other fields are dropped from a dict, and become None in a tuple."""
    return _to_arrays(value, placed=False)


def _to_arrays(value: RawItem, placed: bool = True) -> PyTree:
    """As `to_numpy`, except that with `placed`, an array on a device stays there."""
    if isinstance(value, np.ndarray):
        return _from_array(value)
    if isinstance(value, tuple):
        fields = [_to_arrays(item, placed) for item in value]
        return type(value)(*fields) if hasattr(value, "_fields") else tuple(fields)
    if isinstance(value, Mapping):
        return {key: field for key, item in value.items() if has_arrays(field := _to_arrays(item, placed))}
    if isinstance(value, list):
        return _from_list(value, placed)
    if is_on_device(value):
        return value if placed else on_host(value)
    if isinstance(value, numbers.Number | range) or _is_image(value):
        return _from_array(np.asarray(value))
    if hasattr(value, "detach"):
        return _from_torch(value)
    if hasattr(value, "toarray"):
        raise NotConverted(f"A sparse {type(value).__name__} cannot go to the device. Convert it: x = x.toarray().")
    if is_table(value):
        return _from_table(value)
    if instance_of(value, "pandas", "Series"):
        return _from_series(value)
    if _is_hub_column(value):
        return stack_rows(value[:])
    if instance_of(value, "datasets", "Dataset", "IterableDataset"):
        raise NotConverted('A Hugging Face data set is not one field. Pick a split or a column, as in data["train"].')
    if hasattr(value, "__array__"):
        return _from_array(np.asarray(value))
    return None if jax.tree_util.all_leaves([value]) else jax.tree.map(lambda leaf: _to_arrays(leaf, placed), value)


def stack_rows(rows: RawItem) -> np.ndarray | None:
    """One array from a row for each example, or None if the rows are not numbers."""
    converted = to_numpy(rows)
    if not isinstance(converted, tuple):
        return converted
    if not any(isinstance(row, np.ndarray) for row in converted):
        return None
    shapes = dict.fromkeys("a missing value" if row is None else str(getattr(row, "shape", "?")) for row in converted)
    if len(shapes) > 1:
        raise NotConverted(
            f"The rows of a field must have one shape, got {some(shapes)}. Pad them with Batches(data, batch_size, "
            'pad=True) or resize them, and give all images one mode, as with image.convert("RGB").'
        )
    return np.stack(converted)


def has_arrays(field: PyTree) -> bool:
    return isinstance(field, np.ndarray) or bool(jax.tree.leaves(field))


def wraps_around(array: np.ndarray, dtype: np.dtype) -> int | None:
    """An integer of the array that `dtype` cannot hold, if there is one."""
    if dtype.kind not in "iu" or array.itemsize <= dtype.itemsize or not array.size:
        return None
    low, high, bits = int(array.min()), int(array.max()), 8 * dtype.itemsize - (dtype.kind == "i")
    return high if high >= 2**bits else low if low < -(2**bits) else None


def _from_array(array: np.ndarray) -> np.ndarray | None:
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise NotConverted("A masked array would lose its mask. Fill it first: x = x.filled(0).")
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.kind == "O":  # numbers or rows that pandas has boxed
        return stack_rows(array.tolist()) if array.ndim and array.size else None
    return array if jax.dtypes.issubdtype(array.dtype, np.number) else None


def _from_list(items: list[RawItem], placed: bool) -> PyTree:
    if _starts_with_a_number(items):
        try:
            if (array := np.asarray(items)).dtype.kind in "biufc":
                return array
        except ValueError:  # the rows differ in length
            pass
    return stack_rows(tuple(items)) if items and _is_image(items[0]) else _to_arrays(tuple(items), placed)


def _from_torch(tensor: RawItem) -> np.ndarray:
    if "sparse" in str(tensor.layout):
        raise NotConverted("A sparse PyTorch tensor cannot go to the device. Convert it: x = x.to_dense().")
    tensor = tensor.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def _from_table(table: RawItem) -> np.ndarray | None:
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iufc" for dtype in table.dtypes):
        if missing := [repr(name) for name, column in table.items() if column.isna().any()]:
            warnings.warn(f"The columns {some(missing, 12)} have missing values. Fill them with fillna.", stacklevel=1)
        return table.to_numpy()
    columns = [_from_series(column) for _, column in table.items()]
    if wrong := [repr(name) for name, c in zip(table.columns, columns, strict=True) if c is None or c.ndim != 1]:
        raise NotConverted(
            f"A table's columns must hold numbers, and these do not: {some(wrong)}. Drop them, or encode them: "
            "table = pandas.get_dummies(table)."
        )
    return np.stack(columns, axis=1)  # type: ignore[arg-type]


def _from_series(series: RawItem) -> np.ndarray | None:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        return _from_array(series.to_numpy())
    missing = np.asarray(series.isna())
    present = _from_array(np.asarray(series[~missing])) if not missing.all() else np.zeros(0)
    if present is None or not missing.any():
        return present
    warnings.warn(
        f"The column {series.name!r} has {missing.sum()} missing values, which become NaN. Fill them with fillna.",
        stacklevel=1,
    )
    values = np.full((len(series), *present.shape[1:]), np.nan)
    values[~missing] = present
    return values


def _has_rows(value: RawItem) -> bool:
    return is_column(value) and getattr(value, "ndim", 1) > 0


def _starts_with_a_number(value: object) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, numbers.Number | np.bool_)


def _is_image(value: object) -> bool:
    return hasattr(value, "getbands")  # PIL's


def _is_hub_column(value: object) -> bool:
    return instance_of(value, "datasets", "Column")
