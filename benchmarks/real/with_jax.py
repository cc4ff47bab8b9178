"""The models in NNX, trained by `fit` and by a plain `nnx.jit` loop."""

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint  # noqa: F401
from flax import nnx

from nnxfit import Callback, fit
from nnxfit.models import add_lora, pretrained
from real.jobs import EPOCHS, HUB_MODEL, LEARNING_RATE, RANK, blocks


class Residual(nnx.Module):
    def __init__(self, inputs, outputs, stride, depthwise, rngs):
        def conv(inputs, outputs, window, stride=1, groups=1):
            window = (window, window)
            return nnx.Conv(inputs, outputs, window, stride, feature_group_count=groups, use_bias=False, rngs=rngs)

        def layer(inputs, stride):
            if depthwise:
                convs = [conv(inputs, inputs, 3, stride, inputs), conv(inputs, outputs, 1)]
            else:
                convs = [conv(inputs, outputs, 3, stride)]
            return nnx.Sequential(*convs, nnx.BatchNorm(outputs, rngs=rngs))

        self.first, self.second = layer(inputs, stride), layer(outputs, 1)
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else None

    def __call__(self, x):
        return nnx.relu(self.second(nnx.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, job, rngs):
        self.stem = nnx.Conv(3, job.widths[0], (3, 3), rngs=rngs)
        self.blocks = nnx.Sequential(*(Residual(*block, job.depthwise, rngs) for block in blocks(job)))
        self.head = nnx.Linear(job.widths[-1], job.classes, rngs=rngs)

    def __call__(self, images):
        return self.head(self.blocks(self.stem(images)).mean((1, 2)))


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(width, 4 * width, rngs=rngs), nnx.gelu, nnx.Linear(4 * width, width, rngs=rngs)
        )

    def __call__(self, x):
        x += self.attention(self.norms[0](x), mask=jnp.tri(x.shape[1], dtype=bool))
        return x + self.mlp(self.norms[1](x))


class GPT(nnx.Module):
    def __init__(self, job, rngs):
        width = job.widths[0]
        self.words, self.positions = nnx.Embed(job.classes, width, rngs=rngs), nnx.Param(jnp.zeros((job.length, width)))
        self.blocks = nnx.Sequential(*(Block(each, job.heads, rngs) for each in job.widths))
        self.norm, self.head = nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, job.classes, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.norm(self.blocks(self.words(tokens) + self.positions[...])))


def build(job):
    if job.family == "lora":
        model, wrt = add_lora(pretrained(HUB_MODEL), rank=RANK, rngs=nnx.Rngs(0)), nnx.LoRAParam
    else:
        model, wrt = {"resnet": ResNet, "gpt": GPT}[job.family](job, nnx.Rngs(0)), nnx.Param
    model.train()
    return model, nnx.Optimizer(model, optax.adam(LEARNING_RATE), wrt=wrt)


def with_fit(job, data, tick):
    model, optimizer = build(job)
    tick()
    fit(
        model, data, None, optimizer, num_epochs=EPOCHS, batch_size=job.batch, callbacks=[Callback(tick, every=1)],
        ckpt_dir=None, log_dir=None, progress=False,
    )  # fmt: skip


def with_loop(job, data, tick):
    @nnx.jit
    def step(model, optimizer, inputs, labels):
        def loss_of(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(inputs), labels).mean()

        loss, grads = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, optimizer.wrt))(model)
        optimizer.update(model, grads)
        return loss

    model, optimizer = build(job)
    tick()
    for _ in range(EPOCHS):
        losses = [step(model, optimizer, *batch) for batch in zip(*(np.split(x, job.steps) for x in data), strict=True)]
        losses[-1].block_until_ready()
        tick()
