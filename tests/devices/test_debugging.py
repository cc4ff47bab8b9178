"""Metrics, Watch and the report of a divergence on several devices."""

import jax
import numpy as np
import optax
import pytest
from helpers import Net, bare_fit, blobs, in_batches, weights
from jax.sharding import Mesh

from nnxfit import Period, Watch, gradient_step, metrics
from nnxfit._engine import guard
from nnxfit.data import mixup

ONE = Mesh(np.array(jax.devices()[:1]), ("data",))
EXPLICIT = jax.make_mesh((2, 2), ("batch", "model"))
X, Y = blobs(24)
pytestmark = pytest.mark.slow


def test_metrics_mixup_and_watch_equal_one_device():
    loss = metrics.cross_entropy(smoothing=0.1, class_weights=[1, 2, 3])

    def objective(model, batch, clock):
        inputs, labels = mixup(clock.key, *batch, classes=3)
        return loss(model(inputs), labels)

    def eval_step(model, batch):
        logits, labels = model(batch[0]), batch[1]
        found = {name: getattr(metrics, name)(logits, labels) for name in ("auroc", "iou", "perplexity")}
        return found | {"loss": loss(logits, labels), "top_2": metrics.top_k(logits, labels, 2)}

    def scores(mesh):
        with jax.set_mesh(mesh):
            return bare_fit(
                Net(),
                (X, Y),
                (X, Y),
                optax.sgd(0.1),
                None,
                1,
                eval_step,
                batch_size=8,
                train_step=gradient_step(objective),
                callbacks=Watch(every=Period(steps=2)),
            ).metrics

    expected = scores(ONE)
    assert "grad_norm" in expected and scores(EXPLICIT) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("mesh", "size", "limit"), [(None, 6, 2**24), (EXPLICIT, 8, 0)])
def test_a_fault_is_named(mesh, size, limit, monkeypatch):
    monkeypatch.setattr(guard, "_MOST_BYTES_KEPT", limit)
    x = X.copy()
    x[size + 5] = np.nan
    with jax.set_mesh(mesh), pytest.raises(FloatingPointError, match=r"step 2.\nThe data .*\nThe rows at fault are 5 "):
        bare_fit(model := Net(), in_batches((x, Y), size), None, optax.adam(0.1))
    assert all(np.isfinite(array).all() for array in weights(model).values())
    x[size + 5] = 0
    with jax.set_mesh(mesh), pytest.raises(FloatingPointError, match=r"in its own code .*\nThe rows at fault are 5 "):
        bare_fit(Logs(), in_batches((x, Y), size), None, optax.adam(0.1))


class Logs(Net):
    def __call__(self, x):
        return super().__call__(jax.numpy.log(x * x))
