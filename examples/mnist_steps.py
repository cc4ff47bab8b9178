"""A job counted in steps: a budget of samples, regular evaluation, the best three kept, early stopping."""

import common
import optax
from flax import nnx

from nnxfit import Best, EarlyStop, Period, fit
from nnxfit.models import MLP

flags = common.parser(__doc__)
flags.add_argument("--samples", type=int, default=2_000_000)
flags.add_argument("--eval-steps", type=int, default=250)
args = flags.parse_args()
train, test = common.load(args)

run = fit(
    MLP((784, 256, 10), rngs=nnx.Rngs(0)),
    train,
    test,
    optax.adam(1e-3),
    until=Period(samples=args.samples),
    eval_freq=Period(steps=args.eval_steps),
    best=Best("accuracy", keep=3),
    callbacks=[EarlyStop(patience=Period(steps=6 * args.eval_steps))],
    log_name="steps",
)
print("kept:", *sorted(path.name for path in run.ckpt_dir.glob("best-*")))
run.plot("curves.png")
