"""Where the time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds up the time of each activity. When activities are nested, only the innermost one counts."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._open = ["other"]
        self._since = time.perf_counter()

    @contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        self._charge()
        self._open.append(activity)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def rename(self, activity: str) -> None:
        """Renames the current activity, for when its kind is known only after it has started."""
        self._open[-1] = activity

    def read(self) -> dict[str, float]:
        self._charge()
        return dict(self.seconds)

    def _charge(self) -> None:
        now = time.perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now
