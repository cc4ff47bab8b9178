"""Compiled programs, shared by all the runs of a process."""

import atexit
import math
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait

import jax

from nnxfit._base import cluster
from nnxfit._base.threads import in_background

_KEPT_PROGRAMS = 32

_programs: OrderedDict[Hashable, Future[jax.stages.Compiled]] = OrderedDict()
_lock = threading.Lock()


def compiled(key: Hashable, lower: Callable[[], jax.stages.Lowered]) -> Future[jax.stages.Compiled]:
    """The program of this key. A new one compiles in the background, while Python traces the next."""
    # A program is also compiled under JAX's options of the moment, such as the default precision.
    key = (key, repr(jax.config.values))
    with _lock:
        known = _programs.pop(key, None)
        if known is None or (known.done() and known.exception()):
            _keep_cpu_collectives_off_the_disk()
            known = in_background(lower().compile, "compile")
        _programs[key] = known
        if len(_programs) > _KEPT_PROGRAMS:
            _programs.popitem(last=False)
        return known


@atexit.register
def _finish_compiling() -> None:
    """XLA may crash if Python shuts down while it compiles. After Ctrl-C, ending at once matters more."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        wait(list(_programs.values()))


def _keep_cpu_collectives_off_the_disk() -> None:
    # Once JAX's compilation cache holds a step with several all-reduces, CPU processes deadlock inside that
    # step in the next job (JAX 0.12.1). What is never written is never read.
    if jax.config.jax_compilation_cache_dir and cluster.several() and jax.default_backend() == "cpu":
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
        warnings.warn(
            "Nothing more is written to JAX's compilation cache: with several CPU processes, cached steps hang.",
            stacklevel=1,
        )
