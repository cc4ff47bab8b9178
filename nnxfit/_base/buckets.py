"""Objects in a bucket, through the fsspec file system of a `UPath`.

These calls take a name as it is. `UPath.unlink` and `UPath.copy` would take "[" or "*" in it for a pattern.
Every failure is an `OSError`, although the clients have errors of their own.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from upath import UPath

_SECONDS_BEFORE_EACH_CREATE = (0, 0.1, 0.2, 0.4, 0.8, 1.6)

# The errors of botocore and google-auth for credentials or settings that are missing or wrong. Both are extras.
_WRONG_SETUP = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "NoRegionError",
    "ParamValidationError",
    "SSOTokenLoadError",
    "UnauthorizedSSOTokenError",
    "TokenRetrievalError",
    "DefaultCredentialsError",
    "RefreshError",
}
_GCSFS_REFUSALS = ("Forbidden:", "Bad Request:", "Bucket is requester pays")  # it gives these no class or status
# A request that fails in one of these ways may succeed when it is sent again.
_PASSING_STATUSES = {404, 408, 409, 412, 429, 499}
_PASSING_S3_CODES = {"RequestTimeout", "SlowDown", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}


class NoBucketError(FileNotFoundError):
    """A write went to a bucket that does not exist."""


def read(path: Path) -> bytes:
    """Reads the object in one request, so that it is read whole even while it is being replaced."""
    with _request(path) as place:
        return place.fs.cat_file(place.path)


def read_if_there(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return read(path)
    return None


def write(path: Path, content: bytes) -> None:
    _put(path, content, "overwrite")


def create(path: Path, content: bytes) -> None:
    """Raises FileExistsError if another caller has made the object. No two callers may have the same `content`.

    An error does not show who made it: servers word a lost race in many ways, answer 409 while one is open, and may
    fail after storing the object. So after any error, the object's content decides.
    """
    for pause in _SECONDS_BEFORE_EACH_CREATE:
        time.sleep(pause)
        try:
            return _put(path, content, "create")
        except OSError as error:
            failure, found = error, None
        with suppress(OSError):
            found = read(path)
        if found == content:
            return None
        if found is not None:
            raise FileExistsError(f"{path} exists.") from failure
        if is_refusal(failure):
            break
    raise OSError(f"Could not create {path}: {failure}") from failure


def is_refusal(error: BaseException) -> bool:
    """Whether a request failed for a reason that waiting does not cure, such as bad credentials or no such bucket."""
    if isinstance(error, PermissionError | NoBucketError) or str(error).startswith(_GCSFS_REFUSALS):
        return True
    if type(error).__name__ in _WRONG_SETUP:
        return not getattr(error, "retryable", False)
    http, code = getattr(error, "code", None), None  # as gcsfs has it
    if isinstance(reply := getattr(error, "response", None), dict):  # as botocore has it
        http, code = reply.get("ResponseMetadata", {}).get("HTTPStatusCode"), reply.get("Error", {}).get("Code")
    if not isinstance(http, int):
        return error.__cause__ is not None and is_refusal(error.__cause__)
    if code == "NoSuchBucket" or http in (301, 501):  # another region's bucket, or a feature that the server lacks
        return True
    return 400 <= http < 500 and http not in _PASSING_STATUSES and code not in _PASSING_S3_CODES


def delete(path: Path) -> None:
    with suppress(FileNotFoundError), _request(path) as place:
        place.fs.rm_file(place.path)


def upload(file: Path, path: Path) -> None:
    with _request(path) as place:
        place.fs.put_file(str(file), place.path)


def download(path: Path, file: Path) -> None:
    with _request(path) as place:
        place.fs.get_file(place.path, str(file))


def status(path: Path) -> os.stat_result:
    with _request(path) as place:
        return cast(os.stat_result, place.stat())


@contextmanager
def downloaded(folder: Path) -> Iterator[Path]:
    """A temporary local copy of a folder."""
    with tempfile.TemporaryDirectory(prefix="nnxfit-") as copy:
        for name in sizes_under(folder):
            if ".." not in name.split("/") and not name.startswith("/"):
                (file := Path(copy, folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
                download(folder / name, file)
        yield Path(copy, folder.name)


def names_in(folder: Path) -> set[str]:
    with suppress(FileNotFoundError), _request(folder) as place:
        found = place.fs.ls(prefix := place.path.rstrip("/") + "/", detail=False)
        return {name.removeprefix(prefix).rstrip("/") for name in found if name.startswith(prefix)} - {""}
    return set()


def sizes_under(folder: Path) -> dict[str, int]:
    """The size of each object at any depth, by its name below the folder."""
    with _request(folder) as place:
        found = place.fs.find(prefix := place.path.rstrip("/") + "/", detail=True)
    below = {name.removeprefix(prefix): info for name, info in found.items() if name.startswith(prefix)}
    return {name: info["size"] for name, info in below.items() if name and not name.endswith("/")}


def require_writable(probe: Path, advice: str) -> None:
    try:
        write(probe, b"")
        delete(probe)
    except OSError as error:
        raise OSError(f"Cannot write under {probe.parent} ({error!s:.300}). {advice}") from error


def _put(path: Path, content: bytes, mode: str) -> None:
    try:
        with _request(path) as place:
            place.fs.pipe_file(place.path, content, mode=mode)
    except FileNotFoundError as error:
        if error.__cause__ is None:  # gcsfs does not say what is missing
            raise NoBucketError(f"The bucket of {path} does not exist.") from error
        raise


@contextmanager
def _request(path: Path) -> Iterator["UPath"]:
    try:
        yield cast("UPath", path)
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__} for {path}: {error}") from error
