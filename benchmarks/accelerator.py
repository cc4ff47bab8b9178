"""Times a ResNet-50 and a GPT-2 on one accelerator, in bfloat16 and on made-up data, and prints a Markdown table.

With --compile it needs no accelerator: it compiles steps for an H100, and prints what the programs hold and do.
"""

import argparse
import gc
import importlib.util
import os
import subprocess
import sys
import time
import traceback

from contenders import Contender, measure
from harness import in_new_process, print_header, print_row
from jobs import ACCELERATOR, ACCELERATOR_TINY

SECONDS = 590
CONTENDERS = {
    "bare JAX": Contender("bare"),
    "fit": Contender("ours"),
    "fit, compute_dtype": Contender("ours", options={"compute_dtype": "bfloat16"}, build_options={"dtype": None}),
    "nnx.jit loop": Contender("nnx_loop"),
    "PyTorch, eager": Contender("torch_loop"),
    "PyTorch, compiled": Contender("torch_loop", options={"compiled": True}),
}


def device_name(contender):
    """Imports only the contender's own library, since JAX would take the device's memory from PyTorch."""
    if contender.uses_torch:
        import torch

        return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    import jax

    return jax.devices()[0].device_kind


def measure_all(contender, jobs):
    """The results of the jobs that work, and the errors of the others."""
    results, errors = {}, ""
    for name, job in jobs.items():
        try:
            results[name] = measure(contender, job) | {"device": device_name(contender)}
        except Exception:
            errors += traceback.format_exc()
        gc.collect()
    return results, errors


def results_in_time(names, jobs):
    """The results by contender and job that are there after `SECONDS`."""
    deadline = time.monotonic() + SECONDS
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    results = {name: {} for name in names}
    for name in names:
        try:
            left = deadline - time.monotonic()
            results[name], errors = in_new_process(measure_all, CONTENDERS[name], jobs, env=env, timeout=left)
        except subprocess.TimeoutExpired:
            print(f"Stopped after {SECONDS} s in all.")
            break
        except RuntimeError as crash:
            errors = str(crash)
        print(errors, end="", file=sys.stderr)
    return results


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--tiny", action="store_true", help="sizes that only show that the benchmark works")
    flags.add_argument("--skip", nargs="+", default=[], choices=CONTENDERS)
    models = [*ACCELERATOR, "gpt-remat", "llama"]
    flags.add_argument("--compile", nargs="*", choices=models, help="compile these models, or all")
    args = flags.parse_args()
    if args.compile is not None:
        import compiled  # it imports JAX, which PyTorch's processes must not

        sys.exit(not compiled.report(args.compile))
    jobs = ACCELERATOR_TINY if args.tiny else ACCELERATOR
    names = [name for name in CONTENDERS if name not in args.skip]
    if importlib.util.find_spec("torch") is None:
        print("The PyTorch contenders are skipped: torch is not installed.")
        names = [name for name in names if not CONTENDERS[name].uses_torch]

    results = results_in_time(names, jobs)
    print_header("model", "contender", "device", "ms a step", "against bare JAX", "last loss")
    for job in jobs:
        base = results.get("bare JAX", {}).get(job)
        for name in names:
            if result := results[name].get(job):
                ratio = f"{result['ms a step'] / base['ms a step']:.2f}x" if base else ""
                print_row(job, name, result["device"], f"{result['ms a step']:.2f}", ratio, f"{result['loss']:.3f}")
            else:
                print_row(job, name, "no result", "", "", "")
    sys.exit(any(len(each) < len(jobs) for each in results.values()))


if __name__ == "__main__":
    main()
