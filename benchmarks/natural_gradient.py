"""Steps and seconds to 87% on Fashion-MNIST with the 784-256-128-10 MLP, at batch 128.

Each method's rate and length of cosine decay are tuned with seed 0 on the last 10,000 training images. The
winner then runs with three other seeds, each in a new process, and is scored on the test set.
"""

import itertools
import math
import statistics
import sys

from harness import in_new_process, print_header, print_row
from jobs import WORKLOADS

TARGET, SEEDS, STEPS_BETWEEN_LOOKS = 0.87, (1, 2, 3), 10
# Tuning aims higher, because the validation images are a little easier than the test images.
TUNING_TARGET = 0.878
GRIDS = {
    "Adam": {"rate": (3e-3, 5e-3, 8e-3), "steps": (600, 800, 1000, 1300)},
    "diagonal Fisher": {"rate": (0.003, 0.008), "steps": (1300, 2000)},
    "Kronecker": {"rate": (0.04, 0.07), "steps": (180, 230, 290)},
    "Kronecker, blocks": {"rate": (0.04, 0.07), "steps": (260, 330, 420)},
}


def transformation(method, rate, steps):
    import optax

    from nnxfit import lr_schedule
    from nnxfit.optim import diagonal_fisher, kronecker_fisher, precondition

    schedule = lr_schedule(rate, steps, epochs=1, warmup=0.05)
    if method == "Adam":
        return optax.adam(schedule)
    first = {
        "diagonal Fisher": precondition(diagonal_fisher()),
        "Kronecker": precondition(kronecker_fisher(invert_every=5)),
        "Kronecker, blocks": precondition(kronecker_fisher(block_size=200, invert_every=5), sample_every=4),
    }[method]
    return optax.chain(first, optax.sgd(schedule, momentum=0.7, nesterov=True))


def attempt(method, rate, steps, seed, tuning=False):
    """The steps to the target, the seconds in them, the seconds of compiling, and the best accuracy."""
    from flax import nnx

    import nnxfit

    (images, labels), test = WORKLOADS["mlp"].load()
    scored, target = ((images[50_000:], labels[50_000:]), TUNING_TARGET) if tuning else (test, TARGET)
    looks = nnxfit.Period(steps=steps // 20 if tuning else STEPS_BETWEEN_LOOKS)
    try:
        run = nnxfit.fit(
            nnxfit.models.MLP((784, 256, 128, 10), rngs=nnx.Rngs(seed)),
            nnxfit.data.Batches((images[:50_000], labels[:50_000]), 128, drop_remainder=True),
            scored,
            transformation(method, rate, steps),
            until=nnxfit.Period(steps=steps),
            eval_freq=looks,
            callbacks=[nnxfit.Callback(lambda run: run.metrics["test/accuracy"] >= target and run.stop(), every=looks)],
            seed=seed,
            ckpt_dir=None,
            log_dir=None,
            progress=False,
        )
    except FloatingPointError:
        return math.inf, math.inf, math.inf, 0.0
    if run.best.value < target:
        return math.inf, math.inf, run.timing["compiling"], run.best.value
    return (
        run.step,
        run.timing["stepping"] + run.timing.get("waiting for data", 0),
        run.timing["compiling"],
        run.best.value,
    )


def main():
    print_header("method", "rate, decay", "steps", "seconds stepping", "seconds compiling")
    for method, grid in GRIDS.items():
        tried = {
            setting: attempt(method, *setting, seed=0, tuning=True) for setting in itertools.product(*grid.values())
        }
        print(method, tried, file=sys.stderr)
        rate, steps = min(tried, key=lambda setting: (tried[setting][0], -tried[setting][3]))
        counts, stepping, compiling, _ = zip(
            *(in_new_process(attempt, method, rate, steps, seed) for seed in SEEDS), strict=True
        )
        shown = ", ".join(f"{count:,}" if count < math.inf else "not reached" for count in counts)
        medians = (f"{statistics.median(seconds):.2f}" for seconds in (stepping, compiling))
        print_row(method, f"{rate:g}, {steps}", shown, *medians)


if __name__ == "__main__":
    main()
