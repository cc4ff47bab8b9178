"""The JAX contenders. Their layers have `dtype=bfloat16`, except where `compute_dtype` does that work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from large.jobs import EPOCHS, LEARNING_RATE, bottlenecks, serve
from nnxfit import Callback, fit, gradient_step


def convolution(inputs, outputs, window, stride, **options):
    padding = window // 2
    conv = nnx.Conv(inputs, outputs, (window, window), stride, padding=padding, use_bias=False, **options)
    return nnx.Sequential(conv, nnx.BatchNorm(outputs, momentum=0.9, **options))


class Bottleneck(nnx.Module):
    def __init__(self, inputs, inner, stride, **options):
        self.down, self.mix = (
            convolution(inputs, inner, 1, 1, **options),
            convolution(inner, inner, 3, stride, **options),
        )
        self.up = convolution(inner, 4 * inner, 1, 1, **options)
        self.skip = convolution(inputs, 4 * inner, 1, stride, **options) if inputs != 4 * inner else None

    def __call__(self, x):
        return nnx.relu(self.up(nnx.relu(self.mix(nnx.relu(self.down(x))))) + (self.skip(x) if self.skip else x))


class ResNet(nnx.Module):
    def __init__(self, size, **options):
        self.stem = convolution(3, size.width, 7, 2, **options)
        self.blocks = nnx.Sequential(*(Bottleneck(*block, **options) for block in bottlenecks(size)))
        self.head = nnx.Linear(2 * size.width << len(size.depths), size.classes, **options)

    def __call__(self, images):
        x = nnx.max_pool(nnx.relu(self.stem(images / 255)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.head(self.blocks(x).mean((1, 2)))


class Block(nnx.Module):
    def __init__(self, width, heads, **options):
        self.heads, self.norm1, self.norm2 = heads, nnx.LayerNorm(width, **options), nnx.LayerNorm(width, **options)
        self.qkv, self.out = nnx.Linear(width, 3 * width, **options), nnx.Linear(width, width, **options)
        self.up, self.down = nnx.Linear(width, 4 * width, **options), nnx.Linear(4 * width, width, **options)

    def __call__(self, x):
        qkv = jnp.unstack(self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        x += self.out(jax.nn.dot_product_attention(*qkv, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT(nnx.Module):
    def __init__(self, size, **options):
        embed = functools.partial(
            nnx.Embed, features=size.width, embedding_init=nnx.initializers.normal(0.02), **options
        )
        self.words, self.places = embed(size.classes), embed(size.length)
        self.blocks = nnx.Sequential(*(Block(size.width, size.heads, **options) for _ in range(*size.depths)))
        self.norm = nnx.LayerNorm(size.width, **options)

    def __call__(self, tokens):
        return self.words.attend(self.norm(self.blocks(self.words(tokens) + self.places(jnp.arange(tokens.shape[1])))))


def objective(model, batch, clock=None):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]).astype(jnp.float32), batch[1]).mean()


def plain_step(model, tx):
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(objective)(model, batch)
        optimizer.update(model, grads)
        return loss

    return functools.partial(step, model, optimizer)


def bare_step(model, tx):
    """Flat state, donated."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    state, structure = jax.tree.flatten((params, rest, tx.init(params)))

    def loss_of(params, rest, batch):
        model = nnx.merge(graph, params, rest, copy=True)
        return objective(model, batch), nnx.state(model, nnx.Not(nnx.Param))

    @functools.partial(jax.jit, donate_argnums=0)
    def pure(state, batch):
        params, rest, moments = structure.unflatten(state)
        (loss, rest), grads = jax.value_and_grad(loss_of, has_aux=True)(params, rest, batch)
        updates, moments = tx.update(grads, moments, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), rest, moments)), loss

    def step(batch):
        state[:], loss = pure(state, batch)
        return loss

    return step


def train(name, job, size, batches, tick):
    layers, compute = (None, jnp.bfloat16) if "compute_dtype" in name else (jnp.bfloat16, None)
    model, tx = {"resnet": ResNet, "gpt": GPT}[job](size, dtype=layers, rngs=nnx.Rngs(0)), optax.adam(LEARNING_RATE)
    if name.startswith("fit"):
        run = fit(
            model, batches, None, tx, num_epochs=EPOCHS, train_step=gradient_step(objective, compute_dtype=compute),
            callbacks=[Callback(tick, every=1)], ckpt_dir=None, log_dir=None, progress=False,
        )  # fmt: skip
        return run.metrics["train/loss"]
    step = (bare_step if name == "bare JAX" else plain_step)(model, tx)
    for _ in range(EPOCHS):
        losses = jax.device_get([step(batch) for batch in batches])
        tick()
    return float(np.mean(losses))


if __name__ == "__main__":
    serve(train, jax.devices()[0].device_kind)
