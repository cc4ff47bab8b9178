"""Files that are whole or absent, and JSON read within limits."""

import json
import math
import os
import re
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

from nnxfit._base.types import Json

MAX_JSON_BYTES = 64 * 2**20
MAX_HISTORY_BYTES = 2**30

PathLike = str | os.PathLike[str]
Row = dict[str, Json]

DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
_IN_STRICT_JSON = {"NaN": "null", "Infinity": "1e999"}
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|NaN|Infinity')


class DamagedError(ValueError):
    """A file is truncated or corrupt."""


def local_path(name: str, value: PathLike) -> Path:
    """An absolute path, which stays valid in a background thread and after `os.chdir`."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got a {type(value).__name__}.")
    if "://" in str(value):
        raise ValueError(f"{name} must be a local or mounted path, got {value!r}. Mount the bucket first.")
    return Path(os.path.abspath(Path(value).expanduser()))


def require_writable(folder: Path, advice: str) -> None:
    """Makes the folder if it is missing, and tries a write in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise NotADirectoryError(f"Cannot write under {folder} (it is a file). {advice}") from None
    except OSError as error:
        raise type(error)(f"Cannot write under {folder} ({error.strerror}). {advice}") from error


def draft_beside(path: Path) -> Path:
    """A new hidden name, for something that may be deleted if its writer dies."""
    return path.with_name(f".{uuid.uuid4().hex}.partial")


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
    draft = draft_beside(path)
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def format_json(content: dict[str, Json], name: str, indent: int | None = None) -> str:
    """The text of the file `name`, if `read_json` would accept it."""
    try:
        text = json.dumps(content, indent=indent)
        json.loads(text)
    except RecursionError:
        raise ValueError(f"Cannot write {name}: its content is nested too deeply to be read back.") from None
    return _within(MAX_JSON_BYTES, text, name)


def read_json(path: Path) -> dict[str, Json]:
    return _parse(_read(path, MAX_JSON_BYTES), path)


def format_rows(rows: Iterable[Row]) -> str:
    """Rows as lines of strict JSON, with NaN as null and infinity as 1e999."""
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if any(constant in text for constant in _IN_STRICT_JSON):
        text = _STRING_OR_CONSTANT.sub(lambda found: _IN_STRICT_JSON.get(found[0], found[0]), text)
    return _within(MAX_HISTORY_BYTES, text, "the history")


def read_rows(path: Path) -> list[Row]:
    # What follows the last newline is a row that a live or killed run has not finished writing.
    *lines, _ = _read(path, MAX_HISTORY_BYTES).split(b"\n")
    rows = (_parse(line, path) for line in lines if line.strip())
    return [{name: _with_nan(value) for name, value in row.items()} for row in rows]


def _with_nan(value: Json) -> Json:
    if isinstance(value, list):
        return [_with_nan(item) for item in value]
    return math.nan if value is None else value


def _within(limit: int, text: str, name: str) -> str:
    if len(text) > limit:  # json.dumps writes ASCII, so characters are bytes
        raise ValueError(
            f"Cannot write {name}: it would have {len(text):,} bytes, past the limit of {limit:,} that is read back. "
            "Keep large data out of logged rows and out of the states of callbacks and loaders."
        )
    return text


def _read(path: Path, limit: int) -> bytes:
    if (size := path.stat().st_size) > limit:
        raise DamagedError(f"{path} has {size:,} bytes, past the limit of {limit:,}.")
    return path.read_bytes()


def _parse(content: bytes, path: Path) -> dict[str, Json]:
    try:
        value = json.loads(content)
    except RecursionError:
        raise DamagedError(f"{path} is nested too deeply to be a file of nnxfit's.") from None
    except ValueError as error:
        raise DamagedError(f"{path} is truncated or is not JSON ({error}).") from None
    if not isinstance(value, dict):
        raise DamagedError(f"{path} should hold a JSON object, and holds a {type(value).__name__}.")
    return value
