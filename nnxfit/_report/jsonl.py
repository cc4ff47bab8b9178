"""`metrics.jsonl` and `hparams.json`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnxfit._base import files
from nnxfit._base.files import Row
from nnxfit._base.types import Json
from nnxfit._checkpoint.names import HISTORY
from nnxfit._checkpoint.runs import HPARAMS
from nnxfit._loop.loggers import Status


class JsonFiles:
    """A logger. `history` has the rows up to the point that the run resumes from."""

    def __init__(self, folder: Path, hparams: Mapping[str, Json], history: Sequence[Row]) -> None:
        self._path, self._hparams, self._rows = folder / HISTORY, hparams, list(history)

    def start(self, status: Status) -> None:
        # On a resume, this drops the rows that came after the resume point. They will be written again.
        if self._rows or status.status == "running":
            self._write_all()

    def log(self, row: Row) -> None:
        adds_to_last = bool(self._rows) and self._rows[-1]["step"] == row["step"]
        self._rows.append(self._rows.pop() | row if adds_to_last else row)
        if adds_to_last or not self._path.exists():  # the logs may be deleted while a run goes on
            self._write_all()
        else:
            line = files.format_rows([row])
            if self._path.stat().st_size + len(line) > files.MAX_HISTORY_BYTES:
                raise ValueError(f"{self._path} would pass its limit of 1 GiB. Log less often, or smaller arrays.")
            with self._path.open("a", newline="") as file:
                file.write(line)

    def _write_all(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(self._path.with_name(HPARAMS), json.dumps(self._hparams, indent=2) + "\n")
        files.write_atomically(self._path, files.format_rows(self._rows))
