"""Work in the background, on threads that never keep the process alive.

Python waits at exit for the threads of a `ThreadPoolExecutor`, so a second Ctrl-C could not end a job whose server
does not answer. Whoever starts work here waits for its result, unless the user has asked not to wait.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

FILES_AT_ONCE = 8


def in_background(work: Callable[[], R], name: str) -> Future[R]:
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"nnxfit-{name}", daemon=True).start()
    return future


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For work on many files. After a failure, what has not started is dropped."""
    waiting, results = deque(enumerate(items)), dict[int, R]()

    def take_turns() -> None:
        while True:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = work(item)
            except BaseException:
                waiting.clear()
                raise

    workers = [in_background(take_turns, "file") for _ in range(min(FILES_AT_ONCE, len(waiting)))]
    try:
        errors = [worker.exception() for worker in workers]
    finally:
        waiting.clear()
    for error in filter(None, errors):
        raise error
    return [results[position] for position in range(len(results))]
