"""Which step scores a data set."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnxfit._steps.complete import Step, for_scoring
from nnxfit._steps.supervised import Supervised, objective_score
from nnxfit.data._fields import labelled, to_numpy
from nnxfit.data._sources import Source, open_source

Function = Callable[..., Any] | None


class Scoring(NamedTuple):
    source: Source
    step: Step
    check: Callable[[Any], None] | None


def plan_scoring(
    data: Any,
    name: str,
    batch_size: int | None,
    eval_step: Function,
    objective: Function = None,
    loss_fn: Function = None,
) -> Scoring:
    """By the first that there is of `eval_step`, `objective`, `loss_fn` and the default loss."""
    source = open_source(data, name, batch_size, to_numpy if eval_step or objective else labelled)
    if eval_step:
        return Scoring(source, for_scoring(lambda model, batch, clock: eval_step(model, batch)), None)
    if objective:
        return Scoring(source, for_scoring(objective_score(objective, source.first)), None)
    supervised = Supervised(loss_fn, source.first)
    return Scoring(source, for_scoring(supervised.score), supervised.check)
