"""The state exists once, and what the user holds of it stays valid."""

import gc

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    Crash,
    Net,
    assert_same,
    bare_fit,
    blobs,
    cross_entropy,
    in_batches,
    linear,
    plain_loop,
    quiet_fit,
    weights,
)

import nnxfit
from nnxfit import Callback, Period
from nnxfit._engine import guard
from nnxfit._engine.layout import Layout

DATA = blobs(50)
BATCHES = in_batches(DATA)


def copies_of_a_kernel(width):
    """Its parameter and Adam's two moments have this shape, and no other test's arrays do."""
    # Buffers are counted, since JAX 0.10 can list two arrays that share one.
    return len({array.unsafe_buffer_pointer() for array in jax.live_arrays() if array.shape == (6, width)})


@pytest.mark.lower_bounds
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "nnx.jit"])
def test_the_arrays_exist_once_and_are_freed_without_a_full_collection(engine):
    counts, width = [], 77 + len(engine)
    look = Callback(lambda run: run.model and counts.append(copies_of_a_kernel(width)), every=Period(steps=3))
    gc.collect()
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], thresholds[1], 10**9)
    try:
        for epochs in (2, 3):
            model = Net(width=width)
            quiet_fit(
                model, BATCHES, DATA, optax.adam(0.1), num_epochs=epochs, callbacks=[look], resume=True, engine=engine
            )
            assert copies_of_a_kernel(width) == 1
            del model
            assert copies_of_a_kernel(width) == 0
    finally:
        gc.set_threshold(*thresholds)
    assert set(counts) == {3} or engine == "nnx.jit"


@pytest.mark.lower_bounds
def test_frozen_arrays_are_never_copied():
    model = Net()
    frozen = model.hidden.kernel.get_value().unsafe_buffer_pointer()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.PathContains("head"))
    bare_fit(model, BATCHES, DATA, optimizer, num_epochs=2, callbacks=[Callback(lambda run: None, every=1)])
    assert model.hidden.kernel.get_value().unsafe_buffer_pointer() == frozen


@pytest.mark.slow
def test_the_users_own_reference_works_in_a_callback_and_in_a_loader():
    model, plain, kept, in_loader = Net(stateful=True), Net(stateful=True), [], []

    def callback(_):
        model(DATA[0])  # in eval mode, so it disturbs nothing
        kept.append(model.head.kernel[...])
        model.head.bias[...] += 1

    def loader():
        in_loader.append(np.array(model.head.kernel[...]))
        return iter(BATCHES)

    bare_fit(model, loader, None, optax.sgd(0.1), num_epochs=3, callbacks=[Callback(callback, every=1)])
    for epoch in range(3):
        np.testing.assert_allclose(in_loader[epoch], plain.head.kernel[...], atol=1e-5)
        plain_loop(plain, optax.sgd(0.1), BATCHES)
        np.testing.assert_allclose(kept[epoch], plain.head.kernel[...], atol=1e-5)
        plain.head.bias[...] += 1
    assert_same(model, plain, 1e-4)  # BatchNorm on a last batch of two examples magnifies rounding


@pytest.mark.parametrize("state", ["kept", "donated", "donated on an untested Python"])
def test_a_loader_may_keep_arrays_of_the_model(state, monkeypatch):
    if state != "kept":
        monkeypatch.setattr(guard, "_MOST_BYTES_KEPT", 0)
    if "untested" in state:
        monkeypatch.setattr("nnxfit._engine.state.COUNTS_ARE_TESTED", False)
        monkeypatch.setattr("nnxfit._engine.state.sys", None)
    model, kept = Net(), []

    def loader():
        teacher = nnx.clone(model)
        kept.append((teacher, weights(teacher)))
        return ((x, np.asarray(teacher(x)).argmax(-1)) for x, _ in BATCHES * 3)

    bare_fit(model, loader, None, optax.sgd(0.1), num_epochs=3, steps_per_call=2)
    for teacher, before in kept:
        assert_same(teacher, before)


@pytest.mark.slow
def test_a_callback_that_fails_after_changing_the_structure_leaves_a_working_model():
    def replace_head(run):
        run.model.head = linear(8, 5, use_bias=False)
        raise Crash

    model = Net()
    with pytest.raises(Crash):
        quiet_fit(model, DATA, callbacks=[Callback(replace_head, every=1)])
    assert model(DATA[0]).shape == (50, 5)
    assert quiet_fit(Net(), DATA, resume=True).step == 100


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_a_copy_of_the_model_and_a_loss_that_closes_over_it_stay_valid():
    model = Net()
    start, before = nnx.clone(model), weights(model)

    def loss_fn(logits, labels):
        return cross_entropy(logits, labels) + 0 * model.head.kernel[...].sum()

    with pytest.warns(UserWarning, match="closes over the model that is being trained"):
        run = bare_fit(model, BATCHES, BATCHES, optax.sgd(0.1), loss_fn, 3)
    assert_same(start, before)
    assert_same(run.model, bare_fit(Net(), BATCHES, None, optax.sgd(0.1), num_epochs=3).model, 1e-6)


def test_whoever_reads_the_history_cannot_change_it():
    def eval_step(model, batch):
        return {"accuracy": 1.0, "counts": nnxfit.metrics.confusion_matrix(model(batch[0]), batch[1])}

    def meddle(run):
        for row in run.history:
            row["test/counts"][0].clear()
            row.clear()
        run.history.append({})
        run.metrics["test/counts"][0].clear()

    options = {"num_epochs": 3, "eval_step": eval_step}
    run = quiet_fit(Net(), DATA, DATA, callbacks=[Callback(meddle, every=1)], **options)
    assert run.history == nnxfit.load_run(run.ckpt_dir).history == bare_fit(Net(), DATA, DATA, **options).history


def test_a_run_is_read_only():
    run = bare_fit(Net(), DATA, num_epochs=1)
    for name in ("status", "epoch", "history", "step", "best"):
        with pytest.raises(AttributeError):
            setattr(run, name, None)
    assert (nnxfit.Run().status, nnxfit.Run().history) == ("running", [])


@pytest.mark.parametrize("form", [list, lambda batches: lambda: iter(batches)], ids=["list", "stream"])
@pytest.mark.slow
def test_blocks_are_small_where_shapes_alternate_and_large_for_long_runs(form, monkeypatch):
    blocks, put = [], Layout.put

    def noting(self, block, check):
        arrays = put(self, block, check)
        blocks.append((block.spec.size, len(arrays[0])))
        return arrays

    monkeypatch.setattr(Layout, "put", noting)
    batches = [blobs(size, seed) for seed, size in enumerate([4, 5] * 10 + [6] * 100)]
    run, plain = bare_fit(Net(), form(batches), None, optax.sgd(0.1), num_epochs=1), Net()
    assert {slots for _, slots in blocks[4:20]} == {4} and blocks[-1][1] >= 64
    plain_loop(plain, optax.sgd(0.1), batches)
    assert_same(run.model, plain, 1e-4)


def test_an_integer_that_the_device_cannot_hold_is_named():
    model = Net()
    model.tokens_seen = nnx.Variable(np.array([3_000_000_000]))
    with pytest.warns(UserWarning, match="tokens_seen holds the integer 3000000000"):
        bare_fit(model, DATA, num_epochs=1)


def test_the_garbage_collector_is_left_as_it_was_even_if_tracing_fails():
    def fails(model, optimizer, batch, clock):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        bare_fit(Net(), in_batches(blobs(16)), None, optax.sgd(0.1), num_epochs=1, train_step=fails)
    assert gc.isenabled()
    gc.disable()
    try:
        bare_fit(Net(), in_batches(blobs(16)), None, optax.sgd(0.1), num_epochs=1)
        assert not gc.isenabled()
    finally:
        gc.enable()
