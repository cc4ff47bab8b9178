"""The best models of a run."""

import math
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from flax import nnx

from nnxfit._base import checks, cluster, text
from nnxfit._base.files import Row
from nnxfit._base.graph import Arrays, Graph, KeyPath, without_intermediates
from nnxfit._engine.layout import Layout
from nnxfit._run.criterion import Criterion, check_settings
from nnxfit._run.divergence import refuse_nan
from nnxfit._run.resume_point import ResumePoint
from nnxfit._run.signals import Signals
from nnxfit._store import runs
from nnxfit._store.model import differences, fill, type_of
from nnxfit._store.runs import BestModel
from nnxfit._store.shards import Copier, Shards, Tree
from nnxfit._store.store import Keep, RunStore
from nnxfit._types import Json, Leaf

# Early in a run nearly every evaluation is a new best. Those that are beaten this soon are never written.
_SECONDS_BETWEEN_WRITES = 5.0


@dataclass(frozen=True)
class Best:
    """Tells `fit` which models to keep. If two models have the same score, the earlier one wins.

    Attributes:
        metric: a name in the history, such as "valid/loss" or "train/loss". "loss" alone means "test/loss". None means
            "test/accuracy" for a task of classes, and "test/loss" for any other, such as tags or the next token.
            Without `test_ds`, None keeps the final model.
        mode: "min" or "max". None infers it from a common name, such as "loss" or "accuracy".
        keep: how many of the best models stay on disk.

    >>> from nnxfit import Best, fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, data, num_epochs=2, best=Best("loss"), progress=False)
    >>> run.best.metric, run.best.mode
    ('test/loss', 'min')
    """

    metric: str | None = None
    _: KW_ONLY
    mode: Literal["min", "max"] | None = None
    keep: int = 1

    def __post_init__(self) -> None:
        check_settings(self.metric, self.mode)
        object.__setattr__(self, "keep", checks.whole("keep", self.keep))


class BestModels:
    """Ranks the scored models, has the best ones written and the beaten ones removed, and restores the best.

    Where nothing is scored, it keeps the final model.

    Args:
        holds: whether to hold the best weights on the host, for `restoring` in a run that saves no checkpoints.
    """

    def __init__(self, criterion: Criterion, keep: int, store: RunStore, copier: Copier, *, holds: bool) -> None:
        self.criterion = criterion
        self._keep = keep
        self._store = store
        self._copier = copier
        self._holds = holds
        self._held: _HeldWeights | None = None
        self._ranked: list[BestModel] = []
        # Models that were saved after the step that this run resumed from. They stay until they are beaten, since a
        # run that does not repeat exactly may never be as good again.
        self._ahead: list[BestModel] = []
        self._unwritten: dict[int, Tree] = {}  # each stays until its write has been committed
        self._has_new = False  # since the last write began
        self._written_at = -math.inf
        self._in_newest_point: Sequence[int] = ()

    @property
    def best(self) -> BestModel | None:
        return self._ranked[0] if self._ranked else None

    def resume(self, point: ResumePoint, on_disk: Sequence[BestModel], lost: Sequence[int]) -> None:
        """Takes up the models of an earlier attempt. Those of the steps `lost` have been moved away or deleted."""
        rows = [row for row in point.history if row["step"] in lost]
        gone = [replace(model, path=None) for model in map(self._model_of, rows) if model.value is not None]
        gone = [model for model in self._top([*on_disk, *gone]) if model.path is None]  # the rest were beaten
        for model in gone:
            self._report_missing(model)
        self._ahead = [model for model in on_disk if model.step > point.done.steps and not point.ended]
        self._ranked = self._top([model for model in (*on_disk, *gone) if model not in self._ahead])
        self._in_newest_point = point.best_steps

    def rank(self, row: Row, measured: Callable[[str | None], tuple[Graph, Arrays]], *, is_last: bool) -> None:
        """Ranks the model of this row's step. `measured` gives the model that a metric was measured on."""
        model = self._model_of(row)
        known = self._ranked + [each for each in self._ahead if is_last or each.step <= model.step]
        if model.value is not None:
            ranked = self._top([*known, model])
        elif is_last and all(each.value is None for each in known):
            if self.criterion.has_metric:
                warnings.warn("The metric of the best model never had a value, so the final one is kept.", stacklevel=1)
            ranked = [model]
        else:
            ranked = self._top(known)
        if model in ranked and (model not in known or model.value is None):
            self._copy(*measured(self.criterion.name), model.step, is_best=model == ranked[0])
        self._ranked = ranked
        self._ahead = [each for each in self._ahead if each not in known]
        for step in set(self._unwritten) - set(self.steps()):
            self._unwritten.pop(step, None)

    def steps(self) -> list[int]:
        return [model.step for model in self._ranked + self._ahead]

    def write_if_due(self) -> None:
        if cluster.several():  # at once, since `flush` cannot write
            if self._has_new:
                cluster.together(self._store.wait)
                self._write()
        elif not self._store.is_busy():
            self._store.wait()
            if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
                self._write()

    def write_for_a_resume_point(self) -> None:
        """Starts writing what is unwritten, into an idle store. These models stay while the point is the newest."""
        self._write()
        self._store.prune("best", self.keep(also=self._in_newest_point))
        self._in_newest_point = self.steps()

    def flush(self) -> None:
        """Waits until the best models are on disk. One of several processes may call this alone."""
        self._store.wait()
        if not cluster.several():
            self._write()
            self._store.wait()

    def for_the_record(self) -> dict[str, Json] | None:
        return self.best.stored() if self.best and self.best.step not in self._unwritten else None

    def look_for_missing(self) -> None:
        """Notes the models that were moved away or back while the run was going. All processes must call this."""
        paths = [self._store.path_of("best", model.step) for model in self._ranked]
        found = cluster.on_leader(lambda: [path and _is_there(path) for path in paths])
        for i, (model, path, is_there) in enumerate(zip(self._ranked, paths, found, strict=True)):
            if is_there is not None:
                self._ranked[i] = replace(model, path=path if is_there else None)
                if model.path and not is_there:
                    self._report_missing(model)

    def keep(self, also: Sequence[int] = ()) -> Keep:
        """The rule for pruning, as the ranking is now."""
        wanted = {*self.steps(), *also}
        expected = {model.step for model in self._ranked if model.path}

        def staying(present: list[int]) -> Collection[int]:
            """A beaten model goes only once the better ones are on disk."""
            return wanted if expected and expected <= set(present) else present

        return staying

    @contextmanager
    def restoring(self, model: nnx.Module, layout: Layout, signals: Signals) -> Iterator[None]:
        """Gives the model the best weights at the end. That is after the last save, so a resume has the last ones."""
        try:
            yield
        except BaseException as error:
            # The other processes may be gone.
            if self.best and not (cluster.several() or self._store.is_busy() or signals.at_once):
                with suppress(Exception):
                    if self._restore(model, layout):
                        error.add_note(f"restore_best then gave the model its weights from step {self.best.step:,}.")
            raise
        if self.best and not self._restore(model, layout):
            warnings.warn("restore_best leaves the model with its last weights, since the best are gone.", stacklevel=1)

    def _restore(self, model: nnx.Module, layout: Layout) -> bool:
        if self._held:
            self._held.put_into(model, layout)
        elif self.best and self.best.path:
            fill(model, self.best.path)
        else:
            return False
        return True

    def _model_of(self, row: Row) -> BestModel:
        value = self.criterion.read(row)
        is_scored = value is not None and runs.merit(value, self.criterion.mode) > -math.inf
        return BestModel(
            metric=self.criterion.name if is_scored else None,
            value=value if is_scored else None,
            step=row["step"],
            epoch=row["epoch"],
            path=self._store.path_of("best", row["step"]),
            mode=self.criterion.mode,
        )

    def _top(self, models: list[BestModel]) -> list[BestModel]:
        """The best models, with at most one for each step."""
        by_step = {model.step: model for model in reversed(runs.ranked(models))}
        return runs.ranked(by_step.values())[: self._keep]

    def _copy(self, graph: Graph, arrays: Arrays, step: int, *, is_best: bool) -> None:
        unsaved = set(graph.select(nnx.Intermediate))
        weights = self._copier.copy({path: arrays[i] for i, path in enumerate(graph.paths) if i not in unsaved}, step)
        refuse_nan(graph, list(map(weights.get, graph.paths)), step)
        if self._store.ckpt_dir:
            self._unwritten[step], self._has_new = weights, True
        if self._holds and is_best:
            self._held = _HeldWeights(graph, arrays, weights)

    def _write(self) -> None:
        """The store must be idle, so that what is unwritten is not under way."""
        self._has_new = False
        if not self._unwritten:
            return
        for model in self._ranked:
            if (weights := self._unwritten.get(model.step)) is not None:
                forget = partial(self._unwritten.pop, model.step, None)
                self._store.save("best", weights, model.stored() | {"kind": "model"}, on_commit=forget)
        # A run that resumes from the newest point goes back to the best models as they were then.
        self._store.prune("best", self.keep(also=self._in_newest_point))
        self._written_at = time.monotonic()

    def _report_missing(self, model: BestModel) -> None:
        if cluster.leads() and (path := self._store.path_of("best", model.step)):
            stands = " Its score stands, and only a better model takes its place." * (model.value is not None)
            warnings.warn(f"The best model {text.short_path(path)} has been moved or deleted.{stands}", stacklevel=1)


def _is_there(path: Path) -> bool | None:
    """None if a bucket is out of reach."""
    with suppress(OSError):
        return runs.is_checkpoint(path) and runs.is_own(path)
    return None


class _HeldWeights:
    """Each process holds the shards of its own devices. What training leaves alone is not copied.

    Args:
        copied: the copies of `arrays` that were made for a checkpoint, which has each shard on one process only.
    """

    def __init__(self, graph: Graph, arrays: Arrays, copied: Tree) -> None:
        pairs = [(path, array) for path, array in zip(graph.paths, arrays, strict=True) if path in copied]
        self._types = {path: type_of(array) for path, array in pairs}
        self._makers: dict[KeyPath, Callable[[], Leaf]] = {path: _maker(array, copied[path]) for path, array in pairs}

    def put_into(self, model: nnx.Module, layout: Layout) -> None:
        state = Graph(without_intermediates(model))
        if found := differences(self._types, dict(zip(state.paths, map(type_of, state.arrays), strict=True)), set()):
            raise ValueError(f"The best model no longer fits the model, so it cannot be restored: {text.some(found)}.")
        state.write(model, layout.for_user([self._makers[path]() for path in state.paths]))


def _maker(array: Leaf, shards: Shards) -> Callable[[], Leaf]:
    if shards.frozen is not None or not isinstance(array, jax.Array) or not array.size:
        return lambda: array
    grid, chunks = shards.grid, dict(shards.chunks)
    for shard in array.addressable_shards:
        chunks.update({chunk: np.array(shard.data) for chunk in grid.chunks(shard.index) if chunk not in chunks})
    return partial(jax.make_array_from_callback, grid.shape, array.sharding, lambda at: chunks[next(grid.chunks(at))])
