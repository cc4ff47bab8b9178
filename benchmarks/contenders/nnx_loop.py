"""A plain loop of `nnx.jit` steps, with no logs or checkpoints."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from models.in_flax import build  # noqa: F401


def objective(model, batch, clock=None):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]).astype(jnp.float32), batch[1]).mean()


def optimizer_of(model, job):
    return nnx.Optimizer(model, optax.adam(job.learning_rate), wrt=nnx.LoRAParam if job.adapters_only else nnx.Param)


@nnx.jit
def train_step(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(objective, argnums=nnx.DiffState(0, optimizer.wrt))(model, batch)
    optimizer.update(model, grads)
    return loss


def run_epochs(step, job, data, tick):
    batches = job.batches(data)
    tick()
    for _ in range(job.epochs):
        losses = [step(batch) for batch in batches]
        losses[-1].block_until_ready()
        tick()
    return {"train/loss": np.mean(losses)}


def train(model, job, data, test, tick):
    optimizer = optimizer_of(model, job)
    return run_epochs(lambda batch: train_step(model, optimizer, batch), job, data, tick)
