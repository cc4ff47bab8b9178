"""Direct preference optimisation (Rafailov et al., 2023): teaches SmolLM2 to prefer the bare number as an answer."""

import argparse
import random

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from transformers import AutoTokenizer

from nnxfit import fit, gradient_step
from nnxfit.data import Batches, split, tokenize
from nnxfit.models import add_lora, pretrained, save_pretrained

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
flags.add_argument("--pairs", type=int, default=64)
flags.add_argument("--beta", type=float, default=0.1, help="higher keeps the model closer to the reference")
args = flags.parse_args()

tokenizer, draw = AutoTokenizer.from_pretrained(args.model), random.Random(0)
sums = [(draw.randrange(10, 50), draw.randrange(10, 50)) for _ in range(args.pairs)]
preferences = [
    {"prompt": f"Q: {a} + {b}?\nA:", "chosen": f" {a + b}", "rejected": f" The sum is {a + b}."} for a, b in sums
]


def as_pair(preference):
    """The tokens of the prompt with each answer, and which of them are the answer."""
    pair = {}
    for side in ("chosen", "rejected"):
        (row,) = tokenize([{"prompt": preference["prompt"], "completion": preference[side]}], tokenizer, max_length=64)
        pair |= {side: row["input_ids"], f"{side}_mask": [label >= 0 for label in row["labels"]]}
    return pair


def log_probability(model, batch, side):
    """Padding comes after a text, where a causal model needs no mask for it."""
    logits, tokens = model(batch[side])[:, :-1], batch[side][:, 1:]
    return -(optax.softmax_cross_entropy_with_integer_labels(logits, tokens) * batch[f"{side}_mask"][:, 1:]).sum(-1)


def objective(model, batch):
    chosen, rejected = (
        log_probability(model, batch, side) - log_probability(reference, batch, side) for side in ("chosen", "rejected")
    )
    return -jax.nn.log_sigmoid(args.beta * (chosen - rejected)), {"preferred": jnp.mean(chosen > rejected)}


reference = pretrained(args.model)
model = add_lora(nnx.clone(reference), rank=8, rngs=nnx.Rngs(0))  # the two share their frozen arrays
train, test = (Batches(part, 4, pad=True) for part in split(list(map(as_pair, preferences)), 0.25, seed=0))
optimizer = nnx.Optimizer(model, optax.adamw(5e-4), wrt=nnx.LoRAParam)
# One epoch gives one model, so there is nothing to choose, and the test set is scored once.
run = fit(model, train, test, optimizer, num_epochs=1, train_step=gradient_step(objective))
print(
    f"loss {run.metrics['test/loss']:.3f}, from 0.693; the chosen answer gained in {run.metrics['test/preferred']:.0%}"
)
save_pretrained(model, "dpo-adapter")
