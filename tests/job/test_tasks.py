"""What is measured follows from the loss and from all the labels, and its numbers are NumPy's."""

from contextlib import nullcontext
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.metrics
from flax import nnx
from helpers import Net, assert_same, bare_fit, blobs, cross_entropy, in_batches, linear, numpy_scores, objective

import nnxfit
from nnxfit import Best, Evaluate, Mean, evaluate, gradient_step, metrics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = DATA = blobs(48)
RANDOM = np.random.default_rng(0)
TOKENS, TOKEN_LABELS = RANDOM.normal(size=(24, 5, 6)).astype(np.float32), RANDOM.integers(1, 4, (24, 5))
REAL = np.arange(5) < RANDOM.integers(1, 6, (24, 1))
REAL[:4], REAL[4:8] = True, False  # a batch with no padding, and then one with nothing else
WEIGHTS = RANDOM.random(48).astype(np.float32) * (np.arange(48) >= 8)
TAGS = (X[:, :3] > 0).astype(np.float32)
ONE_TAG_FIRST = np.argsort(TAGS.sum(1) != 1, kind="stable")
each_loss = optax.softmax_cross_entropy_with_integer_labels


def token_scores(model):
    return numpy_scores(np.asarray(model(TOKENS))[REAL], TOKEN_LABELS[REAL])


def stream(data, size):
    return lambda: iter(in_batches(data, size))


def masked_mean(pad):
    def loss_fn(logits, labels):
        return Mean(each_loss(logits, jnp.where(labels == pad, 1, labels)) * (labels != pad), labels != pad)

    return loss_fn


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [None, nnxfit.loss_fn, each_loss, cross_entropy, masked_mean(-100)])
def test_labels_of_minus_100_are_left_out_in_training_and_scoring(loss_fn):
    model, plain, data = linear(6, 4), linear(6, 4), (TOKENS, np.where(REAL, TOKEN_LABELS, -100))
    run = bare_fit(model, nnxfit.data.Batches(data, 4, shuffle=False), data, optax.sgd(0.1), loss_fn, 1)
    for x, labels in in_batches(data, 4):
        if (real := labels >= 0).any():
            grads = nnx.grad(lambda m, x=x[real], y=labels[real]: cross_entropy(m(x), y))(plain)
            nnx.update(plain, jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(plain), grads))
    assert_same(model, plain, 1e-5)
    assert {k: run.metrics[f"test/{k}"] for k in ("accuracy", "loss")} == pytest.approx(token_scores(model), rel=1e-5)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"loss_fn": each_loss},
        {"eval_step": nnxfit.eval_step},
        {"eval_step": lambda m, b: {"accuracy": nnxfit.eval_step(m, b), "loss": nnxfit.loss_fn(m(b[0]), b[1])[0]}},
        {"eval_step": lambda m, b, clock: nnxfit.loss_fn(m(b[0]), b[1])},
    ],
    ids=["default", "a loss for each label", "eval_step", "inside a step", "objective"],
)
def test_padding_that_comes_late_in_a_stream(how):
    model = linear(6, 4)
    found = evaluate(model, stream((TOKENS, np.where(REAL, TOKEN_LABELS, -100)), 4), **how)
    assert found and found == pytest.approx({name: token_scores(model)[name] for name in found}, rel=1e-5)


@pytest.mark.slow
def test_a_label_that_is_no_class_and_that_the_loss_counts_is_named():
    late = stream((TOKENS, np.where(REAL, TOKEN_LABELS, -100)), 4)
    with pytest.warns(UserWarning, match="label -100 is not a class.*the loss counts it"):
        evaluate(linear(6, 200), late, loss_fn=cross_entropy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pad", "classes"),
    [
        (0, 4),
        (255, 4),
        (3000, 6000),
        *(pytest.param(*each, marks=pytest.mark.release) for each in [(4, 5), (4, 4), (-1, 4)]),
    ],
)
@pytest.mark.parametrize("as_objective", [False, True])
def test_what_the_loss_leaves_out_is_left_out_of_every_class_metric(pad, classes, as_objective):
    def class_metrics(logits, labels):
        return {"f1": metrics.macro_f1(logits, labels)} | (
            {"confusion": metrics.confusion_matrix(logits, labels)} if classes < 10 else {}
        )

    @jax.jit
    def loss_fn(logits, labels):
        total, count = jax.tree.leaves(masked_mean(pad)(logits, labels))
        return total.sum() / jnp.maximum(count.sum(), 1), class_metrics(logits, labels)

    def eval_step(model, batch):
        return class_metrics(model(batch[0]), batch[1]) | {"accuracy": nnxfit.eval_step(model, batch)}

    model, data = linear(6, classes), (TOKENS, np.where(REAL, TOKEN_LABELS, pad))
    model.bias[...] = 3.0 * (np.arange(classes) < 5)
    how = (
        {"train_step": gradient_step(lambda m, b, _: loss_fn(m(b[0]), b[1]))} if as_objective else {"loss_fn": loss_fn}
    )
    own = Evaluate(in_batches(data, 24), eval_step, every=1, name="own")
    found = bare_fit(
        model, stream(data, 4), stream(data, 4), optax.sgd(0.0), num_epochs=1, callbacks=[own], **how
    ).metrics
    true, predicted = TOKEN_LABELS[REAL], np.asarray(model(TOKENS)).argmax(-1)[REAL]
    for name in ("own",) if as_objective else ("own", "test"):
        assert found[f"{name}/accuracy"] == pytest.approx(np.mean(true == predicted))
    counted = sorted({*true, *predicted} - {pad})
    f1 = sklearn.metrics.f1_score(true, predicted, labels=counted, average="macro")
    for name in ("train", "test", "own"):
        assert found[f"{name}/f1"] == pytest.approx(f1)
        if classes < 10:
            expected = sklearn.metrics.confusion_matrix(true, predicted, labels=range(classes))
            assert found[f"{name}/confusion"] == expected.tolist()


def gaussian(outputs, counts):
    return ((outputs[:, 0] - counts) ** 2 * jnp.exp(-outputs[:, 1]) + outputs[:, 1]).mean()


def contrastive(embeddings, labels):
    distances = ((embeddings[:, None] - embeddings) ** 2).sum(-1)
    return jnp.where(labels[:, None] == labels, distances, jnp.maximum(1 - distances, 0)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "are_classes"),
    [
        (lambda z, y: jax.lax.top_k(each_loss(z, y), 2)[0].mean(), True),
        (lambda z, y: 0.05 * cross_entropy(z, y) + optax.softmax_cross_entropy(z, jnp.eye(3)[0]).mean(), True),
        (lambda z, y: optax.losses.multiclass_hinge_loss(z, y), True),
        (lambda z, y: metrics.mse(z, jax.nn.one_hot(y, 3)), True),
        (gaussian, False),
        (contrastive, False),
    ],
    ids=["hardest examples", "distillation", "hinge", "least squares", "a regression on counts", "embeddings"],
)
def test_whole_numbers_are_classes_only_if_the_loss_takes_them_so(loss_fn, are_classes):
    with nullcontext() if are_classes else pytest.warns(UserWarning, match="No accuracy is reported"):
        found = evaluate(linear(), DATA, loss_fn=loss_fn)
    assert found.get("accuracy") == (numpy_scores(linear()(X), Y)["accuracy"] if are_classes else None)


def test_a_loss_that_shifts_its_labels_gets_no_accuracy_on_the_unshifted_ones():
    with pytest.warns(UserWarning, match="No accuracy is reported"):
        found = evaluate(linear(6, 4), (TOKENS, TOKEN_LABELS), loss_fn=shifted)
    assert list(found) == ["loss"]


@pytest.mark.slow
def test_an_accuracy_that_the_user_asks_for_by_name_is_reported():
    def ordinal(logits, labels):
        return (jax.nn.softmax(logits) @ jnp.arange(3.0) - labels) ** 2

    run = bare_fit(linear(), DATA, DATA, optax.sgd(0.1), ordinal, 1, best=Best("accuracy"))
    assert run.best.value == numpy_scores(run.model(X), Y)["accuracy"]
    with pytest.warns(UserWarning, match="is not an accuracy"):
        run = bare_fit(
            linear(),
            DATA,
            DATA,
            num_epochs=1,
            eval_step=lambda m, b: objective(m, b, None),
            best=Best("accuracy", mode="min"),
        )
    assert run.best.value == pytest.approx(numpy_scores(run.model(X), Y)["loss"])


def shifted(logits, labels):
    return cross_entropy(logits[:, :-1], labels[:, 1:])


def by_class(logits, labels):
    weights = jnp.where(labels == 2, 5.0, 1.0)
    return (weights * each_loss(logits, labels)).sum() / weights.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [{"loss_fn": shifted}, {"loss_fn": by_class}, {"eval_step": objective}],
    ids=["shifted", "by class", "objective"],
)
def test_padding_that_cannot_be_taken_out_of_a_loss_is_named(how):
    with pytest.warns(UserWarning, match="label -100 is not a class|No accuracy") as said:
        evaluate(linear(6, 200), (TOKENS, np.where(REAL, TOKEN_LABELS, -100)), **how)
    assert "label -100" in str(said[-1].message)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("loss_fn", [None, optax.sigmoid_binary_cross_entropy])
def test_tags_of_minus_100_are_left_out(columns, loss_fn):
    model, tags = linear(6, columns), np.where(X[:, 3 : 3 + columns] > 1, -100, TAGS[:, :columns])
    logits, known = np.asarray(model(X), np.float64)[tags >= 0], tags[tags >= 0]
    expected = {"loss": np.mean(np.logaddexp(0, logits) - known * logits), "accuracy": np.mean((logits > 0) == known)}
    assert evaluate(model, (X, tags), loss_fn=loss_fn, batch_size=16) == pytest.approx(expected, rel=1e-5)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_padding_is_left_out_beside_a_penalty_and_among_several_outputs():
    def loss_fn(outputs, labels):
        logits, activity = outputs
        total, count = jax.tree.leaves(masked_mean(0)(logits, labels))
        penalty = 1e-4 * (jax.nn.logsumexp(logits, -1) ** 2).mean() + activity
        return total.sum() / count.sum() + penalty, {"confusion": metrics.confusion_matrix(logits, labels)}

    model = nnx.Sequential(linear(6, 4), lambda logits: (logits, logits.mean()))
    assert evaluate(model, (TOKENS, TOKEN_LABELS * REAL), loss_fn=loss_fn)["confusion"].sum() == REAL.sum()
    found = evaluate(
        model, in_batches((TOKENS, np.where(REAL, TOKEN_LABELS, -100)), 4), loss_fn=lambda o, y: cross_entropy(o[0], y)
    )
    assert found == pytest.approx({"loss": token_scores(model.layers[0])["loss"]}, rel=1e-5)


def test_the_task_is_one_for_all_sets_whatever_their_dtypes_and_fields():
    single = TAGS.sum(1) == 1
    test = {"x": X[single], "y": TAGS[single].astype(int), "sample_weight": np.ones(single.sum())}
    run = bare_fit(linear(), (X, TAGS), test, num_epochs=1)
    assert run.metrics["test/accuracy"] == pytest.approx(np.mean((run.model(X[single]) > 0) == TAGS[single]))


def test_an_iterator_whose_first_batch_must_decide_says_so():
    with pytest.warns(UserWarning, match="its first batch decides"):
        evaluate(linear(), iter(in_batches((X, TAGS))), loss_fn=optax.sigmoid_binary_cross_entropy)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"loss_fn": cross_entropy}, {"eval_step": objective}])
def test_the_job_is_worked_out_under_disable_jit_too(how):
    with jax.disable_jit():
        assert evaluate(linear(), DATA, **how) == pytest.approx(numpy_scores(linear()(X), Y))


FORMS = {"arrays": lambda data: data, "list": lambda data: in_batches(data, 8), "stream": lambda data: stream(data, 8)}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_counts_are_a_regression_whichever_come_first(form, dtype):
    data = FORMS[form]((X, np.sort(np.arange(48) % 3).astype(dtype)[:, None]))
    run = bare_fit(linear(6, 1), data, data, optax.sgd(0.1), metrics.mse, 1)
    assert run.best.metric == "test/loss" and "test/accuracy" not in run.metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "loss_fn"),
    [("arrays", None), ("list", None), *((form, optax.sigmoid_binary_cross_entropy) for form in FORMS)],
)
def test_tags_are_scored_as_tags_whichever_come_first(form, loss_fn):
    model, data = linear(), FORMS[form]((X[ONE_TAG_FIRST], TAGS[ONE_TAG_FIRST]))
    run = bare_fit(model, data, data, optax.sgd(0.5), loss_fn, 2)
    logits = np.asarray(model(X), np.float64)
    assert run.metrics["test/loss"] == pytest.approx(np.mean(np.logaddexp(0, logits) - TAGS * logits), rel=1e-5)
    assert run.metrics["test/accuracy"] == pytest.approx(np.mean((logits > 0) == TAGS))
    assert run.best.metric == "test/loss"


def test_tags_that_come_late_in_a_stream_are_refused_by_the_default_loss():
    with pytest.raises(ValueError, match="If they are tags, pass task='tags'"):
        evaluate(linear(), stream((X[ONE_TAG_FIRST], TAGS[ONE_TAG_FIRST]), 8))


@pytest.mark.parametrize("batch_size", [3, 48])
def test_class_metrics_tell_tags_from_one_hot_rows_over_the_whole_set(batch_size):
    def eval_step(model, batch):
        pair = (model(batch[0]), batch[1])
        return {
            "f1": metrics.macro_f1(*pair),
            "cm": metrics.confusion_matrix(*pair),
            "hits": nnxfit.eval_step(model, batch),
        }

    logits = np.asarray(linear()(X))
    found = evaluate(linear(), (X[ONE_TAG_FIRST], TAGS[ONE_TAG_FIRST]), eval_step, batch_size=batch_size)
    assert found["f1"] == pytest.approx(sklearn.metrics.f1_score(TAGS, logits > 0, average="macro"))
    assert found["hits"] == pytest.approx(1 - sklearn.metrics.hamming_loss(TAGS, logits > 0))
    np.testing.assert_array_equal(found["cm"], sklearn.metrics.multilabel_confusion_matrix(TAGS, logits > 0))
    found = evaluate(linear(), (X, np.eye(3, dtype=np.float32)[Y]), eval_step, batch_size=batch_size)
    assert found["f1"] == pytest.approx(sklearn.metrics.f1_score(Y, logits.argmax(1), average="macro"))
    assert found["hits"] == pytest.approx(np.mean(logits.argmax(1) == Y))


def test_one_output_with_a_label_for_unknown():
    def loss_fn(logits, labels):
        return Mean(optax.sigmoid_binary_cross_entropy(logits[:, 0], labels) * (labels < 2), labels < 2)

    found = evaluate(linear(6, 1), DATA, loss_fn=loss_fn, batch_size=5)
    assert found["accuracy"] == pytest.approx(np.mean(((linear(6, 1)(X)[:, 0] > 0) == Y)[Y < 2]))


def with_f1(logits, labels):
    return cross_entropy(logits, labels), {"f1": metrics.macro_f1(logits, labels), "top": logits.max(-1)}


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [None, each_loss, with_f1])
def test_sample_weight_weights_the_loss_the_metrics_and_the_gradient(loss_fn):
    model, plain, data = linear(), linear(), {"x": X, "y": Y, "sample_weight": WEIGHTS[:, None]}
    run = bare_fit(model, data, nnxfit.data.Batches(data, 8), optax.sgd(1.0), loss_fn, 1)
    grads = nnx.grad(lambda m: jnp.average(each_loss(m(X), Y), weights=WEIGHTS))(plain)
    nnx.update(plain, jax.tree.map(jnp.subtract, nnx.state(plain), grads))
    assert_same(model, plain, 1e-5)
    logits, weighted = np.asarray(model(X), np.float64), {"sample_weight": WEIGHTS}
    expected = {
        "test/loss": sklearn.metrics.log_loss(Y, np.asarray(jax.nn.softmax(logits)), **weighted),
        "test/accuracy": sklearn.metrics.accuracy_score(Y, logits.argmax(1), **weighted),
    }
    if loss_fn is with_f1:
        expected["test/f1"] = sklearn.metrics.f1_score(Y, logits.argmax(1), average="macro", **weighted)
        expected["test/top"] = np.average(logits.max(1), weights=WEIGHTS)
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss_fn", [None, cross_entropy])
def test_a_mask_as_sample_weight_hides_any_label(loss_fn):
    data = {"x": TOKENS, "y": np.where(REAL, TOKEN_LABELS, 77), "sample_weight": REAL}
    assert evaluate(linear(6, 4), data, loss_fn=loss_fn, batch_size=4) == pytest.approx(token_scores(linear(6, 4)))


def test_weights_on_a_regression():
    found = evaluate(linear(), {"x": X, "y": X[:, 3:], "sample_weight": WEIGHTS}, loss_fn=metrics.mse, batch_size=7)
    expected = sklearn.metrics.mean_squared_error(X[:, 3:], linear()(X), sample_weight=WEIGHTS)
    assert found == pytest.approx({"loss": expected}, rel=1e-5)


@pytest.mark.parametrize(
    ("weights", "loss_fn", "message"),
    [
        (-WEIGHTS, None, "finite and not negative"),
        (np.ones((48, 2)), None, r"shape \(48, 2\), and must have a weight for each example"),
    ],
)
def test_weights_that_cannot_be_applied_are_refused(weights, loss_fn, message):
    with pytest.raises(ValueError, match=message):
        evaluate(linear(), {"x": X, "y": Y, "sample_weight": weights}, loss_fn=loss_fn)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "labels"),
    [
        (contrastive, Y),
        (by_class, np.sort(Y)),
        (lambda z, y: each_loss(z, y).sum(), Y),
        (lambda z, y: jnp.sqrt(metrics.mse(z, y)), X[:, 3:] + 1000),
    ],
    ids=["pairs", "by class", "sum", "root"],
)
def test_a_loss_that_is_no_mean_over_examples_stays_as_it_is(loss_fn, labels):
    with pytest.warns(UserWarning, match="sample_weight is ignored|No accuracy") as said:
        found = evaluate(linear(), {"x": X, "y": labels, "sample_weight": WEIGHTS}, loss_fn=loss_fn)
    assert "sample_weight" in str(said[-1].message)
    assert found["loss"] == pytest.approx(float(loss_fn(linear()(X), labels)), rel=1e-5)


def test_a_loss_that_stops_being_a_mean_in_a_later_batch_gets_a_warning():
    def of_known(outputs, targets):
        known = targets[:, 0] != 9
        return (((outputs - targets) ** 2).mean(-1) * known).sum() / jnp.maximum(known.sum(), 1)

    data = {"x": X, "y": np.where(np.arange(48)[:, None] > 40, 9, X[:, 3:]), "sample_weight": np.ones(48)}
    with pytest.warns(UserWarning, match="For some batches, of_known is not the mean"):
        assert list(evaluate(linear(), data, loss_fn=of_known, batch_size=16)) == ["loss"]


@pytest.mark.slow
def test_a_tally_beside_weights_says_that_it_is_unweighted():
    def loss_fn(logits, labels):
        return each_loss(logits, labels), {"mean": metrics.tally(nnx.metrics.Average(), values=logits)}

    with pytest.warns(UserWarning, match="tally cannot be weighted"):
        found = evaluate(linear(), {"x": X, "y": Y, "sample_weight": WEIGHTS}, loss_fn=loss_fn)
    assert found["mean"] == pytest.approx(float(linear()(X).mean()), rel=1e-4)


def test_labels_that_count_where_the_attention_mask_is_0_get_a_warning():
    model = nnx.Sequential(lambda input_ids, attention_mask: input_ids, linear(6, 4))
    data = {"input_ids": TOKENS, "attention_mask": REAL, "labels": TOKEN_LABELS}
    with pytest.warns(UserWarning, match="make them -100"):
        evaluate(model, data)
    assert evaluate(model, data | {"labels": np.where(REAL, TOKEN_LABELS, -100)})["loss"] > 0


def test_a_batch_of_graphs_counts_by_its_labels():
    model = nnx.Sequential(lambda nodes, members: members @ nodes, linear())
    sizes = [(30, 5), (18, 1)]
    batches = [{"nodes": X[:n], "members": RANDOM.random((g, n)) / n, "labels": Y[:g]} for n, g in sizes]
    logits = np.vstack([model(batch["nodes"], batch["members"]) for batch in batches])
    expected = numpy_scores(logits, np.concatenate([Y[:5], Y[:1]]))
    assert evaluate(model, batches) == pytest.approx(expected)
    np.testing.assert_allclose(nnxfit.predict(model, batches), logits, atol=1e-6)
    own = evaluate(model, batches, lambda m, b: {"loss": cross_entropy(m(b["nodes"], b["members"]), b["labels"])})
    assert own["loss"] == pytest.approx(expected["loss"])


def test_without_labels_a_batch_counts_by_its_inputs_and_a_guess_is_told():
    def mean(model, batch):
        return {"mean": jax.tree.leaves(batch)[-1].mean()}

    batches = [{"causal": np.ones((7, 7)), "positions": np.arange(7), "x": np.full((n, 7), n % 2)} for n in (4, 1)]
    assert evaluate(linear(), batches, mean) == pytest.approx({"mean": 0.2})
    with pytest.warns(UserWarning, match="different lengths.*names it 'labels'"):
        assert evaluate(linear(), [(b["causal"], b["x"]) for b in batches], mean) == pytest.approx({"mean": 0.2})


def test_single_examples_do_not_pass_for_batches_of_one_logit():
    with pytest.raises(ValueError, match="pass batch_size"):
        evaluate(linear(), list(zip(X, np.eye(3)[Y], strict=True)))


def test_a_mean_whose_shapes_do_not_agree_names_both():
    def step(count):
        return lambda model, batch: {"size": Mean(batch[0] * batch[1], count(batch[1]))}

    data = (X, Y[:, None] > 0)
    with pytest.warns(UserWarning, match=r"'size' has a total of shape \(48, 6\) and a count of shape \(48, 1\)"):
        evaluate(linear(), data, step(lambda mask: mask))
    for count in (lambda mask: jnp.broadcast_to(mask, X.shape), lambda mask: 6 * mask.sum()):
        assert evaluate(linear(), data, step(count))["size"] == pytest.approx(X[Y > 0].mean(), rel=1e-5)


@pytest.mark.slow
def test_an_objective_may_be_an_object_that_has_no_hash_and_an_optional_clock():
    @dataclass
    class Scaled:
        factor: float

        def __call__(self, model, batch, clock=None):
            return self.factor * objective(model, batch, clock)

    run = bare_fit(Net(), DATA, DATA, num_epochs=1, train_step=gradient_step(Scaled(2)))
    assert run.metrics["test/loss"] == pytest.approx(2 * numpy_scores(run.model(X), Y)["loss"])


@pytest.mark.slow
def test_evaluate_scores_an_objective_as_fit_does():
    def penalised(model, batch, clock):
        return objective(model, batch, clock) + clock.progress, {"epoch": clock.epoch}

    run = bare_fit(Net(), DATA, DATA, num_epochs=1, train_step=gradient_step(penalised))
    scores = numpy_scores(run.model(X), Y)
    expected = {"accuracy": scores["accuracy"], "loss": scores["loss"] + 1, "epoch": 1}
    assert evaluate(run.model, DATA, penalised, batch_size=7) == pytest.approx(expected)
    assert {name: run.metrics[f"test/{name}"] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "eval_step", [lambda m, b: objective(m, b, None), lambda m, b: jnp.abs(m(b[0]) - b[0][:, :3])], ids=["ce", "l1"]
)
def test_a_bare_loss_is_not_named_accuracy(eval_step):
    with pytest.warns(UserWarning, match="behaves as a loss"):
        run = bare_fit(Net(), DATA, DATA, optax.sgd(0.1), num_epochs=2, eval_step=eval_step)
    assert (run.best.metric, run.best.mode) == ("test/loss", "min") and "test/accuracy" not in run.metrics
    assert run.metrics["test/loss"] == pytest.approx(float(eval_step(run.model, DATA).mean()))


def test_a_bare_score_keeps_its_direction():
    with pytest.warns(UserWarning, match="is not an accuracy"):
        assert evaluate(Net(), DATA, lambda m, b: -objective(m, b, None))["accuracy"] < 0
    assert evaluate(linear(6, 1), DATA, lambda m, b: 1 - jnp.abs(jnp.round(nnx.sigmoid(m(b[0])))))["accuracy"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "twice"),
    [
        (jax.jit(lambda z, y: (cross_entropy(z, y), {"loss": cross_entropy(z, y)})), False),
        (lambda z, y: (each_loss(z, y), {"loss": cross_entropy(z, y)}), False),
        (lambda z, y: (cross_entropy(z, y) + 1, {"loss": cross_entropy(z, y)}), True),
    ],
)
def test_a_loss_has_a_second_name_only_where_it_has_a_second_value(loss_fn, twice):
    run = bare_fit(Net(), DATA, DATA, optax.sgd(0.1), loss_fn, 2, best=Best("total_loss"))
    assert [f"{name}/total_loss" in run.metrics for name in ("train", "test")] == [twice, twice]
    assert run.best.value == pytest.approx(numpy_scores(run.model(X), Y)["loss"] + twice)
