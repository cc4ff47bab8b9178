"""Keeping the best models."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from nnxfit._base import checks
from nnxfit._run.actions import Action, Stage
from nnxfit._run.criterion import Criterion, check_settings
from nnxfit._run.evaluate import Evaluator
from nnxfit._run.restore import HeldWeights
from nnxfit._run.resume_point import ResumePoint
from nnxfit._run.state import BestModel, Boundary, Ranking


@dataclass(frozen=True)
class Best:
    """Tells `fit` which models to keep. If two models have the same score, the earlier one wins.

    Attributes:
        metric: a name in the history, such as "valid/loss" or "train/loss". "loss" alone means "test/loss". None means
            the accuracy if the labels are classes, and otherwise the loss.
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


class _Ranked(NamedTuple):
    value: float | None
    step: int
    epoch: int


class KeepBest(Action):
    """Ranks the scored models or, where nothing is scored, keeps the final one.

    Args:
        on_disk: the best models of an earlier attempt, which resumes at `point`.
        holds: whether to keep the best model's weights in `held`.
    """

    stage = Stage.RANK

    def __init__(
        self,
        keep: int,
        criterion: Criterion,
        evaluator: Evaluator,
        on_disk: Sequence[BestModel],
        point: ResumePoint,
        *,
        holds: bool,
    ) -> None:
        self._holds = holds
        self.held: HeldWeights | None = None
        self._criterion, self._keep, self._evaluator = criterion, keep, evaluator
        criterion.resolve([each.metric for each in on_disk if each.metric], complete=False)
        entries = [_Ranked(each.value, each.step, each.epoch) for each in on_disk]
        # Models that were saved after the step that this run resumed from. They stay until they are beaten, since a
        # run that does not repeat exactly may never be as good again.
        self._ahead = [entry for entry in entries if entry.step > point.done.steps and not point.ended]
        self._ranked = self._top([entry for entry in entries if entry not in self._ahead])

    def act(self, at: Boundary) -> None:
        criterion, new = self._criterion, None
        entry = _Ranked(criterion.read(at.row), at.done.steps, at.epoch)
        known = self._ranked + [each for each in self._ahead if at.is_last or each.step <= entry.step]
        if entry.value is not None and criterion.merit(entry.value) > -math.inf:
            ranked = self._top([*known, entry])
        elif at.is_last and all(each.value is None for each in known):
            if criterion.has_metric:
                warnings.warn("The metric of the best model never had a value, so the final one is kept.", stacklevel=1)
            entry = entry._replace(value=None)
            ranked = [entry]
        else:
            ranked = self._top(known)
        if entry in ranked and (entry not in known or entry.value is None):
            measured = self._evaluator.measured(criterion.name)
            new = (self._as_model(entry), self._evaluator.weights(*measured, entry.step))
            if self._holds and entry == ranked[0]:
                self.held = HeldWeights(*measured, new[1])
        self._evaluator.forget()
        self._ranked, self._ahead = ranked, [each for each in self._ahead if each not in known]
        at.ranking = self.ranking()._replace(new=new)

    def ranking(self) -> Ranking:
        best = self._as_model(self._ranked[0]) if self._ranked else None
        return Ranking(best, [entry.step for entry in self._ranked + self._ahead])

    def _as_model(self, entry: _Ranked) -> BestModel:
        metric = None if entry.value is None else self._criterion.name
        return BestModel(metric, entry.value, entry.step, entry.epoch, None, self._criterion.mode)

    def _top(self, entries: list[_Ranked]) -> list[_Ranked]:
        """The best entries, with at most one for each step."""

        def order(entry: _Ranked) -> tuple[float, int]:
            return (math.inf, -entry.step) if entry.value is None else (-self._criterion.merit(entry.value), entry.step)

        by_step = {entry.step: entry for entry in sorted(entries, key=order, reverse=True)}
        return sorted(by_step.values(), key=order)[: self._keep]
