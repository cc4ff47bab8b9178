"""The least that JAX can be asked to do: data on the device, donated flat state, no logs, no checkpoints."""

from functools import partial

import jax
import numpy as np
import optax
from flax import nnx
from networks import build  # noqa: F401
from workloads import LEARNING_RATE


def train(model, workload, train, test, tick, scan=True):
    graphdef, params = nnx.split(model)
    params, structure = jax.tree.flatten(params)
    tx, size = optax.adam(LEARNING_RATE), workload.batch_size

    def logits(params, images):
        return nnx.merge(graphdef, structure.unflatten(params))(images)

    def step(state, data, rows):
        def loss_of(params):
            return optax.softmax_cross_entropy_with_integer_labels(
                logits(params, data[0][rows]), data[1][rows]
            ).mean()

        updates, opt_state = tx.update(jax.grad(loss_of)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), opt_state

    @partial(jax.jit, donate_argnums=0)
    def many_steps(state, data, batches):
        return jax.lax.scan(lambda state, rows: (step(state, data, rows), None), state, batches)[0]

    one_step = jax.jit(step, donate_argnums=0)
    accuracy = jax.jit(lambda params, data: (logits(params, data[0]).argmax(-1) == data[1]).mean())
    state, train, test, score = (params, tx.init(params)), jax.device_put(train), jax.device_put(test), None
    for epoch in range(workload.epochs):
        order = np.random.default_rng(epoch).permutation(len(train[0])).astype(np.int32)
        batches = order[: len(order) // size * size].reshape(
            -1, size
        )  # without the short batch: one compilation
        if scan:
            state = many_steps(state, train, batches)
        else:
            for rows in batches:
                state = one_step(state, train, rows)
        jax.block_until_ready(state)
        tick()
        if test is not None:
            score = float(accuracy(state[0], test))
    nnx.update(model, structure.unflatten(state[0]))
    return score
