"""Memory against the size of a model and its Adam state. Each measurement runs in a process of its own."""

import argparse
import gc
import tempfile

import jax
import numpy as np
import optax
from flax import nnx
from harness import in_new_process, peak_megabytes, print_header, print_row

import nnxfit
from nnxfit.models import MLP

DATA = (np.random.default_rng(0).random((32, 6), np.float32), np.arange(32, dtype=np.int32) % 3)
JOBS = ("plain loop", "fit", "callback", "saving", "resuming")


def build(width):
    return MLP((6, *[width] * 9, 3), rngs=nnx.Rngs(0))


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def plain_loop(model):
    graphdef, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)))

    def step(state, x, y):
        model, optimizer = nnx.merge(graphdef, state)
        optimizer.update(model, nnx.grad(lambda model: nnxfit.loss_fn(model(x), y)[0])(model))
        return nnx.state((model, optimizer))

    jitted = jax.jit(step, donate_argnums=0)
    for _ in range(4):
        state = jax.block_until_ready(jitted(state, *DATA))


def run(job, width):
    """The most bytes of live arrays that a callback has seen."""
    model, seen = build(width), [0]
    if job == "plain loop":
        plain_loop(model)
        return 0
    saves = job in ("saving", "resuming")
    look = nnxfit.Callback(lambda run: run.model and seen.append(live_bytes()), every=1)
    nnxfit.fit(
        model,
        DATA,
        DATA,
        optax.adam(1e-4),
        num_epochs=3 if job == "resuming" else 2,
        batch_size=16,
        callbacks=[look] if job == "callback" else [],
        ckpt_dir="checkpoints" if saves else None,
        log_dir=None,
        resume=saves,
        progress=False,
    )
    return max(seen)


def measure(job, width):
    gc.collect()
    gc.disable()
    live = run(job, width)
    return {"peak": peak_megabytes() * 2**20, "live": live, "left": live_bytes()}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--width", type=int, default=3536, help="3536 gives 100M parameters")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:  # "resuming" goes on from the checkpoints of "saving"
        found = {job: in_new_process(measure, job, args.width, folder=folder) for job in JOBS}
    params = nnx.state(nnx.eval_shape(lambda: build(args.width)), nnx.Param)
    state = 3 * 4 * sum(x.size for x in jax.tree.leaves(params))
    print(f"The model and its Adam state: {state / 2**20:,.0f} MiB")
    print_header("", "MiB", "ratio")
    rows = {
        "live arrays in a callback that reads `run.model`, against the state": (found["callback"]["live"], state),
        "peak resident memory, no saving, against a plain donated loop's": (
            max(found[job]["peak"] for job in ("fit", "callback")),
            found["plain loop"]["peak"],
        ),
        **{f"peak resident memory while {job}, against the state": (found[job]["peak"], state) for job in JOBS[-2:]},
        "live arrays after `fit`, with no garbage collection": (max(found[job]["left"] for job in JOBS[1:]), state),
    }
    for name, (size, against) in rows.items():
        print_row(name, f"{size / 2**20:,.0f}", f"{size / against:.2f}x")


if __name__ == "__main__":
    main()
