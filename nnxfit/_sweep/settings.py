"""From a grid or a list to the hparams and the name of each run."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nnxfit._base import checks
from nnxfit._report import hparams
from nnxfit._types import Json

Setting = dict[str, Any]  # hparams as the user gave them

MAX_RUNS = 100_000
_READABLE_CHARACTERS = 60


def expand(
    settings: Mapping[str, Any] | Iterable[Mapping[str, Any]], seeds: Iterable[int] | None
) -> dict[str, Setting]:
    """Each run's hparams, by its name."""
    if isinstance(settings, Mapping):
        axes = [list(v) if isinstance(v, list | tuple | range | np.ndarray) else [v] for v in settings.values()]
        if (count := math.prod(map(len, axes))) > MAX_RUNS:
            raise ValueError(f"The grid has {count:,} settings, past the limit of {MAX_RUNS:,}.")
        settings = [dict(zip(settings, values, strict=True)) for values in itertools.product(*axes)]
    settings = list(settings)
    if not all(isinstance(each, Mapping) for each in settings):
        raise TypeError("settings must be a grid, such as {'lr': [0.01, 0.1]}, or a list of dicts.")
    if seeds is not None and (isinstance(seeds, int) or any("seed" in each for each in settings)):
        raise ValueError("Give the seeds once: as a list, such as seeds=range(3), or as 'seed' in the settings.")
    chosen = None if seeds is None else list(seeds)
    runs = [
        {**each, "seed": checks.seed(seed)}
        for each in settings
        for seed in ([each.get("seed", 0)] if chosen is None else chosen)
    ]
    if not runs:
        raise ValueError("The sweep has no runs: settings, one of its lists, or seeds is empty.")
    named: dict[str, Setting] = {}
    for run in runs:
        if named.setdefault(name := _name(run), run) is not run:
            raise ValueError(
                f"Two runs would both be {name}. Remove the repeat, or if the settings are functions or objects "
                "that print alike, sweep over names and look them up in build."
            )
    return named


def differences(settings: Iterable[Mapping[str, Any]]) -> list[dict[str, Json]]:
    """Each setting, flat, without the hparams that all share. A lone setting stays whole."""
    flat = [hparams.flat(hparams.plain(setting)) for setting in settings]
    names = {name for setting in flat for name in setting}
    varying = {name for name in names if len({repr(setting.get(name)) for setting in flat}) > 1} or names
    return [{name: value for name, value in setting.items() if name in varying} for setting in flat]


def _name(run: Setting) -> str:
    """Depends on the run's hparams alone, so that a grid can grow or be reordered."""
    flat = hparams.flat(hparams.plain(run))
    identity = json.dumps(flat, sort_keys=True)
    if " at 0x" in identity:
        raise ValueError(
            f"A setting prints with its memory address, so no later process could find its run: {identity:.200}. "
            "Sweep over names, and look the objects up in build."
        )
    readable = re.sub(r"[^A-Za-z0-9=,.+-]+", "_", ",".join(f"{key}={flat[key]}" for key in sorted(flat)))
    return f"{readable[:_READABLE_CHARACTERS].lstrip('.')}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
