"""The ways to do a job, and the clock that times them all.

Each module has `build(job)` and `train(model, job, data, test, tick, **options)`, which returns metrics under the
names that `fit` gives them. `test` is None if nothing is to be scored. A contender whose steps are timed calls
`tick()` when it is about to take its first batch, and again when the device has ended each epoch.
"""

import functools
import importlib
import statistics
import sys
import time
from dataclasses import dataclass, field

import numpy as np
from harness import in_new_process, interleaved, peak_megabytes, print_header, print_row, ratio, spread


@dataclass(frozen=True, eq=False)
class Contender:
    module: str
    options: dict = field(default_factory=dict, kw_only=True)  # for `train`
    build_options: dict = field(default_factory=dict, kw_only=True, repr=False)
    env: dict = field(default_factory=dict, kw_only=True, repr=False)

    @property
    def uses_torch(self):
        return self.module in ("torch_loop", "lightning_trainer")


def measure(contender, job):
    """Times a job in this process. The clock starts with libraries and data loaded and the model built."""
    module = importlib.import_module(f"contenders.{contender.module}")
    data, test = job.load()
    ticks = []

    def tick():
        ticks.append(time.perf_counter())

    before = time.perf_counter()
    model = module.build(job, **contender.build_options)
    start = time.perf_counter()
    metrics = module.train(model, job, data, test if job.evaluates else None, tick, **contender.options)
    result = {"seconds": time.perf_counter() - start, "building": start - before, "megabytes": peak_megabytes()}

    if len(ticks) > 2:
        first, *warm = np.diff(ticks).tolist()
        result["first epoch, s"] = first
        result["ms a step"] = 1e3 * statistics.median(warm) / job.steps_per_epoch
    if "train/loss" in metrics:
        result["loss"] = float(metrics["train/loss"])
    if job.least_accuracy is not None:
        accuracy = metrics["test/accuracy"] if job.evaluates else np.mean(np.argmax(model(test[0]), -1) == test[1])
        if accuracy < job.least_accuracy:
            raise RuntimeError(f"{contender} has not learned: its accuracy is {accuracy:.3f}.")
        result["accuracy"] = float(accuracy)
    return result


def compare(rows, jobs, repeats, torch_python, takes_part=lambda contender, job: True):
    """The results by job's name and contender. `rows` gives the contenders of each row of a table."""

    def in_its_own_process(job, contender):
        python = torch_python if contender.uses_torch else sys.executable
        return in_new_process(measure, contender, job, python=python, env=contender.env)

    results = {}
    for name, job in jobs.items():
        print(name, file=sys.stderr)
        contenders = [each for row in rows.values() for each in row if takes_part(each, job)]
        results[name] = interleaved(functools.partial(in_its_own_process, job), contenders, repeats)
    return results


def print_comparison(rows, results, figure):
    """Prints one figure of the results, and the first row's over each other row's.

    A row of several contenders counts with its best on each job.
    """
    first = next(iter(rows))

    def best(row, job):
        runs = [results[job][each] for each in rows.get(row, ()) if each in results[job]]
        return min(([run[figure] for run in each] for each in runs), key=statistics.median, default=None)

    def cell(row, job):
        values, ours = best(row, job), best(first, job)
        if values and ours and row != first:
            return f"{spread(values)} **{ratio(ours, values)}**"
        return spread(values) if values else ""

    print_header(figure, *results)
    for row in rows:
        print_row(row, *(cell(row, job) for job in results))
