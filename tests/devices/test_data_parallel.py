"""Data parallelism and fsdp give what one device gives."""

import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    ConvNet,
    Crash,
    Net,
    assert_same,
    bare_fit,
    blobs,
    crash_at,
    initializer,
    numpy_scores,
    objective,
    quiet_fit,
    weights,
)
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import nnxfit
from nnxfit import Best, Callback, fsdp, gradient_step, load_ckpt, metrics, optim
from nnxfit._engine import cache
from nnxfit._store import writer

DATA, TEST = blobs(51), blobs(37, seed=1)  # the last batches have 3 and 5 rows
ONE = Mesh(np.array(jax.devices()[:1]), ("data",))
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The run's JAX version")]


def eval_step(model, batch):
    logits = model(batch[0])
    return {
        "loss": nnxfit.loss_fn(logits, batch[1])[0],
        "f1": metrics.macro_f1(logits, batch[1]),
        "rows": metrics.summed(float, len(logits)),
    }


def train(model, fit=bare_fit, tx=None, **changes):
    arguments = {"num_epochs": 2, "batch_size": 16, "eval_step": eval_step}
    return fit(model, DATA, TEST, tx or optax.sgd(0.1, 0.9), **arguments | changes)


def wide():
    return Net(stateful=True, width=512)


@functools.cache
def on_one_device(make, **changes):
    return train(make(), mesh=ONE, **changes)


def assert_close(run, expected, tolerance=1e-4):
    assert_same((run.model, run.optimizer), (expected.model, expected.optimizer), tolerance)
    assert run.history == [pytest.approx(row, rel=tolerance, abs=1e-6) for row in expected.history]
    assert run.metrics["test/rows"] == 37


def share_on_first_device(node):
    arrays = jax.tree.leaves(nnx.state(node, nnx.Not(nnx.RngState)))
    return sum(a.addressable_shards[0].data.nbytes for a in arrays) / sum(a.nbytes for a in arrays)


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (wide, {}),
        (ConvNet, {}),
        (Net, {"batch_size": 3}),
        (wide, {"steps_per_call": 1}),
        pytest.param(wide, {"batch_size": 9}, marks=pytest.mark.release),
    ],
)
def test_four_devices_equal_one(make, changes):
    run = train(make(), **changes)
    assert_close(run, on_one_device(make, **changes))
    assert run.model(jax.device_put(TEST[0], jax.devices()[3])).shape == (37, 3)  # it comes back as it went in


@pytest.mark.lower_bounds
def test_fsdp_equals_one_device_and_each_holds_a_quarter():
    shares = []
    look = Callback(lambda run: shares.append(share_on_first_device((run.model, run.optimizer))), every=1)
    run = train(fsdp(wide(), min_size=8), callbacks=[look])
    assert_close(run, on_one_device(wide))
    assert len(shares) == 2 and max(shares) < 0.35  # BatchNorm's statistics stay whole
    model = fsdp(Net(512, width=512))
    run = train(model, tx=optax.adam(0.01), num_epochs=1)
    assert 0.25 < share_on_first_device(model) < 0.26 and 0.25 < share_on_first_device(run.optimizer) < 0.26


def test_an_optimizer_built_before_fsdp_is_sharded_too():
    model = Net(512, width=512)
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    train(fsdp(model), tx=optimizer, num_epochs=1)
    assert share_on_first_device(optimizer) < 0.26


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_ambient_mesh_and_declared_sharding(kind):
    expected = on_one_device(Net)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))):
        model = Net()
        model.hidden = nnx.Linear(
            6, 8, kernel_init=nnx.with_partitioning(initializer(0), (None, "model")), rngs=nnx.Rngs(0)
        )
        run = train(model, quiet_fit)
        assert model.hidden.kernel[...].sharding.spec == PartitionSpec(None, "model")
        assert run.optimizer.opt_state[0].trace["hidden"]["kernel"][...].sharding.spec == PartitionSpec(None, "model")
        assert model(TEST[0]).shape == (37, 3)
        assert nnxfit.evaluate(load_ckpt(model), TEST)["loss"] == pytest.approx(run.best.value)
    assert run.history == [pytest.approx(row, rel=1e-4) for row in expected.history]


def test_uneven_batches_on_two_axes_scatter_no_padding():
    def looked_up(model, tokens, clock):
        return model(tokens).mean(), {"counts": metrics.summed(lambda n: n, jnp.bincount(tokens.ravel(), length=3))}

    tokens, mesh = DATA[1][:14].reshape(7, 2), Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
    model = nnx.Embed(3, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    run = bare_fit(model, tokens, None, optax.sgd(1.0), num_epochs=1, train_step=gradient_step(looked_up), mesh=mesh)
    assert run.metrics["train/counts"] == np.bincount(tokens.ravel()).tolist()
    np.testing.assert_allclose(model.embedding[:, 0], -np.bincount(tokens.ravel()) / 14, rtol=1e-6)


def test_evaluate_predict_and_export():
    for model in (Net(), fsdp(Net(), min_size=1)):
        np.testing.assert_allclose(nnxfit.predict(model, TEST[0], batch_size=6), Net()(TEST[0]), atol=1e-6)
        assert nnxfit.evaluate(model, TEST, batch_size=6) == pytest.approx(numpy_scores(Net()(TEST[0]), TEST[1]))
        nnxfit.export(model, "model.jax", TEST[0])


@pytest.mark.parametrize(("first", "second"), [("fsdp", "one"), ("one", "four"), ("four", "fsdp")])
def test_a_run_resumes_on_another_layout(first, second):
    def attempt(layout, *callbacks):
        model = fsdp(wide()) if layout == "fsdp" else wide()
        return train(model, quiet_fit, mesh=ONE if layout == "one" else None, resume=True, callbacks=callbacks)

    with pytest.raises(Crash):
        attempt(first, crash_at(6))
    assert_close(attempt(second), on_one_device(wide))


def test_a_sharded_load_puts_a_part_on_each_device():
    def make():
        return Net(512, width=512)

    nnxfit.save_ckpt(make(), "one")
    model = load_ckpt(fsdp(nnx.eval_shape(make)), "one")
    gc.collect()
    whole = [a for a in jax.live_arrays() if a.shape == (512, 512) and a.sharding.is_fully_replicated]
    assert not [a for a in whole if np.array_equal(a, model.head.kernel[...])] and share_on_first_device(model) < 0.26
    assert_same(model, make())


@pytest.mark.parametrize("layout", [fsdp, lambda model: model], ids=["fsdp", "replicated"])
def test_a_frozen_array_is_a_chunk_for_each_shard_and_is_hashed_once(layout, monkeypatch):
    hashed, sha256 = [], writer.hashlib.sha256
    monkeypatch.setattr(writer.hashlib, "sha256", lambda data=b"": hashed.append(len(data)) or sha256(data))
    model = layout(Net(width=2048))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.All(nnx.Param, nnx.PathContains("bias")))
    callbacks = [nnxfit.Callback(lambda run: None, every=1), nnxfit.Checkpoint(every=1)]
    run = quiet_fit(model, blobs(16), None, optimizer, num_epochs=3, callbacks=callbacks)
    chunks = 4 if layout is fsdp else 1
    assert len(list(run.best.path.glob("hidden.kernel/0.*"))) == hashed.count(6 * 2048 * 4 // chunks) == chunks
    assert_same(load_ckpt(Net(width=2048, seed=1), run.best.path), model)


def test_a_data_parallel_step_only_sums_gradients_statistics_and_metrics():
    cache._programs.clear()
    model = Net(stateful=True, width=64)
    bare_fit(model, blobs(1024), None, optax.adam(0.01), num_epochs=1, batch_size=512)
    (program,) = (future.result().as_text() for future in cache._programs.values())
    assert not re.search(r" (all-gather|all-to-all|collective-permute|reduce-scatter)(-start)?\(", program)
    results = " ".join(re.findall(r"= (.*?) all-reduce(?:-start)?\(", program))
    moved = sum(np.prod([int(n) for n in shape.split(",") if n]) for shape in re.findall(r"\w+\[([\d,]*)\]", results))
    parameters = sum(array.size for array in weights(model, nnx.Param).values())
    assert parameters <= moved <= parameters + 4 * 64 + 4  # two moments forward, two sums back, and the loss


@pytest.mark.parametrize(
    "feature",
    [
        pytest.param({"train_step": gradient_step(objective, microbatches=3)}, marks=pytest.mark.release),
        pytest.param(
            {"train_step": gradient_step(objective, compute_dtype=jnp.bfloat16), "num_epochs": 1},
            marks=pytest.mark.release,
        ),
        {"tx": optax.chain(optax.sgd(0.1), optim.constrain(optim.max_spectral_norm(1)), optim.ema(0.9))},
        pytest.param({"tx": optax.contrib.schedule_free_sgd(0.1)}, marks=pytest.mark.release),
        {"tx": optax.chain(optim.precondition(optim.kronecker_fisher(damping=0.1)), optax.sgd(0.05))},
    ],
    ids=["microbatches", "bfloat16", "constraint and average", "schedule-free", "natural gradient"],
)
def test_features_on_a_sharded_model_with_a_resume(feature):
    with pytest.raises(Crash):
        train(fsdp(Net(), min_size=1), quiet_fit, resume=True, best=Best("loss"), callbacks=[crash_at(3)], **feature)
    run = train(fsdp(Net(), min_size=1), quiet_fit, resume=True, best=Best("loss"), **feature)
    rounds = getattr(feature.get("train_step"), "bfloat16", False)  # each device rounds its own part of a sum to 8 bits
    assert_close(run, train(Net(), mesh=ONE, **feature), 2e-3 if rounds else 1e-4)
    assert run.model.hidden.kernel[...].sharding == NamedSharding(
        run.model.hidden.kernel[...].sharding.mesh, PartitionSpec(None, "data")
    )
