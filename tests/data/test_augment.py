import itertools

import jax
import numpy as np
import pytest

from nnxfit.data import mirror, shift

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
