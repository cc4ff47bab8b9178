"""From `fit`'s arguments to what is trained, on what, and how it is scored."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
from flax import nnx

from nnxfit._base import names
from nnxfit._base.graph import by_path, name_of
from nnxfit._base.period import Period, parts
from nnxfit._base.text import counted, some
from nnxfit._compat.optax_parts import anatomy
from nnxfit._engine.layout import Layout
from nnxfit._job import defaults
from nnxfit._job.declared import Declaration
from nnxfit._job.job import DataAndStep, Job, Planner, Scored, Training
from nnxfit._report.parameters import count_parameters
from nnxfit._run.actions import Evaluate
from nnxfit._run.settings import Settings, is_transformation
from nnxfit._steps.complete import named_optimizers, set_train_mode
from nnxfit._steps.gradient import GradientStep, TrainStep
from nnxfit._steps.natural import NaturalStep
from nnxfit._types import Data, Node, Optimizers
from nnxfit._weights.origin import pretrained_parts
from nnxfit.data._source import Source
from nnxfit.optim import _rules
from nnxfit.optim._schedule import default_optimizer


@dataclass(frozen=True)
class Plan:
    model: nnx.Module
    optimizer: Optimizers
    wrt: nnx.filterlib.Filter  # what is trained, as far as can be known
    layout: Layout
    job: Job
    steps: int | None  # the run's length, where it is known
    memory_savers: Callable[[], Iterator[str]]  # the options that this job could still take, as advice

    @property
    def training(self) -> DataAndStep:
        assert self.job.training is not None
        return self.job.training

    def set_mode(self, model: nnx.Module) -> None:
        set_train_mode(model, self.wrt)

    def facts(self) -> dict[str, str]:
        source = self.training.source
        total, trained = (count_parameters(self.model, only) for only in (nnx.Any(nnx.Param, self.wrt), self.wrt))
        model = f"{type(self.model).__name__}, {counted(total, 'parameter')}"
        epoch = f", {counted(source.steps, 'step')} an epoch" if source.steps else ""
        shares = ", a share from each process" if source.shares > 1 else ""
        return {
            "model": model + (f" ({trained:,} trained)" if trained != total else ""),
            "data": f"batches of {source.specs[0].size:,}{epoch}{shares}",
            **self.job.facts,
        }


def make_plan(model: nnx.Module, train_ds: Data, optimizer: Node, settings: Settings) -> Plan:
    loss_fn, train_step, eval_step = settings.loss_fn, settings.train_step, settings.eval_step
    arrays = jax.tree.leaves(nnx.state((model, None if is_transformation(optimizer) else optimizer)))
    layout = Layout(settings.mesh, arrays, settings.batch_axis)
    named = [getattr(each, "metric", None) or "" for each in (settings.best, *settings.callbacks)]
    wants_accuracy, until = any(name.rpartition("/")[2] == "accuracy" for name in named), settings.until
    planner = Planner(
        model, layout, settings.batch_size, Declaration.of(model, settings.task, wants_accuracy=wants_accuracy)
    )
    is_supervised = train_step is None or isinstance(train_step, NaturalStep)
    source = planner.open(
        train_ds,
        "train_ds",
        labelled=is_supervised,
        augmented=is_supervised and bool(settings.augment),
        seed=settings.seed,
    )
    _check_length(source, until)
    is_ours, steps = is_supervised or isinstance(train_step, GradientStep), _total_steps(source, until)
    _warn_of_rare_scores(settings, source, steps)
    if optimizer is None:
        if steps is None and not is_ours:
            raise ValueError("The run's length in steps is unknown, so a custom train_step needs an optimizer=.")
        optimizer = default_optimizer(steps)
    if is_transformation(optimizer):
        _warn_of_adapters(model)
        optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    wrt: nnx.filterlib.Filter = nnx.Param
    for each in named_optimizers(optimizer).values():
        _rules.check_order(each.tx)
    if isinstance(optimizer, nnx.Optimizer):
        if isinstance(optimizer, nnx.ModelAndOptimizer) and optimizer.model is not model and is_ours:
            raise ValueError("The nnx.ModelAndOptimizer holds another model than the one that fit was given.")
        if is_ours:
            _rules.keep_to_parameters(optimizer, model)
        # A step of the user's own may apply the optimizer to a part of the model.
        if (problem := _rules.misfit(optimizer, model)) is None:
            wrt = optimizer.wrt
            _warn_of_bfloat16(model, wrt)
        elif is_ours:
            raise ValueError(problem)

    default_loss = loss_fn in (None, defaults.loss_fn)
    if train_step is None and default_loss and "fisher_sample" in anatomy(optimizer.tx).extra_arguments():
        train_step = defaults.natural_gradient_step()
    if isinstance(train_step, NaturalStep) and not default_loss and train_step.loss_fn is None:
        raise ValueError("The step would not train on loss_fn. Pass it as natural_gradient_step(loss_fn, ...).")
    sets = [
        Scored(each.data, _label(each), each.eval_step or eval_step, each.max_batches) for each in settings.evaluations
    ]
    training = Training(
        source, _with_options(train_step, settings), wrt, settings.augment, settings.microbatches, settings.bfloat16
    )
    job = planner.describe(training, sets, loss_fn)
    tables = source.reader.tables
    names.give_to(model, classes=source.classes, columns=tables and list(map(str, tables.inputs)))
    savers = partial(_memory_savers, model, training, layout)
    return Plan(model=model, optimizer=optimizer, wrt=wrt, layout=layout, job=job, steps=steps, memory_savers=savers)


def _memory_savers(model: nnx.Module, training: Training, layout: Layout) -> Iterator[str]:
    modules, step = [module for _, module in nnx.iter_modules(model)], training.train_step
    if step is None or isinstance(step, GradientStep):
        options = step or training
        has_statistics = any(isinstance(each, nnx.BatchNorm) for each in modules)
        if not has_statistics and training.source.specs[0].size > options.microbatches * layout.parts:
            yield f"Pass microbatches={2 * options.microbatches} or more, which keeps the size of the batch."
        if not options.bfloat16:
            yield "Pass compute_dtype=jnp.bfloat16."
    remats = {remat for each in modules if isinstance(remat := getattr(each, "remat", None), bool)}
    if False in remats:
        yield "Build the model with remat=True, as in pretrained(name, remat=True)."
    elif not remats:
        yield "Call the model's blocks under nnx.remat."


def _with_options(step: TrainStep | None, settings: Settings) -> TrainStep | None:
    """`fit`'s microbatches and compute_dtype, given to a `gradient_step`."""
    if step is None or (settings.microbatches == 1 and not settings.bfloat16):
        return step
    if not isinstance(step, GradientStep):
        which = "the natural gradient step" if isinstance(step, NaturalStep) else "a train_step of your own"
        raise ValueError(
            f"microbatches= and compute_dtype= cannot be applied to {which}. They work with the default step, a "
            "loss_fn and gradient_step(objective)."
        )
    if 1 not in (step.microbatches, settings.microbatches) and step.microbatches != settings.microbatches:
        raise ValueError(
            f"fit has microbatches={settings.microbatches}, and gradient_step has {step.microbatches}. Give one."
        )
    return replace(
        step, microbatches=max(step.microbatches, settings.microbatches), bfloat16=step.bfloat16 or settings.bfloat16
    )


def _warn_of_rare_scores(settings: Settings, source: Source, steps: int | None) -> None:
    every, until = settings.eval_freq, settings.until
    if not settings.has_test_ds or every == Period(epochs=1):
        return
    (unit, amount), (run_unit, length) = parts(every), parts(until)
    between = _total_steps(source, every)
    if amount > length if unit == run_unit else between and steps and between > steps:
        warnings.warn(
            f"eval_freq is {amount:,} {unit}, which is longer than the run, so test_ds is scored only at the end."
            + " For steps, pass eval_freq=Period(steps=...)." * (unit == "epochs"),
            stacklevel=5,
        )


def _warn_of_adapters(model: nnx.Module) -> None:
    if 0 < count_parameters(model, nnx.LoRAParam) < count_parameters(model, nnx.Param):
        warnings.warn(
            "The model has LoRA adapters, and fit trains all of its other parameters too. To train only the adapters, "
            "pass nnx.Optimizer(model, tx, wrt=nnx.LoRAParam). To train everything, pass one with wrt=nnx.Param.",
            stacklevel=5,
        )


def _warn_of_bfloat16(model: nnx.Module, wrt: nnx.filterlib.Filter) -> None:
    starts = [start for start, _ in pretrained_parts(model)]
    trained = by_path(nnx.state(model, wrt)) if starts else {}
    narrow = [path for path, array in trained.items() if getattr(array, "dtype", None) == jax.numpy.bfloat16]
    if found := [name_of(path) for path in narrow if any(path[: len(start)] == start for start in starts)]:
        warnings.warn(
            f"The run trains {some(found)} in bfloat16, which rounds small updates away. Train only adapters, or load "
            "the model in float32 and pass compute_dtype=jnp.bfloat16 to fit.",
            stacklevel=5,
        )


def _label(evaluation: Evaluate) -> str:
    return "test_ds" if evaluation.name == "test" else f"The data set {evaluation.name!r}"


def _check_length(source: Source, until: Period) -> None:
    if until.epochs and source.endless:
        raise ValueError("train_ds never ends, so it has no epochs. Pass until=Period(steps=...).")
    if until.epochs and until.epochs > 1 and source.one_shot:
        raise ValueError(
            f"train_ds is a generator or iterator, which would run out in epoch 2 of {until.epochs}. Pass a list, "
            "the generator function itself, or until=Period(steps=...) if it is endless."
        )


def _total_steps(source: Source, until: Period) -> int | None:
    if until.epochs and source.steps:
        return until.epochs * source.steps
    if until.samples:
        return -(-until.samples // source.specs[0].size)
    return until.steps
