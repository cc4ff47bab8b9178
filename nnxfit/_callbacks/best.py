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
            "test/loss". None means accuracy, or else the loss.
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
        self._new: tuple[HostArrays, dict[str, Any]] | None = None

    def act(self, run: Run) -> None:
        criterion, ranking = self.criterion, self._ranking
        entry = _Ranked(criterion.read(run._row or {}), run.step, run.epoch)
        if entry.value is not None and criterion.merit(entry.value) > -math.inf:
            ranking = sorted([*ranking, entry], key=self._order)[: self._keep]
        elif run.status != "running" and all(each.value is None for each in ranking):
            if criterion.has_metric:
                warnings.warn(
                    "The metric that picks the best model never had a value, so the final model is kept.",
                    stacklevel=1,
                )
            entry = entry._replace(value=None)
            ranking = [entry]
        if entry in ranking:
            about = {
                "metric": None if entry.value is None else criterion.name,
                "mode": criterion.mode,
                **entry._asdict(),
            }
            self._new = (self._weights(), about)
            self._ranking = ranking
            self.publish(run)

    def commit(self, run: Run) -> None:
        new, self._new = self._new, None
        if self.store:
            self.store.keep_best([entry.step for entry in self._ranking], new)

    def publish(self, run: Run) -> None:
        for value, step, epoch in self._ranking[:1]:
            path = run.ckpt_dir and run.ckpt_dir / runs.checkpoint_name("best", step)
            run._best = BestModel(
                None if value is None else self.criterion.name, value, step, epoch, path, self.criterion.mode
            )

    def forget_all_but(self, steps: list[int]) -> None:
        self._ranking = [entry for entry in self._ranking if entry.step in steps]

    def state(self) -> Any:
        return {"metric": self.criterion.name, "ranking": self._ranking}

    def restore(self, state: Any) -> None:
        self.criterion.resolve([state["metric"]] if state["metric"] else [], complete=False)
        self._ranking = [_Ranked(*entry) for entry in state["ranking"]]

    def restore_from_manifests(self, manifests: list[dict[str, Any]]) -> None:
        for about in manifests:
            self.restore(
                {"metric": about["metric"], "ranking": [*self._ranking, [about[f] for f in _Ranked._fields]]}
            )
        self._ranking.sort(key=self._order)

    def _order(self, entry: _Ranked) -> tuple[float, int]:
        return math.inf if entry.value is None else -self.criterion.merit(entry.value), entry.step
