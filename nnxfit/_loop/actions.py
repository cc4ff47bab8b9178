"""The two kinds of thing that the loop calls between steps."""

from enum import IntEnum
from typing import Any

import numpy as np

from nnxfit._base.files import Row
from nnxfit._loop.period import Period, Progress, crossed, reached
from nnxfit._loop.run import Run


class Stage(IntEnum):
    """The order of actions at one step. Reporting follows them all."""

    EVALUATE = 0
    CALLBACK = 1
    EARLY_STOP = 2
    SAVE = 3


class Action:
    """Something that is due every period or, without one, whenever anything else is."""

    stage: Stage
    key: str  # names its state in a resume point
    every: Period | None = None
    after: Period | None = None

    def is_due(self, before: Progress, done: Progress) -> bool:
        on_time = self.every is None or crossed(self.every, before, done)
        return on_time and (self.after is None or reached(self.after, done))

    def act(self, run: Run) -> None:
        """May fail. The step's actions are then done again when the run resumes."""

    def commit(self, run: Run) -> None:
        """Follows once all of the step's actions have succeeded, and its row is reported."""

    def state(self) -> Any:
        """JSON data for the resume point."""

    def restore(self, state: Any) -> None:
        pass


class Reporter:
    def start(self, run: Run) -> None:
        pass

    def progress(self, run: Run, step: int, recent: dict[str, float]) -> None:
        """A few times a second, with the means over the steps since the last call."""

    def row(self, run: Run, row: Row, images: dict[str, np.ndarray]) -> None:
        pass

    def close(self, run: Run) -> None:
        pass
