"""Tunes a sentence embedding to find a function's name from its description, with the batch's others as negatives.

The pairs are the functions of Python's standard library, and the first lines of their docstrings.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

from nnxfit import Best, fit, gradient_step, predict
from nnxfit.data import Batches, split
from nnxfit.models import pretrained, save_pretrained

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
flags.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
flags.add_argument("--pairs", type=int, default=2400)
flags.add_argument("--epochs", type=int, default=3)
args = flags.parse_args()

described = {}
for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__") and ast.get_docstring(node):
            described.setdefault(ast.get_docstring(node).splitlines()[0], f"{path.stem}.{node.name}")
pairs = list({name: text for text, name in described.items()}.items())[: args.pairs]  # no name or text comes twice
tokenizer = AutoTokenizer.from_pretrained(args.model)


def tokens(texts, length):
    return dict(tokenizer(list(texts), max_length=length, padding="max_length", truncation=True, return_tensors="np"))


def as_fields(part):
    names, texts = zip(*part, strict=True)
    return {"name": tokens(names, 14), "text": tokens(texts, 20)}


def objective(model, batch):
    similarity = 20 * model(**batch["text"]) @ model(**batch["name"]).T  # the embeddings have the length 1
    own = jnp.arange(len(similarity))
    return optax.softmax_cross_entropy_with_integer_labels(similarity, own), {"found": similarity.argmax(1) == own}


def share_found(model):
    """How often a description's nearest name, among all those of the test set, is its own."""
    nearest = (predict(model, test["text"]) @ predict(model, test["name"]).T).argmax(1)
    return np.mean(nearest == np.arange(len(nearest)))


rest, test = split(pairs, 0.2, seed=0)
train, validation, test = map(as_fields, (*split(rest, 0.1, seed=0), test))
train, validation = (Batches(part, 48, drop_remainder=True) for part in (train, validation))

model = pretrained(args.model, head="embedding")
before = share_found(model)
rate = optax.cosine_onecycle_schedule(args.epochs * len(train), 1e-4)
optimizer = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.PathContains("blocks"))
options = {"num_epochs": args.epochs, "task": "other", "best": Best("loss"), "restore_best": True}
fit(model, train, validation, optimizer, train_step=gradient_step(objective), **options)
print(f"found among {len(test['name']['input_ids'])} names: {before:.3f} before, {share_found(model):.3f} after")
save_pretrained(model, "embedder")  # sentence-transformers loads this folder
