"""The threads that a transfer runs on."""

import contextlib
import functools
import math
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

_T = TypeVar("_T")
# How launchers say that several ranks share a machine: torchrun and DeepSpeed, Open MPI, and Slurm.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def cores() -> int:
    """This rank's share of the machine's cores, within its affinity and its container's quota."""
    machine = os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        machine = min(machine, math.ceil(quota / period))
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = next((int(count) for count in counts if count.isdecimal()), 1)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return max(min(allowed, math.ceil(machine / max(ranks, 1))), 1)


class Crew:
    """Lanes of threads, whose results are handled on the one thread that calls `wait`.

    A pipeline's state needs no lock, as only that thread touches it. The first error ends the crew.
    """

    def __init__(self) -> None:
        self.is_over = False
        self._done: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lanes: list[Lane] = []
        # What lets go of unfinished work, whose buffers would otherwise wait for the collector of cycles.
        self.at_exit: list[Callable[[], None]] = []

    def lane(self, threads: int, awaited: bool = True) -> "Lane":
        """With no threads, work is done as it is submitted. A failure waits only for `awaited` lanes."""
        self._lanes.append(lane := Lane(self, self._done, threads, awaited))
        return lane

    def wait(self, timeout_secs: float | None = None) -> None:
        """Handle all the results that there are, once there is one."""
        try:
            handle = self._done.get(timeout=timeout_secs)
        except queue.Empty:
            return
        handle()
        while not self._done.empty():
            self._done.get()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.is_over = True
        for lane in self._lanes:
            lane.close()
        for lane in self._lanes if kind is None or issubclass(kind, Exception) else ():
            lane.join()
        _empty(self._done)
        self._lanes.clear()
        while self.at_exit:
            self.at_exit.pop()()


class Lane:
    def __init__(self, crew: Crew, done: queue.SimpleQueue[Any], size: int, awaited: bool) -> None:
        self._crew, self._done, self._size, self._awaited = crew, done, size, awaited
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        # How many tasks have been submitted whose results have not been handled.
        self.busy = 0

    def submit(self, work: Callable[[], _T], then: Callable[[_T], object] = lambda _: None) -> None:
        self.busy += 1
        if len(self._threads) < min(self.busy, self._size):
            thread = threading.Thread(target=self._serve, name="milepost-worker", daemon=True)
            with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
                thread.start()
                self._threads.append(thread)
        if self._threads:
            self._tasks.put((work, then))
        else:
            self._done.put(functools.partial(self._hand_back, then, work()))

    def close(self) -> None:
        _empty(self._tasks)
        self._tasks.put(None)

    def join(self) -> None:
        for thread in self._threads if self._awaited else ():
            thread.join()

    def _serve(self) -> None:
        while (task := self._tasks.get()) and not self._crew.is_over:
            try:
                self._done.put(functools.partial(self._hand_back, task[1], task[0]()))
            except BaseException as error:
                self._done.put(functools.partial(_raise, error))
            del task
        self._tasks.put(None)
        _empty(self._done)

    def _hand_back(self, then: Callable[[_T], object], result: _T) -> None:
        self.busy -= 1
        then(result)


def _raise(error: BaseException) -> None:
    raise error


def _empty(items: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            items.get_nowait()


def run(tasks: Sequence[_T], new_worker: Callable[[], Callable[[_T], None]], threads: int) -> None:
    """Do every task, or stop at the first error and raise it. With one thread, it is the calling one."""
    remaining, threads = iter(range(len(tasks))), min(threads, len(tasks))

    def work() -> None:
        worker = new_worker()
        for index in remaining:
            if crew.is_over:
                return
            worker(tasks[index])

    with Crew() as crew:
        lane = crew.lane(threads if threads > 1 else 0)
        for _ in range(threads):
            lane.submit(work)
        while lane.busy:
            crew.wait()
