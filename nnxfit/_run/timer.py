"""The time and any signal, as all processes agree on them."""

import time

from nnxfit._base import cluster
from nnxfit._run.signals import Signals

_SECONDS_BETWEEN_AGREEMENTS = 0.25


class Timer:
    """Tracks the time and any signal. Several processes agree on both a few times a second, at planned steps."""

    def __init__(self, signals: Signals, step: int, seconds: float) -> None:
        self._signals, self._origin = signals, time.monotonic() - seconds
        self._alone = not cluster.several()
        self._step, self._stride = step, 0
        self.seconds, self.signalled = seconds, False

    def read(self, step: int) -> None:
        seconds, signal = time.monotonic() - self._origin, self._signals.received
        if not self._alone:
            if step < self._step + self._stride:
                return
            opinions = cluster.gather([seconds, signal])
            seconds, signal = opinions[0][0], max(opinion[1] for opinion in opinions)
            self._signals.received = self._signals.received or signal
            pace = (step - self._step) / max(seconds - self.seconds, 1e-6)
            self._step, self._stride = (step, min(int(pace * _SECONDS_BETWEEN_AGREEMENTS), 2 * self._stride + 1))
        self.seconds, self.signalled = seconds, bool(signal)
