"""`fit`. In a whole job it has its defaults: logs, checkpoints and progress on."""

import itertools

import optax

# fit imports these on first use. Here they come first, as every contender's libraries do.
import orbax.checkpoint  # noqa: F401
import tensorboardX  # noqa: F401
from jobs import Kind
from models.in_flax import build  # noqa: F401

from contenders.nnx_loop import objective, optimizer_of
from nnxfit import Callback, fit, gradient_step


def train(model, job, data, test, tick, iterator=False, compute_dtype=None, **options):
    """`options` go to `fit`."""
    # The first epoch of a job of steps is timed with the optimizer built, for every contender.
    optimizer = optimizer_of(model, job) if job.kind is Kind.STEPS else optax.adam(job.learning_rate)
    if job.kind is Kind.ACCELERATOR:
        source = job.batches(data)
        options["train_step"] = gradient_step(objective, compute_dtype=compute_dtype)
    elif iterator:
        epochs = itertools.count()

        def source():
            return job.shuffled_batches(data, next(epochs))
    else:
        source = data
        options["batch_size"] = job.batch_size
    if job.kind is not Kind.WHOLE:
        options.update(ckpt_dir=None, log_dir=None, progress=False)
    if test is None:
        options["callbacks"] = [Callback(lambda run: tick(), every=1)]
    tick()
    return fit(model, source, test, optimizer, num_epochs=job.epochs, **options).metrics
