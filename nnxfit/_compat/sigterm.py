"""A SIGTERM handler that was set in C, as `jax.distributed` sets one. Python takes it for the default, and loses it."""

import ctypes
import os
import signal

_SIGACTION_BYTES = 512  # more than any system's struct sigaction, which starts with the handler's address


class NativeHandler:
    """The handler that is set at present."""

    def __init__(self) -> None:
        self._action = _read()

    def exists(self) -> bool:
        is_default = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, None)
        return is_default and (ctypes.c_void_p.from_buffer(self._action).value or 0) > signal.SIG_IGN

    def restore(self) -> None:
        ctypes.CDLL(None).sigaction(signal.SIGTERM, self._action, None)

    def call(self) -> None:
        """Lets this handler hear a SIGTERM, while another stays set."""
        other = NativeHandler()
        self.restore()
        signal.raise_signal(signal.SIGTERM)
        other.restore()


def _read() -> ctypes.Array[ctypes.c_char]:
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    if os.name == "posix":
        ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action)
    return action
