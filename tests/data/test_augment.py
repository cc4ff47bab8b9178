import itertools

import jax
import numpy as np
import pytest
from PIL import Image

from nnxfit.data import mirror, random_resized_crop, shift

IMAGES = np.random.default_rng(0).integers(256, size=(300, 5, 6, 2), dtype=np.uint8)


def test_mirror_flips_about_half_left_to_right():
    result = np.asarray(mirror(jax.random.key(0), IMAGES))
    flipped, kept = ((result == x).all(axis=(1, 2, 3)) for x in (IMAGES[:, :, ::-1], IMAGES))
    assert (flipped ^ kept).all() and 0.4 < flipped.mean() < 0.6


def test_shift_gives_every_crop_of_the_reflected_image():
    result, padded = (
        np.asarray(shift(jax.random.key(0), IMAGES, 2)),
        np.pad(IMAGES, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect"),
    )
    crops = [padded[:, i : i + 5, j : j + 6] for i, j in itertools.product(range(5), repeat=2)]
    matches = np.array([(result == crop).all(axis=(1, 2, 3)) for crop in crops])
    assert (matches.sum(axis=0) == 1).all() and matches.any(axis=1).all() and result.dtype == np.uint8


def test_a_shift_wider_than_the_image_is_refused():
    with pytest.raises(ValueError, match="below the images' size"):
        shift(jax.random.key(0), IMAGES, 5)


def test_a_crop_is_a_part_of_the_right_size_resized_as_pillow_does():
    # Two channels hold each pixel's row and column, so a crop shows where it was cut.
    noise = np.random.default_rng(0).uniform(0, 255, (24, 32))
    image = np.float32([*np.indices((24, 32)), noise]).transpose(1, 2, 0)
    crop = jax.jit(lambda key, images: random_resized_crop(key, images, (32, 32), scale=(0.2, 0.5), ratio=(1, 2)))
    crops = np.asarray(crop(jax.random.key(0), np.stack([image] * 200)))
    starts, ends = crops[:, 0, 0, :2].round().astype(int), crops[:, -1, -1, :2].round().astype(int) + 1
    heights, widths = (ends - starts).T
    assert 0.18 < (heights * widths / 768).min() < 0.23 and 0.47 < (heights * widths / 768).max() < 0.54
    assert 0.9 < (widths / heights).min() < 1.1 and 1.85 < (widths / heights).max() < 2.2
    assert starts.min(0).tolist() == [0, 0] and ends.max(0).tolist() == [24, 32]
    for found, (top, left), (bottom, right) in zip(crops[:5], starts, ends, strict=False):
        expected = Image.fromarray(image[top:bottom, left:right, 2]).resize((32, 32), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(found[..., 2], expected, atol=1e-2)


def test_a_crop_that_never_fits_is_central_and_keeps_its_dtype():
    image = np.random.default_rng(0).integers(256, size=(1, 10, 40), dtype=np.uint8)
    found = jax.jit(lambda key: random_resized_crop(key, image, 4, scale=(1, 1), ratio=(1, 1)))(jax.random.key(0))
    expected = Image.fromarray(image[0, :, 15:25]).resize((4, 4), Image.Resampling.BILINEAR)
    assert found.dtype == np.uint8 and np.abs(np.int32(found[0]) - np.asarray(expected)).max() <= 1
    with pytest.raises(ValueError, match="scale must be"):
        random_resized_crop(jax.random.key(0), image, 4, scale=(8, 100))
