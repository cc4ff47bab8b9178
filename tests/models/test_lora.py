"""Adapters, against the same model with its kernels changed by NumPy."""

import pickle
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny_gpt2
from flax import nnx
from helpers import Net, assert_same, bare_fit, blobs, initializer, linear, weights

from nnxfit import load_ckpt, save_ckpt
from nnxfit.models import add_lora, merge_lora, pretrained

X = np.random.default_rng(0).standard_normal((2, 5, 4), np.float32)
adapt = partial(add_lora, rank=2, rngs=nnx.Rngs(0))
call = nnx.jit(lambda model: model(X))


def options():
    return {"kernel_init": initializer(0), "rngs": nnx.Rngs(0)}


class Dense(nnx.Linear):
    pass


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)(x, self.layers)


def attention():
    return nnx.MultiHeadAttention(2, 4, decode=False, **options())


def tied():
    first, second = linear(4, 4), linear(4, 4)
    second.kernel = first.kernel
    return nnx.Sequential(first, jnp.tanh, second)


MODELS = {
    "a subclass": lambda: Dense(4, 3, **options()),
    "two axes": lambda: nnx.LinearGeneral((5, 4), (2, 3), axis=(-1, 1), **options()),
    "attention": attention,
    "a convolution": lambda: nnx.Conv(4, 3, 3, strides=2, padding="CAUSAL", **options()),
    "a layer used twice": lambda: nnx.Sequential(layer := linear(4, 4), jnp.tanh, layer),
    "a kernel in two layers": tied,
    "a scanned stack": Stack,
}


def train_at_random(model):
    random = np.random.default_rng(1)
    for _, layer in nnx.iter_modules(model):
        if hasattr(layer, "lora_b"):
            layer.lora_b[...] = jnp.asarray(random.standard_normal(layer.lora_b.shape, np.float32))
    return model


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_an_adapter_starts_at_zero_and_equals_a_change_of_the_kernel(build):
    plain, model = build(), adapt(build(), alpha=6)
    np.testing.assert_array_equal(call(model), before := call(plain))
    layers = dict(nnx.iter_modules(train_at_random(model)))
    for path, layer in nnx.iter_modules(plain):
        if hasattr(layer, "kernel"):
            a, b = np.asarray(layers[path].lora_a[...]), np.asarray(layers[path].lora_b[...])
            update = a @ b if build is Stack else np.tensordot(a, b, 1)
            layer.kernel = nnx.Param(layer.kernel[...] + 3 * update)
    expected = call(plain)
    assert np.abs(expected - before).max() > 0.1
    np.testing.assert_allclose(call(model), expected, atol=1e-4)
    assert merge_lora(model) is model and weights(model).keys() == weights(plain).keys()
    assert [type(m) for _, m in nnx.iter_modules(model)] == [type(m) for _, m in nnx.iter_modules(plain)]
    np.testing.assert_allclose(call(model), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("only", "adapted"),
    [(None, "key out query value"), (..., "1 key out query value"), (nnx.PathContains("query"), "query")],
)
def test_which_layers_are_adapted(only, adapted):
    model = adapt(nnx.Sequential(attention(), linear(4, 4)), only=only)
    assert sorted(str(path[-1]) for path, m in nnx.iter_modules(model) if hasattr(m, "lora_a")) == adapted.split()


def test_what_cannot_be_adapted_is_named():
    odd = Doubled(4, 4, **options()), nnx.Conv(4, 4, 3, feature_group_count=2, **options())
    model = nnx.Sequential(*odd, nnx.Einsum("...a,ab->...b", (4, 4), **options()), linear(4, 4))
    with pytest.raises(ValueError, match="Doubled has its own __call__"):
        adapt(model, only=nnx.PathContains(0))
    with pytest.raises(ValueError, match="picks none of layers/0"):
        adapt(model, only=nnx.PathContains("query"))
    with pytest.raises(TypeError, match="PathContains"):
        adapt(model, only=["query"])
    with pytest.raises(ValueError, match="no adapters"):
        merge_lora(model)
    with pytest.warns(UserWarning, match=r"layers/0 \(.*layers/1 \(it has groups.*layers/2 \(Einsum.*other 1 layer"):
        adapt(model)
    with pytest.raises(ValueError, match="adapter in layers/3 already"):
        adapt(model)


def test_a_bfloat16_model_keeps_its_dtypes_and_trains_in_float32():
    model = adapt(linear(4, 4, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16))
    assert call(model).dtype == jnp.bfloat16 and model.lora_a.dtype == jnp.float32
    assert merge_lora(model).kernel.dtype == jnp.bfloat16


def test_an_adapted_model_can_be_pickled():
    model = train_at_random(adapt(linear(4, 4)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X), model(X))


@pytest.mark.slow
def test_training_an_adapter_leaves_the_base_and_its_statistics():
    model, base = adapt(Net(stateful=True)), nnx.Not(nnx.Any(nnx.LoRAParam, nnx.RngState))
    before = weights(model, base)
    optimizer = nnx.Optimizer(model, optax.adamw(0.05, weight_decay=0.1), wrt=nnx.LoRAParam)
    run = bare_fit(model, blobs(), blobs(), optimizer, num_epochs=8)
    assert run.history[-1]["test/loss"] < 0.85 * run.history[0]["test/loss"]
    assert_same(weights(model, base), before)


@pytest.mark.parametrize("path", ["adapter.safetensors", "adapter"])
def test_an_adapter_loads_onto_a_fresh_base_and_no_mismatch_is_silent(path, recwarn, capsys):
    model = train_at_random(adapt(Net(), alpha=4))
    save_ckpt(model, path, only=nnx.LoRAParam)
    assert_same(load_ckpt(adapt(Net(), alpha=4), path), model)
    assert not [w for w in recwarn if w.category is UserWarning] and not capsys.readouterr().out
    with pytest.warns(UserWarning, match="saved with LoRA's alpha=4, and the model had 2"):
        assert_same(load_ckpt(adapt(Net()), path), model)
    with pytest.warns(UserWarning, match="other values in head/kernel, hidden/kernel"):
        load_ckpt(adapt(Net(seed=5), alpha=4), path)
    with pytest.raises(ValueError, match=r"head/lora_a is \(8, 2\) in the checkpoint and \(8, 3\) in the model"):
        load_ckpt(adapt(Net(), rank=3), path)
    with pytest.raises(ValueError, match=r"this model has none\. Call add_lora"):
        load_ckpt(Net(), path)


def test_an_adapter_for_fewer_layers_is_refused():
    save_ckpt(adapt(Net(), only=nnx.PathContains("head")), "head.safetensors", only=nnx.LoRAParam)
    with pytest.raises(ValueError, match="hidden/lora_a is only in the model"):
        load_ckpt(adapt(Net()), "head.safetensors")


def test_a_base_loads_under_its_adapters():
    save_ckpt(base := Net(seed=5), "base.safetensors")
    assert_same(merge_lora(load_ckpt(adapt(Net()), "base.safetensors", only=nnx.Not(nnx.LoRAParam))), base)


@pytest.mark.slow
def test_training_more_than_the_adapter_or_saving_less_gives_a_warning():
    with pytest.warns(UserWarning, match="fit trains all of its other parameters too"):
        bare_fit(adapt(Net()), blobs(), None, optax.sgd(0.1), num_epochs=1)
    model = adapt(pretrained(tiny_gpt2.write(), classes=2))
    with pytest.warns(UserWarning, match="without the model's new head"):
        save_ckpt(model, "adapter.safetensors", only=nnx.LoRAParam)
    with warnings.catch_warnings(action="error"):
        save_ckpt(model, "adapter.safetensors", only=nnx.Any(nnx.LoRAParam, nnx.PathContains("head")))
