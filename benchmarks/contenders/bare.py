"""The least that JAX can do: donated flat state, an epoch a call or a step a call, no logs, no checkpoints."""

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

    def step(state, batch):
        def loss_of(params):  # one-hot labels, whose gradient needs no scatter
            return optax.softmax_cross_entropy(logits(params, batch[0]), jax.nn.one_hot(batch[1], 10)).mean()

        updates, opt_state = tx.update(jax.grad(loss_of)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), opt_state

    @partial(jax.jit, donate_argnums=0)
    def many_steps(state, batches):
        return jax.lax.scan(lambda state, batch: (step(state, batch), None), state, batches)[0]

    one_step = jax.jit(step, donate_argnums=0)
    accuracy = jax.jit(lambda params, data: (logits(params, data[0]).argmax(-1) == data[1]).mean())
    state, test, score = (params, tx.init(params)), jax.device_put(test), None

    def shuffled(epoch):  # without the short batch, so that there is one compilation
        order = np.random.default_rng(epoch).permutation(len(train[0]))
        return jax.device_put([array.take(order[: len(order) // size * size].reshape(-1, size), 0) for array in train])

    batches = shuffled(0)
    for epoch in range(workload.epochs):
        if scan:
            state = many_steps(state, batches)
        else:
            for batch in zip(*map(np.asarray, batches), strict=True):
                state = one_step(state, batch)
        batches = shuffled(epoch + 1)  # while the device is still at work
        jax.block_until_ready(state)
        tick()
        if test is not None:
            score = float(accuracy(state[0], test))
    nnx.update(model, structure.unflatten(state[0]))
    return score
