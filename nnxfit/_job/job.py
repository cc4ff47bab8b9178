"""The description of a job: which step each data set gets, and what its batches mean."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from nnxfit._base import names
from nnxfit._base.checks import brief
from nnxfit._base.task import Task
from nnxfit._base.text import some
from nnxfit._engine.layout import Check, Layout
from nnxfit._job import defaults, own_steps
from nnxfit._job.declared import Declaration
from nnxfit._job.fields import CallReader
from nnxfit._job.own_steps import EvalStep, OwnStep
from nnxfit._job.supervised import Described, Describer, describe_head
from nnxfit._job.uses import Tracer, Use
from nnxfit._steps.classes import Convention, Head
from nnxfit._steps.complete import Step, for_scoring, for_training, set_train_mode
from nnxfit._steps.gradient import GradientStep, TrainStep
from nnxfit._steps.losses import LossFn
from nnxfit._steps.natural import NaturalStep
from nnxfit._steps.readings import explaining_tracers
from nnxfit._types import Data, PyTree
from nnxfit.data._fields import lengths, spec_of
from nnxfit.data._open import open_source
from nnxfit.data._packing import Packing
from nnxfit.data._reader import BatchReader, on_host
from nnxfit.data._source import Source

Augment = Callable[[jax.Array, PyTree], PyTree]
LossFunction = Callable[..., PyTree]

INFERRED = "inferred"


class Training(NamedTuple):
    """What `fit` trains on. A `train_step` of None is the default one, with the two options that come last."""

    source: Source
    train_step: TrainStep | None
    wrt: nnx.filterlib.Filter
    augment: Augment | None = None
    microbatches: int = 1
    bfloat16: bool = False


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


@dataclass(frozen=True, kw_only=True)
class Job:
    """Worked out once, before the step is compiled or anything is written.

    Attributes:
        task: None where it is not sure.
        origin: where the task came from.
        usual_metrics: what picks the best model where the user names nothing, in order of preference.
        facts: the description in words, as lines of the banner.
    """

    training: DataAndStep | None
    scoring: tuple[DataAndStep, ...]
    task: Task | None
    origin: str
    usual_metrics: tuple[str, ...]
    facts: Mapping[str, str]


class Planner:
    """Opens a job's data sets, and then describes the job."""

    def __init__(self, model: nnx.Module, layout: Layout, batch_size: int | None, said: Declaration) -> None:
        self._model, self._layout, self._batch_size, self._said = model, layout, batch_size, said
        self._as_it_is = BatchReader(said.task)

    def open(
        self, data: Data, name: str, *, labelled: bool, augmented: bool = False, seed: int | None = None
    ) -> Source:
        """Opens a data set: for a default step if `labelled`, and otherwise for the user's own code."""
        reader = self._for_call if labelled else self._as_it_is
        if augmented:  # `augment` gets the data's own structure, and the default step what it returns
            reader = BatchReader(self._said.task, tables=self._for_call.tables)
        return open_source(data, name, self._batch_size, reader, seed)

    def describe(self, training: Training | None, sets: Sequence[Scored], loss_fn: LossFunction | None) -> Job:
        step, wrt = (training.train_step, training.wrt) if training else (None, ...)
        objective = step.objective if isinstance(step, GradientStep) else None
        is_supervised = step is None or isinstance(step, NaturalStep)
        # Each data set, with the user's function for it. That of a scored one is its eval_step, or else the objective.
        functions = [(self._trained(training, is_supervised), objective)] if training else []
        for each in sets:
            score = each.eval_step or (objective if loss_fn is None else None)
            functions.append(
                (Use(self.open(each.data, each.name, labelled=score is None), False, each.max_batches), score)
            )
        uses = [use for use, _ in functions]
        _require_same_classes([use.source for use in uses])
        for use in uses:
            names.compare_classes(self._model, use.source.classes, use.source.name, trains=use.trains)

        tracer = Tracer(self._model, self._layout, lambda model: set_train_mode(model, wrt))
        labelled = [use for use, function in functions if (is_supervised if use.trains else function is None)]
        described = self._describe_labelled(tracer, labelled, step, loss_fn)
        main, others = uses[0].source, [pair for pair in functions if pair[0].source not in described]
        own = own_steps.describe(tracer, self._said, others, described[main].head if main in described else None)
        found: dict[Source, Described | OwnStep] = {**described, **own}

        def scoring(source: Source) -> DataAndStep:
            if source in own:
                score = own[source].score
            else:
                score = for_scoring(described[source].steps.score, Convention.of(self._said.task, found[source].head))
            assert score is not None
            return DataAndStep(source, score, found[source].check)

        scored = [use.source for use in uses if not use.trains]
        task, origin = self._task_of(found[main])
        # Most tags are absent, so their accuracy is high for a model that has learnt nothing. A language model is
        # judged by its perplexity.
        by_loss = any((head := found[each].head) and head.form == "tags" for each in scored[:1])
        by_loss |= any(each.steps.shifts for each in described.values())
        by_loss = self._said.task.kind != "classes" if self._said.task else by_loss
        return Job(
            training=self._training(training, uses[0], found[main]) if training else None,
            scoring=tuple(map(scoring, scored)),
            task=task,
            origin=origin,
            usual_metrics=("loss", "accuracy") if by_loss else ("accuracy", "loss"),
            facts=_facts(list(described.values()), found[main].head, task, origin)
            | (
                {"packing" if isinstance(main.padding, Packing) else "padding": main.padding.describe()}
                if main.padding
                else {}
            ),
        )

    @cached_property
    def _for_call(self) -> CallReader:
        return CallReader(self._model, task=self._said.task or self._said.usual, on_mesh=self._layout.active)

    def _trained(self, training: Training, is_supervised: bool) -> Use:
        """`augment` is run on the first batch, so that the job is described as it is trained."""
        if training.augment is None:
            return Use(training.source, True)
        first = training.source.first
        batch = jax.tree.map(lambda x, kind: np.asarray(x, kind.dtype), on_host(first), spec_of(first).types())
        with self._layout.active():
            augmented = on_host(jax.jit(partial(_augmented, training.augment))(jax.random.key(0), batch))
        return Use(training.source, True, augmented=self._for_call.batch(augmented) if is_supervised else augmented)

    def _describe_labelled(
        self, tracer: Tracer, uses: list[Use], step: TrainStep | None, loss_fn: LossFunction | None
    ) -> dict[Source, Described]:
        def describe(loss_fn: LossFunction | None, uses: list[Use]) -> dict[Source, Described]:
            loss = None if loss_fn is None or loss_fn is defaults.loss_fn else LossFn(loss_fn)
            return Describer(tracer, self._for_call, loss, self._said)(uses) if uses else {}

        for use in uses[1:] if self._batch_size and uses and uses[0].trains and uses[0].augmented is None else ():
            _require_same_rank(uses[0].source, use.source)
        trained = step.loss_fn.function if isinstance(step, NaturalStep) and step.loss_fn else loss_fn
        if loss_fn is None or loss_fn is trained:
            return describe(trained, uses)
        return describe(trained, uses[:1]) | describe(loss_fn, uses[1:])

    def _training(self, training: Training, use: Use, found: Described | OwnStep) -> DataAndStep:
        step, augment = training.train_step, training.augment
        if isinstance(found, Described):
            if isinstance(step, NaturalStep):
                step = replace(step, read=lambda model, batch: (found.steps, batch))
            else:
                step = GradientStep(found.steps.objective, training.microbatches, training.bfloat16)
            if augment:  # later batches are seen only on the device
                found.check(use.first, may_be_mixed=True)

        def prepare(key: jax.Array, batch: PyTree) -> PyTree:
            assert augment is not None
            batch = _augmented(augment, key, batch)
            return self._for_call.on_device(batch) if isinstance(found, Described) else batch

        assert step is not None
        whole = for_training(step, Convention.of(self._said.task, found.head), augment and prepare)
        return DataAndStep(use.source, whole, None if augment else found.check)

    def _task_of(self, found: Described | OwnStep) -> tuple[Task | None, str]:
        said, head, described = self._said, found.head, found if isinstance(found, Described) else None
        if said.task:
            return said.task, said.origin
        ours = described and described.steps.loss_fn and described.steps.loss_fn.ours
        if described and not described.is_sure:
            return None, INFERRED
        if described and described.is_text:
            task = Task("next_token", shift=described.steps.shifts)
        elif head:
            task = Task(
                "tags" if head.form == "tags" else "classes",
                outputs="probabilities" if head.are_probabilities else "logits",
            )
        elif ours:
            task = ours.task
        else:
            return (Task("other") if described else None), INFERRED
        if said.usual and said.usual.kind == task.kind:
            return task, said.origin
        return task, "from the loss" if ours and ours.task.kind == task.kind else INFERRED


def _facts(described: list[Described], head: Head | None, task: Task | None, origin: str) -> dict[str, str]:
    if not described:
        return {"task": f"{describe_head(head) if head else task.kind} ({origin})"} if task else {}
    facts, ignored = described[0].facts(), described[0].reader.ignored
    facts["task"] += f" ({origin})"
    for why in [each.obstacle for each in described if each.obstacle][:1]:
        facts["scores"] = f"depend on the batch size, since the loss {why}"
    return facts | ({"ignored": some(ignored, 8)} if ignored else {})


def _augmented(augment: Augment, key: jax.Array, batch: PyTree) -> PyTree:
    with explaining_tracers("augment"):
        result = augment(key, batch)
    if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(result)) or not lengths(result):
        raise TypeError(f"augment(key, batch) must return the batch, with arrays in it, and returns {brief(result)}.")
    return jax.tree.map(lambda leaf: leaf, result)  # with its dicts in the order that they have after jax.jit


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
