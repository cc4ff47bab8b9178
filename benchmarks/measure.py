"""Times one contender on one workload, in this process, and writes the result as JSON."""

import importlib
import itertools
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import WORKLOADS, load

WARM_EPOCHS = 4


def in_new_process(script, *arguments, python=sys.executable, env=None):
    """Runs `script(*arguments, result file)` in an empty folder, with its output in a log file."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+") as output:
        command = [python, os.path.abspath(script), *map(json.dumps, arguments), "result.json"]
        done = subprocess.run(command, cwd=folder, stdout=output, stderr=output, env=os.environ | (env or {}))
        if done.returncode:
            output.seek(0)
            raise RuntimeError(f"{command} failed:\n{output.read()[-3000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def serve(function):
    """The other side of `in_new_process`."""
    *arguments, result = sys.argv[1:]
    Path(result).write_text(json.dumps(function(*map(json.loads, arguments))))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(module, options, name, warm):
    """The clock starts with libraries and data loaded and the model built, where a call of `fit` would."""
    contender, workload = importlib.import_module(f"contenders.{module}"), WORKLOADS[name]
    train, test = load(workload)
    if warm:
        workload = workload._replace(epochs=max(workload.epochs, WARM_EPOCHS))
    ticks = []
    before = time.perf_counter()
    model = contender.build(name)
    start = time.perf_counter()
    accuracy = contender.train(
        model, workload, train, None if warm else test, lambda: ticks.append(time.perf_counter()), **options
    )
    result = {"seconds": time.perf_counter() - start, "building": start - before, "megabytes": peak_megabytes()}
    if warm:
        accuracy = float(np.mean(np.argmax(model(test[0]), -1) == test[1]))
        steps = math.ceil(workload.train_examples / workload.batch_size)
        result["seconds"] = float(np.median([b - a for a, b in itertools.pairwise(ticks)])) / steps
    if accuracy < workload.least_accuracy:
        raise RuntimeError(f"{module} has not learned {name}: its accuracy is {accuracy:.3f}.")
    return result | {"accuracy": accuracy}


if __name__ == "__main__":
    serve(measure)
