import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

from nnxfit.data import read_idx

IMAGES, LABELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4), np.array([7, 300], ">i4")
IMAGE_FILE = b"\0\0\x08\x03" + struct.pack(">3I", 2, 3, 4) + IMAGES.tobytes()
LABEL_FILE = b"\0\0\x0c\x01\0\0\0\x02" + LABELS.tobytes()
OTHER_IMAGE_FILE = IMAGE_FILE[:-1] + b"\xff"
NAME, DOTTED = "{0}-{1}-idx{2}-ubyte", "{0}-{1}.idx{2}-ubyte"


def write_folder(images=IMAGE_FILE, name=NAME, encode=bytes, labels=LABEL_FILE):
    for split in ("train", "t10k"):
        for kind, rank, content in (("images", 3, images), ("labels", 1, labels)):
            path = Path(name.format(split, kind, rank))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode(content))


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


@pytest.mark.parametrize(
    "names",
    [
        [f"raw/{NAME}", f"raw/{NAME}.gz"],
        [f"MNIST/raw/{NAME}"],
        [f"{NAME}/{NAME}"],
        [f"{NAME}/{NAME}", DOTTED],
        [f"archive/{NAME}/{DOTTED}", f"archive/{DOTTED}"],
        [f"mnist/{NAME}", f"mnist copy/{NAME}"],
        [NAME, DOTTED],
    ],
    ids=" + ".join,
)
def test_files_are_found_further_down_and_beside_copies_and_strays(names):
    for name in names:
        write_folder(name=name, encode=gzip.compress if name.endswith(".gz") else bytes)
    for stray in (f"__MACOSX/{NAME}", f".trash/{NAME}", f"._{NAME}", f"raw/._{NAME}"):
        write_folder(b"stray", stray)
    for split in read_idx("."):
        np.testing.assert_array_equal(split["image"], IMAGES[..., None])


def test_the_folders_own_set_comes_before_one_further_down():
    write_folder()
    write_folder(OTHER_IMAGE_FILE, f"fashion/{NAME}")
    np.testing.assert_array_equal(read_idx(".")[0]["image"], IMAGES[..., None])


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ("FashionMNIST/raw/", "MNIST/raw/", "FashionMNIST/raw, MNIST/raw"),
        ("FashionMNIST/raw/", "mnist/", "mnist, FashionMNIST/raw"),
        ("digits-", "letters-", "digits-train.*letters-train"),
    ],
)
def test_several_different_sets_are_named(one, other, message):
    write_folder(name=one + NAME)
    write_folder(OTHER_IMAGE_FILE, other + NAME)
    with pytest.raises(ValueError, match=f"several sets.*{message}"):
        read_idx(".")


@pytest.mark.parametrize("place", ["", "raw/"])
def test_a_set_is_never_completed_from_another_folder(place):
    write_folder(name=place + NAME)
    Path("other").mkdir()
    Path(f"{place}t10k-labels-idx1-ubyte").rename("other/t10k-labels-idx1-ubyte")
    with pytest.raises(FileNotFoundError, match=f"{place[:-1]} has no test labels"):
        read_idx(".")


def test_swapped_images_and_labels_are_refused():
    write_folder(LABEL_FILE, labels=IMAGE_FILE)
    with pytest.raises(ValueError, match=r"swapped: .*train-images-idx3-ubyte holds an array of shape \(2,\)"):
        read_idx(".")
