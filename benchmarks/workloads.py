"""The jobs that every contender does: Fashion-MNIST, Adam at 1e-3, uint8 images scaled inside the model."""

import os
from typing import NamedTuple

import numpy as np

FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
LEARNING_RATE = 1e-3
TRANSFORMER_WIDTH, TRANSFORMER_HEADS, TRANSFORMER_BLOCKS = 64, 4, 2
DEEP_WIDTH, DEEP_BLOCKS = 32, 126  # four arrays a block, and four around them: 508 in all

Split = tuple[np.ndarray, np.ndarray]


class Workload(NamedTuple):
    name: str
    batch_size: int
    epochs: int
    train_examples: int
    test_examples: int
    least_accuracy: float  # below this, a contender has not learned and its time does not count


WORKLOADS = {
    each.name: each
    for each in (
        Workload("linear", 32, 10, 60_000, 10_000, 0.82),
        Workload("mlp", 128, 10, 60_000, 10_000, 0.86),
        Workload("cnn", 128, 2, 12_800, 2_133, 0.76),
        Workload("transformer", 128, 2, 12_800, 2_133, 0.62),
        Workload("deep", 128, 2, 12_800, 2_133, 0.68),
    )
}


def load(workload: Workload) -> tuple[Split, Split]:
    from nnxfit.data import read_idx

    sizes = (workload.train_examples, workload.test_examples)
    train, test = (
        (split["image"][:size], split["label"][:size].astype(np.int32))
        for split, size in zip(read_idx(FASHION_MNIST), sizes, strict=True)
    )
    return train, test


def shuffled_batches(data: Split, batch_size: int, epoch: int):
    order = np.random.default_rng(epoch).permutation(len(data[0]))
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        yield data[0][rows], data[1][rows]
