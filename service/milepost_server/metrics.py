"""Prometheus metrics. Anyone may read them, so no label holds a name that a user chose."""

import contextlib
import os
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server.db.summaries import stats
from milepost_server.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# If this names a folder when the library is imported, each worker counts in files there.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"

disable_created_metrics()  # type: ignore[no-untyped-call]
_OWN = CollectorRegistry()


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, labels, "milepost", registry=_OWN)


requests = _counter("requests", "Requests answered.", "method", "route", "status")
request_seconds = Histogram(
    "milepost_request_duration_seconds",
    "From a request's headers to the end of its answer.",
    ("method", "route"),
    registry=_OWN,
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
collections = _counter("collections", "Rounds of collection.")
failed_collections = _counter("failed_collections", "Rounds of collection that did not finish.")
collected_objects = _counter("collected_objects", "Objects that collection deleted.")
collected_bytes = _counter("collected_bytes", "Bytes that collection freed.")
_commits = _counter("commits", "Checkpoints committed.")
_full_bytes = _counter("committed_full_bytes", "The raw size of the checkpoints committed.")
_stored_bytes = _counter("committed_stored_bytes", "What they added to the store.")

_GAUGES = {
    "used_bytes": "What all projects hold in the store.",
    "damaged_chunks": "Chunks known to be missing or damaged.",
    "objects_awaiting_deletion": "Objects that collection has marked.",
    "diverged_runs": "Runs whose history has diverged.",
    "lost_runs": "Runs whose job has fallen silent.",
}


def count_commit(entry: Entry, asked_at: float) -> None:
    """An entry that is older than the request is the answer to a repeat."""
    if entry.created_at >= asked_at:
        _commits.inc()
        _full_bytes.inc(entry.full_bytes)
        _stored_bytes.inc(entry.stored_bytes)


def render(service: Service) -> bytes:
    return generate_latest(_Everything(service))


class _Everything(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        counted = MultiProcessCollector(None) if SHARED_FOLDER in os.environ else _OWN  # type: ignore[no-untyped-call]
        yield from counted.collect()
        values = {}
        with contextlib.suppress(ServiceUnavailable):
            database, lease_secs = self._service.database, self._service.settings.lease_secs
            values = stats.of_service(database) | stats.troubled_runs(database, lease_secs)
        for name, value in values.items():
            yield GaugeMetricFamily(f"milepost_{name}", _GAUGES[name], value)
        yield GaugeMetricFamily("milepost_database_up", "Whether the database answers.", bool(values))
        with contextlib.suppress(ServiceUnavailable):
            self._service.pairing.require()
        yield GaugeMetricFamily(
            "milepost_needs_recovery",
            "Whether the database and the store do not belong together.",
            self._service.pairing.problem is not None,
        )
