"""Preconditioning by an estimate of the Fisher matrix."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnxfit._base import checks
from nnxfit._base.devices import sharded_like
from nnxfit._compat.optax_parts import stored_as
from nnxfit._types import PyTree
from nnxfit.optim._average import debiased_gain


class Preconditioner(NamedTuple):
    """An estimate of the Fisher matrix, as three pure functions over pytrees shaped like the parameters.

    Attributes:
        init: `init(params)` gives the state, a pytree of arrays.
        transform: `transform(updates, state)` multiplies the updates by the inverse of the estimate.
        consume: `consume(sample, state)` gives the state after one more sample. Samples have mean 0, and
            their covariance is the Gauss-Newton matrix of the batch's mean loss.

    >>> from nnxfit.optim import Preconditioner, precondition
    >>> latest_sample = Preconditioner(jnp.ones_like, lambda updates, state: updates / state, lambda s, state: s**2)
    >>> tx, one = precondition(latest_sample), jnp.ones(1)
    >>> _, state = tx.update(one, tx.init(one), fisher_sample=lambda: 2 * one)
    >>> tx.update(one, state, fisher_sample=lambda: one)[0].tolist()
    [0.25]
    """

    init: Callable[[PyTree], PyTree]
    transform: Callable[[PyTree, PyTree], PyTree]
    consume: Callable[[PyTree, PyTree], PyTree]


class PreconditionState(NamedTuple):
    """Checkpoints store these field names as paths, so they must not change."""

    updates: jax.Array
    estimate: PyTree


def precondition(preconditioner: Preconditioner, *, sample_every: int = 1) -> optax.GradientTransformationExtraArgs:
    """Preconditions each update with an estimate of the Fisher matrix, and then adds a new sample to the estimate.

    Put it first in an `optax.chain`, before momentum and the learning rate.

    Args:
        preconditioner: the estimate: `diagonal_fisher()`, `kronecker_fisher()`, or your own.
        sample_every: a sample is taken once in this many steps. The other steps save a backward pass.

    Returns:
        An optax transformation. Its `update` needs the argument `fisher_sample`, which `natural_gradient_step` passes.

    >>> from nnxfit.optim import diagonal_fisher, precondition
    >>> tx, one = precondition(diagonal_fisher(damping=1.0, max_norm=None)), jnp.ones(1)
    >>> first, state = tx.update(one, tx.init(one), fisher_sample=lambda: one)
    >>> second, state = tx.update(one, state, fisher_sample=lambda: one)
    >>> first.item(), round(second.item(), 3)
    (1.0, 0.5)
    """
    sample_every = checks.whole("sample_every", sample_every)
    for name in Preconditioner._fields:
        checks.function(f"preconditioner.{name}", getattr(preconditioner, name, None), "(see Preconditioner)")

    def init(params: optax.Params) -> PreconditionState:
        return PreconditionState(jnp.zeros((), jnp.int32), preconditioner.init(params))

    @stored_as("nnxfit.precondition", preconditioner=preconditioner, sample_every=sample_every)
    def update(
        updates: optax.Updates,
        state: PreconditionState,
        params: optax.Params = None,
        *,
        fisher_sample: Callable[[], PyTree],
        **_: object,
    ) -> tuple[PyTree, PreconditionState]:
        def consume(estimate: PyTree) -> PyTree:
            return sharded_like(estimate, preconditioner.consume, fisher_sample(), estimate)

        updates = sharded_like(updates, preconditioner.transform, updates, state.estimate)
        if sample_every == 1:
            estimate = consume(state.estimate)
        else:
            estimate = jax.lax.cond(state.updates % sample_every == 0, consume, lambda e: e, state.estimate)
        return updates, PreconditionState(jnp.asarray(optax.safe_increment(state.updates)), estimate)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


class DiagonalState(NamedTuple):
    """Checkpoints store these field names as paths, so they must not change."""

    samples: jax.Array
    variance: PyTree


def diagonal_fisher(*, decay: float = 0.95, damping: float = 1e-2, max_norm: float | None = 1.5) -> Preconditioner:
    """Estimates the diagonal of the Fisher matrix.

    It divides each element of an update by the mean of its squared samples plus `damping`. Before the first sample, it
    does not divide.

    Args:
        decay: the weight of the old estimate at each sample.
        damping: added to the estimate, which keeps flat directions from giving huge steps.
        max_norm: the largest length of a preconditioned update, measured in the metric of the damped estimate. A longer
            update is scaled down. None means no limit.

    Returns:
        A `Preconditioner` for `precondition`.

    >>> from nnxfit.optim import diagonal_fisher
    >>> fisher, one = diagonal_fisher(damping=1.0, max_norm=None), jnp.ones(1)
    >>> state = fisher.consume(3 * one, fisher.init(one))
    >>> round(fisher.transform(one, state).item(), 3)  # 1 / (3**2 + 1)
    0.1
    """
    decay, damping = checks.decay("decay", decay), checks.positive("damping", damping)

    def init(params: optax.Params) -> DiagonalState:
        return DiagonalState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params, jnp.float32))

    def transform(updates: optax.Updates, state: DiagonalState) -> PyTree:
        def divide(update: jax.Array, variance: jax.Array) -> jax.Array:
            return (update / jnp.where(state.samples > 0, variance + damping, 1)).astype(update.dtype)

        return jax.tree.map(divide, updates, state.variance)

    def consume(sample: PyTree, state: DiagonalState) -> DiagonalState:
        gain = debiased_gain(decay, state.samples + 1)
        variance = jax.tree.map(lambda v, s: v + gain * (s.astype(v.dtype) ** 2 - v), state.variance, sample)
        return DiagonalState(state.samples + 1, variance)

    return bounded(Preconditioner(init, transform, consume), max_norm)


def bounded(preconditioner: Preconditioner, max_norm: float | None) -> Preconditioner:
    """Bounds how far a step moves the model's outputs.

    An estimate knows nothing of directions that its samples have not yet shown, and amplifies them most.
    Without this trust region, useful rates diverge within the first steps.
    """
    if max_norm is None:
        return preconditioner
    bound = checks.positive("max_norm", max_norm)

    def transform(updates: optax.Updates, state: PyTree) -> PyTree:
        result = preconditioner.transform(updates, state)
        squared_norm = optax.tree.vdot(*(optax.tree.cast(tree, jnp.float32) for tree in (updates, result)))
        factor = bound * jax.lax.rsqrt(jnp.maximum(squared_norm, bound**2))
        return optax.tree.cast_like(optax.tree.scale(factor, result), result)

    return preconditioner._replace(transform=transform)
