"""`fit` with its defaults: logs, checkpoints and progress on."""

import itertools

import optax

# fit imports these on first use. Here they come first, as every contender's libraries do.
import orbax.checkpoint  # noqa: F401
import tensorboardX  # noqa: F401
from networks import build  # noqa: F401
from workloads import LEARNING_RATE, shuffled_batches

from nnxfit import Callback, fit


def train(model, workload, train, test, tick, iterator=False, steps_per_call=None):
    epochs = itertools.count()
    run = fit(
        model,
        (lambda: shuffled_batches(train, workload.batch_size, next(epochs))) if iterator else train,
        test,
        optax.adam(LEARNING_RATE),
        num_epochs=workload.epochs,
        batch_size=None if iterator else workload.batch_size,
        steps_per_call=steps_per_call,
        callbacks=[Callback(lambda run: tick(), every=1)] if test is None else [],
    )
    return run.metrics.get("test/accuracy")
