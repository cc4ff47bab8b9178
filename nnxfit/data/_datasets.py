"""Reading published data sets: the IDX files of MNIST and its relatives, and TFDS."""

import gzip
import itertools
import math
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import IO, TYPE_CHECKING

import jax
import numpy as np

from nnxfit._base import checks
from nnxfit._base.files import DamagedError, PathLike, local_path
from nnxfit._base.text import some
from nnxfit._types import Data, RawItem
from nnxfit.data._reader import to_numpy

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

MAX_DIMENSIONS = 8
MAX_BYTES = 16 * 2**30
# Reading a TFDS example takes about 90 microseconds, so sets up to this size are decoded once.
MAX_CACHED_BYTES = 2**30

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
    files = _find_idx_files(path)
    return _read_idx_split(*files[:2]), _read_idx_split(*files[2:])


def _read_idx_split(image_file: Path, label_file: Path) -> Split:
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


def _find_idx_files(folder: Path) -> list[Path]:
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


def load(
    name: str,
    split: str | tuple[str, ...] = ("train", "test"),
    *,
    data_dir: PathLike | None = None,
    download: bool = True,
) -> Data:
    """Loads a TFDS data set, and downloads and prepares it on first use. Needs the extra `tfds`.

    Args:
        name: the set's name in TFDS, such as "mnist".
        split: a split, such as "train[:10%]", or a tuple of them.
        data_dir: where TFDS keeps its data. None means `TFDS_DATA_DIR`, or else `~/tensorflow_datasets`. A set that
            is not prepared there is prepared in its subfolder `nnxfit`.
        download: whether to fetch and prepare a set that is not there yet.

    Returns:
        One data set for each split. A split of up to 1 GiB whose examples all have the same shape is a dict of arrays,
        one for each numeric field. Any other split is a source of examples: pass it to `fit` with `batch_size=`.

    >>> import tensorflow_datasets as tfds
    >>> from nnxfit.data import load
    >>> class Squares(tfds.core.GeneratorBasedBuilder):  # a local set, which needs no download
    ...     VERSION = tfds.core.Version("1.0.0")
    ...     def _info(self):
    ...         return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({"y": np.int64}))
    ...     def _split_generators(self, manager):
    ...         return {"train": self._generate_examples()}
    ...     def _generate_examples(self):
    ...         return ((x, {"y": x * x}) for x in (1, 2))
    >>> sorted(load("squares", "train", data_dir="sets")["y"].tolist())
    Downloading and preparing dataset ...
    [1, 4]
    """
    tfds = checks.import_extra("tensorflow_datasets", extra="tfds")
    try:
        builder = _prepared(tfds, name, data_dir, download)
        parts = [_read_tfds(tfds, builder, each) for each in ([split] if isinstance(split, str) else split)]
    except ModuleNotFoundError as error:
        if "tensorflow" not in str(error).lower():
            raise
        raise ImportError(
            f"TFDS needs TensorFlow to prepare {name}, or to read it from TFRecord files: pip install tensorflow-cpu."
        ) from error
    return parts[0] if isinstance(split, str) else tuple(parts)


def _prepared(tfds: ModuleType, name: str, data_dir: PathLike | None, download: bool) -> "DatasetBuilder":
    """The set as the user has prepared it, or else our own copy."""
    # Where the set's builder is not imported, TFDS knows it only by its files, and those may be in our folder alone.
    with suppress(tfds.core.registered.DatasetNotFoundError):
        theirs = tfds.builder(name, data_dir=data_dir, try_gcs=False)
        if theirs.data_path.exists() and theirs.is_prepared():  # alone, is_prepared logs a warning if it is absent
            return theirs
    # TFDS keeps a set in one format, and tfds.load and tfds.data_source each fail on the other's. So the set's
    # place in the user's folder stays free, and only the downloads are shared.
    root = tfds.core.Path(data_dir or tfds.core.constants.DATA_DIR).expanduser()
    ours = tfds.builder(name, data_dir=root / "nnxfit", try_gcs=False)
    if not ours.is_prepared():
        if not download:
            raise FileNotFoundError(f"{name} is not prepared in {root}. Pass download=True.")
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        ours.download_and_prepare(download_dir=root / "downloads", file_format="array_record", download_config=config)
    return ours


def _read_tfds(tfds: ModuleType, builder: "DatasetBuilder", split: str) -> Data:
    # A cache that tfds.load made holds TFRecord files, which only tf.data reads.
    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        examples = builder.as_data_source(split=split)
    else:
        examples = tfds.as_numpy(builder.as_dataset(split=split))
    return _as_arrays(examples, len(examples)) or examples


def _as_arrays(examples: Iterable[RawItem], count: int) -> Data:
    """The examples as arrays, or None if they are too large or differ in shape."""
    rows = map(to_numpy, examples)
    first = next(rows, None)
    leaves, treedef = jax.tree.flatten(first)
    if not leaves or count * sum(leaf.nbytes for leaf in leaves) > MAX_CACHED_BYTES:
        return None
    arrays = [np.empty((count, *leaf.shape), leaf.dtype) for leaf in leaves]
    for i, row in enumerate(itertools.chain([first], rows)):
        for array, leaf in zip(arrays, jax.tree.leaves(row), strict=True):
            if leaf.shape != array.shape[1:]:
                return None
            array[i] = leaf
    return jax.tree.unflatten(treedef, arrays)
