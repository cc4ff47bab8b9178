"""Keeping the best models."""

import math
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from nnxfit._base import checks
from nnxfit._callbacks.criterion import Criterion, check_settings
from nnxfit._checkpoint import runs
from nnxfit._checkpoint.store import HostArrays, Store
from nnxfit._loop.actions import Action, Stage
from nnxfit._loop.run import BestModel, Run


@dataclass(frozen=True)
class Best:
    """Which models `fit` keeps. Of equal scores, the earlier counts as better.

    Args:
        metric: a name in the history, such as "valid/loss" or "train/loss". A bare "loss" means
            "test/loss". None means the accuracy of classes, or else the loss.
        mode: "min" or "max". None takes it from the name, where that is a common one.
        keep: how many of the best models stay on disk.
    """

    metric: str | None = None
    _: KW_ONLY
    mode: Literal["min", "max"] | None = None
    keep: int = 1

    def __post_init__(self) -> None:
        check_settings(self.metric, self.mode)
        object.__setattr__(self, "keep", checks.whole("keep", self.keep))


class _Ranked(NamedTuple):
    value: Any
    step: int
    epoch: int


class KeepBest(Action):
    """Ranks the scored models or, where nothing is scored, keeps the final one.

    Args:
        weights: gives the model that was scored at this step, or raises if it is not finite.
    """

    stage = Stage.SAVE
    key = "best"

    def __init__(self, keep: int, criterion: Criterion, weights: Callable[[], HostArrays]) -> None:
        self.criterion, self._keep, self._weights = criterion, keep, weights
        self.store: Store | None = None
        self._ranking: list[_Ranked] = []
        # Models on disk from beyond the point that a run resumed at. They stay until they are beaten, since a
        # run that does not repeat exactly may never be as good again.
        self._ahead: list[_Ranked] = []
        self._new: tuple[HostArrays, dict[str, Any]] | None = None

    def act(self, run: Run) -> None:
        criterion, ending = self.criterion, run.status != "running"
        entry = _Ranked(criterion.read(run._row or {}), run.step, run.epoch)
        known = self._ranking + [each for each in self._ahead if ending or each.step <= run.step]
        if entry.value is not None and criterion.merit(entry.value) > -math.inf:
            ranking = self._top([*known, entry])
        elif ending and all(each.value is None for each in known):
            if criterion.has_metric:
                warnings.warn("The metric of the best model never had a value, so the final one is kept.", stacklevel=1)
            entry = entry._replace(value=None)
            ranking = [entry]
        else:
            ranking = self._top(known)
        if entry in ranking and (entry not in known or entry.value is None):
            about = {"metric": None if entry.value is None else criterion.name, "mode": criterion.mode}
            self._new = (self._weights(), about | entry._asdict())
        self._ranking, self._ahead = ranking, [each for each in self._ahead if each not in known]
        self.publish(run)

    def commit(self, run: Run) -> None:
        new, self._new = self._new, None
        if self.store:
            self.store.keep_best([entry.step for entry in self._ranking + self._ahead], new)

    def publish(self, run: Run) -> None:
        for value, step, epoch in self._ranking[:1]:
            path = run.ckpt_dir and run.ckpt_dir / runs.checkpoint_name("best", step)
            run._best = BestModel(
                None if value is None else self.criterion.name, value, step, epoch, path, self.criterion.mode
            )

    def reconcile(self, manifests: list[dict[str, Any]], run: Run) -> None:
        """Takes up an earlier attempt's ranking from the models that it left on disk."""
        self.criterion.resolve([about["metric"] for about in manifests if about["metric"]], complete=False)
        on_disk = [_Ranked(*(about[field] for field in _Ranked._fields)) for about in manifests]
        self._ahead = [entry for entry in on_disk if entry.step > run.step and run.status == "running"]
        self._ranking = self._top([entry for entry in on_disk if entry not in self._ahead])

    def _top(self, entries: list[_Ranked]) -> list[_Ranked]:
        """The best ones, and one at most for each step."""

        def order(entry: _Ranked) -> tuple[float, int]:
            return (math.inf, -entry.step) if entry.value is None else (-self.criterion.merit(entry.value), entry.step)

        by_step = {entry.step: entry for entry in sorted(entries, key=order, reverse=True)}
        return sorted(by_step.values(), key=order)[: self._keep]
