"""Reads the store back, marks the chunks that are missing or damaged, and names the checkpoints hit."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.errors import IntegrityError
from milepost_core.protocol.fields import MAX_BATCH
from milepost_server.db import journal, tables
from milepost_server.db.catalog import health, projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects
from milepost_server.db.database import insert_new
from milepost_server.db.journal import Subject
from milepost_server.db.paging import batches, page
from milepost_server.journal import gaps
from milepost_server.journal import writer as mirror
from milepost_server.journal.pairing import STORE_IS_OLDER
from milepost_server.service import Service
from milepost_server.storage.store import in_parallel
from milepost_server.usecases.chunks import StoredChunks

_objects, _entries, _runs, _records = tables.objects.c, tables.entries.c, tables.runs.c, tables.records.c
_DECODERS = 4


@dataclass
class Scrubbed:
    chunks_checked: int = 0
    # The keys of the objects, and each checkpoint as `project/run@version`.
    missing: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    checkpoints_hit: list[str] = field(default_factory=list)
    records_rewritten: int = 0


def scrub(service: Service, only: str | None, quick: bool) -> Scrubbed:
    """With `quick`, it decodes only the objects that have the wrong size or were damaged before."""
    # With a store that has gone back in time, services stay shut until a newer record has been written.
    went_back = service.pairing.problem == STORE_IS_OLDER
    if only or not went_back:
        service.pairing.require()
    else:
        service.pairing.overrule()
    total = Scrubbed()
    wanted = [projects.find(service.database, only)] if only else projects.every(service.database)
    for project in wanted:
        gaps.fill(service, project)
        _scrub_chunks(service, project, quick, total)
        total.checkpoints_hit += health.damaged_checkpoints(service.database, project)
    if went_back:
        _outdate_strays(service)
    for project in wanted:
        _scrub_records(service, project, quick, total)
        if went_back:
            with service.database.locked(project.id) as sql:
                journal.note_project(sql, project.id)
    mirror.flush(service)
    return total


def _outdate_strays(service: Service) -> None:
    """An old copy of the store has records that were purged since."""
    listed = [
        (key, parsed)
        for key, _ in service.store.listing(journal.PREFIX)
        if (parsed := journal.parse_key(key))
    ]
    rows = [
        {"key": key, "subject": str(at), "number": n, "outdated_at": time.time()} for key, (at, n) in listed
    ]
    for batch in batches(rows):
        with service.database.write() as sql:
            sql.execute(insert_new(sql, tables.records), batch)


def _scrub_chunks(service: Service, project: ProjectKey, quick: bool, total: Scrubbed) -> None:
    chunks = StoredChunks(service, project)
    chosen = sa.select(tables.objects).where(_objects.project_id == project.id, _objects.chosen.is_not(None))
    for rows in _pages(service, chosen, _objects.digest):
        keys = [objects.key_of(project, row.digest, row.suffix) for row in rows]
        sizes = dict(zip(keys, service.store.sizes(keys), strict=True))
        doubtful = [
            row.digest
            for row, key in zip(rows, keys, strict=True)
            if not quick or row.damaged_at or sizes[key] != row.size
        ]
        in_parallel(chunks.inspect, doubtful, _DECODERS)
        # Read again, since one may have been collected or healed meanwhile.
        found = objects.locate(service.database, project, doubtful)
        for item in (found[digest] for digest in doubtful if digest in found):
            if item.base and not item.damaged and sizes.get(item.key, 0) is None:
                objects.set_damaged(service.database, project, item, True)  # its base has gone too
            elif not item.damaged or gaps.UNLISTED in item.key:
                continue
            (total.missing if sizes.get(item.key, 0) is None else total.damaged).append(item.key)
        total.chunks_checked += len(rows)


def _scrub_records(service: Service, project: ProjectKey, quick: bool, total: Scrubbed) -> None:
    current = sa.select(_records.key).where(
        _records.subject.startswith(f"{project.uid}-"),
        _records.outdated_at.is_(None),
        _records.body.is_(None),
    )
    for rows in _pages(service, current, _records.key):
        keys = [row.key for row in rows]
        sound = (
            service.store.sizes(keys) if quick else in_parallel(functools.partial(_is_sound, service), keys)
        )
        for key in (key for key, is_sound in zip(keys, sound, strict=True) if not is_sound):
            if parsed := journal.parse_key(key):
                with service.database.locked(project.id) as sql:
                    total.records_rewritten += _note_again(sql, project, parsed[0])


def _is_sound(service: Service, key: str) -> bool:
    with contextlib.suppress(IntegrityError):
        journal.unpack(service.store.get(key) or b"")
        return True
    return False


def _note_again(sql: sa.Connection, project: ProjectKey, subject: Subject) -> bool:
    run_id = sql.scalar(sa.select(_runs.id).filter_by(project_id=project.id, uid=subject.run))
    if not subject.run:
        journal.note_project(sql, project.id)
    elif run_id is None:
        return False
    elif subject.version:
        mine = sa.select(_entries.id).filter_by(run_id=run_id, version=subject.version)
        journal.note_entries(sql, run_id, sql.scalars(mine).all())
    else:
        journal.note_run(sql, run_id)
    return True


def _pages(service: Service, query: sa.Select[Any], key: sa.Column[Any]) -> Iterator[Sequence[Any]]:
    cursor = None
    while True:
        with service.database.read() as sql:
            rows, cursor = page(sql, query, key, cursor, MAX_BATCH)
        yield rows
        if cursor is None:
            return
