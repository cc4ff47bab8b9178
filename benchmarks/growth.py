"""How time and memory grow with the job, and what importing costs. Needs Linux."""

import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import in_new_process, peak_megabytes, print_header, print_row

BASE = {"examples": 20_000, "epochs": 5, "width": 128}
MAPPED_GIGABYTES, ALLOWED_GIGABYTES = 4, 2


def measure(examples, epochs, width, mapped=None):
    if mapped:  # counts private memory, and not the pages of a read-only file
        resource.setrlimit(resource.RLIMIT_DATA, (ALLOWED_GIGABYTES * 2**30,) * 2)
    import optax
    from flax import nnx

    import nnxfit

    images = (
        np.load(mapped, mmap_mode="r")
        if mapped
        else np.random.default_rng(0).integers(256, size=(examples, 784), dtype=np.uint8)
    )
    data, model = (images, np.arange(len(images)) % 10), nnxfit.models.MLP((784, width, 10), rngs=nnx.Rngs(0))
    start = time.perf_counter()
    run = nnxfit.fit(model, data, [array[:2000] for array in data], optax.adam(1e-3), num_epochs=epochs)
    assert run.step == epochs * -(-len(images) // 128)
    private = int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return time.perf_counter() - start, private if mapped else peak_megabytes()


def main():
    # The package imports its names on first use, so importing it alone would time nothing.
    script = "import time, flax.nnx; t = time.perf_counter(); from nnxfit import fit; print(time.perf_counter() - t)"
    added = statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))
    print(f"importing fit adds {added:.2f} s to importing Flax")
    print_header("job", "seconds", "ratio", "peak MiB")
    base = None
    for name, factors in {
        "base": {},
        "10x examples": {"examples": 10},
        "10x epochs": {"epochs": 10},
        "10x parameters": {"width": 10},
        "40x epochs": {"epochs": 40},
    }.items():
        seconds, megabytes = in_new_process(measure, *(size * factors.get(key, 1) for key, size in BASE.items()))
        base = base or seconds
        print_row(name, f"{seconds:.1f}", f"{seconds / base:.1f}", f"{megabytes:.0f}")
    with tempfile.TemporaryDirectory() as folder:
        path, examples = f"{folder}/images.npy", MAPPED_GIGABYTES * 2**30 // 784
        np.lib.format.open_memmap(path, "w+", np.uint8, (examples, 784))[:] = 7
        seconds, megabytes = in_new_process(measure, examples, 1, 16, path)
    print(
        f"\nan epoch of a {MAPPED_GIGABYTES} GiB memory map, with {ALLOWED_GIGABYTES} GiB allowed: "
        f"{seconds:.0f} s, {megabytes:.0f} MiB private"
    )


if __name__ == "__main__":
    main()
