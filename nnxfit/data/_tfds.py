"""TFDS sets, with TensorFlow only where TFDS needs it."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import numpy as np

from nnxfit._base.files import PathLike
from nnxfit._types import Data, RawItem
from nnxfit.data._convert import to_numpy

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

# Reading a TFDS example takes about 90 microseconds, so sets up to this size are decoded once.
MAX_CACHED_BYTES = 2**30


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
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ImportError("nnxfit.data.load needs TFDS: install nnxfit with its extra `tfds`.") from error

    try:
        builder = _prepared(tfds, name, data_dir, download)
        parts = [_read(tfds, builder, each) for each in ([split] if isinstance(split, str) else split)]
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


def _read(tfds: ModuleType, builder: "DatasetBuilder", split: str) -> Data:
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
