"""What surrounds any step: modes, augmentation, constraints, skipped batches and the learning rate."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnxfit._base.graph import Graph, by_path, replaced, set_mode_for_now
from nnxfit._base.text import add_uniquely
from nnxfit._compat.optax_parts import Part, anatomy
from nnxfit._steps.classes import Convention, convention
from nnxfit._steps.clock import Clock, stream_key
from nnxfit._steps.gradient import TrainStep
from nnxfit._steps.readings import Latest, Reading, Sum, Tally, as_readings, explaining_tracers, tracing_a_step, widen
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


def for_training(
    train_step: TrainStep, known: Convention, prepare: Callable[[jax.Array, PyTree], PyTree] | None
) -> Step:
    """Makes the engine's step. `prepare(key, batch)` gives the batch that is trained on."""

    def step(objects: Node, batch: PyTree, clock: Clock) -> dict[str, Reading]:
        model, optimizer = objects
        optimizers = named_optimizers(optimizer)
        counts = {name: constraint_counts(each) for name, each in optimizers.items()}
        skipping = Skipping(model, optimizers.values())
        before = _trainable(model, optimizers.values())
        if prepare:
            batch = prepare(stream_key(clock.key, b"augm"), batch)
        with tracing_a_step(), convention(known):
            readings = as_readings(train_step(model, optimizer, batch, clock), count_examples(batch), "loss")
        if len(after := _trainable(model, optimizers.values())) == len(before) and all(
            map(operator.is_, after, before)
        ):
            warnings.warn(
                "train_step changes neither the model's parameters nor the optimizer, so the model cannot learn. Call "
                "optimizer.update(model, grads) on the model and the optimizer that the step is given.",
                stacklevel=1,
            )
        readings = skipping.settle(readings)
        for name, each in optimizers.items():
            enforce_constraints(model, each, counts[name])
        return readings | {name: Latest(rate) for name, rate in rates_of(optimizer).items() if name not in readings}

    return step


def _trainable(model: nnx.Module, optimizers: Iterable[nnx.Optimizer]) -> list[jax.Array]:
    return [*jax.tree.leaves(nnx.state(model, nnx.Param)), *(each.step.get_raw_value() for each in optimizers)]


def for_scoring(score: Callable[[Node, PyTree, Clock], PyTree], known: Convention, bare_name: str = "accuracy") -> Step:
    """Makes an eval step from `score`. If `score` returns no dict, its value is named `bare_name`."""

    def step(model: nnx.Module, batch: PyTree, clock: Clock) -> dict[str, Reading]:
        with tracing_a_step(), convention(known), explaining_tracers("eval_step, or the model,"):
            readings = as_readings(score(model, batch, clock), count_examples(batch), bare_name)
        if readings:
            return readings
        raise TypeError("eval_step returned nothing. It must return a scalar or a dict of metrics.")

    return step


def set_train_mode(model: nnx.Module, wrt: nnx.filterlib.Filter) -> None:
    """Train mode, except in parts with nothing to train. Those keep their mode, and their statistics in any case."""
    restore = set_mode_for_now(model, training=True)

    def holders(only: nnx.filterlib.Filter) -> set[tuple[str, ...]]:
        return {path[:end] for path in by_path(nnx.state(model, only)) for end in range(len(path))}

    with_params, with_trained, frozen = holders(nnx.Param), holders(wrt), []
    for keys, module in nnx.iter_modules(model):
        path = tuple(map(str, keys))
        while path and path not in with_params:  # a layer without parameters follows the block around it
            path = path[:-1]
        if path not in with_trained:
            frozen.append(module)
    restore(frozen if with_trained else ())
    for module in frozen:
        if hasattr(module, "use_running_average"):
            module.use_running_average = True


class Skipping:
    """Made before a step, so that it can tell afterwards whether `optax.apply_if_finite` has skipped it."""

    def __init__(self, model: nnx.Module, optimizers: Iterable[nnx.Optimizer]) -> None:
        self._model, self._optimizers = model, list(optimizers)
        self._before = limits_and_states(self._optimizers)
        self._graph = Graph(model) if self._before else None

    def settle(self, readings: dict[str, Reading]) -> dict[str, Reading]:
        """Undoes a skipped batch's effect on the readings and the model's statistics. Random streams still advance."""
        if (graph := self._graph) is None:
            return readings
        pairs = list(zip(self._before, limits_and_states(self._optimizers), strict=True))
        refused = jnp.array([after.total_notfinite > before.total_notfinite for (_, before), (_, after) in pairs])
        has_given_up = jnp.array([after.notfinite_count > limit for _, (limit, after) in pairs])
        skipped = refused.any() & ~has_given_up.any()

        changes, goes_on = graph.changes(self._model, graph.arrays), graph.select((nnx.Param, nnx.RngState))
        if undone := {i: jnp.where(skipped, graph.arrays[i], x) for i, x in changes.items() if i not in goes_on}:
            graph.write(self._model, replaced(graph.arrays, changes | undone))
        settled = {name: _unless(skipped, reading) for name, reading in readings.items()}
        add_uniquely(settled, "skipped_batches", Sum((widen(skipped),), float))
        return settled


def limits_and_states(optimizers: Iterable[nnx.Optimizer]) -> list[tuple[int, optax.ApplyIfFiniteState]]:
    """For each `apply_if_finite`, the most batches that it skips in a row, and its state."""

    def within(part: Part, state: PyTree) -> Iterator[tuple[int, optax.ApplyIfFiniteState]]:
        if isinstance(state, optax.ApplyIfFiniteState) and "max_consecutive_errors" in part.settings:
            yield part.settings["max_consecutive_errors"], state
        for _, child, its_state in part.with_states(state):
            yield from within(child, its_state)

    parts = [(part, each) for each in optimizers if "apply_if_finite" in (part := anatomy(each.tx)).names()]
    return [found for part, each in parts for found in within(part, nnx.as_pure(each.opt_state))]


def _unless(skipped: jax.Array, reading: Reading) -> Reading:
    if isinstance(reading, Sum):
        return replace(reading, values=tuple(jnp.where(skipped, 0, value) for value in reading.values))
    return replace(reading, counts=~skipped) if isinstance(reading, Tally) else reading
