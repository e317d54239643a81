"""Collection: frees what no entry, difference, open upload or running load needs.

Any number of collectors may run at once, and be killed at any moment.
"""

import contextlib
from dataclasses import dataclass

from milepost_core.protocol.errors import RunNotFound, ServiceUnavailable
from milepost_server.db import webhooks
from milepost_server.db.catalog import holders, retention
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import collection
from milepost_server.db.database import PROJECT
from milepost_server.db.journal import notes
from milepost_server.db.summaries import stats
from milepost_server.journal import telemetry, writer
from milepost_server.service import Service
from milepost_server.usecases import joining


@dataclass
class Collected:
    entries_deleted: int = 0
    objects_deleted: int = 0
    bytes_freed: int = 0
    # A versioned bucket keeps these until a lifecycle rule of its own removes them.
    bytes_left_as_versions: int = 0
    # Marked, but their URLs or the grace have yet to expire.
    objects_waiting: int = 0


def collect(service: Service) -> Collected:
    database, total = service.database, Collected()
    service.pairing.check()
    service.pairing.require()
    writer.flush(service)
    holders.settle_contested(database, service.settings.lease_secs)
    failures = []
    for project in collection.with_work(database):
        try:
            _collect_project(service, project, total)
        except ServiceUnavailable as error:  # one stuck project must not hold up the others
            failures.append(error)
    if failures:
        raise failures[0]
    writer.flush(service)
    while writer.purge(service):
        pass
    telemetry.purge(service)
    service.store.tidy()
    webhooks.forget_old_failures(database)
    total.objects_waiting = stats.of_service(database)["objects_awaiting_deletion"]
    return total


def _collect_project(service: Service, project: ProjectKey, total: Collected) -> None:
    with contextlib.suppress(RunNotFound):
        joining.settle_silent(service, project)
    for run in retention.due(service.database, project):
        with contextlib.suppress(RunNotFound):
            total.entries_deleted += retention.enforce(service.database, run)
    collection.mark(service.database, project, service.settings.gc_grace_secs)
    while _sweep(service, project, total):
        pass


def _sweep(service: Service, project: ProjectKey, total: Collected) -> bool:
    """Delete condemned objects from the store, and only then forget their keys."""
    if not (ids := collection.ripe(service.database, project)):
        return False
    # The store hears of it first: a database restored to before now would count on these objects.
    with service.database.shared(project.id, PROJECT) as sql:
        notes.note_project(sql, project.id)
    writer.flush(service)
    gone = [ids[key] for key in service.store.delete(list(ids))]
    sizes = collection.forget(service.database, gone)
    total.objects_deleted += len(sizes)
    if service.store.keeps_versions:
        total.bytes_left_as_versions += sum(sizes)
    else:
        total.bytes_freed += sum(sizes)
    return bool(gone)
