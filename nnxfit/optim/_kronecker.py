"""A Kronecker-factored estimate of the Fisher matrix."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnxfit._base import checks
from nnxfit._base.graph import by_path
from nnxfit._types import PyTree
from nnxfit.optim._average import debiased_gain
from nnxfit.optim._fisher import Preconditioner, bounded, diagonal_fisher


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
        identities = [Factors(*(_identity(n, block_size) for n in _sides(kernel))) for kernel in kernels]
        moments = jax.tree.map(jnp.zeros_like, identities)
        return KroneckerState(jnp.zeros((), jnp.int32), moments, identities, diagonal.init(rest))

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
            lambda: [_invert(each, _sides(k), damping) for each, k in zip(moments, kernels, strict=True)],
            lambda: state.inverses,
        )
        return KroneckerState(state.samples + 1, moments, inverses, diagonal.consume(rest, state.rest))

    return bounded(Preconditioner(init, transform, consume), max_norm)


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


def _identity(width: int, block_size: int) -> jax.Array:
    blocks = math.ceil(width / block_size)
    return jnp.tile(jnp.eye(math.ceil(width / blocks), dtype=jnp.float32), (blocks, 1, 1))


def _in_blocks(matrix: jax.Array, like: jax.Array) -> jax.Array:
    """The rows of `matrix`, grouped as the blocks of `like` are, and padded with zeros."""
    blocks, size, _ = like.shape
    return jnp.pad(matrix, ((0, blocks * size - len(matrix)), (0, 0))).reshape(blocks, size, -1)


def _second_moments(sample: jax.Array, like: Factors) -> Factors:
    matrix = sample.reshape(_sides(sample)).astype(jnp.float32)
    rows, columns = _in_blocks(matrix, like.inputs), _in_blocks(matrix.T, like.outputs)
    return Factors(rows @ rows.mT, columns @ columns.mT)


def _multiply(update: jax.Array, inverses: Factors) -> jax.Array:
    def from_left(blocks: jax.Array, matrix: jax.Array) -> jax.Array:
        return (blocks @ _in_blocks(matrix, blocks)).reshape(-1, matrix.shape[1])[: len(matrix)]

    matrix = from_left(inverses.inputs, update.reshape(_sides(update)).astype(jnp.float32))
    return from_left(inverses.outputs, matrix.T).T.reshape(update.shape).astype(update.dtype)


def _invert(moments: Factors, sides: tuple[int, int], damping: float) -> Factors:
    trace = jnp.maximum(jnp.trace(moments.inputs, axis1=1, axis2=2).sum(), 1e-30)

    def invert(factor: jax.Array, width: int, other: int) -> jax.Array:
        # Scaled so, the two factors have equal mean eigenvalues and their product is the estimate.
        scaled = factor * jnp.sqrt(width / other / trace)
        identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
        # The second term keeps the factorisation clear of float32's rounding when curvature is huge.
        ridge = math.sqrt(damping) + 1e-6 * jnp.sqrt(trace * width / other)
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(scaled + ridge * identity), True), identity)

    return Factors(invert(moments.inputs, *sides), invert(moments.outputs, *reversed(sides)))
