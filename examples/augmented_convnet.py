"""Trains a conv net with augmentation on the device, Muon and label smoothing.

A validation split chooses the model. The test set is scored once, at the end.
"""

import common
import jax
import numpy as np
import optax
from flax import nnx

import nnxfit

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=12)
flags.add_argument("--filters", type=int, default=32)
flags.add_argument("--shift", type=int, default=1, help="pixels of random shift, beside mirroring")
args = flags.parse_args()
train, test = common.load(args)
train, validation = nnxfit.data.split(train, 1 / 15, seed=0)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, *, pool=False, padding="SAME", rngs):
        self.conv = nnx.Conv(inputs, outputs, (3, 3), padding=padding, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)
        self.pool = pool

    def __call__(self, x):
        x = self.conv(x)
        if self.pool:  # before the norm, which then has a quarter of the work
            x = nnx.max_pool(x, (2, 2), (2, 2))
        return nnx.relu(self.norm(x))


class ConvNet(nnx.Module):
    def __init__(self, channels, filters, *, rngs):
        self.blocks = nnx.Sequential(
            Block(channels, filters, pool=True, rngs=rngs),
            Block(filters, 2 * filters, rngs=rngs),
            Block(2 * filters, 2 * filters, pool=True, rngs=rngs),
            Block(2 * filters, 4 * filters, rngs=rngs),
            Block(4 * filters, 4 * filters, pool=True, rngs=rngs),
            Block(4 * filters, 6 * filters, padding="VALID", rngs=rngs),
        )
        self.head = nnx.Linear(6 * filters, 10, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, images):
        return self.head(self.blocks(images / 127.5 - 0.5).mean((1, 2)))


def augment(key, batch):
    keys = nnx.Rngs(key)
    images = nnxfit.data.mirror(keys(), batch["image"])
    return batch | {"image": nnxfit.data.shift(keys(), images, args.shift) if args.shift else images}


def kernel_axes(array):
    """Muon trains the convolutions, as matrices of inputs by outputs. It leaves the rest to Adam."""
    return optax.contrib.MuonDimensionNumbers((0, 1, 2), 3) if array.ndim == 4 else None


batches = nnxfit.data.Batches(train, 128, drop_remainder=True)
steps = args.epochs * len(batches)


def up_and_down(peak):
    warmup = steps // 20
    lines = [optax.linear_schedule(peak / 10, peak, warmup), optax.linear_schedule(peak, 0, steps - warmup)]
    return optax.join_schedules(lines, [warmup])


tx = optax.contrib.muon(
    up_and_down(0.03),
    beta=0.8,
    weight_decay=0.05,
    adam_learning_rate=up_and_down(0.01),
    muon_weight_dimension_numbers=lambda params: jax.tree.map(kernel_axes, params),
)
run = nnxfit.fit(
    ConvNet(train["image"].shape[-1], args.filters, rngs=nnx.Rngs(0)),
    batches,
    validation,  # fit logs its scores under "test/"
    tx,
    nnxfit.metrics.cross_entropy(smoothing=0.1),
    num_epochs=args.epochs,
    log_name="convnet",
    hparams=args,
    augment=augment,
    restore_best=True,
)

plain, mirrored = (nnxfit.predict(run.model, images) for images in (test["image"], test["image"][:, :, ::-1]))
print(f"validation accuracy {run.best.value:.4f}")
print(f"test accuracy {np.mean(plain.argmax(-1) == test['label']):.4f}")
print(f"test accuracy with the mirror image averaged in {np.mean((plain + mirrored).argmax(-1) == test['label']):.4f}")
