"""Natural gradient with Kronecker factors. The optimizer is all that changes."""

import common
import optax
from flax import nnx

from nnxfit import Period, fit
from nnxfit.data import Batches
from nnxfit.models import MLP
from nnxfit.optim import kronecker_fisher, precondition

flags = common.parser(__doc__)
flags.add_argument("--steps", type=int, default=300)
flags.add_argument("--batch-size", type=int, default=512)
args = flags.parse_args()
train, test = common.load(args)

fisher = kronecker_fisher(block_size=128, invert_every=4)
tx = optax.chain(
    precondition(fisher, sample_every=2, empirical_batch_size=args.batch_size),
    optax.sgd(optax.cosine_decay_schedule(0.08, args.steps), momentum=0.7, nesterov=True),
)
model = MLP((784, 256, 128, 10), rngs=nnx.Rngs(0))
batches = Batches(train, args.batch_size, drop_remainder=True)
fit(model, batches, test, tx, until=Period(steps=args.steps), eval_freq=Period(steps=50), log_name="natural")
