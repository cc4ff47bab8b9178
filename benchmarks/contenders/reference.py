"""The loop that NNX users write by hand: `nnx.jit` steps, a progress bar, TensorBoard and the best checkpoint."""

import os

import orbax.checkpoint as ocp
from flax import nnx
from models.in_flax import build  # noqa: F401
from tensorboardX import SummaryWriter
from tqdm import tqdm

from contenders.nnx_loop import optimizer_of, train_step


@nnx.jit
def accuracy(model, batch):
    return (model(batch[0]).argmax(-1) == batch[1]).mean()


def train(model, job, data, test, tick, name="run"):
    size = job.batch_size
    optimizer = optimizer_of(model, job)
    best, step = 0.0, 0
    with SummaryWriter(f"logs/{name}") as writer, ocp.StandardCheckpointer() as checkpointer:
        for epoch in range(job.epochs):
            for batch in (bar := tqdm(job.shuffled_batches(data, epoch))):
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
    return {"test/accuracy": score}
