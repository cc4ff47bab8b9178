"""Seconds to a fixed accuracy on Fashion-MNIST: natural gradient against Adam and Muon.

Every method trains on 50,000 images at a constant rate, and is scored with the same average of its weights, so there
is no length of schedule to tune. Each gets as many trials with seed 0, of rates and batch sizes, scored on the
other 10,000 training images. The fastest setting then runs with three other seeds, each in a new process with no
compilation cache, and is scored on the test set. The seconds are all of `fit`'s but those of scoring.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import optax
from flax import nnx
from harness import in_new_process, interleaved, print_header, print_row, ratio
from jobs import FashionMNIST

import nnxfit
from nnxfit.optim import ema, kronecker_fisher, precondition

SEEDS, TRAINING_IMAGES = (1, 2, 3), 50_000
AVERAGED_IMAGES = 5_000  # the time constant of the average of the weights
MOST_EPOCHS = 10


class ConvNet(nnx.Module):
    """Three convolutions with max pooling, and a dense layer on the 3 x 3 positions that are left."""

    def __init__(self, *, rngs):
        init, widths = nnx.initializers.he_normal(), itertools.pairwise((1, 16, 32, 32))
        self.convs = nnx.List([nnx.Conv(a, b, (3, 3), kernel_init=init, rngs=rngs) for a, b in widths])
        self.head = nnx.Linear(3 * 3 * 32, 10, rngs=rngs)

    def __call__(self, images):
        x = images / 255
        for conv in self.convs:
            x = nnx.relu(nnx.max_pool(conv(x), (2, 2), (2, 2)))
        return self.head(x.reshape(len(x), -1))


@dataclass(frozen=True, kw_only=True)
class Race:
    model: Callable[..., nnx.Module]
    accuracy: float
    images_between_looks: int
    fisher: dict[str, int]  # for `kronecker_fisher`
    grids: dict[str, tuple[tuple[float, ...], tuple[int, ...]]]  # each method's rates and batch sizes


RACES = {
    "conv": Race(
        model=ConvNet,
        accuracy=0.9,
        images_between_looks=10_240,
        fisher={"invert_every": 4},
        grids={
            "Adam": ((6e-3, 3e-3, 12e-3), (128, 64, 32)),
            "Muon": ((0.01, 0.005, 0.02), (128, 64, 32)),
            "Fisher": ((0.03, 0.015, 0.06), (128, 64, 32)),
            "empirical Fisher": ((0.03, 0.015, 0.06), (128, 64, 32)),
        },
    ),
    "mlp": Race(
        model=partial(nnxfit.models.MLP, (784, 256, 128, 10)),
        accuracy=0.87,
        images_between_looks=5_120,
        fisher={"invert_every": 4, "block_size": 128},
        grids={
            "Adam": ((3e-3, 1.5e-3, 6e-3), (256, 128)),
            "Muon": ((0.02, 0.01, 0.04), (512, 1024)),
            "Fisher": ((0.04, 0.02, 0.08), (512, 256)),
            "empirical Fisher": ((0.04, 0.02, 0.08), (512, 256)),
        },
    ),
}


class Result(NamedTuple):
    """`seconds` is infinite if the accuracy was not reached."""

    seconds: float
    stepping: float
    steps: int
    accuracy: float


def transformation(race, method, rate, batch_size):
    def kernel_axes(array):  # by default, Muon leaves convolutions to Adam
        return optax.contrib.MuonDimensionNumbers(tuple(range(array.ndim - 1)), -1) if array.ndim > 1 else None

    if method == "Adam":
        return optax.adam(rate)
    if method == "Muon":
        return optax.contrib.muon(rate, beta=0.8, muon_weight_dimension_numbers=partial(jax.tree.map, kernel_axes))
    sampling = {"sample_every": 4} if method == "Fisher" else {"sample_every": 2, "empirical_batch_size": batch_size}
    first = precondition(kronecker_fisher(**race.fisher), **sampling)
    return optax.chain(first, optax.sgd(rate, momentum=0.7, nesterov=True))


def attempt(name, method, rate, batch_size, seed, tuning=False, most_stepping=math.inf):
    race = RACES[name]
    (images, labels), test = FashionMNIST(test_examples=10_000).load(60_000)
    train, validation = (
        (images[part], labels[part]) for part in (slice(TRAINING_IMAGES), slice(TRAINING_IMAGES, None))
    )
    model, looks = race.model(rngs=nnx.Rngs(seed)), nnxfit.Period(samples=race.images_between_looks)
    tx = optax.chain(transformation(race, method, rate, batch_size), ema(1 - batch_size / AVERAGED_IMAGES))

    def stop_if_decided(run):
        if run.metrics["test/accuracy"] >= race.accuracy or run.timing.get("stepping", 0) > most_stepping:
            run.stop()

    jax.block_until_ready(nnx.state(model))
    start = time.perf_counter()
    try:
        run = nnxfit.fit(
            model,
            nnxfit.data.Batches(train, batch_size, drop_remainder=True),
            nnxfit.data.Batches(validation if tuning else test, 100, shuffle=False),
            tx,
            num_epochs=MOST_EPOCHS,
            eval_freq=looks,
            callbacks=[nnxfit.Callback(stop_if_decided, every=looks)],
            seed=seed,
            ckpt_dir=None,
            log_dir=None,
            progress=False,
        )
    except FloatingPointError:
        return Result(math.inf, math.inf, 0, 0.0)
    seconds = time.perf_counter() - start - run.timing["scoring"] if run.best.value >= race.accuracy else math.inf
    return Result(seconds, run.timing["stepping"], run.step, run.best.value)


def tune(name, method):
    """The rate and batch size with the fewest seconds of stepping. A trial ends once it is slower than the best."""
    rates, batch_sizes = RACES[name].grids[method]
    best, least = None, math.inf
    for batch_size, rate in itertools.product(batch_sizes, rates):
        result = attempt(name, method, rate, batch_size, seed=0, tuning=True, most_stepping=least)
        print(name, method, rate, batch_size, result, file=sys.stderr, flush=True)
        if result.seconds < math.inf and result.stepping < least:
            best, least = (rate, batch_size), result.stepping
    if best is None:
        raise RuntimeError(f"No trial of {method} reached {RACES[name].accuracy:.0%} on {name}.")
    return best


def compare(name):
    settings = {method: tune(name, method) for method in RACES[name].grids}
    seeds = {method: iter(SEEDS) for method in settings}

    def measure(method):
        cold = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        return Result(*in_new_process(final_run, name, method, *settings[method], next(seeds[method]), env=cold))

    results = interleaved(measure, settings, len(SEEDS))
    print_header(name, "rate, batch", "steps", "seconds", "of which stepping", "median over Adam's")
    for method, runs in results.items():
        print_row(
            method,
            "{:g}, {}".format(*settings[method]),
            ", ".join(str(run.steps) for run in runs),
            ", ".join(f"{run.seconds:.1f}" if run.seconds < math.inf else "not reached" for run in runs),
            f"{statistics.median(run.stepping for run in runs):.1f}",
            ratio([run.seconds for run in runs], [run.seconds for run in results["Adam"]]),
        )


def final_run(*arguments):
    """As a plain tuple, which the first process can unpickle without importing this file again."""
    return tuple(attempt(*arguments))


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", choices=RACES, help="run only this one")
    chosen = flags.parse_args().model
    for name in [chosen] if chosen else RACES:
        compare(name)
