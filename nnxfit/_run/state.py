"""What the loop knows of a run, on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from nnxfit._base.files import Row
from nnxfit._base.period import Progress
from nnxfit._base.text import add_uniquely
from nnxfit._report.series import Media
from nnxfit._store.runs import ENDED as ENDED
from nnxfit._store.runs import BestModel
from nnxfit._store.shards import Tree
from nnxfit._types import Json, Metric, Optimizers


class Ranking(NamedTuple):
    """The best models after a step."""

    best: BestModel | None  # the store fills in its path
    steps: list[int]
    new: tuple[BestModel, Tree] | None = None


class MetricNames:
    """Gives each metric a name that is unique in the run. `known` has the names that the steps report, by data set."""

    def __init__(self, known: Mapping[str, list[str] | None]) -> None:
        self._taken: dict[str, None] = {}
        self._names: dict[tuple[str, str], str] = {}
        for source, names in known.items():
            for name in names or ():
                self.of(source, f"{source}/{name}")

    def of(self, source: str, name: str) -> str:
        if (source, name) not in self._names:
            self._names[source, name] = add_uniquely(self._taken, name, None)
        return self._names[source, name]


@dataclass
class Boundary:
    """A step at which the host has waited for the device because something is due, and what is measured at it."""

    before: Progress  # as it was before the last call
    done: Progress
    epoch: int
    batches: int  # done in the present epoch
    latest: dict[str, Metric]  # every metric's latest value, which this step's own go into as well
    names: MetricNames
    is_last: bool = False
    row: Row = field(default_factory=dict)
    media: dict[str, Media] = field(default_factory=dict)
    ranking: Ranking | None = None
    callback: str = ""  # the one that is running
    _logged_by: dict[str, str] = field(default_factory=dict)

    def record(self, source: str, values: Mapping[str, Metric]) -> None:
        for given, value in values.items():
            name = self.names.of(source, given)
            self.row[name] = self.latest[name] = value.tolist() if isinstance(value, np.ndarray) else value

    def log(self, name: str, value: float) -> None:
        """Records a callback's value. If another callback logged this name at this step, both values are kept."""
        is_first = self._logged_by.setdefault(name, self.callback) == self.callback
        self.record("callbacks" if is_first else self.callback, {name: value})


@dataclass
class RunState:
    """The loop writes this, and `Run` shows it. `Run.stop` only makes a request, and `Run.log` adds to the boundary."""

    model: nnx.Module | None = None
    optimizer: Optimizers | None = None
    done: Progress = field(default_factory=Progress)
    epoch: int = 0
    status: str = "running"
    history: list[Row] = field(default_factory=list)
    best: BestModel | None = None
    ckpt_dir: Path | None = None
    log_dir: Path | None = None
    hparams: dict[str, Json] = field(default_factory=dict)
    timing: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(init=False)
    stop_requested: str = ""  # "stopped" or "pruned"
    pruned: Exception | None = None  # Optuna's, which `fit` raises again when the run has ended
    boundary: Boundary | None = None  # set while the actions of a step run
    wait_for_best: Callable[[], None] | None = None  # set while checkpoints are written in the background

    def __post_init__(self) -> None:
        self.metrics = {k: v for row in self.history for k, v in row.items() if k not in ("step", "epoch")}
