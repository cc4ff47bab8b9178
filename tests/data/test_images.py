"""Image folders as people really have them."""

import threading
import warnings
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx
from helpers import bare_fit, linear
from PIL import Image

from nnxfit.data import Batches, image_folder, split

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GREY = np.repeat(np.repeat(np.array([[0, 100, 255], [200, 50, 150]], np.uint8), 16, 0), 16, 1)
RGB = np.stack([GREY] * 3, -1)


def save(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(RGB)).save(path, **options)


@pytest.fixture
def pets():
    for i in range(12):
        save(f"pets/{'cat' if i < 8 else 'dog'}/{i}.png", Image.new("RGB", (4 + i, 9), (255 * (i < 8), i, 0)))


def test_every_mode_and_format_gives_the_same_pixels():
    image, rotated = Image.fromarray(RGB), Image.Exif()
    rotated[0x0112] = 6
    hidden = np.dstack([np.where(RGB == 255, 7, RGB), np.where(GREY == 255, 0, 255)]).astype(np.uint8)
    files = {
        "grey.png": Image.fromarray(GREY),
        "palette.gif": image.quantize(6),
        "palette.PNG": image.quantize(6),
        "transparent.png": Image.fromarray(hidden),
        "grey and alpha.png": Image.fromarray(hidden[..., 2:]),
        "16 bits.png": Image.fromarray(GREY.astype(np.uint16) * 257),
        "16 bits.tiff": Image.fromarray(GREY.astype(np.uint16) * 257),
        "cmyk.JPG": image.convert("CMYK"),
        "deep/er/é.bmp": image,
    }
    for name, each in files.items():
        save(f"all/a/{name}", each, quality=100) if name.endswith("JPG") else save(f"all/a/{name}", each)
    save("all/b/turned.jpeg", Image.fromarray(np.rot90(RGB)), exif=rotated, quality=100)
    save("all/b/misnamed.jpg", format="WEBP", lossless=True)
    (batch,) = Batches(image_folder("all"), shuffle=False)
    assert batch["image"].dtype == np.uint8 and batch["label"].tolist() == [0] * 9 + [1] * 2
    assert np.abs(batch["image"].astype(int) - RGB).max() <= 2


def test_images_are_scaled_to_cover_the_size_and_keep_their_centre(pets):
    save("pets/ant/0.png")
    np.testing.assert_array_equal(image_folder("pets", size=32)[0]["image"], RGB[:, 8:40])
    assert image_folder("pets", size=(16, 24))[0]["image"][4::8, 4::8, 0].tolist() == GREY[::16, ::16].tolist()
    assert image_folder("pets", transform=lambda image: np.float32(image.size))[0]["image"].tolist() == [48, 32]


def test_what_systems_leave_behind_is_passed_over_and_anything_else_is_named(pets):
    clean = image_folder("pets")
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._1.png", "__MACOSX/cat/._1.png", ".ipynb_checkpoints/1.png"):
        save(f"pets/{name}", format="PNG")
    save("pets/dog/.ipynb_checkpoints/8-checkpoint.png")
    found = image_folder("pets")
    assert (found.classes, found.paths) == (["cat", "dog"], clean.paths)

    Path("pets/cow").mkdir()
    Path("pets/dog/phone.heic").touch()
    save("pets/loose.png")
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = image_folder("pets")
    assert [any(name in str(w.message) for w in caught) for name in ("'cow'", "phone.heic", "loose.png")] == [True] * 3
    assert found.classes == ["cat", "cow", "dog"] and found.labels.tolist() == [0] * 8 + [2] * 4


@pytest.mark.parametrize("fault", ["empty", "text", "cut png", "cut jpeg", "floats", "huge"])
def test_a_broken_image_is_named_when_it_is_read(pets, fault):
    path = Path("pets/dog/bad.png")
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8))
    if fault.startswith("cut"):
        save(path, noise, format=fault[4:])
        path.write_bytes(path.read_bytes()[:2000])
    elif fault == "floats":
        save(path, noise.convert("F"), format="TIFF")
    else:
        path.write_text({"empty": "", "text": "<html>", "huge": "P5 8200 8200 255 "}[fault])
    images = image_folder("pets", size=4)
    with pytest.raises(ValueError, match=r"Cannot read the image .*bad\.png" + ".*limit" * (fault == "huge")):
        list(Batches(images))


def test_a_batch_is_decoded_by_several_threads(pets, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    both = threading.Barrier(2, timeout=60)
    images = image_folder("pets", transform=lambda image: (both.wait(), image.getpixel((0, 0))[1])[1])
    assert next(iter(Batches(images, shuffle=False)))["image"].tolist() == [int(Path(p).stem) for p in images.paths]


def test_splits_keep_their_classes_and_train_without_a_batch_size(pets):
    train, test = split(image_folder("pets", size=1), 0.25, seed=0, stratify=True)
    assert test.classes == ["cat", "dog"] and sorted(Path(path).parent.name for path in test.paths) == ["cat"] * 2 + [
        "dog"
    ]
    model = nnx.Sequential(lambda x: x.reshape(-1, 3) / 16 - 8, linear(3, 2))
    assert bare_fit(model, train, test, optax.sgd(0.1), num_epochs=5).history[-1]["test/accuracy"] == 1


def test_folders_whose_classes_differ_never_get_other_labels_in_silence():
    for name in ("train/a", "train/b", "train/c", "val/a", "val/c"):
        save(f"data/{name}/0.png")
    train = image_folder("data/train")
    with pytest.warns(UserWarning, match="do not both have the classes 'b'"):
        val = image_folder("data/val")
    with pytest.raises(ValueError, match="The label 1 is 'b' in train_ds and 'c' in test_ds"):
        bare_fit(linear(), train, Batches(val), num_epochs=1)
    assert image_folder("data/val", classes=train.classes).labels.tolist() == [0, 2]
    with pytest.raises(ValueError, match="not in classes: 'b'"):
        image_folder("data/train", classes=val.classes)
    with pytest.raises(ValueError, match=r"holds the splits \['train', 'val'\]"):
        image_folder("data")


def test_bad_input(pets):
    with pytest.raises(FileNotFoundError, match="a folder of images for each class"):
        image_folder("pests")
    with pytest.raises(ValueError, match="no folder with images"):
        image_folder("pets/cat")
    with pytest.raises(ValueError, match="not both"):
        image_folder("pets", 8, transform=np.asarray)
    Path("pets/cat/again").symlink_to(Path("pets/cat").absolute())
    with pytest.raises(ValueError, match="links to a folder above it"):
        image_folder("pets")
