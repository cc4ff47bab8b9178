"""The classic script: an MLP or a small conv net on MNIST, or on any set like it."""

import common
import optax
from flax import nnx

import nnxfit


class SmallConvNet(nnx.Module):
    def __init__(self, image_shape, classes, rngs):
        height, width, channels = image_shape
        self.convs = nnx.List(
            [nnx.Conv(a, b, (3, 3), use_bias=False, rngs=rngs) for a, b in ((channels, 16), (16, 32))]
        )
        self.norms = nnx.List([nnx.BatchNorm(features, rngs=rngs) for features in (16, 32)])
        self.hidden = nnx.Linear(height // 4 * (width // 4) * 32, 128, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(128, classes, rngs=rngs)

    def __call__(self, images):
        x = images / 255
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.max_pool(nnx.relu(norm(conv(x))), (2, 2), (2, 2))
        return self.head(self.dropout(nnx.relu(self.hidden(x.reshape(len(x), -1)))))


flags = common.parser(__doc__, data="mnist")
flags.add_argument("--model", choices=["mlp", "conv"], default="mlp")
flags.add_argument("--epochs", type=int, default=10)
flags.add_argument("--warmup", type=float, help="epochs of warmup; 30%% of the run if not given")
flags.add_argument("--lr", type=float, default=5e-3)
flags.add_argument("--batch-size", type=int, default=128)
flags.add_argument("--seed", type=int, default=0)
flags.add_argument("--resume", action="store_true")
args = flags.parse_args()

train, test_ds = common.load(args)
train_ds = nnxfit.data.Batches(train, args.batch_size)
image, classes, rngs = train["image"][0], int(train["label"].max()) + 1, nnx.Rngs(args.seed)
if args.model == "mlp":
    model = nnxfit.models.MLP((image.size, 256, 128, classes), rngs=rngs)
else:
    model = SmallConvNet(image.shape, classes, rngs)

warmup = 0.3 * args.epochs if args.warmup is None else args.warmup
schedule = nnxfit.lr_schedule(args.lr, steps_per_epoch=len(train_ds), epochs=args.epochs, warmup=warmup)
optimizer = nnx.Optimizer(model, optax.nadam(schedule), wrt=nnx.Param)
run = nnxfit.fit(
    model,
    train_ds,
    test_ds,
    optimizer,
    num_epochs=args.epochs,
    hparams=args,
    log_name="mnist",
    seed=args.seed,
    resume=args.resume,
)
model = nnxfit.load_ckpt(model, run.ckpt_dir)
print(f"reloaded accuracy {nnxfit.evaluate(model, test_ds)['accuracy']:.4f}")
