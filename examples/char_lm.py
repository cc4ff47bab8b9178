"""A character language model on lines of unequal length, with a loss weighted by real tokens."""

import argparse
import math
import pydoc_data.topics
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from nnxfit import Period, Task, evaluate, fit
from nnxfit.data import split

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--text", type=Path, help="a text file; Python's language reference if not given")
flags.add_argument("--steps", type=int, default=1500)
args = flags.parse_args()

LENGTH, END = 64, ord("\n")
text = args.text.read_text(errors="replace") if args.text else "\n".join(pydoc_data.topics.topics.values())
lines = sorted({line.strip().encode()[: LENGTH - 1] for line in text.splitlines() if len(line.strip()) > 20})
tokens = np.array([list((b"\n" + line + b"\n").ljust(LENGTH + 1, b"\0")) for line in lines], np.uint8)
rest, test = split(tokens, 0.1, seed=0)
train, validation = split(rest, 0.1, seed=0)
task = Task("next_token", ignore=0)  # the lines are padded with 0


class CharModel(nnx.Module):
    def __init__(self, width, rngs):
        self.embed = nnx.Embed(256, 32, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(32, width, rngs=rngs))
        self.head = nnx.Linear(width, 256, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.rnn(self.embed(tokens.astype(jnp.int32))))


model = CharModel(128, nnx.Rngs(0))
fit(
    model,
    train,
    validation,
    optax.adam(5e-3),
    batch_size=32,
    log_name="chars",
    task=task,
    until=Period(steps=args.steps),
    eval_freq=Period(steps=min(250, args.steps)),
    restore_best=True,
)
print(f"test bits per character {evaluate(model, test, task=task)['loss'] / math.log(2):.2f}")

line, rngs, forward = np.full((1, LENGTH), END, np.uint8), nnx.Rngs(0), nnx.jit(CharModel.__call__)
for i in range(1, LENGTH):
    line[0, i] = rngs.categorical(forward(model, line)[0, i - 1] / 0.6)
print("sample:", ascii(line.tobytes().decode(errors="replace").split("\n")[1]))
