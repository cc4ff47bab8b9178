"""What saving costs: each process's memory against their number, and the disk and time that frozen weights take."""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import nnxfit
from nnxfit.models import MLP, add_lora

DATA = (np.random.default_rng(0).random((32, 6), np.float32), np.arange(32, dtype=np.int32) % 3)
QUIET = {"batch_size": 16, "log_dir": None, "progress": False, "best": nnxfit.Best("loss", keep=2)}


def build(width):
    return MLP((6, *[width] * 9, 3), rngs=nnx.Rngs(0))


def sharded(width, processes, me, port, saves):
    """Prints this process's peak resident memory."""
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, processes, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    arguments = {"ckpt_dir": f"checkpoints{processes}", "resume": True} if saves else {"ckpt_dir": None}
    nnxfit.fit(nnxfit.fsdp(build(width)), DATA, DATA, optax.adam(1e-4), num_epochs=1, **QUIET | arguments)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def peaks(width, processes, saves):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(2 // processes), "JAX_PLATFORMS": "cpu"}
    commands = [
        [sys.executable, Path(__file__).resolve(), "--worker", json.dumps([width, processes, me, port, saves])]
        for me in range(processes)
    ]
    with tempfile.TemporaryDirectory() as folder:
        jobs = [subprocess.Popen(each, cwd=folder, env=variables, stdout=subprocess.PIPE) for each in commands]
        return max(int(job.communicate()[0].split()[-1]) for job in jobs)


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
    flags.add_argument("--worker", help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.worker:
        return sharded(*json.loads(args.worker))
    print("| Processes | peak MiB of one, not saving | saving |\n| --- | --- | --- |")
    for processes in (1, 2):
        without, saving = (peaks(args.width, processes, saves) for saves in (False, True))
        print(f"| {processes} | {without:,} | {saving:,} |", flush=True)
    print("\n| Trained | 2 best models and 3 checkpoints, against the model | seconds of a later save |")
    print("| --- | --- | --- |")
    for name, wrt in {"everything": nnx.Param, "LoRA": nnx.LoRAParam}.items():
        print("| {} | {:.2f}x | {:.2f} |".format(name, *periodic_saves(args.width, wrt)))
    return None


if __name__ == "__main__":
    main()
