"""Which examples each model trains on."""

import numpy as np

from nnxfit._base import checks


def membership_masks(
    num_models: int, num_examples: int, pkeep: float = 0.5, seed: int = 0, *, first: int | None = None
) -> np.ndarray:
    """Chooses each model's training examples, so that each example is in exactly `int(pkeep * num_models)` models.

    Args:
        num_models: the number of models.
        num_examples: the size of the data set.
        pkeep: the fraction of the models that train on each example.
        seed: the same seed gives the same choice.
        first: chooses only among this many examples from the start. None means all.

    Returns:
        A boolean array shaped `(num_models, num_examples)`, true where a model trains on an example.

    >>> from nnxfit.privacy import membership_masks
    >>> membership_masks(4, 5, first=3).sum(axis=0).tolist()
    [2, 2, 2, 0, 0]
    """
    num_models = checks.whole("num_models", num_models)
    draws, allowed = _draws(num_models, num_examples, pkeep, seed, first)
    if (count := int(pkeep * num_models)) == 0:
        raise ValueError(
            f"pkeep={pkeep} of {num_models} models puts no example in any model. Increase pkeep or num_models."
        )
    return (draws.argsort(axis=0) < count) & allowed


def random_subset(num_examples: int, pkeep: float = 0.5, seed: int = 0, *, first: int | None = None) -> np.ndarray:
    """Chooses a random subset of a data set, such as the training examples of a model to audit.

    Args:
        num_examples: the size of the data set.
        pkeep: the probability that an example is chosen.
        seed: the same seed gives the same choice.
        first: chooses only among this many examples from the start. None means all.

    Returns:
        A boolean for each example, true if it is chosen.

    >>> from nnxfit.privacy import random_subset
    >>> round(float(random_subset(10_000, pkeep=0.3).mean()), 1)
    0.3
    """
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
