"""The description of a job: which step each data set gets, and what its batches mean."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
from flax import nnx

from nnxfit._base.text import some
from nnxfit._engine.layout import Check, Layout
from nnxfit._job import own_steps, supervised
from nnxfit._job.next_token import Shifted, warn_of_own_step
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
from nnxfit._types import Data, PyTree
from nnxfit.data._open import open_source
from nnxfit.data._reader import BatchReader
from nnxfit.data._source import Source

LossFunction = Callable[..., PyTree]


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


class DataAndStep(NamedTuple):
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

    training: DataAndStep | None
    scoring: tuple[DataAndStep, ...]
    usual_metrics: tuple[str, ...]
    facts: Mapping[str, str]


class Planner:
    """Opens a job's data sets, and then describes the job.

    Args:
        wants_accuracy: whether the user has named an accuracy to rank models by, so that one must be reported.
    """

    def __init__(
        self, model: nnx.Module, layout: Layout, batch_size: int | None, *, wants_accuracy: bool = False
    ) -> None:
        self._wants_accuracy = wants_accuracy
        self._model, self._layout, self._batch_size = model, layout, batch_size
        self._as_it_is = BatchReader()

    def open(self, data: Data, name: str, *, labelled: bool, seed: int | None = None) -> Source:
        """Opens a data set: for a default step if `labelled`, and otherwise for a step of the user's."""
        return open_source(data, name, self._batch_size, self._for_call if labelled else self._as_it_is, seed)

    def describe(self, training: Training | None, sets: Sequence[Scored], loss_fn: LossFunction | None) -> Job:
        train_step, wrt = (training.train_step, training.wrt) if training else (None, ...)
        if isinstance(train_step, NaturalStep) and train_step.loss_fn and loss_fn is None:
            loss_fn = train_step.loss_fn.function
        objective = train_step.objective if isinstance(train_step, GradientStep) else None
        # A set is scored by its eval_step, or else loss_fn, or else the objective, or else the default loss.
        scores = [each.eval_step or (objective if loss_fn is None else None) for each in sets]
        uses = [
            Use(self.open(each.data, each.name, labelled=score is None), False, each.max_batches)
            for each, score in zip(sets, scores, strict=True)
        ]
        trained = [Use(training.source, True)] if training else []
        _require_same_classes([use.source for use in trained + uses])
        tracer = Tracer(self._model, self._layout, lambda model: set_train_mode(model, wrt))
        described = self._describe_labelled(tracer, trained + uses, train_step, loss_fn)

        classifiers = self._find_classifiers(
            tracer, zip(trained + uses, [objective] * len(trained) + scores, strict=True)
        )

        for use in trained + uses:
            if use.source not in described and classifiers.get(use.source) is None:
                warn_of_own_step(use, f"nnxfit does not shift them for {'a train' if use.trains else 'an eval'}_step")

        def task_of(source: Source) -> Task | None:
            if source in described:
                return described[source].steps.tasks.get("")
            return found.loss.task if (found := classifiers.get(source)) else None

        def check_of(source: Source) -> Check | None:
            if source in described:
                return described[source].check
            if (found := classifiers.get(source)) is None or len(jax.tree.leaves(source.first)) > 2:
                return None  # a further field may be a mask that hides any label
            return lambda batch: found.loss.warn_of_strays(batch[found.key], source.reader)

        def scoring(source: Source, score: EvalStep | None) -> DataAndStep:
            if score is None:
                return DataAndStep(
                    source, for_scoring(described[source].steps.score, task_of(source)), check_of(source)
                )
            if source in classifiers:
                own, found = task_of(source), classifiers[source]
                form = own.form if own and found and found.has_accuracy else None
                return DataAndStep(source, for_scoring(objective_score(score, form), own), check_of(source))
            name = own_steps.name_of_bare_value(tracer, score, source, wants_accuracy=self._wants_accuracy)
            return DataAndStep(source, for_scoring(lambda model, batch, clock: score(model, batch), task, name), None)

        main = (trained + uses)[0].source
        task = task_of(main)
        ranked = task_of(uses[0].source) if uses else None
        # Most tags are absent, so their accuracy is high for a model that has learnt nothing. A language model is
        # judged by its perplexity.
        by_loss = (ranked and ranked.form == "tags") or any(isinstance(d.steps, Shifted) for d in described.values())
        step = for_training(_step(train_step, described.get(main)), task) if training else None
        return Job(
            DataAndStep(main, step, check_of(main)) if step else None,
            tuple(scoring(use.source, score) for use, score in zip(uses, scores, strict=True)),
            ("loss", "accuracy") if by_loss else ("accuracy", "loss"),
            self._facts(list(described.values()), task)
            | ({"padding": main.padding.describe()} if main.padding else {}),
        )

    @cached_property
    def _for_call(self) -> CallReader:
        return CallReader(self._model, on_mesh=self._layout.active)

    def _describe_labelled(
        self, tracer: Tracer, uses: list[Use], train_step: TrainStep | None, loss_fn: LossFunction | None
    ) -> dict[Source, Described]:
        if not (uses := [use for use in uses if use.source.reader.needs_labels]):
            return {}
        for use in uses[1:] if self._batch_size and uses[0].trains else ():
            _require_same_rank(uses[0].source, use.source)
        describe = partial(supervised.describe, tracer, self._for_call, wants_accuracy=self._wants_accuracy)
        if isinstance(train_step, NaturalStep) and train_step.loss_fn and train_step.loss_fn.function is not loss_fn:
            return describe(_as_loss(train_step.loss_fn.function), uses[:1]) | describe(_as_loss(loss_fn), uses[1:])
        return describe(_as_loss(loss_fn), uses)

    def _find_classifiers(
        self, tracer: Tracer, uses: Iterable[tuple[Use, EvalStep | None]]
    ) -> dict[Source, Classifier | None]:
        """An entry for each data set whose function is an objective."""
        objectives: dict[int, tuple[Objective, list[Use]]] = {}  # by id, since a callable may not be hashable
        for use, function in uses:
            if function is not None and (use.trains or id(function) in objectives or own_steps.is_objective(function)):
                objectives.setdefault(id(function), (function, []))[1].append(use)
        found: dict[Source, Classifier | None] = {}
        for objective, its_uses in objectives.values():
            for group in by_form(its_uses):
                classifier = own_steps.find_classifier(tracer, objective, group, wants_accuracy=self._wants_accuracy)
                found |= {use.source: classifier for use in group}
        return found

    def _facts(self, described: list[Described], task: Task | None) -> dict[str, str]:
        if not described:
            return {"task": describe_task(task)} if task else {}
        ignored = self._for_call.ignored
        return described[0].facts() | ({"ignored": some(ignored, 8)} if ignored else {})


def _as_loss(loss_fn: LossFunction | None) -> LossFn | None:
    return None if loss_fn in (None, defaults.loss_fn) else LossFn(loss_fn)  # type: ignore[arg-type]


def _step(train_step: TrainStep | None, described: Described | None) -> TrainStep:
    if described is None:
        assert train_step is not None
        return train_step
    if isinstance(train_step, NaturalStep):
        return replace(train_step, supervised=described.steps)
    return GradientStep(described.steps.objective)


def _require_same_classes(sources: list[Source]) -> None:
    for one, other in itertools.combinations(sources, 2):
        for label, (ours, theirs) in enumerate(zip(one.classes, other.classes, strict=False)):
            if ours != theirs:
                raise ValueError(
                    f"The label {label} is {ours!r} in {one.name} and {theirs!r} in {other.name}. Number the classes "
                    "alike, as in image_folder(path, classes=train.classes)."
                )


def _require_same_rank(train: Source, scored: Source) -> None:
    ours, theirs = ([leaf.shape for leaf in jax.tree.leaves(source.first.inputs)] for source in (train, scored))
    if len(ours) == len(theirs) and list(map(len, ours)) != list(map(len, theirs)):
        raise ValueError(
            f"A batch of train_ds has inputs of shape {ours}, and one of {scored.name} has {theirs}. batch_size "
            "says of every data set that its items are examples. To batch only one, wrap it in nnxfit.data.Batches."
        )
