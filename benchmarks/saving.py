"""What saving costs: each process's memory against their number, and the disk and time that frozen weights take."""

import argparse
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
from flax import nnx
from harness import in_new_process, peak_megabytes, print_header, print_row
from memory import DATA, build

import nnxfit
from nnxfit.models import add_lora

QUIET = {"batch_size": 16, "log_dir": None, "progress": False, "best": nnxfit.Best("loss", keep=2)}


def sharded(width, processes, me, port, saves):
    """This process's peak resident memory."""
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, processes, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    arguments = {"ckpt_dir": f"checkpoints{processes}", "resume": True} if saves else {"ckpt_dir": None}
    nnxfit.fit(nnxfit.fsdp(build(width)), DATA, DATA, optax.adam(1e-4), num_epochs=1, **QUIET | arguments)
    return int(peak_megabytes())


def peaks(width, processes, saves):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {"JAX_NUM_CPU_DEVICES": str(2 // processes), "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(processes) as pool:
        workers = [
            pool.submit(in_new_process, sharded, width, processes, me, port, saves, env=env, folder=folder)
            for me in range(processes)
        ]
        return max(worker.result() for worker in workers)


def periodic_saves(width, wrt):
    """The disk that the run takes against the model's size, and the seconds of a later save."""
    model, seconds = add_lora(build(width), rank=8, rngs=nnx.Rngs(0)), []

    def wait_for_the_disk(run):
        start = time.perf_counter()
        _ = run.best
        seconds.append(time.perf_counter() - start)

    # Each of these waits comes one step after a checkpoint and a best model.
    callbacks = [nnxfit.Checkpoint(every=1, keep=3), nnxfit.Callback(wait_for_the_disk, every=nnxfit.Period(steps=1))]
    optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=wrt)
    with tempfile.TemporaryDirectory() as folder:
        run = nnxfit.fit(model, DATA, DATA, optimizer, num_epochs=6, callbacks=callbacks, ckpt_dir=folder, **QUIET)
        used = sum({file.stat().st_ino: file.stat().st_blocks * 512 for file in run.ckpt_dir.rglob("*")}.values())
    size = sum(x.nbytes for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    return used / size, np.median(seconds[4::2])


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--width", type=int, default=3536, help="3536 gives 100M parameters")
    args = flags.parse_args()
    print_header("Processes", "peak MiB of one, not saving", "saving")
    for processes in (1, 2):
        print_row(processes, *(f"{peaks(args.width, processes, saves):,}" for saves in (False, True)))
    print_header("Trained", "2 best models and 3 checkpoints, against the model", "seconds of a later save")
    for name, wrt in {"everything": nnx.Param, "LoRA": nnx.LoRAParam}.items():
        disk, seconds = periodic_saves(args.width, wrt)
        print_row(name, f"{disk:.2f}x", f"{seconds:.2f}")


if __name__ == "__main__":
    main()
