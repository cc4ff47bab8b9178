"""Adapts distilgpt2 to a joke dictionary with LoRA, saves the adapter, and merges it in a new process."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from tokenizers import Tokenizer

from nnxfit import evaluate, fit, load_ckpt, predict, save_ckpt
from nnxfit.data import Batches, split
from nnxfit.models import add_lora, merge_lora, pretrained

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
flags.add_argument("--text", default="/usr/share/games/fortunes/definitions", help="from Debian's package fortunes")
flags.add_argument("--texts", type=int, default=440, help="how many entries to use")
flags.add_argument("--length", type=int, default=32, help="the most tokens of each")
flags.add_argument("--merge", action="store_true", help="only load and merge the adapter of an earlier run")
args = flags.parse_args()

tokenizer = Tokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0 needs this step
entries = Path(args.text).read_text().split("\n%\n")[: args.texts]
tokenised = (list(tokenizer.encode(" ".join(entry.split())).ids)[: args.length] for entry in entries)
texts = [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in tokenised]
train, test = (Batches(part, 8, pad=True) for part in split(texts, 0.1, seed=0))
prompt = np.array([tokenizer.encode("Optimist, n.:").ids])

model = add_lora(pretrained("distilbert/distilgpt2"), rank=8, alpha=16, rngs=nnx.Rngs(0))
if args.merge:
    merged = merge_lora(load_ckpt(model, "adapter.safetensors"))
    print(f"merged logits differ by {np.abs(predict(merged, prompt) - np.load('logits.npy')).max():.1e}")
else:
    before = evaluate(model, test)["loss"]
    optimizer = nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.LoRAParam)
    run = fit(model, train, test, optimizer, num_epochs=1, ckpt_dir=None)
    print(f"perplexity {np.exp(before):.1f} -> {np.exp(run.metrics['test/loss']):.1f}")
    save_ckpt(model, "adapter.safetensors", only=nnx.LoRAParam)
    print(f"adapter: {Path('adapter.safetensors').stat().st_size / 1e6:.2f} MB", flush=True)
    np.save("logits.npy", predict(model, prompt))
    subprocess.run([sys.executable, *sys.argv, "--merge"], check=True)
