"""Planted faults are named, `apply_if_finite` skips them, and `Watch` equals a plain loop."""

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
    linear,
    objective,
    plain_loop,
    quiet_fit,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nnxfit
from nnxfit import Period, Watch, gradient_step, metrics
from nnxfit._engine import guard
from nnxfit.data import Batches

X, Y = DATA = blobs(64)
BATCHES = in_batches(DATA, 8)


@pytest.fixture(params=["small", pytest.param("large", marks=pytest.mark.slow)])
def is_small(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(guard, "_MOST_BYTES_KEPT", 0)
    return request.param == "small"


def with_value(value, at):
    x = X.copy()
    x[at] = value
    return x, Y


def failure_of(model, data, tx=None, **options):
    with pytest.raises(FloatingPointError) as caught:
        bare_fit(model, data, None, tx or optax.sgd(0.1), **{"num_epochs": 9} | options)
    assert all(np.isfinite(array).all() for array in weights(model).values())
    return str(caught.value)


class Log(nnx.Module):
    def __call__(self, x):
        return jnp.log(jnp.abs(x))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"engine": "nnx.jit"}])
def test_nan_in_the_data_names_the_step_and_the_example(is_small, options, capsys):
    data = Batches(with_value(np.nan, (41, 2)), 8, seed=3)
    step, row = next((i + 1, np.isnan(x).any(1).argmax()) for i, (x, _) in enumerate(data) if np.isnan(x).any())
    model, expected = Net(stateful=True), Net(stateful=True)
    with pytest.raises(FloatingPointError, match=f"at step {step}.\nThe data is at fault: .* NaN in its inputs") as e:
        nnxfit.fit(model, data, None, optax.adam(0.01), log_dir=None, **options)
    assert 1 < step < 8 and f"are {row} of the batch's 8, which are the examples 41 of train_ds" in str(e.value)
    assert f"Diverged at step {step} (epoch 1)" in capsys.readouterr().out
    assert nnxfit.load_run("checkpoints").step == e.value.step == step
    np.testing.assert_array_equal(Y[e.value.examples], e.value.batch.labels)
    plain_loop(expected, optax.adam(0.01), list(data)[: step - 1])
    assert_same(model, expected, 1e-5)


def test_a_log_of_zero_names_its_layer():
    model = nnx.Sequential(linear(6, 6, use_bias=False), Log(), Net())
    message = failure_of(model, in_batches(with_value(0, 45), 8), steps_per_call=1)
    assert "at step 6.\nThe forward pass is at fault: layers/1 (Log) is the first to give infinity." in message
    assert "rows at fault are 5 of" in message and "batch 5 of epoch 1" in message


def test_an_exploding_rate_is_named_at_the_step_of_a_plain_loop():
    data = [(x, x[:, :3]) for x, _ in BATCHES]
    step = np.isfinite(plain_loop(linear(), optax.sgd(10.0), data * 5, metrics.mse)).argmin() + 1
    message = failure_of(linear(), data, optax.sgd(10.0), loss_fn=metrics.mse)
    assert step > 8 and f"at step {step}.\nThe weights have exploded: kernel" in message and "Lower the" in message


@pytest.mark.slow
def test_an_exploding_rate_is_named_although_the_loss_masks_nan_targets():
    def loss_fn(outputs, targets):
        return (jnp.where(jnp.isnan(targets), 0, outputs - jnp.nan_to_num(targets)) ** 2).mean()

    data = [(x, np.where(np.arange(3) == 1, np.nan, x[:, :3])) for x, _ in BATCHES]
    assert "The weights have exploded" in failure_of(linear(), data, optax.sgd(10.0), loss_fn=loss_fn)


@pytest.mark.slow
@pytest.mark.parametrize("at", [2, 3, 8], ids=["within a call", "at the end of a call", "at the end of the run"])
def test_a_gradient_at_fault_names_its_parameter_under_the_users_own_jit(at, is_small):
    @nnx.jit
    def train_step(model, optimizer, batch, clock):
        def loss(model):
            return objective(model, batch, clock) + jnp.sqrt(batch[2] * (1 + (model.hidden.bias[...] ** 2).sum()))

        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    data = [(*batch, np.float32(i + 1 != at)) for i, batch in enumerate(BATCHES)]
    message = failure_of(Net(), data, train_step=train_step, steps_per_call=3, num_epochs=1)
    assert f"after step {at}.\nA gradient is at fault: the loss is finite, and the gradient of hidden/bias" in message


def test_a_ruined_weight_that_no_later_batch_uses_is_found_at_its_step(is_small):
    class Lengths(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(jnp.ones((3, 2)).at[2].set(0))  # the gradient of a norm is NaN at 0

        def __call__(self, ids):
            return jnp.linalg.norm(self.table[ids], axis=-1, keepdims=True)

    data = [(np.array([0, 2 if step == 3 else 1]), np.array([0, 1])) for step in range(1, 31)]
    message = failure_of(Lengths(), data, steps_per_call=2, num_epochs=1)
    assert "after step 3.\nA gradient is at fault: the loss is finite, and the gradient of table" in message


@pytest.mark.slow
def test_the_loss_the_update_and_a_models_own_code_are_told_apart():
    class Inline(Net):
        def __call__(self, x):
            return self.head(jnp.log(jnp.abs(self.hidden(jnp.nan_to_num(x)) * x[:, :1])))

    message = failure_of(Inline(), in_batches(with_value(0, 9), 8))
    assert "the model (Inline) is the first to give infinity, in its own code before it calls head" in message
    message = failure_of(Net(), BATCHES, loss_fn=lambda logits, y: cross_entropy(logits, y) + jnp.log(y.min()))
    assert "The loss function is at fault" in message
    message = failure_of(Net(), BATCHES, optax.sgd(lambda step: jnp.where(step < 4, 0.1, jnp.inf)))
    assert "after step 5.\nThe update is at fault" in message


@pytest.mark.slow
def test_apply_if_finite_skips_and_counts_up_to_its_limit(is_small):
    def loss_fn(logits, labels):
        return cross_entropy(logits, labels), {"rows": metrics.tally(nnx.metrics.Average(), values=labels * 1.0)}

    def build():
        model = Net(stateful=True)
        model.dropout.rate = 0.0
        return model

    tx, model, expected = optax.apply_if_finite(optax.adam(0.01), 2), build(), build()
    run = bare_fit(model, in_batches(with_value(np.nan, [9, 17, 60]), 8), None, tx, loss_fn, num_epochs=2)
    good = [BATCHES[i] for i in (0, 3, 4, 5, 6)]
    losses = plain_loop(expected, optax.adam(0.01), good * 2)
    assert_same(model, expected, 1e-5)
    assert [row["train/skipped_batches"] for row in run.history] == [3, 3]
    assert [row["train/loss"] for row in run.history] == pytest.approx(np.reshape(losses, (2, 5)).mean(1), rel=1e-5)
    assert run.metrics["train/rows"] == pytest.approx(np.mean([y for _, y in good]))
    if is_small:
        message = failure_of(build(), in_batches(with_value(np.nan, [9, 17, 25]), 8), tx, loss_fn=loss_fn)
        assert "at step 4.\nThe data" in message and "2 in a row" in message


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [None, lambda logits, labels: -jnp.log(logits[:, 0] ** 2 + labels + 200).mean()])
def test_debug_nans_lets_padding_and_weights_pass(loss_fn):
    def eval_step(model, batch):
        logits, labels = model(batch["x"]), batch["labels"]
        return {"accuracy": nnxfit.eval_step(model, batch), "auroc": metrics.auroc(logits, labels)}

    data = {"x": X[:16], "labels": np.where(np.arange(16) < 9, -100, Y[:16]), "sample_weight": np.arange(16) % 3}
    with jax.debug_nans():
        run = bare_fit(Net(), data, data, optax.sgd(0.1), loss_fn, 1, eval_step, batch_size=8)
    assert run.status == "finished"


def norms(name, arrays):
    def of(prefix):
        return np.sqrt(sum((x.astype(float) ** 2).sum() for path, x in arrays.items() if prefix in path))

    return {name: of("")} | {f"{name}/{layer}": of(layer) for layer in ("head", "hidden", "norm")}


@pytest.mark.slow
def test_watch_equals_a_plain_loop_changes_no_bit_and_resumes(is_small):
    def train(*callbacks, **options):
        return quiet_fit(Net(stateful=True), BATCHES, None, optax.adam(0.01), None, 2, callbacks=callbacks, **options)

    watch = Watch(every=Period(steps=5))
    with pytest.raises(Crash):
        train(crash_at(10), watch)
    run, unwatched = train(watch, resume=True), train(log_name="other")
    assert_same((run.model, run.optimizer), (unwatched.model, unwatched.optimizer))
    assert [row for row in run.history if "grad_norm" not in row] == unwatched.history

    model, expected = Net(stateful=True), []
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, grads := nnx.grad(objective)(model, batch, None))
        return grads

    for number, batch in enumerate((BATCHES * 2)[:15], 1):
        before = weights(model, nnx.Param)
        grads, after = weights(step(model, optimizer, batch)), weights(model, nnx.Param)
        row = norms("grad_norm", grads) | norms("param_norm", after) | {"step": number, "epoch": 1 + number // 9}
        row |= norms("update_norm", {path: after[path] - before[path] for path in after})
        expected += [pytest.approx(row, rel=1e-4)] * (number % 5 == 0)
    assert [row for row in run.history if "grad_norm" in row] == expected

    events = EventAccumulator(str(run.log_dir), {"histograms": 0}).Reload()
    for name, arrays in {"gradients": grads, "parameters": after}.items():
        found, values = events.Histograms(f"{name}/head/kernel"), arrays["['head']['kernel'].value"]
        assert [each.step for each in found] == [5, 10, 15]
        last = found[-1].histogram_value
        assert (last.min, last.max) == pytest.approx((values.min(), values.max()), rel=1e-4)
        assert last.bucket[-30:] == np.histogram(values, 30)[0].tolist()


@pytest.mark.slow
def test_watch_follows_two_optimizers_at_the_end_of_each_epoch():
    def train_step(model, optimizers, batch, clock):
        return {name: gradient_step(objective)(model[name], each, batch, clock) for name, each in optimizers.items()}

    model = nnx.Dict(a=linear(), b=linear(seed=1), frozen=linear())
    optimizers = {name: nnx.Optimizer(model[name], optax.sgd(0.1), wrt=nnx.Param) for name in "ab"}
    run = bare_fit(model, BATCHES, None, optimizers, num_epochs=2, train_step=train_step, callbacks=Watch(every=1))
    assert [row["step"] for row in run.history] == [8, 16] and "param_norm/frozen" not in run.metrics
    for row in run.history:
        assert [row[f"update_norm/{name}"] for name in "ab"] == pytest.approx(
            [0.1 * row[f"grad_norm/{name}"] for name in "ab"], rel=1e-4
        )
    with pytest.raises(ValueError, match="steps, samples or epochs"):
        Watch(every=Period(seconds=1))
