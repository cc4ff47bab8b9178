"""Constraints that hold after every update."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nnxfit._base import checks
from nnxfit._base.devices import sharded_like
from nnxfit._base.graph import name_of, path_of
from nnxfit._base.text import some
from nnxfit._compat.optax_parts import stored_as
from nnxfit._types import PyTree
from nnxfit.optim._average import owner, replace_weights, states_of_type

Projection = Callable[[jax.Array], jax.Array]


class ConstraintState(NamedTuple):
    """Checkpoints store these field names as paths, so they must not change."""

    updates: jax.Array
    projected: dict[str, jax.Array]


def constrain(project: Projection, only: nnx.filterlib.Filter = nnx.Param) -> optax.GradientTransformation:
    """Replaces parameters with `project(parameter)` after each update.

    Put it after the optimizer in an `optax.chain`, and before `ema`. Under `fit`, the constraint holds exactly, because
    `fit` copies the projected values into the model. Elsewhere it holds up to a rounding error, because optax adds
    updates to the parameters.

    Args:
        project: a function from a parameter to an allowed array of the same shape, such as `positive`.
        only: an NNX filter that picks the parameters.

    Returns:
        An optax transformation.

    >>> from nnxfit.optim import constrain, positive
    >>> model = nnx.Dict(w=nnx.Param(jnp.array([0.5, 3.0])))
    >>> optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(1.0), constrain(positive)), wrt=nnx.Param)
    >>> _ = optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    >>> model.w[...].tolist()
    [0.0, 2.0]
    """
    checks.function("project", project, "of one parameter array, such as nnxfit.optim.positive")
    picks = nnx.filterlib.to_predicate(only)

    def init(params: optax.Params) -> ConstraintState:
        leaves = jax.tree.leaves_with_path(params, is_leaf=lambda node: isinstance(node, nnx.Variable))
        projected = {
            name_of(path_of(keys)): jnp.zeros_like(array)
            for keys, leaf in leaves
            if picks(tuple(getattr(key, "key", getattr(key, "idx", key)) for key in keys), leaf)
            for array in jax.tree.leaves(leaf)
        }
        if not projected:
            names = some((name_of(path_of(keys)) for keys, _ in leaves), 8)
            raise ValueError(f"The constraint's filter {only!r} matches nothing among {names}.")
        return ConstraintState(jnp.zeros((), jnp.int32), projected)

    @stored_as("nnxfit.constrain", project=project)
    def update(
        updates: optax.Updates, state: ConstraintState, params: optax.Params = None
    ) -> tuple[PyTree, ConstraintState]:
        if params is None:
            raise ValueError("constrain needs the parameters: pass them to update(updates, state, params).")
        projected = {}

        def redirect(keys: jax.tree_util.KeyPath, step: jax.Array, param: jax.Array) -> jax.Array:
            if (name := name_of(path_of(keys))) not in state.projected:
                return step
            moved = (param + step).astype(param.dtype)
            target = projected[name] = jnp.asarray(sharded_like(moved, project, moved), param.dtype)
            if target.shape != param.shape:
                raise ValueError(f"A constraint must keep the shape of {name}, {param.shape}, got {target.shape}.")
            return (target - param).astype(step.dtype)

        updates = jax.tree.map_with_path(redirect, updates, params)
        return updates, ConstraintState(jnp.asarray(optax.safe_increment(state.updates)), projected)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def positive(weights: jax.Array) -> jax.Array:
    """A projection for `constrain` that keeps weights at 0 or above.

    Args:
        weights: one parameter array.

    Returns:
        The weights, with 0 in place of each negative value.

    >>> from nnxfit.optim import positive
    >>> positive(np.array([-2.0, 3.0])).tolist()
    [0.0, 3.0]
    """
    return jnp.maximum(weights, 0)


def in_range(low: float, high: float) -> Projection:
    """Makes a projection that clips values to `[low, high]`.

    Args:
        low: the lowest allowed value.
        high: the highest allowed value.

    Returns:
        A function for `constrain`.

    >>> from nnxfit.optim import in_range
    >>> in_range(0, 1)(np.array([-2.0, 0.5, 3.0])).tolist()
    [0.0, 0.5, 1.0]
    """
    if not low <= high:
        raise ValueError(f"in_range needs low <= high, got low={low} and high={high}.")
    return lambda weights: jnp.clip(weights, low, high)


def max_spectral_norm(bound: float) -> Projection:
    """Makes a projection that scales a kernel down until its largest singular value is at most `bound`.

    A convolution's kernel is read as a matrix with a column for each output channel. So the bound holds for the linear
    map at one position, and not for the whole convolution. Vectors, such as biases, are not changed.

    Args:
        bound: the largest allowed singular value.

    Returns:
        A function for `constrain`.

    >>> from nnxfit.optim import max_spectral_norm
    >>> np.asarray(jax.jit(max_spectral_norm(1.0))(np.diag([4.0, 2.0]))).round(3).tolist()
    [[1.0, 0.0], [0.0, 0.5]]
    """
    bound = checks.positive("bound", bound)

    def project(weights: jax.Array) -> jax.Array:
        if weights.ndim < 2:
            return weights
        matrix = weights.reshape(-1, weights.shape[-1]).astype(jnp.promote_types(weights.dtype, jnp.float32))
        # Room for the error of the decomposition, and for rounding the result to the weights' type.
        slack = (jnp.finfo(weights.dtype).eps + 8 * jnp.finfo(matrix.dtype).eps) * jnp.linalg.norm(matrix)
        norm = jnp.linalg.norm(matrix, 2) + slack
        return (matrix * (bound / jnp.maximum(norm, bound))).reshape(weights.shape)

    return project


def constraint_counts(optimizer: nnx.Optimizer) -> list[jax.Array]:
    return [state.updates for state in states_of_type(optimizer, ConstraintState)]


def enforce_constraints(model: nnx.Module, optimizer: nnx.Optimizer, counts_before: list[jax.Array]) -> None:
    """Copies in the projected values of each constraint that has acted since `constraint_counts`."""
    for state, before in zip(states_of_type(optimizer, ConstraintState), counts_before, strict=True):
        exact = {tuple(name.split("/")): value for name, value in state.projected.items()}
        module, graph = owner(model, exact)
        present = dict(zip(graph.paths, graph.arrays, strict=True))
        acted = state.updates != before
        replace_weights(module, graph, {p: jnp.where(acted, value, present[p]) for p, value in exact.items()})
