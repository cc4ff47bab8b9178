"""The metrics that papers report, against scikit-learn and PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats
import sklearn.metrics as sk
from flax import nnx
from helpers import Net, bare_fit, blobs
from tokens import Causal

from nnxfit import Best, evaluate, gradient_step, loss_fn, metrics
from nnxfit.data import mixup

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning:nnxfit")

IDENTITY = nnx.Sequential()


def auroc_of(outputs, labels, batch_size=1000):
    def eval_step(model, batch):
        return {"auroc": metrics.auroc(*batch)}

    return evaluate(IDENTITY, (outputs, labels), eval_step, batch_size=batch_size)["auroc"]


def classified(shape, classes=5):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=shape)
    return (random.normal(size=(*shape, classes)) + np.eye(classes)[labels]).astype(np.float32), labels


SCORES = {
    "far tails": lambda z, _: 1e4 * z + 3e4,
    "probabilities that round to 1": lambda z, _: scipy.special.expit(10 * z + 10),
    "bunched": lambda z, _: 0.7 + 1e-5 * z,
    "bunched among others": lambda z, random: np.where(random.random(len(z)) < 0.7, 3 + 1e-5 * z, 5 * z),
    "ties": lambda z, _: z.round(),
    "infinite": lambda z, _: np.where(abs(z) > 1, z * np.inf, z),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("in_order", [False, True])
def test_auroc_of_more_scores_than_it_stores(kind, in_order):
    random = np.random.default_rng(0)
    labels = (random.random(100_000) < (0.002 if in_order else 0.4)).astype(np.int32)
    scores = SCORES[kind](random.normal(size=len(labels)) + labels, random).astype(np.float32)
    order = np.argsort(scores) if in_order else slice(None)
    expected = sk.roc_auc_score(labels, np.nan_to_num(scores.astype(float), posinf=1e99, neginf=-1e99))
    assert auroc_of(scores[order], labels[order]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_auroc_of_classes_is_one_against_the_rest_and_of_tags_their_mean():
    logits, labels = classified((60,))
    probabilities = scipy.special.softmax(logits.astype(float), axis=1)
    expected = pytest.approx(sk.roc_auc_score(labels, probabilities, multi_class="ovr"), abs=1e-9)
    assert auroc_of(logits, labels) == expected and auroc_of(probabilities, labels) == expected
    assert auroc_of(logits, np.eye(5)[labels]) == expected
    tags = np.eye(5)[labels]
    tags[-1] = 1  # only the last batch shows that they are tags
    assert auroc_of(logits, tags, 30) == pytest.approx(sk.roc_auc_score(tags, logits), abs=1e-9)
    sure = 200 * logits.astype(float)  # the softmax is 0 or 1
    odds = [sure[:, c] - scipy.special.logsumexp(np.delete(sure, c, 1), axis=1) for c in range(5)]
    assert auroc_of(sure, labels) == pytest.approx(sk.roc_auc_score(np.eye(5)[labels], np.stack(odds, 1)), abs=1e-9)
    assert np.isnan(auroc_of(logits, 0 * labels)) and np.isnan(auroc_of(np.where(logits > 2, np.nan, logits), labels))


def reported(logits, labels):
    each = {name: getattr(metrics, name) for name in ("precision", "recall", "iou")}
    return metrics.cross_entropy(ignore=0)(logits, labels), {
        **{name: metric(logits, labels) for name, metric in each.items()},
        "each": {name: metric(logits, labels, per_class=True) for name, metric in each.items()},
        "ranks": {"top_2": metrics.top_k(logits, labels, 2), "auroc": metrics.auroc(logits, labels)},
        "perplexity": metrics.perplexity(logits, labels),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "batch_size", "weighted"), [((6, 4, 4), 4, False), ((12, 8), 6, True)])
def test_pixels_and_tokens_count_as_they_do_in_the_loss(shape, batch_size, weighted):
    logits, labels = classified(shape)
    labels[np.random.default_rng(1).random(shape) < 0.2] = -100
    weights = np.random.default_rng(2).integers(3, size=shape).astype(np.float32) if weighted else np.ones(shape)
    data = {"x": logits, "labels": labels} | ({"sample_weight": weights} if weighted else {})
    found = evaluate(nnx.Sequential(lambda x: x), data, loss_fn=reported, batch_size=batch_size)

    kept = labels > 0
    true, probabilities = labels[kept], scipy.special.softmax(logits[kept].astype(float), axis=1)
    predicted, by = probabilities.argmax(1), {"sample_weight": weights[kept]}
    loss = sk.log_loss(true, probabilities, labels=range(5), **by)
    expected = {
        "loss": loss,
        "perplexity": np.exp(loss),
        "accuracy": sk.accuracy_score(true, predicted, **by),
        "ranks/top_2": sk.top_k_accuracy_score(true, probabilities, k=2, labels=range(5), **by),
        "ranks/auroc": sk.roc_auc_score(np.eye(5)[true][:, 1:], probabilities[:, 1:], **by),
    }
    for name, score in {"precision": sk.precision_score, "recall": sk.recall_score, "iou": sk.jaccard_score}.items():
        expected[name] = score(true, predicted, labels=range(1, 5), average="macro", zero_division=0, **by)
        each = score(true, predicted, labels=range(1, 5), average=None, zero_division=0, **by)
        expected[f"each/{name}"] = [np.nan, *each]  # class 0 is ignored
    assert found.keys() == expected.keys()
    for name in expected:
        assert found[name] == pytest.approx(expected[name], rel=1e-5, nan_ok=True), name


def test_tags_and_a_class_that_never_occurs():
    logits, labels = classified((40,))
    tags = (logits + np.random.default_rng(1).normal(size=logits.shape) > 0).astype(np.int32)
    logits[:, 4], labels = -9, labels % 4

    def eval_step(model, batch):
        logits, labels, tags = batch
        return {
            "tags": metrics.iou(logits, tags),
            "top": metrics.top_k(logits, tags, 2),
            "each": metrics.recall(logits, labels, per_class=True),
            "tied": metrics.top_k(0 * logits, labels, 2),
        }

    found = evaluate(IDENTITY, (logits, labels, tags), eval_step)
    assert found["tags"] == pytest.approx(sk.jaccard_score(tags, logits > 0, average="macro"))
    assert np.isnan(found["top"]) and found["tied"] == pytest.approx(np.mean(labels < 2))
    np.testing.assert_allclose(found["each"], [*sk.recall_score(labels, logits.argmax(1), average=None), np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weights", [None, [0.5, 0.0, 2.0, 1.0, 3.0]])
def test_cross_entropy_and_its_gradient_equal_pytorch(smoothing, weights):
    torch = pytest.importorskip("torch")
    logits, labels = classified((9, 4))
    labels[::3, 1] = 255
    ours = metrics.cross_entropy(smoothing=smoothing, class_weights=weights, ignore=255)
    for targets in (labels, scipy.special.softmax(logits[::-1], axis=-1)):
        given, soft = torch.tensor(logits, requires_grad=True), targets.ndim == 3
        expected = torch.nn.functional.cross_entropy(
            given.reshape(-1, 5),
            torch.tensor(targets).flatten(0, 1),
            weights and torch.tensor(weights),
            ignore_index=-100 if soft else 255,
            label_smoothing=smoothing,
        )
        expected.backward()
        loss, gradient = jax.jit(jax.value_and_grad(ours))(logits, targets)
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        np.testing.assert_allclose(gradient, given.grad, atol=1e-6)


def test_cross_entropy_of_a_language_model_is_shifted_and_has_accuracy():
    ids, weights = np.random.default_rng(0).integers(9, size=(10, 8)), np.arange(1.0, 10)
    labels = np.where(np.arange(8) < np.arange(10)[:, None] % 4, -100, ids)
    found = evaluate(
        Causal(),
        {"input_ids": ids, "labels": labels},
        batch_size=5,
        loss_fn=metrics.cross_entropy(smoothing=0.1, class_weights=weights),
    )
    true = labels[:, 1:][kept := labels[:, 1:] >= 0]
    logs = scipy.special.log_softmax(np.stack([Causal().in_numpy(row) for row in ids])[:, :-1][kept], axis=1)
    loss = -((0.9 * np.eye(9)[true] + 0.1 / 9) * weights * logs).sum() / weights[true].sum()
    assert found == pytest.approx({"loss": loss, "accuracy": np.mean(logs.argmax(1) == true)}, rel=1e-5)


def test_cross_entropy_of_one_logit_and_bad_settings():
    logits, labels = np.linspace(-2, 2, 6, dtype=np.float32), np.array([0, 1, 1, 0, 1, -100])
    weights = np.where(labels == 1, 3, 1)[:5]
    expected = sk.log_loss(labels[:5], scipy.special.expit(logits[:5]), sample_weight=weights)
    assert jax.jit(metrics.cross_entropy(class_weights=[1, 3]))(logits, labels) == pytest.approx(expected, rel=1e-5)
    assert jax.jit(metrics.cross_entropy())(logits, labels + 1) == np.inf
    for settings in ({"smoothing": 1}, {"class_weights": [1, -1]}, {"class_weights": {0: 1}}, {"ignore": [1]}):
        with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
            metrics.cross_entropy(**settings)
    with pytest.raises(ValueError, match="each of the 2 classes, got 3"):
        jax.eval_shape(metrics.cross_entropy(class_weights=[1, 2, 3]), logits, labels)


@pytest.mark.slow
def test_mixup_blends_inputs_and_labels_alike_and_trains():
    labels = np.append(np.arange(199) % 4, -100)
    images = (255 * np.eye(4)[labels % 4]).astype(np.uint8).reshape(-1, 2, 2)
    mixed, soft = map(np.asarray, jax.jit(lambda key: mixup(key, images, labels, 4, alpha=1))(jax.random.key(0)))
    kept = soft[:, 0] != -100
    assert (~kept).sum() == 2 and not kept[-1]
    np.testing.assert_allclose(mixed.reshape(-1, 4)[kept], 255 * soft[kept], atol=0.501)
    assert mixed.dtype == np.uint8
    own = soft[np.arange(200), labels % 4][kept & (soft.max(1) < 0.9999)]
    assert scipy.stats.kstest(own, "uniform").pvalue > 0.01  # Beta(1, 1)
    with pytest.raises(ValueError, match="needs classes="):
        mixup(jax.random.key(0), images, jnp.asarray(labels))
    with pytest.raises(ValueError, match="as floats"):
        mixup(jax.random.key(0), images, np.eye(4, dtype=int)[labels % 4], 4)

    def objective(model, batch, clock):
        inputs, labels = mixup(clock.key, *batch, classes=3)
        return loss_fn(model(inputs), labels)

    def eval_step(model, batch):
        return {"auroc": metrics.auroc(model(batch[0]), batch[1])}

    run = bare_fit(
        Net(),
        blobs(),
        blobs(seed=1),
        optax.adam(0.1),
        num_epochs=8,
        train_step=gradient_step(objective),
        eval_step=eval_step,
        best=Best("auroc"),
    )
    assert run.best.mode == "max" and run.best.value > 0.85


def test_an_ignored_class_is_left_out_of_the_mean_over_classes():
    def own_loss(logits, labels):
        return metrics.cross_entropy(ignore=0)(logits, labels), {"iou": metrics.iou(logits, labels)}

    logits, labels = classified((60,))
    kept = labels != 0
    expected = sk.jaccard_score(labels[kept], logits.argmax(-1)[kept], labels=[1, 2, 3, 4], average="macro")
    assert evaluate(IDENTITY, (logits, labels), loss_fn=own_loss)["iou"] == pytest.approx(expected)


def test_a_soft_binary_label_counts_as_the_nearer_class():
    logits, labels = classified((60,), 2)
    scores = logits[:, 1] - logits[:, 0]
    assert auroc_of(scores, 0.05 + 0.9 * labels) == pytest.approx(sk.roc_auc_score(labels, scores))
