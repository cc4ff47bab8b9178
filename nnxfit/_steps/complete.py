"""What surrounds any user's step: modes, constraints, the learning rate and averaged weights."""

from collections.abc import Callable, Mapping

import jax
from flax import nnx

from nnxfit._base.graph import by_path, set_mode
from nnxfit._compat.optax_parts import anatomy
from nnxfit._steps.classes import Task, applying
from nnxfit._steps.clock import Clock
from nnxfit._steps.gradient import TrainStep
from nnxfit._steps.readings import Latest, Reading, as_readings, tracing_a_step
from nnxfit._steps.skipping import Skipping
from nnxfit._types import Node, Optimizers, PyTree
from nnxfit.data._fields import count_examples
from nnxfit.optim._constraints import constraint_counts, enforce_constraints
from nnxfit.optim._rates import learning_rates

# All that the engine knows of a step: it may mutate the objects, and it reports readings.
Step = Callable[[Node, PyTree, Clock], dict[str, Reading]]


def named_optimizers(optimizer: Optimizers) -> dict[str, nnx.Optimizer]:
    """The optimizers in what the user passed. A single one has the name ""."""
    if isinstance(optimizer, nnx.Optimizer):
        return {"": optimizer}
    items = optimizer.items() if isinstance(optimizer, Mapping) else enumerate(optimizer)
    return {str(name): each for name, each in items}


def rates_of(optimizer: Optimizers) -> dict[str, jax.typing.ArrayLike]:
    """The learning rates of the latest update, under the names that they are logged by."""
    return {
        "/".join(filter(None, ("learning_rate", name, group))): rate
        for name, each in named_optimizers(optimizer).items()
        for group, rate in learning_rates(anatomy(each.tx), nnx.as_pure(each.opt_state)).items()
    }


def for_training(train_step: TrainStep, task: Task | None) -> Step:
    def step(objects: Node, batch: PyTree, clock: Clock) -> dict[str, Reading]:
        model, optimizer = objects
        optimizers = named_optimizers(optimizer)
        counts = {name: constraint_counts(each) for name, each in optimizers.items()}
        skipping = Skipping(model, optimizers.values())
        with tracing_a_step(), applying(task):
            readings = as_readings(train_step(model, optimizer, batch, clock), count_examples(batch), "loss")
        readings = skipping.settle(readings)
        for name, each in optimizers.items():
            enforce_constraints(model, each, counts[name])
        return readings | {name: Latest(rate) for name, rate in rates_of(optimizer).items() if name not in readings}

    return step


def for_scoring(score: Callable[[Node, PyTree, Clock], PyTree], task: Task | None, bare_name: str = "accuracy") -> Step:
    """Makes an eval step from `score`. If `score` returns no dict, its value is named `bare_name`."""

    def step(model: nnx.Module, batch: PyTree, clock: Clock) -> dict[str, Reading]:
        with tracing_a_step(), applying(task):
            readings = as_readings(score(model, batch, clock), count_examples(batch), bare_name)
        if readings:
            return readings
        raise TypeError("eval_step returned nothing. It must return a scalar or a dict of metrics.")

    return step


def set_train_mode(model: nnx.Module, wrt: nnx.filterlib.Filter) -> None:
    """Train mode, except that a normalisation layer with nothing to train keeps its statistics."""
    set_mode(model, training=True)
    modules = {tuple(map(str, path)): module for path, module in nnx.iter_modules(model)}
    norms = {path: module for path, module in modules.items() if hasattr(module, "use_running_average")}
    if not norms:
        return

    def holders(only: nnx.filterlib.Filter) -> set[tuple[str, ...]]:
        return {path[:end] for path in by_path(nnx.state(model, only)) for end in range(len(path))}

    with_params, with_trained = holders(nnx.Param), holders(wrt)
    for path, norm in norms.items():
        while path and path not in with_params:  # a layer without parameters follows the block around it
            path = path[:-1]
        if path not in with_trained:
            norm.use_running_average = True
