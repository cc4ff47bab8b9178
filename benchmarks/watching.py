"""What `Watch` every 100 steps and a logger cost on the mlp job. Each measurement runs in a process of its own."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = ("plain", "watched")


class Lines:
    """A logger that writes each row to a file."""

    def log(self, row):
        with open("rows.jsonl", "a") as file:
            print(json.dumps(row), file=file)


def seconds_of(job):
    import optax
    import orbax.checkpoint  # noqa: F401
    import tensorboardX  # noqa: F401
    from networks import build
    from workloads import LEARNING_RATE, WORKLOADS, load

    from nnxfit import Period, Watch, fit

    workload = WORKLOADS["mlp"]
    model, (train, test) = build("mlp"), load(workload)
    extras = {"callbacks": [Watch(every=Period(steps=100))], "loggers": [Lines()]} if job == "watched" else {}
    start = time.perf_counter()
    run = fit(
        model, train, test, optax.adam(LEARNING_RATE), num_epochs=workload.epochs, batch_size=workload.batch_size,
        **extras,
    )  # fmt: skip
    return time.perf_counter() - start, run.metrics["test/loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--job", choices=JOBS, help="run only this one, in this process")
    options = parser.parse_args()
    if options.job:
        print(json.dumps(seconds_of(options.job)))
        return
    seconds, losses = {job: [] for job in JOBS}, set()
    for repeat in range(options.repeats):
        for job in JOBS[:: -1 if repeat % 2 else 1]:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, Path(__file__).resolve(), "--job", job]
                spent, loss = json.loads(subprocess.check_output(command, cwd=folder).splitlines()[-1])
            seconds[job].append(spent)
            losses.add(loss)
    for job, each in seconds.items():
        print(f"{job}: {statistics.median(each):.2f} s ({min(each):.2f}-{max(each):.2f})")
    ratio = statistics.median(seconds["watched"]) / statistics.median(seconds["plain"])
    print(f"{ratio:.2f}x, with {'the same' if len(losses) == 1 else 'a different'} final test loss")


if __name__ == "__main__":
    main()
