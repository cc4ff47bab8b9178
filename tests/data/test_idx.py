import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

from nnxfit.data import read_idx

IMAGES, LABELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4), np.array([7, 300], ">i4")
IMAGE_FILE = b"\0\0\x08\x03" + struct.pack(">3I", 2, 3, 4) + IMAGES.tobytes()


def write_folder(images=IMAGE_FILE, name="{}-{}-idx{}-ubyte", encode=bytes):
    for split in ("train", "t10k"):
        Path(name.format(split, "images", 3)).write_bytes(encode(images))
        Path(name.format(split, "labels", 1)).write_bytes(encode(b"\0\0\x0c\x01\0\0\0\x02" + LABELS.tobytes()))


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["{}-{}-idx{}-ubyte", "{}-{}.idx{}-ubyte.gz", "emnist-digits-{}-{}-idx{}-ubyte"])
def test_reads_what_was_written(name, encode):
    write_folder(name=name, encode=encode)
    for split in read_idx("."):
        np.testing.assert_array_equal(split["image"], IMAGES[..., None])
        assert split["label"].tolist() == [7, 300] and split["label"].dtype.isnative


@pytest.mark.parametrize("content", [IMAGE_FILE, gzip.compress(IMAGE_FILE)], ids=["raw", "gzip"])
def test_a_cut_at_any_byte_is_named_as_such(content):
    for length in set(range(len(content))) - {1}:
        write_folder(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            read_idx(".")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>not found</html>", "not an IDX file"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "past the limit"),
        (b"\0\0\x08\xff", "past the limit of 8"),
        (IMAGE_FILE + b"\0", "longer than its header"),
        (b"\0\0\x08\x01\0\0\0\x01\0", "1 images and 2 labels"),
    ],
)
def test_false_files_are_refused(content, message):
    write_folder(content)
    with pytest.raises(ValueError, match=message):
        read_idx(".")


def test_a_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        read_idx(".")
