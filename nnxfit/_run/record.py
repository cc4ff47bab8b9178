"""What a run records about itself: what must stay the same when it resumes, and how it was launched.

Environment variables are never recorded, since they may hold secrets.
"""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import numpy as np
import optax

from nnxfit._base import cluster, devices, text
from nnxfit._base.cluster import warn
from nnxfit._base.graph import Graph, name_of
from nnxfit._compat.optax_parts import anatomy
from nnxfit._job.job import INFERRED, Job
from nnxfit._run.plan import Plan
from nnxfit._run.settings import Settings
from nnxfit._steps.complete import named_optimizers
from nnxfit._types import Json, Optimizers

_LATER = "from step "  # in hparams.json, the start of a key that holds what a resume changed
_LIBRARIES = ("nnxfit", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_SECRET_OPTION = re.compile(
    r"(.*[-_.])?(token|secret|password|passwd|(api|access|secret|private)[-_]?key)", re.IGNORECASE
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@]*@")
_LAUNCHES_KEPT = 20
_SECONDS_FOR_GIT = 5


def identity_of(plan: Plan, settings: Settings) -> dict[str, Json]:
    """The settings that a resume compares, beside the shapes of the model and the optimizer."""
    best, source = settings.best, plan.training.source
    dtype = "bfloat16" if settings.bfloat16 else "float32"
    return {
        "run": {"seed": settings.seed, "metric of the best model": best.metric, "mode of the best model": best.mode},
        "task": _task(plan.job),
        "data": source.describe(),
        "shares": source.shares,
        "optimizer": [
            part for each in named_optimizers(plan.optimizer).values() for part in anatomy(each.tx).describe()
        ],
        "injected": injected_values(plan.optimizer),
        "optax": optax.__version__,
        "devices": [jax.__version__, jax.default_backend(), jax.device_count()],
        "engine": "nnx.jit" if settings.why_plain else "auto",
        "rounding": _rounding() | {"number of microbatches": str(settings.microbatches), "compute_dtype": dtype},
    }


def _task(job: Job) -> dict[str, Json]:
    """Records hold these keys, so they must never change."""
    if (task := job.task) is None:
        return {"origin": job.origin}
    found = {"origin": job.origin, "kind": task.kind, "outputs": task.outputs, "shift": task.shift}
    return found | ({"ignore": task.ignore} if job.origin != INFERRED else {})


def _changes_of_task(there: Json, here: Json) -> list[str]:
    """An inferred "other" says only that no classes were found."""
    if any(each.get("kind") == "other" and each["origin"] == INFERRED for each in (there, here)):
        return []
    keys = [key for key in here if key != "origin" and there.get(key, here[key]) != here[key]]
    return [f"the task's {key} was {there[key]!r} and is {here[key]!r}" for key in keys]


def _rounding() -> dict[str, str]:
    """Other settings that change the rounding errors of a step."""
    flags = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if re.search("determin|autotune", flag)]
    return {
        "device kind": ", ".join(sorted({device.device_kind for device in jax.devices()})),
        "determinism in XLA_FLAGS": " ".join(sorted(flags)) or "not set",
        "jax_default_matmul_precision": str(jax.config.jax_default_matmul_precision),
    }


def changes_of_rounding(there: Json, here: Json) -> list[str]:
    was, now = ([*each["devices"], each.get("engine", "auto")] for each in (there, here))
    found = [] if was == now else [f"JAX version, backend, device count and engine were {was} and are {now}"]
    earlier = there.get("rounding", {})  # format 1 has none
    changed = {name: value for name, value in here["rounding"].items() if earlier.get(name, value) != value}
    return found + [f"{name} was {earlier[name]} and is {value}" for name, value in changed.items()]


def injected_values(optimizer: Optimizers) -> dict[str, float]:
    """The constants of `optax.inject_hyperparams`. They lie in the optimizer's state, which a resume overwrites."""
    graph, found = Graph(optimizer), {}
    scheduled = {name_of(path).replace("hyperparams_states", "hyperparams").rpartition("/")[0] for path in graph.paths}
    for path, array in zip(graph.paths, graph.arrays, strict=True):
        if path[-2:-1] == ("hyperparams",) and np.ndim(array) == 0 and name_of(path) not in scheduled:
            found[name_of(path)] = float(devices.to_host([array])[0])
    return found


def changes_of_job(there: Json, here: Json) -> list[str]:
    groups = ["run", "data"] if there["shares"] == here["shares"] else ["run"]
    return _changes_of_task(there.get("task", {}), here["task"]) + [
        f"the {name} was {there[group][name]} and is {value}"
        for group in groups
        for name, value in here[group].items()
        if there[group].get(name, value) != value
    ]


def changes_of_optimizer(there: Json, here: Json) -> list[str]:
    # Another release of optax may name the same parts differently.
    if there["optax"] != here["optax"] or there["optimizer"] == here["optimizer"]:
        return []
    was, now = ([p for p in a["optimizer"] if p not in b["optimizer"]] for a, b in ((there, here), (here, there)))
    return [f"the optimizer had {text.some(was) or 'other parts'} and has {text.some(now) or 'other parts'}"]


def true_hparams(label: dict[str, Json], given: Mapping[str, Json], step: int, *, has_ended: bool) -> dict[str, Json]:
    """The hparams that a resumed run is labelled with: its first ones, and what was changed at which step."""
    in_force = {key: value for key, value in label.items() if not key.startswith(_LATER)}
    for key, later in label.items():
        in_force |= later if key.startswith(_LATER) and isinstance(later, dict) else {}
    if not (changed := {key: value for key, value in given.items() if key not in in_force or in_force[key] != value}):
        return label
    listed = text.some(f"{key} was {in_force.get(key)!r} and is {value!r}" for key, value in changed.items())
    if has_ended:
        warn(f"The run has ended, so nothing is trained with the new hparams, and it keeps its own: {listed}.")
        return label
    warn(f"The hparams have changed: {listed}. The run keeps its first ones, and notes the new ones from step {step}.")
    return label | {f"{_LATER}{step}": label.get(f"{_LATER}{step}", {}) | changed}


def with_this_launch(earlier: list[dict[str, Json]], step: int) -> list[dict[str, Json]]:
    """Adds this launch if it differs from the last. The first one always stays. Only process 0 writes the record."""
    if not cluster.leads():
        return earlier
    kinds = Counter(device.device_kind for device in jax.devices())
    launch = {
        "step": step,
        "command": _without_secrets(sys.orig_argv or sys.argv),
        **_git(),
        "versions": _versions(),
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "processes": jax.process_count(),
    }
    if earlier and isinstance(earlier[-1], dict) and earlier[-1] | {"step": step} == launch:
        return earlier
    return [*earlier[:1], *earlier[1:][2 - _LAUNCHES_KEPT :], launch]


def _without_secrets(arguments: list[str]) -> list[str]:
    shown = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        option, equals, _ = argument.partition("=")
        if before.startswith("-") and "=" not in before and _SECRET_OPTION.fullmatch(before):
            shown.append("***")
        elif equals and _SECRET_OPTION.fullmatch(option):
            shown.append(f"{option}=***")
        else:
            shown.append(_PASSWORD_IN_URL.sub("***@", argument))
    return shown


def _git() -> dict[str, Json]:
    """The git state of the script's repository, or else of the working directory. Untracked files do not count."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_installed = script is not None and (Path(script).is_relative_to(sys.prefix) or "site-packages" in script)
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    for folder in (Path(script).parent, None) if script and not is_installed else (None,):
        with suppress(OSError, subprocess.SubprocessError):
            output = subprocess.run(
                command, cwd=folder, capture_output=True, check=True, timeout=_SECONDS_FOR_GIT
            ).stdout
            if commit := re.search(rb"^# branch\.oid ([0-9a-f]+)$", output, re.MULTILINE):
                return {"commit": commit[1].decode(), "dirty": bool(re.search(rb"^[^#]", output, re.MULTILINE))}
    return {"commit": None, "dirty": None}


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
