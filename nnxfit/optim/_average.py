"""Averaged weights for evaluation, and putting weights from an optimizer's state into the model."""

import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnxfit._base import checks
from nnxfit._base.graph import Graph, KeyPath, by_path, set_mode, without_sown
from nnxfit._compat.optax_parts import stored_as
from nnxfit._types import Leaf, PyTree

M = TypeVar("M", bound=nnx.Module)
T = TypeVar("T")

_schedule_free_weights = jax.jit(optax.contrib.schedule_free_eval_params)


class AverageState(NamedTuple):
    """Checkpoints store these field names as paths, so they must not change."""

    updates: jax.Array
    average: PyTree


def ema(decay: float = 0.999, debias: bool = True) -> optax.GradientTransformation:
    """Keeps an exponential moving average of the weights. It does not change the updates.

    Put it last in an `optax.chain`. `fit` then evaluates and saves the average, and `averaged` returns it.

    Args:
        decay: the weight of the old average at each update.
        debias: if true, the initial weights do not count in the average, as with Adam's bias correction. If false, the
            average starts from the initial weights.

    Returns:
        An optax transformation.

    >>> from nnxfit.optim import ema
    >>> tx, weights = ema(0.75, debias=False), jnp.zeros(1)
    >>> updates, state = tx.update(jnp.ones(1), tx.init(weights), weights)
    >>> updates.tolist(), state.average.tolist()
    ([1.0], [0.25])
    """
    decay = checks.decay("decay", decay)

    def init(params: optax.Params) -> AverageState:
        # In bfloat16, a step of a thousandth would be rounded away.
        average = jax.tree.map(lambda p: jnp.array(p, jnp.promote_types(p.dtype, jnp.float32)), params)
        return AverageState(jnp.zeros((), jnp.int32), average)

    @stored_as("nnxfit.ema", decay=decay, debias=debias)
    def update(updates: optax.Updates, state: AverageState, params: optax.Params = None) -> tuple[PyTree, AverageState]:
        if params is None:
            raise ValueError("ema averages the parameters: pass them to update(updates, state, params).")
        count = optax.safe_increment(state.updates)
        gain = debiased_gain(decay, count) if debias else 1 - decay
        weights = optax.apply_updates(params, updates)
        average = jax.tree.map(lambda a, w: a + gain * (w.astype(a.dtype) - a), state.average, weights)
        return updates, AverageState(jnp.asarray(count), average)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def averaged(model: M, optimizer: nnx.Optimizer) -> M:
    """Copies the model with its averaged weights, which are the weights that `fit` evaluates.

    Args:
        model: the model that `optimizer` trains. It is not changed.
        optimizer: an `nnx.Optimizer` that contains `ema`, or a schedule-free optimizer.

    Returns:
        A copy in eval mode, with the average that `ema` keeps or the schedule-free optimizer's evaluation weights.
        Everything else, such as BatchNorm's statistics, comes from `model`.

    >>> from nnxfit.optim import averaged, ema
    >>> model = nnx.Dict(w=nnx.Param(jnp.zeros(1)))
    >>> optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(1.0), ema(0.5, debias=False)), wrt=nnx.Param)
    >>> _ = optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    >>> model.w[...].tolist(), averaged(model, optimizer).w[...].tolist()
    ([-1.0], [-0.5])
    """
    checks.model(model, "averaged(model, optimizer)")
    if not isinstance(optimizer, nnx.Optimizer) or not has_average(optimizer):
        raise ValueError(
            "averaged needs an nnx.Optimizer that keeps an average. End its chain with nnxfit.optim.ema()."
        )
    model = without_sown(model)
    swap_in_average(model, optimizer)
    set_mode(model, training=False)
    return model


def debiased_gain(decay: float, count: Leaf) -> PyTree:
    """The weight of the `count`-th value in a moving average whose weights sum to 1."""
    return (1 - decay) / -jnp.expm1(count * math.log(decay)) if decay > 0 else 1.0


def has_average(optimizer: nnx.Optimizer) -> bool:
    return any(states_of_type(optimizer, kind) for kind in (AverageState, optax.contrib.ScheduleFreeState))


def swap_in_average(model: nnx.Module, optimizer: nnx.Optimizer) -> None:
    for free in states_of_type(optimizer, optax.contrib.ScheduleFreeState):
        z = by_path(free.z)
        module, graph = owner(model, z)
        y = {path: array for path, array in zip(graph.paths, graph.arrays, strict=True) if path in z}
        replace_weights(module, graph, _schedule_free_weights(free._replace(z=z), y))
    for state in states_of_type(optimizer, AverageState):
        weights = by_path(state.average)
        replace_weights(*owner(model, weights), weights)


def states_of_type(optimizer: nnx.Optimizer, kind: type[T]) -> list[T]:
    """The states of one type within an optimizer's, holding plain arrays."""
    found = jax.tree.leaves(optimizer.opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [nnx.as_pure(state) for state in found if isinstance(state, kind)]


def owner(model: nnx.Module, weights: dict[KeyPath, Leaf]) -> tuple[nnx.Module, Graph]:
    """The module that has weights of these paths and shapes: the model, or else one part of it."""
    matches = []
    for _, module in [((), model), *nnx.iter_modules(model)]:
        graph = Graph(module)
        shapes = {path: jnp.shape(array) for path, array in zip(graph.paths, graph.arrays, strict=True)}
        if all(shapes.get(path) == weight.shape for path, weight in weights.items()):
            if module is model:
                return module, graph
            matches.append((module, graph))
    if len(matches) != 1:
        raise ValueError(
            f"Cannot tell which weights the optimizer trains: they fit {len(matches)} parts of the model. "
            "Build it on the whole model and pick the part with wrt=, as in "
            "nnx.Optimizer(model, tx, wrt=nnx.All(nnx.Param, nnx.PathContains('generator')))."
        )
    return matches[0]


def replace_weights(module: nnx.Module, graph: Graph, weights: dict[KeyPath, Leaf]) -> None:
    pairs = zip(graph.paths, graph.arrays, strict=True)
    graph.write(module, [weights[path].astype(old.dtype) if path in weights else old for path, old in pairs])
