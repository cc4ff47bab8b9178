"""Each mistake gets an error that names it, and costs nothing."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, assert_same, bare_fit, blobs, checkpoints, in_batches, linear, objective, quiet_fit, weights

import nnxfit
from nnxfit import Best, Checkpoint, EarlyStop, Evaluate, Period, gradient_step
from nnxfit.optim import constrain, ema, positive

X, Y = DATA = blobs(48)
LAST_IS_3 = np.append(Y[:-1], 3)


def circular():
    hparams = {}
    hparams["self"] = hparams
    return hparams


MISTAKES = {
    "label too high": ({"train_ds": (X, LAST_IS_3), "batch_size": 16}, r"train_ds: Labels must lie in 0\.\.2 .* got 3"),
    "label negative": ({"train_ds": (X, Y - 1)}, "got -1"),
    "test label too high": ({"test_ds": (X, LAST_IS_3)}, "test_ds: Labels must lie"),
    "label wraps in int32": ({"train_ds": (X, Y.astype(np.int64) + 2**32)}, "Labels must lie"),
    "real targets": ({"train_ds": (X, X[:, 0])}, "For regression"),
    "real rows": ({"train_ds": (X, X[:, :3])}, "one-hot rows"),
    "label shape": ({"train_ds": (X, np.stack([Y, Y], 1))}, r"shape \(48, 2\) do not go with"),
    "text labels": ({"train_ds": (X, Y.astype(str))}, "labels are not numbers"),
    "unequal arrays": ({"train_ds": (X, Y[:-1])}, "equal length.* 48.* 47"),
    "unequal batch": ({"train_ds": [(X, Y[:-1])]}, "equal length"),
    "empty arrays": ({"train_ds": (X[:0], Y[:0])}, "empty"),
    "empty list": ({"test_ds": []}, "test_ds is empty"),
    "empty function": ({"train_ds": lambda: iter(())}, "train_ds is empty"),
    "generator": ({"train_ds": (b for b in [DATA])}, "run out in epoch 2"),
    "iterator": ({"train_ds": zip([X], [Y], strict=True)}, "run out in epoch 2"),
    "test generator": ({"test_ds": (b for b in [DATA])}, "run out"),
    "unclear dict": ({"train_ds": {"a": X, "b": Y}}, "Cannot tell the input and the label"),
    "two labels": ({"train_ds": {"x": X, "label": Y, "target": Y}}, "Cannot tell"),
    "examples as batches": ({"train_ds": list(zip(X, Y, strict=True))}, "pass batch_size"),
    "batches as examples": ({"test_ds": in_batches(DATA), "batch_size": 2}, "its items are examples"),
    "Keras's order": ({"train_ds": X, "test_ds": Y}, r"\(inputs, labels\)"),
    "a name as data": ({"train_ds": "mnist"}, "nnxfit.data.load"),
    "optimizer as test_ds": ({"test_ds": optax.sgd(0.1)}, "The order is"),
    "data as optimizer": ({"optimizer": DATA}, "optimizer must be"),
    "uncalled optimizer": ({"optimizer": optax.adam}, "optimizer must be"),
    "epochs as loss_fn": ({"loss_fn": 10}, "loss_fn must be a function"),
    "loss of the model": ({"loss_fn": lambda model, batch: 0.0}, "gradient_step"),
    "another model's optimizer": (
        lambda: {"optimizer": nnx.Optimizer(Net(5), optax.adam(1), wrt=nnx.Param)},
        "another model.*head",
    ),
    "wrt matches nothing": (
        lambda: {"optimizer": nnx.Optimizer(Net(), optax.adam(1), wrt=nnx.LoRAParam)},
        "matches nothing",
    ),
    "log_name climbs": ({"log_name": "../out"}, "no slash"),
    "log_name absolute": ({"log_name": "/tmp/out"}, "no slash"),
    "log_name escapes": ({"log_name": "a\x1b[2J"}, "control character"),
    "another kind of URL": ({"ckpt_dir": "ftp://127.0.0.1/runs"}, "must be a local path"),
    "no epochs": ({"num_epochs": 0}, "num_epochs must be"),
    "bare until": ({"until": 100}, "until must be a Period"),
    "batch_size": ({"batch_size": 0}, "batch_size must be"),
    "steps_per_call": ({"steps_per_call": 1.5}, "steps_per_call must be"),
    "seed": ({"seed": -1}, "seed must be"),
    "circular hparams": ({"hparams": circular()}, "nested at most"),
    "data in hparams": ({"hparams": {"x": np.zeros(10**6)}}, "at most 10,000 values"),
    "bare callback": ({"callbacks": [print]}, "Wrap a function"),
    "unknown metric": ({"best": Best("acuracy")}, "No metric is named 'acuracy'.*test/accuracy"),
    "unknown mode": ({"eval_step": lambda model, batch: {"score": 1.0}}, "low or high"),
    "nothing to watch": ({"test_ds": None, "callbacks": [EarlyStop(patience=1)]}, "nothing to watch"),
    "one name twice": ({"callbacks": [Evaluate(DATA, every=1, name="test")]}, "name of its own"),
    "resume without a folder": ({"resume": True, "ckpt_dir": None}, "needs a ckpt_dir"),
    "Checkpoint without a folder": ({"callbacks": [Checkpoint(every=1)], "ckpt_dir": None}, "needs a ckpt_dir"),
    "tuple of metrics": ({"eval_step": lambda model, batch: (1.0, 2.0)}, "as a dict"),
    "average not last": ({"optimizer": optax.chain(ema(), optax.adam(1))}, "ema must be last"),
    "average not last, nested": ({"optimizer": optax.chain(optax.chain(optax.adam(1), ema()), optax.clip(1))}, "last"),
    "average outside accumulation": (
        {"optimizer": optax.chain(optax.MultiSteps(optax.adam(1), 2).gradient_transformation(), ema())},
        "MultiSteps",
    ),
    "constraint first": ({"optimizer": optax.chain(constrain(positive), optax.adam(1))}, "after the optimizer"),
    "constraint on nothing": ({"optimizer": constrain(positive, nnx.PathContains("nope"))}, "matches nothing"),
    "unknown extra argument": (
        {"optimizer": optax.GradientTransformationExtraArgs(lambda p: (), lambda u, s, p, *, hessian, **_: (u, s))},
        r"needs the arguments \['hessian'\]",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_before_anything_is_touched(name):
    arguments, message = MISTAKES[name]
    model = Net()
    before = weights(model)
    with pytest.raises((ValueError, TypeError), match=message):
        quiet_fit(
            model,
            **{"train_ds": DATA, "test_ds": DATA, "num_epochs": 2}
            | (arguments() if callable(arguments) else arguments),
        )
    assert_same(model, before)
    assert not list(Path().iterdir())


def test_swapped_model_and_data():
    with pytest.raises(TypeError, match="model must be an instance"):
        quiet_fit(DATA, Net())


def test_an_abstract_model():
    with pytest.raises(ValueError, match="no values"):
        quiet_fit(nnx.eval_shape(Net), DATA, optimizer=optax.sgd(0.1))


@pytest.mark.parametrize("flip", [False, True])
def test_a_loss_that_would_broadcast(flip):
    model = nnx.Sequential(linear(6, 1), lambda x: x[:, 0] if flip else x)
    data = (X, X[:, :1] if flip else X[:, 0])
    with pytest.raises(ValueError, match="every example with every other"):
        bare_fit(model, data, loss_fn=lambda outputs, labels: (outputs - labels) ** 2)
    assert bare_fit(model, data, loss_fn=lambda o, y: (o.ravel() - y.ravel()) ** 2, num_epochs=1).step == 1


@pytest.mark.parametrize("argument", ["ckpt_dir", "log_dir"])
@pytest.mark.parametrize("path", ["file", "file/below"])
def test_an_unwritable_folder(argument, path):
    Path("file").write_text("mine")
    with pytest.raises(OSError, match="Cannot write under"):
        quiet_fit(Net(), DATA, num_epochs=1, **{argument: path})
    assert Path("file").read_text() == "mine" and not list(Path().glob("*/default*"))


def test_a_bad_label_late_in_a_stream():
    with pytest.raises(ValueError, match="Labels must lie"):
        bare_fit(Net(), in_batches((X, LAST_IS_3)), num_epochs=1)


@pytest.mark.slow
def test_an_iterator_that_runs_dry_keeps_the_first_epoch():
    model, one_epoch, iterator = Net(), Net(), iter(in_batches(DATA))
    with pytest.raises(ValueError, match="ran out in epoch 2"):
        quiet_fit(model, lambda: iterator, DATA, optax.sgd(0.1), num_epochs=2)
    bare_fit(one_epoch, in_batches(DATA), None, optax.sgd(0.1), num_epochs=1)
    assert_same(model, one_epoch)
    assert_same(nnxfit.load_ckpt(Net()), one_epoch)


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_call", [1, None])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_names_its_step_and_spares_the_best(steps_per_call, poison):
    def blowing_up(model, batch, clock):
        return objective(model, batch, clock) + jnp.where(clock.step == 7, poison, 0.0)

    with pytest.raises(FloatingPointError, match="at step 8"):
        quiet_fit(
            Net(),
            in_batches(DATA),
            DATA,
            optax.sgd(0.1),
            train_step=gradient_step(blowing_up),
            best=Best("loss"),
            steps_per_call=steps_per_call,
        )
    run = nnxfit.load_run("checkpoints")
    assert run.status == "diverged" and checkpoints(run.ckpt_dir) == ["best-00000006"]
    assert nnxfit.evaluate(nnxfit.load_ckpt(Net()), DATA)["loss"] == pytest.approx(run.best.value)


@pytest.mark.slow
def test_weights_that_turn_nan_in_the_last_update_are_not_kept():
    with pytest.raises(FloatingPointError, match="NaN after step 1"):
        quiet_fit(Net(), DATA, DATA, optax.sgd(np.nan), eval_step=nnxfit.eval_step, until=Period(steps=1))
    with pytest.raises(FileNotFoundError):
        nnxfit.load_ckpt(Net())
