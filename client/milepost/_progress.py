"""A progress bar for a long transfer on a terminal. A log gets nothing."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_QUIET_SECS = 1
_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call, from any thread, with each number of bytes done."""
    if not (sys.stderr and sys.stderr.isatty() and _one_at_a_time.acquire(blocking=False)):
        yield lambda _: None
        return
    try:
        bar = _new_bar()
        task, show_at = bar.add_task(label, total=total), time.monotonic() + _QUIET_SECS

        def advance(count: int) -> None:
            bar.advance(task, count)
            if time.monotonic() > show_at:
                bar.start()

        try:
            yield advance
        finally:
            show_at = float("inf")
            if bar.live.is_started:
                bar.stop()
    finally:
        _one_at_a_time.release()


def _new_bar() -> Any:
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
