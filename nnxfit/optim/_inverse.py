"""Inverses of positive definite matrices."""

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
from jax import lax

_PANEL = 32  # rows that are eliminated together


def invert_all(stacks: list[jax.Array]) -> list[jax.Array]:
    """Inverts each matrix of each stack. Stacks of about one width share their code, so there is less to compile."""
    groups: dict[int, list[int]] = defaultdict(list)
    for i, stack in enumerate(stacks):
        groups[math.ceil(stack.shape[-1] / _PANEL) * _PANEL].append(i)
    found: dict[int, jax.Array] = {}
    for width, members in groups.items():
        joined = jnp.concatenate([_widened(stacks[i], width) for i in members])
        # After each call, LAPACK's threads keep spinning on the cores that XLA needs. That slows the next steps.
        inverted, first = lax.platform_dependent(joined, cpu=_by_elimination, default=_by_cholesky), 0
        for i in members:
            count, size, _ = stacks[i].shape
            found[i], first = inverted[first : first + count, :size, :size], first + count
    return [found[i] for i in range(len(stacks))]


def _widened(stack: jax.Array, width: int) -> jax.Array:
    """Each matrix in the corner of an identity."""
    missing = width - stack.shape[-1]
    if not missing:
        return stack
    ones = jnp.eye(width, dtype=stack.dtype) * (jnp.arange(width) >= stack.shape[-1])
    return jnp.pad(stack, ((0, 0), (0, missing), (0, missing))) + ones


def _identity_like(stack: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(stack.shape[-1], dtype=stack.dtype), stack.shape)


def _by_cholesky(stack: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(stack), True), _identity_like(stack))


def _by_elimination(stack: jax.Array) -> jax.Array:
    """Row operations turn [A, I] into [Lᵀ, L⁻¹], where A = L Lᵀ. The inverse is then L⁻ᵀ L⁻¹."""
    width = stack.shape[-1]

    def eliminate_panel(rest: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        def eliminate_row(i: jax.Array, panel: jax.Array) -> jax.Array:
            row, column = _at(panel, i, axis=1), _at(panel, first + i, axis=2)
            pivot, place = _at(row, first + i, axis=2), lax.broadcasted_iota(jnp.int32, column.shape, 1)
            return jnp.where(place == i, row * lax.rsqrt(pivot), panel - jnp.where(place > i, column / pivot, 0) * row)

        panel = lax.fori_loop(0, _PANEL, eliminate_row, _at(rest, first, axis=1, count=_PANEL))
        return rest - jnp.matmul(panel[..., :width].mT, panel, precision="highest"), panel[..., width:]

    both = jnp.concatenate([stack, _identity_like(stack)], -1)
    _, panels = lax.scan(eliminate_panel, both, jnp.arange(0, width, _PANEL))
    root = panels.swapaxes(0, 1).reshape(stack.shape)
    return jnp.matmul(root.mT, root, precision="highest")


def _at(array: jax.Array, first: jax.Array, *, axis: int, count: int = 1) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, first, count, axis, allow_negative_indices=False)
