"""Natural gradient with Kronecker factors. With the default loss, the optimizer is all that changes."""

import common
import optax
from flax import nnx

from nnxfit import Period, fit
from nnxfit.models import MLP
from nnxfit.optim import kronecker_fisher, precondition

flags = common.parser(__doc__)
flags.add_argument("--steps", type=int, default=300)
args = flags.parse_args()
train, test = common.load(args)

tx = optax.chain(
    precondition(kronecker_fisher()),
    optax.sgd(optax.cosine_decay_schedule(0.05, args.steps), momentum=0.7, nesterov=True),
)
model = MLP((784, 256, 128, 10), rngs=nnx.Rngs(0))
fit(model, train, test, tx, until=Period(steps=args.steps), eval_freq=Period(steps=50), log_name="natural")
