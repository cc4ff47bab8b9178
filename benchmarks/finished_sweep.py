"""The time to call a finished sweep again. One run is trained, and the others are copies of it."""

import shutil
import statistics
import tempfile
import time

import numpy as np
import optax
from flax import nnx

import nnxfit
from nnxfit._sweep.settings import expand

COUNTS, REPEATS, GRID = (100, 1000), 3, {"lr": 0.1}
DATA = np.ones((8, 2), np.float32), np.arange(8) % 2


def build(hparams):
    assert hparams["seed"] == 0, "a finished run was trained again"
    return nnx.Linear(2, 2, rngs=nnx.Rngs(0)), optax.sgd(hparams["lr"])


def call(root, count):
    return nnxfit.sweep(
        build, GRID, DATA, seeds=range(count), ckpt_dir=root, log_dir=None, progress=False, num_epochs=1
    )


for count in COUNTS:
    with tempfile.TemporaryDirectory() as root:
        run = call(root, 1).runs[0][1].ckpt_dir
        for name in expand(GRID, range(1, count)):
            shutil.copytree(run, run.with_name(f"{name}_20260101-120000"))
        seconds = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            assert len(call(root, count).runs) == count
            seconds.append(time.perf_counter() - start)
    print(f"{count:,} runs: {statistics.median(seconds):.2f} s ({min(seconds):.2f}-{max(seconds):.2f})")
