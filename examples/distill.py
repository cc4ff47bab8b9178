"""Distils a frozen conv net into a small MLP (Hinton et al., 2015), which sees the teacher's outputs and no label."""

import common
import jax
import optax
from flax import nnx

from nnxfit import evaluate, fit, gradient_step
from nnxfit.data import split
from nnxfit.models import MLP, ConvNet

flags = common.parser(__doc__)
flags.add_argument("--labels", type=int, default=3000, help="how many images have a label")
flags.add_argument("--epochs", type=int, default=12)
flags.add_argument("--temperature", type=float, default=3.0)
flags.set_defaults(subset=24_000)
args = flags.parse_args()

images, test = common.load(args)
pool, validation = split(images, 0.1, seed=0)
labelled = {name: array[: args.labels] for name, array in pool.items()}
options = {"batch_size": 64, "restore_best": True, "progress": False}

teacher = ConvNet(1, 10, rngs=nnx.Rngs(0))
fit(teacher, labelled, validation, num_epochs=args.epochs, log_name="teacher", **options)
teacher.eval()  # the objective closes over it, so it is not trained and its statistics stay


def objective(student, batch):
    targets = jax.nn.softmax(teacher(batch["image"]) / args.temperature)
    return args.temperature**2 * optax.softmax_cross_entropy(student(batch["image"]) / args.temperature, targets)


def accuracy(student, batch):
    return {"accuracy": student(batch["image"]).argmax(-1) == batch["label"]}


alone, student = (MLP((784, 128, 10), rngs=nnx.Rngs(1)) for _ in range(2))
fit(alone, labelled, validation, num_epochs=4 * args.epochs, log_name="alone", **options)
unlabelled, step = {"image": pool["image"]}, gradient_step(objective)
fit(student, unlabelled, validation, None, None, args.epochs, accuracy, train_step=step, log_name="student", **options)
for name, model in {"teacher": teacher, "MLP from the labels": alone, "MLP from the teacher": student}.items():
    print(f"{name}: test accuracy {evaluate(model, test)['accuracy']:.3f}")
