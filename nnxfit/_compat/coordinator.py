"""The key-value store of `jax.distributed`'s coordinator. Messages through it do not wait for the devices."""

from typing import Protocol

import jax

_A_WEEK_IN_MS = 7 * 24 * 3600 * 1000  # a process that dies ends the others through JAX's heartbeat, long before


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
    """Every process's message of this turn."""
    client, me = _client(), jax.process_index()
    assert client is not None
    client.key_value_set(f"nnxfit/{channel}/{turn}/{me}", message)
    messages = [
        message if i == me else client.blocking_key_value_get(f"nnxfit/{channel}/{turn}/{i}", _A_WEEK_IN_MS)
        for i in range(jax.process_count())
    ]
    if turn:  # all have come to this turn, so all have read the one before
        client.key_value_delete(f"nnxfit/{channel}/{turn - 1}/{me}")
    return messages
