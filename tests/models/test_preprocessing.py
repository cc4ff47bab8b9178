"""`preprocessing` against Transformers' processors, and against timm's rules done with Pillow."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import optax
import pytest
from helpers import bare_fit
from PIL import Image

from nnxfit import predict
from nnxfit.models._hub import Config, Repository
from nnxfit.models._preprocessing import from_processor, from_timm

RANDOM = np.random.default_rng(0)
PHOTOS = [Image.fromarray(RANDOM.integers(256, size=(*shape, 3), dtype=np.uint8)) for shape in ((51, 70), (43, 29))]


def ours(settings, usual="ViT"):
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    return from_processor(Repository("."), usual, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 24}),
        ("ViT", {"size": {"height": 20, "width": 33}, "do_normalize": False, "rescale_factor": 0.5}),
        ("ViT", {"do_resize": False, "image_mean": 0.3}),
        ("DeiT", {"size": 30, "crop_size": {"height": 21, "width": 24}}),
        ("Bit", {"size": {"shortest_edge": 31}, "crop_size": 24}),
        ("Bit", {"size": 31, "do_center_crop": False, "resample": 1}),
        ("Bit", {"do_resize": False, "crop_size": 46}),
        ("ConvNext", {"size": 24}),
        ("ConvNext", {"size": 384, "do_rescale": False}),
    ],
)
def test_the_pixels_are_those_of_transformers(kind, settings):
    transformers = pytest.importorskip("transformers")
    preprocessing = ours(settings | {"feature_extractor_type": f"{kind}FeatureExtractor"})
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(".")
    for photo in PHOTOS:
        expected = processor(photo).pixel_values[0].transpose(1, 2, 0)
        np.testing.assert_allclose(preprocessing.normalize(preprocessing(photo)), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "resized", "corner"),
    [
        ({"input_size": [3, 20, 20]}, (31, 23), (6, 2)),  # margins of 5.5 and 1.5 go to the even numbers
        ({"input_size": [3, 20, 20], "crop_mode": "squash"}, (23, 23), (2, 2)),
        ({"input_size": [3, 14, 28]}, (32, 23), (2, 4)),
    ],
)
def test_timms_crops(settings, resized, corner):
    settings = settings | {"crop_pct": 0.85, "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}
    (left, top), (_, height, width) = corner, settings["input_size"]
    expected = np.asarray(PHOTOS[0].resize(resized, Image.Resampling.BICUBIC))[top:, left:][:height, :width]
    preprocessing = from_timm(Config("timm", {"pretrained_cfg": settings}), 3)
    np.testing.assert_array_equal(preprocessing(PHOTOS[0]), expected)
    assert replace(preprocessing, size=8)(PHOTOS[0]).shape == (8, 8, 3)
    with pytest.raises(ValueError, match="crop_mode='border'"):
        from_timm(Config("timm", {"pretrained_cfg": settings | {"crop_mode": "border"}}), 3)(PHOTOS[0])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"do_pad": True}, "do_pad"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "longest_edge"),
        ({"image_processor_type": "LevitImageProcessor"}, "LevitImageProcessor"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(settings, named):
    with pytest.raises(ValueError, match=named):
        ours(settings)(PHOTOS[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:nnxfit")
def test_floats_that_are_not_normalised_get_a_warning():
    from models.theirs import VIT, saved

    from nnxfit.models import pretrained

    saved("ViTForImageClassification", **VIT)
    Path("tiny/preprocessor_config.json").write_text("{}")
    model, pixels = pretrained("tiny"), np.stack([np.asarray(PHOTOS[0])[:8, :8]] * 2)
    for images in (pixels / 255, np.float32(pixels)):
        for use in (
            model,
            lambda x: predict(model, x, fn=type(model).features),
            lambda x: bare_fit(model, (x, np.arange(2))),
        ):
            with pytest.raises(UserWarning, match="takes floats as normalised"):
                use(images)
    np.testing.assert_allclose(predict(model, model.preprocessing.normalize(pixels)), predict(model, pixels), atol=1e-5)

    def normalised(key, batch):
        return model.preprocessing.normalize(batch[0]), batch[1]

    assert (
        bare_fit(model, (pixels / 255, np.arange(2)), None, optax.sgd(0.1), num_epochs=1, augment=normalised).step == 1
    )
