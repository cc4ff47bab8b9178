"""What works under a plain `nnx.jit` step works in `fit`, and what cannot says so."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    Crash,
    Net,
    assert_same,
    bare_fit,
    blobs,
    crash_at,
    in_batches,
    initializer,
    linear,
    numpy_scores,
    objective,
    plain_loop,
    quiet_fit,
)

import nnxfit
from nnxfit import gradient_step, metrics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = DATA = blobs(40)
BATCHES = in_batches(DATA)
KEY, TEACHER = jax.random.key(3), linear(6, 6, seed=7)


def with_a_key():
    return nnx.Sequential(linear(), lambda x: x + jax.random.normal(KEY, x.shape[1:]))


def with_another_model():
    return nnx.Sequential(lambda x: TEACHER(x), linear())


class Declared(nnx.Module):
    def __init__(self):
        self.layer, self.mean, self.total = linear(), nnx.Intermediate(jnp.zeros(())), nnx.Intermediate(jnp.ones(()))

    def __call__(self, x):
        self.mean[...] = x.mean()
        self.total[...] += self.mean[...]
        return self.layer(x) * self.total[...]


class NoPytree(nnx.Module, pytree=False):
    def __init__(self):
        self.layers = [linear(6, 6), {"head": linear()}]

    def __call__(self, x):
        return self.layers[1]["head"](jnp.tanh(self.layers[0](x)))


class Scanned(nnx.Module):
    def __init__(self):
        self.stack, self.head = (
            nnx.vmap(lambda key: nnx.Linear(6, 6, rngs=nnx.Rngs(key)))(jax.random.split(KEY)),
            linear(),
        )

    def __call__(self, x):
        return self.head(nnx.scan(nnx.remat(lambda x, layer: jnp.tanh(layer(x))), out_axes=nnx.Carry)(x, self.stack))


class Fourier(nnx.Module):
    def __init__(self):
        self.filter, self.head = nnx.Param(jnp.ones(6, jnp.complex64)), linear()

    def __call__(self, x):
        return self.head(jnp.fft.ifft(jnp.fft.fft(x) * self.filter[...]).real)


@pytest.mark.slow
@pytest.mark.parametrize("make", [with_a_key, with_another_model, Declared, NoPytree, Scanned])
def test_trains_as_in_a_plain_loop_and_resumes(make):
    def train(model, *callbacks):
        return quiet_fit(model, BATCHES, [DATA], optax.sgd(0.1), num_epochs=2, callbacks=callbacks, resume=True)

    model, plain = make(), make()
    with pytest.raises(Crash):
        train(make(), crash_at(4))
    run = train(model)
    plain_loop(plain, optax.sgd(0.1), BATCHES * 2)
    assert_same(model, plain, 1e-5)
    logits = plain(X)
    assert run.metrics["test/loss"] == pytest.approx(numpy_scores(logits, Y)["loss"], rel=1e-4)
    np.testing.assert_allclose(nnxfit.predict(model, X), logits, atol=1e-4)
    lasting = nnx.Not(nnx.Intermediate)
    assert_same(nnx.state(nnxfit.load_ckpt(make(), which="last"), lasting), nnx.state(model, lasting))


@pytest.mark.slow
def test_an_intermediate_may_follow_the_batchs_shape_and_is_in_no_checkpoint():
    class Keeping(Net):
        def __init__(self):
            super().__init__()
            self.inputs = nnx.Intermediate(jnp.zeros(()))

        def __call__(self, x):
            self.inputs.set_value(x)
            return super().__call__(self.inputs.get_value())

    model, plain = Keeping(), Net()
    quiet_fit(model, BATCHES, None, optax.sgd(0.1), num_epochs=1)
    plain_loop(plain, optax.sgd(0.1), BATCHES)
    assert_same(nnxfit.load_ckpt(Net()), plain, 1e-6)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_an_objective_sees_the_weights_of_a_module_that_is_no_pytree():
    def penalised(model, batch, clock):
        return objective(model, batch, clock), {"norm": optax.tree.norm(nnx.state(model, nnx.Param))}

    model = NoPytree()
    found = bare_fit(model, DATA, DATA, optax.sgd(0.0), num_epochs=1, train_step=gradient_step(penalised)).metrics
    assert found["test/norm"] == pytest.approx(float(optax.tree.norm(nnx.state(model))))
    assert found["test/accuracy"] == numpy_scores(model(X), Y)["accuracy"]


def test_what_a_step_cannot_keep_is_named():
    class Forgetful(Net):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def __call__(self, x):
            self.calls += 1
            self.last = nnx.Variable(x.mean())
            return super().__call__(x)

    with pytest.warns(UserWarning, match="sets Forgetful.calls, Forgetful.last, and that does not last"):
        bare_fit(Forgetful(), DATA, num_epochs=1)


Z = (X + 1j * X[::-1]).astype(np.complex64)
TARGETS = Z @ np.arange(6).reshape(6, 1) * np.complex64(0.2 - 0.1j)


@pytest.mark.parametrize(
    "step", [None, gradient_step(lambda m, b, _: metrics.mse(m(b[0]), b[1]), microbatches=3)], ids=["whole", "parts"]
)
def test_complex_weights_descend_as_in_numpy(step):
    model = nnx.Linear(6, 1, use_bias=False, param_dtype=jnp.complex64, kernel_init=initializer(0), rngs=nnx.Rngs(0))
    weights = np.array(model.kernel[...], np.complex128)
    for _ in range(10):
        weights -= 0.02 * 2 * Z.conj().T @ (Z @ weights - TARGETS) / len(Z)
    run = quiet_fit(model, (Z, TARGETS), (Z, TARGETS), optax.sgd(0.02), metrics.mse, 10, train_step=step)
    np.testing.assert_allclose(model.kernel[...], weights, atol=1e-5)
    assert run.best.value == pytest.approx(np.mean(np.abs(Z @ weights - TARGETS) ** 2), rel=1e-4)
    found = nnxfit.evaluate(model, (Z, TARGETS), lambda m, b: {"snr": metrics.snr(m(b[0]), b[1])}, batch_size=7)
    assert found["snr"] == pytest.approx(10 * np.log10(TARGETS.var() / run.best.value), rel=1e-3)


@pytest.mark.parametrize("tx", [None, optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True)])
def test_complex_and_real_weights_descend_together(tx):
    model = Fourier()
    only_filter = tx and nnx.Optimizer(model, tx, wrt=nnx.PathContains("filter"))
    losses = [row["train/loss"] for row in bare_fit(model, DATA, None, only_filter, num_epochs=20).history]
    assert losses == sorted(losses, reverse=True) and model.filter[...].imag.any()


def test_a_complex_metric_is_refused():
    with pytest.raises(TypeError, match="'mean' must be real"):
        nnxfit.evaluate(nnx.Sequential(), Z, lambda model, batch: {"mean": batch.mean()})
