"""An orbax type handler for arrays whose chunks are on the host already. Importing this imports orbax, which is slow.

orbax's own handler of sharded arrays needs them on the devices until they are copied, and writes all of them each time.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from nnxfit._types import Shape

# Each file has one writer, in a folder that nobody reads yet, and is synced before the checkpoint counts.
_CONTEXT = {"file_io_sync": False, "file_io_locking": {"mode": "non_atomic"}}


@dataclass(frozen=True)
class Chunked:
    """`parts` are the chunks that this process writes, each with its place in the array."""

    shape: Shape
    chunk_shape: Shape
    dtype: np.dtype
    parts: list[tuple[tuple[slice, ...], np.ndarray | jax.Array]]


class ChunkedHandler(ocp.type_handlers.NumpyHandler):
    """What it writes reads back as any NumPy array that orbax has saved. Process 0 describes the arrays."""

    async def serialize(
        self,
        values: Sequence[Chunked],  # type: ignore[override]
        infos: Sequence[ocp.type_handlers.ParamInfo],
        args: Sequence[ocp.SaveArgs] | None = None,
    ) -> list[ocp.future.Future]:
        context = tensorstore.Context(_CONTEXT)
        writes = (_write(value, info, context) for value, info in zip(values, infos, strict=True))
        for outcome in await asyncio.gather(*writes, return_exceptions=True):  # none goes on after a failure
            if isinstance(outcome, BaseException):
                raise outcome
        return []


async def _write(value: Chunked, info: ocp.type_handlers.ParamInfo, context: tensorstore.Context) -> None:
    spec = ocp.type_handlers.get_json_tspec_write(
        info, use_ocdbt=False, global_shape=value.shape, local_shape=value.chunk_shape, dtype=value.dtype
    )
    if jax.process_index() == 0:
        await tensorstore.open(spec, create=True, context=context)
    if value.parts:
        array = await tensorstore.open(spec, open=True, assume_metadata=True, context=context)
        for index, chunk in value.parts:
            await array[index].write(np.asarray(chunk), can_reference_source_data_indefinitely=True)
