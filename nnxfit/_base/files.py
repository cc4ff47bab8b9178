"""Writing files atomically, and reading JSON within size limits.

A `Path` that comes from `as_path` may be a `UPath` in a bucket, which has the same methods.
"""

import hashlib
import json
import math
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nnxfit._base import buckets, checks
from nnxfit._base.threads import in_parallel
from nnxfit._types import Json

VERSION = 2  # of the format of checkpoints and records
MAX_JSON_BYTES = 64 * 2**20
MAX_HISTORY_BYTES = 2**30

PathLike = str | os.PathLike[str]
Row = dict[str, Json]

_SCHEMES = {"s3": "s3fs", "gs": "gcsfs"}
DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
_IN_STRICT_JSON = {"NaN": "null", "Infinity": "1e999"}
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|NaN|Infinity')


class DamagedError(ValueError):
    """A file is truncated or corrupt."""


class NewerFormatError(ValueError):
    """A later release wrote this."""


def require_version(content: dict[str, Json], path: Path) -> None:
    version = content.get("format")
    if not isinstance(version, int) or version < 1:
        raise DamagedError(f"{path} is damaged: it names no format version.")
    if version > VERSION:
        raise NewerFormatError(
            f"{path} has format {version}, and this release reads up to format {VERSION}. Upgrade nnxfit."
        )


def local_path(name: str, value: PathLike) -> Path:
    """An absolute path, which stays valid in a background thread and after `os.chdir`."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got a {type(value).__name__}.")
    if "://" in str(value):
        raise ValueError(f"{name} must be a local or mounted path, got {value!r}.")
    return Path(os.path.abspath(Path(value).expanduser()))


def as_path(name: str, value: PathLike) -> Path:
    """As `local_path`, and a URL or a `UPath` may name a place in a bucket."""
    if not (url := re.match(r"(\w+):/(/?)", str(value))) or not (url[2] or url[1] in _SCHEMES):
        return local_path(name, value)
    if url[1] not in _SCHEMES or not url[2]:
        raise ValueError(
            f"{name} must be a local path, or a string that starts with s3:// or gs://, got {value!r}. pathlib.Path "
            "drops a slash from a URL."
        )
    upath = checks.import_extra("upath", extra="buckets")
    checks.import_extra(_SCHEMES[url[1]], extra="buckets")
    check_url(name, str(value))
    # Other processes write there too, so a remembered listing would be wrong.
    return upath.UPath(value, use_listings_cache=False)


def check_url(name: str, part: str) -> None:
    if re.search(r"::|\?|/\.\.?(/|$)", part):
        raise ValueError(f"In a bucket, {name} can hold no '::', '?' or '..', got {part!r}. Choose another name.")


def in_bucket(path: object) -> bool:
    return path is not None and not isinstance(path, Path)


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def names_in(folder: Path) -> list[str]:
    """The names in a folder, or none if it is not there."""
    return sorted(buckets.names_in(folder) if in_bucket(folder) else os.listdir(folder) if is_dir(folder) else ())


def files_under(folder: Path) -> set[str]:
    """The names of the files at any depth, below the folder."""
    if in_bucket(folder):
        return set(buckets.sizes_under(folder))
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _status(path: Path) -> os.stat_result:
    return buckets.status(path) if in_bucket(path) else path.stat()


def _mode(path: Path) -> int:
    """The path's `st_mode`, or 0 if it does not exist. Raises if a bucket's server is down.

    A UPath's own `is_file` and `is_dir` return False then, which would make a run start over.
    """
    try:
        return _status(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0
    except OSError:
        if in_bucket(path):
            raise
        return 0


def require_writable(folder: Path, advice: str) -> None:
    """Makes the folder if it is missing, and tries a write in it."""
    if in_bucket(folder):
        return buckets.require_writable(draft_beside(folder / "probe"), advice)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise NotADirectoryError(f"Cannot write under {folder} (it is a file). {advice}") from None
    except OSError as error:
        raise type(error)(f"Cannot write under {folder} ({error.strerror}). {advice}") from error


def make_folder(folder: Path) -> None:
    if not in_bucket(folder):  # a bucket has no folders, and mkdir there would create the bucket
        folder.mkdir(parents=True, exist_ok=True)


def delete(path: Path) -> None:
    """Deletes a file, if it is there."""
    buckets.delete(path) if in_bucket(path) else path.unlink(missing_ok=True)


def delete_under(folder: Path, names: Iterable[str]) -> None:
    """Deletes these files, and the folders that they leave empty, up to `folder` itself."""
    in_parallel(delete, paths := [folder / name for name in names])
    parents = set() if in_bucket(folder) else {parent for path in paths for parent in path.parents}
    for parent in sorted(parents - set(folder.parents), reverse=True):
        with suppress(OSError):
            parent.rmdir()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes an OSError of a failed write by tensorstore or safetensors, which only quote the system's error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not (found := re.search(r"(?i)os[ _]error\D{1,8}(\d+)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error


def draft_beside(path: Path) -> Path:
    """A new hidden path beside `path`, for unfinished work that may be deleted if its writer dies."""
    return path.with_name(f"{_start_of_drafts(path)}{uuid.uuid4().hex[-16:]}.partial")


def delete_drafts(path: Path) -> None:
    """Deletes what killed writers of this path have left beside it."""
    for draft in () if in_bucket(path) else path.resolve().parent.glob(f"{_start_of_drafts(path.resolve())}*"):
        if DRAFT_NAME.fullmatch(draft.name):
            shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink(missing_ok=True)


def _start_of_drafts(path: Path) -> str:
    return "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]


def sync(path: Path) -> None:
    """Forces a file or a folder's listing to disk."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes, *, synced: bool = True) -> None:
    """A file that is not `synced` survives a kill, but not a power cut."""
    content = content.encode() if isinstance(content, str) else content
    if in_bucket(path):  # an object appears whole
        return buckets.write(path, content)
    draft = draft_beside(path)
    try:
        draft.write_bytes(content)
        if synced:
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


def read_json_list(path: Path) -> list[Json]:
    return _parse(_read(path, MAX_JSON_BYTES), path, list)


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


def require_within(path: Path, limit: int) -> None:
    if (size := _status(path).st_size) > limit:
        raise DamagedError(f"{path} has {size:,} bytes, past the limit of {limit:,}.")


def _read(path: Path, limit: int) -> bytes:
    require_within(path, limit)
    return buckets.read(path) if in_bucket(path) else path.read_bytes()


def _parse(content: bytes, path: Path, kind: type = dict) -> Json:
    try:
        value = json.loads(content)
    except RecursionError:
        raise DamagedError(f"{path} is nested too deeply to be a file of nnxfit's.") from None
    except ValueError as error:
        raise DamagedError(f"{path} is truncated or is not JSON ({error}).") from None
    if not isinstance(value, kind):
        raise DamagedError(
            f"{path} should hold a JSON {'object' if kind is dict else 'list'}, and holds a {type(value).__name__}."
        )
    return value
