"""The job of examples/lora_gpt2.py in nnxfit and in PyTorch with PEFT: the loss, the time and the peak memory.

Each runs in a process of its own, on the same texts in the same order. The clock starts with the libraries imported
and the model in the cache, and covers loading, scoring, one epoch, scoring again and saving the adapter.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from harness import in_new_process, peak_megabytes, print_header, print_row

MODEL, RANK, ALPHA, RATE, DECAY, BATCH = "distilbert/distilgpt2", 8, 16, 2e-3, 1e-4, 8


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def ours(train, test):
    import optax
    from flax import nnx

    from nnxfit import evaluate, fit, save_ckpt
    from nnxfit.data import Batches
    from nnxfit.models import add_lora, pretrained

    def batches(texts):
        examples = [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in texts]
        return Batches(examples, BATCH, shuffle=False, pad=True)

    start = clocks()
    model = add_lora(pretrained(MODEL), rank=RANK, alpha=ALPHA, rngs=nnx.Rngs(0))
    before = evaluate(model, batches(test))["loss"]
    optimizer = nnx.Optimizer(model, optax.adamw(RATE, weight_decay=DECAY), wrt=nnx.LoRAParam)
    run = fit(model, batches(train), batches(test), optimizer, num_epochs=1, ckpt_dir=None)
    save_ckpt(model, "adapter_model.safetensors", only=nnx.LoRAParam)
    return start, before, run.metrics["test/loss"]


def with_peft(train, test):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2LMHeadModel

    def losses(texts):
        """Each batch is padded to its longest text, and comes with its number of labels."""
        for i in range(0, len(texts), BATCH):
            labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(t) for t in texts[i : i + BATCH]], True, -100)
            mask = labels >= 0
            outputs = model(input_ids=labels.clamp(0), attention_mask=mask, labels=labels, use_cache=False)
            yield outputs.loss, int(mask[:, 1:].sum())

    def score():
        model.eval()
        with torch.no_grad():
            values, counts = zip(*losses(test), strict=True)
        return float(np.average([float(value) for value in values], weights=counts))

    torch.manual_seed(0)
    start = clocks()
    config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=["c_attn", "attn.c_proj"], fan_in_fan_out=True)
    model = get_peft_model(GPT2LMHeadModel.from_pretrained(MODEL), config)
    before = score()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, weight_decay=DECAY)
    model.train()
    for loss, _ in losses(train):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    after = score()
    model.save_pretrained(".", save_embedding_layers=False)
    return start, before, after


def measure(contender, train, test):
    start, before, after = {"nnxfit": ours, "PEFT": with_peft}[contender](train, test)
    seconds, busy = clocks() - start
    size = Path("adapter_model.safetensors").stat().st_size / 1e6
    return f"{before:.3f}", f"{after:.3f}", f"{seconds:.0f}", f"{busy:.0f}", f"{peak_megabytes():,.0f}", f"{size:.2f}"


def main():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--text", default="/usr/share/games/fortunes/definitions")
    flags.add_argument("--texts", type=int, default=440)
    flags.add_argument("--length", type=int, default=32)
    flags.add_argument("--torch-python", default=sys.executable, help="if PyTorch is in another environment")
    args = flags.parse_args()
    hf_hub_download(MODEL, "model.safetensors")
    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    entries = Path(args.text).read_text().split("\n%\n")[: args.texts]
    texts = [list(map(int, tokenizer.encode(" ".join(entry.split())).ids))[: args.length] for entry in entries]
    texts = [texts[i] for i in np.random.default_rng(0).permutation(len(texts))]
    held_out = len(texts) // 10
    print_header("", "test loss before", "after", "seconds", "CPU seconds", "peak MiB", "adapter MB")
    for contender, python in {"nnxfit": sys.executable, "PEFT": args.torch_python}.items():
        print_row(contender, *in_new_process(measure, contender, texts[held_out:], texts[:held_out], python=python))


if __name__ == "__main__":
    main()
