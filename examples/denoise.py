"""Trains a DnCNN on patches of some photographs, and denoises others."""

import argparse

import numpy as np
import optax
from flax import nnx
from matplotlib import pyplot
from skimage import color, data, util

import nnxfit
from nnxfit import metrics

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--epochs", type=int, default=5)
flags.add_argument("--patches", type=int, default=2560)
flags.add_argument("--picture", default="denoised.png")
args = flags.parse_args()
NOISE, SIDE = 0.1, 32
random = np.random.default_rng(0)


def grey(name):
    image = util.img_as_float32(getattr(data, name)())
    return (color.rgb2gray(image) if image.ndim == 3 else image)[..., None]


def noisy_pairs(clean):
    return {"image": clean + NOISE * random.standard_normal(clean.shape, np.float32), "label": clean}


def patch(image):
    top, left = (random.integers(size - SIDE) for size in image.shape[:2])
    return image[top : top + SIDE, left : left + SIDE]


def eval_step(model, batch):
    denoised = model(batch["image"])
    return {"psnr": metrics.psnr(denoised, batch["label"]), "snr": metrics.snr(denoised, batch["label"])}


photographs = [grey(name) for name in ("astronaut", "brick", "coins", "rocket")]
train = noisy_pairs(np.stack([patch(photographs[i % len(photographs)]) for i in range(args.patches)]))
# Photographs that training never sees, each whole, as batches of one.
validation = [noisy_pairs(grey("grass")[None])]
test = [noisy_pairs(grey(name)[None]) for name in ("camera", "chelsea", "coffee")]

model = nnxfit.models.DnCNN(depth=6, filters=32, rngs=nnx.Rngs(0))
print(nnxfit.parameter_table(model))
batches = nnxfit.data.Batches(train, 16)
tx = optax.adam(optax.exponential_decay(4e-3, args.epochs * len(batches), 0.05))
run = nnxfit.fit(
    model, batches, validation, tx, metrics.mse, args.epochs, eval_step, log_name="denoise", best=nnxfit.Best("psnr")
)

model = nnxfit.load_ckpt(model, run.ckpt_dir)
before = nnxfit.evaluate(model, test, lambda _, batch: eval_step(lambda image: image, batch))["psnr"]
after = nnxfit.evaluate(model, test, eval_step)["psnr"]
print(f"test PSNR {before:.2f} dB noisy, {after:.2f} dB denoised")
shown = {"noisy": test[0]["image"], "denoised": nnxfit.predict(model, test[0]["image"]), "clean": test[0]["label"]}
figure, panels = pyplot.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
for panel, (title, image) in zip(panels, shown.items(), strict=True):
    panel.imshow(image[0, 50:306, 130:386, 0], cmap="gray", vmin=0, vmax=1)
    panel.set(title=title, xticks=[], yticks=[])
figure.savefig(args.picture, dpi=90)
