"""Runs collection now and then while the service is up."""

import logging
import threading
import time

from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server import metrics
from milepost_server.jobs.collect import collect
from milepost_server.service import Service

_log = logging.getLogger(__name__)


def start(service: Service) -> None:
    """The thread ends with the process, since collection may be killed at any moment."""
    if service.settings.gc_interval_secs:
        threading.Thread(target=_keep_collecting, args=[service], name="collector", daemon=True).start()


def _keep_collecting(service: Service) -> None:
    while True:
        time.sleep(service.settings.gc_interval_secs)
        try:
            metrics.collections.inc()
            with metrics.failed_collections.count_exceptions():
                done = collect(service)
            metrics.collected_objects.inc(done.objects_deleted)
            metrics.collected_bytes.inc(done.bytes_freed)
            if done.objects_deleted:
                _log.info("collected %d objects, %d bytes", done.objects_deleted, done.bytes_freed)
        except ServiceUnavailable as error:
            _log.warning("collection must wait: %s", error)
        except Exception:
            _log.exception("collection failed")
