"""Lengths of training, as data that the loop can plan around."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnxfit._base import checks
from nnxfit._types import Json


class Progress(NamedTuple):
    """How much training is done, in each unit. `epochs` counts whole ones."""

    steps: int = 0
    epochs: int = 0
    samples: int = 0
    seconds: float = 0.0

    def stored(self) -> dict[str, float]:
        """As records and resume points hold it."""
        return {"steps": self.steps, "epochs": self.epochs, "samples": self.samples, "seconds": self.seconds}

    @staticmethod
    def from_stored(stored: Mapping[str, Json]) -> "Progress":
        if not stored:  # in the record of a run that has not ended
            return Progress()
        return Progress(
            steps=stored["steps"], epochs=stored["epochs"], samples=stored["samples"], seconds=stored["seconds"]
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Period:
    """A length of training, in exactly one unit.

    An action that is due every period runs at the first step that reaches each multiple of the period.

    Attributes:
        steps: a number of train steps.
        epochs: a number of passes over the training set.
        samples: a number of training examples.
        seconds: time since training began, added up over all resumes. The setup before the banner does not count.

    >>> from nnxfit import Period
    >>> Period(samples=1e6)
    Period(samples=1000000)
    """

    steps: int | None = None
    epochs: int | None = None
    samples: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        given = [unit for unit in Progress._fields if getattr(self, unit) is not None]
        if len(given) != 1:
            raise ValueError(f"Period takes exactly one of {', '.join(Progress._fields)}, got {given or 'none'}.")
        (unit,) = given
        check = checks.positive if unit == "seconds" else checks.whole
        object.__setattr__(self, unit, check(unit, getattr(self, unit)))

    def __repr__(self) -> str:
        return stored_name(self)


def stored_name(period: Period) -> str:
    """How records, resume points and sweeps name a period. They compare this text, so it must never change."""
    return "Period({}={})".format(*parts(period))


def as_period(name: str, value: "Period | int") -> Period:
    """A bare number means epochs."""
    if isinstance(value, Period):
        return value
    try:
        return Period(epochs=checks.whole(name, value))
    except ValueError:
        raise ValueError(
            f"{name} must be a Period, such as Period(steps=100), or a whole number of epochs from 1 up, "
            f"got {checks.brief(value)}."
        ) from None


def parts(period: Period) -> tuple[str, float]:
    return next((unit, amount) for unit, amount in vars(period).items() if amount is not None)


def reached(period: Period, done: Progress, since: Progress | None = None) -> bool:
    unit, amount = parts(period)
    return getattr(done, unit) - (getattr(since, unit) if since else 0) >= amount


def crossed(period: Period, before: Progress, done: Progress) -> bool:
    unit, amount = parts(period)
    return getattr(done, unit) // amount > getattr(before, unit) // amount


def steps_to_next(period: Period, done: Progress, batch_size: int) -> float:
    """The batches of this size until the period's next multiple. It is infinite for epochs and seconds."""
    if period.steps:
        return period.steps - done.steps % period.steps
    if period.samples:
        return -(-(period.samples - done.samples % period.samples) // batch_size)
    return math.inf


def fraction_done(
    until: Period, done: Progress, batches: int, steps: int | None, ahead: np.ndarray | int, batch_size: int
) -> np.ndarray:
    """The part of a run that is done after `ahead` more steps. `batches` of the epoch's `steps` are done."""
    unit, amount = parts(until)
    if unit == "epochs":
        # A stream that has no length is taken to be as long as its earlier epochs.
        length = steps or (done.epochs and (done.steps - batches) / done.epochs) or np.inf
        return np.minimum((done.epochs + np.minimum((batches + ahead) / length, 1)) / amount, 1)
    per_step = {"steps": 1, "samples": batch_size, "seconds": 0}[unit]
    return np.minimum((getattr(done, unit) + ahead * per_step) / amount, 1)
