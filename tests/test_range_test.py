from pathlib import Path

import numpy as np
import optax
import pytest
from helpers import Net, assert_same, blobs, linear

from nnxfit import find_lr, metrics


def test_the_suggestion_lies_below_the_rate_at_which_sgd_diverges():
    x = 5 * blobs(64)[0]
    limit = 2 / np.linalg.eigvalsh(2 * x.T @ x / len(x)).max()
    found = find_lr(linear(6, 1, use_bias=False), (x, x.sum(1)), optax.sgd, loss_fn=metrics.mse)
    assert limit / 20 < found.suggestion < limit and found.rates[-1] < 10 * limit
    np.testing.assert_array_equal(found.plot("range.png").axes[0].lines[0].get_ydata(), found.losses)


@pytest.mark.slow
def test_it_leaves_no_trace():
    model = Net(stateful=True)
    assert 1e-3 < find_lr(model, blobs(200), batch_size=50).suggestion <= 1
    assert_same(model, Net(stateful=True))
    assert not list(Path().iterdir())


def test_a_range_that_only_diverges():
    x = blobs()[0]
    with pytest.raises(ValueError, match="fell at no rate"):
        find_lr(linear(6, 1), (x, x[:, 0]), optax.sgd, low=10, high=100, loss_fn=metrics.mse)
