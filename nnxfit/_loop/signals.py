"""SIGTERM and Ctrl-C, put off until the next step boundary."""

import signal
import threading
from types import FrameType
from typing import Any


class Interrupted(BaseException):
    """Unwinds the loop to where it saves."""


class Signals:
    """Notes a signal instead of acting on it. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():  # only that thread may set handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._earlier[number] = signal.signal(number, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def deliver(self) -> None:
        """Does what the signal would have done. This returns if the program's own handler does."""
        if not self.received:
            return
        if callable(handler := self._earlier.get(self.received)):
            handler(self.received, None)
        elif self.received == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            raise SystemExit(128 + self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT == self.received:
            self.received = 0
            raise KeyboardInterrupt
        self.received = number
