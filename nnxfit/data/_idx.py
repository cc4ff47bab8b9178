"""The IDX format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from nnxfit._base.files import DamagedError, PathLike, local_path

MAX_DIMENSIONS = 8
MAX_BYTES = 16 * 2**30

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SPLITS = {"train": "train", "test": "t10k|test"}
_CHUNK_BYTES = 2**22

Split = dict[str, np.ndarray]


def read_idx(folder: PathLike) -> tuple[Split, Split]:
    """Reads a folder such as MNIST's: `train-images-idx3-ubyte`, `t10k-labels-idx1-ubyte` and so on.

    Files may be gzipped. Each may hold up to 16 GiB in up to 8 dimensions.

    Returns:
        The training and test sets, each `{"image": ..., "label": ...}`. Grey images get a channel axis,
        as in TFDS.
    """
    path = local_path("folder", folder)
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a folder. Give the folder that holds the four IDX files.")
    return _read_split(path, "train"), _read_split(path, "test")


def _read_split(folder: Path, split: str) -> Split:
    images, labels = (_read_file(_find(folder, split, kind)) for kind in ("images", "labels"))
    if len(images) != len(labels):
        raise DamagedError(
            f"The {split} files in {folder} do not belong together: they hold {len(images)} images and "
            f"{len(labels)} labels."
        )
    return {"image": images[..., None] if images.ndim == 3 else images, "label": labels}


def _find(folder: Path, split: str, kind: str) -> Path:
    pattern = re.compile(rf"((?!\.).*[-_])?({_SPLITS[split]})[-_]{kind}[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
    found = sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name) and path.is_file())
    if not found:
        example = f"{_SPLITS[split].split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise FileNotFoundError(f"{folder} has no {split} {kind}: expected a file like {example}[.gz].")
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        names = ", ".join(path.name for path in found)
        raise ValueError(f"{folder} has several sets of {split} {kind} ({names}). Keep one set a folder.")
    return found[0]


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
