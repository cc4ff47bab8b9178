"""The training data, epoch after epoch, with a record of what has been consumed."""

from collections.abc import Iterator

from nnxfit._base.graph import Arrays
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.engine import Engine
from nnxfit._run.signals import Signals
from nnxfit.data._blocks import Block
from nnxfit.data._source import Cursor, Source


class Feed:
    """Holds one block on the device.

    No thread is needed to read ahead: calls return at once, so the next block is read while the device
    works through the ones before it. Loaders therefore run in the caller's thread, in a fixed order.
    """

    def __init__(self, source: Source, cursor: Cursor, engine: Engine, signals: Signals, stopwatch: Stopwatch) -> None:
        self.source = source
        self.cursor = cursor
        self._engine = engine
        self._signals = signals
        self._stopwatch = stopwatch
        self._blocks: Iterator[Block] | None = None
        self._block: Block | None = None
        self.arrays: Arrays = []
        self.slot = 0

    def next_block(self) -> Block | None:
        """The block that has the next batch at `slot`, read if need be. None if the epoch turns out to have ended."""
        if self._block is None:
            with self._stopwatch("stepping"):
                with self._signals.interruptible():
                    self._blocks = self._blocks or self.source.blocks(self.cursor, self._engine.runner.destination())
                    block = next(self._blocks, None)
                if block is not None:
                    self._block, self.arrays, self.slot = block, self._engine.runner.put(block), 0
                elif self.cursor.batches == 0:
                    raise ValueError(
                        f"{self.source.name} ran out in epoch {self.cursor.epoch}: it can be read only once. Pass a "
                        "list, or a function that returns a new iterator, such as the generator function itself."
                    )
                if self._engine.is_idle():
                    self._stopwatch.rename("waiting for data")
        return self._block

    def ends_epoch(self, count: int) -> bool:
        """Whether the epoch is known to end after `count` more batches."""
        return self._block is not None and self._block.last and self.slot + count == self._block.count

    def consume(self, count: int) -> bool:
        """Moves on by `count` batches, and tells whether that ends the epoch."""
        block, epoch = self._block, self.cursor.epoch
        self.slot += count
        if block is None or self.slot == block.count:
            self._block = None
            if block is None or block.last:
                self.cursor, self._blocks = Cursor(epoch + 1, 0, self.source.end_epoch()), None
                return True
        self.cursor = Cursor(epoch, self.cursor.batches + count, block.states[self.slot - 1])
        return False
