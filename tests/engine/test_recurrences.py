"""Moving products out of a scan changes none of its results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, bare_fit, plain_loop

from nnxfit._compiler import jaxprs, recurrences


def products_in_loops(jaxpr, looped=False):
    own = sum(looped and eqn.primitive.name == "dot_general" for eqn in jaxpr.eqns)
    inner = ((body, looped or eqn.primitive.name == "scan") for eqn in jaxpr.eqns for body in jaxprs.bodies(eqn))
    return own + sum(products_in_loops(*each) for each in inner)


def compare(fn, *arrays, spoiled=None):
    """Checks the value and the gradients, and returns how many products stay in loops, before and after."""
    plain = jax.value_and_grad(lambda *xs: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*xs))), range(len(arrays)))
    both = [jax.jit(each) for each in (plain, jaxprs.transformed(plain, recurrences.with_products_outside))]
    cases = [arrays]
    for value in (np.nan, np.inf) if spoiled else ():
        cases.append((jnp.asarray(arrays[0]).at[spoiled].set(value), *arrays[1:]))
    for case in cases:
        for expected, found in zip(*(jax.tree.leaves(each(*case)) for each in both), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)
    return [products_in_loops(each.trace(*arrays).jaxpr.jaxpr) for each in both]


@pytest.mark.lower_bounds
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (nnx.OptimizedLSTMCell, {}),
        (nnx.GRUCell, {"reverse": True}),
        pytest.param(nnx.LSTMCell, {"unroll": 2}, marks=pytest.mark.slow),
        pytest.param(nnx.SimpleCell, {"return_carry": True}, marks=pytest.mark.slow),
    ],
)
def test_flaxs_cells_keep_only_the_products_with_their_state_in_the_loop(cell, options):
    graph, params, rest = nnx.split(nnx.RNN(cell(3, 4, rngs=nnx.Rngs(0)), **options), nnx.Param, ...)
    x = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
    before, after = compare(
        lambda x, params: nnx.merge(graph, params, rest, copy=True)(x, seq_lengths=jnp.array([5, 3])),
        x,
        params,
        spoiled=(1, 2, 0),
    )
    assert after * 3 == before


def random_body(random):
    """A body of three carries, in which any value may feed any later one, a carry or an output."""
    operations = [
        lambda a, b, w: a @ w,
        lambda a, b, w: a @ w,
        lambda a, b, w: a @ b / 2,
        lambda a, b, w: a + b,
        lambda a, b, w: a + w,
        lambda a, b, w: a.T,
        lambda a, b, w: jnp.tanh(a) * b,
        lambda a, b, w: jnp.concatenate([a[1:], b[:1]]),
        lambda a, b, w: jnp.broadcast_to(a[0], a.shape),
    ]
    steps = [(random.choice(operations), *random.integers(5 + i, size=2)) for i in range(7)]
    ends, adds = random.integers(12, size=5), random.random(3) < 0.4

    def body(kernel, carries, x):
        values = [*carries, x, kernel.T]
        for operation, a, b in steps:
            values.append(operation(values[a], values[b], kernel))
        new = [old + values[end] if add else values[end] for old, end, add in zip(carries, ends, adds, strict=False)]
        return new, [values[ends[3]], values[ends[4]], 1.0][: 2 + (ends[0] == 0)]

    return body


@pytest.mark.lower_bounds
@pytest.mark.parametrize("seed", [pytest.param(i, marks=pytest.mark.release if i >= 6 else ()) for i in range(300)])
def test_random_loops(seed):
    random = np.random.default_rng(seed)
    body = random_body(random)
    xs, kernel, carries = (random.standard_normal((*n, 2, 2), np.float32) / 3 for n in ((3,), (), (3,)))

    def loop(xs, kernel, carries):
        return jax.lax.scan(jax.tree_util.Partial(body, kernel), list(carries), xs, reverse=seed % 2 == 1)

    before, after = compare(loop, xs, kernel, carries)
    assert after <= before


def test_a_loop_that_saves_memory_stays():
    def loop(xs, kernel):
        return jax.lax.map(jax.checkpoint(lambda x: jax.nn.logsumexp(x @ kernel)), xs)

    before, after = compare(loop, np.ones((4, 3, 2), np.float32), np.ones((2, 50), np.float32))
    assert before == after > 0


@pytest.mark.slow
@pytest.mark.lower_bounds
def test_fit_trains_two_recurrent_layers_as_a_plain_loop_does():
    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.RNN(nnx.OptimizedLSTMCell(3, 4, rngs=rngs)), nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs))
        return nnx.Sequential(*layers, lambda x: x[:, -1])

    random = np.random.default_rng(0)
    batches = [(random.standard_normal((4, 6, 3), np.float32), random.integers(4, size=4)) for _ in range(3)]
    model, plain = build(), build()
    bare_fit(model, batches, None, optax.sgd(0.5), num_epochs=1)
    plain_loop(plain, optax.sgd(0.5), batches)
    assert_same(model, plain, 1e-5)
