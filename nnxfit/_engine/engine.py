"""Running training steps, a few calls ahead of the device."""

import warnings
from collections import deque
from typing import NamedTuple

import numpy as np

from nnxfit._base import devices
from nnxfit._base.graph import Arrays, Graph, eval_graph, replaced
from nnxfit._engine.accumulator import Totals, fetch
from nnxfit._engine.guard import Weights
from nnxfit._engine.program import Work
from nnxfit._engine.runner import Runner
from nnxfit._engine.state import TrainState
from nnxfit._steps.complete import named_optimizers
from nnxfit.data._fields import BatchSpec
from nnxfit.data._source import Cursor
from nnxfit.optim._average import has_average, swap_in_average

# While the device works through these calls, the host reads and stacks the batches for the next.
_CALLS_IN_FLIGHT = 2


class _InFlight(NamedTuple):
    work: Work
    cursor: Cursor
    samples: int
    state: Arrays | None  # as it was before the call, unless the call overwrites it
    totals_before: Totals | None
    totals: Totals


class Failure(NamedTuple):
    """The first step whose loss, or whose new weights, were not finite.

    Attributes:
        cursor: the place in the data before it.
        samples: the examples trained on, with this step's.
        is_exact: whether the whole state is as it was before the step. If not, only the model has been kept finite.
    """

    work: Work
    cursor: Cursor
    samples: int
    is_exact: bool


class Engine:
    """Owns the state, and the training metrics that have added up on the device since the last row.

    Attributes:
        failure: set once `keep_pace` or `wait` has found one. The state is then taken back to before it.
    """

    def __init__(self, state: TrainState, runner: Runner, seed: int, totals: Totals | None) -> None:
        self.state = state
        self.runner = runner
        self.seed = seed
        self.totals = totals and runner.layout.replicate(totals)
        self.failure: Failure | None = None
        self._in_flight: deque[_InFlight] = deque()
        self._averages = any(map(has_average, named_optimizers(state.optimizer).values()))
        self._scored_graph = (state.graph, eval_graph(state.model).without_arrays())
        self._weights = (state.graph, Weights.of(state.graph))
        self._has_stepped = False
        self.bind()

    def bind(self) -> None:
        """Tells the runner what the state is. A callback may have changed that."""
        if self._weights[0] is not (graph := self.state.graph):
            self._weights = (graph, Weights.of(graph))
        self.runner.bind(graph, self.state.arrays, self._weights[1])

    def get_ready(self, spec: BatchSpec) -> None:
        """Waits for the compiler, and copies what a call would overwrite and the user may hold."""
        changing = self.runner.compile(spec)
        if self._has_stepped and self.runner.closes_over(self.state.arrays[i] for i in changing):
            warnings.warn(
                "The step closes over the model that is being trained. It sees those weights as constants, as they "
                "were when each shape of batch was traced. Use the step's own `model` argument or, for the initial "
                "weights, an nnx.clone from before fit.",
                stacklevel=1,
            )
        if self.runner.guards:
            self.state.make_private(changing)

    def train(self, work: Work, cursor: Cursor, samples: int) -> None:
        """Starts the steps. `get_ready` comes first. `cursor` and `samples` say where the run is, for a failure."""
        state, before, self._has_stepped = self.state, self.totals, True
        changes, self.totals = self.runner.run(state.arrays, before, *work)
        kept = None if self.runner.guards else list(state.arrays)
        self._in_flight.append(
            _InFlight(work=work, cursor=cursor, samples=samples, state=kept, totals_before=before, totals=self.totals)
        )
        state.update(changes)

    def keep_pace(self) -> tuple[int, Totals] | None:
        """Waits for an earlier call if the host is too far ahead, and gives that call's step and totals."""
        if len(self._in_flight) <= _CALLS_IN_FLIGHT:
            return None
        if self._has_failed(self._in_flight[0], self._in_flight[1].state):
            self.wait()
            return None
        call = self._in_flight.popleft()
        return call.work.steps.first_step + call.work.steps.length, call.totals

    def is_idle(self) -> bool:
        return not self._in_flight or self._in_flight[-1].totals.high.is_ready()

    def wait(self) -> Totals | None:
        """Waits for every call, and gives the totals since they were last reset."""
        calls = list(self._in_flight)
        self._in_flight.clear()
        totals = None if self.totals is None else fetch(self.totals)
        if calls and totals and (totals.failed_at or self._are_ruined(calls[0].state, self.state.arrays)):
            self.failure = self._first_failure(calls)
        return totals

    def reset_totals(self) -> None:
        self.totals = None

    def scored_model(self) -> tuple[Graph, Arrays]:
        """The model as it is scored and kept: in eval mode, and averaged where an optimizer keeps an average."""
        state = self.state
        if self._scored_graph[0] is not state.graph:
            self._scored_graph = (state.graph, eval_graph(state.model).without_arrays())
        graph = self._scored_graph[1]
        own = self.runner.typed(state.arrays)[: len(graph.paths)]
        if not self._averages:
            return graph, own
        with self.runner.layout.active():
            model, optimizer = state.graph.merge(state.arrays)
            for each in named_optimizers(optimizer).values():
                swap_in_average(model, each)
            return graph, devices.place(graph.read(model, own), [array.sharding for array in own])

    def _are_ruined(self, before: Arrays | None, after: Arrays | None) -> bool:
        return before is not None and after is not None and self._weights[1].are_ruined(before, after)

    def _has_failed(self, call: _InFlight, after: Arrays | None) -> bool:
        """A weight that is ruined may not show in the loss for long, as with the embedding of a rare token."""
        return bool(_failed_at(call.totals)) or self._are_ruined(call.state, after)

    def _first_failure(self, calls: list[_InFlight]) -> Failure:
        afterwards = [*(call.state for call in calls[1:]), self.state.arrays]
        call = next(call for call, after in zip(calls, afterwards, strict=True) if self._has_failed(call, after))
        (spec, block, steps), failed_at = call.work, _failed_at(call.totals)
        at = failed_at - 1 - steps.first_step if failed_at else steps.length - 1
        if call.state is not None:
            state, totals, last = self.runner.typed(call.state), call.totals_before, at
            for at in range(last + 1):
                changes, totals = self.runner.run(state, totals, spec, block, steps.only(at))
                if at == last or _failed_at(totals) or self._are_ruined(state, after := replaced(state, changes)):
                    break
                state = after
            self.state.update(dict(enumerate(state)))
        cursor, samples = call.cursor._replace(batches=call.cursor.batches + at), call.samples + (at + 1) * spec.size
        return Failure(
            work=Work(spec, block, steps.only(at)), cursor=cursor, samples=samples, is_exact=call.state is not None
        )


def _failed_at(totals: Totals) -> int:
    return int(np.asarray(totals.failed_at.addressable_data(0)))
