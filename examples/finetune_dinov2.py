"""Tunes DINOv2 on a small, imbalanced folder of images, beside the same model from scratch, and labels a new folder."""

from pathlib import Path

import common
import numpy as np
import optax
from flax import nnx
from PIL import Image

from nnxfit import evaluate, fit, metrics, predict
from nnxfit.data import Batches, image_folder, random_resized_crop, split
from nnxfit.models import add_lora, pretrained

NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=4)
flags.add_argument("--size", type=int, default=84, help="the side of an image, in pixels: a multiple of 14")
args = flags.parse_args()


def write(folder, data, counts, labelled=True):
    for label, count in enumerate(counts):
        (place := Path("clothes", folder, NAMES[label] * labelled)).mkdir(parents=True, exist_ok=True)
        for i in np.flatnonzero(data["label"] == label)[:count]:
            Image.fromarray(data["image"][i].squeeze()).save(place / f"{i}.png")


fashion_train, fashion_test = common.load(args)
write("train", fashion_train, np.geomspace(120, 12, 10).astype(int))  # the last class has a tenth of the first's images
write("test", fashion_test, [40] * 10)
write("new", {name: array[::-1] for name, array in fashion_test.items()}, [1] * 5, labelled=False)

train, validation = split(image_folder("clothes/train", args.size), 0.2, seed=0, stratify=True)
test = image_folder("clothes/test", args.size, classes=train.classes)
balanced = Batches(train, 25, weights=1 / np.bincount(train.labels)[train.labels], drop_remainder=True)


def crop(key, batch):
    return batch | {"image": random_resized_crop(key, batch["image"], args.size, scale=(0.7, 1.0))}


def scores(model, batch):
    logits, labels = model(batch["image"]), batch["label"]
    return {"accuracy": logits.argmax(-1) == labels, "confusion": metrics.confusion_matrix(logits, labels)}


for start in ("scratch", "pretrained"):
    model, rngs = pretrained("facebook/dinov2-small", classes=train.classes), nnx.Rngs(1)
    if start == "scratch":
        for path, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            is_factor = path[-1] in ("scale", "lambda1")
            weight[...] = np.float32(is_factor) + 0.02 * (path[-1] != "bias") * rngs.normal(weight.shape)
        trained, peak = nnx.Param, 3e-4
    else:
        add_lora(model, rank=8, rngs=rngs)
        trained, peak = nnx.Any(nnx.LoRAParam, nnx.PathContains("head")), 2e-3
    rate = optax.cosine_onecycle_schedule(args.epochs * len(balanced), peak)
    options = {"num_epochs": args.epochs, "batch_size": 50, "augment": crop, "restore_best": True, "log_name": start}
    fit(model, balanced, validation, nnx.Optimizer(model, optax.adamw(rate), wrt=trained), **options)
    found = evaluate(model, test, scores, batch_size=50)
    print(f"{start}: test accuracy {found['accuracy']:.3f}")

for name, row in zip(model.class_names, found["confusion"], strict=True):
    print(f"{name:>10}", *(f"{count:3}" for count in row))
new = image_folder("clothes/new", args.size, labelled=False)
for path, label in zip(new.paths, predict(model, new).argmax(-1), strict=True):
    print(Path(path).name, model.class_names[label])
