"""The least that JAX can do: donated flat state, an epoch a call or a step a call, no logs, no checkpoints."""

from functools import partial

import jax
import numpy as np
import optax
from flax import nnx
from jobs import Kind
from models.in_flax import build  # noqa: F401

from contenders import nnx_loop


def one_hot_objective(model, batch):
    """Its gradient needs no scatter, which counts in the smallest steps."""
    return optax.softmax_cross_entropy(model(batch[0]), jax.nn.one_hot(batch[1], 10)).mean()


def train(model, job, data, test, tick, scan=False):
    whole = job.kind is Kind.WHOLE
    objective = one_hot_objective if whole else nnx_loop.objective
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)
    params, param_structure = jax.tree.flatten(params)
    rest, rest_structure = jax.tree.flatten(rest)
    tx = optax.adam(job.learning_rate)
    state = (params, rest, tx.init(params))

    def merged(params, rest):
        return nnx.merge(graphdef, param_structure.unflatten(params), rest_structure.unflatten(rest), copy=True)

    def loss_of(params, rest, batch):
        model = merged(params, rest)
        loss = objective(model, batch)
        return loss, jax.tree.leaves(nnx.state(model, nnx.Not(nnx.Param)))

    def step(state, batch):
        params, rest, moments = state
        (loss, rest), grads = jax.value_and_grad(loss_of, has_aux=True)(params, rest, batch)
        updates, moments = tx.update(grads, moments)
        # A whole job is checked by its accuracy, so it does not pay for the loss.
        return (optax.apply_updates(params, updates), rest, moments), None if whole else loss

    one_step = jax.jit(step, donate_argnums=0)
    many_steps = jax.jit(partial(jax.lax.scan, step), donate_argnums=0)

    def advance(batch):
        nonlocal state
        state, loss = one_step(state, batch)
        return loss

    if not whole:
        return nnx_loop.run_epochs(advance, job, data, tick)

    def shuffled(epoch):
        """Without the short batch, so that there is one compilation."""
        order = np.random.default_rng(epoch).permutation(job.examples)
        rows = order[: job.examples // job.batch_size * job.batch_size].reshape(-1, job.batch_size)
        return jax.device_put([array.take(rows, 0) for array in data])

    accuracy = jax.jit(lambda params, rest, data: (merged(params, rest)(data[0]).argmax(-1) == data[1]).mean())
    test = jax.device_put(test)
    metrics = {}
    tick()
    batches = shuffled(0)
    for epoch in range(job.epochs):
        if scan:
            state, _ = many_steps(state, batches)
        else:
            for batch in zip(*map(np.asarray, batches), strict=True):
                state, _ = one_step(state, batch)
        batches = shuffled(epoch + 1)  # while the device is still at work
        jax.block_until_ready(state)
        tick()
        if test is not None:
            metrics["test/accuracy"] = float(accuracy(*state[:2], test))
    nnx.update(model, param_structure.unflatten(state[0]), rest_structure.unflatten(state[1]))
    return metrics
