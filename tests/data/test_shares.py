"""Which samples of labels may come from a set that is sorted by class."""

import numpy as np
import pytest

from nnxfit.data._shares import _may_be_sorted


@pytest.mark.parametrize("each", [1, 2, 5, 40])
def test_sorted_labels_are_told_from_shuffled_ones(each):
    random, labels = np.random.default_rng(each), np.repeat(np.arange(100), each)

    def may_be_sorted(labels):
        return _may_be_sorted(labels[:16].tolist(), [labels[:32]])

    assert may_be_sorted(labels) and may_be_sorted(labels[::-1]) and not may_be_sorted(random.permutation(labels))
    assert each == 1 or may_be_sorted(random.permutation(100)[labels])
