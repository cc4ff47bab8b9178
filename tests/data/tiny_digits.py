"""A TFDS set that is prepared from nothing, without TensorFlow or a network."""

import io

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

IMAGES = np.random.default_rng(0).integers(256, size=(20, 2, 3, 1), dtype=np.uint8)
LABELS = np.arange(20) % 3


class TinyDigits(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(2, 3, 1)),
            "label": tfds.features.ClassLabel(num_classes=3),
            "id": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, manager):
        return {"train": self._generate_examples(), "test": self._generate_examples()}

    def _generate_examples(self):
        for i, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
            png = io.BytesIO()
            Image.fromarray(image[..., 0]).save(png, "png")
            png.seek(0)
            yield i, {"image": png, "label": label, "id": f"id{i}"}
