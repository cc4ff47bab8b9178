"""The loop that NNX users write by hand."""

import os

import optax
import orbax.checkpoint as ocp
from flax import nnx
from networks import build  # noqa: F401
from tensorboardX import SummaryWriter
from tqdm import tqdm
from workloads import LEARNING_RATE, shuffled_batches


@nnx.jit
def train_step(model, optimizer, batch):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def accuracy(model, batch):
    return (model(batch[0]).argmax(-1) == batch[1]).mean()


def train(model, workload, train, test, tick, rate=LEARNING_RATE, name="run"):
    size = workload.batch_size
    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)
    best, step = 0.0, 0
    with SummaryWriter(f"logs/{name}") as writer, ocp.StandardCheckpointer() as checkpointer:
        for epoch in range(workload.epochs):
            for batch in (bar := tqdm(shuffled_batches(train, size, epoch))):
                loss = train_step(model, optimizer, batch)
                bar.set_description(f"loss {loss:.4f}")
                if (step := step + 1) % 10 == 0:
                    writer.add_scalar("train/loss", float(loss), step)
                writer.flush()
            scores = [
                accuracy(model, (test[0][i : i + size], test[1][i : i + size])) for i in range(0, len(test[0]), size)
            ]
            score = sum(map(float, scores)) / len(scores)
            writer.add_scalar("test/accuracy", score, step)
            if score > best:
                best = score
                checkpointer.save(os.path.abspath(f"checkpoints/{name}"), nnx.state(model), force=True)
    return score
