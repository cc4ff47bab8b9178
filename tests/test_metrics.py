"""Whole-set metrics against NumPy and scikit-learn."""

import numpy as np
import optax
import pytest
import sklearn.metrics
from flax import nnx
from helpers import Net, assert_same, bare_fit, blobs, numpy_scores, objective

import nnxfit
from nnxfit import Mean, evaluate, gradient_step, metrics, predict

X, Y = DATA = blobs(61)
IDENTITY = nnx.Sequential()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("batch_size", [1, 7, 61, 500])
def test_metrics_do_not_depend_on_the_batch_size(batch_size):
    model, accuracy = Net(), nnx.metrics.MultiMetric(accuracy=nnx.metrics.Accuracy())

    def eval_step(model, batch):
        x, y = batch
        logits = model(x)
        return {
            "scalar": nnxfit.eval_step(model, batch),
            "masked": Mean(x[:, 0] * (y == 1), y == 1),
            "f1": metrics.macro_f1(logits, y),
            "confusion": metrics.confusion_matrix(logits, y),
            "psnr": metrics.psnr(logits, x[:, :3], peak=2),
            "snr": metrics.snr(logits, x[:, :3]),
            "l1": metrics.l1(logits, x[:, :3]),
            "share": metrics.summed(lambda ones, rows: int(ones) / int(rows), (y == 1).sum(), len(y)),
            "nnx": metrics.tally(accuracy, logits=logits, labels=y),
            "spread": metrics.tally(nnx.metrics.Welford(), values=x),
        }

    found, logits = evaluate(model, DATA, eval_step, batch_size=batch_size), np.asarray(model(X), np.float64)
    errors, plain = logits - X[:, :3], numpy_scores(logits, Y)
    assert evaluate(model, DATA, batch_size=batch_size) == {
        "accuracy": plain["accuracy"],
        "loss": pytest.approx(plain["loss"]),
    }
    np.testing.assert_array_equal(found["confusion"], sklearn.metrics.confusion_matrix(Y, logits.argmax(1)))
    expected = {
        "scalar": plain["accuracy"],
        "masked": X[Y == 1, 0].mean(),
        "f1": sklearn.metrics.f1_score(Y, logits.argmax(1), average="macro"),
        "psnr": 10 * np.log10(4 / np.mean(errors**2)),
        "snr": 10 * np.log10(X[:, :3].var() / np.mean(errors**2)),
        "l1": np.abs(errors).mean(),
        "share": np.mean(Y == 1),
        "nnx/accuracy": plain["accuracy"],
        "spread/standard_deviation": X.std(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_sums_stay_exact_past_float32():
    counts = np.append(2.0**24, np.ones(3000))
    found = evaluate(IDENTITY, counts, lambda _, batch: {"total": metrics.summed(float, batch.sum())}, batch_size=1)
    assert found == {"total": 2**24 + 3000}


@pytest.mark.slow
def test_metric_objects_reset_for_each_row():
    seen = nnx.metrics.Average()

    def counted(model, batch, clock):
        return objective(model, batch, clock), {
            "epoch": metrics.tally(seen, values=clock.epoch),
            "confusion": metrics.confusion_matrix(model(batch[0]), batch[1]),
        }

    run = bare_fit(Net(), DATA, None, optax.sgd(0.1), num_epochs=3, batch_size=16, train_step=gradient_step(counted))
    assert [(row["train/epoch"], np.sum(row["train/confusion"])) for row in run.history] == [(1, 61), (2, 61), (3, 61)]


def test_inference_is_in_eval_mode_in_order_and_changes_nothing():
    model, twin = Net(stateful=True), Net(stateful=True)
    twin.eval()
    for inputs in (X, nnxfit.data.Batches(DATA, 8, drop_remainder=True), {"image": X}):
        np.testing.assert_allclose(predict(model, inputs, batch_size=16), twin(X), atol=1e-6)
    assert evaluate(model, DATA, batch_size=10, max_batches=2) == pytest.approx(numpy_scores(twin(X[:20]), Y[:20]))
    assert_same(model, twin)
    assert not model.dropout.deterministic


def test_predict_with_nested_inputs_and_outputs():
    model = nnx.Sequential(lambda pair: {"sum": pair[0] + pair[1][:, None], "rest": (pair[1],)})
    outputs = predict(model, ((X, Y),), batch_size=16)
    np.testing.assert_allclose(outputs["sum"], X + Y[:, None], rtol=1e-6)
    np.testing.assert_array_equal(outputs["rest"][0], Y)


def test_the_default_loss_is_nan_for_a_class_without_a_logit():
    assert all(np.isnan(nnxfit.loss_fn(X[:1], np.array([label]))[0]) for label in (-1, 6))
