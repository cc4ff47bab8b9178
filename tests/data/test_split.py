import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs, linear, numpy_scores
from sklearn.model_selection import train_test_split

import nnxfit
from nnxfit.data import Batches, split

X, Y = blobs(37)
EXAMPLES = [{"x": x, "label": y} for x, y in zip(X, Y, strict=True)]


class Counting:
    reads = 0

    def __len__(self):
        return len(EXAMPLES)

    def __getitem__(self, i):
        self.reads += 1
        return EXAMPLES[i]


def on_disk():
    np.save("x.npy", X)
    return {"x": np.load("x.npy", mmap_mode="r"), "label": Y}


def rows(data):
    (batch,) = Batches(data, shuffle=False)
    return (batch["x"], batch["label"]) if isinstance(batch, dict) else batch


@pytest.mark.parametrize("seed", range(25))
def test_against_scikit_learn(seed):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(5), random.integers(8, 60, 5)))
    numbers, fraction = np.arange(len(labels)), random.uniform(0.15, 0.85)
    expected = train_test_split(numbers, test_size=fraction, random_state=seed)
    np.testing.assert_equal(split(numbers, fraction, seed=seed), expected)

    (train, _), (test, held) = split((numbers, labels), fraction, seed=seed, stratify=True)
    assert sorted([*train, *test]) == numbers.tolist() and (labels[test] == held).all()
    theirs = train_test_split(labels, test_size=fraction, random_state=seed, stratify=labels)[1]
    assert len(held) == len(theirs) and np.abs(np.bincount(held) - np.bincount(theirs)).max() <= 1
    assert np.abs(np.bincount(held) - np.bincount(labels) * len(held) / len(labels)).max() < 1


@pytest.mark.parametrize("stratify", [False, True, np.array(["c", "a", "b"])[Y]])
def test_every_form_gives_the_same_split(stratify):
    import datasets
    import grain
    import pandas

    expected = split((X, Y), 0.3, seed=1, stratify=bool(np.ndim(stratify) or stratify))
    index = np.arange(37)[::-1]
    hub = datasets.Dataset.from_list(EXAMPLES)
    forms = [EXAMPLES, tuple(EXAMPLES), list(zip(X, Y, strict=True)), Counting(), on_disk(), hub]
    forms += [(jnp.asarray(X), Y.tolist()), (pandas.DataFrame(X, index), pandas.Series(Y, index))]
    forms += [grain.MapDataset.source(EXAMPLES), hub.with_transform(dict), {"x": hub["x"], "label": hub["label"]}]
    for data in forms:
        np.testing.assert_equal(list(map(rows, split(data, 0.3, seed=1, stratify=stratify))), expected)
    assert isinstance(split(hub, 0.3, seed=1, stratify="label")[0], datasets.Dataset)


def test_nothing_is_read_until_it_is_needed():
    data = Counting()
    split(data, 0.3, seed=0)
    assert data.reads == 0
    test, model = split(on_disk(), 0.3, seed=0)[1], linear()
    np.load("x.npy", mmap_mode="r+")[:] *= 2
    x, y = split((2 * X, Y), 0.3, seed=0)[1]
    assert nnxfit.evaluate(model, test) == pytest.approx(numpy_scores(model(x), y), rel=1e-5)


def test_parts_of_a_grain_map_keep_their_examples_and_get_new_random_maps():
    import grain

    def epochs(data):
        batches = Batches(split(data, 0.5, seed=0)[0], shuffle=False)
        return [next(batches.epoch(epoch)) for epoch in (1, 2)]

    first, second = epochs(grain.MapDataset.range(20).seed(0).random_map(lambda i, random: i + random.random()))
    assert (first != second).all() and (first.astype(int) == second.astype(int)).all()
    np.testing.assert_equal(*epochs(grain.MapDataset.range(20).shuffle(0)))


@pytest.mark.parametrize(
    ("data", "fraction", "stratify", "message"),
    [
        ((X, Y), 10, False, "above 0 and below 1"),
        ((X, Y), 0.999, False, "leaves none to train on"),
        ((X, Y[1:]), 0.5, False, "equal length"),
        (Batches((X, Y)), 0.5, False, "before it is batched"),
        ((X, X[:, 0]), 0.5, True, "bin them"),
        ((X, Y), 0.5, Y[1:], "one class for each of the 37"),
        (EXAMPLES, 0.5, "kind", "among the fields 'x', 'label'"),
        (X, 0.5, True, "does not tell the labels"),
    ],
)
def test_bad_input(data, fraction, stratify, message):
    with pytest.raises((ValueError, TypeError), match=message):
        split(data, fraction, seed=0, stratify=stratify)
