"""`Batches(weights=)`."""

import numpy as np
import optax
import pytest
from helpers import Net, assert_same, blobs, quiet_fit

from nnxfit import Callback, Period, evaluate
from nnxfit.data import Batches

WEIGHTS = np.arange(50) % 5


def drawn(batches, epoch):
    return np.concatenate([batch["x"] for batch in batches.epoch(epoch)])


@pytest.mark.parametrize("data", [{"x": np.arange(50)}, [{"x": i} for i in range(50)]], ids=["arrays", "examples"])
def test_draws_follow_the_weights_the_seed_and_the_epoch(data):
    batches = Batches(data, 16, weights=WEIGHTS, seed=3)
    epochs = [drawn(batches, epoch) for epoch in range(1, 101)]
    shares = np.bincount(np.ravel(epochs) % 5) / 5000
    np.testing.assert_allclose(shares, np.arange(5) / 10, atol=0.02)
    assert shares[0] == 0 and len(batches) == 4 and epochs[0].tolist() != epochs[1].tolist()
    assert drawn(Batches(data, 7, weights=list(WEIGHTS), seed=3), 2).tolist() == epochs[1].tolist()
    assert drawn(Batches(data, 16, weights=WEIGHTS, seed=4), 2).tolist() != epochs[1].tolist()


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_with_the_same_weights_only_and_scoring_ignores_them():
    def train(folder, *callbacks, weights=WEIGHTS):
        data = Batches(blobs(), 10, weights=weights)
        return quiet_fit(
            Net(), data, None, optax.sgd(0.1), num_epochs=3, resume=True, ckpt_dir=folder, callbacks=callbacks
        )

    with pytest.raises(ZeroDivisionError):
        train("cut", Callback(lambda run: 1 / 0, every=Period(steps=7)))
    with pytest.raises(ValueError, match="checksum of the weights"):
        train("cut", weights=WEIGHTS[::-1])
    assert_same((run := train("cut")).model, train("whole").model)
    with pytest.warns(UserWarning, match="weights of data are for training"):
        assert evaluate(run.model, Batches(blobs(), 10, weights=WEIGHTS)) == evaluate(run.model, Batches(blobs(), 10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 9, 3]}, "a number for each of the 50 examples"),
        ({"weights": WEIGHTS - 1}, "not negative"),
        ({"weights": WEIGHTS * np.nan}, "finite"),
        ({"weights": WEIGHTS * 0}, "some must be above 0"),
        ({"weights": WEIGHTS, "shuffle": False}, "cannot go with shuffle=False"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Batches(blobs(), 10, **options)
