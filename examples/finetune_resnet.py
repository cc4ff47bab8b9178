"""Fine-tunes ResNet-18 on a folder of images, and trains the same model from scratch beside it."""

from pathlib import Path

import common
import optax
from flax import nnx
from PIL import Image

from nnxfit import evaluate, fit
from nnxfit.data import Batches, image_folder, split
from nnxfit.models import pretrained

NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=4)
flags.add_argument("--size", type=int, default=64, help="the side of an image, in pixels")
flags.set_defaults(subset=2000)
args = flags.parse_args()

folder, fashion = Path(f"fashion-{args.subset}"), common.load(args)[0]
for i, (pixels, label) in enumerate(zip(fashion["image"], fashion["label"], strict=True)):
    (folder / NAMES[label]).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.squeeze()).save(folder / NAMES[label] / f"{i}.png")

images = image_folder(folder, size=args.size)
train, test = split(images, 0.5, seed=0, stratify=True)
batches = Batches(train, 25)

for start in ("pretrained", "scratch"):
    model, rngs = pretrained("timm/resnet18.a1_in1k", classes=len(images.classes)), nnx.Rngs(1)
    for _, layer in nnx.iter_modules(model) if start == "scratch" else ():
        if isinstance(layer, nnx.Conv):
            layer.kernel[...] = nnx.initializers.he_normal()(rngs.params(), layer.kernel.shape)
        if isinstance(layer, nnx.BatchNorm):
            nnx.update(layer, nnx.state(nnx.BatchNorm(layer.num_features, rngs=rngs)))
    rate = optax.cosine_onecycle_schedule(args.epochs * len(batches), 2e-3)
    fit(model, batches, None, optax.adamw(rate), num_epochs=args.epochs, log_name=start)
    print(f"{start}: accuracy {evaluate(model, test, batch_size=50)['accuracy']:.4f}")
