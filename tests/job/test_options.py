"""Tasks, losses, padding, weights, microbatches and augmentation work together, and give NumPy's numbers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Crash, Net, assert_same, bare_fit, blobs, crash_at, cross_entropy, linear, numpy_scores, quiet_fit

import nnxfit
from nnxfit import Task, evaluate, gradient_step
from nnxfit.data import Batches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = DATA = blobs(48)
ROWS, LENGTH, WIDTH = 10, 5, 4


class Table(nnx.Module):
    """Its outputs are rows of its weights, so the gradient is easy to write down."""

    def __init__(self, last):
        self.rows = nnx.Param(jnp.asarray(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)), jnp.float32))
        self.last = last

    def __call__(self, input_ids, attention_mask=None):
        return self.last(self.rows[input_ids])


def in_numpy(kind, logits, labels):
    """Each label's loss, its gradient in the logits, and whether it is predicted."""
    if kind == "regression":
        return (logits - labels) ** 2, 2 * (logits - labels), None
    if kind == "tags":
        return np.logaddexp(0, logits) - labels * logits, 1 / (1 + np.exp(-logits)) - labels, (logits > 0) == labels
    logs, true = logits - np.logaddexp.reduce(logits, -1, keepdims=True), np.eye(WIDTH)[labels]
    return -(logs * true).sum(-1), np.exp(logs) - true, logits.argmax(-1) == labels


def own_loss(kind, outputs):
    def loss(given, labels):
        if kind == "regression":
            return (given - labels) ** 2
        if kind == "tags":
            logits = jnp.log(given / (1 - given)) if outputs == "probabilities" else given
            return optax.sigmoid_binary_cross_entropy(logits, labels).mean()
        return cross_entropy(jnp.log(given) if outputs == "probabilities" else given, labels)

    return loss


AXES = {
    "kind": ["classes", "tags", "regression", "next_token"],
    "loss": ["default", "own", "ours"],
    "outputs": ["logits", "probabilities"],
    "padding": [None, "right", "left", "255"],
    "weights": [None, "examples", "labels"],
    "microbatches": [1, 3],
    "augment": [False, True],
}


def cases():
    """In a seeded order. The first twelve are in CI, and the rest include every pair of values."""
    every = [c for c in itertools.product(*AXES.values()) if (c[0], c[2]) != ("regression", "probabilities")]
    seen = set()
    for seed, i in enumerate(np.random.default_rng(0).permutation(len(every))):
        values = list(enumerate(every[i]))
        pairs = set(itertools.combinations(values, 2))
        marks = () if seed < 2 else pytest.mark.slow if seed < 12 else pytest.mark.release
        if pairs - seen or seed < 80:
            yield pytest.param(*every[i], seed, marks=marks)
        seen |= pairs


@pytest.mark.parametrize((*AXES, "seed"), list(cases()))
def test_one_update_and_the_scores(kind, loss, outputs, padding, weights, microbatches, augment, seed):
    random = np.random.default_rng(seed)
    ids, per_output = random.integers(WIDTH, size=(ROWS, LENGTH)), kind in ("tags", "regression")
    labels = {
        "classes": random.integers(WIDTH, size=ids.shape),
        "tags": random.integers(2, size=(*ids.shape, WIDTH)).astype(np.float32),
        "regression": random.normal(size=(*ids.shape, WIDTH)).astype(np.float32),
        "next_token": ids,
    }[kind]
    real = np.arange(LENGTH) < (random.integers(1, LENGTH + 1, (ROWS, 1)) if padding else np.full((ROWS, 1), LENGTH))
    real, ignore = real[:, ::-1] if padding == "left" else real, 255 if padding == "255" else -100
    weight = random.choice([0, 0.5, 2], ids.shape if weights == "labels" else (ROWS, 1)) if weights else 1.0
    data = {
        "input_ids": ids,
        "attention_mask": real,
        "labels": np.where(real[..., None] if per_output else real, labels, ignore),
    }
    data |= {"sample_weight": weight} if weights else {}

    def reference(rows):
        given, true, counts = ids, labels, real * weight
        if kind == "next_token":
            given, true, counts = ids[:, :-1], ids[:, 1:], counts[:, 1:] * real[:, :-1]
        losses, slopes, hits = in_numpy(kind, rows[given], true)
        share = counts[..., None] / counts.sum() / WIDTH if per_output else counts / counts.sum()
        gradient = np.zeros_like(rows)
        np.add.at(gradient, given, slopes * (share if per_output else share[..., None]))
        return {"loss": (losses * share).sum()} | ({} if hits is None else {"accuracy": (hits * share).sum()}), gradient

    squash = nnx.sigmoid if kind == "tags" else nnx.softmax
    model = Table(squash if outputs == "probabilities" else nnx.identity)
    start = np.asarray(model.rows[...], np.float64)
    ours = nnxfit.metrics.mse if kind == "regression" else nnxfit.metrics.cross_entropy()
    run = bare_fit(
        model,
        data | {"input_ids": WIDTH - 1 - ids} if augment else data,
        Batches(data, 4),
        optax.sgd(1.0),
        {"default": None, "own": own_loss(kind, outputs), "ours": ours}[loss],
        num_epochs=1,
        task=Task(kind, outputs=outputs, ignore=ignore),
        microbatches=microbatches,
        augment=(lambda key, batch: batch | {"input_ids": WIDTH - 1 - batch["input_ids"]}) if augment else None,
    )
    scores, gradient = reference(start)
    np.testing.assert_allclose(model.rows[...], start - gradient, atol=1e-5)
    assert run.metrics["train/loss"] == pytest.approx(scores["loss"], rel=1e-4)
    scored = {name.removeprefix("test/"): value for name, value in run.metrics.items() if name.startswith("test/")}
    assert scored == pytest.approx(reference(np.asarray(model.rows[...], np.float64))[0], rel=1e-4)
    assert run.best.metric == ("test/accuracy" if kind == "classes" else "test/loss")


def noisy(key, batch):
    return batch[0] + jax.random.normal(key, batch[0].shape), batch[1]


@pytest.mark.slow
def test_augment_draws_anew_each_step_and_resumes_bit_for_bit():
    def train(name, **options):
        options |= {"num_epochs": 3, "batch_size": 16, "resume": True, "log_name": name, "microbatches": 2}
        return quiet_fit(Net(), DATA, DATA, optax.sgd(0.1), compute_dtype=jnp.bfloat16, augment=noisy, **options)

    with pytest.raises(Crash):
        train("broken", callbacks=[crash_at(4)])
    resumed, unbroken = train("broken"), train("unbroken")
    assert_same(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history
    assert resumed.metrics["test/loss"] == pytest.approx(numpy_scores(resumed.model(X), Y)["loss"])
    still = bare_fit(linear(), DATA, None, optax.sgd(0.0), num_epochs=3, augment=noisy)
    assert len({row["train/loss"] for row in still.history}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("task", [None, "declared"])
@pytest.mark.parametrize("kind", ["classes", "tags"])
@pytest.mark.parametrize("own", [False, True])
def test_augment_may_blend_the_labels(kind, task, own):
    labels = Y if kind == "classes" else (X[:, :3] > 0).astype(np.float32)

    def blend(key, batch):
        x, y = batch[0], jax.nn.one_hot(batch[1], 3) if kind == "classes" else batch[1]
        return 0.7 * x + 0.3 * x[::-1], 0.7 * y + 0.3 * y[::-1]

    model, plain = linear(), linear()
    each = optax.softmax_cross_entropy if kind == "classes" else optax.sigmoid_binary_cross_entropy
    loss_fn = None if not own else nnxfit.metrics.cross_entropy() if kind == "classes" else each
    run = bare_fit(model, [(X, labels)], (X, labels), optax.sgd(1.0), loss_fn, 1, augment=blend, task=task and kind)
    x, y = blend(None, (X, labels))
    grads = nnx.grad(lambda m: each(m(x), y).mean())(plain)
    nnx.update(plain, jax.tree.map(jnp.subtract, nnx.state(plain), grads))
    assert_same(model, plain, 1e-5)
    predicted = model(X).argmax(-1) if kind == "classes" else model(X) > 0
    assert run.metrics["test/accuracy"] == pytest.approx(np.mean(predicted == labels))


@pytest.mark.slow
def test_augment_may_make_the_labels_and_works_with_any_step():
    def label(key, inputs):
        return inputs, (inputs[:, 0] > 0).astype(int)

    expected = bare_fit(linear(), [label(None, X)], None, optax.sgd(1.0), num_epochs=2).model
    for step in (None, gradient_step(lambda model, batch: cross_entropy(model(batch[0]), batch[1]))):
        run = bare_fit(linear(), X, None, optax.sgd(1.0), num_epochs=2, augment=label, train_step=step)
        assert_same(run.model, expected, 1e-5)


@pytest.mark.slow
def test_compute_dtype_rounds_the_default_steps_products():
    def first_loss(**options):
        return bare_fit(linear(), [DATA], None, optax.sgd(0.0), num_epochs=1, **options).metrics["train/loss"]

    found, exact = first_loss(compute_dtype=jnp.bfloat16), numpy_scores(linear()(X), Y)["loss"]
    assert found == pytest.approx(exact, rel=1e-2) and found != pytest.approx(exact, rel=1e-6)


TOKENS, LABELS = np.random.default_rng(0).integers(WIDTH, size=(2, 4, 20))
LABELS[np.arange(20) >= np.array([[2], [20], [3], [17]])] = -100


def by_hand(logits, labels, guard=lambda count: count):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return (losses * (labels >= 0)).sum() / guard((labels >= 0).sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    "mean",
    [
        by_hand,
        lambda *pair: nnxfit.loss_fn(*pair)[0],
        pytest.param(nnxfit.metrics.cross_entropy(class_weights=[1, 2, 3, 4]), marks=pytest.mark.lower_bounds),
        lambda z, y: by_hand(z, y, lambda count: jnp.maximum(count, 64)),
        pytest.param(lambda z, y: by_hand(z, y, lambda n: 3 * jnp.clip(n, 1) + 2), marks=pytest.mark.lower_bounds),
        lambda z, y: (z**2).sum() / jnp.maximum((y > 9).sum(), 1),
    ],
    ids=["by hand", "ours", "by class", "a floor", "scaled", "nothing to count"],
)
def test_a_penalty_beside_a_mean_over_tokens_is_exact_in_parts(mean):
    def objective(model, batch):
        return mean(model(batch[0]), batch[1]) + 0.1 * (model.rows[...] ** 2).sum()

    model, start = Table(nnx.identity), Table(nnx.identity)
    loss, grads = nnx.value_and_grad(objective)(start, (TOKENS, LABELS))
    data, step = (TOKENS, LABELS), gradient_step(objective)
    found = evaluate(model, data, lambda m, b, clock: objective(m, b), batch_size=3, task="other")
    assert found["loss"] == pytest.approx(float(loss), rel=1e-5)
    bare_fit(model, data, None, optax.sgd(1.0), num_epochs=1, train_step=step, microbatches=4, task="other")
    np.testing.assert_allclose(model.rows[...], start.rows[...] - grads.rows[...], rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "why"),
    [
        (lambda z: cross_entropy(z @ z.T, jnp.arange(len(z))), "compares the examples"),
        (lambda z: (z**2).sum(), "is a sum"),
        pytest.param(lambda z: 5e-4 * (z**2).sum() + z.mean(), "is a sum", marks=pytest.mark.lower_bounds),
        (lambda z: jnp.where(z.mean() > 0.1, z.mean(), -z.mean()), "is a function of sums"),
        (lambda z: jnp.sqrt((z**2).mean()), "is a function of sums"),
        (lambda z: ((z - z.mean(0)) ** 2).mean(), "makes each example's value depend on the others"),
    ],
)
def test_microbatches_say_where_they_change_the_update(loss, why):
    step = gradient_step(lambda model, inputs: loss(model(inputs)), microbatches=2)
    with pytest.warns(UserWarning, match=f"With microbatches.*{why}"):
        bare_fit(linear(), X, None, optax.sgd(0.01), num_epochs=1, train_step=step)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 2, "train_step": lambda *_: {}}, "cannot be applied to a train_step of your own"),
        ({"microbatches": 2, "train_step": gradient_step(lambda m, b: 0.0, microbatches=3)}, "Give one"),
        ({"microbatches": 0}, "microbatches"),
        ({"compute_dtype": jnp.float16}, "loss scaling"),
        ({"augment": lambda key, batch: None}, "must return the batch"),
        ({"augment": lambda key, batch: (np.flip(np.asarray(batch[0])), batch[1])}, "augment hands an array to NumPy"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bare_fit(linear(), DATA, None, optax.sgd(0.1), **options)


def test_a_gradient_step_given_as_an_eval_step_is_refused_with_the_fix():
    step = gradient_step(lambda model, batch: cross_entropy(model(batch[0]), batch[1]))
    with pytest.raises(TypeError, match="pass the objective itself"):
        evaluate(Net(), DATA, step)
    with pytest.raises(TypeError, match="pass the objective itself"):
        bare_fit(Net(), DATA, DATA, train_step=step, eval_step=step)
