"""Meshes of the user's own, with Auto and Explicit axes."""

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
    Crash,
    Net,
    assert_same,
    bare_fit,
    blobs,
    crash_at,
    cross_entropy,
    in_batches,
    initializer,
    linear,
    numpy_scores,
    objective,
    plain_loop,
)
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh, reshard

import nnxfit
from nnxfit import Callback, fsdp, gradient_step, metrics, optim
from nnxfit._engine import cache

DATA, TEST = blobs(19), blobs(5, seed=1)  # the last batches have 3 and 5 rows
ONE = Mesh(np.array(jax.devices()[:1]), ("data",))
EXPLICIT = jax.make_mesh((2, 2), ("batch", "model"))
pytestmark = pytest.mark.slow


def auto_mesh(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


class Parallel(Net):
    """Tensor parallel, and it cannot be traced with Auto axes. With `held`, it holds the mesh itself."""

    def __init__(self, *, stateful, held=None):
        super().__init__(stateful=stateful)
        self.held = held
        self.hidden.kernel.set_value(reshard(self.hidden.kernel[...], P(None, "model")))
        self.head.kernel.set_value(reshard(self.head.kernel[...], P("model")))

    def __call__(self, x):
        x = self.hidden(reshard(x, P("batch")))
        x = self.dropout(self.norm(x)) if self.norm is not None else x
        x = jax.shard_map(jnp.tanh, mesh=self.held, in_specs=P("batch", "model"), out_specs=P("batch", "model"))(x)
        return self.head(x, out_sharding=P("batch"))


def eval_step(model, batch):
    logits = model(batch[0])
    return {
        "loss": nnxfit.loss_fn(logits, batch[1])[0],
        "f1": metrics.macro_f1(logits, batch[1]),
        "counts": metrics.confusion_matrix(logits, batch[1]),
        "accuracy": metrics.tally(nnx.metrics.Accuracy(), logits=logits, labels=batch[1]),
    }


def train(model, data=DATA, tx=None, **changes):
    tx = tx or optax.chain(optax.sgd(0.1, 0.9), optim.ema(0.5))
    return bare_fit(model, data, TEST, tx, **{"num_epochs": 2, "batch_size": 8, "eval_step": eval_step} | changes)


def assert_close(run, expected):
    assert_same((run.model, run.optimizer), (expected.model, expected.optimizer), 1e-5)
    for row, other in zip(run.history, expected.history, strict=True):
        assert row.keys() == other.keys()
        for name in row:
            np.testing.assert_allclose(row[name], other[name], rtol=1e-5, err_msg=name)


def placement(node):
    return jax.tree.map(lambda array: array.sharding, jax.tree.leaves(nnx.state(node)))


@functools.cache
def on_one_device(stateful=True):
    return train(Net(stateful=stateful), mesh=ONE)


@pytest.mark.parametrize(
    ("sizes", "chosen", "said"),
    [
        ({"batch": 2, "model": 2}, None, "split over batch"),
        ({"replica": 2, "fsdp": 2}, None, "split over replica and fsdp"),
        ({"x": 1, "y": 4}, None, "split over y"),
        ({"model": 4}, None, "not split"),
        ({"data": 2, "model": 2}, ("model", "data"), "split over model and data"),
    ],
)
def test_the_banner_names_the_axes_that_split_the_batch(sizes, chosen, said, capsys):
    rows, data = [], blobs(8)
    look = jax.debug.inspect_array_sharding

    def step(model, optimizer, batch, clock):
        look(batch[0], callback=lambda sharding: rows.append(sharding.shard_shape((8, 6))[0]))
        return batch[0].mean()

    mesh = auto_mesh(**sizes)
    run = bare_fit(Net(), data, None, None, None, 1, train_step=step, mesh=mesh, batch_axis=chosen, progress=True)
    assert f"batches are {said}\n" in capsys.readouterr().out
    assert set(rows) == {8 // np.prod([size for name, size in sizes.items() if name in said.split()], dtype=int)}
    assert run.metrics["train/loss"] == pytest.approx(data[0].mean())


def test_an_unknown_batch_axis_is_refused():
    for use in (nnxfit.evaluate, nnxfit.predict, nnxfit.find_lr, bare_fit):
        with pytest.raises(ValueError, match=r"one of the mesh's axes \('batch', 'model'\)"):
            use(Net(), DATA, mesh=EXPLICIT, batch_axis="data")


def test_fsdp_splits_over_the_axis_of_its_name_or_the_one_that_is_chosen():
    mesh = auto_mesh(replica=2, fsdp=2)
    chosen = fsdp(Net(), mesh, min_size=8, batch_axis=("replica", "fsdp"))
    assert chosen.hidden.kernel[...].sharding.spec == P(None, ("replica", "fsdp"))
    run = bare_fit(fsdp(Net(), mesh, min_size=8), TEST, None, optax.sgd(0.1), num_epochs=1)
    assert run.model.hidden.kernel[...].sharding.spec == P(None, "fsdp")
    plain_loop(expected := Net(), optax.sgd(0.1), [TEST])
    assert_same(run.model, expected, 1e-6)


@pytest.mark.parametrize("engine", ["auto", pytest.param("nnx.jit", marks=pytest.mark.release)])
def test_explicit_sharding_with_short_batches_equals_one_device(engine):
    with jax.set_mesh(EXPLICIT):
        model = Parallel(stateful=True)
        before = placement(model)
        run = train(model, engine=engine)
        assert placement(model) == before
        assert run.optimizer.opt_state[0][0].trace["head"]["kernel"][...].sharding.spec[0] == "model"
    assert_close(run, on_one_device())


def test_a_model_that_holds_its_mesh_gets_exact_statistics_from_a_short_batch():
    def without_dropout(model):
        model.dropout.rate = 0.0
        return model

    with jax.set_mesh(EXPLICIT):
        run = train(without_dropout(Parallel(stateful=True, held=EXPLICIT)))
    assert_close(run, train(without_dropout(Net(stateful=True)), mesh=ONE))


@pytest.mark.parametrize("held", [None, EXPLICIT])
def test_evaluate_and_predict_in_explicit_mode(held):
    logits = Net()(TEST[0])
    with jax.set_mesh(EXPLICIT):
        model = Parallel(stateful=False, held=held)
    np.testing.assert_allclose(nnxfit.predict(model, TEST[0], batch_size=4), logits, atol=1e-6)
    assert nnxfit.evaluate(model, TEST) == pytest.approx(numpy_scores(logits, TEST[1]))
    with jax.disable_jit():
        assert nnxfit.evaluate(model, TEST, batch_size=4) == pytest.approx(numpy_scores(logits, TEST[1]))


def test_uneven_microbatches_and_a_constraint_in_explicit_mode():
    tx = optax.chain(optax.sgd(0.1), optim.constrain(optim.max_spectral_norm(1)))
    arguments = {"num_epochs": 1, "train_step": gradient_step(objective, microbatches=3)}
    with jax.set_mesh(EXPLICIT):
        run = bare_fit(Parallel(stateful=False), blobs(8), None, tx, **arguments)
    assert_close(run, bare_fit(Net(), blobs(8), None, tx, mesh=ONE, **arguments))


def test_an_explicit_step_in_bfloat16_gathers_no_matrix():
    cache._programs.clear()
    with jax.set_mesh(EXPLICIT):
        step = gradient_step(objective, compute_dtype=jnp.bfloat16)
        run = bare_fit(Parallel(stateful=False), blobs(8), None, optax.sgd(0.1), num_epochs=1, train_step=step)
    (text,) = (text for future in cache._programs.values() if "nnxfit_steps" in (text := future.result().as_text()))
    assert "bf16" in text and "all-reduce" in text
    assert not re.search(r"\[\d+,[\d,]+\]\S* (all-gather|all-to-all|collective-permute)\(", text)
    plain_loop(expected := Net(), optax.sgd(0.1), [blobs(8)])
    assert_same(run.model, expected, 2e-3)


@pytest.mark.lower_bounds
def test_weights_and_a_loss_of_the_users_in_explicit_mode():
    data = {"x": TEST[0], "y": TEST[1], "sample_weight": np.linspace(0, 2, 5)}
    loss = optax.softmax_cross_entropy_with_integer_labels
    with jax.set_mesh(EXPLICIT):
        scores = nnxfit.evaluate(Parallel(stateful=False), data, loss_fn=loss, batch_size=4)
    assert scores["loss"] == pytest.approx(np.average(loss(Net()(TEST[0]), TEST[1]), weights=data["sample_weight"]))


def test_a_step_sees_explicit_types_and_its_own_errors():
    seen = []

    def step(model, optimizer, batch, clock):
        seen.append(jax.typeof(batch[0]).sharding.spec)
        return jnp.ones(2) @ jnp.ones(3) if len(batch[0]) == 3 else 0.0

    with pytest.raises(TypeError, match="contracting dimensions"):
        bare_fit(Net(), DATA, batch_size=8, train_step=step, mesh=EXPLICIT)
    assert seen[0] == P("batch", None)


def test_a_step_that_needs_the_whole_batch_gets_it_with_a_warning():
    def whole(model, batch):
        return {"sum": jax.shard_map(jnp.sum, mesh=EXPLICIT, in_specs=P(), out_specs=P())(jnp.sort(batch[1]))}

    with pytest.warns(UserWarning, match=r"batch_axis=\(\)"):
        assert nnxfit.evaluate(Net(), blobs(8), whole, mesh=EXPLICIT)["sum"] == blobs(8)[1].sum()


def test_logical_axes_that_are_not_yet_applied():
    with jax.set_mesh(auto_mesh(data=2, model=2)), nnx.logical_axis_rules((("hidden", "model"),)):
        with nnx.use_eager_sharding(False):
            init = nnx.with_partitioning(initializer(0), (None, "hidden"))
            model = nnx.Linear(6, 4, kernel_init=init, rngs=nnx.Rngs(0))
            bare_fit(model, DATA, num_epochs=1)
        assert model.kernel[...].sharding.spec == P(None, "model")


@pytest.mark.parametrize(("kind", "engine"), [(AxisType.Auto, "nnx.jit"), (AxisType.Explicit, "auto")])
def test_an_offloaded_and_split_optimizer_stays_so_through_a_resume(kind, engine):
    mesh, seen = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind)), []

    def attempt(*callbacks):
        model = Net()
        optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(0.1, 0.9), optim.ema(0.5)), wrt=nnx.Param)
        nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(mesh, P())))

        def offload(x):
            return jax.device_put(x, NamedSharding(mesh, P("data") if x.ndim == 2 else P(), memory_kind="pinned_host"))

        nnx.update(optimizer, jax.tree.map(offload, nnx.state(optimizer)))
        seen.append(placement((model, optimizer)))
        look = Callback(lambda run: seen.append(placement((run.model, run.optimizer))), every=1)
        return train(model, tx=optimizer, engine=engine, ckpt_dir="runs", resume=True, callbacks=[look, *callbacks])

    with pytest.raises(Crash):
        attempt(crash_at(4))
    run = attempt()
    assert all(each == placement((run.model, run.optimizer)) for each in seen)
    assert_close(run, on_one_device(stateful=False))


def test_a_model_goes_back_to_its_device():
    model, last = linear(), jax.devices()[3]
    nnx.update(model, jax.device_put(nnx.state(model), last))
    bare_fit(model, DATA, num_epochs=1)
    assert model.kernel[...].devices() == {last}


@pytest.mark.parametrize("offloaded", [True, False])
def test_loading_keeps_the_memory_kind_and_the_device(offloaded):
    there = NamedSharding(auto_mesh(data=4), P(), memory_kind="pinned_host") if offloaded else jax.devices()[2]
    nnx.update(model := Net(), jax.device_put(nnx.state(model), there))
    before = [x.sharding for x in jax.tree.leaves(nnx.state(model))]
    for path in ("folder", "file.safetensors"):
        nnxfit.save_ckpt(Net(seed=1), path)
        assert [x.sharding for x in jax.tree.leaves(nnx.state(nnxfit.load_ckpt(model, path)))] == before
        assert_same(model, Net(seed=1))


def test_a_sharded_teacher_is_not_gathered():
    teacher, whole = fsdp(linear(6, 1024)), []

    def look(run):
        whole.extend(a for a in jax.live_arrays() if a.shape == (6, 1024) and a.sharding.is_fully_replicated)

    def distil(model, batch, clock):
        return ((model(batch[0]) - teacher(batch[0])[:, :3]) ** 2).mean()

    expected = distil(linear(), DATA, None)
    gc.collect()
    run = bare_fit(
        linear(), DATA, None, None, None, 1, train_step=gradient_step(distil), callbacks=Callback(look, every=1)
    )
    assert not whole and run.metrics["train/loss"] == pytest.approx(expected)


@pytest.mark.parametrize(("form", "kind"), [("list", AxisType.Auto), ("stream", AxisType.Explicit)])
def test_batches_on_devices_stay_there(form, kind, capfd):
    mesh, host = jax.make_mesh((2, 2), ("batch", "model"), axis_types=(kind, kind)), in_batches(blobs(27), 8)
    # Split as the run splits them, split otherwise, on one device, and short.
    places = [
        NamedSharding(mesh, P("batch")),
        NamedSharding(mesh, P("model")),
        jax.devices()[1],
        NamedSharding(mesh, P()),
    ]
    batches = jax.device_put(host, places)
    data = batches if form == "list" else lambda: iter(batches)
    with jax.transfer_guard_host_to_device("log_explicit"):
        run = bare_fit(Net(), data, data, optax.sgd(0.1), num_epochs=1, mesh=mesh)
        logits = nnxfit.predict(run.model, data, mesh=mesh)
    sent = set(re.findall(r"host-to-device transfer: aval=ShapedArray\(float32\[([\d,]*)", capfd.readouterr().err))
    assert sent and not [shape for shape in sent if shape.endswith(",6")]
    plain_loop(expected := Net(), optax.sgd(0.1), host)
    assert_same(run.model, expected, 1e-6)
    np.testing.assert_allclose(logits, expected(blobs(27)[0]), atol=1e-6)
    assert run.metrics["test/loss"] == pytest.approx(numpy_scores(logits, blobs(27)[1])["loss"])


def test_the_default_device_is_the_only_one_used():
    with jax.default_device(device := jax.devices()[2]):
        seen = []
        look = nnxfit.Callback(lambda run: seen.append(run.model.head.kernel[...].devices()), every=1)
        run = bare_fit(Net(), blobs(32), optimizer=optax.sgd(0.1), num_epochs=1, callbacks=[look])
    assert seen == [{device}] == [run.model.head.kernel[...].devices()]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("mesh", [auto_mesh(data=4), jax.make_mesh((4,), ("data",))], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("loss_fn", "task"),
    [
        (None, None),
        (cross_entropy, "next_token"),
        pytest.param(None, "next_token", marks=pytest.mark.release),
        pytest.param(cross_entropy, None, marks=pytest.mark.release),
    ],
)
def test_shifting_weights_padding_augment_and_microbatches_together(mesh, loss_fn, task):
    random = np.random.default_rng(0)
    ids, mask = random.integers(6, size=(19, 5)), np.arange(5) >= random.integers(3, size=(19, 1))
    data = {"input_ids": ids, "attention_mask": mask, "labels": ids, "sample_weight": random.random(19)}

    def augment(key, batch):
        return batch | {"sample_weight": batch["sample_weight"] * jax.random.uniform(key, batch["sample_weight"].shape)}

    def run_on(mesh):
        model = nnx.Sequential(lambda input_ids, attention_mask: jax.nn.one_hot(input_ids, 6), linear(6, 6))
        options = {"task": task, "augment": augment, "microbatches": 2, "batch_size": 8, "mesh": mesh}
        return bare_fit(model, data, data, optax.sgd(0.5), loss_fn, 2, **options)

    found, expected = run_on(mesh), run_on(ONE)
    assert_same(found.model, expected.model, 1e-5)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4)
