"""Mixed precision: which types the program has, what it stores, and what stays accurate."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ConvNet, assert_same, bare_fit, blobs, initializer, linear, objective, weights

from nnxfit import Clock, gradient_step
from nnxfit._compiler.bfloat16 import mixed_precision

DATA = blobs(46)
HALF = gradient_step(objective, compute_dtype=jnp.bfloat16)


def traced(step, make, batch):
    def build():
        model = make()
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(build))

    def run(state, batch):
        objects = nnx.merge(graph, state, copy=True)
        step(*objects, batch, Clock(0, 1, 0.0, jax.random.key(0)))
        return nnx.state(objects)

    return jax.jit(run).trace(state, batch)


class Mixed(nnx.Module):
    def __init__(self):
        options = {"kernel_init": initializer(0), "rngs": nnx.Rngs(0)}
        self.conv, self.attention = ConvNet(), nnx.MultiHeadAttention(1, 2, decode=False, **options)
        self.rnn = nnx.RNN(nnx.GRUCell(2, 3, recurrent_kernel_init=initializer(1), **options))

    def __call__(self, x):
        return self.conv(x) + self.rnn(self.attention(x.reshape(-1, 3, 2)))[:, -1]


@pytest.mark.lower_bounds
def test_on_a_gpu_every_product_takes_and_gives_bfloat16():
    text = traced(HALF, Mixed, DATA).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(dot_general|convolution).*: (\(.*\) -> .*)", text)
    assert len(products) > 20 and {name for name, _ in products} == {"dot_general", "convolution"}
    assert all(types.count("xbf16>") == 3 for _, types in products)
    assert not re.search(r"stablehlo\.(exponential|rsqrt|log|reduce)\b.*bf16", text)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_training_follows_float32_and_the_weights_stay_float32():
    half, full = (
        bare_fit(ConvNet(), DATA, None, optax.sgd(0.1), num_epochs=3, train_step=step)
        for step in (HALF, gradient_step(objective))
    )
    assert {array.dtype.name for array in weights(half.model, nnx.Not(nnx.RngState)).values()} == {"float32"}
    assert_same(half.model, full.model, 2e-2)
    assert half.metrics["train/loss"] != full.metrics["train/loss"]


class Residual(nnx.Module):
    def __init__(self, *layers):
        self.body = nnx.Sequential(*layers)

    def __call__(self, x):
        return x + self.body(x)


def stack(kind):
    rngs = nnx.Rngs(0)

    def block():
        if kind == "mlp":
            return [nnx.Linear(32, 32, rngs=rngs), nnx.relu]
        if kind == "resnet":
            return [Residual(*convolution(), nnx.relu, *convolution()), nnx.relu]
        attend = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        mix = nnx.Linear(32, 128, rngs=rngs), nnx.gelu, nnx.Linear(128, 32, rngs=rngs)
        return [Residual(nnx.LayerNorm(32, rngs=rngs), attend), Residual(nnx.LayerNorm(32, rngs=rngs), *mix)]

    def convolution():
        return nnx.Conv(32, 32, (3,), use_bias=False, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)

    layers = [layer for _ in range({"mlp": 8, "resnet": 4, "transformer": 3}[kind]) for layer in block()]
    return nnx.Sequential(*layers, lambda x: x.mean(1))


@pytest.mark.parametrize(
    "kind",
    ["mlp", pytest.param("resnet", marks=pytest.mark.release), pytest.param("transformer", marks=pytest.mark.slow)],
)
def test_the_compiled_step_needs_half_the_scratch_memory(kind):
    batch = jax.ShapeDtypeStruct((256, 64, 32), np.float32), jax.ShapeDtypeStruct((256,), np.int32)
    half, full = (
        traced(step, lambda: stack(kind), batch).lower().compile().memory_analysis().temp_size_in_bytes
        for step in (HALF, gradient_step(objective))
    )
    print(f"{kind}: {half / full:.2f} of the scratch memory of float32")  # for docs/devices.md
    assert half <= 0.55 * full


def rounded(x):
    return np.asarray(x, jnp.bfloat16).astype(np.float64)


def test_statistics_and_the_loss_lose_nothing_but_the_products_rounding():
    # A large mean and a small spread: in bfloat16 the variance would be noise.
    x = (100 + np.random.default_rng(0).standard_normal((4096, 3))).astype(np.float32)
    labels, model = blobs(4096)[1], nnx.Sequential(linear(3, 3), nnx.BatchNorm(3, momentum=0.0, rngs=nnx.Rngs(0)))
    model.layers[0].kernel[...] = jnp.eye(3)
    run = bare_fit(model, [(x, labels)], None, optax.sgd(0.0), num_epochs=1, train_step=HALF)
    np.testing.assert_allclose(model.layers[1].var[...], rounded(x).var(0), rtol=1e-2)
    logits = (rounded(x) - rounded(x).mean(0)) / rounded(x).std(0)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(4096), labels]
    assert run.metrics["train/loss"] == pytest.approx(losses.mean(), rel=2e-3)


def test_outer_products_and_layers_that_ask_for_it_keep_float32():
    def angles(positions, matrix):
        return jnp.einsum("i,j->ij", positions, matrix[0]), jnp.dot(matrix, matrix, precision="highest")

    arrays = jnp.arange(1000.0), jnp.full((2, 2), 1.001)
    jax.tree.map(np.testing.assert_array_equal, mixed_precision(angles)(*arrays), angles(*arrays))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_graph_gets_the_gradient_that_casts_by_hand_give(seed):
    def network(product, kernels, x):
        values, random = [x], np.random.default_rng(seed)
        for kernel in kernels:
            a, b = (values[i] for i in random.integers(len(values), size=2))
            mask = jax.random.bernoulli(jax.random.key(seed), 0.8, x.shape)
            steps = [
                lambda x, b=b: jax.nn.softmax(x) * b,
                lambda x, mask=mask: jnp.where(mask, jax.nn.relu(x), 0),
                lambda x: jnp.sort(x),
                jax.checkpoint(lambda x, kernel=kernel: jnp.tanh(product(x, kernel))),
                lambda x: jax.lax.scan(lambda x, k: (jnp.tanh(product(x, k)), None), x, kernels[:2])[0],
            ]
            values.append(steps[random.integers(len(steps))](product(a + values[-1], kernel)))
        return sum((value**2).mean() for value in values)

    def by_hand(a, b):
        return (a.astype(jnp.bfloat16) @ b.astype(jnp.bfloat16)).astype(jnp.float32)

    arrays = [np.random.default_rng(seed).normal(0, 0.4, shape).astype("f4") for shape in ((6, 8, 8), (5, 8))]
    ours = jax.jit(jax.grad(mixed_precision(lambda *arrays: network(jnp.matmul, *arrays))))(*arrays)
    theirs = jax.jit(jax.grad(lambda *arrays: network(by_hand, *arrays)))(*arrays)
    np.testing.assert_allclose(ours, theirs, atol=0.02 * np.abs(theirs).max())


def test_float16_is_refused():
    with pytest.raises(ValueError, match="loss scaling"):
        gradient_step(objective, compute_dtype=jnp.float16)
