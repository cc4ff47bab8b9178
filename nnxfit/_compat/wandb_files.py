"""The files of W&B's offline runs. A kill loses their last seconds, so only they can tell which steps they hold."""

import importlib
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# LevelDB's log format: blocks of pieces, each with a checksum, a length, and whether it ends its record.
_BLOCK_BYTES = 32768
_PIECE = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4
_FILE_HEADER_BYTES = 7


def last_offline_step(root: Path, run_id: str) -> int:
    """The highest step of this run under `root`, or -1. What cannot be read counts as lost, and is sent again."""
    last = -1
    for file in root.glob(f"offline-run-*-{run_id}*/run-{run_id}.wandb"):
        with suppress(Exception):
            record = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
            for content in records(file):
                for item in record.FromString(content).history.item:
                    if "_step" in (item.key, *item.nested_key[:1]):
                        last = max(last, int(item.value_json))
    return last


def records(file: Path) -> Iterator[bytes]:
    at, pieces = _FILE_HEADER_BYTES, []
    with file.open("rb") as opened:
        while block := opened.read(_BLOCK_BYTES):
            while at + _PIECE.size <= len(block):
                _, size, kind = _PIECE.unpack_from(block, at)
                at += _PIECE.size + size
                if at > len(block):
                    return
                pieces.append(block[at - size : at])
                if kind in (_WHOLE, _LAST):
                    yield b"".join(pieces)
                    pieces = []
            at = 0
