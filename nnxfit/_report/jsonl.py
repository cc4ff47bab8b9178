"""`metrics.jsonl` and `hparams.json`."""

import json
from typing import Any

import numpy as np

from nnxfit._base import files
from nnxfit._base.files import Row
from nnxfit._checkpoint.format import HISTORY
from nnxfit._loop.actions import Reporter
from nnxfit._loop.run import Run


class JsonFiles(Reporter):
    def __init__(self, hparams: dict[str, Any]) -> None:
        self._hparams = hparams

    def start(self, run: Run) -> None:
        assert run.log_dir is not None
        self._path = run.log_dir / HISTORY
        files.write_atomically(run.log_dir / "hparams.json", json.dumps(self._hparams, indent=2) + "\n")
        # On a resume, this drops the rows that came after the resume point. They will be written again.
        files.write_atomically(self._path, files.format_rows(run.history))

    def row(self, run: Run, row: Row, images: dict[str, np.ndarray]) -> None:
        if run.history and run.history[-1] is row:
            with self._path.open("a") as file:
                file.write(files.format_rows([row]))
        elif len(row) > 2:  # it was merged into the last row
            files.write_atomically(self._path, files.format_rows(run.history))
