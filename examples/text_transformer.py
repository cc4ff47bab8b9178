"""A small transformer puts the spaces back into text. Its batches are padded, with a mask and labels of -100."""

import argparse
import pydoc_data.topics
from pathlib import Path

import numpy as np
import optax
from flax import nnx

from nnxfit import evaluate, fit, lr_schedule, predict

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--text", type=Path, help="a text file; Python's language reference if not given")
flags.add_argument("--epochs", type=int, default=6)
args = flags.parse_args()

LENGTHS, BATCH_SIZE = (32, 64), 32  # each length is compiled once


class Block(nnx.Module):
    def __init__(self, width, *, rngs):
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.05)

    def __call__(self, x, mask, training, rngs):
        x += self.attention(self.norm1(x), mask=mask)
        update = self.down(nnx.gelu(self.up(self.norm2(x))))
        return x + self.dropout(update, deterministic=not training, rngs=rngs)


class Tagger(nnx.Module):
    def __init__(self, width, *, rngs):
        self.embed = nnx.Embed(256, width, rngs=rngs)
        self.positions = nnx.Conv(width, width, (7,), rngs=rngs)  # tells each character of its neighbours
        self.blocks = nnx.List([Block(width, rngs=rngs) for _ in range(2)])
        self.norm, self.head = nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, 2, rngs=rngs)

    def __call__(self, input_ids, attention_mask, *, training=False, rngs=None):
        x = self.embed(input_ids) * attention_mask[..., None]
        x += self.positions(x)
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None, :], training, rngs)
        return self.head(self.norm(x))


def padded(lines, length):
    """A character's label is 1 where a space follows it."""
    input_ids, labels = np.zeros((len(lines), length), np.int32), np.full((len(lines), length), -100)
    for row, line in enumerate(lines):
        words = [word.encode() for word in line.split()]
        ends = np.cumsum([len(word) for word in words])
        input_ids[row, : ends[-1]] = list(b"".join(words))
        labels[row, : ends[-1]] = np.isin(np.arange(ends[-1]), ends[:-1] - 1)
    return {"input_ids": input_ids, "attention_mask": labels != -100, "labels": labels}


def size(line):
    return len("".join(line.split()).encode())


def in_batches(lines):
    batches = []
    for shorter, length in zip((0, *LENGTHS), LENGTHS, strict=False):
        fitting = [line for line in lines if shorter < size(line) <= length]
        batches += [padded(fitting[at : at + BATCH_SIZE], length) for at in range(0, len(fitting), BATCH_SIZE)]
    random.shuffle(batches)
    return batches


text = args.text.read_text(errors="replace") if args.text else "\n".join(pydoc_data.topics.topics.values())
lines = sorted({" ".join(line.split()) for line in text.splitlines() if len(line.split()) > 2})
random = np.random.default_rng(0)
random.shuffle(lines)
held_out = len(lines) // 10
test, validation, train = map(in_batches, (lines[:held_out], lines[held_out : 2 * held_out], lines[2 * held_out :]))

model = Tagger(64, rngs=nnx.Rngs(0))
schedule = lr_schedule(5e-3, len(train), epochs=args.epochs, warmup=args.epochs / 10)
optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
fit(model, train, validation, optimizer, num_epochs=args.epochs, log_name="spaces", restore_best=True)

labels = np.concatenate([batch["labels"].ravel() for batch in test])
baseline = np.mean(labels[labels != -100] == 0)
print(f"test accuracy {evaluate(model, test)['accuracy']:.4f}, and with no spaces at all {baseline:.4f}")
joined = "thevalueofthisexpressionisreturnedtothecaller"
spaces = predict(model, padded([joined], LENGTHS[-1])).argmax(-1)[0]
print("sample:", "".join(character + " " * space for character, space in zip(joined, spaces, strict=False)))
