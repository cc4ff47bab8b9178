"""Teaches DistilBERT to tag each word of a text about Python as plain, as code, or as the name of an argument.

The text is the language reference that Python ships. A rule makes the labels from its markup, which is then removed:
it has code in "quotes" and arguments between *stars*.
"""

import argparse
import re
from pydoc_data.topics import topics

import optax
from flax import nnx
from transformers import AutoTokenizer

from nnxfit import Best, evaluate, fit, metrics
from nnxfit.data import Batches, split
from nnxfit.models import pretrained

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
flags.add_argument("--model", default="distilbert/distilbert-base-uncased")
flags.add_argument("--passages", type=int, default=700)
flags.add_argument("--epochs", type=int, default=2)
args = flags.parse_args()

TAGS, WORDS = {"": 0, '"': 1, "*": 2}, 24
tokenizer = AutoTokenizer.from_pretrained(args.model)
paragraphs = dict.fromkeys(each for text in topics.values() for each in text.split("\n\n") if each[:1].isalpha())
spans = (span for each in paragraphs for span in re.findall(r'"[^"]+"|\*[^*]+\*|[^\s"*]+', each))
words = [(word, span[0] if span[0] in TAGS else "") for span in spans for word in span.strip('"*').split()]


def tagged(passage):
    """A word's first piece gets its tag. Later pieces and special tokens get -100, which the loss leaves out."""
    encoded = tokenizer([word for word, _ in passage], is_split_into_words=True)
    places = encoded.word_ids()
    labels = [-100 if at is None or at in places[:i] else TAGS[passage[at][1]] for i, at in enumerate(places)]
    return {"input_ids": encoded["input_ids"], "attention_mask": encoded["attention_mask"], "labels": labels}


def scores(model, batch):
    return {"f1": metrics.macro_f1(model(batch["input_ids"], batch["attention_mask"]), batch["labels"])}


examples = [tagged(words[at : at + WORDS]) for at in range(0, args.passages * WORDS, WORDS)]
rest, test = split(examples, 0.15, seed=0)
train, validation, test = (Batches(part, 16, pad=True) for part in (*split(rest, 0.15, seed=0), test))

model = pretrained(args.model, head="tokens", classes=["plain", "code", "argument"])
rate = optax.cosine_onecycle_schedule(args.epochs * len(train), 1e-4)
optimizer = nnx.Optimizer(
    model,
    optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)),
    wrt=nnx.Any(nnx.PathContains("blocks"), nnx.PathContains("head")),
)
options = {"num_epochs": args.epochs, "eval_step": scores, "best": Best("f1"), "restore_best": True, "ckpt_dir": None}
fit(model, train, validation, optimizer, **options)
print(f"test F1 over the three tags: {evaluate(model, test, scores)['f1']:.3f}; all plain would give under 0.334")
