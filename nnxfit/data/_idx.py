"""The IDX format of MNIST and its relatives."""

import gzip
import math
import os
import re
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from nnxfit._base.files import DamagedError, PathLike, local_path
from nnxfit._base.text import some

MAX_DIMENSIONS = 8
MAX_BYTES = 16 * 2**30

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SPLITS = {"train": "train", "test": "t10k|test"}
_ROLES = [(split, kind) for split in _SPLITS for kind in ("images", "labels")]
_CHUNK_BYTES = 2**22

Split = dict[str, np.ndarray]


def read_idx(folder: PathLike) -> tuple[Split, Split]:
    """Reads a data set in MNIST's IDX format.

    Args:
        folder: holds four files, named like `train-images-idx3-ubyte` and `t10k-labels-idx1-ubyte`. They may also be
            one or two folders down, as in torchvision's `MNIST/raw`, or each in a folder of its own name, as on Kaggle.
            They may be gzipped. Each may hold up to 16 GiB in up to 8 dimensions.

    Returns:
        The training and test sets, each `{"image": ..., "label": ...}`. Grey images get a channel axis,
        as in TFDS.

    >>> import struct
    >>> from pathlib import Path
    >>> from nnxfit.data import read_idx
    >>> for name in ("train", "t10k"):  # one 2 x 2 image, with the label 7
    ...     _ = Path(f"{name}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 1, 2, 2) + bytes(4))
    ...     _ = Path(f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2IB", 0x801, 1, 7))
    >>> train, test = read_idx(".")
    >>> train["image"].shape, train["label"].tolist()
    ((1, 2, 2, 1), [7])
    """
    path = local_path("folder", folder)
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder. Give the folder that holds the four IDX files.")
    files = _find(path)
    return _read_split(*files[:2]), _read_split(*files[2:])


def _read_split(image_file: Path, label_file: Path) -> Split:
    images, labels = _read_file(image_file), _read_file(label_file)
    if images.ndim < labels.ndim and (images.ndim == 1 or labels.ndim == 3):
        raise DamagedError(
            f"The images and labels are swapped: {image_file} holds an array of shape {images.shape}, and "
            f"{label_file} one of shape {labels.shape}. Exchange the two files' names."
        )
    if len(images) != len(labels):
        raise DamagedError(
            f"{image_file} and {label_file} do not belong together: they hold {len(images)} images and "
            f"{len(labels)} labels."
        )
    return {"image": images[..., None] if images.ndim == 3 else images, "label": labels}


def _find(folder: Path) -> list[Path]:
    """The training images and labels, then the test images and labels, all from one place."""
    found = {folder: _files_in(folder)}
    # If the folder has only some of the files, a set further down would be another one than the user meant.
    if not any(found[folder]):
        below = _subfolders(folder)
        below += [inner for place in below for inner in _subfolders(place)]  # torchvision has <root>/MNIST/raw
        found |= {place: _files_in(place) for place in below}

    whole = {place: [_only(paths) for paths in roles] for place, roles in found.items() if all(roles)}
    if not whole:
        place = max(found, key=lambda place: sum(map(bool, found[place])))
        split, kind = next(role for role, paths in zip(_ROLES, found[place], strict=True) if not paths)
        example = f"{_SPLITS[split].split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise FileNotFoundError(f"{place} has no {split} {kind}: expected a file like {example}[.gz].")
    first, *others = whole.values()
    if not all(_are_copies(a, b) for other in others for a, b in zip(first, other, strict=True)):
        names = some((str(place.relative_to(folder)) for place in whole), 8)
        raise ValueError(f"{folder} has several sets of IDX files, in {names}. Give the folder of one.")
    return first


def _files_in(place: Path) -> list[list[Path]]:
    """The candidates for each role: the folder's own files, or else those that lie in a folder named for the role."""
    entries, found = _entries(place), []
    for split, kind in _ROLES:
        pattern = re.compile(rf"(.*[-_])?({_SPLITS[split]})[-_]{kind}[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
        named = [path for path in entries if pattern.fullmatch(path.name)]
        inner = (path for each in named if each.is_dir() for path in _entries(each) if pattern.fullmatch(path.name))
        found.append([path for path in named if path.is_file()] or [path for path in inner if path.is_file()])
    return found


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir() and os.access(path, os.R_OK | os.X_OK)]


def _only(paths: list[Path]) -> Path:
    first, *others = paths
    if not all(path == first.with_name(f"{first.name}.gz") or _are_copies(first, path) for path in others):
        names = ", ".join(path.name for path in paths)
        raise ValueError(f"{first.parent} has several sets ({names}). Keep each set in its own folder.")
    return first


def _are_copies(one: Path, other: Path) -> bool:
    return np.array_equal(_read_file(one), _read_file(other))


def _read_file(path: Path) -> np.ndarray:
    with path.open("rb") as raw:
        zipped = raw.peek(2)[:2] == b"\x1f\x8b"  # by content: browsers unzip and keep the name
        try:
            return _parse(gzip.GzipFile(fileobj=raw) if zipped else raw, path)  # type: ignore[arg-type]
        except EOFError:
            raise DamagedError(f"{path} is truncated. Download it again.") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise DamagedError(f"{path} is damaged ({error}). Download it again.") from None


def _parse(file: IO[bytes], path: Path) -> np.ndarray:
    zero, also_zero, code, rank = _exactly(file, 4)
    if zero or also_zero or code not in _DTYPES or rank == 0:
        raise DamagedError(f"{path} is not an IDX file: its first bytes are not an IDX header.")
    if rank > MAX_DIMENSIONS:
        raise DamagedError(f"{path} declares {rank} dimensions, past the limit of {MAX_DIMENSIONS}.")
    shape, dtype = np.frombuffer(_exactly(file, 4 * rank), ">u4").tolist(), np.dtype(_DTYPES[code])
    if (size := math.prod(shape) * dtype.itemsize) > MAX_BYTES:
        raise DamagedError(f"{path} declares {size:,} bytes, past the limit of {MAX_BYTES:,}.")
    array = np.frombuffer(_exactly(file, size), dtype).reshape(shape)
    if file.read(1):
        raise DamagedError(f"{path} is longer than its header says. Download it again.")
    return array.astype(dtype.newbyteorder("="), copy=False)


def _exactly(file: IO[bytes], size: int) -> bytearray:
    """Reads in chunks, so that a false header costs no more memory than the file holds."""
    content = bytearray()
    while len(content) < size:
        if not (chunk := file.read(min(_CHUNK_BYTES, size - len(content)))):
            raise EOFError
        content += chunk
    return content
