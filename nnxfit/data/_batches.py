"""The seekable batcher."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from nnxfit._base import checks
from nnxfit.data._fields import common_length, is_array, stack, to_numpy

DEFAULT_BATCH_SIZE = 128


def is_whole_set(data: Any) -> bool:
    """Whether `data` is arrays with a row for each example, and not a sequence of items."""
    if isinstance(data, tuple):
        return any(map(is_array, data)) or len(data) == 1  # a tuple of batches has no array of its own
    return isinstance(data, Mapping) or is_array(data)


def is_indexable(data: Any) -> bool:
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    only_iterable = any(base.__name__ == "IterableDataset" for base in type(data).__mro__)
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not only_iterable


class Batches:
    """Batches of a data set, in an order that depends on the seed and the epoch alone.

    Args:
        data: a tuple or dict of arrays (memory-mapped ones stay on disk), or examples with `len` and
            indexing, such as a `tfds.data_source` or a PyTorch `Dataset`.
        batch_size: examples in a batch, over all devices.
        shuffle: whether each epoch has a new order.
        seed: the seed of that order. None means the seed given to `fit`, and 0 outside it.
        drop_remainder: whether to leave out the short last batch.

    >>> batches = Batches((np.arange(5), np.arange(5) % 2), batch_size=2, shuffle=False)
    >>> len(batches), [x.tolist() for x, y in batches]
    (3, [[0, 1], [2, 3], [4]])
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        drop_remainder: bool = False,
    ) -> None:
        self.batch_size = checks.whole("batch_size", batch_size)
        self._shuffle = shuffle
        self._seed = None if seed is None else checks.seed(seed)
        self._drop_remainder = drop_remainder
        self._convert: Callable[[Any], Any] = to_numpy
        self._examples, self._arrays = None, None
        if is_whole_set(data):
            self._arrays = to_numpy(data)
            self._size = common_length(self._arrays)
        elif is_indexable(data) and not isinstance(data, str | bytes):
            self._examples, self._size = data, len(data)
        else:
            raise TypeError(
                f"Batches needs arrays, or examples with len and indexing, got {checks.brief(data)}. "
                "A stream of examples goes straight to fit, with batch_size=."
            )
        if self._size == 0:
            raise ValueError("The data set is empty: it has no examples.")
        if len(self) == 0:
            raise ValueError(
                f"drop_remainder=True leaves no batch of {batch_size} among {self._size} examples. Lower batch_size."
            )

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        full, rest = divmod(self._size, self.batch_size)
        return full + (rest > 0 and not self._drop_remainder)

    def __iter__(self) -> Iterator[Any]:
        """The batches of epoch 1."""
        return self.epoch(1)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """The batches of an epoch (counted from 1), from batch `start` on. Earlier ones are not read."""
        order, size = self._order(checks.whole("epoch", epoch)), self.batch_size
        numbers = range(checks.whole("start", start, 0), len(self))
        return (self._take(order[i * size : (i + 1) * size]) for i in numbers)

    def _order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._size)
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        return np.random.RandomState([self._seed or 0, epoch]).permutation(self._size)

    def _take(self, indices: np.ndarray) -> Any:
        if self._examples is None:
            return jax.tree.map(lambda array: np.asarray(array[indices]), self._arrays)
        if read_many := getattr(self._examples, "__getitems__", None):
            examples = read_many(indices.tolist())
        else:
            examples = (self._examples[i] for i in indices.tolist())
        return stack([self._convert(example) for example in examples])

    def _adapted(self, convert: Callable[[Any], Any], seed: int | None, whole: bool) -> "Batches":
        """A copy that yields converted batches, in the data's own order if `seed` is None."""
        adapted = copy.copy(self)
        adapted._convert = convert
        adapted._shuffle = self._shuffle and seed is not None
        adapted._drop_remainder = self._drop_remainder and not whole
        adapted._seed = seed if self._seed is None else self._seed
        if self._arrays is not None:
            adapted._arrays = convert(self._arrays)
        return adapted
