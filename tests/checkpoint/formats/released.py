"""The jobs whose runs each release leaves here, as `release_<commit>.zip`. Never change a job, or an archive.

To add a release, run this with it: `PYTHONPATH=<release>:tests python tests/checkpoint/formats/released.py <archive>`.
That needs Transformers and PyTorch. The tests do not.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import optax
import tiny_gpt2
from flax import nnx
from helpers import Crash, Net, blobs, crash_at, cross_entropy, in_batches, quiet_fit

import nnxfit
from nnxfit import Callback, Checkpoint, EarlyStop, Evaluate, Period, Watch, metrics, optim
from nnxfit.models import add_lora, pretrained

DATA = blobs(48)
CUT_AT = 5  # an epoch has three steps
FAMILIES = ("gpt2", "bert", "resnet")

fit = partial(quiet_fit, num_epochs=3, log_dir=None, resume=True)


class Counter:
    """A callback whose state has each kind of value, and shows in the history."""

    def __init__(self):
        self.state = {"steps": np.zeros(2, np.int32), "seen": [], "last": (0, None)}

    def __call__(self, run):
        steps, seen, last = self.state["steps"], self.state["seen"], self.state["last"]
        run.log(counted=int(steps.sum()) + len(seen) + last[0])
        self.state = {"steps": steps + run.step, "seen": [*seen, "a step"], "last": (run.step, None)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def loss_with_tally(logits, labels):
    return cross_entropy(logits, labels), {"mean_logit": metrics.tally(nnx.metrics.Average(), values=logits)}


def with_actions(folder, *cut):
    """The default optimizer. Only the first epoch counts as an improvement, so the run stops after the third."""
    actions = [
        EarlyStop(patience=2, min_delta=100),
        Watch(every=Period(steps=CUT_AT), histograms=False),
        Callback(Counter(), every=Period(steps=1)),
    ]
    return fit(
        Net(stateful=True),
        DATA,
        DATA,
        loss_fn=loss_with_tally,
        num_epochs=6,
        batch_size=16,
        callbacks=[*actions, *cut],
        ckpt_dir=folder,
    )


def of_unknown_length(folder, *cut):
    """The default optimizer, which here follows the clock."""
    return fit(Net(), lambda: iter(in_batches(DATA)), callbacks=cut, ckpt_dir=folder)


def averaged_and_constrained(folder, *cut):
    tx = optax.chain(optax.adam(0.05), optim.constrain(optim.in_range(-0.5, 0.5)), optim.ema(0.9))
    extra = Evaluate(DATA, every=Period(steps=CUT_AT), name="extra")  # so that the pending step has a row
    return fit(Net(), DATA, DATA, tx, batch_size=16, callbacks=[extra, *cut], ckpt_dir=folder)


def preconditioned(fisher, sample_every, folder, *cut):
    tx = optax.chain(optim.precondition(fisher, sample_every=sample_every), optax.sgd(0.05))
    step = nnxfit.natural_gradient_step()
    return fit(Net(), DATA, optimizer=tx, train_step=step, batch_size=16, callbacks=cut, ckpt_dir=folder)


def adapted_gpt2():
    return add_lora(pretrained("gpt2"), rank=2, alpha=4, rngs=nnx.Rngs(1))


def with_adapter(folder, *cut):
    model, tokens = adapted_gpt2(), np.random.default_rng(0).integers(20, size=(12, 7), dtype=np.int32)
    optimizer = nnx.Optimizer(model, optax.sgd(0.5, momentum=0.9), wrt=nnx.LoRAParam)
    return fit(model, (tokens[:, :-1], tokens[:, 1:]), None, optimizer, batch_size=4, callbacks=cut, ckpt_dir=folder)


# All but the last two fail in the actions of a step, which are then pending.
JOBS = {
    "actions": with_actions,
    "unknown_length": of_unknown_length,
    "ema_and_constrain": averaged_and_constrained,
    "diagonal_fisher": partial(preconditioned, optim.diagonal_fisher(), 1),
    "kronecker_fisher": partial(preconditioned, optim.kronecker_fisher(invert_every=2), 2),
    "lora": with_adapter,
    "killed": with_actions,
    "ended": with_actions,
}


def write_pretrained():
    """A tiny model of each family as Transformers saves it, and as nnxfit does."""
    import transformers

    tiny_gpt2.write(folder="gpt2")
    sizes = {"vocab_size": 9, "hidden_size": 4, "intermediate_size": 6, "max_position_embeddings": 5}
    bert = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.BertForSequenceClassification(bert).save_pretrained("bert")
    resnet = transformers.ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(resnet).save_pretrained("resnet")
    for family in FAMILIES:
        nnxfit.save_ckpt(pretrained(family, classes=3), f"{family}.safetensors")


def write_runs():
    for name in JOBS.keys() - {"killed", "ended"}:
        with contextlib.suppress(Crash):
            JOBS[name](name, crash_at(CUT_AT))

    with contextlib.suppress(Crash):
        JOBS["killed"]("killed", Checkpoint(every=Period(steps=CUT_AT - 1)), crash_at(CUT_AT))
    (last_point,) = Path("killed").glob("*/resume-*")  # a kill leaves no time to write it
    shutil.rmtree(last_point)

    JOBS["ended"]("ended")
    nnxfit.save_ckpt(with_adapter("whole").model, "adapter.safetensors", only=nnx.LoRAParam)
    shutil.rmtree("whole")

    for path in Path().glob("*/*/run.json"):  # the command line has paths of this machine
        path.write_text(json.dumps(json.loads(path.read_text()) | {"launches": []}, indent=1))


if __name__ == "__main__":
    archive = zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_DEFLATED)
    with archive, tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_pretrained()
        write_runs()
        for path in sorted(Path().rglob("*")):
            if path.is_file() and path.name != ".lock":
                archive.write(path)
