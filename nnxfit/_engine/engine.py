"""The owner of a run's state."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnxfit._base import devices, modes
from nnxfit._base.graph import Arrays, Graph, eval_graph, require_concrete, without_sown
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.layout import Check, Layout
from nnxfit._engine.ledger import Totals, fetch
from nnxfit._engine.program import Schedule
from nnxfit._engine.runner import Runner
from nnxfit._steps.complete import Step, named_optimizers
from nnxfit.data._fields import BatchSpec
from nnxfit.optim._average import has_average, swap_in_average

# While the device works through these calls, the host reads and stacks the batches for the next.
_CALLS_IN_FLIGHT = 2


class Engine:
    """Trains a private copy of the model and optimizer, whose buffers each call reuses.

    The user's own objects are brought up to date by `lend` and `hand_back` alone.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: Any,
        step: Step,
        *,
        set_mode: Callable[[nnx.Module], None],
        check: Check | None,
        layout: Layout,
        seed: int,
        steps_per_call: int | None,
        watch: Stopwatch,
    ) -> None:
        self.model, self.optimizer, self.seed, self._set_mode = model, optimizer, seed, set_mode
        self.graph = self._split()
        require_concrete(self.graph)
        self.layout = layout
        self.runner = Runner(step, self.layout, watch, trains=True, check=check, steps_per_call=steps_per_call)
        self.totals: Totals | None = None
        self._in_flight: deque[tuple[int, Totals]] = deque()
        self._restore_mode: Callable[[], None] | None = None  # set while the objects are lent
        self._averages = any(map(has_average, named_optimizers(optimizer).values()))
        self.adopt(self.graph.arrays, self.layout.shardings(self.graph, trains=True))

    def adopt(self, arrays: Arrays, shardings: list[Any]) -> None:
        self.state = devices.place(arrays, shardings, copy=True)
        self.runner.bind(self.graph, self.state)

    def train(self, spec: BatchSpec, block: Arrays, start: int, step: int, epoch: int, progress: np.ndarray) -> None:
        """Starts a step for each value of `progress`, from slot `start` of a block on."""
        steps = np.arange(step, step + len(progress))
        schedule = Schedule.of(len(block[0]), start, epoch, self.seed, steps, steps, progress)
        self.state, self.totals = self.runner.run(self.state, self.totals, spec, block, schedule)
        self._in_flight.append((step + len(progress), self.totals))

    def keep_pace(self) -> tuple[int, Totals] | None:
        """Waits for an earlier call if the host is too far ahead, and gives that call's step and totals."""
        if len(self._in_flight) <= _CALLS_IN_FLIGHT:
            return None
        step, totals = self._in_flight.popleft()
        totals.high.block_until_ready()
        return step, totals

    def is_idle(self) -> bool:
        return not self._in_flight or self._in_flight[-1][1].high.is_ready()

    def settle(self) -> Totals | None:
        """Waits for every call, and gives the totals since they were last cleared."""
        self._in_flight.clear()
        return None if self.totals is None else fetch(self.totals)

    @cached_property
    def scored_graph(self) -> Graph:
        return eval_graph(self.model)

    def scored_arrays(self) -> Arrays:
        """The model's arrays as they are scored and kept: averaged, where an optimizer keeps an average."""
        own = self.state[: len(self.scored_graph.paths)]
        if not self._averages:
            return own
        with self.layout.active():
            model, optimizer = self.graph.merge(self.state)
            for each in named_optimizers(optimizer).values():
                swap_in_average(model, each)
            return devices.place(self.scored_graph.read(model, own), [array.sharding for array in own])

    def lend(self) -> None:
        """Brings the user's objects up to date for a callback.

        The model is lent in eval mode, so that calling it disturbs neither statistics nor random streams.
        """
        if self._restore_mode is None:
            self._write()
            self._restore_mode = modes.set_eval_mode_for_now(self.model)

    def take_up(self) -> None:
        """Takes over whatever a callback has changed in the lent objects."""
        if self._end_loan():
            self.reread()

    def reread(self) -> None:
        graph = self._split()
        if not graph.same_structure(self.graph):
            self.graph = graph
            vars(self).pop("scored_graph", None)
        self.adopt(graph.arrays, self.layout.shardings(graph, trains=True))

    @contextmanager
    def running(self) -> Iterator[None]:
        """On every way out, the user's objects get the last state, unless the device has lost it."""
        try:
            yield
        finally:
            self._end_loan()
            if self.is_intact():
                self._write()

    def is_intact(self) -> bool:
        try:
            jax.block_until_ready(self.state)
        except (RuntimeError, ValueError):
            return False
        return True

    def _split(self) -> Graph:
        objects = without_sown((self.model, self.optimizer))
        self._set_mode(objects[0])
        return Graph(objects)

    def _write(self) -> None:
        self.graph.write((self.model, self.optimizer), self.layout.for_user(self.state))

    def _end_loan(self) -> bool:
        restore, self._restore_mode = self._restore_mode, None
        if restore is not None:
            restore()
        return restore is not None
