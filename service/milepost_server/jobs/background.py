"""What the service does now and then while it is up. All of it may be killed at any moment."""

import logging
import threading
import time
from collections.abc import Callable

from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server import metrics
from milepost_server.db.catalog import alerts, holders, runs
from milepost_server.db.search import summaries, terms
from milepost_server.jobs.collect import collect
from milepost_server.jobs.webhooks import dispatch
from milepost_server.journal import telemetry
from milepost_server.service import Service

_FINISH_SECS, _WATCH_SECS, _DISPATCH_SECS = 5, 5, 0.5
_log = logging.getLogger(__name__)


def start(service: Service) -> None:
    settings = service.settings
    _replenish(service)
    _every(settings.gc_interval_secs, "collection", _collect, service)
    _every(settings.telemetry_copy_secs, "copying telemetry", telemetry.copy, service)
    _every(min(_WATCH_SECS, settings.lease_secs), "watching runs", _watch, service)
    _every(_WATCH_SECS, "indexing runs", _index, service)
    # With no hosts, it only finds that it may not call those of an earlier setting.
    _every(_DISPATCH_SECS if settings.webhook_hosts else 60, "sending to webhooks", dispatch, service)
    _every(60, "keeping disk in reserve", _replenish, service)


def finish(service: Service) -> None:
    """Copy the last of the telemetry, unless the store makes that slow."""
    thread = threading.Thread(target=_try, args=["copying telemetry", telemetry.copy, service], daemon=True)
    thread.start()
    thread.join(_FINISH_SECS)


def _every(secs: float, what: str, work: Callable[[Service], None], service: Service) -> None:
    def loop() -> None:
        while True:
            time.sleep(secs)
            _try(what, work, service)

    if secs:
        threading.Thread(target=loop, name=what, daemon=True).start()


def _try(what: str, work: Callable[[Service], None], service: Service) -> None:
    try:
        work(service)
    except ServiceUnavailable as error:
        _log.warning("%s must wait: %s", what, error)
    except Exception:
        _log.exception("%s failed", what)


def _collect(service: Service) -> None:
    metrics.collections.inc()
    with metrics.failed_collections.count_exceptions():
        done = collect(service)
    metrics.collected_objects.inc(done.objects_deleted)
    metrics.collected_bytes.inc(done.bytes_freed)
    if done.objects_deleted:
        _log.info("collected %d objects, %d bytes", done.objects_deleted, done.bytes_freed)
    if done.bytes_left_as_versions:
        _log.info("the bucket keeps %d bytes as old versions", done.bytes_left_as_versions)


def _watch(service: Service) -> None:
    service.pairing.require()
    # After the service's own outage, jobs first get time to be heard again.
    if time.time() >= service.database.back_at + runs.RECONNECT_SECS:
        holders.settle_contested(service.database, service.settings.lease_secs)
        alerts.find_lost(service.database, service.settings.lease_secs)
    alerts.judge(service.database)


def _index(service: Service) -> None:
    service.pairing.require()
    terms.catch_up(service.database)
    summaries.catch_up_ended(service.database)


def _replenish(service: Service) -> None:
    for disk in service.disks:
        disk.replenish()
