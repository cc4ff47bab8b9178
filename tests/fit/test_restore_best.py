"""`restore_best`, against weights that a callback copied and scores that NumPy computes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Crash, Net, assert_same, blobs, crash_at, numpy_scores, python, quiet_fit, weights

import nnxfit
from nnxfit import Best, Callback, EarlyStop

pytestmark = pytest.mark.xdist_group("restore")
DATA, TEST = blobs(48), blobs(30, seed=1)
WORST = Best("loss", mode="max", keep=2)  # so that the best model is the first


def train(model, tx=None, **more):
    arguments = {"batch_size": 16, "num_epochs": 4, "best": WORST, "restore_best": True, "log_dir": None}
    return quiet_fit(model, DATA, TEST, tx or optax.sgd(0.1), **arguments | more)


@pytest.mark.parametrize("ckpt_dir", [None, "checkpoints"])
@pytest.mark.parametrize("ending", [[], [EarlyStop(patience=1)], [crash_at(9)]])
def test_the_model_is_left_with_its_best_state(ckpt_dir, ending):
    model, seen = Net(stateful=True), {}
    copy = Callback(lambda run: seen.update({run.step: weights(run.model)}), every=1)
    try:
        assert train(model, ckpt_dir=ckpt_dir, callbacks=[copy, *ending]).best.step == 3
    except Crash as error:
        assert error.__notes__ == ["restore_best then gave the model its weights from step 3."]
    assert len(seen) > 1 and not model.dropout.deterministic
    assert_same(model, seen[3])


@pytest.mark.parametrize("ckpt_dir", [None, "checkpoints"])
def test_an_averaged_model_is_restored_as_it_was_scored(ckpt_dir):
    model = Net()
    tx = optax.chain(optax.sgd(0.1), nnxfit.optim.ema(0.9))
    run = train(model, nnx.Optimizer(model, tx, wrt=nnx.All(nnx.Param, nnx.PathContains("head"))), ckpt_dir=ckpt_dir)
    assert run.best.step < run.step
    np.testing.assert_allclose(numpy_scores(model(TEST[0]), TEST[1])["loss"], run.best.value, rtol=1e-5)


def test_a_resume_goes_on_from_the_last_weights_and_restores_the_earlier_best():
    first, second, unbroken = (Net(stateful=True) for _ in range(3))
    train(first, num_epochs=2, resume=True)
    assert train(second, resume=True).history == train(unbroken, ckpt_dir=None).history
    assert_same(second, first)
    assert_same(second, unbroken)


IN_TWO_PROCESSES = """
import sys, jax, numpy as np
from helpers import *
join_two_processes(*map(int, sys.argv[1:]))
from fit.test_restore_best import TEST, train

class Rows(list):
    log = list.append

for ckpt_dir in (None, "checkpoints"):
    model, rows = nnxfit.fsdp(Net(width=16), min_size=10), Rows()
    sharding = model.hidden.kernel[...].sharding
    run = train(model, ckpt_dir=ckpt_dir, loggers=[rows])
    assert rows == ([] if jax.process_index() else run.history) and run.best.step < run.step
    assert model.hidden.kernel[...].sharding == sharding and not sharding.is_fully_replicated
    np.testing.assert_allclose(numpy_scores(nnxfit.predict(model, TEST[0]), TEST[1])["loss"], run.best.value, rtol=1e-5)
"""


@pytest.mark.slow
def test_each_of_two_processes_restores_its_own_shards():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(lambda me: python("-c", IN_TWO_PROCESSES, port, me, timeout=200, JAX_NUM_CPU_DEVICES="2"), (0, 1))
        )
