"""Image folders as people really have them."""

import struct
import threading
import warnings
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, bare_fit, linear, quiet_fit
from PIL import Image, ImageOps

from nnxfit import predict
from nnxfit.data import Batches, image_folder, split
from nnxfit.models import MLP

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


def noise_folder(count=12):
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)):
        Path("noise", str(i % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"noise/{i % 2}/{i}.png")
    return image_folder("noise")


def brighter(image, rng):
    return np.asarray(image) // 2 + np.uint8(rng.integers(100))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_seeded_transform_resumes_bit_for_bit_and_stays_off_the_validation_part():
    train, validation = split(noise_folder(), 0.25, seed=0)

    def fit_for(epochs, folder, data=train.with_transform(brighter), scored=validation):  # noqa: B008
        model, options = MLP((48, 2), rngs=nnx.Rngs(0)), {"batch_size": 3, "resume": True, "ckpt_dir": folder}
        return quiet_fit(model, data, scored, optax.sgd(0.1), num_epochs=epochs, **options)

    fit_for(1, "cut")
    assert_same(fit_for(3, "cut").model, fit_for(3, "whole").model)
    with pytest.raises(UserWarning, match="transform of train_ds is random, and has no seed"):
        fit_for(1, "other", train.with_transform(lambda image: brighter(image, np.random.default_rng())))
    with pytest.raises(UserWarning, match=r"transform of test_ds is random.*with_transform"):
        fit_for(1, "other", scored=validation.with_transform(brighter))


def test_each_epoch_and_each_draw_of_an_image_gets_its_own_generator():
    images = noise_folder().with_transform(lambda image, rng: rng.random(1))
    batches = Batches(images, 12, weights=np.arange(12) == 5)
    (first,), (again,), (second,) = batches.epoch(1), batches.epoch(1), batches.epoch(2)
    assert len({*first["image"].ravel(), *second["image"].ravel()}) == 24 and (first["image"] == again["image"]).all()
    assert set(first["label"]) == {images.labels[5]}


def test_an_unlabelled_folder_is_read_in_the_order_of_its_paths():
    noise_folder(4)
    images = image_folder("noise/1", labelled=False)
    assert [Path(path).name for path in images.paths] == ["1.png", "3.png"] and list(images[0]) == ["image"]
    expected = [np.asarray(Image.open(path)).sum() for path in images.paths]
    assert predict(nnx.Dict(), images, fn=lambda _, x: x.sum((1, 2, 3))).tolist() == expected
    with pytest.raises(ValueError, match="pass labelled=False"):
        image_folder("noise/1")


def read_alone(image, name, **options):
    Path("alone").mkdir(exist_ok=True)
    image.save(Path("alone", name), **options)
    images = image_folder("alone", labelled=False)
    return images[images.paths.index(str(Path("alone", name).resolve()))]["image"][..., 0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_in_every_mode(orientation):
    stored, exif = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6)), Image.Exif()
    exif[274] = stored.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(stored))
    for name, mode in (("a.tif", "L"), ("b.tif", "RGB"), ("c.tif", "P"), ("d.png", "L"), ("e.webp", "RGB")):
        found = read_alone(Image.fromarray(np.asarray(stored)).convert(mode), name, exif=exif, lossless=True)
        np.testing.assert_array_equal(found, expected, name)


def test_a_tag_of_an_unusual_type_does_not_matter():
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert read_alone(Image.new("RGB", (12, 8)), "a.jpg", exif=exif).shape == (12, 8)


def test_sixteen_bits_keep_their_range_and_transparency_and_wider_pixels_are_refused():
    values = np.uint16([[0, 257 * 7, 65535]])
    assert read_alone(Image.fromarray(values), "a.png", transparency=0).tolist() == [[255, 7, 255]]
    for name in ("b.pgm", "c.tif"):
        assert read_alone(Image.fromarray(values), name).tolist() == [[0, 7, 255]]
    with pytest.raises(ValueError, match=r"d\.tif.*no known range"):
        read_alone(Image.fromarray(np.int32([[0, 7, 255]])), "d.tif")
