"""The processes that answer requests on one socket. Each is a replica, and collects now and then."""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from uvicorn.supervisors import Multiprocess

from milepost_core.protocol.errors import RecorderError
from milepost_server import metrics
from milepost_server.api.app import create_app
from milepost_server.jobs import background
from milepost_server.memory import Budget
from milepost_server.runtime import logs
from milepost_server.runtime.connections import Connection
from milepost_server.runtime.requests import Observed
from milepost_server.service import Service, assemble
from milepost_server.settings import Settings

BACKLOG = 2048

_DRAIN_SECS = 20
# What a worker keeps open until it exits.
_for_life = contextlib.ExitStack()
_log = logging.getLogger(__name__)


def run(service: Service, admin_token: str, listener: socket.socket) -> None:
    """Serve in this process until a signal, and then until the requests in flight are answered."""
    server = uvicorn.Server(_config(lambda: _application(service, admin_token), service.settings, 1))
    for number in (signal.SIGINT, signal.SIGTERM):
        # Uvicorn raises the signal again as it returns, which must not skip what is left to close.
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    server.run([listener])


def supervise(count: int, settings: Settings, admin_token: str, listener: socket.socket) -> None:
    """As `run`, in several workers. Uvicorn replaces one that dies."""
    logging.getLogger("uvicorn.error").setLevel(logging.INFO)  # the level at which it reports that
    with tempfile.TemporaryDirectory(prefix="milepost-metrics-") as folder:
        os.environ[metrics.SHARED_FOLDER] = folder
        _Supervisor(
            _config(functools.partial(_worker, settings, admin_token), settings, count), [listener]
        ).run()


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        for worker in self.processes:
            # While this process holds a worker's end of the pipe, a worker that dies during a health
            # check looks busy, and is replaced only when the check times out.
            worker.child_conn.close()
        super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        self.sockets[0].close()  # so that new connections are refused while the workers finish
        super().terminate_all()


def _config(factory: Callable[[], Observed], settings: Settings, workers: int) -> uvicorn.Config:
    return uvicorn.Config(
        factory,
        factory=True,
        workers=workers,
        http=Connection,
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        log_config=None,
        access_log=False,  # it would hold the folder store's signed URLs
        timeout_keep_alive=settings.idle_secs,
        timeout_graceful_shutdown=_DRAIN_SECS,
        timeout_worker_healthcheck=120,  # a worker that is only busy must not be killed
    )


def _application(service: Service, admin_token: str) -> Observed:
    if service.pairing.problem:
        _log.error("answering 503, and deleting nothing: %s", service.pairing.problem)
    background.start(service)
    app = create_app(service, admin_token)
    for number in (signal.SIGINT, signal.SIGTERM):
        _call_first(number, app.state.waiting.stop)
    service.database.back_at = time.time()
    gc.freeze()  # or each full collection would go through all that the imports made
    return Observed(app, Budget(service.settings.memory_bytes))


def _call_first(number: signal.Signals, action: Callable[[], None]) -> None:
    """Uvicorn has set its handlers by now. It would tell the application only after the last request."""
    handler = signal.getsignal(number)
    assert callable(handler)

    def handle(number: int, frame: FrameType | None) -> None:
        action()
        handler(number, frame)

    signal.signal(number, handle)


def _worker(settings: Settings, admin_token: str) -> Observed:
    logs.configure(settings, admin_token)
    threading.Thread(target=_stop_with_parent, name="lifeline", daemon=True).start()
    try:
        return _application(_for_life.enter_context(assemble(settings)), admin_token)
    except RecorderError as error:
        _log.error("a worker cannot start: %s", error)
        sys.exit(1)


def _stop_with_parent() -> None:
    """The workers of a service that was killed would otherwise keep its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
