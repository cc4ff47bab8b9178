"""`fit` against a plain `nnx.jit` loop."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    ConvNet,
    Net,
    assert_same,
    bare_fit,
    blobs,
    checkpoints,
    compilations,
    cross_entropy,
    in_batches,
    initializer,
    linear,
    numpy_scores,
    plain_loop,
    quiet_fit,
    weights,
)

import nnxfit
from nnxfit import Callback, Period

DATA, TEST = blobs(50), blobs(37, seed=1)
BATCHES = in_batches(DATA)


@pytest.mark.parametrize(
    "steps_per_call",
    [None, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 7)), pytest.param(2, marks=pytest.mark.release)],
)
@pytest.mark.parametrize("make", [lambda: Net(stateful=True), ConvNet], ids=["mlp", "conv"])
def test_ends_with_the_weights_of_a_plain_loop(make, steps_per_call):
    model, plain = make(), make()
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    run = bare_fit(model, BATCHES, TEST, optimizer, num_epochs=3, steps_per_call=steps_per_call)
    losses = plain_loop(plain, optax.adam(0.01), BATCHES * 3)
    assert_same(model, plain, 1e-4)
    assert optimizer.step[...] == run.step == 12
    epoch_means = np.average(np.reshape(losses, (3, 4)), axis=1, weights=[16, 16, 16, 2])
    np.testing.assert_allclose([row["train/loss"] for row in run.history], epoch_means, rtol=1e-5)
    plain.eval()
    assert run.metrics["test/loss"] == pytest.approx(numpy_scores(plain(TEST[0]), TEST[1])["loss"], rel=1e-4)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_grouping_steps_changes_no_bit():
    runs = [
        bare_fit(Net(stateful=True), DATA, TEST, num_epochs=2, batch_size=4, steps_per_call=n, callbacks=callbacks)
        for n, callbacks in [(2, []), (5, []), (None, [Callback(lambda run: run.model, every=Period(steps=3))])]
    ]
    for run in runs[1:]:
        assert_same(run.model, runs[0].model)
        assert run.history == runs[0].history


class Recurrent(nnx.Module):
    def __init__(self):
        cell = nnx.LSTMCell(2, 4, kernel_init=initializer(0), recurrent_kernel_init=initializer(1), rngs=nnx.Rngs(0))
        self.rnn, self.head = nnx.RNN(cell), linear(4, 3)

    def __call__(self, x):
        return self.head(self.rnn(x.reshape(-1, 3, 2))[:, -1])


class Tied(nnx.Module):
    def __init__(self):
        self.first, self.second, self.head = linear(6, 6), linear(6, 6, seed=1), linear()
        self.second.kernel = self.first.kernel
        self.head.bias[...] = self.twin = jnp.zeros(3)  # one buffer in two places, and a bare array

    def __call__(self, x):
        return self.head(self.second(jnp.tanh(self.first(x)))) + self.twin


class Count(nnx.Variable):
    pass


class Counting(nnx.Module):
    def __init__(self):
        self.head, self.calls, self.seen, self.empty = (linear(), Count(0), Count(0), nnx.Param(jnp.zeros((0, 2))))
        self.temperature = nnx.Param(jnp.array(1.0))  # weakly typed

    def __call__(self, x):
        self.calls.set_value(self.calls.get_value() + 1)
        self.seen.set_value(self.seen.get_value() + x.mean())  # turns an integer into a float
        return self.head(x) * self.temperature[...]


@pytest.mark.lower_bounds
@pytest.mark.slow
@pytest.mark.parametrize("make", [Recurrent, Tied, Counting])
def test_unusual_models_train_as_in_a_plain_loop_and_load_back(make):
    model, plain = make(), make()
    quiet_fit(model, BATCHES, None, optax.adam(0.01), num_epochs=2)
    plain_loop(plain, optax.adam(0.01), BATCHES * 2)
    assert_same(model, plain, 1e-5)
    assert_same(nnxfit.load_ckpt(make()), model)


@pytest.mark.slow
def test_bfloat16_parameters_stay_bfloat16_and_learn():
    model = Net(param_dtype=jnp.bfloat16)
    run = quiet_fit(model, DATA, DATA, optax.adam(0.05), num_epochs=15)
    assert {array.dtype for array in weights(model).values()} == {np.dtype(jnp.bfloat16)}
    loaded = nnxfit.load_ckpt(Net(param_dtype=jnp.bfloat16))
    assert nnxfit.evaluate(loaded, DATA)["accuracy"] == run.best.value > 0.8


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_sown_values_do_not_grow_or_reach_the_checkpoint():
    class Sowing(Net):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "inputs", x)
            return super().__call__(x)

    model = Sowing()
    model(DATA[0])
    quiet_fit(model, BATCHES, TEST, num_epochs=2)
    assert len(model.inputs.get_value()) == 1
    assert_same(nnxfit.load_ckpt(Sowing()), nnxfit.load_ckpt(Net()))


def test_dropout_draws_a_new_mask_each_step():
    same_batch = [BATCHES[0]] * 5
    run = bare_fit(Net(stateful=True), same_batch, None, optax.sgd(0.0), num_epochs=1, eval_freq=Period(steps=1))
    assert len({row["train/loss"] for row in run.history}) == 5


@pytest.mark.slow
def test_a_model_in_eval_mode_trains_in_train_mode_and_keeps_its_mode():
    model, fresh = Net(stateful=True), Net(stateful=True)
    nnxfit.save_ckpt(model, "start")
    model = nnxfit.load_ckpt(Net(seed=5, stateful=True), "start")
    for each in (model, fresh):
        bare_fit(each, BATCHES, TEST, num_epochs=1)
    assert_same(model, fresh)
    assert model.dropout.deterministic and not fresh.dropout.deterministic


@pytest.mark.lower_bounds
def test_arrays_that_the_user_holds_survive_donation():
    model = Net()
    held, copy = nnx.to_pure_dict(nnx.state(model)), weights(model)
    bare_fit(model, DATA, num_epochs=2)
    np.testing.assert_array_equal(held["head"]["kernel"], copy["['head']['kernel'].value"])


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_a_run_traces_each_shape_once_whatever_its_epochs_and_periods():
    traced = []

    class Traced(Net):
        def __call__(self, x):
            traced.append(len(x))
            return super().__call__(x)

    def loss_fn(logits, labels, epoch):
        return cross_entropy(logits, labels) / epoch

    model = Traced(width=11)
    optimizer = nnx.Optimizer(model, optax.adam(nnxfit.lr_schedule(0.01, 4, 9, 1)), wrt=nnx.Param)
    periods = [Period(steps=3), Period(steps=7), Period(samples=45), Period(epochs=2), Period(seconds=0.001)]
    with compilations() as compiled:
        quiet_fit(
            model,
            DATA,
            TEST,
            optimizer,
            loss_fn,
            9,
            batch_size=16,
            callbacks=[Callback(lambda r: r.model, every=p) for p in periods],
        )
    # Working out the job takes one look at the model's output shapes, and one small program that tries the loss.
    assert traced[0] == 16 and sorted(traced[1:]) == [2, 5, 16, 16]
    others = [name for name in compiled if name != "jit(nnxfit_probe)"]  # an earlier test may have compiled that one
    assert sorted(others) == ["jit(nnxfit_rate)"] + ["jit(nnxfit_steps)"] * 4


@pytest.mark.slow
def test_regression_keeps_the_lowest_loss_and_reports_no_accuracy():
    x = DATA[0]
    y = x @ np.arange(6.0) / 6
    run = quiet_fit(linear(6, 1), (x, y), (x, y), optax.adam(0.1), nnxfit.metrics.mse, 60)
    assert set(run.metrics) == {"train/loss", "train/learning_rate", "test/loss"}
    assert run.best.value == min(row["test/loss"] for row in run.history) < 0.01
    assert np.mean((nnxfit.load_ckpt(linear(6, 1))(x)[:, 0] - y) ** 2) == pytest.approx(run.best.value, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_fn",
    [
        nnxfit.loss_fn,
        optax.softmax_cross_entropy_with_integer_labels,  # per example, and its third argument is no epoch
        jax.jit(lambda logits, labels, epoch: (cross_entropy(logits, labels), {"epoch": epoch})),
        nnx.jit(cross_entropy),
        lambda logits, labels, *, epoch: cross_entropy(logits, labels) + 0 * epoch,
    ],
)
def test_every_form_of_loss_fn_trains_alike(loss_fn):
    default = bare_fit(Net(), BATCHES, TEST, optax.sgd(0.1), num_epochs=2)
    run = bare_fit(Net(), BATCHES, TEST, optax.sgd(0.1), loss_fn, 2)
    assert_same(run.model, default.model, 1e-6)
    assert run.metrics["test/accuracy"] == default.metrics["test/accuracy"]
    assert [row.get("train/epoch", row["epoch"]) for row in run.history] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("known_length", [True, False])
def test_the_default_optimizer_warms_up_and_decays(known_length):
    batches = in_batches(DATA, 5)
    run = bare_fit(Net(), batches if known_length else lambda: iter(batches), num_epochs=40)
    rates = [row["train/learning_rate"] for row in run.history]
    assert rates[0] < 0.6 * max(rates) and rates[-1] == pytest.approx(3e-5, rel=0.02) and 2e-3 < max(rates) <= 3.001e-3
    assert run.history[-1]["train/loss"] < 0.6 * run.history[0]["train/loss"]


@pytest.mark.slow
def test_a_finished_run_holds_only_the_best_and_a_second_leaves_it_alone():
    first = quiet_fit(Net(), DATA, TEST, optax.adam(0.3), num_epochs=8, log_name="a b_[1]")
    second = quiet_fit(Net(seed=3), DATA, TEST, num_epochs=1, log_name="a b_[1]")
    accuracies = [row["test/accuracy"] for row in first.history]
    assert (first.best.value, first.best.step) == (max(accuracies), 1 + np.argmax(accuracies))
    assert first.ckpt_dir != second.ckpt_dir and first.ckpt_dir.name == first.log_dir.name
    assert checkpoints(first.ckpt_dir) == [first.best.path.name]
    assert nnxfit.evaluate(nnxfit.load_ckpt(Net(), first.ckpt_dir), TEST)["accuracy"] == first.best.value
    assert_same(nnxfit.load_ckpt(Net()), second.model)


def test_without_folders_nothing_is_written_or_printed(capsys):
    run = bare_fit(Net(), DATA, TEST, num_epochs=1)
    assert not list(Path().iterdir()) and capsys.readouterr() == ("", "")
    assert run.best.path is None and run.status == "finished"


@pytest.mark.slow
def test_under_disable_jit_the_step_sees_values_once_each():
    seen = []

    def loss_fn(logits, labels):
        seen.append(int(labels[0]))
        return cross_entropy(logits, labels)

    with jax.disable_jit():
        eager = quiet_fit(Net(), BATCHES[:3], TEST, optax.sgd(0.1), loss_fn, 1)
    assert seen == [labels[0] for _, labels in [*BATCHES[:3], TEST]]
    compiled = bare_fit(Net(), BATCHES[:3], TEST, optax.sgd(0.1), num_epochs=1)
    assert_same(eager.model, compiled.model, 1e-6)
    assert eager.history == [pytest.approx(row, rel=1e-5) for row in compiled.history]


@pytest.mark.slow
def test_with_64_bit_floats():
    with jax.enable_x64():
        data = (DATA[0].astype(np.float64), DATA[1])
        model, plain = Net(param_dtype=jnp.float64), Net(param_dtype=jnp.float64)
        bare_fit(model, in_batches(data), data, optax.sgd(0.1), num_epochs=1)
        plain_loop(
            plain,
            optax.sgd(0.1),
            in_batches(data),
            lambda *a: optax.softmax_cross_entropy_with_integer_labels(*a).mean(),
        )
        assert_same(model, plain, 1e-13)
