"""The time of one large matrix product in XLA and in PyTorch. Their ratio differs from one processor to another."""

import statistics

import numpy as np
from harness import in_new_process, interleaved, print_header, print_row, ratio, spread, timings

SIZE, REPEATS = 2048, 5


def milliseconds(library):
    values = np.random.default_rng(0).random((SIZE, SIZE), np.float32)
    if library == "XLA":
        import jax

        array, square = jax.device_put(values), jax.jit(lambda x: x @ x)
        seconds = timings(lambda: square(array).block_until_ready(), 11)
    else:
        import torch

        tensor = torch.from_numpy(values)
        seconds = timings(lambda: tensor @ tensor, 11)
    return 1e3 * statistics.median(seconds[1:])


if __name__ == "__main__":
    results = interleaved(lambda library: in_new_process(milliseconds, library), ("XLA", "PyTorch"), REPEATS)
    print_header("ms", *results, "XLA's over PyTorch's")
    print_row(f"{SIZE} x {SIZE}, float32", *map(spread, results.values()), ratio(*results.values()))
