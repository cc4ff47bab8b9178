"""What is trained, on what, and how it is scored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import nnx

from nnxfit._base.text import counted
from nnxfit._engine.layout import Check
from nnxfit._fit.arguments import is_transformation
from nnxfit._loop.period import Period
from nnxfit._report.parameters import count_parameters
from nnxfit._steps import classes
from nnxfit._steps.complete import Step, for_training, named_optimizers, set_train_mode
from nnxfit._steps.gradient import GradientStep, TrainStep
from nnxfit._steps.natural import NaturalStep
from nnxfit._steps.scoring import Scoring, plan_scoring
from nnxfit._steps.supervised import Supervised
from nnxfit.data._fields import labelled, to_numpy
from nnxfit.data._sources import Source, open_source
from nnxfit.optim import _rules
from nnxfit.optim._anatomy import anatomy
from nnxfit.optim._schedule import default_optimizer


@dataclass
class Job:
    model: nnx.Module
    optimizer: Any
    source: Source
    train_step: TrainStep
    loss_fn: Callable[..., Any] | None
    batch_size: int | None
    check: Check | None
    wrt: Any  # what is trained, as far as can be known
    objective: Callable[..., Any] | None  # the user's own, where it is what gets scored

    @property
    def step(self) -> Step:
        return for_training(self.train_step)

    def set_mode(self, model: nnx.Module) -> None:
        set_train_mode(model, self.wrt)

    def scoring(self, data: Any, name: str, eval_step: Callable[..., Any] | None) -> Scoring:
        scoring = plan_scoring(data, name, self.batch_size, eval_step, self.objective, self.loss_fn)
        if self.batch_size and self.check and scoring.check:
            _require_same_rank(self.source, scoring.source)
        return scoring

    def facts(self) -> dict[str, str]:
        total, trained = (count_parameters(self.model, only) for only in (nnx.Any(nnx.Param, self.wrt), self.wrt))
        model = f"{type(self.model).__name__}, {counted(total, 'parameter')}"
        epoch = f", {counted(self.source.steps, 'step')} an epoch" if self.source.steps else ""
        shares = ", a share from each process" if self.source.shares > 1 else ""
        return {
            "model": model + (f" ({trained:,} trained)" if trained != total else ""),
            "data": f"batches of {self.source.specs[0].size:,}{epoch}{shares}",
        }


def plan_job(
    model: nnx.Module,
    train_ds: Any,
    optimizer: Any,
    loss_fn: Callable[..., Any] | None,
    train_step: TrainStep | None,
    batch_size: int | None,
    until: Period,
    seed: int,
) -> Job:
    is_supervised = train_step is None or isinstance(train_step, NaturalStep)
    source = open_source(train_ds, "train_ds", batch_size, labelled if is_supervised else to_numpy, seed)
    _check_length(source, until)
    is_ours = is_supervised or isinstance(train_step, GradientStep)
    if optimizer is None:
        steps = _total_steps(source, until)
        if steps is None and not is_ours:
            raise ValueError("The run's length in steps is unknown, so a custom train_step needs an optimizer=.")
        optimizer = default_optimizer(steps)
    if is_transformation(optimizer):
        optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    wrt: Any = nnx.Param
    for each in named_optimizers(optimizer).values():
        _rules.check_order(each.tx)
    if isinstance(optimizer, nnx.Optimizer):
        # A step of the user's own may apply the optimizer to a part of the model.
        if (problem := _rules.misfit(optimizer, model)) is None:
            wrt = optimizer.wrt
        elif is_ours:
            raise ValueError(problem)

    check = None
    objective = train_step.objective if isinstance(train_step, GradientStep) and loss_fn is None else None
    default_loss = loss_fn in (None, classes.loss_fn)
    if train_step is None and default_loss and "fisher_sample" in anatomy(optimizer.tx).extra_arguments():
        train_step = NaturalStep(Supervised(None))
    if isinstance(train_step, NaturalStep):
        if not default_loss and train_step.loss.loss_fn is None:
            raise ValueError("The step would not train on loss_fn. Pass it as natural_gradient_step(loss_fn, ...).")
        supervised = Supervised(train_step.loss.loss_fn)  # its own, since it remembers this model's outputs
        loss_fn = loss_fn or supervised.loss_fn
        train_step, check = replace(train_step, loss=supervised), supervised.check
    elif train_step is None:
        supervised = Supervised(loss_fn)
        train_step, check = GradientStep(supervised.objective), supervised.check
    return Job(model, optimizer, source, train_step, loss_fn, batch_size, check, wrt, objective)


def _check_length(source: Source, until: Period) -> None:
    if until.epochs and source.endless:
        raise ValueError("train_ds never ends, so it has no epochs. Pass until=Period(steps=...).")
    if until.epochs and until.epochs > 1 and source.one_shot:
        raise ValueError(
            f"train_ds is a generator or iterator, which would run dry in epoch 2 of {until.epochs}. Pass a list, "
            "the generator function itself, or until=Period(steps=...) if it is endless."
        )


def _total_steps(source: Source, until: Period) -> int | None:
    if until.epochs and source.steps:
        return until.epochs * source.steps
    if until.samples:
        return -(-until.samples // source.specs[0].size)
    return until.steps


def _require_same_rank(train: Source, scored: Source) -> None:
    ours, theirs = ([leaf.shape for leaf in jax.tree.leaves(source.first[0])] for source in (train, scored))
    if list(map(len, ours)) != list(map(len, theirs)):
        raise ValueError(
            f"A batch of train_ds has inputs of shape {ours}, and one of {scored.name} has {theirs}. batch_size "
            "says of every data set that its items are examples. To batch only one, wrap it in nnxfit.data.Batches."
        )
