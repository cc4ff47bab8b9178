"""Trains the bundled ConvNet with augmentation on the device."""

import common
import optax
from flax import nnx

import nnxfit

flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=6)
flags.add_argument("--filters", type=int, default=32)
flags.add_argument("--shift", type=int, default=0, help="pixels of random shift, beside mirroring")
args = flags.parse_args()
train, test = common.load(args)


def augment(key, batch):
    keys = nnx.Rngs(key)
    images = nnxfit.data.mirror(keys(), batch["image"])
    return batch | {"image": nnxfit.data.shift(keys(), images, args.shift) if args.shift else images}


model = nnxfit.models.ConvNet(train["image"].shape[-1], 10, filters=args.filters, rngs=nnx.Rngs(0))
batches = nnxfit.data.Batches(train, 128)
tx = optax.nadamw(nnxfit.lr_schedule(5e-3, len(batches), args.epochs, warmup=0.5), weight_decay=0.05)
nnxfit.fit(model, batches, test, tx, num_epochs=args.epochs, log_name="convnet", hparams=args, augment=augment)
