"""Hyperparameters, from whatever holds them to plain data."""

import argparse
import dataclasses
import enum
import math
import os
import types
from collections.abc import Mapping
from typing import Any

from nnxfit._base.checks import brief
from nnxfit._base.text import unique
from nnxfit._types import Json

MAX_DEPTH = 32
MAX_VALUES = 10_000
MAX_TEXT = 100_000


def plain(hparams: object) -> dict[str, Json]:
    """Nested JSON data. What JSON cannot hold becomes text."""
    # The `nnxfit` command imports this module, and must not wait for JAX.
    import jax
    import numpy as np

    from nnxfit._base.graph import is_key

    budget = MAX_VALUES

    def convert(value: Any, depth: int) -> Json:
        nonlocal budget
        budget -= 1
        if depth > MAX_DEPTH:
            raise ValueError(f"hparams may be nested at most {MAX_DEPTH} deep. Does one contain itself?")
        if isinstance(value, jax.Array) and is_key(value):
            value = jax.random.key_data(value)
        is_array = hasattr(value, "__array__") and not isinstance(value, type)
        if budget < 0 or (is_array and math.prod(np.shape(value)) > budget):
            raise ValueError(f"hparams may hold at most {MAX_VALUES:,} values. Leave data and weights out of them.")
        if (fields := _fields(value)) is not None:
            return _with_text_keys({key: convert(item, depth + 1) for key, item in fields.items()})
        if isinstance(value, list | tuple | set | frozenset):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return [convert(item, depth + 1) for item in items]
        if isinstance(value, np.float32 | np.float16):
            return convert(float(str(value)), depth)  # 0.1, and not 0.10000000149
        if is_array and not isinstance(value, np.generic):
            array = np.asarray(value)
            return convert(list(array) if array.ndim else array[()], depth + 1)
        return _scalar(value.item() if is_array else value)

    if hparams is None:
        return {}
    if _fields(hparams) is None:
        raise TypeError(f"hparams must be a dict, a dataclass or a namespace, got {brief(hparams)}.")
    return convert(hparams, 0)


def flat(hparams: Mapping[str, Json]) -> dict[str, Json]:
    """One level, with dotted names."""
    result: dict[str, Json] = {}
    for key, value in hparams.items():
        inner = flat(value) if isinstance(value, dict) and value else None
        for name, item in ({f"{key}.{k}": v for k, v in inner.items()} if inner else {key: value}).items():
            result[unique(name, result)] = item
    return result


def _fields(value: object) -> Mapping[Any, object] | None:
    if isinstance(value, type):
        return None
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    # Named tuples, ml_collections and pydantic.
    method = next((name for name in ("_asdict", "to_dict", "model_dump") if hasattr(value, name)), None)
    return getattr(value, method)() if method else None


def _scalar(value: object) -> str | float | None:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(getattr(value, "__name__", value))
    if len(text) > MAX_TEXT:
        raise ValueError(f"A text in hparams may have at most {MAX_TEXT:,} characters, got {len(text):,}.")
    return text.encode(errors="backslashreplace").decode()


def _with_text_keys(fields: dict[object, Json]) -> dict[str, Json]:
    result: dict[str, Json] = {}
    for key, value in fields.items():
        result[unique(str(_scalar(key)), result)] = value
    return result
