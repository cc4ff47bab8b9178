"""Objects in a bucket, through the fsspec file system of a `UPath`.

These calls take a name as it is. `UPath.unlink` and `UPath.copy` would take "[" or "*" in it for a pattern.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from upath import UPath


def read(path: Path, most: int | None = None) -> bytes:
    """Reads the object in one request, so that it is read whole even while it is being replaced."""
    return _upath(path).fs.cat_file(_upath(path).path, end=most)


def write(path: Path, content: bytes) -> None:
    _upath(path).fs.pipe_file(_upath(path).path, content)


def create(path: Path, content: bytes) -> None:
    """Raises FileExistsError if the object exists. Of two callers, the server lets one succeed."""
    _upath(path).fs.pipe_file(_upath(path).path, content, mode="create")


def delete(path: Path) -> None:
    with suppress(FileNotFoundError):
        _upath(path).fs.rm_file(_upath(path).path)


def upload(file: Path, path: Path) -> None:
    _upath(path).fs.put_file(str(file), _upath(path).path)


def download(path: Path, file: Path) -> None:
    _upath(path).fs.get_file(_upath(path).path, str(file))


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
    prefix = _upath(folder).path.rstrip("/") + "/"
    with suppress(FileNotFoundError):
        found = _upath(folder).fs.ls(prefix, detail=False)
        return {name.removeprefix(prefix).rstrip("/") for name in found if name.startswith(prefix)} - {""}
    return set()


def sizes_under(folder: Path) -> dict[str, int]:
    """The size of each object at any depth, by its name below the folder."""
    prefix = _upath(folder).path.rstrip("/") + "/"
    found = _upath(folder).fs.find(prefix, detail=True)
    below = {name.removeprefix(prefix): info for name, info in found.items() if name.startswith(prefix)}
    return {name: info["size"] for name, info in below.items() if name and not name.endswith("/")}


def require_writable(probe: Path, advice: str) -> None:
    try:
        write(probe, b"")
        delete(probe)
    except Exception as error:  # the clients have errors of their own, as for missing credentials
        raise OSError(
            f"Cannot write under {probe.parent} ({type(error).__name__}: {error!s:.200}). {advice}"
        ) from error


def _upath(path: Path) -> "UPath":
    return cast("UPath", path)
