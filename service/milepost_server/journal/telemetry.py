"""Copies telemetry to the store, and back from it in a recovery."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Set

from milepost_core.format import segments
from milepost_core.format.segments import Segment
from milepost_core.protocol.errors import IntegrityError
from milepost_core.protocol.retry import repeating
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.paging import batches
from milepost_server.db.telemetry import copies
from milepost_server.journal import writer
from milepost_server.service import Service
from milepost_server.storage.store import in_parallel

_RUNS_AT_A_TIME = 8
# A run with a long backlog gives way to the others after this long, and goes on from its cursor next time.
_SECS_A_RUN = 15
_cursors: dict[int, copies.Cursor] = {}


def copy(service: Service) -> None:
    """Any number of replicas may do this at once. At worst, the same points are copied twice."""
    service.pairing.require()
    writer.flush(service)  # first, so that the store knows the runs and attempts that the points belong to
    in_parallel(functools.partial(_copy_run, service), copies.runs_behind(service.database), _RUNS_AT_A_TIME)


def purge(service: Service) -> None:
    """Delete the segments that were merged, that were never finished, or whose run has been deleted."""
    while keys := copies.ripe(service.database):
        copies.forget(service.database, service.store.delete(keys))


def scrub(service: Service, project: ProjectKey, quick: bool) -> None:
    for rows in copies.current(service.database, project):
        keys = [row.key for row in rows]
        is_sound = (
            service.store.sizes(keys) if quick else in_parallel(lambda key: bool(_read(service, key)), keys)
        )
        for run_id in {row.run_id for row, sound in zip(rows, is_sound, strict=True) if not sound}:
            copies.copy_again(service.database, run_id)


def restore(service: Service, deleted: Set[tuple[str, str]]) -> tuple[int, list[str]]:
    """Add the segments that the database does not know. Returns how many, and the keys of the damaged."""
    run_ids, by_run, rows, damaged = copies.run_ids(service.database), defaultdict(list), [], []
    known = copies.known_keys(service.database)
    listed = sorted(service.store.listing(segments.PREFIX))
    known |= copies.known_keys(service.database)  # a running service may add and delete some meanwhile
    for key, size in listed:
        if key not in known and (parsed := segments.parse_key(key)):
            row = {"key": key, "number": parsed[2], "size": size, "run_id": run_ids.get(parsed[:2], 0)}
            if parsed[:2] in run_ids:
                by_run[run_ids[parsed[:2]]].append(key)
                rows.append(row | {"delete_after": None})
            elif parsed[:2] in deleted:
                rows.append(row | {"delete_after": time.time()})
    for run_id, keys in by_run.items():
        for batch in batches(keys, 16):
            found = in_parallel(functools.partial(_read, service), batch)
            damaged += [key for key, contents in zip(batch, found, strict=True) if contents is None]
            copies.restore(service.database, run_id, Segment.joined(filter(None, found)))
    copies.learn(service.database, rows)
    return len(rows), damaged


def _copy_run(service: Service, run_id: int) -> None:
    """One sweep over its blocks, since those of a busy run change again as soon as they are copied."""
    cursor, deadline = _cursors.pop(run_id, copies.START), time.monotonic() + _SECS_A_RUN
    while draft := copies.draft(service.database, run_id, cursor):
        _write(service, draft, draft.contents())
        cursor = next(((row.series, row.attempt, row.first_step) for row in draft.blocks[-1:]), cursor)
        if not draft.is_full:
            break
        if time.monotonic() > deadline:
            _cursors[run_id] = cursor
            break
    if merger := copies.draft_merger(service.database, run_id):
        parts = in_parallel(functools.partial(_read, service), merger.replaces)
        if all(parts):
            _write(service, merger, Segment.joined(filter(None, parts)))
        else:
            copies.copy_again(service.database, run_id)


def _write(service: Service, draft: copies.Draft, contents: Segment) -> None:
    service.store.put(draft.key, data := contents.pack())
    copies.mark_written(service.database, draft, len(data))


def _read(service: Service, key: str) -> Segment | None:
    with contextlib.suppress(IntegrityError):
        return repeating(lambda: Segment.unpack(service.store.get(key) or b""), IntegrityError)
    return None
