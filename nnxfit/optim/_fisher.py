"""Preconditioning by an estimate of the Fisher matrix: a diagonal one, or one of Kronecker factors."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnxfit._base import checks
from nnxfit._base.devices import sharded_like
from nnxfit._base.graph import by_path
from nnxfit._compat.optax_parts import stored_as
from nnxfit._types import PyTree
from nnxfit.optim._average import debiased_gain
from nnxfit.optim._inverse import invert_all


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


def precondition(
    preconditioner: Preconditioner, *, sample_every: int = 1, empirical_batch_size: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Preconditions each update with an estimate of the Fisher matrix, and then adds a new sample to the estimate.

    Put it first in an `optax.chain`, before momentum and the learning rate.

    Args:
        preconditioner: the estimate: `diagonal_fisher()`, `kronecker_fisher()`, or your own.
        sample_every: a sample is taken once in this many steps. The other steps only apply the estimate.
        empirical_batch_size: the number of examples that a gradient is the mean of. If it is given, the sample is the
            gradient times the square root of this number, which estimates the empirical Fisher matrix. That needs no
            second backward pass, and works with any loss and any train step.

    Returns:
        An optax transformation. Without `empirical_batch_size`, its `update` needs the argument `fisher_sample`, which
        `natural_gradient_step` passes.

    >>> from nnxfit.optim import diagonal_fisher, precondition
    >>> tx, one = precondition(diagonal_fisher(damping=1.0, max_norm=None)), jnp.ones(1)
    >>> first, state = tx.update(one, tx.init(one), fisher_sample=lambda: one)
    >>> second, state = tx.update(one, state, fisher_sample=lambda: one)
    >>> first.item(), round(second.item(), 3)
    (1.0, 0.5)
    >>> tx = precondition(diagonal_fisher(damping=1.0, max_norm=None), empirical_batch_size=9)
    >>> _, state = tx.update(one, tx.init(one))
    >>> round(tx.update(one, state)[0].item(), 3)  # 1 / (9 * 1**2 + 1)
    0.1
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

    if empirical_batch_size is None:
        return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
    batch_size = checks.whole("empirical_batch_size", empirical_batch_size)

    @stored_as(
        "nnxfit.precondition", preconditioner=preconditioner, sample_every=sample_every, empirical_batch_size=batch_size
    )
    def empirical_update(
        updates: optax.Updates, state: PreconditionState, params: optax.Params = None, **_: object
    ) -> tuple[PyTree, PreconditionState]:
        if any(map(jnp.iscomplexobj, jax.tree.leaves(updates))):
            raise TypeError("precondition cannot train complex weights. Use an optax optimizer alone.")
        return update(updates, state, fisher_sample=lambda: optax.tree.scale(math.sqrt(batch_size), updates))

    return optax.GradientTransformationExtraArgs(init, empirical_update)  # type: ignore[arg-type]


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

    return _bounded(Preconditioner(init, transform, consume), max_norm)


class Factors(NamedTuple):
    """A matrix over a kernel's inputs and one over its outputs, each as a stack of diagonal blocks.

    Checkpoints store these field names as paths, so they must not change.
    """

    inputs: jax.Array
    outputs: jax.Array


class KroneckerState(NamedTuple):
    """Checkpoints store these field names as paths, so they must not change."""

    samples: jax.Array
    moments: list[Factors]
    inverses: list[Factors]
    rest: PyTree


def kronecker_fisher(
    *,
    decay: float = 0.95,
    damping: float = 1e-2,
    max_norm: float | None = 1.5,
    invert_every: int = 10,
    block_size: int = 1024,
) -> Preconditioner:
    """Estimates the Fisher matrix with Kronecker factors for kernels, and with a diagonal for other parameters.

    Each sample G of a dense or convolution kernel is read as a matrix of inputs by outputs. The estimate is E[G Gᵀ] ⊗
    E[Gᵀ G] / E[‖G‖²], which is exact if the Fisher matrix is a Kronecker product.

    Args:
        decay: the weight of the old estimate at each sample.
        damping: its square root is added to each factor, after both are brought to the same scale.
        max_norm: the largest length of a preconditioned update, measured in the metric of the damped estimate. A longer
            update is scaled down. None means no limit.
        invert_every: the factors are inverted once in this many samples.
        block_size: a wider factor is cut into equal diagonal blocks, which bounds time and memory.

    Returns:
        A `Preconditioner` for `precondition`.

    >>> from nnxfit.optim import kronecker_fisher
    >>> fisher, sample = kronecker_fisher(), {"kernel": np.diag([10.0, 1.0])}
    >>> precondition = jax.jit(lambda g: fisher.transform(g, fisher.consume(sample, fisher.init(g))))
    >>> update = np.asarray(precondition({"kernel": np.eye(2)})["kernel"])
    >>> bool(update[0, 0] < update[1, 1] / 10)  # a smaller step where the curvature is high
    True
    """
    diagonal = diagonal_fisher(decay=decay, damping=damping, max_norm=None)
    invert_every = checks.whole("invert_every", invert_every)
    block_size = checks.whole("block_size", block_size)

    def init(params: optax.Params) -> KroneckerState:
        kernels, rest = _separate(params)
        moments, identities = _first_factors(tuple(map(_sides, kernels)), block_size)
        return KroneckerState(
            samples=jnp.zeros((), jnp.int32), moments=moments, inverses=identities, rest=diagonal.init(rest)
        )

    def transform(updates: optax.Updates, state: KroneckerState) -> PyTree:
        kernels, rest = _separate(updates)
        return _rejoin(updates, list(map(_multiply, kernels, state.inverses)), diagonal.transform(rest, state.rest))

    def consume(sample: PyTree, state: KroneckerState) -> KroneckerState:
        kernels, rest = _separate(sample)
        gain = debiased_gain(decay, state.samples + 1)
        seen = list(map(_second_moments, kernels, state.moments))
        moments = jax.tree.map(lambda old, new: old + gain * (new - old), state.moments, seen)
        inverses = jax.lax.cond(
            state.samples % invert_every == 0,
            lambda: _invert(moments, kernels, damping),
            lambda: state.inverses,
        )
        return KroneckerState(
            samples=state.samples + 1, moments=moments, inverses=inverses, rest=diagonal.consume(rest, state.rest)
        )

    return _bounded(Preconditioner(init, transform, consume), max_norm)


def _bounded(preconditioner: Preconditioner, max_norm: float | None) -> Preconditioner:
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


def _are_kernels(tree: PyTree) -> list[bool]:
    return [path[-1:] == ("kernel",) and leaf.ndim >= 2 for path, leaf in by_path(tree).items()]


def _separate(tree: PyTree) -> tuple[list[jax.Array], list[jax.Array]]:
    marked = list(zip(jax.tree.leaves(tree), _are_kernels(tree), strict=True))
    return [leaf for leaf, kernel in marked if kernel], [leaf for leaf, kernel in marked if not kernel]


def _rejoin(like: PyTree, kernels: list[jax.Array], rest: list[jax.Array]) -> PyTree:
    sources = {True: iter(kernels), False: iter(rest)}
    return jax.tree.unflatten(jax.tree.structure(like), [next(sources[kernel]) for kernel in _are_kernels(like)])


def _sides(kernel: jax.Array) -> tuple[int, int]:
    return math.prod(kernel.shape[:-1]), kernel.shape[-1]


@partial(jax.jit, static_argnums=(0, 1))  # one program, where each operation would be compiled for each shape
def _first_factors(sides: tuple[tuple[int, int], ...], block_size: int) -> tuple[list[Factors], list[Factors]]:
    """The moments and the inverses before the first sample."""
    identities = [Factors(*(_identity(width, block_size) for width in pair)) for pair in sides]
    return jax.tree.map(jnp.zeros_like, identities), identities


def _identity(width: int, block_size: int) -> jax.Array:
    blocks = math.ceil(width / block_size)
    return jnp.tile(jnp.eye(math.ceil(width / blocks), dtype=jnp.float32), (blocks, 1, 1))


def _in_blocks(matrix: jax.Array, like: jax.Array) -> jax.Array:
    """The rows of `matrix`, grouped as the blocks of `like` are, and padded with zeros."""
    blocks, size, _ = like.shape
    if missing := blocks * size - len(matrix):
        matrix = jnp.pad(matrix, ((0, missing), (0, 0)))
    return matrix.reshape(blocks, size, -1)


def _second_moments(sample: jax.Array, like: Factors) -> Factors:
    matrix = sample.reshape(_sides(sample)).astype(jnp.float32)
    rows, columns = _in_blocks(matrix, like.inputs), _in_blocks(matrix.T, like.outputs)
    return Factors(rows @ rows.mT, columns @ columns.mT)


def _multiply(update: jax.Array, inverses: Factors) -> jax.Array:
    def from_left(blocks: jax.Array, matrix: jax.Array) -> jax.Array:
        return (blocks @ _in_blocks(matrix, blocks)).reshape(-1, matrix.shape[1])[: len(matrix)]

    matrix = from_left(inverses.inputs, update.reshape(_sides(update)).astype(jnp.float32))
    # With one block, a product from the right saves two transposed copies.
    matrix = matrix @ inverses.outputs[0] if len(inverses.outputs) == 1 else from_left(inverses.outputs, matrix.T).T
    return matrix.reshape(update.shape).astype(update.dtype)


def _invert(moments: list[Factors], kernels: list[jax.Array], damping: float) -> list[Factors]:
    damped = [_damped(each, _sides(kernel), damping) for each, kernel in zip(moments, kernels, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(damped), invert_all(jax.tree.leaves(damped)))


def _damped(moments: Factors, sides: tuple[int, int], damping: float) -> Factors:
    trace = jnp.maximum(jnp.trace(moments.inputs, axis1=1, axis2=2).sum(), 1e-30)

    def damp(factor: jax.Array, width: int, other: int) -> jax.Array:
        # Scaled so, the two factors have equal mean eigenvalues and their product is the estimate.
        scaled = factor * jnp.sqrt(width / other / trace)
        # The second term keeps the factorisation clear of float32's rounding when curvature is huge.
        ridge = math.sqrt(damping) + 1e-6 * jnp.sqrt(trace * width / other)
        return scaled + ridge * jnp.eye(factor.shape[-1], dtype=factor.dtype)

    return Factors(damp(moments.inputs, *sides), damp(moments.outputs, *reversed(sides)))
