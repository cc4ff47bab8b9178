import numpy as np
import pytest

from nnxfit.data import Batches


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_every_example_once_and_can_be_entered_anywhere(seed):
    count, size = np.random.default_rng(seed).integers(10, 40, 2)
    batches = Batches({"i": np.arange(count)}, size, seed=seed)
    first, second = ([batch["i"].tolist() for batch in batches.epoch(epoch)] for epoch in (1, 2))
    assert len(first) == len(batches) == -(-count // size)
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(count)) and first != second
    for start in range(len(batches) + 1):
        assert [batch["i"].tolist() for batch in batches.epoch(2, start)] == second[start:]


def test_the_order_is_the_same_in_every_release():
    """Resume points rely on it."""
    assert (
        next(iter(Batches(np.arange(8), 8, seed=3))).tolist() == np.random.RandomState([3, 1]).permutation(8).tolist()
    )


def test_drop_remainder():
    assert [len(x) for x in Batches(np.arange(7), 3, drop_remainder=True)] == [3, 3]
    with pytest.raises(ValueError, match="leaves no batch"):
        Batches(np.arange(2), 3, drop_remainder=True)
