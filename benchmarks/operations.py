"""Looks for operations whose gradient is slower inside a compiled loop than alone, and times fit's rewrites."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from harness import print_header, print_row

from nnxfit._compiler import jaxprs, rewrites

STEPS = 4
random = np.random.default_rng(0)
IMAGES, TOKENS = random.standard_normal((32, 14, 14, 32), np.float32), random.integers(256, size=4096)
convolve = functools.partial(
    jax.lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
)
OPERATIONS = {
    "convolution": (lambda w: convolve(IMAGES, w), (3, 3, 32, 64)),
    "depthwise convolution": (lambda w: convolve(IMAGES, w, feature_group_count=32), (3, 3, 1, 32)),
    "convolution of 2 x 2 pixels": (
        lambda w: convolve(IMAGES.ravel()[:32768].reshape(32, 2, 2, 256), w),
        (3, 3, 256, 256),
    ),
    "transposed convolution": (lambda w: jax.lax.conv_transpose(IMAGES[:8], w, (2, 2), "SAME"), (3, 3, 32, 32)),
    "max pooling": (lambda x: nnx.max_pool(x, (2, 2), (2, 2)), (32, 28, 28, 32)),
    "mean pooling": (lambda x: nnx.avg_pool(x, (2, 2), (2, 2)), (32, 28, 28, 32)),
    "matrix product": (lambda x: x @ x, (512, 512)),
    "attention": (lambda x: nnx.dot_product_attention(x, x, x), (16, 64, 4, 16)),
    "embedding": (lambda w: w[TOKENS], (256, 64)),
    "layer norm": (lambda x: jax.nn.standardize(x) * x, (1024, 256)),
    "recurrence": (lambda w: jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), w[:32], length=32)[0], (128, 128)),
    "sort": (jnp.sort, (64, 256)),
    "cumulative sum": (lambda x: x.cumsum(1), (256, 512)),
    "FFT": (lambda x: jnp.abs(jnp.fft.fft2(x)), (16, 64, 64)),
    "linear solve": (lambda x: jnp.linalg.solve(x @ x.T + jnp.eye(128), x), (128, 128)),
    "resize": (lambda x: jax.image.resize(x, (32, 56, 56, 4), "linear"), (32, 28, 28, 4)),
}


def milliseconds(step, x, looped):
    many = jax.jit(lambda x, count: jax.lax.fori_loop(0, count, lambda _, x: step(x), x))
    one = jax.jit(step)

    def run():
        jax.block_until_ready(many(x, STEPS) if looped else functools.reduce(lambda x, _: one(x), range(STEPS), x))

    return 1e3 * min(timeit.repeat(run, number=1, repeat=6)) / STEPS


print_header("ms for a gradient", "alone", "in a loop", "in fit's loop")
for name, (operation, shape) in OPERATIONS.items():

    def step(x, operation=operation):
        return x - 1e-9 * jax.grad(lambda x: jnp.square(operation(x)).sum())(x)

    x, ours = (
        jnp.asarray(0.1 * random.standard_normal(shape)),
        jaxprs.transformed(
            step, functools.partial(jaxprs.rewrite, rule=functools.partial(rewrites.faster_form, one_device=True))
        ),
    )
    times = milliseconds(step, x, False), milliseconds(step, x, True), milliseconds(ours, x, True)
    print_row(name, *(f"{each:.2f}" for each in times))
