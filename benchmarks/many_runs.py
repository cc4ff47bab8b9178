"""Sixteen short runs of the mlp workload (4 rates, 4 seeds, one epoch each): a sweep against the reference loop."""

import itertools
import time
from dataclasses import replace
from functools import partial

from harness import in_new_process, interleaved, ratio, spread
from jobs import WORKLOADS

RATES, SEEDS, REPEATS = [3e-4, 1e-3, 2e-3, 3e-3], range(4), 3
JOB = replace(WORKLOADS["mlp"], epochs=1)


def measure(contender):
    import optax
    from contenders import ours, reference

    import nnxfit

    train, test = JOB.load()
    ours.build(JOB)  # the first model that a process builds compiles its initializers
    start = time.perf_counter()
    if contender == "sweep":
        table = nnxfit.sweep(
            lambda hparams: (ours.build(JOB, hparams["seed"]), optax.adam(hparams["lr"])),
            {"lr": RATES},
            train,
            test,
            seeds=SEEDS,
            num_epochs=JOB.epochs,
            batch_size=JOB.batch_size,
        )
        scores = [run.best.value for _, run in table.runs]
    else:
        scores = []
        for rate, seed in itertools.product(RATES, SEEDS):
            job = replace(JOB, learning_rate=rate)
            metrics = reference.train(reference.build(job, seed), job, train, test, tick=None, name=f"{rate}-{seed}")
            scores.append(metrics["test/accuracy"])
    seconds = time.perf_counter() - start
    assert len(scores) == len(RATES) * len(SEEDS) and min(scores) > 0.79, scores
    return seconds


if __name__ == "__main__":
    times = interleaved(partial(in_new_process, measure), ["sweep", "reference loop"], REPEATS)
    for name, seconds in times.items():
        print(f"{name}: {spread(seconds)} s")
    print("the sweep's time over the loop's:", ratio(times["sweep"], times["reference loop"]))
