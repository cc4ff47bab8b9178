"""One process of a two-process job over loopback. Run by test_processes.py."""

import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import tiny_llama
from flax import nnx
from helpers import Net, bare_fit, blobs, in_batches, join_two_processes, linear, quiet_fit, weights
from jax.experimental import multihost_utils

import nnxfit
from nnxfit import Callback, Period
from nnxfit._compat import distributed
from nnxfit._store import storage
from nnxfit._store.format import SavedCheckpoint
from nnxfit.data import Batches, own_share, same_everywhere
from nnxfit.models import add_lora, generate, pretrained, save_pretrained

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


class Sorted:
    """Examples that are sorted by class, as a folder of images is. Each input is the example's number."""

    def __init__(self, rows, *, augmented=False, broken=None):
        self.rows, self.augmented, self.broken = rows, augmented, broken

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        if self.rows[i] == self.broken:
            raise OSError("this image is corrupt")
        return np.full(6, self.rows[i] / 96 + self.augmented * np.random.rand() / 1e4, "f4"), self.rows[i] // 32


def rows_seen(data, **arguments):
    """How often each of 96 examples is in a batch."""

    def count(model, batch):
        return {
            "seen": nnxfit.metrics.summed(lambda total: total, jax.nn.one_hot((batch[0][:, 0] * 96).round(), 96).sum(0))
        }

    try:
        return nnxfit.evaluate(Net(), data, count, **arguments)["seen"].tolist()
    except ValueError as error:
        return str(error)


def same_or_shares(me):
    share, whole = range(me, 96, 2), range(96)
    late = np.r_[0:47, 47 + me]  # all but the last are the same
    blank_at_first = in_batches(tuple(map(np.array, zip(*Sorted(np.r_[[0] * 8, share[4:]]), strict=True))), 8)
    cases = {
        "sorted shares": Sorted(share),
        "the same": Sorted(whole),
        "augmented": Sorted(share, augmented=True),
        "stated shares": own_share(Sorted(share, augmented=True)),
        "stated same": same_everywhere(Sorted(whole, augmented=True)),
        "arrays": tuple(map(np.array, zip(*Sorted(late), strict=True))),
    }
    found = {name: rows_seen(data, batch_size=16) for name, data in cases.items()}
    return found | {"list": rows_seen(blank_at_first), "stream": rows_seen(lambda: iter(blank_at_first))}


def bad_examples(me):
    """An example that only one process cannot read, and a label that only one sees."""
    data, found = Sorted(range(96)), {}
    spoil = Callback(lambda run: setattr(data, "broken", 41), every=2)
    found["error"] = error_of(lambda: train("bad", data, batch_size=16, callbacks=[spoil]))
    found["stopped at"] = nnxfit.load_run("checkpoints").step if me == 0 else None
    data.broken = None
    found["resumed"], found["unbroken"] = (summary(train(name, data, batch_size=16)) for name in ("bad", "good"))
    batches = [(x, np.where(me and i == 1, 7, y)) for i, (x, y) in enumerate(SHARES[me])]
    return found | {"label": error_of(lambda: train("label", lambda: iter(batches)))}


def sharded_files(me):
    """The chunks that this process writes and reads."""
    model, opened = nnxfit.fsdp(linear(64, 256), min_size=1), set()
    write, check = storage.write_arrays, SavedCheckpoint._check
    written = []
    storage.write_arrays = lambda folder, arrays: written.extend(arrays["kernel",][1]) or write(folder, arrays)
    SavedCheckpoint._check = lambda self, name, file: opened.add(name) or check(self, name, file)
    nnxfit.save_ckpt(model, "sharded")
    nnxfit.load_ckpt(model, "sharded")
    storage.write_arrays, SavedCheckpoint._check = write, check
    multihost_utils.sync_global_devices("read")
    if me == 0:
        shutil.copytree("sharded", "damaged")
        Path("damaged/kernel/0.3").write_bytes(bytes(64 * 64 * 4))
    multihost_utils.sync_global_devices("damaged")
    damage = error_of(lambda: nnxfit.load_ckpt(model, "damaged"))
    return {
        "written": written,
        "read": sorted(name for name in opened if name.startswith("kernel/0")),
        "damage": damage,
    }


def drawn_by_weights(me):
    """Only examples with an even number have a weight."""

    def seen(data):
        def step(model, optimizer, batch, clock):
            optimizer.step[...] += 1
            return {"seen": nnxfit.metrics.summed(lambda total: total, jax.nn.one_hot(batch["i"], 96).sum(0))}

        run = bare_fit(Net(), data, None, optax.sgd(0.1), num_epochs=1, train_step=step)
        return np.array(run.metrics["train/seen"])

    whole, own = np.arange(96), np.arange(48) + 48 * me
    same, shares = (Batches({"i": i}, 16, weights=1 - i % 2, seed=0) for i in (whole, own))
    uneven = Batches({"i": own}, 16, weights=np.full(48, 1 + me))
    return {"same": seen(same), "shares": seen(shares), "uneven": error_of(lambda: seen(uneven))}


def tuned_llama(folder, mesh=None):
    model = add_lora(pretrained(folder, mesh=mesh), rank=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.3), wrt=nnx.LoRAParam)
    run = bare_fit(model, Batches(tiny_llama.examples(), 4, pack=16), None, optimizer, num_epochs=1)
    save_pretrained(model, "adapter")
    return run.history, generate(model, [[3, 4, 5], [9]], max_new_tokens=4)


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
    found["NaN"] = error_of(
        lambda: train("nan", model=nnxfit.fsdp(Net(), min_size=1), callbacks=[Callback(ruin, every=1)])
    )
    found["weights"] = drawn_by_weights(me)
    found["global batches"], found["failed write"] = global_batches(me), failed_write(me)
    return found | {"rows": same_or_shares(me), "bad": bad_examples(me), "files": sharded_files(me)}


def failed_write(me):
    """The disk is full for one write, and only process 0 waits for that."""
    write = storage.write_arrays

    def full_once(*_):
        storage.write_arrays = write
        raise OSError(28, "No space left on device")

    storage.write_arrays = full_once
    error = error_of(lambda: train("full", callbacks=[Callback(lambda run: me or run.best, every=1)]))
    return {"error": error, "resumed": summary(train("full"))}


def ruin(run):
    run.model.head.kernel[...] *= np.where(np.arange(8) == 7, np.nan, 1).astype("f4")[:, None]


def global_batches(me):
    split = jax.NamedSharding(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data"))
    batches = [
        tuple(jax.make_array_from_process_local_data(split, field[8 * me : 8 * me + 8]) for field in batch)
        for batch in in_batches(DATA)[:3]
    ]
    return summary(train("global", batches))


def main(port, me, scenario):
    join_two_processes(port, me)
    if os.environ.get("WITHOUT_THE_COORDINATOR"):
        distributed.is_available = lambda: False
    if scenario == "everything":
        Path(f"found{me}").write_bytes(pickle.dumps(everything(me)))
    elif scenario == "language model":
        Path(f"found{me}").write_bytes(pickle.dumps(tuned_llama("llama", jax.make_mesh((4,), ("fsdp",)))))
    else:
        wait_for_disk = Callback(lambda run: run.best, every=Period(steps=1))
        callbacks = [nnxfit.Checkpoint(every=Period(steps=5)), wait_for_disk, signal_at(7, getattr(signal, scenario))]
        note = Callback(lambda run: Path(f"step{me}").write_text(str(run.step)), every=Period(steps=1))
        train("broken", num_epochs=200, callbacks=[note, *callbacks])


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
