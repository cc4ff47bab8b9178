"""SmolLM2-135M in nnxfit and in PyTorch: tuning with LoRA beside TRL, generating beside Transformers, and attention.

Each measurement has a process of its own. The clock of the tuning job starts with the libraries imported and the model
in the cache, and covers loading, tokenising, one epoch, scoring the test set and saving the adapter.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from harness import in_new_process, interleaved, peak_megabytes, print_header, print_row, ratio, spread, timings

MODEL, RANK, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 1e-3
BATCH, LENGTH, ROWS = 8, 256, 2  # two packed rows hold about as many examples as one of TRL's batches
NEW_TOKENS = 64
ATTENTION = (2, 1024, 6, 32)  # texts, tokens, heads, and the width of a head


def conversations(path, count):
    """Each asks for the rest of a quotation."""
    entries = [entry.split() for entry in Path(path).read_text().split("\n%\n")]
    entries = [words for words in entries if len(words) >= 4]
    chosen = [entries[i] for i in np.random.default_rng(0).permutation(len(entries))[:count]]
    return [
        {
            "prompt": [{"role": "user", "content": "Go on: " + " ".join(words[: len(words) // 2])}],
            "completion": [{"role": "assistant", "content": " ".join(words[len(words) // 2 :])}],
        }
        for words in chosen
    ]


def tune_with_nnxfit(train, test, remat=False):
    import optax
    from flax import nnx
    from transformers import AutoTokenizer

    from nnxfit import fit
    from nnxfit.data import Batches, tokenize
    from nnxfit.models import add_lora, pretrained, save_pretrained

    start = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    train, test = (Batches(tokenize(part, tokenizer, max_length=LENGTH), ROWS, pack=LENGTH) for part in (train, test))
    model = add_lora(pretrained(MODEL, remat=remat), rank=RANK, rngs=nnx.Rngs(0))
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(RATE))
    run = fit(model, train, test, nnx.Optimizer(model, tx, wrt=nnx.LoRAParam), num_epochs=1, ckpt_dir=None)
    save_pretrained(model, "adapter")
    return time.perf_counter() - start, run.step


def tune_with_trl(train, test, **options):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    start = time.perf_counter()
    settings = SFTConfig(
        output_dir="run",
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_length=LENGTH,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **options,
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        settings,
        train_dataset=Dataset.from_list(train),
        eval_dataset=Dataset.from_list(test),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        peft_config=LoraConfig(
            r=RANK, lora_alpha=RANK, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM"
        ),
    )
    trainer.train()
    trainer.evaluate()
    trainer.model.save_pretrained("adapter", save_embedding_layers=False)
    return time.perf_counter() - start, trainer.state.global_step


TUNERS = {
    "nnxfit": (tune_with_nnxfit, {}),
    "nnxfit, remat=True": (tune_with_nnxfit, {"remat": True}),
    "TRL": (tune_with_trl, {}),
    "TRL, grouped by length": (tune_with_trl, {"train_sampling_strategy": "group_by_length"}),
}


def tune(name, train, test):
    function, options = TUNERS[name]
    seconds, updates = function(train, test, **options)
    return seconds, peak_megabytes(), updates, in_new_process(loss_in_peft, Path("adapter").resolve(), test)


def loss_in_peft(adapter, test):
    """Every adapter is scored alike: in PEFT, on each answer up to its end token. None scores the base model."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model, losses = PeftModel.from_pretrained(model, adapter) if adapter else model, []
    for example in test:
        prompt = tokenizer.apply_chat_template(example["prompt"], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(prompt + tokenizer.encode(example["completion"][0]["content"]) + [tokenizer.eos_token_id])
        with torch.no_grad():
            each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[len(prompt) - 1 :].tolist()
    return float(np.mean(losses))


def token_milliseconds(library, examples):
    """Greedy, with no end token, so that both make the same number of tokens. Reading the prompts is included."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts = tokenizer.apply_chat_template([each["prompt"] for each in examples], add_generation_prompt=True)
    if library == "nnxfit":
        from nnxfit.models import generate, pretrained

        model = pretrained(MODEL)

        def work():
            generate(model, prompts["input_ids"], max_new_tokens=NEW_TOKENS, stop=[])
    else:
        import torch
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        model.generation_config.eos_token_id, batch = None, tokenizer.pad(prompts, return_tensors="pt")

        def work():
            model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)

    return 1000 * statistics.median(timings(work, 3)[1:]) / NEW_TOKENS


def attention_milliseconds(library):
    arrays = np.random.default_rng(0).standard_normal((4, *ATTENTION), np.float32)
    if library == "PyTorch":
        import torch

        *inputs, cotangent = (torch.tensor(x).transpose(1, 2).requires_grad_() for x in arrays)

        def work():
            outputs = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
            torch.autograd.grad(outputs, inputs, cotangent)
    else:
        import jax

        from nnxfit.models import attention

        @jax.jit
        def both_ways(query, key, value, cotangent):
            outputs, backward = jax.vjp(lambda *inputs: attention(*inputs, causal=True), query, key, value)
            return outputs, backward(cotangent)

        arrays = jax.device_put(list(arrays))

        def work():
            jax.block_until_ready(both_ways(*arrays))

    return 1000 * statistics.median(timings(work, 43)[3:])


def race_tuning(train, test, repeats):
    results = interleaved(lambda name: in_new_process(tune, name, train, test), TUNERS, repeats)
    print(f"\nThe test loss before tuning is {in_new_process(loss_in_peft, None, test):.3f}.")
    print_header("", "seconds", "nnxfit's over it", "peak MiB", "nnxfit's over it", "updates", "test loss")
    our_seconds, our_memory, _, _ = zip(*results["nnxfit"], strict=True)
    for name, rows in results.items():
        seconds, memory, updates, losses = zip(*rows, strict=True)
        costs = spread(seconds), ratio(our_seconds, seconds), spread(memory), ratio(our_memory, memory)
        print_row(name, *costs, updates[0], f"{statistics.median(losses):.3f}")


def race(title, function, other, arguments, repeats):
    results = interleaved(lambda library: in_new_process(function, library, *arguments), ["nnxfit", other], repeats)
    print_header("", "nnxfit", other, "ratio")
    print_row(title, *map(spread, results.values()), ratio(*results.values()))


def main():
    from huggingface_hub import hf_hub_download

    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--only", choices=["tuning", "generate", "attention"])
    flags.add_argument("--text", default="/usr/share/games/fortunes/people", help="from Debian's package fortunes")
    flags.add_argument("--examples", type=int, default=128, help="to train on. A quarter as many more are the test set")
    flags.add_argument("--repeats", type=int, default=3)
    args = flags.parse_args()
    hf_hub_download(MODEL, "model.safetensors")
    examples = conversations(args.text, args.examples + args.examples // 4)
    if args.only in (None, "tuning"):
        race_tuning(examples[: args.examples], examples[args.examples :], args.repeats)
    for count in (1, 8) if args.only in (None, "generate") else ():
        race(f"ms a token, {count} at once", token_milliseconds, "Transformers", [examples[:count]], args.repeats)
    if args.only in (None, "attention"):
        race("attention, ms", attention_milliseconds, "PyTorch", [], args.repeats)


if __name__ == "__main__":
    main()
