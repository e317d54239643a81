"""Writes the queued journal entries to the store, and deletes the outdated ones."""

import contextlib
import threading

from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server.db.journal import index
from milepost_server.service import Service
from milepost_server.storage.store import in_parallel

_WAIT_SECS = 0.5
_writers = threading.Semaphore(4)


def flush(service: Service, run_id: int | None = None) -> None:
    """Write what waits: of one run and of the projects, or else everything. Call it before acknowledging."""
    while rows := index.waiting(service.database, run_id):
        in_parallel(lambda row: service.store.put(row.key, row.body), rows)
        index.mark_written(service.database, rows)
        if len(rows) < index.AT_A_TIME:
            return


def try_flush(service: Service, run_id: int) -> None:
    """For a job's start and end, which must work while the store is down or silent.

    It waits only a moment. What is still unwritten then goes with the next commit, or the next copying.
    """

    def write() -> None:
        try:
            with contextlib.suppress(ServiceUnavailable):
                flush(service, run_id)
        finally:
            _writers.release()

    if _writers.acquire(blocking=False):
        (thread := threading.Thread(target=write, name="journal", daemon=True)).start()
        thread.join(_WAIT_SECS)


def purge(service: Service) -> bool:
    """Delete some outdated entries, once their successors are written. True if there may be more."""
    gone = service.store.delete(keys) if (keys := index.outdated(service.database)) else []
    if gone:
        index.forget(service.database, gone)
    return bool(gone)
