"""Says what share of a warm step is in XLA's matrix products and convolutions. Needs Linux.

It runs on one core, where operations cannot overlap, and reads a trace of `jax.profiler`.
"""

import argparse
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from harness import in_new_process, print_header, print_row
from jobs import REAL_MODELS

KINDS = {"dot": "matrix products", "convolution": "convolutions"}


def kinds_by_name(hlo):
    """The kind of each operation, or None. A fusion counts as the product or convolution in it."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))
    kinds = {}
    for name, line in re.findall(r"^\s*(?:ROOT )?%(\S+) = (.*)", hlo, re.MULTILINE):
        text = line + "".join(bodies[called] for called in re.findall(r"calls=%([^,\s]+)", line))
        kinds[name] = next((kind for kind in KINDS if f" {kind}(" in text), None)
    return kinds


def spans_by_name(trace):
    """Each operation's starts and ends. One that is handed to another thread has a second event, at its end."""
    events = defaultdict(list)
    for event in (event for plane in trace.planes for line in plane.lines for event in line.events):
        events[event.name].append((event.start_ns, event.end_ns))
    return {
        name: [
            (start, max(end, later))
            for (start, end), (later, _) in zip(sorted(spans), sorted(events.get(f"end: {name}", spans)), strict=True)
        ]
        for name, spans in events.items()
    }


def shares(job):
    """The time in each kind of operation, over the time from the second epoch's first operation to its last."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import jax
    import jax.extend
    from contenders import ours

    # The ticks come before the first epoch, and after each.
    actions = iter([lambda: None, lambda: jax.profiler.start_trace("trace"), jax.profiler.stop_trace])
    job = replace(job, epochs=2)
    ours.train(ours.build(job), job, job.load()[0], None, tick=lambda: next(actions)())

    modules = (module for each in jax.extend.backend.get_backend().live_executables() for module in each.hlo_modules())
    (step,) = (module for module in modules if "nnxfit_steps" in module.name)
    (path,) = Path("trace").rglob("*.xplane.pb")
    traced, spans = spans_by_name(jax.profiler.ProfileData.from_file(str(path))), defaultdict(list)
    for name, kind in kinds_by_name(step.to_string()).items():
        spans[kind] += traced.get(name, [])
    starts, ends = zip(*(span for each in spans.values() for span in each), strict=True)
    return [sum(end - start for start, end in spans[kind]) / (max(ends) - min(starts)) for kind in KINDS]


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--jobs", nargs="+", choices=REAL_MODELS, default=list(REAL_MODELS))
    args = flags.parse_args()
    print_header("share of a step", *KINDS.values())
    for name in args.jobs:
        print_row(name, *(f"{share:.0%}" for share in in_new_process(shares, REAL_MODELS[name])))


if __name__ == "__main__":
    main()
