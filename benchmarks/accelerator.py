"""Times a ResNet-50 and a GPT-2 on one accelerator, in bfloat16 and on made-up data, and prints a Markdown table."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from large.jobs import JOBS

SECONDS = 590
BASELINE = "bare JAX"
# Each library gets a process of its own, since JAX keeps the device's memory.
CONTENDERS = {
    "with_jax": [BASELINE, "fit", "fit, compute_dtype", "nnx.jit loop"],
    "with_torch": ["PyTorch, eager", "PyTorch, compiled"],
}


def measure(module, names, size, deadline):
    """The results that the process has printed by the deadline."""
    command = [sys.executable, "-m", f"large.{module}", size, *names]
    options = {"cwd": Path(__file__).parent, "env": {"CUDA_VISIBLE_DEVICES": "0"} | dict(os.environ)}
    try:
        output = subprocess.run(command, stdout=subprocess.PIPE, timeout=deadline - time.monotonic(), **options).stdout
    except subprocess.TimeoutExpired as stopped:
        print(f"Stopped after {SECONDS} s in all.")
        output = stopped.stdout or b""
    return [json.loads(line) for line in output.splitlines() if line.startswith(b'{"job"')]


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--tiny", action="store_true", help="sizes that only show that the benchmark works")
    flags.add_argument("--skip", nargs="+", default=[], choices=[n for each in CONTENDERS.values() for n in each])
    args = flags.parse_args()
    deadline, contenders = time.monotonic() + SECONDS, dict(CONTENDERS)
    if importlib.util.find_spec("torch") is None:
        print("The PyTorch contenders are skipped: torch is not installed.")
        del contenders["with_torch"]

    wanted, results = [], {}
    for module, names in contenders.items():
        wanted += (names := [name for name in names if name not in args.skip])
        for result in measure(module, names, "tiny" if args.tiny else "full", deadline) if names else ():
            results[result["job"], result["name"]] = result
    print("| model | contender | device | ms a step | against bare JAX | last loss |\n" + "| --- " * 6 + "|")
    for job in JOBS:
        for name in wanted:
            if (result := results.get((job, name))) is None:
                print(f"| {job} | {name} | no result | | | |")
                continue
            seconds, base = result["seconds"], results.get((job, BASELINE))
            ratio = f"{seconds / base['seconds']:.2f}x" if base else ""
            print(f"| {job} | {name} | {result['device']} | {1e3 * seconds:.2f} | {ratio} | {result['loss']:.3f} |")
    sys.exit(len(results) < len(JOBS) * len(wanted))


if __name__ == "__main__":
    main()
