"""Which examples each model trains on."""

import numpy as np

from nnxfit._base import checks


def membership_masks(
    num_models: int, num_examples: int, pkeep: float = 0.5, seed: int = 0, *, first: int | None = None
) -> np.ndarray:
    """A boolean `(num_models, num_examples)` array with each example in exactly `int(pkeep * num_models)` models.

    With `first`, only that many leading examples are in any model.

    >>> membership_masks(4, 5).sum(axis=0).tolist()
    [2, 2, 2, 2, 2]
    """
    num_models = checks.whole("num_models", num_models)
    draws, allowed = _draws(num_models, num_examples, pkeep, seed, first)
    if (count := int(pkeep * num_models)) == 0:
        raise ValueError(f"pkeep={pkeep} of {num_models} models puts no example in any. Raise one of them.")
    return (draws.argsort(axis=0) < count) & allowed


def random_subset(num_examples: int, pkeep: float = 0.5, seed: int = 0, *, first: int | None = None) -> np.ndarray:
    """One boolean mask that keeps each example, or each of the `first` ones, with probability `pkeep`."""
    draws, allowed = _draws(1, num_examples, pkeep, seed, first)
    return (draws[0] < pkeep) & allowed


def _draws(rows: int, num_examples: int, pkeep: float, seed: int, first: int | None) -> tuple[np.ndarray, np.ndarray]:
    num_examples = checks.whole("num_examples", num_examples)
    if checks.positive("pkeep", pkeep) > 1:
        raise ValueError(f"pkeep must be above 0 and at most 1, got {pkeep}.")
    allowed = np.arange(num_examples) < (num_examples if first is None else checks.whole("first", first))
    # Drawn example by example, so that an example's row does not depend on how many follow it. The stream
    # depends on the number of rows, so that one subset is independent of the masks of the same seed.
    return np.random.RandomState([checks.seed(seed), rows]).random_sample((num_examples, rows)).T, allowed
