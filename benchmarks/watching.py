"""What `Watch` every 100 steps and a logger cost on the mlp job. Each measurement runs in a process of its own."""

import argparse
import json
import time
from functools import partial

from harness import in_new_process, interleaved, ratio, spread
from jobs import WORKLOADS

JOBS = ("plain", "watched")


class Lines:
    """A logger that writes each row to a file."""

    def log(self, row):
        with open("rows.jsonl", "a") as file:
            print(json.dumps(row), file=file)


def measure(name):
    from contenders import ours

    from nnxfit import Period, Watch

    job = WORKLOADS["mlp"]
    model = ours.build(job)
    train, test = job.load()
    extras = {"callbacks": [Watch(every=Period(steps=100))], "loggers": [Lines()]} if name == "watched" else {}
    start = time.perf_counter()
    metrics = ours.train(model, job, train, test, tick=lambda: None, **extras)
    return time.perf_counter() - start, metrics["test/loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--job", choices=JOBS, help="run only this one, in this process")
    options = parser.parse_args()
    if options.job:
        print(json.dumps(measure(options.job)))
        return
    results = interleaved(partial(in_new_process, measure), JOBS, options.repeats)
    times = {name: [seconds for seconds, _ in runs] for name, runs in results.items()}
    losses = {loss for runs in results.values() for _, loss in runs}
    for name, seconds in times.items():
        print(f"{name}: {spread(seconds)} s")
    same = "the same" if len(losses) == 1 else "a different"
    print(f"{ratio(times['watched'], times['plain'])}, with {same} final test loss")


if __name__ == "__main__":
    main()
