"""Logs for a bucket, where a file cannot be appended to: they are written on the local disk, and uploaded."""

import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from nnxfit._base import files

_SECONDS_BETWEEN_UPLOADS = 30.0


class Mirror:
    """Uploads the files in `local` that have changed, at intervals and on request."""

    def __init__(self, remote: Path) -> None:
        self._remote, self._staging = remote, tempfile.TemporaryDirectory(prefix="nnxfit-logs-")
        self.local = Path(self._staging.name)
        self._sent: dict[str, tuple[int, int]] = {}
        self._one_at_a_time, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._upload_at_intervals, name="nnxfit-logs", daemon=True).start()

    def upload(self) -> None:
        with self._one_at_a_time:
            for name in files.names_in(self.local):
                if not files.DRAFT_NAME.fullmatch(name):
                    status = (self.local / name).stat()
                    if self._sent.get(name) != (version := (status.st_size, status.st_mtime_ns)):
                        files.write_atomically(self._remote / name, (self.local / name).read_bytes())
                        self._sent[name] = version

    def close(self) -> None:
        self._closed.set()
        with self._one_at_a_time:
            self._staging.cleanup()

    def _upload_at_intervals(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_UPLOADS):
            with suppress(Exception):  # it is tried again, and the run's last upload reports a failure
                self.upload()
