"""Times ResNets, GPTs and LoRA on a CPU, against a plain `nnx.jit` loop and PyTorch, and prints Markdown tables."""

import argparse
import importlib
import statistics
import sys
import time
from collections import defaultdict

import numpy as np
from measure import in_new_process, serve
from real.jobs import JOBS, made_up

CONTENDERS = {
    "nnxfit": ("with_jax", "with_fit"),
    "nnx.jit loop": ("with_jax", "with_loop"),
    "PyTorch": ("with_torch", "with_loop"),
}


def measure(contender, name):
    """The milliseconds of a warm step and the seconds of the first epoch. The clock starts with the model built."""
    (module, function), job, ticks = CONTENDERS[contender], JOBS[name], []
    train = getattr(importlib.import_module(f"real.{module}"), function)
    train(job, made_up(job), lambda *_: ticks.append(time.perf_counter()))
    first, *warm = np.diff(ticks).tolist()
    return 1e3 * statistics.median(warm) / job.steps, first


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    flags.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--torch-python", default=sys.executable, help="if PyTorch is in another environment")
    args, results = flags.parse_args(), defaultdict(list)
    for job in args.jobs:
        for _ in range(args.repeats):
            for contender in args.contenders:
                python = args.torch_python if contender == "PyTorch" else sys.executable
                results[contender, job].append(in_new_process(__file__, contender, job, python=python))
                print(job, contender, results[contender, job][-1], file=sys.stderr, flush=True)

    for column, (title, baseline) in enumerate({"ms a step": "PyTorch", "first epoch, s": "nnx.jit loop"}.items()):
        print(f"\n| {title} | " + " | ".join(args.jobs) + " |\n" + "| --- " * (len(args.jobs) + 1) + "|")
        for contender in args.contenders:
            cells = []
            for job in args.jobs:
                times, base = ([each[column] for each in results[name, job]] for name in (contender, baseline))
                cells.append(f"{statistics.median(times):.4g} ({min(times):.4g}-{max(times):.4g})")
                if base and contender != baseline:
                    cells[-1] += f" **{statistics.median(times) / statistics.median(base):.2f}x**"
            print(f"| {contender} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    serve(measure) if sys.argv[-1] == "result.json" else main()
