"""Reading ahead in step with the other processes, so that all know of a failure before any starts its step."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from nnxfit._base import cluster
from nnxfit._types import Json

T = TypeVar("T")

_BYTES_IN_A_GROUP = 2**26
_ITEMS_IN_A_GROUP = (2, 16)  # at least and at most


def read_ahead(
    items: Iterator[T], prepare: Callable[[T], tuple[T, Json]], item_bytes: int
) -> Iterator[tuple[T | None, list[Json]]]:
    """Yields each prepared item, with the message of `prepare` from every process. None means that one has run out.

    The processes exchange one message for a group of items, and it does not wait for the devices. Each time an item
    is taken, one of the next group is read, so loading overlaps computing.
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
