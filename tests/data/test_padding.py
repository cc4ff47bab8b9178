"""Padded batches, against each example alone in NumPy."""

import itertools
import json
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Crash, assert_same, bare_fit, compilations, crash_at, cross_entropy, numpy_scores, python, quiet_fit
from tokens import Causal, texts

import nnxfit
from nnxfit.data import Batches


def tagged(count=23, longest=40, seed=0):
    random = np.random.default_rng(seed)
    return [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": random.integers(9, size=len(ids)).tolist()}
        for ids in texts(count, longest, seed)
    ]


def alone(model, examples):
    logits = np.concatenate([model.in_numpy(each["input_ids"]) for each in examples if each["input_ids"]])
    return logits, np.array([label for each in examples for label in each["labels"]])


class Indexed:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        return self.items[i]


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_the_examples_and_then_padding_in_few_shapes(seed):
    random = np.random.default_rng(seed)
    lengths = random.lognormal(3, random.uniform(0.1, 1.5), (int(random.integers(1, 150)), 2)).astype(int)
    lengths[0] += 1
    examples = [
        {"x": np.full((n, 2), i, np.float32), "mask": np.ones(n + 1, bool), "labels": np.full(m, i, np.uint8), "id": i}
        for i, (n, m) in enumerate(lengths)
    ]
    batches, shapes = Batches(examples, int(random.integers(1, 9)), pad=True), set()
    for epoch in (1, 2, 3):
        found = list(batches.epoch(epoch))
        assert sorted(np.concatenate([batch["id"] for batch in found])) == list(range(len(examples)))
        for batch in found:
            shapes.add((batch["x"].shape, batch["labels"].shape))
            assert batch["mask"].shape[1] == batch["x"].shape[1] + 1
            assert batch["x"].shape[1] <= lengths[:, 0].max() and batch["labels"].shape[1] <= lengths[:, 1].max()
            for row, i in enumerate(batch["id"]):
                for name, value in {"x": 0, "mask": 0, "labels": -100}.items():
                    size = len(examples[i][name])
                    np.testing.assert_array_equal(batch[name][row, :size], examples[i][name])
                    assert (batch[name][row, size:] == value).all()
    assert len(shapes) <= 8


def test_one_long_example_does_not_lengthen_the_other_batches():
    examples = [np.ones(20 + i % 10) for i in range(800)] + [np.ones(4000)]
    lengths = sorted(batch.shape[1] for batch in Batches(examples, 9, pad=True))
    assert lengths[-2:] == [29, 4000]


def test_every_container_gives_the_same_batches():
    import datasets
    import grain
    import pandas

    examples = [each | {"words": ["a"] * len(each["labels"]), "text": "a"} for each in tagged()]
    columns = {name: [each[name] for each in examples] for name in examples[0]}
    hub = datasets.Dataset.from_list(examples)
    expected = list(Batches(tagged(), 4, pad=True).epoch(2))
    forms = [examples, tuple(examples), columns, pandas.DataFrame(columns), Indexed(examples)]
    forms += [hub, hub.with_format("numpy"), hub.with_transform(dict), grain.MapDataset.source(examples)]
    for data in forms:
        np.testing.assert_equal(list(Batches(data, 4, pad=True).epoch(2)), expected)
    pairs = [(each["input_ids"], each["labels"]) for each in examples]
    for data in (pairs, (columns["input_ids"], columns["labels"])):
        found = list(Batches(data, 4, pad=True).epoch(2))
        np.testing.assert_equal(found, [(batch["input_ids"], batch["labels"]) for batch in expected])


def test_class_labels_and_masks_in_pairs_get_no_minus_100_and_values_can_be_chosen():
    ids = [[5], [6, 7]]
    (batch,) = Batches({"ids": ids, "label": np.eye(2, dtype=np.uint8)}, shuffle=False, pad={"ids": 3})
    assert batch["ids"].tolist() == [[5, 3], [6, 7]]
    assert batch["label"].dtype == np.uint8 and batch["label"].tolist() == [[1, 0], [0, 1]]
    (batch,) = Batches((ids, [[1], [1, 1]]), shuffle=False, pad=True)
    assert batch[1].tolist() == [[1, 0], [1, 1]]


def test_an_example_that_grows_after_it_was_measured_is_not_cut():
    data = Indexed([[1], [1, 2]])
    batches = Batches(data, shuffle=False, pad=True)
    data.items[0] = [1, 2, 3]
    assert next(iter(batches)).tolist() == [[1, 2, 3], [1, 2, 0]]


@pytest.mark.parametrize(
    ("data", "pad", "message"),
    [
        ([{"x": [1]}, {"x": [1, 2]}], {"y": 1}, "pad names 'y', but the fields are 'x'"),
        ([{"x": [1]}], 0, "pad must be True, False, or a dict"),
        ([{"x": [1], "y": 1}, {"x": [1]}], True, "Only some examples have numbers in y"),
        ([{"x": [1]}, {"x": [[1]]}], True, r"the shape \(1, 1\) in example 1"),
        (["a", "bc"], True, "Tokenise text first"),
        ({"x": [[1], [1, 2]], "y": [1]}, True, "equal length"),
    ],
)
def test_bad_input(data, pad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Batches(data, pad=pad)


def masked_mean(logits, labels):
    counted = labels >= 0
    return (optax.softmax_cross_entropy_with_integer_labels(logits, labels * counted) * counted).sum() / counted.sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("batch_size", "loss_fn"), [(2, None), (50, None), (7, cross_entropy), (7, masked_mean)])
def test_scores_are_those_of_the_tokens_alone(batch_size, loss_fn):
    # The first batch has no padding, and the labels have a name that only fit knows for labels.
    model, examples = Causal(), sorted(tagged(14, 12), key=lambda each: -len(each["labels"]))
    examples = examples[:1] * 7 + examples
    renamed = [{name.replace("labels", "tags"): value for name, value in each.items()} for each in examples]
    scores = nnxfit.evaluate(model, Batches(Indexed(renamed), batch_size, pad=True), loss_fn=loss_fn)
    assert scores == pytest.approx(numpy_scores(*alone(model, examples)), rel=1e-5)


def test_padded_targets_of_a_regression_are_left_out():
    model, examples = Causal(), tagged(10, 8)
    data = [each | {"labels": np.outer(each["labels"], np.arange(9) / 7)} for each in examples]
    logits, labels = alone(model, examples)
    expected = np.mean((logits - np.outer(labels, np.arange(9) / 7)) ** 2)
    scores = nnxfit.evaluate(model, Batches(data, 5, pad=True), loss_fn=nnxfit.metrics.mse)
    assert scores["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.warns(UserWarning, match="cannot leave those out"):
        nnxfit.evaluate(model, Batches(data, 10, pad=True), loss_fn=lambda x, y: jnp.abs(x - y).sum())


def test_predictions_have_the_longest_length():
    model, examples = Causal(), tagged(8)
    logits = nnxfit.predict(model, Batches(examples, 2, pad=True))
    real = np.concatenate([row[: len(each["labels"])] for row, each in zip(logits, examples, strict=True)])
    np.testing.assert_allclose(real, alone(model, examples)[0], atol=1e-5)


def test_padding_that_no_mask_shows_to_the_model_gives_a_warning():
    class Pooled(Causal):
        def __call__(self, input_ids):
            return super().__call__(input_ids).mean(1)

    examples = [each | {"labels": 0} for each in tagged(4, 6)]
    with pytest.warns(UserWarning) as caught:
        nnxfit.evaluate(Pooled(), Batches(examples, pad=True))
    assert any("input_ids is padded with 0 and no mask reaches the model" in str(w.message) for w in caught)
    with warnings.catch_warnings(action="error"):
        nnxfit.evaluate(Pooled(), Batches([(each["input_ids"], 0) for each in examples], pad={0: 0}))


def test_an_objective_with_long_tuples_is_asked_where_the_labels_are():
    examples = [tuple(each.values()) for each in tagged(4, 6)]
    with pytest.warns(UserWarning, match=r"pad=\{2: -100\}"):
        nnxfit.evaluate(Causal(), Batches(examples, pad=True), lambda model, batch: {"sum": batch[2].sum()})


@pytest.mark.slow
def test_a_run_compiles_each_bucket_once_and_resumes_bit_for_bit(capsys):
    batches = Batches(tagged(25, 30), 3, pad=True)
    shapes = {batch["labels"].shape for epoch in (1, 2, 3) for batch in batches.epoch(epoch)}

    def train(fit, **options):
        model = Causal()
        return fit(model, batches, None, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), num_epochs=3, **options)

    with compilations() as names:
        whole = train(bare_fit, progress=True)
    assert 2 < len(shapes) <= max(len(list(group)) for _, group in itertools.groupby(sorted(names))) <= 8
    assert "input_ids with 0, labels with -100" in capsys.readouterr().out
    with pytest.raises(Crash):
        train(quiet_fit, resume=True, callbacks=[crash_at(13)])
    assert_same(train(quiet_fit, resume=True).model, whole.model)


WORKER = """
import json, sys, jax
address, me = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate")
from data.test_padding import Batches, Causal, nnxfit, shares
parts = shares()
print(json.dumps([nnxfit.evaluate(Causal(), Batches(data, 4, pad=True)) for data in (parts[0] + parts[1], parts[me])]))
"""


def shares():
    """Labels as Hugging Face has them. The second share is shorter, and needs no padding of its own."""
    ids = [texts(7, 20), [[1, 2, 3], [4, 5, 6]]]
    return [[{"input_ids": each, "attention_mask": [1] * len(each), "labels": each} for each in part] for part in ids]


@pytest.mark.slow
def test_two_processes_arrive_at_the_same_shapes_and_scores():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda me: python("-c", WORKER, address, me, timeout=200), range(2)))
    shifted = [{"input_ids": e["input_ids"][:-1], "labels": e["labels"][1:]} for part in shares() for e in part]
    expected = pytest.approx(numpy_scores(*alone(Causal(), shifted)), rel=1e-5)
    assert [json.loads(output.splitlines()[-1]) for output in outputs] == [[expected] * 2] * 2
