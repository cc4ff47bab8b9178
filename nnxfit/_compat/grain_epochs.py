"""grain's data sets. Index `i + len(data)` is example `i` of the next epoch, with new shuffling and random maps."""

import copy
import operator
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from sys import maxsize

import jax
import numpy as np

from nnxfit._compat.classes import instance_of
from nnxfit._types import Data, RawItem

# Enough to keep grain's 16 threads busy. With its own 500, the statistics that it keeps can cost more than reading.
_EXAMPLES_AHEAD, _BATCHES_AHEAD = 64, 16
_SEED_STRIDE = 0x9E3779B9


def is_map(data: Data) -> bool:
    return instance_of(data, "grain", "MapDataset")


def is_stream(data: Data) -> bool:
    return instance_of(data, "grain", "IterDataset")


def is_filtered(data: Data) -> bool:
    """Whether a map may hold None in the place of an item, so that its length is only an upper bound."""
    sparse = instance_of(data, "grain", "FilterMapDataset", "FlatMapMapDataset")
    return sparse or (is_map(data) and any(map(is_filtered, data.parents)))


def read(data: Data, indices: np.ndarray | range, epoch: int, *, batches: bool = False) -> Iterable[RawItem]:
    """A map's items in an epoch, read by grain's threads. What a filter has dropped is None."""
    import grain

    shifted = _map_at(data, epoch)
    options = grain.ReadOptions(prefetch_buffer_size=_BATCHES_AHEAD if batches else _EXAMPLES_AHEAD)
    items = grain.MapDataset.range(len(indices)).map(lambda i: shifted[int(indices[i])])
    return _closing(iter(items.to_iter_dataset(options, allow_nones=True)))


def subset(data: Data, indices: np.ndarray) -> Data:
    """A map of some of a map's items. It holds the same ones in every epoch, with new random maps where it can."""
    import grain

    def keeps_order(step: Data) -> bool:
        names = ("SourceMapDataset", "RangeMapDataset", "MapMapDataset", "RandomMapMapDataset", "FilterMapDataset")
        is_plain = type(step).__name__ in (*names, "_WithSeedMapDataset", "SubsetMapDataset")
        return is_plain and all(map(keeps_order, step.parents))

    stride = len(data) if keeps_order(data) else 0

    class SubsetMapDataset(grain.MapDataset):
        def __len__(self) -> int:
            return len(indices)

        def __getitem__(self, index: int | slice) -> RawItem:
            if isinstance(index, slice):
                return self.slice(index)
            epoch, position = divmod(index, len(indices))
            return self.parents[0][max(epoch, 0) * stride + int(indices[position])]

    return SubsetMapDataset(data)


def stream_at(data: Data, epoch: int) -> Data:
    """A stream as it is in an epoch. grain has no call for that, so this copies the pipeline's steps."""
    if is_map(data):
        return _map_at(data, epoch)
    if epoch == 1 or _splits_a_shuffle(data):
        return data
    data = _with_parents(data, [stream_at(parent, epoch) for parent in data.parents])
    if (inner := getattr(data, "_datasets", None)) is not None:  # those of an interleave, which are not its parents
        at = partial(stream_at, epoch=epoch)
        data._datasets = _map_at(inner, epoch).map(at) if is_map(inner) else list(map(at, inner))
    if isinstance(seed := getattr(data, "_seed", None), int | np.integer):
        data._seed = (int(seed) + (epoch - 1) * _SEED_STRIDE) % 2**32
    return data


def warn_of_splits(data: Data, *, orders_itself: bool) -> None:
    """For training data. `orders_itself` says that nothing but its own steps shuffles it."""

    def has_below(step: Data, word: str) -> bool:
        return any(word in type(each).__name__ or has_below(each, word) for each in step.parents)

    def search(step: Data, is_shuffled: bool) -> None:
        if _splits_a_shuffle(step):
            if not is_shuffled:
                warnings.warn(
                    "train_ds is cut from a shuffle, which must stay as it is to keep the held-out examples out, so "
                    "every epoch has one order. Shuffle again after the split.",
                    stacklevel=1,
                )
            return
        if "Filter" in type(step).__name__ and has_below(step, "RandomMap"):
            warnings.warn(
                "train_ds has a filter after a random map, which draws anew in each epoch. If that filter makes a "
                "split, held-out examples are trained on. Split with a slice, or by a value of the example itself.",
                stacklevel=1,
            )
        for parent in step.parents:
            search(parent, is_shuffled or "Shuffle" in type(step).__name__)

    if is_map(data) or is_stream(data):
        search(data, not orders_itself)


def _map_at(data: Data, epoch: int) -> Data:
    if epoch == 1 or not 0 < len(data) < maxsize:
        return data
    return _with_fixed_splits(data).repeat().slice(slice((epoch - 1) * len(data), epoch * len(data)))


def _with_fixed_splits(data: Data) -> Data:
    """A map whose splits hold the same examples in every epoch."""
    if _splits_a_shuffle(data) and len(data) < maxsize:
        import grain

        return grain.MapDataset.range(len(data)).map(data.__getitem__)
    parents = [_with_fixed_splits(parent) for parent in data.parents]
    return data if all(map(operator.is_, parents, data.parents)) else _with_parents(data, parents)


def _splits_a_shuffle(data: Data) -> bool:
    """As in `data.shuffle()[:n]`. With another shuffle below it, the test set's examples would be trained on."""

    def shuffles(step: Data) -> bool:
        inner = getattr(step, "_datasets", ())
        if is_map(inner):  # it makes its data sets when they are read, and any of them may shuffle
            return True
        return "Shuffle" in type(step).__name__ or any(map(shuffles, (*step.parents, *inner)))

    return type(data).__name__.startswith(("Slice", "Limit", "MapWithIndex")) and shuffles(data)


def _with_parents(data: Data, parents: list[Data]) -> Data:
    data, new = copy.copy(data), dict(zip(map(id, data.parents), parents, strict=True))
    if hasattr(data, "_parents_structure"):  # a mix reads these
        data._parents_structure = jax.tree.map(lambda old: new[id(old)], data._parents_structure)
    data._parents = tuple(parents)
    if not all(map(operator.is_, data.parents, parents)):
        warnings.warn("With this release of grain, epochs may not be shuffled as documented.", stacklevel=1)
    return data


def _closing(iterator: Data) -> Iterator[RawItem]:
    try:
        yield from iterator
    finally:
        iterator.close()
