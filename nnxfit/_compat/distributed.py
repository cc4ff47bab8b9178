"""The insides of `jax.distributed`: its coordinator's key-value store, and the SIGTERM handler that it sets in C."""

import ctypes
import os
import signal
from typing import Protocol

import jax

_MS_BETWEEN_LOOKS = 500  # Python runs signal handlers only between two waits
_SIGACTION_BYTES = 512  # more than any system's struct sigaction, which starts with the handler's address


class _Client(Protocol):
    def key_value_set(self, key: str, value: str) -> None: ...
    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> str: ...
    def key_value_delete(self, key: str) -> None: ...


def _client() -> _Client | None:
    try:
        client = jax._src.distributed.global_state.client  # type: ignore[attr-defined]
    except AttributeError:
        return None
    return client if hasattr(client, "blocking_key_value_get") else None


def is_available() -> bool:
    """It is not on a TPU pod that was started without `jax.distributed.initialize`."""
    return _client() is not None


def exchange(channel: str, turn: int, message: str) -> list[str]:
    """Every process's message of this turn. It does not wait for the devices."""
    client, me = _client(), jax.process_index()
    assert client is not None
    client.key_value_set(f"nnxfit/{channel}/{turn}/{me}", message)
    messages = [
        message if i == me else _wait_for(client, f"nnxfit/{channel}/{turn}/{i}") for i in range(jax.process_count())
    ]
    if turn:  # all have come to this turn, so all have read the one before
        client.key_value_delete(f"nnxfit/{channel}/{turn - 1}/{me}")
    return messages


def _wait_for(client: _Client, key: str) -> str:
    """Waits without a limit. A process that dies ends the others through JAX's heartbeat."""
    while True:
        try:
            return client.blocking_key_value_get(key, _MS_BETWEEN_LOOKS)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("DEADLINE_EXCEEDED"):
                raise


class NativeHandler:
    """The SIGTERM handler that is set at present. Python takes one that was set in C for the default, and loses it."""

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
