"""Every form of data gives what clean NumPy gives."""

import collections
import functools
import tracemalloc

import grain
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import Net, assert_same, bare_fit, blobs, in_batches, linear, numpy_scores, plain_loop

import nnxfit
from nnxfit import Period
from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("ignore:The field .* is ignored")

X, Y = DATA = blobs(50)
BATCHES, IDS = in_batches(DATA), np.array([f"id{i}" for i in range(50)])
EXAMPLES = [{"image": x, "label": int(y), "id": name} for x, y, name in zip(X, Y, IDS, strict=True)]


def train(data, batch_size=None):
    return bare_fit(Net(), data, data, optax.sgd(0.1), num_epochs=2, batch_size=batch_size)


@functools.cache
def clean(shuffled):
    return train(DATA, 16) if shuffled else train(BATCHES)


def assert_like_clean(data, batch_size, shuffled):
    run = train(data, batch_size)
    assert_same(run.model, clean(shuffled).model, 1e-6)
    assert run.history == [pytest.approx(row, rel=1e-6) for row in clean(shuffled).history]
    np.testing.assert_allclose(nnxfit.predict(run.model, data, batch_size=batch_size), run.model(X), atol=1e-5)


def memory_mapped():
    np.save("x.npy", X)
    return np.load("x.npy", mmap_mode="r"), Y


def reusing_buffers():
    x, y = np.empty_like(X[:16]), np.empty_like(Y[:16])
    for batch in BATCHES:
        x[: len(batch[0])], y[: len(batch[0])] = batch
        yield x[: len(batch[0])], y[: len(batch[0])]


WHOLE = {
    "wide types": lambda: (X.astype(np.float64), Y.astype(np.int64)),
    "uint8 labels": lambda: (X, Y.astype(np.uint8)),
    "big-endian, Fortran order": lambda: (np.asfortranarray(X.astype(">f4")), Y.astype(">i2")),
    "float labels": lambda: (X, Y.astype(np.float64)),
    "column labels": lambda: (X, Y[:, None]),
    "one-hot labels": lambda: (X, np.eye(3)[Y]),
    "list of labels": lambda: (X, Y.tolist()),
    "JAX arrays": lambda: (jnp.asarray(X), jnp.asarray(Y)),
    "pandas": lambda: (pd.DataFrame(X), pd.Series(Y, index=range(50, 0, -1))),
    "memory map": memory_mapped,
    "spare fields": lambda: {"image": X, "label": Y, "id": IDS, "index": np.arange(50), "version": np.ones(3)},
    "other names": lambda: {"features": X, "Target": Y},
    "one known name": lambda: {"x": X, "digit": Y, "id": IDS},
    "third field": lambda: (X, Y, IDS),
    "examples": lambda: EXAMPLES,
    "grain examples": lambda: grain.MapDataset.source(EXAMPLES),
    "Batches of arrays": lambda: Batches(DATA, 16),
    "Batches of examples": lambda: Batches(EXAMPLES, 16),
}
Pair = collections.namedtuple("Pair", "inputs labels")
IN_ORDER = {
    "lists": lambda: [list(batch) for batch in BATCHES],
    "tuple of named tuples": lambda: tuple(Pair(*batch) for batch in BATCHES),
    "dicts": lambda: [{"x": x, "y": y, "id": ["a"] * len(y), "ragged": [[1], [1, 2]]} for x, y in BATCHES],
    "function": lambda: lambda: iter(BATCHES),
    "reused buffers": lambda: reusing_buffers,
    "empty batches": lambda: lambda: iter([(X[:0], Y[:0]), *BATCHES, (X[:0], Y[:0])]),
    "grain map": lambda: grain.MapDataset.source(EXAMPLES).batch(16),
    "grain stream": lambda: grain.MapDataset.source(EXAMPLES).to_iter_dataset().batch(16),
    "unshuffled Batches": lambda: Batches(DATA, 16, shuffle=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", WHOLE)
def test_whole_sets(form):
    assert_like_clean(WHOLE[form](), 16, shuffled=True)


@pytest.mark.parametrize("form", IN_ORDER)
def test_batches(form):
    assert_like_clean(IN_ORDER[form](), None, shuffled=False)


def test_a_stream_of_examples():
    assert_like_clean(lambda: iter(EXAMPLES), 16, shuffled=False)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_tf_data():
    tf = pytest.importorskip("tensorflow")
    import tensorflow_datasets as tfds

    examples = tf.data.Dataset.from_tensor_slices({"image": X, "label": Y.astype(np.int64), "id": IDS})
    for data, batch_size in [(examples, 16), (examples.batch(16), None), (tfds.as_numpy(examples.batch(16)), None)]:
        assert_like_clean(data, batch_size, shuffled=False)
    endless = examples.batch(16).repeat()
    assert_same(bare_fit(Net(), endless, None, optax.sgd(0.1), until=Period(steps=8)).model, clean(False).model)
    with pytest.raises(ValueError, match="never ends"):
        train(endless)


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_pytorch():
    torch = pytest.importorskip("torch")

    class Streamed(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(EXAMPLES)

    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y).long())
    for examples in (dataset, EXAMPLES, Streamed()):
        assert_like_clean(torch.utils.data.DataLoader(examples, 16), None, shuffled=False)
    assert_like_clean(dataset, 16, shuffled=True)
    assert_like_clean(torch.utils.data.Subset(dataset, range(50)), 16, shuffled=True)
    assert_like_clean(dataset.tensors, 16, shuffled=True)
    with pytest.raises(ValueError, match="Leave batch_size out"):
        train(torch.utils.data.DataLoader(dataset, 16), 16)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_batches_of_any_sizes_in_any_order(seed):
    edges = np.cumsum(np.random.default_rng(seed).choice([1, 2, 5], 9))
    batches = [(X[a:b], Y[a:b]) for a, b in zip([0, *edges], edges, strict=False)]
    run, plain = bare_fit(Net(), iter(batches), batches, optax.sgd(0.1), num_epochs=1), Net()
    plain_loop(plain, optax.sgd(0.1), batches)
    assert_same(run.model, plain, 1e-5)
    assert run.metrics["test/accuracy"] == numpy_scores(plain(X[: edges[-1]]), Y[: edges[-1]])["accuracy"]


def test_a_function_is_called_once_an_epoch():
    calls = []
    bare_fit(Net(), lambda: calls.append(1) or iter(BATCHES), num_epochs=3)
    assert len(calls) == 3


@pytest.mark.parametrize("labels", [Y % 2, (Y % 2)[:, None], Y % 2 == 1, (Y % 2).astype(np.float32)])
def test_one_logit_for_two_classes(labels):
    model = linear(6, 1)
    logits = np.hstack([np.zeros((50, 1)), model(X)])
    assert nnxfit.evaluate(model, (X, labels)) == pytest.approx(numpy_scores(logits, Y % 2))


def test_arrays_are_reshuffled_from_the_seed_and_keep_the_short_batch():
    run, plain = bare_fit(Net(), DATA, None, optax.sgd(0.1), num_epochs=2, batch_size=16, seed=7), Net()
    epochs = [list(Batches(DATA, 16, seed=7).epoch(epoch)) for epoch in (1, 2)]
    plain_loop(plain, optax.sgd(0.1), epochs[0] + epochs[1])
    assert_same(run.model, plain, 1e-6)


@pytest.mark.slow
def test_a_memory_map_is_never_loaded_whole():
    x = np.lib.format.open_memmap("x.npy", "w+", np.float64, (40_000, 1000))  # 320 MB, and sparse on disk
    data, model = (x[:, ::2], np.zeros(len(x), np.int64)), linear(500, 2)
    tracemalloc.start()
    bare_fit(model, data, data, optax.sgd(0.1), num_epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
