"""What every benchmark shares: a new process for each measurement, interleaved repeats, and Markdown tables."""

import importlib
import inspect
import os
import pickle
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def in_new_process(function, *arguments, python=sys.executable, env=None, folder=None, timeout=None):
    """Returns `function(*arguments)` from a process that works in `folder`, or in an empty one.

    Its output goes to a file, so that no terminal is timed, and is shown only if it fails.
    """
    module = Path(inspect.getfile(function)).stem if function.__module__ == "__main__" else function.__module__
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "output"), "w+") as output:
        message = Path(scratch, "message")
        message.write_bytes(pickle.dumps(arguments))
        done = subprocess.run(
            [python, os.path.abspath(__file__), module, function.__name__, message],
            cwd=folder or scratch,
            env=os.environ | (env or {}),
            stdout=output,
            stderr=output,
            timeout=timeout,
        )
        if done.returncode:
            output.seek(0)
            raise RuntimeError(f"{module}.{function.__name__}{arguments} failed:\n{output.read()[-3000:]}")
        return pickle.loads(message.read_bytes())


def answer(module, function, message):
    """The other side of `in_new_process`. The file `message` brings the arguments and takes the result back."""
    arguments = pickle.loads(Path(message).read_bytes())
    result = getattr(importlib.import_module(module), function)(*arguments)
    Path(message).write_bytes(pickle.dumps(result))


def interleaved(measure, cases, repeats):
    """Each case's results. The cases take turns, forwards and then backwards, so that a drift touches all alike."""
    results = {case: [] for case in cases}
    for repeat in range(repeats):
        for case in reversed(results) if repeat % 2 else results:
            results[case].append(measure(case))
            print(case, results[case][-1], file=sys.stderr, flush=True)
    return results


def timings(work, repeats):
    """The seconds of each call of `work`, in this process."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def spread(values):
    return f"{statistics.median(values):.4g} ({min(values):.4g}-{max(values):.4g})"


def ratio(values, baseline):
    return f"{statistics.median(values) / statistics.median(baseline):.2f}x"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


if __name__ == "__main__":
    answer(*sys.argv[1:])
