"""Models are called as their signatures ask, in `fit`, `evaluate`, `predict`, `find_lr` and `export` alike."""

from contextlib import nullcontext
from pathlib import Path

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
    numpy_scores,
    plain_loop,
    quiet_fit,
)

import nnxfit
from nnxfit import Callback, Period, evaluate, metrics, predict
from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = DATA = blobs(48)
OTHER = blobs(48, seed=1)[0]


def model_with(call):
    """A linear layer and a dropout that holds no stream, under this `__call__`."""

    class Model(nnx.Module):
        def __init__(self):
            self.layer, self.dropout = linear(), nnx.Dropout(0.5)

        __call__ = call

    return Model()


def exported(model, example, inputs):
    nnxfit.export(model, "model.jax", example)
    return jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call(inputs)


def head(tree, rows):
    return jax.tree.map(lambda array: array[:rows], tree)


WITH_DROPOUT = {
    "rngs": lambda self, x, rngs: self.layer(self.dropout(x, rngs=rngs)),
    "rngs first": lambda self, rngs, x: self.layer(self.dropout(x, rngs=rngs)),
    "optional rngs": lambda self, x, *, rngs=None: self.layer(self.dropout(x, rngs=rngs)),
    "noise if rngs": lambda self, x, rngs=None: self.layer(x if rngs is None else x * rngs.normal(x.shape)),
    "train": lambda self, x, train, rngs: self.layer(self.dropout(x, deterministic=not train, rngs=rngs)),
    "training": lambda self, x, rngs, training=True: self.layer(self.dropout(x, deterministic=not training, rngs=rngs)),
    "deterministic": lambda self, x, *, deterministic=True, rngs: self.layer(
        self.dropout(x, deterministic=deterministic, rngs=rngs)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_noise_is_new_in_each_step_and_off_in_scoring(name):
    model = model_with(WITH_DROPOUT[name])
    logits = np.asarray(model.layer(X))
    run = bare_fit(model, [DATA] * 4, DATA, optax.sgd(0.0), num_epochs=1, eval_freq=Period(steps=1))
    expected = numpy_scores(logits, Y)
    assert len({round(row["train/loss"], 5) for row in run.history} - {round(expected["loss"], 5)}) == 4
    assert [row["test/loss"] for row in run.history] == pytest.approx([expected["loss"]] * 4)
    assert evaluate(model, DATA) == pytest.approx(expected)
    assert evaluate(model, DATA, nnxfit.eval_step) == pytest.approx({"accuracy": expected["accuracy"]})
    np.testing.assert_allclose(predict(model, X), logits, atol=1e-6)
    np.testing.assert_allclose(exported(model, X[:4], X), logits, atol=1e-6)


@pytest.mark.slow
def test_keys_follow_the_seed_and_a_resumed_run_gets_the_same_ones():
    def train(*callbacks, **changes):
        model = model_with(WITH_DROPOUT["train"])
        return quiet_fit(
            model, in_batches(DATA), DATA, optax.sgd(0.1), num_epochs=3, callbacks=callbacks, resume=True, **changes
        )

    with pytest.raises(Crash):
        train(crash_at(4))
    resumed, unbroken = train(), train(log_name="unbroken")
    assert_same(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history != train(log_name="other", seed=1).history


def test_a_model_that_always_samples_gets_keys_in_scoring_too():
    model = model_with(lambda self, x, rngs=None: rngs.latent.normal(x.shape))
    outputs = predict(model, X, batch_size=16)
    assert len(np.unique(outputs[:, 0])) == 48 and abs(outputs.std() - 1) < 0.2
    np.testing.assert_array_equal(predict(model, X, batch_size=16), outputs)


@pytest.mark.slow
def test_a_model_that_holds_its_streams_keeps_using_them():
    def build(**own):
        return nnx.Sequential(linear(6, 6), nnx.Dropout(0.5, **own), linear())

    model, plain = build(rngs=nnx.Rngs(3)), build(rngs=nnx.Rngs(3))
    bare_fit(model, in_batches(DATA), None, optax.sgd(0.1), num_epochs=1)
    plain_loop(plain, optax.sgd(0.1), in_batches(DATA))
    assert_same(model, plain, 1e-6)
    run = bare_fit(build(), [DATA], DATA, optax.sgd(0.0), num_epochs=1)
    assert abs(run.metrics["train/loss"] - run.metrics["test/loss"]) > 1e-3


def test_use_running_average_is_set_and_a_frozen_layer_keeps_its_statistics():
    class Normed(nnx.Module):
        def __init__(self):
            self.norm, self.layer = nnx.BatchNorm(6, momentum=0.5, rngs=nnx.Rngs(0)), linear()

        def __call__(self, x, use_running_average=None):
            return self.layer(self.norm(x, use_running_average=use_running_average))

    model, frozen = Normed(), Normed()
    bare_fit(model, [DATA], (OTHER, Y), optax.sgd(0.0), num_epochs=1)
    np.testing.assert_allclose(model.norm.mean[...], X.mean(0) / 2, atol=1e-6)
    only_layer = nnx.Optimizer(frozen, optax.sgd(0.1), wrt=nnx.All(nnx.Param, nnx.PathContains("layer")))
    bare_fit(frozen, [DATA], None, only_layer, num_epochs=1)
    assert not frozen.norm.mean[...].any()


class Doubling(nnx.Module):
    def __call__(self, x, train=False):
        return x * (1 + train)


def test_every_layer_of_a_sequential_gets_its_flag():
    model = nnx.Sequential(linear(), Doubling(), nnx.Sequential(nnx.Dropout(0.0), Doubling()))
    found, logits = bare_fit(model, DATA, DATA, optax.sgd(0.0), num_epochs=1).metrics, linear()(X)
    assert found["train/loss"] == pytest.approx(numpy_scores(4 * logits, Y)["loss"])
    assert found["test/loss"] == pytest.approx(numpy_scores(logits, Y)["loss"])


def test_a_flag_that_cannot_be_set_gets_a_warning():
    wrapper = model_with(lambda self, x, **options: self.inner(self.layer(x), **options))
    wrapper.inner = Doubling()
    with pytest.warns(UserWarning, match="Doubling takes train=, and Model.__call__ does not name it"):
        predict(wrapper, X)
    jitted = model_with(nnx.jit(lambda self, x, deterministic=None: self.dropout(x, deterministic=deterministic)))
    with pytest.warns(UserWarning, match="is jitted and cannot take"):
        np.testing.assert_array_equal(predict(jitted, X), X)


@pytest.mark.parametrize("flag", ["use_running_average", "train"])
def test_frozen_statistics_stay_or_their_change_is_named(flag):
    calls = {
        "use_running_average": lambda self, x, use_running_average=True: self.layer(self.norm(x, use_running_average)),
        "train": lambda self, x, train=False: self.layer(self.norm(x, not train)),
    }
    model = model_with(calls[flag])
    model.norm = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.All(nnx.Param, nnx.PathContains("layer")))
    with pytest.warns(UserWarning, match="norm has nothing to train") if flag == "train" else nullcontext():
        bare_fit(model, DATA, None, optimizer, num_epochs=1)
    assert model.norm.mean[...].any() == (flag == "train")


def test_a_set_view_that_is_about_something_else_is_left_alone():
    class Camera(Net):
        def set_view(self, angle):
            raise AssertionError

    np.testing.assert_allclose(predict(Camera(), X), Net()(X), atol=1e-6)


def two(self, a, b):
    return self.layer(a - 2 * b)


# name: (__call__, what fit takes, what predict and export take)
SEVERAL = {
    "in order": (two, ((X, OTHER), Y), (X, OTHER)),
    "in a list": (two, ([X, OTHER], Y), (X, OTHER)),
    "by name": (two, {"b": OTHER, "a": X, "label": Y}, {"b": OTHER, "a": X}),
    "by name, nested": (two, ({"b": OTHER, "a": X}, Y), {"a": X, "b": OTHER}),
    "by name, and a label of any name": (two, {"a": X, "b": OTHER, "kind": Y}, {"a": X, "b": OTHER}),
    "one by its usual name": (two, {"image": X, "b": OTHER, "y": Y}, {"image": X, "b": OTHER}),
    "optional, by name": (
        lambda self, input_ids, attention_mask=0, labels=None: two(self, input_ids, attention_mask),
        {"input_ids": X, "attention_mask": OTHER, "labels": Y},
        {"input_ids": X, "attention_mask": OTHER},
    ),
    "optional, in order": (lambda self, a, b=None: two(self, a, b), ((X, OTHER), Y), ((X, OTHER),)),
    "variadic": (lambda self, *inputs: two(self, *inputs), ((X, OTHER), Y), (X, OTHER)),
    "any names": (lambda self, **inputs: two(self, **inputs), {"a": X, "b": OTHER, "y": Y}, {"a": X, "b": OTHER}),
    "one tuple": (lambda self, pair: two(self, *pair), ((X, OTHER), Y), (X, OTHER)),
    "one dict": (
        lambda self, inputs: two(self, inputs["image"], inputs["meta"]),
        ({"image": X, "meta": OTHER}, Y),
        {"image": X, "meta": OTHER},
    ),
    "an input named like a label": (
        lambda self, x, y: two(self, x, y),
        {"x": X, "y": OTHER, "label": Y},
        {"x": X, "y": OTHER},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEVERAL)
def test_several_inputs(name):
    call, data, inputs = SEVERAL[name]
    model, plain = model_with(call), linear()
    run = bare_fit(model, data, data, optax.sgd(0.1), num_epochs=2)
    plain_loop(plain, optax.sgd(0.1), [(X - 2 * OTHER, Y)] * 2)
    assert_same(model.layer, plain, 1e-6)
    logits = plain(X - 2 * OTHER)
    assert {k: run.metrics[f"test/{k}"] for k in ("accuracy", "loss")} == pytest.approx(numpy_scores(logits, Y), 1e-5)
    for given in (inputs, data) if name != "by name, and a label of any name" else (inputs,):
        np.testing.assert_allclose(predict(model, given), logits, atol=1e-5)
    inputs = inputs[0] if len(inputs) == 1 else inputs
    np.testing.assert_allclose(exported(model, head(inputs, 4), inputs), logits, atol=1e-5)


@pytest.mark.slow
def test_find_lr_calls_the_model_as_fit_does():
    model = model_with(lambda self, a, b, train, rngs: two(self, self.dropout(a, rngs=rngs), 0 * b))
    found = nnxfit.find_lr(model, {"a": X, "b": OTHER, "y": Y}, steps=40, low=1e-3)
    assert found.losses.min() < 0.8 * found.losses[0]


@pytest.mark.parametrize(
    ("call", "data", "message"),
    [
        (two, DATA, r"__call__ needs 'b'.*\(\(a, b\), labels\)"),
        (two, (X, OTHER, Y), "__call__ needs 'b'"),
        (lambda self, x, key: x, {"x": X, "y": Y}, "__call__ needs 'key'"),
        (
            lambda self, input_ids: input_ids,
            {"input_ids": X, "attention_mask": Y},
            "Cannot tell the input and the label",
        ),
        (None, DATA, "has no __call__"),
    ],
)
def test_a_call_that_cannot_be_made_is_refused_by_name(call, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bare_fit(model_with(call) if call else nnx.Dict(layer=linear()), data, num_epochs=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "name"),
    [
        ((X, Y, OTHER), r"batch\[2\]"),
        ({"x": X, "y": Y, "attention_mask": OTHER, "id": Y.astype(str)}, "attention_mask"),
    ],
)
def test_a_spare_numeric_field_is_named_once_and_in_the_banner(data, name, capsys):
    with pytest.warns(UserWarning, match=f"{name} is ignored") as said:
        nnxfit.fit(Net(), data, data, num_epochs=2, batch_size=20, ckpt_dir=None, log_dir=None)
    assert len([each for each in said if each.category is UserWarning]) == 1
    assert "ignored     " + name.replace("\\", "") + "\n" in capsys.readouterr().out


def test_a_field_that_comes_only_in_a_later_batch_is_used():
    model = model_with(lambda self, x, shift=0: self.layer(x + shift))
    batches = [{"x": X, "y": Y}, {"x": X, "y": Y, "shift": OTHER}]
    expected = numpy_scores(model.layer(np.vstack([X, X + OTHER])), np.tile(Y, 2))
    assert evaluate(model, batches) == pytest.approx(expected)


def test_the_banner_describes_the_job(capsys):
    model = model_with(lambda self, x, scale, train=False, rngs=None: self.layer(x * scale))
    data = {"image": X, "scale": OTHER, "label": np.where(Y == 2, -100, Y), "sample_weight": np.ones(48)}
    nnxfit.fit(model, data, data, num_epochs=1, ckpt_dir=None, log_dir=None)
    assert capsys.readouterr().out.splitlines()[3:6] == [
        "call        model(x=image, scale, train=True, rngs=<new keys each step>)",
        "task        3 classes; labels in label; loss: cross-entropy; weighted by sample_weight; labels of -100 are "
        "left out (inferred)",
        "keeps       the model with the highest test/accuracy",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("container", [lambda a, b: {"kind": a, "odd": b}, lambda a, b: (a, b)], ids=["named", "tuple"])
def test_several_outputs_with_the_default_loss(container):
    def build():
        return nnx.Sequential(linear(6, 5), lambda z: container(z[:, :3], z[:, 3:]))

    odd = np.where(np.arange(48) % 5 == 0, -100, Y % 2)
    model, plain, data = build(), build(), (X, container(Y, odd))
    run = bare_fit(model, [data], Batches(data, 7), optax.sgd(0.1), num_epochs=2)

    def loss(outputs, _):
        kind, parity = jax.tree.leaves(outputs)
        return cross_entropy(kind, Y) + cross_entropy(parity[odd >= 0], odd[odd >= 0])

    plain_loop(plain, optax.sgd(0.1), [DATA] * 2, loss)
    assert_same(model, plain, 1e-6)
    kind, parity = jax.tree.leaves(plain(X))
    names = ("kind", "odd") if isinstance(data[1], dict) else ("0", "1")
    scores = dict(zip(names, [numpy_scores(kind, Y), numpy_scores(parity[odd >= 0], odd[odd >= 0])], strict=True))
    expected = {f"test/{name}/{k}": v for name, each in scores.items() for k, v in each.items()}
    expected["test/loss"] = sum(each["loss"] for each in scores.values())
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert run.best.metric == "test/loss"


def test_outputs_and_labels_that_do_not_match_are_named():
    model = nnx.Sequential(linear(), lambda z: {"logits": z, "hidden": -z})
    assert evaluate(model, DATA) == pytest.approx(numpy_scores(model(X)["logits"], Y))
    with pytest.raises(ValueError, match=r"'kind' have no output.*'hidden', 'logits'"):
        evaluate(model, (X, {"kind": Y}))
    with pytest.warns(UserWarning, match=r"Only the outputs \['hidden'\] have labels"):
        evaluate(model, (X, {"hidden": Y}))


def test_a_pair_of_pairs_is_inputs_and_targets_where_the_model_takes_it_so():
    model = model_with(lambda self, pair: (self.layer(pair[0]), self.layer(pair[1])))
    data = ((X, OTHER), (X[:, :3], OTHER[:, 3:]))
    expected = sum(float(np.mean((model.layer(x) - target) ** 2)) for x, target in zip(*data, strict=True))
    with pytest.warns(UserWarning, match="read as the whole set"):
        assert evaluate(model, data, loss_fn=metrics.mse) == pytest.approx({"loss": expected})
    assert evaluate(model, data, loss_fn=metrics.mse, batch_size=7) == pytest.approx({"loss": expected})
    two_batches = tuple(in_batches(DATA, 24))
    assert evaluate(linear(), two_batches) == pytest.approx(numpy_scores(linear()(X), Y))


def test_predict_says_why_outputs_cannot_be_joined():
    with pytest.raises(ValueError, match=r"\(6,\) in one batch and \(4,\) in another. Pad"):
        predict(nnx.Sequential(), [X, X[:, :4]])
    with pytest.raises(ValueError, match="needs a row for each of 48 inputs"):
        predict(nnx.Sequential(lambda x: (x, x.mean())), X)


class Shifted(nnx.Module):
    def __init__(self):
        self.layer, self.shifts = linear(), True

    def set_view(self, deterministic=None):
        self.shifts = not deterministic

    def __call__(self, x):
        return self.layer(x + 3 * self.shifts)


@pytest.mark.parametrize("arrives_in_eval_mode", [False, True])
def test_set_view_is_honoured_and_the_model_keeps_its_own(arrives_in_eval_mode):
    model, lent = nnx.view(Shifted(), deterministic=arrives_in_eval_mode), []
    look = Callback(lambda run: lent.append(run.model.shifts), every=1)
    run = quiet_fit(model, DATA, DATA, optax.sgd(0.0), num_epochs=2, callbacks=[look])
    assert run.metrics["train/loss"] == pytest.approx(numpy_scores(model.layer(X + 3), Y)["loss"])
    assert run.metrics["test/loss"] == pytest.approx(numpy_scores(model.layer(X), Y)["loss"])
    assert lent == [False, False] and model.shifts != arrives_in_eval_mode
    assert not nnxfit.load_ckpt(Shifted()).shifts
    np.testing.assert_allclose(predict(Shifted(), X), model.layer(X), atol=1e-6)


@pytest.mark.slow
def test_attention_whose_decode_is_left_open():
    attention = nnx.MultiHeadAttention(1, 2, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(
        predict(attention, X.reshape(48, 3, 2)), attention(X.reshape(48, 3, 2), decode=False), atol=1e-6
    )


@pytest.mark.slow
def test_the_natural_gradient_step_calls_the_model_in_the_same_way():
    def optimizer():
        return optax.chain(nnxfit.optim.precondition(nnxfit.optim.diagonal_fisher()), optax.sgd(0.1))

    model, plain = model_with(lambda self, a, b, train: two(self, a, b * train)), linear()
    step = nnxfit.natural_gradient_step()
    bare_fit(model, ((X, OTHER), Y), None, optimizer(), num_epochs=2)
    bare_fit(plain, (X - 2 * OTHER, Y), None, optimizer(), num_epochs=2, train_step=lambda *all: step(*all))
    assert_same(model.layer, plain, 1e-5)
    assert not jnp.allclose(plain.kernel[...], linear().kernel[...])
