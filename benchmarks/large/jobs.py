"""The sizes, the data and the clock, which all contenders share."""

import gc
import json
import sys
import time
import traceback
from typing import NamedTuple

import numpy as np

JOBS = ("resnet", "gpt")
EPOCHS, LEARNING_RATE = 4, 3e-4


class Size(NamedTuple):
    steps: int  # in an epoch
    batch: int
    length: int  # an image's side, or a text's tokens
    classes: int
    width: int
    depths: tuple[int, ...]  # the blocks of each stage
    heads: int = 0


SIZES = {
    "full": {
        "resnet": Size(16, 256, 224, 1000, 64, (3, 4, 6, 3)),
        "gpt": Size(16, 16, 1024, 50304, 768, (12,), heads=12),
    },
    "tiny": {"resnet": Size(2, 4, 16, 10, 4, (1,)), "gpt": Size(2, 4, 8, 32, 8, (1,), heads=2)},
}


def bottlenecks(size):
    """Each block's input channels, inner channels and stride. It puts out four times its inner channels."""
    inputs = size.width
    for stage, depth in enumerate(size.depths):
        for block in range(depth):
            yield inputs, size.width << stage, 2 if stage and not block else 1
            inputs = 4 * size.width << stage


def made_up(job, size):
    """An epoch's batches, on the host."""
    random, shape = np.random.default_rng(0), (size.steps, size.batch)
    if job == "gpt":
        tokens = random.integers(size.classes, size=(*shape, size.length + 1), dtype=np.int32)
        return list(zip(tokens[..., :-1].copy(), tokens[..., 1:].copy(), strict=True))
    images = random.integers(256, size=(*shape, size.length, size.length, 3), dtype=np.uint8)
    return list(zip(images, random.integers(size.classes, size=shape, dtype=np.int32), strict=True))


def serve(train, device):
    """Prints a line for each contender on the command line: the median step of the epochs after the first.

    `train(name, job, size, batches, tick)` calls `tick` when the device has ended an epoch, and returns the last
    epoch's mean loss.
    """
    for name in sys.argv[2:]:
        for job, size in SIZES[sys.argv[1]].items():
            ticks = []
            try:
                loss = train(name, job, size, made_up(job, size), lambda *_, t=ticks: t.append(time.perf_counter()))
            except Exception:  # the others still count
                traceback.print_exc()
            else:
                seconds = float(np.median(np.diff(ticks))) / size.steps
                print(
                    json.dumps({"job": job, "name": name, "device": device, "seconds": seconds, "loss": loss}),
                    flush=True,
                )
            gc.collect()
