"""The jobs: a model, its data, and how long to train it with Adam.

To add one, write a class of the same name in models/in_flax.py and in models/in_torch.py, and an entry here.
"""

import enum
import math
import os
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True, kw_only=True)
class FashionMNIST:
    """The images stay uint8, and the model scales them."""

    test_examples: int

    def load(self, examples):
        from nnxfit.data import read_idx

        def first(count, split):
            return split["image"][:count], split["label"][:count].astype(np.int32)

        train, test = read_idx(FASHION_MNIST)
        return first(examples, train), first(self.test_examples, test)


@dataclass(frozen=True, kw_only=True)
class RandomImages:
    side: int
    classes: int
    uint8: bool = False
    per_pixel: bool = False  # whether each pixel has a label

    def load(self, examples):
        random = np.random.default_rng(0)
        shape = (examples, self.side, self.side, 3)
        images = random.integers(256, size=shape, dtype=np.uint8) if self.uint8 else random.standard_normal(shape, "f4")
        labels = random.integers(self.classes, size=shape[:3] if self.per_pixel else examples, dtype=np.int32)
        return (images, labels), None


@dataclass(frozen=True, kw_only=True)
class RandomTexts:
    length: int
    vocabulary: int

    def load(self, examples):
        tokens = np.random.default_rng(0).integers(self.vocabulary, size=(examples, self.length + 1), dtype=np.int32)
        return (tokens[:, :-1].copy(), tokens[:, 1:].copy()), None


class Kind(enum.Enum):
    WHOLE = "shuffled data, an evaluation each epoch, and each contender's own logs and checkpoints"
    STEPS = "training steps alone, in float32 on a CPU"
    ACCELERATOR = "training steps alone, in bfloat16, on batches that come from the host"


@dataclass(frozen=True, kw_only=True)
class Job:
    kind: Kind
    model: str  # the name of its class
    sizes: dict = field(default_factory=dict)  # that class's arguments
    data: FashionMNIST | RandomImages | RandomTexts
    examples: int
    batch_size: int
    epochs: int = 4
    learning_rate: float = 1e-3
    adapters_only: bool = False
    evaluates: bool = True  # each epoch, if the data has a test set
    least_accuracy: float | None = None  # below this, a contender has not learned and its time does not count

    @property
    def steps_per_epoch(self):
        return math.ceil(self.examples / self.batch_size)

    def load(self):
        """The training and the test set, each as inputs and labels. Made-up data has no test set."""
        return self.data.load(self.examples)

    def for_warm_steps(self):
        return replace(self, epochs=max(self.epochs, 4), evaluates=False)

    def batches(self, data):
        return list(zip(*(np.split(array, self.steps_per_epoch) for array in data), strict=True))

    def shuffled_batches(self, data, epoch):
        order = np.random.default_rng(epoch).permutation(len(data[0]))
        for start in range(0, len(order), self.batch_size):
            rows = order[start : start + self.batch_size]
            yield data[0][rows], data[1][rows]


long_job = partial(Job, kind=Kind.WHOLE, data=FashionMNIST(test_examples=10_000), examples=60_000, epochs=10)
short_job = partial(Job, kind=Kind.WHOLE, data=FashionMNIST(test_examples=2_133), examples=12_800, epochs=2)
WORKLOADS = {
    "linear": long_job(model="MLP", sizes={"widths": (784, 10)}, batch_size=32, least_accuracy=0.82),
    "mlp": long_job(model="MLP", sizes={"widths": (784, 128, 128, 10)}, batch_size=128, least_accuracy=0.86),
    "cnn": short_job(model="CNN", batch_size=128, least_accuracy=0.76),
    "transformer": short_job(
        model="Transformer", sizes={"width": 64, "heads": 4, "depth": 2}, batch_size=128, least_accuracy=0.62
    ),
    # Four arrays a block, and four around them: 508 in all.
    "deep": short_job(model="Deep", sizes={"width": 32, "depth": 126}, batch_size=128, least_accuracy=0.68),
}


def made_up(model, data, *, steps, batch_size, kind=Kind.STEPS, learning_rate=1e-3, adapters_only=False, **sizes):
    """A job of `steps` whole batches an epoch."""
    return Job(
        kind=kind,
        model=model,
        sizes=sizes,
        data=data,
        examples=steps * batch_size,
        batch_size=batch_size,
        learning_rate=learning_rate,
        adapters_only=adapters_only,
    )


resnet = partial(made_up, "ResNet", RandomImages(side=32, classes=10))
REAL_MODELS = {
    "resnet": resnet(steps=12, batch_size=64, widths=(16, 32, 64)),
    "gpt": made_up("GPT", RandomTexts(length=128, vocabulary=4096), steps=12, batch_size=16, width=192, depth=3),
    "lora": made_up(
        "LoRA",
        RandomTexts(length=64, vocabulary=50257),
        steps=3,
        batch_size=4,
        adapters_only=True,
        name="distilbert/distilgpt2",
        rank=8,
    ),
    "wide": resnet(steps=4, batch_size=16, widths=(64, 128, 256)),
    "depthwise": resnet(steps=4, batch_size=32, widths=(32, 64, 128), depthwise=True),
    "decoder": made_up(
        "Decoder", RandomTexts(length=768, vocabulary=2048), steps=4, batch_size=2, width=192, depth=3, heads=6
    ),
    "lstm": made_up("LSTM", RandomTexts(length=64, vocabulary=512), steps=8, batch_size=32, width=256, depth=2),
    "unet": made_up(
        "UNet", RandomImages(side=64, classes=4, per_pixel=True), steps=6, batch_size=8, widths=(16, 32, 64)
    ),
    "vit": made_up(
        "ViT", RandomImages(side=32, classes=10), steps=6, batch_size=32, patch=4, width=192, depth=4, heads=3
    ),
    "long": made_up("GPT", RandomTexts(length=1024, vocabulary=512), steps=4, batch_size=2, width=128, depth=2),
}

resnet50 = partial(made_up, "ResNet50", kind=Kind.ACCELERATOR, learning_rate=3e-4)
gpt2 = partial(made_up, "GPT2", kind=Kind.ACCELERATOR, learning_rate=3e-4)
ACCELERATOR = {
    "resnet": resnet50(
        RandomImages(side=224, classes=1000, uint8=True), steps=16, batch_size=256, width=64, depths=(3, 4, 6, 3)
    ),
    "gpt": gpt2(RandomTexts(length=1024, vocabulary=50304), steps=16, batch_size=16, width=768, heads=12, depth=12),
}
ACCELERATOR_TINY = {
    "resnet": resnet50(RandomImages(side=16, classes=10, uint8=True), steps=2, batch_size=4, width=4, depths=(1,)),
    "gpt": gpt2(RandomTexts(length=8, vocabulary=32), steps=2, batch_size=4, width=8, heads=2, depth=1),
}
