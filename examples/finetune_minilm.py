"""Fine-tunes MiniLM to tell the subject of a quotation. The texts have different lengths, and are padded and masked."""

import argparse
from pathlib import Path

import numpy as np
import optax
from tokenizers import Tokenizer

from nnxfit import evaluate, fit
from nnxfit.data import Batches, split
from nnxfit.models import pretrained

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SUBJECTS = ["computers", "food", "law", "politics", "science", "startrek"]

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
flags.add_argument("--data", type=Path, default="/usr/share/games/fortunes", help="from Debian's package fortunes")
flags.add_argument("--subset", type=int, default=200, help="the most texts of one subject")
flags.add_argument("--length", type=int, default=48, help="the most tokens of one text")
flags.add_argument("--epochs", type=int, default=2)
args = flags.parse_args()

tokenizer = Tokenizer.from_pretrained(NAME)
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0 needs this step
examples = []
for label, subject in enumerate(SUBJECTS):
    texts = (args.data / subject).read_text(encoding="utf-8").split("\n%\n")[:-1]
    for text in np.random.default_rng(0).permutation(texts)[: args.subset].tolist():
        encoded = tokenizer.encode(text)  # this tokenizer pads to 128, which is undone here
        length = min(sum(encoded.attention_mask), args.length)
        examples.append({"input_ids": list(encoded.ids)[:length], "attention_mask": [1] * length, "label": label})

rest, test = split(examples, 0.2, seed=0, stratify=True)
train, validation = split(rest, 0.1, seed=0, stratify=True)
batches = Batches(train, 16, pad=True)
model = pretrained(NAME, classes=len(SUBJECTS))
rate = optax.cosine_onecycle_schedule(args.epochs * len(batches), 2e-4)
fit(model, batches, Batches(validation, 16, pad=True), optax.adamw(rate), num_epochs=args.epochs, restore_best=True)

accuracy = evaluate(model, Batches(test, 16, pad=True))["accuracy"]
most_common = np.bincount([each["label"] for each in test]).max() / len(test)
print(f"test accuracy {accuracy:.4f}; always the most common subject {most_common:.4f}")
