"""One process of a two-process job over loopback. Run by test_processes.py."""

import os
import pickle
import signal
import sys
from pathlib import Path

import jax
import optax
from helpers import Net, blobs, in_batches, join_two_processes, quiet_fit, weights

import nnxfit
from nnxfit import Callback, Period

DATA, TEST = blobs(51), blobs(37, seed=1)
# Process 0 has batches of 8, 8, 8, 8 and 3 examples, and process 1 has 8 and 8.
SHARES = [in_batches([array[rows] for array in DATA], 8) for rows in (slice(35), slice(35, None))]


def train(name, data=DATA, model=None, fit=quiet_fit, **changes):
    arguments = {
        "num_epochs": 3,
        "batch_size": 16 if data is DATA else None,
        "log_name": name,
        "resume": True,
        "test_ds": TEST,
    }
    return fit(model or Net(stateful=True), data, optimizer=optax.sgd(0.1, 0.9), **arguments | changes)


def summary(run):
    return {"history": run.history, "folder": run.ckpt_dir.name, "weights": weights(run.model), "step": run.step}


def error_of(work):
    try:
        work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def signal_at(step, number):
    def send(run):
        if run.step == step and jax.process_index() == 1:
            os.kill(os.getpid(), number)

    return Callback(send, every=Period(steps=step))


class Counted:
    reads = 0

    def __len__(self):
        return len(DATA[0])

    def __getitem__(self, i):
        self.reads += 1
        return DATA[0][i], DATA[1][i]


def everything(me):
    found = {"arrays": summary(train("arrays", fit=nnxfit.fit))}
    found["same stream"] = summary(train("same", lambda: iter(in_batches(DATA))))
    test_share = in_batches([array[31:] if me else array[:31] for array in TEST], 8)
    found["shares"] = summary(train("shares", SHARES[me], test_ds=test_share))
    examples = Counted()
    found["examples"] = summary(train("examples", examples, batch_size=16)) | {"reads": examples.reads}
    sharded = train("fsdp", model=nnxfit.fsdp(Net(stateful=True), min_size=1))
    loaded = nnxfit.load_ckpt(nnxfit.fsdp(Net(stateful=True), min_size=1), sharded.ckpt_dir, which="last")
    found["fsdp"] = {"history": sharded.history, "predictions": nnxfit.predict(loaded, TEST[0])}
    lone = Callback(lambda run: me or run.log(lone=1), every=Period(steps=3))
    half = [(DATA[0][i], DATA[1][i]) for i in range(me, 50, 2)]
    found["equal shares"] = train("halves", half, batch_size=10, num_epochs=1, callbacks=[lone]).step
    found["timed"] = train("timed", until=Period(seconds=0.5)).step
    found["batch size"] = error_of(lambda: train("x", batch_size=16 + me))
    found["seed"] = error_of(lambda: train("x", model=Net(seed=me)))
    failing = Callback(lambda run: 1 / (me - 1 or run.step - 7), every=Period(steps=1))
    found["crash"] = error_of(lambda: train("crashed", SHARES[me], test_ds=test_share, callbacks=[failing]))
    found["after crash"] = summary(train("crashed", SHARES[me], test_ds=test_share))
    return found


def main(port, me, scenario):
    join_two_processes(port, me)
    if scenario == "everything":
        Path(f"found{me}").write_bytes(pickle.dumps(everything(me)))
    else:
        wait_for_disk = Callback(lambda run: run.best, every=Period(steps=1))
        callbacks = [nnxfit.Checkpoint(every=Period(steps=5)), wait_for_disk, signal_at(7, getattr(signal, scenario))]
        note = Callback(lambda run: Path(f"step{me}").write_text(str(run.step)), every=Period(steps=1))
        train("broken", num_epochs=200, callbacks=[note, *callbacks])


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
