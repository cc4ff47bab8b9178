"""Finds a rate with the range test, then sweeps around it over three seeds."""

import common
import optax
from flax import nnx

import nnxfit

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=2)
args = flags.parse_args()
train, validation, test = common.load_with_validation(args)


def build(hparams):
    return nnxfit.models.MLP((784, 128, 10), rngs=nnx.Rngs(hparams["seed"])), optax.adam(hparams["lr"])


found = nnxfit.find_lr(build({"seed": 0, "lr": 0})[0], train, optax.adam)
found.plot("range_test.png")
rates = [float(f"{found.suggestion * factor:.1g}") for factor in (0.1, 0.3, 1, 10)]
table = nnxfit.sweep(build, {"lr": rates}, train, validation, seeds=range(3), name="rates", num_epochs=args.epochs)
print(table)
print("best checkpoint:", table.best.path)
table.plot("sweep.png")

model = nnxfit.load_ckpt(build({"seed": 0, "lr": 0})[0], table.best.path)
print(f"test accuracy {nnxfit.evaluate(model, test)['accuracy']:.4f}")
