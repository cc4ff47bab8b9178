"""A model's metrics over a whole data set."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from nnxfit._base.graph import Arrays, Graph, replaced
from nnxfit._base.types import Metric
from nnxfit._engine.accumulator import Totals, fetch
from nnxfit._engine.program import StepRange
from nnxfit._engine.runner import Runner
from nnxfit.data._source import Cursor, Source

# Training draws its keys from the step, which stays below this.
_FIRST_DRAW = 2**31


class Moment(NamedTuple):
    """What the clock shows during an evaluation."""

    step: int = 0
    epoch: int = 1
    progress: float = 1.0
    seed: int = 0


class Scorer:
    """Exact metrics over a source. What the model changes in itself meanwhile is dropped at the end."""

    def __init__(self, source: Source, runner: Runner, max_batches: int | None = None) -> None:
        if source.endless and max_batches is None:
            raise ValueError(f"{source.name} never ends. Remove its .repeat(), or score it with max_batches=.")
        self.source, self._runner, self._max_batches = source, runner, max_batches

    def prepare(self, graph: Graph, state: Arrays) -> list[str] | None:
        """Starts compiling, checks the labels, and gives the metrics' names if they can be known yet."""
        self._runner.bind(graph, state)
        self._runner.prepare(self.source)
        return self._runner.metric_names()

    def prepare_short_batch(self) -> None:
        if self._max_batches is None:
            self._runner.prepare_short_batch(self.source)

    def __call__(
        self,
        graph: Graph,
        state: Arrays,
        moment: Moment,
        reading: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> dict[str, Metric]:
        """`reading` gives a context for each wait on the data."""
        runner, done = self._runner, 0
        runner.bind(graph, state)
        recent: deque[Totals] = deque(maxlen=3)
        blocks = self.source.blocks(Cursor(), runner.destination(), self._max_batches)
        while done != self._max_batches:
            with reading():
                if (block := next(blocks, None)) is None:
                    break
            count = block.count if self._max_batches is None else min(block.count, self._max_batches - done)
            arrays, draws = runner.put(block), _FIRST_DRAW + np.arange(done, done + count)
            steps = StepRange.of(len(arrays[0]), 0, moment.epoch, moment.seed, moment.step, draws, moment.progress)
            changes, totals = runner.run(state, recent[-1] if recent else None, block.spec, arrays, steps)
            state, done = replaced(state, changes), done + count
            recent.append(totals)
            if len(recent) == recent.maxlen:  # keeps blocks from piling up ahead of the device
                recent[0].high.block_until_ready()
        if not recent or runner.accumulator is None:
            raise ValueError(
                f"{self.source.name} ran out: it can be read only once, and is scored more often. Pass a list, "
                "or a function that returns a new iterator."
            )
        return runner.accumulator.read(fetch(recent[-1]))
