"""Several processes on one socket. Each is a replica; all that they share here is their metrics."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from multiprocessing.process import BaseProcess

from milepost_core.protocol.errors import RecorderError
from milepost_server import metrics
from milepost_server.runtime import logs, server
from milepost_server.service import assemble
from milepost_server.settings import Settings

_PAUSE_SECS = 0.5
_log = logging.getLogger(__name__)


def supervise(count: int, settings: Settings, admin_token: str, listener: socket.socket) -> None:
    """Keep that many running until a signal, and then wait while they finish their requests."""
    signals: list[int] = []
    for number in server.STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))

    def start() -> BaseProcess:
        # Not a fork: this process has threads, and has imported the metrics as those of one process.
        worker = multiprocessing.get_context("spawn").Process(
            target=_work, args=(settings, admin_token, listener)
        )
        worker.start()
        return worker

    with tempfile.TemporaryDirectory(prefix="milepost-metrics-") as folder:
        os.environ[metrics.SHARED_FOLDER] = folder
        workers: list[BaseProcess] = []
        try:
            while not signals:
                for ended in [worker for worker in workers if not worker.is_alive()]:
                    _log.error("worker %d ended with %d; starting another", ended.pid, ended.exitcode)
                    workers.remove(ended)
                while len(workers) < count:
                    workers.append(start())
                time.sleep(_PAUSE_SECS)
        finally:
            listener.close()
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.join()


def _work(settings: Settings, admin_token: str, listener: socket.socket) -> None:
    logs.configure(settings, admin_token)
    threading.Thread(target=_stop_with_parent, name="lifeline", daemon=True).start()
    try:
        with listener, assemble(settings) as service:
            server.run(service, admin_token, listener)
    except RecorderError as error:
        _log.error("a worker cannot start: %s", error)
        sys.exit(1)


def _stop_with_parent() -> None:
    """The workers of a service that was killed would otherwise keep its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
