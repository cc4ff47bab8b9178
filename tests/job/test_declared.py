"""A declared task is followed as it stands, and what is inferred needs evidence."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.metrics
from flax import nnx
from helpers import Crash, Net, bare_fit, blobs, crash_at, cross_entropy, linear, numpy_scores, quiet_fit
from tokens import Causal

import nnxfit
from nnxfit import Task, evaluate, gradient_step, metrics
from nnxfit._job import next_token, probe
from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = DATA = blobs(48)
YES = (X[:, :1] > 0).astype(np.float32)
ONE_TAG_EACH = np.eye(3, dtype=np.float32)[Y]
IDS = np.random.default_rng(0).integers(1, 9, size=(12, 10))


def dice(p, y):
    return 1 - 2 * (p * y).sum() / (p.sum() + y.sum() + 1e-6)


def on_probabilities(p, y, smoothing=0.0):
    y = (1 - smoothing) * y + smoothing / 2
    return -(y * jnp.log(p + 1e-7) + (1 - y) * jnp.log(1 - p + 1e-7)).mean()


@pytest.fixture
def no_trials(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("the loss or the model was tried out")

    monkeypatch.setattr(probe, "compile_apart", refuse)
    monkeypatch.setattr(next_token.ShiftFinder, "_what_outputs_see", refuse)


@pytest.mark.parametrize("how", ["argument", "attribute"])
def test_tags_that_look_one_hot_get_a_sigmoid_everywhere(how, no_trials):
    def objective(model, batch):
        logits = model(batch[0])
        return nnxfit.loss_fn(logits, batch[1])[0], {"f1": metrics.macro_f1(logits, batch[1])}

    model, options = linear(), {"task": "tags"} if how == "argument" else {}
    model.task = Task("tags" if how == "attribute" else "regression")
    logits = np.asarray(model(X), np.float64)
    expected = {
        "loss": np.mean(np.logaddexp(0, logits) - ONE_TAG_EACH * logits),
        "accuracy": np.mean((logits > 0) == ONE_TAG_EACH),
    }
    for loss_fn in (None, metrics.cross_entropy(), optax.sigmoid_binary_cross_entropy):
        assert evaluate(model, (X, ONE_TAG_EACH), loss_fn=loss_fn, **options) == pytest.approx(expected)
    f1 = sklearn.metrics.f1_score(ONE_TAG_EACH, logits > 0, average="macro")
    assert evaluate(model, (X, ONE_TAG_EACH), objective, **options) == pytest.approx(expected | {"f1": f1})


@pytest.mark.slow
def test_our_own_losses_carry_their_task(no_trials, capsys):
    assert evaluate(linear(), DATA, loss_fn=metrics.cross_entropy()) == pytest.approx(numpy_scores(linear()(X), Y))
    assert list(evaluate(linear(6, 1), (X, X[:, :1]), loss_fn=metrics.mse)) == ["loss"]
    found = evaluate(linear(), (X, ONE_TAG_EACH), loss_fn=metrics.mse)
    assert found["accuracy"] == numpy_scores(linear()(X), Y)["accuracy"]
    bare_fit(linear(6, 1), (X, X[:, :1]), loss_fn=metrics.l1, num_epochs=1, progress=True)
    assert "regression; labels in batch[1]; loss: l1 (from the loss)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "labels", "outputs", "message"),
    [
        ("tags", Y, 3, "needs a label of 0 or 1 for each output"),
        ("tags", 2 * ONE_TAG_EACH, 3, r"must lie in 0\.\.1"),
        ("classes", (X[:, :3] > 0).astype(int), 3, "pass task='tags'"),
        ("classes", Y + 1, 3, r"got 3.*ignore=3"),
        ("classes", X[:, 0], 3, "must be class numbers"),
        ("regression", Y, 3, "needs a target for each output"),
        ("next_token", Y, 3, "needs tokens shaped"),
        ("other", Y, 3, "has no default loss"),
        (Task("classes", labels="kind"), Y, 3, "labels from 'kind'"),
        ("classification", Y, 3, "kind must be one of"),
    ],
)
def test_a_task_that_contradicts_the_data_is_refused(task, labels, outputs, message):
    with pytest.raises(ValueError, match=message):
        evaluate(linear(6, outputs), {"x": X, "y": labels}, task=task)


@pytest.mark.slow
def test_labels_by_name_or_position():
    expected = pytest.approx(numpy_scores(linear()(X), Y))
    with pytest.warns(UserWarning, match="The field label is ignored"):
        assert evaluate(linear(), {"x": X, "label": 2 - Y, "kind": Y}, task=Task("classes", labels="kind")) == expected
    assert evaluate(linear(), (Y, X), task=Task("classes", labels=0)) == expected
    model = nnx.Sequential(lambda a, b: a + b, linear())
    assert evaluate(model, (X / 2, X / 2, Y), task=Task("classes", labels=2)) == expected


def test_a_field_that_the_model_takes_never_becomes_the_labels():
    model = nnx.Sequential(lambda input_ids, segment_ids=None: input_ids, Causal())
    with pytest.raises(ValueError, match="Cannot tell the input and the label"):
        evaluate(model, {"input_ids": IDS, "segment_ids": IDS % 2})


LOSSES_OF_YES_OR_NO = {
    "cross-entropy": (optax.sigmoid_binary_cross_entropy, 0),
    "focal": (lambda z, y: optax.sigmoid_focal_loss(z, y, alpha=0.25), 0),
    "hinge": (lambda z, y: optax.hinge_loss(z, 2 * y - 1), 0),
    "perceptron": (lambda z, y: optax.losses.perceptron_loss(z, 2 * y - 1), 0),
    "dice of logits": (lambda z, y: dice(nnx.sigmoid(z), y), 0),
    "dice": (dice, 0.5),
    "on probabilities": (on_probabilities, 0.5),
    "squares": (optax.l2_loss, 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES_OF_YES_OR_NO)
def test_the_loss_shows_where_to_cut_an_output(name):
    loss_fn, cut = LOSSES_OF_YES_OR_NO[name]
    model = nnx.Sequential(linear(6, 1), lambda z: jnp.clip(z / 4 + 0.3, 0.01, 0.99) if cut else z)
    assert evaluate(model, (X, YES), loss_fn=loss_fn)["accuracy"] == pytest.approx(np.mean((model(X) > cut) == YES))


@pytest.mark.slow
def test_a_sigmoid_at_the_end_shows_probabilities_to_every_metric():
    def eval_step(model, batch):
        return {"f1": metrics.macro_f1(model(batch[0]), batch[1]), "accuracy": nnxfit.eval_step(model, batch)}

    model = nnx.Sequential(linear(6, 1), nnx.sigmoid)
    predicted = np.asarray(model(X)) > 0.5
    accuracy, f1 = np.mean(predicted == YES), sklearn.metrics.f1_score(YES, predicted, average="macro")
    assert evaluate(model, (X, YES), loss_fn=lambda p, y: on_probabilities(p, y, 0.1))["accuracy"] == accuracy
    assert evaluate(model, (X, YES), eval_step) == pytest.approx({"accuracy": accuracy, "f1": f1})
    with pytest.warns(UserWarning, match="ends in a sigmoid.*outputs='probabilities'"):
        assert evaluate(model, (X, YES))["accuracy"] == accuracy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "labels", "advice"),
    [
        (lambda p, y: on_probabilities(jnp.clip(p, 0.01, 0.99), y, 0.2), YES, "outputs='probabilities'"),
        (lambda z, y: cross_entropy(-z, y), Y, "task='classes'"),
        (lambda z, y: optax.softmax_cross_entropy(-z, y), ONE_TAG_EACH, "task='classes'"),
        (lambda z, y: cross_entropy(jax.lax.stop_gradient(z), y), Y, "task='classes'"),
    ],
    ids=["smoothed", "distances", "distances, one-hot", "no gradient"],
)
def test_not_sure_gives_one_warning_and_no_accuracy(loss_fn, labels, advice):
    model = linear(6, 1 if labels is YES else 3)
    with pytest.warns(UserWarning, match=f"No accuracy is reported.*{advice}") as said:
        assert list(evaluate(model, (X, labels), loss_fn=loss_fn)) == ["loss"]
    assert len(said) == 1
    assert list(evaluate(model, (X, labels), loss_fn=loss_fn, task="other")) == ["loss"]


@pytest.mark.slow
def test_a_loss_with_several_arrays_of_labels_scores_the_test_set():
    def distil(logits, labels):
        return cross_entropy(logits, labels["hard"]) + optax.l2_loss(logits, labels["soft"]).mean()

    labels = {"hard": Y, "soft": X[:, :3]}
    assert evaluate(linear(), (X, labels), loss_fn=distil) == pytest.approx(
        {"loss": float(distil(linear()(X), labels))}
    )


@pytest.mark.slow
@pytest.mark.parametrize("as_objective", [False, True])
def test_a_score_that_depends_on_the_batch_size_is_pointed_out(as_objective):
    def root(outputs, targets):
        return jnp.sqrt(metrics.mse(outputs, targets))

    how = {"eval_step": lambda m, b, clock: root(m(b[0]), b[1])} if as_objective else {"loss_fn": root}
    with pytest.warns(UserWarning, match="depends on the batch size"):
        evaluate(linear(), (X, X[:, 3:]), batch_size=16, **how)
    assert evaluate(linear(), (X, X[:, 3:]), **how)["loss"] == pytest.approx(root(linear()(X), X[:, 3:]))


def test_a_loss_that_cannot_leave_a_label_out_says_so():
    labels = np.where(X[:, 1:2] > 1, 255, YES)
    with pytest.warns(UserWarning, match=r"cannot keep \[-100, 255\] out"):
        evaluate(linear(6, 1), (X, labels), loss_fn=lambda z, y: dice(nnx.sigmoid(z), y), task=Task("tags", ignore=255))


def text_scores(rows):
    logits = np.concatenate([Causal().in_numpy(np.array(ids))[:-1] for ids in rows])
    return pytest.approx(numpy_scores(logits, np.concatenate([ids[1:] for ids in rows])), rel=1e-5)


@pytest.mark.slow
def test_tokens_serve_as_their_own_labels(no_trials):
    rows = [ids[: 3 + i % 5].tolist() for i, ids in enumerate(IDS)]
    assert evaluate(Causal(), IDS, task="next_token") == text_scores(IDS)
    accuracy = text_scores(IDS).expected["accuracy"]
    assert evaluate(Causal(), IDS, nnxfit.eval_step, task="next_token") == pytest.approx({"accuracy": accuracy})
    masked = Batches([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in rows], 5, pad=True)
    for loss_fn in (None, cross_entropy):
        assert evaluate(Causal(), masked, loss_fn=loss_fn, task="next_token") == text_scores(rows)
    bare = Batches([{"input_ids": ids} for ids in rows], 5, pad={"input_ids": 0})
    assert evaluate(Causal(), bare, task=Task("next_token", ignore=0)) == text_scores(rows)
    with pytest.raises(ValueError, match="nothing marks the padding"):
        evaluate(Causal(), bare, task="next_token")


def test_labels_that_are_shifted_already_are_not_shifted_again():
    with pytest.raises(ValueError, match=r"next tokens already.*shift=False"):
        evaluate(Causal(), (IDS[:, :-1], IDS[:, 1:]), task="next_token")
    assert evaluate(Causal(), (IDS[:, :-1], IDS[:, 1:]), task=Task("next_token", shift=False)) == text_scores(IDS)


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [None, cross_entropy])
@pytest.mark.parametrize("pad_label", [-100, 0])
def test_padding_on_the_left_changes_nothing(loss_fn, pad_label):
    mask = np.arange(10) >= np.arange(12)[:, None] % 5
    data = {"input_ids": IDS * mask, "attention_mask": mask, "labels": np.where(mask, IDS, pad_label)}
    assert evaluate(Causal(), data, loss_fn=loss_fn) == text_scores([ids[m] for ids, m in zip(IDS, mask, strict=True)])


def without_zeros(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return (losses * (labels != 0)).sum() / jnp.maximum((labels != 0).sum(), 1)


@pytest.mark.slow
@pytest.mark.parametrize("task", [None, "next_token", Task("next_token", ignore=0), Task("next_token", ignore=None)])
def test_a_loss_that_masks_its_own_padding_beside_a_mask(task):
    mask = np.arange(10) < 4 + np.arange(12)[:, None] % 5
    data = {"input_ids": IDS * mask, "attention_mask": mask, "labels": IDS * mask}
    found = evaluate(Causal(), data, loss_fn=without_zeros, task=task, batch_size=5)
    assert found == text_scores([ids[m] for ids, m in zip(IDS, mask, strict=True)])


@pytest.mark.slow
def test_an_ignored_token_is_padding_on_the_left_unless_it_starts_every_text():
    task, started = Task("next_token", ignore=0), np.where(np.arange(10) == 0, 0, IDS)
    assert evaluate(Causal(), started, task=task) == text_scores(started)
    mask, model = np.arange(10) >= np.arange(12)[:, None] % 3, Causal()
    model.table[...] = model.table[...].at[0].set(0)
    assert evaluate(model, IDS * mask, task=task) == text_scores([ids[m] for ids, m in zip(IDS, mask, strict=True)])


@pytest.mark.slow
def test_an_encoders_mask_does_not_hide_a_decoders_labels():
    model = nnx.Sequential(lambda input_ids, attention_mask, decoder_input_ids: decoder_input_ids, Causal())
    data = {"input_ids": IDS[:, 1:], "attention_mask": IDS[:, 1:] > 4, "decoder_input_ids": IDS[:, :-1]}
    assert evaluate(model, data | {"labels": IDS[:, 1:]}, task=Task("next_token", shift=False)) == text_scores(IDS)


@pytest.mark.slow
def test_an_autoencoder_on_labelled_data_is_quiet_and_an_optional_argument_is_not_the_clock():
    def objective(model, batch, beta=0.5, train=False):
        return beta * ((model(batch[0]) - batch[0]) ** 2).mean(), {"trains": float(train)}

    run = bare_fit(linear(6, 6), DATA, DATA, optax.sgd(0.0), num_epochs=1, train_step=gradient_step(objective))
    assert run.metrics["test/loss"] == pytest.approx(float(np.mean((linear(6, 6)(X) - X) ** 2)) / 2)
    assert (run.metrics["train/trains"], run.metrics["test/trains"]) == (1, 0)


class Mixing(nnx.Module):
    """Adds the token at `offset`, through a weight that starts at zero."""

    def __init__(self, offset, own):
        self.table, self.gate, self.offset, self.own = Causal().table, nnx.Param(jnp.zeros(9)), offset, own

    def __call__(self, input_ids):
        rows = self.table[input_ids]
        padded = jnp.pad(rows, [(0, 0), (1, 1), (0, 0)])
        return self.own * rows + self.gate[...] * padded[:, 1 + self.offset :][:, :10] * (input_ids > 0)[..., None]


@pytest.mark.slow
def test_neither_an_initialiser_nor_a_pad_id_decides_causality(capsys):
    def shifts(model):
        bare_fit(model, {"input_ids": IDS, "labels": IDS}, num_epochs=1, progress=True)
        return "shifted by one" in capsys.readouterr().out

    assert shifts(Mixing(-1, own=1)) and not shifts(Mixing(-1, own=0))
    with pytest.warns(UserWarning, match="sees later tokens"):
        assert not shifts(Mixing(1, own=1))
    blind = nnx.Sequential(lambda input_ids: jnp.ones((*input_ids.shape, 6)), linear(6, 9))
    with pytest.warns(UserWarning, match="are shifted by one, although it is not sure.*shift=False"):
        assert shifts(blind)


@pytest.mark.slow
def test_copies_among_several_outputs_are_shifted_or_pointed_out():
    model = nnx.Sequential(lambda input_ids: input_ids, Causal(), lambda z: ({"hidden": z[..., :5] ** 2, "lm": z},))
    found = evaluate(model, {"input_ids": IDS, "labels": IDS}, loss_fn=lambda out, y: cross_entropy(out[0]["lm"], y))
    assert found["loss"] == pytest.approx(text_scores(IDS).expected["loss"], rel=1e-5)
    with pytest.warns(UserWarning, match="cannot shift them here|Only the outputs") as said:
        evaluate(model, {"input_ids": IDS, "labels": ({"lm": IDS},)})
    assert "copying its input" in str(said[-1].message)


@pytest.mark.slow
def test_a_run_records_its_task_and_does_not_resume_with_another():
    options = {"num_epochs": 2, "batch_size": 16, "resume": True}
    with pytest.raises(Crash):
        quiet_fit(Net(), (X, ONE_TAG_EACH), callbacks=[crash_at(4)], **options)
    with pytest.raises(ValueError, match="the task's kind was 'classes' and is 'tags'"):
        quiet_fit(Net(), (X, ONE_TAG_EACH), task="tags", **options)
    run = quiet_fit(Net(), (X, ONE_TAG_EACH), task="classes", **options)
    assert json.loads((run.ckpt_dir / "run.json").read_text())["identity"]["task"]["origin"] == "from task="


@pytest.mark.slow
def test_find_lr_and_sweep_take_a_task():
    data = (X, X[:, 3:])
    found = nnxfit.find_lr(linear(), data, optax.sgd, low=1e-3, high=0.1, steps=20, task="regression")
    assert found.losses[0] == pytest.approx(np.mean((linear()(X) - X[:, 3:]) ** 2))

    def search(task):
        return nnxfit.sweep(
            lambda h: (linear(), optax.sgd(h["lr"])), {"lr": [0.1]}, data, data, num_epochs=1, task=task
        )

    assert search("regression").metric == "test/loss"
    with pytest.raises(ValueError, match="Pass another name="):
        search("other")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["two", "rngs", "rngs first", "named rngs"])
def test_objectives_as_flaxs_tutorials_write_them(form):
    def two(model, batch):
        logits = model(batch["image"] / 2)
        return cross_entropy(logits, batch["label"]), logits

    def with_rngs(model, batch, rngs):
        assert isinstance(rngs, nnx.Rngs)
        return two(model, batch)

    objective = {
        "two": two,
        "rngs": with_rngs,
        "rngs first": lambda model, rngs, batch: with_rngs(model, batch, rngs),
        "named rngs": lambda model, batch, *, rngs: with_rngs(model, batch, rngs),
    }[form]
    model, data = linear(), {"image": X, "label": Y}
    optimizer = nnx.ModelAndOptimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    run = bare_fit(model, data, data, optimizer, num_epochs=2, train_step=gradient_step(objective))
    expected = numpy_scores(model(X / 2), Y)
    assert {name: run.metrics[f"test/{name}"] for name in expected} == pytest.approx(expected)
    assert evaluate(model, data, objective) == pytest.approx(expected)
    assert expected["loss"] < numpy_scores(linear()(X / 2), Y)["loss"]
