"""Telling which form of data the user has given."""

import jax
import numpy as np

from nnxfit._base import checks
from nnxfit._compat.classes import instance_of
from nnxfit._types import Data
from nnxfit.data._batches import DEFAULT_BATCH_SIZE, Batches, batcher_of
from nnxfit.data._examples import are_examples, is_indexable, is_whole_set, may_be_whole_set, refuse_splits
from nnxfit.data._fields import lengths
from nnxfit.data._indexed import IndexedBatches, IndexedExamples
from nnxfit.data._reader import BatchReader, NotConverted, is_array, is_column, is_list_of_rows, stack_rows, to_numpy
from nnxfit.data._shares import Stated
from nnxfit.data._source import Source
from nnxfit.data._stream import Stream


def open_source(
    data: Data, name: str, batch_size: int | None, reader: BatchReader, seed: int | None = None, *, whole: bool = False
) -> Source:
    """The source for any supported form of data.

    Only the training set has a seed, and is shuffled. With `whole`, no remainder is dropped.
    """
    data, is_share = (data.data, data.is_share) if isinstance(data, Stated) else (data, None)
    if batch_size is not None:
        batch_size = checks.whole("batch_size", batch_size)
    if isinstance(data, str | bytes):
        raise TypeError(f"{name} must be data, got the text {data!r:.60}. Read it with nnxfit.data.load.")
    if isinstance(data, list | tuple | dict) and len(data) == 0:
        raise ValueError(f"{name} is empty: it has no examples.")
    refuse_splits(data, name)
    if batch_size and getattr(data, "batch_sampler", None) is not None:
        raise ValueError(f"{name} is a DataLoader, which yields batches already. Leave batch_size out.")
    data, trains = _plain_form(data, name, batch_size, reader), seed is not None
    if instance_of(data, "datasets", "Dataset"):
        data = data.with_format(None) if data.format["type"] in ("pandas", "polars", "arrow") else data
        batch_size = batch_size or (DEFAULT_BATCH_SIZE if _rows_are_examples(data, name, reader) else None)
    if are_examples(data):
        batch_size = batch_size or DEFAULT_BATCH_SIZE

    if isinstance(data, Batches):
        batcher = batcher_of(data).adapted(reader, seed, whole)
        return IndexedExamples(name, reader, batcher, trains=trains, is_share=is_share)
    arrays = is_whole_set(data) or (may_be_whole_set(data) and bool(batch_size or reader.prefers_whole_set(data)))
    if arrays or (batch_size and is_indexable(data)):
        try:
            batches = Batches(reader.whole_set(data) if arrays else data, batch_size or DEFAULT_BATCH_SIZE)
        except (NotConverted, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None
        batcher = batcher_of(batches).adapted(BatchReader() if arrays else reader, seed, whole)
        return IndexedExamples(name, reader, batcher, trains=trains, is_share=is_share)
    if is_indexable(data):
        return IndexedBatches(name, reader, data, trains=trains, is_share=is_share)
    if hasattr(data, "__iter__") or callable(data):
        return Stream(name, reader, data, batch_size, trains=trains, is_share=is_share)
    raise TypeError(
        f"{name} must be arrays, an iterable of batches or a function that returns one, got {checks.brief(data)}."
    )


def _plain_form(data: Data, name: str, batch_size: int | None, reader: BatchReader) -> Data:
    """Turns a list that means a tuple or an array into one, and a tuple that holds a single batch into a list."""
    if isinstance(data, tuple):
        return list(data) if reader.needs_labels and len(data) == 1 and not is_array(data[0]) else data
    if not isinstance(data, list):
        return data
    if len(data) == 2 and all(map(is_column, data)) and _are_inputs_and_labels(data, reader):
        return tuple(data)
    if reader.needs_labels:
        return data
    if is_array(data[0]):
        return (
            stack_rows(data) if not batch_size and is_list_of_rows(data) and reader.prefers_examples(data[0]) else data
        )
    if (is_column(data) or is_list_of_rows(data)) and isinstance(array := to_numpy(data), np.ndarray):
        if array.ndim > 2 and not batch_size and isinstance(data[0], list):
            reader.warn_once(
                f"{name} is read as one array of shape {array.shape}. If its items are batches, make each an array."
            )
        return array
    return data


def _are_inputs_and_labels(pair: list[Data], reader: BatchReader) -> bool:
    """Whether the pair is inputs and labels, and not two examples `[x, y]` or two batches without labels."""
    if reader.needs_labels:
        return not all(isinstance(item, list) and len(item) == 2 for item in pair)
    return len({getattr(to_numpy(item), "ndim", None) for item in pair}) > 1


def _rows_are_examples(data: Data, name: str, reader: BatchReader) -> bool:
    """A Hugging Face data set holds examples, unless `.batch()` has made each field a list of one length."""
    if not len(data):
        return True
    row = data[0]
    if not all(isinstance(value, list) or getattr(value, "ndim", 0) for value in row.values()):
        return True
    fields = BatchReader().whole_set(row)
    if len(lengths(fields)) != 1 or all(leaf.ndim == 1 for leaf in jax.tree.leaves(fields)):
        return True
    reader.warn_once(f"Each row of {name} is read as a batch. If each is one example, pass batch_size=.")
    return False
