"""Holding out a part of a data set."""

import math
import numbers
import sys
from collections.abc import Hashable

import jax
import numpy as np

from nnxfit._base import checks
from nnxfit._base.text import some
from nnxfit._compat import grain_epochs
from nnxfit._compat.classes import instance_of
from nnxfit._types import Data, RawItem
from nnxfit.data._examples import Rows, Subset, by_position, is_fields, is_indexable, read_all, refuse_splits
from nnxfit.data._fields import label_key, map_columns
from nnxfit.data._images import ImageFolder
from nnxfit.data._reader import fields_of


def split(data: Data, fraction: float, *, seed: int, stratify: bool | str | Data = False) -> tuple[Data, Data]:
    """Splits a data set in two, at random.

    Args:
        data: a tuple or dict of arrays, or examples with `len` and indexing.
        fraction: the share of the examples that goes to `test`, rounded up.
        seed: the same seed gives the same split, whatever form the data has.
        stratify: True gives each class the same share in both parts. The classes may also be given as the name of a
            field, or as an array with one for each example.

    Returns:
        `(train, test)`, both in the form of `data`. Data on disk stays on disk.

    >>> from nnxfit.data import split
    >>> train, test = split((np.arange(8), np.arange(8) % 2), 0.25, seed=0, stratify=True)
    >>> len(train[0]), sorted(test[1].tolist())
    (6, [0, 1])
    """
    if not isinstance(fraction, numbers.Real) or not 0 < fraction < 1:
        raise ValueError(f"fraction is the share to hold out, above 0 and below 1, got {checks.brief(fraction)}.")
    refuse_splits(data)
    if isinstance(data, str | bytes) or not (is_fields(data) or is_indexable(data)):
        raise TypeError(
            f"split needs arrays, or examples with len and indexing, got {checks.brief(data)}. Split the data before "
            "it is batched or streamed."
        )
    size = len(Rows(data) if is_fields(data) else data)
    if size >= sys.maxsize:  # how grain says it
        raise ValueError("The data repeats for ever. Split it before .repeat().")
    if not 0 < (held := math.ceil(fraction * size)) < size:
        raise ValueError(f"Holding out {fraction} of {size} examples leaves none to train on.")
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    order = np.random.RandomState(checks.seed(seed)).permutation(size)
    if stratify is False or stratify is None:
        is_held = np.arange(size) < held
    else:
        is_held = _first_of_each_class(_classes(data, stratify, size)[order], held)
    return _part(data, order[~is_held]), _part(data, order[is_held])


def _first_of_each_class(classes: np.ndarray, total: int) -> np.ndarray:
    """Marks `total` examples. Each class gets its share rounded down, and the largest remainders get one more."""
    _, first, counts = np.unique(classes, return_index=True, return_counts=True)
    quotas, remainders = np.divmod(counts * total, len(classes))
    quotas[np.lexsort((first, -remainders))[: total - quotas.sum()]] += 1
    ranks = np.arange(len(classes)) - np.repeat(counts.cumsum() - counts, counts)
    marked = np.empty(len(classes), bool)
    marked[classes.argsort(kind="stable")] = ranks < np.repeat(quotas, counts)
    return marked


def _classes(data: Data, stratify: bool | str | Data, size: int) -> np.ndarray:
    """A class number for each example."""
    labels = _labels(data, stratify) if isinstance(stratify, bool | str) else stratify
    try:
        values = np.asarray(labels if hasattr(labels, "shape") else list(labels))
        values = values.astype(str) if values.dtype.kind == "O" and np.ndim(values.flat[0]) == 0 else values
    except (TypeError, ValueError):  # no sequence, or one whose rows differ in length
        values = np.array(None)
    if values.shape[:1] != (size,) or values.dtype.kind == "O":
        raise ValueError(f"stratify needs one class for each of the {size} examples. Pass stratify= an array of them.")
    distinct, classes = np.unique(values, axis=0 if values.ndim > 1 else None, return_inverse=True)
    if len(distinct) > size / 2:
        raise ValueError(
            f"stratify needs classes, and the {size} examples have {len(distinct)} different labels. To stratify "
            "numbers, bin them: stratify=np.digitize(labels, edges)."
        )
    return classes.ravel()


def _labels(data: Data, name: bool | str) -> RawItem:
    if isinstance(data, ImageFolder) and name in (True, "label"):
        return data.labels
    if instance_of(data, "pandas", "DataFrame"):
        data = dict(data)
    if is_fields(data):
        return data[_label_key(data, name)]
    if instance_of(data, "datasets", "Dataset") and data.format["type"] != "custom":
        return data.with_format(None)[_label_key(dict.fromkeys(data.column_names), name)][:]
    if grain_epochs.is_filtered(data):
        raise ValueError("A filtered grain data set cannot be stratified by its labels. Split it before .filter().")
    return [np.asarray(example[_label_key(example, name)]) for example in read_all(data)]


def _label_key(item: RawItem, name: bool | str) -> Hashable:
    if (key := label_key(item, None if name is True else name)) is None:
        fields = fields_of(item)
        raise ValueError(
            f"stratify={name!r} does not tell the labels among the fields {some(map(repr, fields), 12) or '(none)'}. "
            "Give the name of one, or an array with a class for each example."
        )
    return key


def _part(data: Data, indices: np.ndarray) -> Data:
    if is_fields(data):
        on_disk: list[bool] = []
        map_columns(lambda column: on_disk.append(_is_on_disk(column)), data)
        return Subset(Rows(data), indices) if any(on_disk) else map_columns(lambda c: _rows(c, indices), data)
    if isinstance(data, ImageFolder) or instance_of(data, "datasets", "Dataset"):
        return data.select(indices)
    if grain_epochs.is_map(data):
        return grain_epochs.subset(data, indices)
    return _rows(data, indices) if isinstance(data, list | tuple) else Subset(data, indices)


def _is_on_disk(column: RawItem) -> bool:
    if isinstance(column, np.ndarray):
        return isinstance(column, np.memmap) or isinstance(column.base, np.memmap)
    is_tensor = isinstance(column, jax.Array) or hasattr(column, "numpy")
    return not (is_tensor or isinstance(column, list | range) or hasattr(column, "iloc") or hasattr(column, "tocsr"))


def _rows(column: RawItem, indices: np.ndarray) -> RawItem:
    if isinstance(column, list | tuple | range):
        return [column[i] for i in indices.tolist()]
    if hasattr(column, "tocsr"):
        return column.tocsr()[indices]
    return by_position(column.numpy() if instance_of(column, "tensorflow", "Tensor") else column)[indices]
