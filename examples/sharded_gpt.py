"""A GPT with tensor and data parallelism in JAX's explicit mode, checked against the same run on one device.

Without accelerators, it simulates four devices on the CPU.
"""

import argparse
import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import P

from nnxfit import fit

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--texts", type=int, default=1003, help="pieces of text to train on; the last batch is short")
flags.add_argument("--layers", type=int, default=2)
args = flags.parse_args()
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # so that accelerators can be compared this closely

LENGTH, WIDTH, HEADS = 32, 64, 4
STREAM = P("batch", None, None)  # the residual stream: split by example, and whole on each device of "model"


def weight(rngs, shape, spec):
    return nnx.Param(0.05 * jax.random.normal(rngs.params(), shape, out_sharding=spec))


class Block(nnx.Module):
    """As in Megatron: each device of "model" has some heads and some hidden units, and their outputs are summed."""

    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = weight(rngs, (3, WIDTH, HEADS, WIDTH // HEADS), P(None, None, "model"))
        self.out = weight(rngs, (HEADS, WIDTH // HEADS, WIDTH), P("model"))
        self.up = weight(rngs, (WIDTH, 4 * WIDTH), P(None, "model"))
        self.down = weight(rngs, (4 * WIDTH, WIDTH), P("model"))

    def __call__(self, x):
        heads = P("batch", None, "model")

        @jax.shard_map(in_specs=heads, out_specs=heads)
        def attend(query, key, value):
            return jax.nn.dot_product_attention(query, key, value, is_causal=True)

        mixed = attend(*jnp.einsum("btw,nwhd->nbthd", self.norm1(x), self.qkv[...]))
        x += jnp.einsum("bthd,hdw->btw", mixed, self.out[...], out_sharding=STREAM)
        return x + jnp.dot(nnx.gelu(self.norm2(x) @ self.up[...]), self.down[...], out_sharding=STREAM)


class GPT(nnx.Module):
    def __init__(self, rngs):
        self.words, self.places = weight(rngs, (256, WIDTH), P("model")), weight(rngs, (LENGTH, WIDTH), P())
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(args.layers)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        x = self.words[...].at[tokens].get(out_sharding=STREAM) + self.places[...]
        return self.norm(self.blocks(x)) @ self.words[...].T  # the logits are split by word


def train(devices, shape, progress):
    with jax.set_mesh(jax.make_mesh(shape, ("batch", "model"), devices=devices)):
        model = GPT(nnx.Rngs(0))
        return fit(
            model,
            train_ds,
            test_ds,
            optax.sgd(0.1, momentum=0.9),
            num_epochs=2,
            batch_size=16,
            ckpt_dir=None,
            log_dir=None,
            progress=progress,
        )


text = np.frombuffer("\n".join(pydoc_data.topics.topics.values()).encode(), np.uint8).astype(np.int32)
pieces = text[: (args.texts + 16) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
train_ds, test_ds = ((part[:, :-1], part[:, 1:]) for part in (pieces[16:], pieces[:16]))

count = jax.device_count()
sharded = train(jax.devices(), (count // 2, 2) if count % 2 == 0 else (count, 1), progress=True)
single = train(jax.devices()[:1], (1, 1), progress=False)
weights = [jax.device_get(jax.tree.leaves(nnx.state(run.model))) for run in (sharded, single)]
print(f"a block's first matrix lies as {sharded.model.blocks.layers[0].up[...].sharding.spec}")
print(f"against one device, the weights differ by {max(abs(a - b).max() for a, b in zip(*weights, strict=True)):.1e}")
print(f"and the test loss by {abs(sharded.metrics['test/loss'] - single.metrics['test/loss']):.1e}")
