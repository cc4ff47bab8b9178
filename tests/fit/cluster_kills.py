"""Kills a job of two processes that trains with FSDP and saves to an S3 server, and compares with an unbroken job."""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import jax
import numpy as np
import optax
from flax import nnx
from helpers import blobs, environment, join_two_processes
from s3_server import BUCKET, S3Server, free_ports

import nnxfit
from nnxfit import Checkpoint, Period
from nnxfit._base import buckets, files
from nnxfit._store import in_bucket, locks


def worker(port, me, root, width, steps):
    join_two_processes(port, me)
    locks.SECONDS_BETWEEN_RENEWALS = 1.0  # so that each restart waits 3 s for the dead job's lease, and not 15
    model = nnxfit.fsdp(nnxfit.models.MLP((6, *[width] * 9, 3), dropout=0.1, rngs=nnx.Rngs(0)))
    Path(f"started{me}").touch()
    saving = {"resume": True, "callbacks": [Checkpoint(every=Period(steps=2), keep=2)]} if root else {}
    run = nnxfit.fit(
        model,
        blobs(100),
        blobs(16, seed=1),
        optax.sgd(0.01, 0.9),
        until=Period(steps=steps),
        batch_size=16,
        eval_freq=Period(steps=6),
        best=nnxfit.Best("loss"),
        ckpt_dir=root,
        log_dir=root and f"{root}/logs",
        progress=False,
        **saving,
    )
    digest = hashlib.sha256()
    for array in jax.tree.leaves(nnx.state((run.model, run.optimizer), nnx.Not(nnx.RngKey))):
        digest.update(np.asarray(array.addressable_data(0)).tobytes())
    logged = nnxfit.load_run(run.log_dir).history if root and me == 0 else run.history
    Path(f"outcome{me}").write_text(json.dumps([digest.hexdigest(), run.history, logged, run.best.step]))


def attempt(folder, variables, root, args, seconds=None, victim=0):
    """What both processes end with, or None if they were killed so many seconds into `fit`."""
    (port,), folder = free_ports(1), Path(tempfile.mkdtemp(dir=folder))
    with ExitStack() as stack:
        processes = []
        for me in range(2):
            command = [sys.executable, __file__, "--worker", json.dumps([port, me, root, args.width, args.steps])]
            log = stack.enter_context(open(folder / "log", "a"))
            processes.append(subprocess.Popen(command, cwd=folder, env=variables | {"TMPDIR": str(folder)}, stderr=log))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        deadline = None
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if seconds is not None and deadline is None and (folder / "started0").exists():
                deadline = time.monotonic() + seconds
            if deadline and time.monotonic() > deadline:
                processes[victim].kill()
                time.sleep(1)  # the other lives on for a moment, as it does until a scheduler notices
                return None
            time.sleep(0.05)
        assert not any(codes), (folder / "log").read_text()[-4000:]
    return [json.loads((folder / f"outcome{me}").read_text()) for me in range(2)]


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--kills", type=int, default=20)
    flags.add_argument("--width", type=int, default=3536, help="3536 gives 100M parameters")
    flags.add_argument("--steps", type=int, default=24)
    flags.add_argument("--seconds", type=float, default=45, help="a kill comes at most this long into fit")
    flags.add_argument("--worker", help=argparse.SUPPRESS)
    args, draw = flags.parse_args(), random.Random(0)
    if args.worker:
        return worker(*json.loads(args.worker))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        server = S3Server(Path(folder))
        os.environ.update(server.variables)
        server.start()
        stack.callback(server.stop)
        variables = {name: value for name, value in environment().items() if "COMPILATION_CACHE" not in name}
        expected, kills, inside_saves, runs = attempt(folder, variables, None, args), 0, 0, 0
        while kills < args.kills:
            root, runs = f"s3://{BUCKET}/{runs}", runs + 1
            while True:
                seconds = draw.uniform(0, args.seconds) if kills < args.kills else None
                if outcome := attempt(folder, variables, root, args, seconds, draw.randrange(2)):
                    break
                names = buckets.sizes_under(files.as_path("root", root))
                kills, inside_saves = kills + 1, inside_saves + any(n.endswith(in_bucket.JOURNAL) for n in names)
                saved = [name.split("/")[1] for name in names if name.endswith("nnxfit.json")]
                print(f"kill {kills} after {seconds:.1f} s leaves {saved}", flush=True)
            assert outcome == expected, "The run differs from the unbroken one."
    print(f"{kills} kills ({inside_saves} with a save half done) over {runs} runs, each equal to the unbroken run")
    return None


if __name__ == "__main__":
    main()
