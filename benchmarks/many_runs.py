"""Sixteen short runs of the mlp workload (4 rates, 4 seeds, one epoch each): a sweep against the reference loop."""

import itertools
import statistics
import sys
import time

from measure import in_new_process, serve
from workloads import WORKLOADS, load

RATES, SEEDS, REPEATS = [3e-4, 1e-3, 2e-3, 3e-3], range(4), 3


def measure(contender):
    import optax
    from contenders import ours, reference

    import nnxfit

    workload = WORKLOADS["mlp"]._replace(epochs=1)
    train, test = load(workload)
    ours.build("mlp")  # the first model that a process builds compiles its initializers
    start = time.perf_counter()
    if contender == "sweep":
        table = nnxfit.sweep(
            lambda hparams: (ours.build("mlp", hparams["seed"]), optax.adam(hparams["lr"])),
            {"lr": RATES},
            train,
            test,
            seeds=SEEDS,
            num_epochs=workload.epochs,
            batch_size=workload.batch_size,
        )
        scores = [run.best.value for _, run in table.runs]
    else:
        scores = [
            reference.train(reference.build("mlp", seed), workload, train, test, None, rate, f"{rate}-{seed}")
            for rate, seed in itertools.product(RATES, SEEDS)
        ]
    seconds = time.perf_counter() - start
    assert len(scores) == 16 and min(scores) > 0.79, scores
    return seconds


if __name__ == "__main__" and sys.argv[1:]:
    serve(measure)
elif __name__ == "__main__":
    times = [[in_new_process(__file__, contender) for contender in ("sweep", "reference")] for _ in range(REPEATS)]
    sweep, reference = zip(*times, strict=True)
    for name, seconds in (("sweep", sweep), ("reference loop", reference)):
        print(f"{name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f}-{max(seconds):.1f})")
    print(f"ratio: {statistics.median(reference) / statistics.median(sweep):.2f}")
