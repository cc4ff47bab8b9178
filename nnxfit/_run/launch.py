"""How a run was started. Environment variables are never recorded, since they may hold secrets."""

import importlib.metadata
import platform
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from nnxfit._base import cluster
from nnxfit._types import Json

_LIBRARIES = ("nnxfit", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_SECRET_OPTION = re.compile(
    r"(.*[-_.])?(token|secret|password|passwd|(api|access|secret|private)[-_]?key)", re.IGNORECASE
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@]*@")
_LAUNCHES_KEPT = 20
_SECONDS_FOR_GIT = 5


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
