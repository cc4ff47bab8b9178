"""Saving the whole training state periodically."""

from dataclasses import dataclass

from nnxfit._base import checks
from nnxfit._base.period import Period, as_period


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Saves the whole training state once every period.

    These checkpoints stay on disk after the run ends, and a run can resume from them.

    Attributes:
        every: a `Period`, or a number of epochs.
        keep: how many of the latest checkpoints stay on disk.

    >>> from nnxfit import Checkpoint, fit, load_ckpt
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=3, callbacks=[Checkpoint(every=1, keep=3)], progress=False)
    >>> last_bias = np.array(model.bias)
    >>> np.array_equal(load_ckpt(model, run.ckpt_dir, which=2).bias, last_bias)  # the model after step 2
    False
    """

    every: Period | int
    keep: int = 1

    def __post_init__(self) -> None:
        as_period("every", self.every)
        object.__setattr__(self, "keep", checks.whole("keep", self.keep))
