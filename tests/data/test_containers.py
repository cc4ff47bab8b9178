"""Tables, lists, images and Hugging Face data give what plain arrays give, and the rest is refused by name."""

import functools

import datasets
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from flax import nnx
from helpers import assert_same, bare_fit, blobs, in_batches, linear, numpy_scores
from PIL import Image

from nnxfit import evaluate, metrics, predict
from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = blobs(30)
X[:, 4], X[:, 5] = X[:, 4] > 0, X[:, 5].round()
TABLE = pd.DataFrame(X, columns=list("abcdef"), index=[f"row {i}" for i in range(30, 0, -1)])
MIXED = TABLE.astype({"e": bool, "f": int})
PIXELS = np.random.default_rng(0).integers(256, size=(30, 1, 2, 3), dtype=np.uint8)
IMAGES = [Image.fromarray(pixels) for pixels in PIXELS]


def build():
    return nnx.Sequential(lambda x: x.reshape(len(x), -1) / (255 if x.dtype == np.uint8 else 1), linear())


def train(data):
    return bare_fit(build(), data, data, optax.sgd(0.1), num_epochs=2)


@functools.cache
def clean(images):
    return train((PIXELS if images else X, Y))


def hub(inputs=X):
    return datasets.Dataset.from_dict({"image": inputs, "label": Y, "text": ["a"] * 30})


CONTAINERS = {
    "mixed table": lambda: (MIXED, pd.Series(Y, index=MIXED.index)),
    "nullable table": lambda: (MIXED.convert_dtypes(), pd.Series(Y, dtype="Int64")),
    "Arrow table": lambda: (MIXED.convert_dtypes(dtype_backend="pyarrow"), pd.Series(Y, dtype="int8[pyarrow]")),
    "categories": lambda: (MIXED.astype({"f": "category"}), pd.Series(Y, dtype="category")),
    "a mixed table's values": lambda: (MIXED.values, Y.astype(object)),
    "a column of rows": lambda: (pd.Series(list(X)), pd.DataFrame({"label": Y}, dtype="UInt8")),
    "tables in Batches": lambda: Batches({"x": MIXED, "y": pd.Series(Y)}),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "a list of lists": lambda: [X.tolist(), Y.tolist()],
    "lists of rows": lambda: (list(X), list(Y)),
    "lists of rows in Batches": lambda: Batches({"x": list(X), "y": Y}),
    "Hugging Face": hub,
    "Hugging Face, NumPy format": lambda: hub().with_format("numpy"),
    "Hugging Face, pandas format": lambda: hub().with_format("pandas"),
    "Hugging Face in Batches": lambda: Batches(hub()),
    "Hugging Face columns": lambda: (hub()["image"], hub()["label"]),
    "images": lambda: (IMAGES, Y),
    "images in Hugging Face": lambda: hub(IMAGES),
    "images in a Hugging Face column": lambda: {"image": hub(IMAGES)["image"], "label": Y},
    "images as examples": lambda: Batches(list(zip(IMAGES, Y, strict=True))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTAINERS)
def test_like_plain_arrays(name):
    data, images = CONTAINERS[name](), name.startswith("images")
    run = train(data)
    assert_same(run.model, clean(images).model, 1e-6)
    assert run.history == [pytest.approx(row, rel=1e-5) for row in clean(images).history]
    expected = run.model(PIXELS if images else X)
    inputs = data[0] if isinstance(data, tuple | list) else data
    for given in (data, inputs):
        np.testing.assert_allclose(predict(run.model, given), expected, atol=1e-5)


@pytest.mark.parametrize("size", [6, 12])
def test_batches_that_are_lists_of_rows_even_when_they_are_square(size):
    batches = [(list(x), y.tolist()) for x, y in [*in_batches((X[:12], Y[:12]), size + 1), (X[12:18], Y[12:18])]]
    assert evaluate(linear(), batches) == pytest.approx(numpy_scores(linear()(X[:18]), Y[:18]))


def test_hugging_face_batches_and_streams():
    expected = pytest.approx(numpy_scores(linear()(X), Y))
    assert evaluate(linear(), hub().to_iterable_dataset(), batch_size=8) == expected
    assert evaluate(linear(), lambda: hub().iter(8)) == expected
    with pytest.warns(UserWarning, match="Each row of data is read as a batch"):
        assert evaluate(linear(), hub().batch(8)) == expected


def test_rows_of_tokens_in_hugging_face_are_examples():
    ids = np.arange(40).reshape(10, 4) % 3
    model = nnx.Sequential(nnx.Embed(3, 3, rngs=nnx.Rngs(0)), lambda x: x.cumsum(1))
    data = datasets.Dataset.from_dict({"input_ids": ids, "labels": (labels := (ids + 1) % 3)})
    assert evaluate(model, data) == pytest.approx(numpy_scores(model(ids).reshape(40, 3), labels.ravel()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((scipy.sparse.csr_matrix(X), Y), r"sparse csr_matrix.*x = x\.toarray\(\)"),
        ([{"x": scipy.sparse.coo_array(X), "y": Y}], r"sparse coo_array.*toarray"),
        ((MIXED.assign(city="Oslo", day=pd.Timestamp(0)), Y), r"'city', 'day'.*get_dummies"),
        ((np.ma.masked_less(X, 0), Y), r"masked array.*filled"),
        ((X, pd.Series(Y).astype(str)), "labels are not numbers"),
        (([*IMAGES[1:], IMAGES[0].convert("L")], Y), r'\(1, 2, 3\), \(1, 2\).*convert\("RGB"\)'),
        (datasets.DatasetDict(train=hub()), r"Pick one, as in data\['train'\]"),
    ],
)
def test_refused_with_the_line_that_converts(data, message):
    with pytest.raises(TypeError, match=message):
        evaluate(build(), data)


def test_a_step_of_the_users_is_told_of_a_field_that_is_left_out():
    with pytest.warns(UserWarning, match="'words' is left out. A sparse"):
        found = evaluate(build(), {"x": X, "words": scipy.sparse.eye(30)}, lambda _, batch: {"fields": len(batch)})
    assert found == {"fields": 1}


def test_columns_in_another_order_get_a_warning():
    with pytest.warns(UserWarning, match="same columns in another order"):
        bare_fit(build(), (TABLE, Y), (TABLE.iloc[:, ::-1], Y), num_epochs=1)


def test_missing_values_are_named():
    table = MIXED.convert_dtypes()
    table.iloc[3, 5] = None
    with pytest.warns(UserWarning, match="'f' has 1 missing values"):
        assert np.argwhere(np.isnan(predict(nnx.Sequential(), table))).tolist() == [[3, 5]]


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, np.uint64(2**32)])
@pytest.mark.parametrize("form", [lambda data: data, lambda data: lambda: iter(in_batches(data, 4))])
def test_integers_that_do_not_fit_warn_once(value, form):
    def total(model, batch):
        return {"total": metrics.summed(float, batch[1].max())}

    times = np.array([0] * 20 + [value] * 10, np.asarray(value).dtype)
    with pytest.warns(UserWarning, match=f"integer {value} in the field 1, which does not fit in 32 bits") as said:
        evaluate(build(), form((X, times)), total)
    assert len(said) == 1
    assert evaluate(build(), form((X, np.where(times, 2**31 - 1, -(2**31)))), total)["total"] != 0
