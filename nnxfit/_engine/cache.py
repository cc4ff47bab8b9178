"""Compiled programs, shared by all the runs of a process."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_KEPT_PROGRAMS = 32

_programs: OrderedDict[Hashable, Future[Any]] = OrderedDict()
_lock = threading.Lock()


def compiled(key: Hashable, lower: Callable[[], Any]) -> Future[Any]:
    """The program of this key. A new one compiles in the background, while Python traces the next."""
    with _lock:
        known = _programs.pop(key, None)
        if known is None or (known.done() and known.exception()):
            compiler = ThreadPoolExecutor(1, thread_name_prefix="nnxfit-compile")
            known = compiler.submit(lower().compile)
            compiler.shutdown(wait=False)
        _programs[key] = known
        if len(_programs) > _KEPT_PROGRAMS:
            _programs.popitem(last=False)
        return known
