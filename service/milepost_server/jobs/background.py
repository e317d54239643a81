"""Runs collection now and then while the service is up."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server import metrics
from milepost_server.jobs.collect import collect
from milepost_server.service import Service

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def collecting(service: Service) -> Iterator[None]:
    stop = threading.Event()
    interval = service.settings.gc_interval_secs

    def loop() -> None:
        while interval and not stop.wait(interval):
            try:
                metrics.collections.inc()
                with metrics.failed_collections.count_exceptions():
                    done = collect(service, stop.is_set)
                metrics.collected_objects.inc(done.objects_deleted)
                metrics.collected_bytes.inc(done.bytes_freed)
                if done.objects_deleted:
                    _log.info("collected %d objects, %d bytes", done.objects_deleted, done.bytes_freed)
            except ServiceUnavailable as error:
                _log.warning("collection must wait: %s", error)
            except Exception:
                _log.exception("collection failed")

    thread = threading.Thread(target=loop, name="collector", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(timeout=5)
