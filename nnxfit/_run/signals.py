"""SIGTERM and Ctrl-C, put off until the next step boundary that all processes agree on."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType

import jax

from nnxfit._base import cluster
from nnxfit._compat.distributed import NativeHandler

Handler = Callable[[int, FrameType | None], object] | int

_SECONDS_BETWEEN_AGREEMENTS = 0.25


class Interrupted(BaseException):
    """Raised to leave the loop and reach the code that saves the run."""


class Signals:
    """Notes a signal instead of acting on it. A second Ctrl-C acts at once, and sets `at_once`."""

    def __init__(self) -> None:
        self.received = 0
        self.at_once = False
        self._had_ctrl_c = False
        self._earlier: dict[int, Handler] = {}
        self._alone, self._interruptible = not cluster.several(), False
        self._held_back: list[int] | None = None
        self._native: NativeHandler | None = None

    @contextmanager
    def during_setup(self) -> Iterator[None]:
        """Until the first step a signal acts as usual, unless a handler in C, such as JAX's, would swallow it."""
        if (native := NativeHandler()).exists():
            self._native = native
            self._install(signal.SIGTERM)
        try:
            yield
        finally:
            self.__exit__()

    def __enter__(self) -> "Signals":
        self._install(signal.SIGINT)
        self._install(signal.SIGTERM)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _installed():
            _installed().remove(self)
            for number, handler in self._earlier.items():
                signal.signal(number, handler)
            if self._native:
                self._native.restore()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For waiting on a loader, which may hang. Nothing is half done here, so a signal acts at once.

        With several processes it does not, since all must first agree to stop.
        """
        self._interruptible = self._alone
        try:
            if self.received and self._alone:
                raise Interrupted
            yield
        except Exception as error:
            if self.received and self._alone:  # a signal to the whole process group has ended the loader's workers
                raise Interrupted from error
            raise
        finally:
            self._interruptible = False

    @contextmanager
    def uninterruptible(self) -> Iterator[None]:
        """For the moment in which a step has taken the model's arrays. Even a second Ctrl-C waits for its end."""
        self._held_back = []
        try:
            yield
        finally:
            held_back, self._held_back = self._held_back, None
            for number in held_back:
                self._note(number, None)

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

    def _install(self, number: int) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # only that thread may set handlers
        if is_main and number not in self._earlier and signal.getsignal(number) != signal.SIG_IGN:
            if self not in _installed():
                _installed().append(self)
            self._earlier[number] = signal.getsignal(number) or signal.SIG_DFL
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._held_back is not None:
            self._held_back.append(number)
            return
        if number == signal.SIGINT and self._had_ctrl_c:
            self.received, self.at_once = 0, True
            raise KeyboardInterrupt
        self.received = number
        self._had_ctrl_c |= number == signal.SIGINT
        if number == signal.SIGINT and not self._alone:
            # The next one may come during a wait for another process, where Python runs no handler. JAX would also
            # wait for the others at exit. So the system ends this process.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if number == signal.SIGTERM and self._native and jax.distributed.is_initialized():
            self._native.call()  # JAX tells all processes of the preemption
        # PyTorch raises from this handler, wherever we are, when the same signal has ended a loader's workers.
        if hasattr(signal, "SIGCHLD") and callable(handler := signal.getsignal(signal.SIGCHLD)):
            self._earlier.setdefault(signal.SIGCHLD, handler)
            signal.signal(signal.SIGCHLD, lambda *_: None)
        if self._interruptible:
            self._interruptible = False
            raise Interrupted


@cache
def _installed() -> list[Signals]:
    """The `Signals` whose handlers are set. A forked worker drops those handlers, or it could not be terminated.

    Signals are blocked over the fork, so that one which is sent to the new worker waits until they are dropped.
    """
    installed: list[Signals] = []
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM) if installed else ())

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def uninstall_and_unblock() -> None:
        for each in installed[::-1]:
            each.__exit__()
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=uninstall_and_unblock)
    return installed


class Timer:
    """Tracks the time and any signal. Several processes agree on both a few times a second, at planned steps."""

    def __init__(self, signals: Signals, step: int, seconds: float) -> None:
        self.seconds = seconds
        self.signalled = False
        self._signals = signals
        self._origin = time.monotonic() - seconds
        self._alone = not cluster.several()
        self._step = step  # of the last agreement
        self._stride = 0  # the steps until the next

    def update(self, step: int) -> None:
        """All processes must call this."""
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
