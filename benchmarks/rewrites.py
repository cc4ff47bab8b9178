"""Times a whole model's step without each of fit's rewrites for CPUs, and prints a Markdown table.

A rewrite stays only if it gains a tenth on some model.
"""

# ruff: noqa: SLF001

import argparse
import contextlib
import dataclasses
import functools
from unittest import mock

import jax
from contenders import Contender, measure
from flax import nnx
from harness import interleaved, print_header, print_row, ratio, spread, timings
from jobs import REAL_MODELS, WORKLOADS, Kind, resnet

from nnxfit._compiler import convolutions, recurrences, rewrites
from nnxfit.models import generate, pretrained


def steps_of(job, steps):
    return dataclasses.replace(job, kind=Kind.STEPS, examples=steps * job.batch_size, least_accuracy=None)


JOBS = REAL_MODELS | {
    "cnn": steps_of(WORKLOADS["cnn"], 8),
    "cnn, max pools": dataclasses.replace(steps_of(WORKLOADS["cnn"], 8), sizes={"pool": nnx.max_pool}),
    "cnn, 2 steps": steps_of(WORKLOADS["cnn"], 2),
    "narrow": resnet(steps=12, batch_size=64, widths=(8, 16, 32)),
    "five blocks": resnet(steps=8, batch_size=16, widths=(16, 32, 64, 128, 256)),  # it ends with 2 x 2 pixels
}
TOKENS = 32

# Each row is a job, and the functions of one rewrite.
ROWS = {
    "channels last": ("cnn, 2 steps", "_in_order"),
    "pairs of pixels": ("narrow", "_in_pairs"),
    "transposed kernel gradient": ("unet", "_transposed_kernel_gradient"),
    "small images": ("five blocks", "_as_product"),
    "kernels of one pixel": ("depthwise", "_as_product", "_pointwise_kernel_gradient"),
    "depthwise": ("depthwise", "_depthwise", "_depthwise_kernel_gradient"),
    "dense kernel gradient": ("decoder", "_dense_kernel_gradient"),
    "GroupNorm": ("unet", "_sum_in_two_stages"),
    "max pool": ("cnn, max pools", "_max_pool_gradient"),
    "mean pool": ("cnn", "_sum_pool", "_sum_pool_gradient"),
    "recurrences": ("lstm", "with_products_outside"),
    "one row": ("generate", "one_row_form"),
}


@contextlib.contextmanager
def without(names):
    faster_form, choose, split = rewrites._faster_form, convolutions._choose, recurrences.with_products_outside

    def fewer_forms(*arguments, **options):
        form = faster_form(*arguments, **options)
        return None if form and form.func.__name__ in names else form

    def fewer_convolutions(*arguments):
        form = choose(*arguments)
        return convolutions._plain if form.__name__ in names else form

    with (
        mock.patch.object(rewrites, "_faster_form", fewer_forms),
        mock.patch.object(convolutions, "_choose", fewer_convolutions),
        mock.patch.object(recurrences, split.__name__, (lambda program: program) if split.__name__ in names else split),
    ):
        yield


def step_milliseconds(job, names):
    with without(names):
        return measure(Contender("ours"), dataclasses.replace(job, epochs=3, evaluates=False))["ms a step"]


def token_milliseconds(model, names):
    jax.clear_caches()
    with mock.patch.object(rewrites, *names, return_value=None) if names else contextlib.nullcontext():
        seconds = timings(lambda: generate(model, [[464]], max_new_tokens=TOKENS, stop=[]), 3)
    return 1e3 * min(seconds) / TOKENS


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    flags.add_argument("--repeats", type=int, default=3)
    args = flags.parse_args()
    print_header("ms a step", "job", "with the rewrite", "without", "ratio")
    for row in args.rows:
        job, *names = ROWS[row]
        if job == "generate":
            milliseconds = functools.partial(token_milliseconds, pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
        else:
            milliseconds = functools.partial(step_milliseconds, JOBS[job])
        ours, plain = interleaved(milliseconds, [(), tuple(names)], args.repeats).values()
        print_row(row, job, spread(ours), spread(plain), ratio(ours, plain))


if __name__ == "__main__":
    main()
