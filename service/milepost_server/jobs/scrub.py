"""Reads the store back, marks the chunks that are missing or damaged, and names the checkpoints hit."""

import contextlib
import functools
from dataclasses import dataclass, field

from milepost_core.format import journal
from milepost_core.format.chunk import FORMATS
from milepost_core.protocol.errors import IntegrityError
from milepost_server.db.catalog import health, projects
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects
from milepost_server.db.journal import gaps, index, notes
from milepost_server.journal import inventory, telemetry, writer
from milepost_server.journal.pairing import STORE_IS_OLDER
from milepost_server.service import Service
from milepost_server.storage.store import in_parallel
from milepost_server.usecases.chunks import StoredChunks

_DECODERS = 4


@dataclass
class Scrubbed:
    chunks_checked: int = 0
    # The keys of the objects, and each checkpoint as `project/run@version`.
    missing: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    too_new: list[str] = field(default_factory=list)
    checkpoints_hit: list[str] = field(default_factory=list)
    records_rewritten: int = 0


def scrub(service: Service, only: str | None, quick: bool) -> Scrubbed:
    """With `quick`, it decodes only the objects that have the wrong size or were damaged before."""
    # After a restore of the store, services stay shut until a newer journal entry has been written.
    went_back = service.pairing.problem == STORE_IS_OLDER
    if only or not went_back:
        service.pairing.require()
    else:
        service.pairing.overrule()
    total = Scrubbed()
    wanted = [projects.find(service.database, only)] if only else projects.every(service.database)
    for project in wanted:
        inventory.fill_gaps(service, project)
        _scrub_chunks(service, project, quick, total)
        total.checkpoints_hit += health.damaged_checkpoints(service.database, project)
    if went_back:
        _outdate_strays(service)
    for project in wanted:
        _scrub_journal(service, project, quick, total)
        telemetry.scrub(service, project, quick)
        if went_back:
            with service.database.exclusive(project.id) as sql:
                notes.note_project(sql, project.id)
    writer.flush(service)
    return total


def _outdate_strays(service: Service) -> None:
    """An old copy of the store has journal entries that were purged since."""
    keys = [key for key, _ in service.store.listing(journal.PREFIX)]
    with service.database.write() as sql:
        index.learn(sql, [(key, *parsed, True) for key in keys if (parsed := journal.parse_key(key))])


def _scrub_chunks(service: Service, project: ProjectKey, quick: bool, total: Scrubbed) -> None:
    chunks = StoredChunks(service, project)
    for rows in objects.every_chosen(service.database, project):
        keys = [objects.key_of(project, row.digest, row.suffix) for row in rows]
        sizes = dict(zip(keys, service.store.sizes(keys), strict=True))
        doubtful = [
            row.digest
            for row, key in zip(rows, keys, strict=True)
            if not quick or row.damaged_at or row.format not in FORMATS or sizes[key] != row.size
        ]
        in_parallel(chunks.inspect, doubtful, _DECODERS)
        # Read again, since one may have been collected or healed meanwhile.
        found = objects.locate(service.database, project, doubtful)
        for item in (found[digest] for digest in doubtful if digest in found):
            is_gone = sizes.get(item.key, 0) is None
            if item.base and not item.damaged and is_gone:  # its base has gone too
                objects.note_state(service.database, project, item, True, item.format)
                total.missing.append(item.key)
            elif item.damaged and gaps.UNLISTED not in item.key:
                (total.missing if is_gone else total.damaged).append(item.key)
            elif not item.damaged and item.format not in FORMATS:
                total.too_new.append(item.key)
        total.chunks_checked += len(rows)


def _scrub_journal(service: Service, project: ProjectKey, quick: bool, total: Scrubbed) -> None:
    for keys in index.current(service.database, project):
        sound = (
            service.store.sizes(keys) if quick else in_parallel(functools.partial(_is_sound, service), keys)
        )
        for key in (key for key, is_sound in zip(keys, sound, strict=True) if not is_sound):
            if parsed := journal.parse_key(key):
                with service.database.exclusive(project.id) as sql:
                    total.records_rewritten += notes.note_again(sql, project.id, parsed[0])


def _is_sound(service: Service, key: str) -> bool:
    with contextlib.suppress(IntegrityError):
        journal.unpack(service.store.get(key) or b"")
        return True
    return False
