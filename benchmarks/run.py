"""Times every installed contender on every workload, each in its own process, and prints Markdown tables."""

import argparse
import os
import platform
import subprocess
import sys

from contenders import Contender, compare, print_comparison
from jobs import WORKLOADS

# The bare loop gets the one trick that helps single calls on a CPU: glibc keeps the memory that XLA frees.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_TOP_PAD_": str(2**26)}
BARE = [Contender("bare", options={"scan": scan}, env=KEEP_FREED_MEMORY) for scan in (True, False)]
KERAS = [Contender("keras_jax", options={"steps_per_execution": steps}) for steps in (1, 50, 250)]
WHOLE_JOB = {
    "nnxfit": [Contender("ours")],
    "reference loop": [Contender("reference")],
    "Keras, default": KERAS[:1],
    "Keras, best": KERAS,
    "PyTorch loop": [Contender("torch_loop")],
    "Lightning": [Contender("lightning_trainer")],
    "bare JAX": BARE,
}
WARM_STEP = {
    "nnxfit": [Contender("ours")],
    "nnxfit, Python iterator": [Contender("ours", options={"iterator": True})],
    "nnxfit, one step a call": [Contender("ours", options={"steps_per_call": 1})],
    "bare JAX": BARE,
}
PEERS = {"keras_jax": "keras", "torch_loop": "torch", "lightning_trainer": "lightning"}
KERAS_MODELS = ("MLP", "CNN", "Transformer", "Deep")


def version(python, package):
    script = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.run([python, "-c", script], capture_output=True, text=True).stdout.strip()


def takes_part(contender, job):
    steps_per_execution = contender.options.get("steps_per_execution", 1)
    if contender.module == "keras_jax" and (job.model not in KERAS_MODELS or steps_per_execution > job.steps_per_epoch):
        return False
    # Inside a compiled loop, XLA's own convolutions take over a second a step (see rewrites.py).
    in_a_loop = contender.options.get("scan") or steps_per_execution > 1
    return not (in_a_loop and job.model == "CNN")


def main():
    modules = sorted({row[0].module for row in WHOLE_JOB.values()})
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    flags.add_argument("--contenders", nargs="+", choices=modules, default=modules)
    flags.add_argument("--tables", nargs="+", choices=["job", "warm"], default=["job", "warm"])
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--torch-python", default=sys.executable, help="another environment's Python for PyTorch")
    args = flags.parse_args()

    versions = {package: version(sys.executable, package) for package in ("jax", "flax", "keras")}
    versions |= {package: version(args.torch_python, package) for package in ("torch", "lightning")}
    installed = ", ".join(f"{package} {number}" for package, number in versions.items() if number)
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores, {installed}")
    print("median (least-most) of", args.repeats, "interleaved repeats")
    chosen = [module for module in args.contenders if versions[PEERS.get(module, "flax")]]

    def table(rows, jobs, figure):
        rows = {name: row for name, row in rows.items() if row[0].module in chosen}
        results = compare(rows, jobs, args.repeats, args.torch_python, takes_part)
        print_comparison(rows, results, figure)

    jobs = {name: WORKLOADS[name] for name in args.workloads}
    for kind in args.tables:
        if kind == "job":
            table(WHOLE_JOB, jobs, "seconds")
        else:
            warm = {name: job.for_warm_steps() for name, job in jobs.items()}
            table(WARM_STEP, warm, "ms a step")


if __name__ == "__main__":
    main()
