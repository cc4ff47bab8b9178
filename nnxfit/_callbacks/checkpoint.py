"""Resume points, on a period."""

from dataclasses import dataclass

from nnxfit._base import checks
from nnxfit._loop.period import Period, as_period


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Saves the whole state every period. These checkpoints outlive the run, and a run can resume from them.

    Args:
        every: a `Period`, or a number of epochs.
        keep: how many of the latest stay on disk.
    """

    every: Period | int
    keep: int = 1

    def __post_init__(self) -> None:
        as_period("every", self.every)
        object.__setattr__(self, "keep", checks.whole("keep", self.keep))
