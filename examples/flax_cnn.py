"""A conv net as Flax's tutorials write them, whose dropout gets `rngs` at the call, in a job that is counted in steps.

It has a budget of samples, is scored every few steps, keeps the best three models, and stops early.
"""

import common
import optax
from flax import nnx

from nnxfit import Best, EarlyStop, Period, evaluate, fit, load_ckpt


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
flags.add_argument("--samples", type=int, default=160_000)
flags.add_argument("--eval-steps", type=int, default=125)
args = flags.parse_args()
train, validation, test = common.load_with_validation(args)
BATCH_SIZE = 128

model = CNN(rngs=nnx.Rngs(0))
run = fit(
    model,
    train,
    validation,
    optax.adamw(optax.cosine_onecycle_schedule(args.samples // BATCH_SIZE, 5e-3)),
    batch_size=BATCH_SIZE,
    until=Period(samples=args.samples),
    eval_freq=Period(steps=args.eval_steps),
    best=Best("accuracy", keep=3),
    callbacks=[EarlyStop(patience=Period(steps=6 * args.eval_steps))],
    log_name="cnn",
)
print("kept:", *sorted(path.name for path in run.ckpt_dir.glob("best-*")))
print(f"test accuracy {evaluate(load_ckpt(model, run.ckpt_dir), test)['accuracy']:.4f}")
