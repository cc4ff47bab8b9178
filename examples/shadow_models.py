"""Trains shadow models on random halves of a data set, and audits what they leak about membership."""

import math

import common
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import nnxfit
from nnxfit import models, privacy

ARCHITECTURES = [
    "mlp",
    *(f"cnn{f}-3-{p}" for f in (32, 64) for p in ("max", "mean")),
    *(f"wrn28-{k}" for k in (1, 2, 10)),
]

flags = common.parser(__doc__)
flags.add_argument("--arch", choices=ARCHITECTURES, default="mlp")
flags.add_argument("--lr", type=float, default=0.1)
flags.add_argument("--batch", type=int, default=128)
flags.add_argument("--epochs", type=int, default=50)
flags.add_argument("--weight-decay", type=float, default=5e-4, help="the factor on half the kernels' squared norm")
flags.add_argument("--augment", choices=["weak", "mirror", "none"], default="weak")
flags.add_argument("--recipe", choices=["sgd", "nadam"], default="sgd", help="nadam: warmup-cosine, no averaging")
flags.add_argument("--pkeep", type=float, default=0.5)
flags.add_argument("--num-experiments", type=int, default=16)
flags.add_argument("--expid", type=int, help="train only this model; a later call without it does the audit")
flags.add_argument("--eval-epochs", type=int, help="score the held-out split this often, and keep the best model")
flags.add_argument("--save-epochs", type=int, help="also keep a checkpoint this often")
flags.add_argument("--patience", type=int, help="stop after this many epochs without a better held-out accuracy")
flags.add_argument("--seed", type=int, default=0)
flags.add_argument("--picture", default="roc.png")
args = flags.parse_args()
train, validation = common.load(args)  # the audit scores the training images alone
image, classes = train["image"][0], int(train["label"].max()) + 1
steps = args.epochs * max(int(args.pkeep * len(train["label"])) // args.batch, 1)


def network(rngs):
    if args.arch == "mlp":
        return models.MLP((image.size, 256, 128, classes), rngs=rngs)
    if args.arch.startswith("wrn"):
        return models.WideResNet(image.shape[-1], classes, width=int(args.arch.split("-")[1]), rngs=rngs)
    filters, _, pooling = args.arch.removeprefix("cnn").split("-")
    return models.ConvNet(image.shape[-1], classes, filters=int(filters), pooling=pooling, rngs=rngs)


def rate(step):
    progress = step / steps
    return args.lr * jnp.cos(progress * 7 * math.pi / 16) * jnp.minimum(progress / 0.01, 1)


def build(hparams):
    if args.recipe == "nadam":
        tx = optax.nadam(nnxfit.lr_schedule(args.lr, steps, epochs=1, warmup=0.1))
    else:
        tx = optax.chain(optax.sgd(rate, momentum=0.9), nnxfit.optim.ema(0.999))
    return network(nnx.Rngs(hparams["seed"])), tx


def augment(key, batch):
    keys = nnx.Rngs(key)
    images = nnxfit.data.mirror(keys(), batch[0])
    return nnxfit.data.shift(keys(), images, 4) if args.augment == "weak" else images, batch[1]


def objective(model, batch):
    cross_entropy, _ = nnxfit.loss_fn(model(batch[0]), batch[1])
    kernels = jax.tree.leaves(nnx.state(model, nnx.All(nnx.Param, nnx.PathContains("kernel"))))
    penalty = args.weight_decay * sum(jnp.square(kernel).sum() for kernel in kernels) / 2
    return cross_entropy + penalty, {"cross_entropy": cross_entropy, "penalty": penalty}


callbacks = []
if args.save_epochs:
    callbacks.append(nnxfit.Checkpoint(every=args.save_epochs, keep=args.epochs))
if args.patience:
    callbacks.append(nnxfit.EarlyStop(patience=args.patience))
recipe = ["arch", "lr", "epochs", "weight_decay", "augment", "recipe", "eval_epochs", "patience"]
job = {
    "num_models": args.num_experiments,
    "pkeep": args.pkeep,
    "seed": args.seed,
    "hparams": {name: getattr(args, name) for name in recipe},
    "batch_size": args.batch,
    "name": f"shadows-{args.arch}-{steps}-steps-{args.eval_epochs or 'last'}",
    "train_step": nnxfit.gradient_step(objective),
    "eval_step": nnxfit.eval_step,
    "augment": None if args.augment == "none" else augment,
    "until": nnxfit.Period(steps=steps),
    "test_ds": validation if args.eval_epochs or args.patience else None,
    "eval_freq": args.eval_epochs or 1,
    "callbacks": callbacks,
}
if args.expid is None:
    audit = privacy.audit(build, train, **job)
    print(audit)
    audit.plot(args.picture)
else:
    privacy.train_shadows(build, train, only=[args.expid], **job)
