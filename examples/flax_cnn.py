"""A conv net written as Flax's tutorials write them: its dropout gets `rngs` at the call. It needs no objective."""

import common
import optax
from flax import nnx

from nnxfit import evaluate, fit, load_ckpt, lr_schedule
from nnxfit.data import Batches


class CNN(nnx.Module):
    def __init__(self, *, rngs):
        self.conv1 = nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm1 = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), use_bias=False, rngs=rngs)
        self.norm2 = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 32, 128, rngs=rngs)
        self.dropout = nnx.Dropout(0.25)  # it holds no random stream
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, image, rngs):
        x = nnx.max_pool(nnx.relu(self.norm1(self.conv1(image / 255))), (2, 2), (2, 2))
        x = nnx.max_pool(nnx.relu(self.norm2(self.conv2(x))), (2, 2), (2, 2))
        x = nnx.relu(self.hidden(x.reshape(x.shape[0], -1)))
        return self.head(self.dropout(x, rngs=rngs))


flags = common.parser(__doc__)
flags.add_argument("--epochs", type=int, default=3)
args = flags.parse_args()
train, test_ds = common.load(args)
train_ds = Batches(train, 128)

model = CNN(rngs=nnx.Rngs(0))
schedule = lr_schedule(5e-3, len(train_ds), epochs=args.epochs, warmup=args.epochs / 3)
optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
run = fit(model, train_ds, test_ds, optimizer, num_epochs=args.epochs, log_name="cnn")

print(f"reloaded accuracy {evaluate(load_ckpt(model, run.ckpt_dir), test_ds)['accuracy']:.4f}")
