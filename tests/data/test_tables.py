"""A DataFrame that holds its labels."""

import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from helpers import Net, assert_same, bare_fit, blobs, numpy_scores, quiet_fit

from nnxfit import Task, evaluate, load_ckpt, predict
from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y = blobs()
TABLE = pd.DataFrame(X, columns=list("abcdef"), index=np.arange(50)[::-1]).assign(Target=Y)


@pytest.mark.slow
def test_a_table_trains_as_its_arrays_do():
    def trained(data, **options):
        return bare_fit(Net(), data, None, optax.sgd(0.1), num_epochs=2, **options).model

    expected, named = trained((X, Y)), TABLE.rename(columns={"Target": "kind"})
    assert_same(trained(TABLE), expected)
    assert_same(trained(Batches(named), task=Task("classes", labels="kind")), expected, 1e-6)
    assert_same(trained(TABLE, augment=lambda key, batch: batch), expected, 1e-6)
    run = bare_fit(Net(), TABLE, TABLE[TABLE.columns[::-1]], optax.sgd(0.1), num_epochs=2)
    assert run.metrics["test/loss"] == pytest.approx(numpy_scores(expected(X), Y)["loss"], rel=1e-5)


@pytest.mark.slow
def test_a_model_and_its_checkpoint_know_their_columns():
    table = TABLE.rename(columns={"Target": "kind"})
    run, backwards = quiet_fit(Net(), table, num_epochs=1, task=Task("classes", labels="kind")), table.iloc[:, ::-1]
    for model in (run.model, load_ckpt(Net(), run.best.path)):
        np.testing.assert_allclose(predict(model, backwards), model(X), atol=1e-6)
        np.testing.assert_array_equal(predict(model, backwards, fn=lambda _, x: x), X)
    assert evaluate(model, TABLE.iloc[:, ::-1]) == pytest.approx(numpy_scores(model(X), Y), rel=1e-5)
    with pytest.warns(UserWarning, match="trained on the columns 'a', which this table lacks"):
        predict(model, TABLE.rename(columns={"a": "z"}))
    with pytest.warns(UserWarning, match="columns 'b' have missing values"):
        predict(Net(), TABLE.iloc[:, :6].assign(b=np.nan))


def test_labels_and_weights_are_no_inputs():
    model, weighted = Net(), TABLE.assign(sample_weight=np.arange(50) < 20)
    assert evaluate(model, weighted) == pytest.approx(numpy_scores(model(X[:20]), Y[:20]), rel=1e-5)
    np.testing.assert_allclose(predict(model, weighted), model(X), atol=1e-6)
    np.testing.assert_allclose(predict(model, TABLE, fn=lambda model, x: model.hidden(x)), model.hidden(X), atol=1e-6)
    points = TABLE.iloc[:, :6].rename(columns={"a": "x", "b": "y"})
    np.testing.assert_allclose(predict(model, points), model(X), atol=1e-6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(a=np.nan, b=TABLE.b.mask(TABLE.b > 0), c="x"), "missing values: 'a', 'b'.*not hold numbers: 'c'"),
        (TABLE.assign(Target=pd.Categorical(["u", "v"] * 25)), "do not hold numbers: 'Target'"),
        (TABLE.assign(a=pd.Timestamp(2020, 1, 1)), "do not hold numbers: 'a'"),
        (TABLE.assign(y=1), "exactly one column named"),
        (TABLE.rename(columns={"a": "b"}), "several columns named 'b'"),
        (TABLE.rename(columns={"a": "Unnamed: 0"}), "look like an index"),
    ],
)
def test_columns_at_fault_are_named(table, message):
    with pytest.raises((ValueError, UserWarning), match=message):
        evaluate(Net(), table)


def test_two_tables_need_the_same_columns():
    with pytest.raises(ValueError, match="Only one of the model's tables has the columns 'a', 'z'"):
        bare_fit(Net(), TABLE, TABLE.rename(columns={"a": "z"}))


def test_predict_gives_fn_the_batch_without_its_labels():
    class Parts(nnx.Module):
        """It has no __call__."""

    for data, fn in (
        ((X, Y), lambda _, x: x),
        ({"image": X, "label": Y}, lambda _, x: x),
        ([{"a": X[i], "b": 0.0, "labels": Y[i]} for i in range(50)], lambda _, batch: batch["a"] + batch["b"][:, None]),
    ):
        np.testing.assert_array_equal(predict(Parts(), data, batch_size=25, fn=fn), X)
