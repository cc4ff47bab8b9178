"""Scoring data sets during a run."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nnxfit._base import checks
from nnxfit._loop.actions import Action, Stage
from nnxfit._loop.period import Period, as_period
from nnxfit._loop.run import Run


@dataclass(frozen=True, eq=False)
class Evaluate:
    """Scores a further data set every period, and at the last step.

    Args:
        data: any form that `test_ds` may have.
        eval_step: as for `fit`. None means the same scoring as `test_ds` gets.
        every: a `Period`, or a number of epochs.
        name: the metrics are logged as `<name>/<metric>`.
        max_batches: scores only the first batches, for a quick look.
    """

    data: Any
    eval_step: Callable[..., Any] | None = None
    _: KW_ONLY
    every: Period | int
    name: str
    max_batches: int | None = None

    def __post_init__(self) -> None:
        as_period("every", self.every)
        if not isinstance(self.name, str) or not self.name or self.name in ("train", "live", "metric"):
            raise ValueError(
                f"name must be a string other than 'train', 'live' and 'metric', got {checks.brief(self.name)}."
            )
        if self.eval_step is not None:
            checks.function("eval_step", self.eval_step, "eval_step(model, batch)")
        if self.max_batches is not None:
            object.__setattr__(self, "max_batches", checks.whole("max_batches", self.max_batches))


class Score(Action):
    stage = Stage.EVALUATE

    def __init__(self, name: str, every: Period, score: Callable[[], dict[str, Any]]) -> None:
        self.key, self.every, self._name, self._score = f"evaluate {name}", every, name, score

    def act(self, run: Run) -> None:
        run._record(self._name, self._score())
