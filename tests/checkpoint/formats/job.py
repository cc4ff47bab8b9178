"""The job whose interrupted run is kept here in each format version. Never change it, or those runs.

To add a version: `PYTHONPATH=tests python tests/checkpoint/formats/job.py tests/checkpoint/formats/v<N>`.
"""

import contextlib
import sys

import optax
from helpers import Crash, Net, blobs, crash_at, quiet_fit

from nnxfit import Best, EarlyStop, optim


def train(folder, *callbacks):
    return quiet_fit(
        Net(stateful=True),
        blobs(),
        blobs(),
        optax.chain(optax.adam(0.05), optim.ema(0.9)),
        num_epochs=3,
        batch_size=20,
        best=Best("loss"),
        callbacks=[EarlyStop(patience=5), *callbacks],
        ckpt_dir=folder,
        log_dir=None,
        resume=True,
    )


if __name__ == "__main__":
    with contextlib.suppress(Crash):
        train(sys.argv[1], crash_at(5))
