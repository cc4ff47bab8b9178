import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Net, bare_fit, blobs, in_batches, plain_loop

from nnxfit import Callback, Period
from nnxfit.optim import constrain, ema, in_range, max_spectral_norm, positive

BATCHES = in_batches(blobs(48))
HEAD_KERNEL = nnx.All(nnx.PathContains("head"), nnx.PathContains("kernel"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [pytest.param(jnp.float32, marks=pytest.mark.release), jnp.bfloat16])
@pytest.mark.parametrize(
    ("project", "holds"),
    [
        (positive, lambda w: w.min() == 0),
        (in_range(-(2**-12), 2**-11), lambda w: (w.min(), w.max()) == (-(2**-12), 2**-11)),
        (max_spectral_norm(0.5), lambda w: 0.48 < np.linalg.norm(w, 2) <= 0.5),
        (lambda w: jnp.sign(w) * 2**-20, lambda w: (np.abs(w) == 2**-20).all()),
    ],
    ids=["positive", "range", "spectral", "own"],
)
def test_a_constraint_holds_exactly_after_every_step(project, holds, dtype):
    held = []
    check = Callback(
        lambda run: held.append(holds(np.asarray(run.model.head.kernel[...], np.float64))), every=Period(steps=1)
    )
    tx = optax.chain(optax.adam(0.3), constrain(project, HEAD_KERNEL), ema(0.9))
    model = bare_fit(Net(param_dtype=dtype), BATCHES, None, tx, num_epochs=3, callbacks=[check]).model
    assert held == [True] * 9 and not holds(np.asarray(model.hidden.kernel[...], np.float64))


def test_it_equals_projecting_by_hand_also_under_accumulation():
    model, plain = Net(), Net()
    bare_fit(
        model,
        BATCHES * 2,
        None,
        optax.MultiSteps(optax.chain(optax.sgd(0.5), constrain(positive, HEAD_KERNEL)), 3),
        num_epochs=1,
    )
    for _ in range(2):
        plain_loop(plain, optax.sgd(0.5), [blobs(48)])
        plain.head.kernel[...] = np.maximum(plain.head.kernel[...], 0)
    np.testing.assert_allclose(model.head.kernel[...], plain.head.kernel[...], atol=1e-6)
