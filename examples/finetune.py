"""Trains on five classes, then moves the frozen backbone under a new head for the other five."""

import common
import optax
from flax import nnx

from nnxfit import evaluate, fit, load_ckpt
from nnxfit.models import MLP

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=3)
args = flags.parse_args()
splits = common.load_with_validation(args)


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.backbone = MLP((784, 256, 128), rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(128, 5, rngs=rngs)

    def __call__(self, images):
        return self.head(nnx.relu(self.norm(self.backbone(images))))


def five_classes(first):
    for split in splits:
        chosen = (split["label"] >= first) & (split["label"] < first + 5)
        yield split["image"][chosen], split["label"][chosen] - first


train, validation, _ = five_classes(0)
pretrained = fit(Classifier(nnx.Rngs(0)), train, validation, num_epochs=args.epochs, log_name="first-five")

train, validation, test = five_classes(5)
head = nnx.PathContains("head")
model = load_ckpt(Classifier(nnx.Rngs(1)), pretrained.ckpt_dir, only=nnx.Not(head))
optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.All(nnx.Param, head))
fit(model, train, validation, optimizer, num_epochs=args.epochs, log_name="other-five", restore_best=True)
print(f"test accuracy {evaluate(model, test)['accuracy']:.4f}")
