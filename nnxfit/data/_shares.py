"""Whether the processes of a job hold the same data or a share each, and joining their batches."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import jax
import numpy as np

from nnxfit._base import cluster
from nnxfit._types import Data, Json, Leaf, PyTree
from nnxfit.data._batches import Batcher
from nnxfit.data._blocks import Block, Destination, Item
from nnxfit.data._fields import BatchSpec
from nnxfit.data._reader import BatchReader, is_global

T = TypeVar("T")

_SAMPLED = 16  # examples from the start, and as many from all over the set
_BYTES_IN_A_GROUP = 2**26
_ITEMS_IN_A_GROUP = (2, 16)  # at least and at most
_HOW_TO_STATE = (
    "To state which is true, wrap the data in nnxfit.data.same_everywhere(...) or nnxfit.data.own_share(...)."
)


@dataclass(frozen=True)
class Stated:
    data: Data
    is_share: bool


def own_share(data: Data) -> Data:
    """Declares that each process has its own part of the data. The batches of all processes are then joined.

    Args:
        data: any form of data. Wrap it last, after `Batches` or `split`.

    Returns:
        Data for `fit`, `evaluate`, `predict` or `Evaluate`. With one process, it behaves like `data`.

    >>> from nnxfit import data, predict
    >>> mine = np.arange(4.0)[jax.process_index() :: jax.process_count()]
    >>> predict(nnx.Sequential(jnp.square), data.own_share(mine)).tolist()
    [0.0, 1.0, 4.0, 9.0]
    """
    return Stated(data, is_share=True)


def same_everywhere(data: Data) -> Data:
    """Declares that every process has all of the data, in the same order. Each then takes its own rows of a batch.

    Args:
        data: any form of data. Wrap it last, after `Batches` or `split`. Random augmentation may differ between the
            processes.

    Returns:
        Data for `fit`, `evaluate`, `predict` or `Evaluate`. With one process, it behaves like `data`.

    >>> from nnxfit import data, predict
    >>> predict(nnx.Sequential(jnp.square), data.same_everywhere(np.arange(4.0))).tolist()
    [0.0, 1.0, 4.0, 9.0]
    """
    return Stated(data, is_share=False)


def differ(batches: Iterable[PyTree]) -> bool:
    """Whether any process has other batches than process 0."""
    digests = cluster.together(lambda: _digest(leaf for batch in batches for leaf in jax.tree.leaves(batch)))
    return len(set(digests)) > 1


def examples_differ(examples: Batcher, reader: BatchReader, name: str) -> bool:
    """Whether the processes hold different examples, for data that is too slow to compare whole. It reads a sample."""
    size = examples.size
    rows = np.unique([*range(min(size, _SAMPLED)), *np.linspace(0, size - 1, _SAMPLED).astype(int)])

    def look() -> Json:
        # A field that changes when it is read again is augmented at random, and shows nothing.
        one, again = (jax.tree.leaves(examples.take(rows)) for _ in range(2))
        fields = [_digest([a]) if _digest([a]) == _digest([b]) else None for a, b in zip(one, again, strict=True)]
        steady = [field for field, digest in zip(one, fields, strict=True) if digest is not None]
        seen = [_digest(field[i] for field in steady) for i in range(len(rows))]
        return size, fields, len(set(seen)), _may_be_sorted(seen[:_SAMPLED], steady)

    sizes, fields, distinct, may_be_sorted = zip(*cluster.together(look), strict=True)
    steady = [digests for digests in zip(*fields, strict=False) if None not in digests]
    if len(set(sizes)) > 1 or any(len(set(digests)) > 1 for digests in steady):
        return True
    if len(steady) == len(fields[0]) and (len(rows) == size or 2 * distinct[0] > len(rows)):
        return False
    if not steady or any(may_be_sorted):
        raise ValueError(
            f"Cannot tell whether the processes hold the same {name} or a share each. Its inputs are random or all "
            f"alike, and shares of a set that is sorted by class have the same labels. {_HOW_TO_STATE}"
        )
    if cluster.leads():
        reader.warn_once(
            f"The processes are taken to hold the same {name}, since a sample of its labels agrees. Its inputs are "
            f"random or all alike, and cannot be compared. {_HOW_TO_STATE}"
        )
    return False


def _may_be_sorted(first_rows: list[int], fields: list[np.ndarray]) -> bool:
    """Whether equal rows come one after another at the start, or a field only rises or only falls."""
    changes = np.count_nonzero(np.diff(first_rows))
    steps = [np.diff(field.astype(float)) for field in fields if field.ndim == 1]
    are_grouped = changes == len(set(first_rows)) - 1 < len(first_rows) - 1
    return bool(changes <= 2 or are_grouped or any((each >= 0).all() or (each <= 0).all() for each in steps))


def preloaded(blocks: Iterator[Block], usual: BatchSpec, to: Destination) -> Iterator[Block]:
    """For blocks of which each process reads only its own rows."""

    def prepare(block: Block) -> tuple[Block, Json]:
        block = replace(block, read=functools.cache(block.read))
        for rows in to.own_rows(block.spec):
            to.check(jax.tree.unflatten(block.spec.treedef, [field[: block.count] for field in block.read(*rows)]))
        return block, True

    return (block for block, _ in _read_ahead(blocks, prepare, max(usual.nbytes, 2**23)) if block)


def agreed(
    items: Iterator[Item], usual: BatchSpec, state: Json, to: Destination, name: str, *, compare: bool
) -> Iterator[Item]:
    """Batches whose specs are the same on every process, until the last process runs out.

    Where `usual` has shares, a global batch is all processes' batches joined, and a process that has run out
    adds no rows. Otherwise all must see the same batches, which with `compare` is checked by their content.
    """

    def prepare(item: Item) -> tuple[Item, Json]:
        if not is_global(item.leaves):
            item = item._replace(leaves=[np.array(leaf) for leaf in item.leaves])  # a loader may reuse its buffers
            to.check(jax.tree.unflatten(item.spec.treedef, [leaf[None] for leaf in item.leaves]))
        elif usual.shares:
            raise ValueError(f"{name} yields global arrays, which hold all processes' rows. Leave out own_share.")
        return item, (item.spec.resized(0).shapes, item.spec.size, _digest(item.leaves) if compare else 0)

    for item, offers in _read_ahead(items, prepare, usual.nbytes):
        sizes, made = tuple(offer[1] if offer else 0 for offer in offers), list(filter(None, offers))
        shapes, *others = [tuple(map(tuple, offer[0])) for offer in made]
        if any(other != shapes for other in others):
            raise _known(
                f"The processes' batches of {name} do not fit together: they have {sizes} rows, of shapes "
                f"{[shapes, *others]}. Pad examples to one shape."
            )
        if not usual.shares and (len(set(sizes)) > 1 or len({offer[2] for offer in made}) > 1):
            raise _known(
                f"The processes were taken to hold the same {name}, and now their batches differ. They have {sizes} "
                f"rows. {_HOW_TO_STATE}"
            )
        if item is None:
            empty = [np.zeros(shape, dtype) for shape, dtype in zip(shapes, usual.dtypes, strict=True)]
            item = Item(empty, usual._replace(shapes=shapes, size=0, shares=()), state)
        if usual.shares and not all(item.spec.batched):
            raise _known(f"With a share for each process, every field of {name} needs a batch axis.")
        state = item.state
        yield item._replace(spec=item.spec.resized(sum(sizes), sizes)) if usual.shares else item


def _read_ahead(
    items: Iterator[T], prepare: Callable[[T], tuple[T, Json]], item_bytes: int
) -> Iterator[tuple[T | None, list[Json]]]:
    """Yields each prepared item, with the message of `prepare` from every process. None means that one has run out.

    All processes know of a failure before any starts its step. They exchange one message for a group of items, and it
    does not wait for the devices. Each time an item is taken, one of the next group is read, so loading overlaps
    computing.
    """
    least, most = _ITEMS_IN_A_GROUP
    most, size = min(max(_BYTES_IN_A_GROUP // max(item_bytes, 1), least), most), 1
    following = _Group(items, prepare)
    while True:
        group, following = following, _Group(items, prepare)
        group.fill(size)
        size = min(2 * size, most)  # the first groups are small, so that the devices start early
        reports = cluster.gather([group.said, group.error and f"{type(group.error).__name__}: {group.error}"])
        failures = [(len(said), process, error) for process, (said, error) in enumerate(reports) if error]
        count = min(failures)[0] if failures else max(len(said) for said, _ in reports)
        for i in range(count):
            yield group.take(), [said[i] if i < len(said) else None for said, _ in reports]
            if not failures:
                following.fill(i + 1)
        if failures and group.error:
            cluster.mark_as_known(group.error)
            raise group.error
        if failures:
            raise cluster.PeerError("Process {} failed with {}".format(*min(failures)[1:]))
        if not count:
            return


class _Group(Generic[T]):
    def __init__(self, items: Iterator[T], prepare: Callable[[T], tuple[T, Json]]) -> None:
        self._items, self._prepare = items, prepare
        self._ready: list[T] = []
        self.said: list[Json] = []
        self.error: Exception | None = None

    def fill(self, size: int) -> None:
        try:
            while len(self.said) < size and not self.error and (item := next(self._items, None)) is not None:
                item, said = self._prepare(item)
                self._ready.append(item)
                self.said.append(said)
        except Exception as error:
            self.error = error

    def take(self) -> T | None:
        return self._ready.pop(0) if self._ready else None


def _known(message: str) -> ValueError:
    cluster.mark_as_known(error := ValueError(message))
    return error


def _digest(arrays: Iterable[Leaf]) -> int:
    """A global array is the same for all processes, and is left out."""
    crc = 0
    for array in arrays:
        if not is_global([array]):
            crc = zlib.crc32(np.asarray(array).ravel().view(np.uint8).data, crc)
    return crc
