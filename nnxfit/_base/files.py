"""Files that are whole or absent, and JSON read within limits."""

import json
import math
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 64 * 2**20
MAX_HISTORY_BYTES = 2**30

PathLike = str | os.PathLike[str]
Row = dict[str, Any]


class DamagedError(ValueError):
    """A file is truncated or corrupt."""


def local_path(name: str, value: PathLike) -> Path:
    """An absolute path, which stays valid in a background thread and after `os.chdir`."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got a {type(value).__name__}.")
    if "://" in str(value):
        raise ValueError(f"{name} must be a local or mounted path, got {value!r}. Mount the bucket first.")
    return Path(os.path.abspath(Path(value).expanduser()))


def sync(path: Path) -> None:
    """Forces a file or a folder's listing to disk."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    return _parse(_read(path, MAX_JSON_BYTES), path)


def format_rows(rows: Iterable[Row]) -> str:
    """Rows as JSON lines. JSON has no NaN or infinity, so those become null."""
    return "".join(json.dumps({k: _finite(v) for k, v in row.items()}) + "\n" for row in rows)


def read_rows(path: Path) -> list[Row]:
    # What follows the last newline is a row that a live or killed run has not finished writing.
    *lines, _ = _read(path, MAX_HISTORY_BYTES).split(b"\n")
    rows = (_parse(line, path) for line in lines if line.strip())
    return [{k: math.nan if v is None else v for k, v in row.items()} for row in rows]


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _read(path: Path, limit: int) -> bytes:
    if (size := path.stat().st_size) > limit:
        raise DamagedError(f"{path} has {size:,} bytes, past the limit of {limit:,}.")
    return path.read_bytes()


def _parse(content: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except RecursionError:
        raise DamagedError(f"{path} is nested too deeply to be a file of nnxfit's.") from None
    except ValueError as error:
        raise DamagedError(f"{path} is truncated or is not JSON ({error}).") from None
    if not isinstance(value, dict):
        raise DamagedError(f"{path} should hold a JSON object, and holds a {type(value).__name__}.")
    return value
