"""What the loop does between steps."""

from enum import IntEnum

from nnxfit._base.period import Period, crossed, reached
from nnxfit._engine.observer import Work
from nnxfit._run.state import Boundary
from nnxfit._types import Json


class Stage(IntEnum):
    """The order of actions at one step. Logging and saving follow them all."""

    EVALUATE = 0
    CALLBACK = 1
    EARLY_STOP = 2
    RANK = 3


class Action:
    """Work that the loop does once every period. Without a period, it runs whenever any other action is due."""

    stage: Stage
    key: str = ""  # names its state in a resume point, if it has any
    every: Period | None = None
    after: Period | None = None
    sees_step = False  # whether the step at which it is due gets a call of its own, and `before_step`

    def is_due(self, at: Boundary) -> bool:
        on_time = self.every is None or crossed(self.every, at.before, at.done)
        return on_time and (self.after is None or reached(self.after, at.done))

    def before_step(self, work: Work) -> None:
        """Called just before the step, with the state that the step will get."""

    def act(self, at: Boundary) -> None:
        """Does the action. If it fails, all actions of this step are done again when the run resumes."""

    def state(self) -> Json:
        """The action's state, for a resume point."""
