import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ConvNet, Net, assert_same, bare_fit, blobs, cross_entropy, in_batches, plain_loop
from jax.flatten_util import ravel_pytree

from nnxfit import Period, metrics, natural_gradient_step
from nnxfit._compat.optax_parts import anatomy
from nnxfit.optim import Preconditioner, diagonal_fisher, kronecker_fisher, precondition
from nnxfit.optim._inverse import _by_cholesky, invert_all

X, Y = blobs(5)


class TwoHeads(Net):
    def __call__(self, x):
        y = super().__call__(x)
        return {"a": y[:, :2], "b": y[:, 1:]}  # equal shapes: with one key, the two would be correlated


def two_errors(outputs, labels):
    return sum(jnp.mean((y - 1) ** 2) for y in outputs.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "labels", "loss", "step"),
    [
        (lambda: Net(width=2), Y, cross_entropy, None),
        (lambda: Net(1, width=2), Y % 2, lambda z, y: optax.sigmoid_binary_cross_entropy(z[:, 0], y).mean(), None),
        (lambda: TwoHeads(width=2), Y, two_errors, natural_gradient_step(two_errors, "squared_error")),
    ],
    ids=["softmax", "one logit", "nested squared error"],
)
def test_the_samples_covariance_is_the_gauss_newton_matrix(make, labels, loss, step):
    model, count = make(), 20_000
    graphdef, params = nnx.split(model)
    flat, unravel = ravel_pytree(params)
    outputs, unravel_outputs = ravel_pytree(model(X))
    jacobian = jax.jit(jax.jacobian(lambda p: ravel_pytree(nnx.merge(graphdef, unravel(p))(X))[0]))(flat)
    exact = jacobian.T @ jax.jit(jax.hessian(lambda z: loss(unravel_outputs(z), labels)))(outputs) @ jacobian

    collect = Preconditioner(
        init=lambda params: jnp.zeros(exact.shape),
        transform=lambda updates, state: updates,
        consume=lambda sample, state: state + jnp.outer(*[ravel_pytree(sample)[0]] * 2) / count,
    )
    tx = optax.chain(precondition(collect), optax.scale(0.0))
    run = bare_fit(model, [(X, labels)] * count, None, tx, num_epochs=1, train_step=step)
    assert np.linalg.norm(run.optimizer.opt_state[0].estimate[...] - exact) < 0.04 * np.linalg.norm(exact)


@pytest.mark.lower_bounds
@pytest.mark.slow
@pytest.mark.parametrize(("every", "factors"), [(1, [0, 1, 2, 3]), (2, [0, 1, 1, 2])])
def test_an_update_uses_the_estimate_from_before_its_own_sample(every, factors):
    counting = Preconditioner(lambda p: jnp.zeros(()), lambda u, n: optax.tree.scale(n, u), lambda sample, n: n + 1)
    batches, model, plain = in_batches(blobs(64)), Net(stateful=True), Net(stateful=True)
    bare_fit(
        model, batches, None, optax.chain(precondition(counting, sample_every=every), optax.sgd(0.1)), num_epochs=1
    )
    plain_loop(plain, optax.sgd(lambda step: 0.1 * jnp.array(factors)[step]), batches)
    assert_same(model, plain, 1e-5)


@pytest.mark.parametrize(("shape", "block_size"), [((5, 3), 8), ((2, 2, 2, 3), 8), ((5, 3), 3), ((5, 3), 2)])
def test_the_preconditioners_against_dense_numpy(shape, block_size):
    draw, damping = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32), 0.01
    *samples, update = ({"kernel": draw(shape), "bias": draw(3)} for _ in range(4))
    preconditioner = kronecker_fisher(decay=0.5, damping=damping, max_norm=None, invert_every=2, block_size=block_size)
    state = preconditioner.init(update)
    np.testing.assert_allclose(preconditioner.transform(update, state)["kernel"], update["kernel"], rtol=1e-6)
    for sample in samples:
        state = jax.jit(preconditioner.consume)(sample, state)
    found = preconditioner.transform(update, state)

    def mean(fn):
        return np.average([fn(s["kernel"].reshape(-1, 3), s["bias"]) for s in samples], axis=0, weights=[1, 2, 4])

    left, right = mean(lambda g, b: g @ g.T), mean(lambda g, b: g.T @ g)
    left, right = (f * np.equal.outer(*[np.arange(len(f)) // block_size] * 2) for f in (left, right))
    trace, ratio = np.trace(left), len(left) / 3
    factors = [
        f * np.sqrt(r / trace) + np.sqrt(damping) * np.eye(len(f)) for f, r in ((left, ratio), (right, 1 / ratio))
    ]
    np.testing.assert_allclose(
        found["kernel"].ravel(), np.linalg.solve(np.kron(*factors), update["kernel"].ravel()), rtol=1e-3, atol=1e-4
    )
    np.testing.assert_allclose(found["bias"], update["bias"] / (mean(lambda g, b: b**2) + damping), rtol=1e-5)


@pytest.mark.parametrize(("condition", "tolerance"), [(10, 1e-5), (1e6, 0.05)])
def test_inverses_of_mixed_widths_match_numpy_and_stay_positive_definite(condition, tolerance):
    random = np.random.default_rng(0)

    def stack(count, width):
        basis = np.linalg.qr(random.standard_normal((count, width, width)))[0]
        return np.float32(basis * np.geomspace(1, condition, width) @ basis.swapaxes(1, 2))

    stacks = [stack(2, 70), stack(1, 1), stack(1, 96), stack(3, 9)]
    for matrices, found in zip(stacks, jax.jit(invert_all)(stacks), strict=True):
        exact = np.linalg.inv(np.float64(matrices))
        np.testing.assert_allclose(found, exact, atol=tolerance * np.abs(exact).max())
        assert np.linalg.eigvalsh(np.float64(found)).min() > 0


def test_the_inverse_for_accelerators_matches_numpy():
    matrices = np.float32([[[4, 1], [1, 3]], [[2, 0], [0, 5]]])
    np.testing.assert_allclose(jax.jit(_by_cholesky)(matrices), np.linalg.inv(matrices), rtol=1e-5)


@pytest.mark.parametrize("every", [1, 2])
def test_the_empirical_fisher_trains_on_any_loss_as_numpy_does(every):
    random = np.random.default_rng(0)
    batches = [tuple(random.standard_normal((4, n), np.float32) for n in (3, 1)) for _ in range(4)]
    model = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
    kernel, squares = np.float64(model.kernel[...]), []
    for step, (x, y) in enumerate(batches):
        gradient = 2 * x.T @ (x @ kernel - y) / 4
        variance = np.average(squares, axis=0, weights=2 ** np.arange(len(squares))) + 0.1 if squares else 1
        kernel = kernel - 0.1 * gradient / variance
        if step % every == 0:
            squares.append(4 * gradient**2)

    fisher = diagonal_fisher(decay=0.5, damping=0.1, max_norm=None)
    tx = optax.chain(precondition(fisher, sample_every=every, empirical_batch_size=4), optax.sgd(0.1))
    bare_fit(model, batches, None, tx, loss_fn=metrics.mse, num_epochs=1)
    np.testing.assert_allclose(model.kernel[...], kernel, rtol=1e-4)


def test_the_empirical_fisher_is_stored_as_another_optimizer():
    tx = precondition(diagonal_fisher(), empirical_batch_size=8)
    assert anatomy(tx).describe() == ["nnxfit.precondition(empirical_batch_size=8, sample_every=1)"]


@pytest.mark.parametrize("size", [0, 2.5, True, "128"])
def test_a_bad_empirical_batch_size_is_refused(size):
    with pytest.raises(ValueError, match="empirical_batch_size must be a whole number of at least 1"):
        precondition(diagonal_fisher(), empirical_batch_size=size)


def test_the_empirical_fisher_refuses_complex_weights():
    tx, weights = precondition(diagonal_fisher(), empirical_batch_size=8), np.ones(2, np.complex64)
    with pytest.raises(TypeError, match="complex weights"):
        tx.update(weights, tx.init(weights.real))


@pytest.mark.slow
@pytest.mark.parametrize(
    "preconditioner", [diagonal_fisher(damping=0.01), kronecker_fisher(damping=0.01, invert_every=5)]
)
def test_natural_gradient_learns_faster_than_the_same_sgd(preconditioner):
    data = blobs(256)
    natural, plain = (
        bare_fit(
            ConvNet(), data, data, optax.chain(*first, optax.sgd(0.01)), until=Period(steps=60), batch_size=64
        ).metrics["test/loss"]
        for first in ([precondition(preconditioner)], [])
    )
    assert natural < 0.9 * plain


def test_max_norm_bounds_the_length_under_the_estimate():
    preconditioner = diagonal_fisher(damping=1.0, max_norm=2.0)
    state = preconditioner.consume(np.float32([1, 3]), preconditioner.init(np.zeros(2)))
    small, large = (preconditioner.transform(np.float32([2, 10]) * size, state) for size in (0.1, 100))
    np.testing.assert_allclose([small, large], [[0.1, 0.1], [2 / np.sqrt(12)] * 2], rtol=1e-5)


def test_settings_that_would_be_wrong_are_refused():
    natural = optax.chain(precondition(diagonal_fisher()), optax.sgd(0.1))
    for arguments, message in [
        ({"optimizer": optax.MultiSteps(natural, 2)}, "MultiSteps"),
        ({"optimizer": natural, "loss_fn": cross_entropy}, "natural_gradient_step"),
        ({"optimizer": optax.sgd(0.1), "train_step": natural_gradient_step()}, "takes in its samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            bare_fit(Net(), (X, Y), **arguments)
    with pytest.raises(ValueError, match="hessian_sqrt must be"):
        natural_gradient_step(cross_entropy)
