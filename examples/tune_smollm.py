"""Teaches SmolLM2 to write dates as 2031-03-09, and saves an adapter that PEFT can load."""

import datetime
import random

import optax
from flax import nnx
from transformers import AutoTokenizer

from nnxfit import fit
from nnxfit.data import Batches, split, tokenize
from nnxfit.models import add_lora, generate, pretrained, save_pretrained

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
days = [datetime.date(1950, 1, 1) + datetime.timedelta(n) for n in random.Random(0).sample(range(36500), 272)]
examples = [
    {
        "prompt": [{"role": "user", "content": f"Write {day:%B} {day.day}, {day.year} as YYYY-MM-DD."}],
        "completion": [{"role": "assistant", "content": day.isoformat()}],
    }
    for day in days
]
rest, test = examples[32:], examples[:32]
train, validation = split(tokenize(rest, tokenizer, max_length=256), 0.1, seed=0)
prompts = tokenizer.apply_chat_template([each["prompt"] for each in test], add_generation_prompt=True)["input_ids"]


def share_right(model):
    answers = tokenizer.batch_decode(generate(model, prompts, max_new_tokens=12), skip_special_tokens=True)
    return sum(answer == day.isoformat() for answer, day in zip(answers, days, strict=False)) / len(test)


model = add_lora(pretrained(name, remat=True), rank=8, rngs=nnx.Rngs(0))
print(f"right before: {share_right(model):.0%}")
optimizer = nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.LoRAParam)
fit(model, Batches(train, 2, pack=256), Batches(validation, 2, pack=256), optimizer, num_epochs=1)
print(f"right after: {share_right(model):.0%}")
save_pretrained(model, "adapter")  # for peft.PeftModel.from_pretrained
