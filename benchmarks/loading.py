"""How far `pretrained` raises a process's peak memory, against the size of the weights."""

import sys

from harness import in_new_process, peak_megabytes, print_header, print_row

MODELS = (
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "microsoft/resnet-50",
    "sentence-transformers/all-MiniLM-L6-v2",
    "timm/resnet18.a1_in1k",
)


def measure(name):
    """The baseline is a process that has its libraries imported, its files downloaded and one NNX layer built."""
    import jax
    from flax import nnx
    from huggingface_hub import hf_hub_download

    from nnxfit.models import pretrained

    hf_hub_download(name, "model.safetensors")
    jax.block_until_ready(nnx.state(nnx.Linear(1, 1, rngs=nnx.Rngs(0))))
    before = peak_megabytes()
    model = pretrained(name)
    rise, weights = peak_megabytes() - before, sum(x.nbytes for x in jax.tree.leaves(nnx.state(model))) / 2**20
    return f"{weights:.0f}", f"{rise:.0f}", f"{rise / weights:.2f}"


if __name__ == "__main__":
    print_header("model", "weights, MiB", "rise of the peak, MiB", "ratio")
    for name in sys.argv[1:] or MODELS:
        print_row(name, *in_new_process(measure, name))
