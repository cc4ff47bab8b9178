"""A LoRA job on a model that is loaded in shards."""

import contextlib
import sys

import jax
import numpy as np
import optax
import pytest
import tiny_llama
from flax import nnx
from helpers import assert_same, python, quiet_fit, weights
from jax.sharding import AxisType, Mesh
from safetensors.numpy import load_file

from nnxfit import Callback, Checkpoint, Period
from nnxfit.data import Batches
from nnxfit.models import add_lora, generate, merge_lora, pretrained, save_pretrained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]
PROMPTS = [[3, 4, 5], [9]]


def job(mesh, folder, *callbacks):
    model = add_lora(pretrained("llama", remat=True, mesh=mesh), rank=2, rngs=nnx.Rngs(0))
    data = Batches(tiny_llama.examples(48), 8, pack=16)
    optimizer = nnx.Optimizer(model, optax.sgd(0.3, momentum=0.9), wrt=nnx.LoRAParam)
    callbacks = [Checkpoint(every=Period(steps=2)), *callbacks]
    options = {"num_epochs": 3, "microbatches": 2, "resume": True, "ckpt_dir": folder, "log_dir": None}
    return quiet_fit(model, data, data, optimizer, callbacks=callbacks, **options)


def four_devices():
    return jax.make_mesh((4,), ("fsdp",))


def test_four_devices_do_what_one_does_and_a_killed_run_resumes_bit_for_bit():
    tiny_llama.write()
    one, four = job(Mesh(jax.devices()[:1], ("data",)), "one"), job(four_devices(), "four")
    assert four.model.blocks[0].up.kernel[...].addressable_shards[0].data.size == 16 * 64 // 4
    assert four.history == [pytest.approx(row, rel=1e-4) for row in one.history]
    assert_same(four.model, one.model, 1e-4)
    assert generate(four.model, PROMPTS, max_new_tokens=6) == generate(one.model, PROMPTS, max_new_tokens=6)

    python(__file__, returncode=-9, JAX_NUM_CPU_DEVICES="4")
    resumed = job(four_devices(), "killed")
    assert resumed.history == four.history
    assert_same(resumed.model, four.model)

    save_pretrained(four.model, "adapter")
    assert len(load_file("adapter/adapter_model.safetensors")) == 16  # and so no weight is taken to have changed
    assert_same(pretrained("adapter", mesh=four_devices()), four.model)
    save_pretrained(merge_lora(four.model), "whole")
    assert_same(weights(pretrained("whole")), weights(four.model))


@pytest.mark.release
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_under_a_mesh_that_the_user_has_set(kind):
    found = []
    for mesh in (None, jax.make_mesh((2, 2), ("data", "fsdp"), (kind, kind))):
        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            tiny_llama.write()
            run = job(mesh, "meshed" if mesh else "plain")
            found.append((run.metrics["test/loss"], generate(run.model, PROMPTS, max_new_tokens=4)))
            save_pretrained(run.model, "adapter")
    np.testing.assert_allclose(found[0][0], found[1][0], rtol=1e-4)
    assert found[0][1] == found[1][1]


if __name__ == "__main__":
    import os

    job(four_devices(), "killed", Callback(lambda run: os.kill(os.getpid(), 9), every=Period(steps=7)))
    sys.exit("the run was not killed")
