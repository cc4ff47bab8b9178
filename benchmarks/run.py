"""Times every installed contender on every workload, each in its own process, and prints Markdown tables."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from measure import in_new_process
from workloads import WORKLOADS

OURS = "nnxfit"
# (name, module, options). A name that is listed twice counts with its best setting on each workload.
WHOLE_JOB = [
    (OURS, "ours", {}),
    ("reference loop", "reference", {}),
    ("Keras, default", "keras_jax", {}),
    ("Keras, best", "keras_jax", {"steps_per_execution": 50}),
    ("Keras, best", "keras_jax", {"steps_per_execution": 250}),
    ("PyTorch loop", "torch_loop", {}),
    ("Lightning", "lightning_trainer", {}),
    ("bare JAX", "bare", {"scan": True}),
    ("bare JAX", "bare", {"scan": False}),
]
WARM_STEP = [
    (OURS, "ours", {}),
    ("nnxfit, Python iterator", "ours", {"iterator": True}),
    ("nnxfit, one step a call", "ours", {"steps_per_call": 1}),
    ("bare JAX", "bare", {"scan": True}),
    ("bare JAX", "bare", {"scan": False}),
]
LIBRARIES = {
    "ours": ["jax", "flax"],
    "keras_jax": ["keras"],
    "torch_loop": ["torch"],
    "lightning_trainer": ["lightning"],
}
# The bare loop gets the one trick that helps single calls on a CPU: glibc keeps the memory that XLA frees.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_TOP_PAD_": str(2**26)}


def version(python, package):
    script = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.run([python, "-c", script], capture_output=True, text=True).stdout.strip()


def worth_timing(options, workload):
    """Inside a compiled loop, XLA's own convolutions take over a second a step (see operations.py)."""
    if options.get("steps_per_execution", 1) > 50 and workload not in ("linear", "mlp"):
        return False  # more than an epoch
    return workload != "cnn" or not (options.get("scan") or "steps_per_execution" in options)


def table(results, names, workloads, scale, unit, baseline):
    def best(name, workload):
        settings = [
            runs
            for (n, w, _), runs in results.items()
            if w == workload and n in (name, name.replace("best", "default"))
        ]
        return min(([run["seconds"] * scale for run in runs] for runs in settings), key=statistics.median, default=None)

    print(f"\n| {unit} | " + " | ".join(workloads) + " |\n" + "| --- " * (len(workloads) + 1) + "|")
    for name in names:
        cells = []
        for workload in workloads:
            times, base = best(name, workload), best(baseline, workload)
            ratio = (
                f" **{statistics.median(times) / statistics.median(base):.2f}x**"
                if times and base and name != baseline
                else ""
            )
            cells.append(f"{statistics.median(times):.3g} ({min(times):.3g}-{max(times):.3g}){ratio}" if times else "")
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    flags.add_argument("--contenders", nargs="+", choices=sorted({module for _, module, _ in WHOLE_JOB}))
    flags.add_argument("--tables", nargs="+", choices=["job", "warm"], default=["job", "warm"])
    flags.add_argument("--repeats", type=int, default=3)
    flags.add_argument("--torch-python", default=sys.executable, help="another environment's Python for PyTorch")
    args = flags.parse_args()
    pythons = defaultdict(lambda: sys.executable, torch_loop=args.torch_python, lightning_trainer=args.torch_python)
    versions = {
        package: version(pythons[module], package) for module, packages in LIBRARIES.items() for package in packages
    }
    print(
        f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores,",
        *(f"{k} {v}," for k, v in versions.items() if v),
    )
    print("median (least-most) of", args.repeats, "interleaved repeats")

    for kind in args.tables:
        entries = [
            entry
            for entry in (WARM_STEP if kind == "warm" else WHOLE_JOB)
            if all(versions[package] for package in LIBRARIES.get(entry[1], ()))
            and entry[1] in (args.contenders or [entry[1]])
        ]
        results = defaultdict(list)
        for workload in args.workloads:
            for _ in range(args.repeats):
                for name, module, options in (entry for entry in entries if worth_timing(entry[2], workload)):
                    variables = KEEP_FREED_MEMORY if module == "bare" else {}
                    script = Path(__file__).with_name("measure.py")
                    result = in_new_process(
                        script, module, options, workload, kind == "warm", python=pythons[module], env=variables
                    )
                    results[name, workload, str(options)].append(result)
                    print(
                        workload,
                        name,
                        options,
                        {k: round(v, 6) for k, v in result.items()},
                        file=sys.stderr,
                        flush=True,
                    )
        names = dict.fromkeys(name for name, _, _ in entries)
        table(
            results,
            names,
            args.workloads,
            *((1e3, "ms a step", "bare JAX") if kind == "warm" else (1, "seconds", OURS)),
        )


if __name__ == "__main__":
    main()
