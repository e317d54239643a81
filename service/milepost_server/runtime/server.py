"""One process that answers requests, and collects now and then."""

import logging
import signal
import socket

import uvicorn

from milepost_server.api.app import create_app
from milepost_server.jobs import background
from milepost_server.runtime.connections import Connection
from milepost_server.runtime.requests import Observed
from milepost_server.service import Service

BACKLOG = 2048
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_DRAIN_SECS = 20
_log = logging.getLogger(__name__)


def run(service: Service, admin_token: str, listener: socket.socket) -> None:
    """Serve until a signal, and then until the requests in flight are answered."""
    config = uvicorn.Config(
        Observed(create_app(service, admin_token)),
        http=Connection,
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        log_config=None,
        access_log=False,  # it would hold the folder store's signed URLs
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_DRAIN_SECS,
    )
    server = uvicorn.Server(config)
    for number in STOP_SIGNALS:
        # Uvicorn raises the signal again as it returns, which must not skip what is left to close.
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    if service.pairing.problem:
        _log.error("answering 503, and deleting nothing: %s", service.pairing.problem)
    with background.collecting(service):
        server.run([listener])
