"""Runs a pipeline's tasks on a few threads, and holds the buffers that they reuse."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from milepost_core.format.chunk import Bytes

# With the pipelines' buffers, this keeps a transfer well under 256 MiB.
THREADS = 5

_T = TypeVar("_T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Buffer:
    """Reused memory: touching fresh pages costs as much as encoding them."""

    def __init__(self, usual_size: int) -> None:
        self._data = np.empty(usual_size, np.uint8)

    def take(self, size: int) -> Bytes:
        """The first `size` bytes. What an earlier call returned is no longer valid."""
        if size > len(self._data):
            self._data = np.empty(size, np.uint8)
        return self._data[:size]


class Pool(Generic[_T]):
    """Lends things out, the last returned first, and makes another only when all are out."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        self._idle: list[_T] = []

    @contextlib.contextmanager
    def lend(self) -> Iterator[_T]:
        try:
            thing = self._idle.pop()
        except IndexError:
            thing = self._make()
        yield thing
        self._idle.append(thing)


def run(tasks: Sequence[_T], new_worker: Callable[[], Callable[[_T], None]], threads: int = THREADS) -> None:
    """Do every task, or stop at the first error and raise it. The calling thread is one of the `threads`."""
    remaining = iter(tasks)
    lock = threading.Lock()
    errors: list[BaseException] = []

    def work() -> None:
        try:
            worker = new_worker()
            while not errors:
                with lock:
                    task = next(remaining, None)
                if task is None:
                    return
                worker(task)
        except BaseException as error:
            errors.append(error)

    helpers = []
    try:
        for _ in range(min(threads, len(tasks)) - 1):
            thread = threading.Thread(target=work, name="milepost-worker", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the interpreter is exiting; this thread can do it all
                break
            helpers.append(thread)
        work()
        # An interrupt must not wait for a helper that is stuck on the network.
        if all(isinstance(error, Exception) for error in errors):
            for thread in helpers:
                thread.join()
    except BaseException as interrupt:
        errors.append(interrupt)
    if errors:
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
