"""Any form of data, structure of batch, task and batch size gives a plain loop's weights and NumPy's scores."""

import itertools

import datasets
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same, bare_fit, linear

import nnxfit
from nnxfit.data import Batches

COUNT, RATE = 22, 0.2


def softmax_losses(xp, logits, labels):
    chosen = xp.take_along_axis(logits, xp.maximum(labels, 0)[..., None], -1)[..., 0]
    return xp.log(xp.exp(logits).sum(-1)) - chosen, labels >= 0, logits.argmax(-1) == labels


def one_hot_losses(xp, logits, labels):
    return softmax_losses(xp, logits, labels.argmax(-1))


def sigmoid_losses(xp, logits, labels):
    labels = labels.reshape(logits.shape)
    return xp.logaddexp(0, logits) - labels * logits, xp.ones(labels.shape), (logits > 0) == labels


def squared_errors(xp, outputs, targets):
    return (outputs - targets) ** 2, xp.ones(targets.shape), None


def tags(random):
    """The first rows have one tag each."""
    return np.vstack([np.eye(3)[random.integers(3, size=8)], [[1, 1, 0]], random.integers(2, size=(COUNT - 9, 3))])


# name: (the inputs' middle axes, outputs, labels, loss_fn, each label's loss, whether it counts and is right)
TASKS = {
    "classes": ((), 3, lambda r: r.integers(3, size=COUNT), None, softmax_losses),
    "one-hot": ((), 3, lambda r: np.eye(3)[r.integers(3, size=COUNT)], None, one_hot_losses),
    "binary": ((), 1, lambda r: r.integers(2, size=COUNT), None, sigmoid_losses),
    "tokens": ((3,), 4, lambda r: r.choice([0, 1, 2, 3, -100, -100], (COUNT, 3)), None, softmax_losses),
    "tags": ((), 3, tags, optax.sigmoid_binary_cross_entropy, sigmoid_losses),
    "counts": ((), 1, lambda r: np.sort(np.arange(COUNT) % 3)[:, None] * 1.0, nnxfit.metrics.mse, squared_errors),
}
STRUCTURES = {
    "pair": lambda a, b, y, w: (a + b, y),
    "two inputs": lambda a, b, y, w: ((a, b), y),
    "dict": lambda a, b, y, w: {"image": a + b, "label": y},
    "named inputs": lambda a, b, y, w: {"b": b, "a": a, "labels": y},
    "weights": lambda a, b, y, w: {"a": a, "b": b, "y": y, "sample_weight": w},
}


def rows(data, index):
    return jax.tree.map(lambda array: array[index], data)


def examples(data):
    return [rows(data, i) for i in range(COUNT)]


def batches(data, size):
    return [rows(data, slice(at, at + size)) for at in range(0, COUNT, size)]


def as_lists(data):
    return jax.tree.map(np.ndarray.tolist, data)


# name: (data, batch size) -> (data set, fit's batch_size, whether fit shuffles it)
FORMS = {
    "arrays": lambda data, size: (data, size, True),
    "Python lists": lambda data, size: (as_lists(data), size, True),
    "Batches": lambda data, size: (Batches(data, size), None, True),
    "examples": lambda data, size: (examples(data), size, True),
    "grain examples": lambda data, size: (grain.MapDataset.source(examples(data)), size, True),
    "Hugging Face": lambda data, size: (datasets.Dataset.from_dict(as_lists(data)), size, True),
    "list of batches": lambda data, size: (batches(data, size), None, False),
    "stream of batches": lambda data, size: (lambda: iter(batches(data, size)), None, False),
    "stream of examples": lambda data, size: (lambda: iter(examples(data)), size, False),
}


def cases():
    """In a seeded order, whose start has every form, structure and task."""
    every = [
        case
        for case in itertools.product(FORMS, STRUCTURES, TASKS)
        if case[0] != "Hugging Face" or case[1] not in ("pair", "two inputs")
    ]
    every = [every[i] for i in np.random.default_rng(0).permutation(len(every))]
    quick = {next(case for case in every if name in case) for name in (*FORMS, *STRUCTURES, *TASKS)}
    for seed, case in enumerate(every):
        if case in quick or seed < 90:
            yield pytest.param(*case, seed, marks=pytest.mark.slow if case in quick else pytest.mark.release)


class Model(nnx.Module):
    def __init__(self, outputs):
        self.layer = linear(4, outputs)

    def __call__(self, a, b=0.0):
        return self.layer(a.astype(jnp.float32) + b)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("form", "structure", "task", "seed"), list(cases()))
def test_like_a_plain_loop(form, structure, task, seed):
    random = np.random.default_rng(seed)
    axes, outputs, make_labels, loss_fn, reference = TASKS[task]
    a, b = random.normal(size=(2, COUNT, *axes, 4)).astype(np.float32)
    labels, size = make_labels(random), int(random.choice([1, 2, 3, 4, 7, COUNT, 50]))
    weights = random.choice([0, 0.5, 2], COUNT) if structure == "weights" else np.ones(COUNT)
    data, batch_size, shuffled = FORMS[form](STRUCTURES[structure](a, b, labels, weights), size)
    model, plain = Model(outputs), Model(outputs)
    run = bare_fit(model, data, data, optax.sgd(RATE), loss_fn, 2, batch_size=batch_size, seed=seed)

    def weighted(xp, outputs, labels, weights):
        losses, counted, hits = reference(xp, outputs, labels)
        each = counted * weights.reshape(-1, *[1] * (counted.ndim - 1))
        total = xp.where(each.sum() > 0, each.sum(), 1)
        return {"loss": (losses * each).sum() / total} | (
            {} if hits is None else {"accuracy": (hits * each).sum() / total}
        )

    @nnx.jit
    def step(model, optimizer, x, labels, weights):
        optimizer.update(model, nnx.grad(lambda m: weighted(jnp, m(x), labels, weights)["loss"])(model))

    optimizer = nnx.Optimizer(plain, optax.sgd(RATE), wrt=nnx.Param)
    for epoch in (1, 2):
        order = np.random.RandomState([seed, epoch]).permutation(COUNT) if shuffled else np.arange(COUNT)
        for batch in batches(rows((a + b, labels, weights), order), size):
            step(plain, optimizer, *batch)
    assert_same(model, plain, 1e-3)

    logits = (a + b) @ np.asarray(model.layer.kernel[...], np.float64) + np.asarray(model.layer.bias[...])
    expected = weighted(np, logits, labels, weights)
    scored = {name.removeprefix("test/"): value for name, value in run.metrics.items() if name.startswith("test/")}
    assert scored == pytest.approx(expected, rel=1e-4)
    assert run.best.metric == ("test/loss" if task in ("tags", "counts") else "test/accuracy")
    np.testing.assert_allclose(nnxfit.predict(model, data, batch_size=batch_size), logits, rtol=1e-4, atol=1e-4)
