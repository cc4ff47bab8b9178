"""From `fit`'s callbacks to the loop's actions."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnxfit._engine.engine import Engine
from nnxfit._run.actions import Action
from nnxfit._run.best import Best, KeepBest
from nnxfit._run.criterion import Criterion
from nnxfit._run.early_stop import EarlyStop, StopEarly
from nnxfit._run.evaluate import Evaluator, Score
from nnxfit._run.run import Run
from nnxfit._run.settings import Settings
from nnxfit._run.user import Callback, CallUser
from nnxfit._run.watch import Watch, Watcher
from nnxfit._types import Json


@dataclass(frozen=True)
class Criteria:
    """The metrics that pick the best model, and that each `EarlyStop` watches."""

    best: Criterion
    early_stops: dict[EarlyStop, Criterion]

    @staticmethod
    def of(settings: Settings, usual: tuple[str, ...]) -> "Criteria":
        best, sets = settings.best, [each.name for each in settings.evaluations]
        # Extra sets are often quick checks, so only test_ds picks the best model, unless the user names a metric.
        main = Criterion(best.metric, best.mode, sets if settings.has_test_ds or best.metric else [], usual)
        stops = [each for each in settings.callbacks if isinstance(each, EarlyStop)]
        return Criteria(main, {each: _watched_by(each, best, sets, usual) for each in stops})

    def resolve(self, names: Mapping[str, list[str] | None], *, users_may_log: bool) -> None:
        """Finds each metric among those of each data set, if all of them are known yet."""
        if None not in names.values():
            known = [f"{prefix}/{name}" for prefix, found in names.items() for name in found or ()]
            for criterion in (self.best, *self.early_stops.values()):
                criterion.resolve(known, complete=not (users_may_log and criterion.may_be_logged))


def make_actions(
    settings: Settings,
    criteria: Criteria,
    keep_best: KeepBest,
    evaluator: Evaluator,
    engine: Engine,
    run: Run,
    saved: Mapping[str, Json],
) -> list[Action]:
    """Builds the loop's actions. `saved` has their states from a resume point, under keys of a name and a number."""
    seen: Counter[str] = Counter()

    def key(name: str) -> str:
        seen[name] += 1
        return f"{name} {seen[name]}"

    actions: list[Action] = [Score(each, evaluator) for each in settings.evaluations]
    for each in settings.callbacks:
        if isinstance(each, Callback):
            name = key("callback " + getattr(each.fn, "__name__", type(each.fn).__name__))
            actions.append(CallUser(each, run, engine, name, saved.get(name)))
        elif isinstance(each, EarlyStop):
            name = key("early stop")
            actions.append(StopEarly(each, criteria.early_stops[each], run, name, saved.get(name)))
        elif isinstance(each, Watch):
            name = key("watch")
            if isinstance(each.every, int) and each.every > (settings.until.epochs or each.every):
                warnings.warn(
                    f"Watch(every={each.every}) counts epochs, and the run has only {settings.until.epochs}, so it "
                    f"logs nothing. For steps, pass every=Period(steps={each.every}).",
                    stacklevel=4,
                )
            actions.append(Watcher(each, engine, name, saved.get(name)))
    return [*actions, keep_best]


def _watched_by(stop: EarlyStop, best: Best, sets: Sequence[str], usual: tuple[str, ...]) -> Criterion:
    mode = stop.mode or (best.mode if stop.metric in (None, best.metric) else None)
    criterion = Criterion(stop.metric or best.metric, mode, list(sets), usual)
    if not criterion.has_metric:
        raise ValueError("EarlyStop has nothing to watch. Pass test_ds, or name a metric such as 'train/loss'.")
    return criterion
