"""Adapters on weights that fsdp or the user has split."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny_gpt2
from flax import nnx
from helpers import assert_same, bare_fit
from jax.sharding import AxisType, Mesh

from nnxfit import fsdp, load_ckpt, save_ckpt
from nnxfit.models import add_lora, merge_lora, pretrained

IDS = np.random.default_rng(0).integers(20, size=(16, 7))
pytestmark = pytest.mark.slow


@pytest.fixture
def folder():
    return tiny_gpt2.write(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)


def adapted(model):
    return add_lora(model, rank=2, rngs=nnx.Rngs(0))


def trained(model, **options):
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.LoRAParam)
    bare_fit(model, (IDS[:, :-1], IDS[:, 1:]), optimizer=optimizer, batch_size=8, num_epochs=2, **options)
    return model


def test_a_split_model_trains_and_merges_as_on_one_device(folder):
    whole = trained(adapted(pretrained(folder)), mesh=Mesh(jax.devices()[:1], ("data",)))
    split = trained(adapted(fsdp(pretrained(folder), min_size=64)))
    assert_same(split, whole, 1e-5)
    save_ckpt(split, "adapter.safetensors", only=nnx.LoRAParam)
    fresh = merge_lora(load_ckpt(fsdp(adapted(pretrained(folder)), min_size=16), "adapter.safetensors"))
    assert fresh.blocks[0].attention.query.kernel[...].addressable_shards[0].data.size == 64 // 4
    assert_same(fresh, merge_lora(whole), 1e-5)


def test_a_pretrained_model_runs_when_split_over_explicit_axes(folder):
    model = fsdp(pretrained(folder), jax.make_mesh((4,), ("fsdp",)), min_size=16)
    np.testing.assert_allclose(model(IDS)[0], tiny_gpt2.logits(IDS[0]), atol=1e-4)


class Parallel(nnx.Module):
    def __init__(self, kind, rngs):
        self.explicit = kind == AxisType.Explicit
        self.up = nnx.Linear(8, 8, kernel_metadata={"out_sharding": (None, "model")}, rngs=rngs)
        self.down = nnx.Linear(8, 8, kernel_metadata={"out_sharding": ("model", None)}, rngs=rngs)

    def __call__(self, x):
        return self.down(self.up(x), out_sharding=jax.P("data") if self.explicit else None)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_adapters_on_tensor_parallel_layers_merge_and_keep_the_sharding(kind, folder):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind, kind))):
        call, x = nnx.jit(lambda model, x: model(x)), jax.device_put(np.eye(8, dtype=np.float32), jax.P("data"))
        model = Parallel(kind, nnx.Rngs(0))
        before = call(model, x)
        np.testing.assert_allclose(call(adapted(model), x), before, atol=1e-6)
        for layer in (model.up, model.down):
            layer.lora_b[...] += jnp.ones(layer.lora_b.shape)
        after = call(model, x)
        np.testing.assert_allclose(call(merge_lora(model), x), after, atol=1e-5)
        assert model.down.kernel[...].sharding.spec[0] == "model" and not np.allclose(after, before)
        outputs = call(pretrained(folder), IDS)
        np.testing.assert_allclose(np.asarray(outputs)[0], tiny_gpt2.logits(IDS[0]), atol=1e-4)
