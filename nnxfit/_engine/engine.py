"""Running training steps, a few calls ahead of the device."""

import warnings
from collections import deque

import numpy as np

from nnxfit._base import devices
from nnxfit._base.graph import Arrays, Graph, eval_graph
from nnxfit._engine.accumulator import Totals, fetch
from nnxfit._engine.program import StepRange
from nnxfit._engine.runner import Runner
from nnxfit._engine.state import TrainState
from nnxfit._steps.complete import named_optimizers
from nnxfit.data._fields import BatchSpec
from nnxfit.optim._average import has_average, swap_in_average

# While the device works through these calls, the host reads and stacks the batches for the next.
_CALLS_IN_FLIGHT = 2


class Engine:
    """Owns the state, and the training metrics that have added up on the device since the last row."""

    def __init__(self, state: TrainState, runner: Runner, seed: int, totals: Totals | None) -> None:
        self.state, self.runner, self.seed = state, runner, seed
        self.totals = totals and runner.layout.replicate(totals)
        self._in_flight: deque[tuple[int, Totals]] = deque()
        self._averages = any(map(has_average, named_optimizers(state.optimizer).values()))
        self._scored_graph = (state.graph, eval_graph(state.model).without_arrays())
        self._has_stepped = False
        self.bind()

    def bind(self) -> None:
        """Tells the runner what the state is. A callback may have changed that."""
        self.runner.bind(self.state.graph, self.state.arrays)

    def get_ready(self, spec: BatchSpec) -> None:
        """Waits for the compiler, and copies what a call would overwrite and the user may hold."""
        overwritten = self.runner.overwritten(spec)
        if self._has_stepped and self.runner.closes_over([self.state.arrays[i] for i in overwritten]):
            warnings.warn(
                "The step closes over the model that is being trained. It sees those weights as constants, as they "
                "were when each shape of batch was traced. Use the step's own `model` argument or, for the initial "
                "weights, an nnx.clone from before fit.",
                stacklevel=1,
            )
        self.state.make_private(overwritten)

    def train(self, spec: BatchSpec, block: Arrays, start: int, step: int, epoch: int, progress: np.ndarray) -> None:
        """Starts a step for each value of `progress`, from slot `start` of a block on. `get_ready` comes first."""
        state, steps, self._has_stepped = self.state, np.arange(step, step + len(progress)), True
        steps_to_run = StepRange.of(len(block[0]), start, epoch, self.seed, steps, steps, progress)
        changes, self.totals = self.runner.run(state.arrays, self.totals, spec, block, steps_to_run)
        state.update(changes)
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

    def wait(self) -> Totals | None:
        """Waits for every call, and gives the totals since they were last reset."""
        self._in_flight.clear()
        return None if self.totals is None else fetch(self.totals)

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
