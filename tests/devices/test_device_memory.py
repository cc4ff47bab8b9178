"""What each device holds of the logits, and what the error says when a device has too little memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Net, bare_fit, blobs
from jax.sharding import Mesh

from nnxfit import fsdp
from nnxfit._steps import token_loss


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_part_of_the_logits_is_sized_for_the_devices_in_use(count):
    vocabulary, sizes = 2**15, set()

    def head(features, part):
        sizes.add(features.size * vocabulary)
        return jnp.repeat(features, vocabulary, -1)

    def loss(features, labels):
        return token_loss.loss(
            token_loss.DeferredLogits(features, jax.tree_util.Partial(head)), labels, None, vocabulary
        )

    with jax.set_mesh(Mesh(jax.devices()[:count], ("data",))):
        jax.eval_shape(loss, np.zeros((4, 4096, 1), np.float32), np.zeros((4, 4096), np.int32))
    assert sizes == {count * token_loss._MOST_LOGITS["cpu"]}


class Greedy(Net):
    def __call__(self, x):
        """It stacks 1 PiB of floats on each device."""
        bias = jax.lax.stop_gradient(self.head.bias[0])
        _, stack = jax.lax.scan(lambda row, _: (jnp.sin(row), row), jnp.full(2**24, bias), length=2**24)
        return super().__call__(x) + stack[bias.astype(int), 0]


@pytest.mark.parametrize("sharded", [False, True])
def test_the_error_advises_fsdp_only_for_a_model_that_is_whole(sharded):
    model = fsdp(Greedy(width=256)) if sharded else Greedy(width=256)
    with pytest.raises(jax.errors.JaxRuntimeError, match="TiB on each device") as caught:
        bare_fit(model, blobs(4), None, optax.sgd(0.1), num_epochs=1, task="classes")
    note = caught.value.__notes__[0]
    assert ("Call fsdp(model)" in note, "Use more devices" in note) == (not sharded, sharded)
    assert "batch_size" not in note and "microbatches" not in note  # each device has one example
