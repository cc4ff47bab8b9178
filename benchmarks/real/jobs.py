"""The sizes and the made-up data that all contenders share."""

from typing import NamedTuple

import numpy as np

EPOCHS, LEARNING_RATE = 4, 1e-3
HUB_MODEL, RANK = "distilbert/distilgpt2", 8


class Job(NamedTuple):
    family: str
    batch: int
    length: int  # an image's side, or a text's tokens
    classes: int
    widths: tuple[int, ...] = ()  # one for each block
    steps: int = 12  # in an epoch
    depthwise: bool = False
    heads: int = 4


JOBS = {
    "resnet": Job("resnet", 64, 32, 10, (16, 32, 64)),
    "gpt": Job("gpt", 16, 128, 4096, (192,) * 3),
    "lora": Job("lora", 4, 64, 50257, steps=3),
    "wide": Job("resnet", 16, 32, 10, (64, 128, 256), steps=4),
    "depthwise": Job("resnet", 32, 32, 10, (32, 64, 128), steps=4, depthwise=True),
    "long": Job("gpt", 2, 1024, 512, (128,) * 2, steps=4),
}


def blocks(job):
    """The input channels, output channels and stride of each residual block."""
    for inputs, outputs in zip((job.widths[0], *job.widths), job.widths, strict=False):
        yield inputs, outputs, 1 + (inputs != outputs)


def made_up(job):
    random, count = np.random.default_rng(0), job.steps * job.batch
    if job.family == "resnet":
        images = random.standard_normal((count, job.length, job.length, 3), np.float32)
        return images, random.integers(job.classes, size=count, dtype=np.int32)
    tokens = random.integers(job.classes, size=(count, job.length + 1), dtype=np.int32)
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()
