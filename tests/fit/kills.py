"""Kills training processes at seeded moments, resumes them, and compares with an unbroken run."""

import argparse
import itertools
import logging
import multiprocessing
import os
import pickle
import random
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import optax
from helpers import ConvNet, Net, blobs, quiet_fit, scalars, weights

from nnxfit import Best, Callback, Checkpoint, EarlyStop, Period, load_ckpt

logging.getLogger("tensorboard").setLevel(logging.ERROR)  # its reader warns of every resume

MODELS = {"mlp": lambda: Net(stateful=True), "conv": ConvNet}
FILE_EVENTS = {"open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"}


def child(folder, name, moment):
    """Trains in `folder`, and dies by SIGKILL at a moment: so many file operations or seconds in."""
    os.chdir(folder)
    warnings.simplefilter("ignore")
    kind, amount = moment
    operations, armed = itertools.count(), []

    resumes, earlier_events = any(folder.glob("checkpoints/*/step-*")), set(folder.glob("logs/*/events.*"))

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, arguments):
        if event in FILE_EVENTS and str(folder) in str(arguments[0]) and next(operations) == amount:
            # A run opens its events file once it has loaded its resume point.
            if resumes and not set(folder.glob("logs/*/events.*")) - earlier_events:
                os.mkdir("killed while resuming")
            die()

    def arm(run):
        if kind == "seconds" and not armed:
            armed.append(threading.Timer(amount, die))
            armed[0].daemon = True
            armed[0].start()

    if kind == "operations":
        sys.addaudithook(on_event)
    callbacks = [
        Checkpoint(every=Period(steps=17), keep=2),
        EarlyStop(patience=100),
        Callback(arm, every=Period(steps=5)),
    ]
    run = quiet_fit(
        MODELS[name](),
        blobs(100),
        blobs(40, seed=1),
        optax.adam(0.03),
        num_epochs=24,
        batch_size=8,
        eval_freq=Period(steps=10),
        best=Best("loss", keep=2),
        callbacks=callbacks,
        resume=True,
    )
    arrays = weights((run.model, run.optimizer, load_ckpt(MODELS[name](), run.ckpt_dir)))
    outcome = {
        "weights": {path: array.tobytes() for path, array in arrays.items()},
        "history": run.history,
        "best": (run.best.value, run.best.step, sorted(path.name for path in run.ckpt_dir.glob("best-*"))),
        "jsonl": (run.log_dir / "metrics.jsonl").read_text(),
        "tensorboard": scalars(run.log_dir)["test/loss"],
    }
    Path("outcome").write_bytes(pickle.dumps(outcome))


def attempt(processes, folder, name, moment=("never", 0)):
    process = processes.Process(target=child, args=(folder, name, moment))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"The child failed after the kill before {moment}."
    return pickle.loads((folder / "outcome").read_bytes()) if process.exitcode == 0 else None


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--kills", type=int, default=150, help="for each model")
    flags.add_argument("--model", choices=MODELS, action="append")
    flags.add_argument("--seed", type=int, default=0)
    args = flags.parse_args()
    draw = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as root:
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": f"{root}/cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        processes = multiprocessing.get_context("forkserver")
        processes.set_forkserver_preload(
            ["nnxfit", "orbax.checkpoint", "tensorboard.backend.event_processing.event_accumulator"]
        )
        for name in args.model or MODELS:
            expected = attempt(processes, Path(tempfile.mkdtemp(dir=root)).resolve(), name)
            kills = inside_saves = inside_resumes = runs = 0
            while kills < args.kills:
                folder, outcome = Path(tempfile.mkdtemp(dir=root)).resolve(), None
                while outcome is None:
                    moment = draw.choice(
                        [("operations", draw.randrange(draw.choice([30, 400, 400]))), ("seconds", draw.uniform(0, 0.8))]
                    )
                    outcome = attempt(processes, folder, name, moment if kills < args.kills else ("never", 0))
                    kills += outcome is None
                    if (mark := folder / "killed while resuming").exists():
                        inside_resumes += 1
                        mark.rmdir()
                    newest = sorted(folder.glob("checkpoints/*"))[-1:]
                    inside_saves += any(list(run.glob(".*.partial")) for run in newest)
                runs += 1
                differing = [key for key in expected if outcome[key] != expected[key]]
                assert not differing, f"{name}: {differing} differ from the unbroken run's."
            print(
                f"{name}: {kills} kills ({inside_saves} inside a save, {inside_resumes} inside a resume) over {runs} "
                "runs, each equal to the unbroken run"
            )


if __name__ == "__main__":
    main()
