"""The description of a job: which step each data set gets, and what its batches mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
from flax import nnx

from nnxfit._base.text import some
from nnxfit._base.types import Data, PyTree
from nnxfit._engine.layout import Check, Layout
from nnxfit._job import own_steps, supervised
from nnxfit._job.own_steps import Classifier, EvalStep
from nnxfit._job.supervised import Described, describe_task
from nnxfit._job.tasks import Use, by_form
from nnxfit._job.tracer import Tracer
from nnxfit._steps import defaults
from nnxfit._steps.classes import Task
from nnxfit._steps.complete import Step, for_scoring, for_training, set_train_mode
from nnxfit._steps.fields import CallReader
from nnxfit._steps.gradient import GradientStep, Objective, TrainStep
from nnxfit._steps.losses import LossFn
from nnxfit._steps.natural import NaturalStep
from nnxfit._steps.objective import objective_score
from nnxfit.data._open import open_source
from nnxfit.data._reader import Reader
from nnxfit.data._source import Source


class Training(NamedTuple):
    """What `fit` trains on. A `train_step` of None is the default one."""

    source: Source
    train_step: TrainStep | None
    wrt: nnx.filterlib.Filter


class Scored(NamedTuple):
    """A data set that is to be scored. `name` is what errors call it."""

    data: Data
    name: str
    eval_step: EvalStep | None
    max_batches: int | None = None


class Work(NamedTuple):
    """A data set, the step that each of its batches goes through, and the check that they get first."""

    source: Source
    step: Step
    check: Check | None


@dataclass(frozen=True)
class Job:
    """Worked out once, before anything is compiled or written.

    Attributes:
        usual_metrics: what picks the best model where the user names nothing, in order of preference.
        facts: the description in words, as lines of the banner.
    """

    training: Work | None
    scoring: tuple[Work, ...]
    usual_metrics: tuple[str, ...]
    facts: Mapping[str, str]


class Planner:
    """Opens a job's data sets, and then describes the job."""

    def __init__(self, model: nnx.Module, layout: Layout, batch_size: int | None) -> None:
        self._model, self._layout, self._batch_size = model, layout, batch_size
        self._as_it_is = Reader()

    def open(self, data: Data, name: str, *, labelled: bool, seed: int | None = None) -> Source:
        """With `labelled`, for a default step. Otherwise for a step of the user's."""
        return open_source(data, name, self._batch_size, self._for_call if labelled else self._as_it_is, seed)

    def describe(self, training: Training | None, sets: Sequence[Scored], loss_fn: EvalStep | None) -> Job:
        train_step, wrt = (training.train_step, training.wrt) if training else (None, ...)
        if isinstance(train_step, NaturalStep) and train_step.loss_fn and loss_fn is None:
            loss_fn = train_step.loss_fn.function
        objective = train_step.objective if isinstance(train_step, GradientStep) else None
        # Each set is scored by the first that there is of its eval_step, loss_fn, the objective and the default loss.
        scores = [each.eval_step or (objective if loss_fn is None else None) for each in sets]
        uses = [
            Use(self.open(each.data, each.name, labelled=score is None), False, each.max_batches)
            for each, score in zip(sets, scores, strict=True)
        ]
        trained = [Use(training.source, True)] if training else []
        tracer = Tracer(self._model, self._layout, lambda model: set_train_mode(model, wrt))
        described = self._describe_labelled(tracer, trained + uses, train_step, loss_fn)

        objectives: dict[Objective, list[Use]] = {objective: trained} if objective else {}
        for use, score in zip(uses, scores, strict=True):
            if score is not None and (score is objective or own_steps.is_objective(score)):
                objectives[score] = [*objectives.get(score, ()), use]
        classifiers: dict[Source, Classifier | None] = {}
        for function, its_uses in objectives.items():
            for group in by_form(its_uses):
                found = own_steps.find_classifier(tracer, function, group)
                classifiers |= {use.source: found for use in group}

        def task_of(source: Source) -> Task | None:
            if source in described:
                return described[source].steps.tasks.get("")
            return (found := classifiers.get(source)) and found.task

        def scoring(source: Source, score: EvalStep | None) -> Work:
            if score is None:
                own = described[source]
                return Work(source, for_scoring(own.steps.score, task_of(source)), own.check)
            if source in classifiers:
                form = found.task.form if (found := classifiers[source]) and found.has_accuracy else None
                return Work(source, for_scoring(objective_score(score, form), task_of(source)), None)
            name = own_steps.name_of_bare_value(tracer, score, source)
            return Work(source, for_scoring(lambda model, batch, clock: score(model, batch), task, name), None)

        main = (trained + uses)[0].source
        task = task_of(main)
        ranked = task_of(uses[0].source) if uses else None
        return Job(
            training and _training(main, train_step, described.get(main), task),
            tuple(scoring(use.source, score) for use, score in zip(uses, scores, strict=True)),
            # Most tags are absent, so their accuracy is high for a model that has learnt nothing.
            ("loss", "accuracy") if ranked and ranked.form == "tags" else ("accuracy", "loss"),
            self._facts(list(described.values()), task),
        )

    @cached_property
    def _for_call(self) -> CallReader:
        return CallReader(self._model, on_mesh=self._layout.active)

    def _describe_labelled(
        self, tracer: Tracer, uses: list[Use], train_step: TrainStep | None, loss_fn: EvalStep | None
    ) -> dict[Source, Described]:
        if not (uses := [use for use in uses if use.source.reader.needs_labels]):
            return {}
        for use in uses[1:] if self._batch_size and uses[0].trains else ():
            _require_same_rank(uses[0].source, use.source)
        function = _as_loss(loss_fn)
        if isinstance(train_step, NaturalStep) and train_step.loss_fn and train_step.loss_fn.function is not loss_fn:
            trained = supervised.describe(tracer, self._for_call, _as_loss(train_step.loss_fn.function), uses[:1])
            return trained | supervised.describe(tracer, self._for_call, function, uses[1:])
        return supervised.describe(tracer, self._for_call, function, uses)

    def _facts(self, described: list[Described], task: Task | None) -> dict[str, str]:
        if not described:
            return {"task": describe_task(task)} if task else {}
        ignored = self._for_call.ignored
        return described[0].facts() | ({"ignored": some(ignored, 8)} if ignored else {})


def _as_loss(loss_fn: Callable[..., PyTree] | None) -> LossFn | None:
    return None if loss_fn in (None, defaults.loss_fn) else LossFn(loss_fn)  # type: ignore[arg-type]


def _training(source: Source, train_step: TrainStep | None, described: Described | None, task: Task | None) -> Work:
    if described is not None:
        steps = described.steps
        natural = isinstance(train_step, NaturalStep)
        train_step = replace(train_step, supervised=steps) if natural else GradientStep(steps.objective)  # type: ignore[type-var]
    assert train_step is not None
    return Work(source, for_training(train_step, task), described.check if described else None)


def _require_same_rank(train: Source, scored: Source) -> None:
    ours, theirs = ([leaf.shape for leaf in jax.tree.leaves(source.first.inputs)] for source in (train, scored))
    if len(ours) == len(theirs) and list(map(len, ours)) != list(map(len, theirs)):
        raise ValueError(
            f"A batch of train_ds has inputs of shape {ours}, and one of {scored.name} has {theirs}. batch_size "
            "says of every data set that its items are examples. To batch only one, wrap it in nnxfit.data.Batches."
        )
