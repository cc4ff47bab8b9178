"""Where a run is, as a step sees it."""

from typing import NamedTuple

import jax


class Clock(NamedTuple):
    """Traced values, so that a step that reads them is still compiled once.

    Attributes:
        step: the steps done before this one, as optax counts.
        epoch: the epoch, from 1.
        progress: the part of the run done before this step, from 0 to 1.
        key: a random key that depends on the seed and the step alone.
    """

    step: jax.Array
    epoch: jax.Array
    progress: jax.Array
    key: jax.Array
