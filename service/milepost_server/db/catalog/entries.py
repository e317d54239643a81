"""Finding, listing, adding, updating, tagging and deleting entries."""

import dataclasses
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Mode, Page, Selector
from milepost_core.protocol.errors import CheckpointNotFound, InvalidRequest, TooLarge
from milepost_core.protocol.fields import MAX_DOCUMENT_BYTES, MAX_METRICS, MAX_TAGS
from milepost_core.protocol.following import EntryChange
from milepost_core.protocol.guards import Guards
from milepost_server.db import audit
from milepost_server.db.catalog import health, runs, scores
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import objects, uploads
from milepost_server.db.database import Database, insert_new
from milepost_server.db.journal import notes
from milepost_server.db.paging import page
from milepost_server.db.search import staleness
from milepost_server.db.tables import entries, tags
from milepost_server.db.tables import uploads as uploads_table

_INSERT = sa.insert(entries).returning(entries)
_TAGS = sa.select(tags.c.entry_id, tags.c.tag).where(tags.c.entry_id.in_(sa.bindparam("ids", expanding=True)))


def find(sql: sa.Connection, run: RunKey, selector: Selector) -> Any:
    """The row of the one entry that a selector picks."""
    return _pick(sql, run, selector)[0]


def _pick(sql: sa.Connection, run: RunKey, selector: Selector) -> tuple[Any, dict[str, float]]:
    """That row, and the value by which it is the best, if that was asked for."""
    query, sought = _matching(sql, run, selector), _wording(selector)
    first: Callable[[sa.Select[Any]], tuple[Any, dict[str, float]] | None] = functools.partial(_newest, sql)
    if selector.best:
        metric, mode = _ranking(sql, run, selector)
        first = functools.partial(scores.best, sql, run, metric, mode, scores.logged(sql, [run.id], metric))
        sought += [f"a value for {metric}"]
    if found := first(query.where(*_in_history(selector))):
        return found
    superseded = first(query)
    # A program that loads by a tag must keep working after a rewind.
    if superseded and selector.tag is not None:
        return superseded

    runs.row(sql, run)
    if sql.scalar(sa.select(entries.c.id).filter_by(run_id=run.id, superseded_at=None).limit(1)) is None:
        missing = CheckpointNotFound(f"{run} has no checkpoint yet", "no_checkpoint_yet")
    else:
        missing = CheckpointNotFound(f"{run} has no checkpoint with {' and '.join(sought)}")
    if superseded:
        hint = f"version {superseded[0].version} matches, but is superseded: ask for it by its version"
        missing = CheckpointNotFound(f"{missing}; {hint}", missing.code)
    raise missing


def get(database: Database, run: RunKey, selector: Selector) -> tuple[Entry, str]:
    """An entry and the digest of its manifest."""
    with database.read() as sql:
        return describe_one(sql, run, selector)


def describe_one(sql: sa.Connection, run: RunKey, selector: Selector) -> tuple[Entry, str]:
    found, ranked_by = _pick(sql, run, selector)
    (entry,) = describe(sql, run, [found])
    return dataclasses.replace(entry, metrics=entry.metrics | ranked_by), found.manifest


def listing(
    database: Database,
    run: RunKey,
    selector: Selector,
    cursor: int | None,
    limit: int,
    newest_first: bool,
    around: str | None = None,
) -> Page[Entry]:
    with database.read() as sql:
        return page_of(sql, run, selector, cursor, limit, newest_first, around)


def page_of(
    sql: sa.Connection,
    run: RunKey,
    selector: Selector,
    cursor: int | None,
    limit: int,
    newest_first: bool = False,
    around: str | None = None,
) -> Page[Entry]:
    query = _matching(sql, run, selector).where(*_in_history(selector))
    if around is not None:
        # Not LIKE, which ignores case on SQLite.
        is_below = sa.func.substr(entries.c.name, 1, len(around) + 1) == f"{around}/"
        above = [around[:at] for at, character in enumerate(f"{around}/") if character == "/"]
        query = query.where(is_below | entries.c.name.in_(above))
    bulky = (entries.c.metadata, entries.c.metrics)
    rows, following = page(sql, query, entries.c.version, cursor, limit, newest_first, bulky)
    return Page(describe(sql, run, rows), following)


def describe(sql: sa.Connection, run: RunKey, rows: Sequence[Any]) -> list[Entry]:
    tags_of = defaultdict(list)
    for entry_id, name in sql.execute(_TAGS, {"ids": [row.id for row in rows]}):
        tags_of[entry_id].append(name)
    damaged = objects.damaged_entries(sql, run.project)
    return [as_entry(run, row, tags_of[row.id], row.id in damaged) for row in rows]


def as_entry(run: RunKey, row: Any, names: Collection[str], damaged: bool = False) -> Entry:
    return Entry(
        version=row.version,
        run=str(run),
        kind=row.kind,
        timestamp_secs=row.timestamp_secs,
        full_bytes=row.full_bytes,
        tags=sorted(names),
        delta_from=row.delta_from,
        name=row.name,
        step=row.step,
        metrics=scores.of_entry(row),
        metadata=row.metadata,
        attempt=row.attempt,
        stored_bytes=row.stored_bytes,
        num_tensors=row.num_tensors,
        has_nan=row.has_nan,
        damaged=damaged,
        superseded=row.superseded_at is not None,
        created_at=row.created_at,
        created_by=row.created_by,
    )


def insert(sql: sa.Connection, run: RunKey, values: Mapping[str, Any]) -> Any:
    """An entry with its scores. Returns its row."""
    row = sql.execute(_INSERT, {"run_id": run.id, **values}).one()
    scores.insert(sql, row)
    staleness.touch_all(sql, run.id)
    staleness.touch(sql, run.project.id, run.id, row.metrics)
    return row


def rewrite(sql: sa.Connection, entry_id: int, values: Mapping[str, Any]) -> Any:
    """Change an entry, and its scores with it. Returns its row."""
    row = sql.execute(sa.update(entries).filter_by(id=entry_id).values(values).returning(entries)).one()
    scores.reindex(sql, row)
    return row


def update(database: Database, run: RunKey, selector: Selector, wanted: EntryChange) -> tuple[Entry, bool]:
    """Merge into an entry. Returns it, and whether retention is now due."""
    with database.shared(run.project.id, run.name) as sql:
        runs.row(sql, run, lock=True)
        found = find(sql, run, selector)
        metrics, metadata = found.metrics | wanted.metrics, found.metadata | wanted.metadata
        if len(metrics) > MAX_METRICS:
            raise TooLarge(
                f"{run}@{found.version} would have {len(metrics):,} metrics, and may have {MAX_METRICS:,}"
            )
        if len(wire.dumps(metadata)) > MAX_DOCUMENT_BYTES:
            raise TooLarge(f"the metadata of {run}@{found.version} would be over 1 MiB as JSON")
        row = rewrite(sql, found.id, {"metrics": metrics, "metadata": metadata})
        staleness.touch(sql, run.project.id, run.id, wanted.metrics)
        scores.note_late(sql, run, metrics.keys() - found.metrics.keys())
        notes.note_entries(sql, run.id, [row.id])
        rules = runs.retention_of(runs.row(sql, run))
        if is_due := bool(rules.keep_best) and rules.metric in wanted.metrics:
            runs.update(sql, run, retention_due_at=time.time())
        return describe(sql, run, [row])[0], is_due


def add_tags(sql: sa.Connection, run: RunKey, entry_id: int, names: Collection[str]) -> None:
    if names:
        sql.execute(
            insert_new(sql, tags), [{"entry_id": entry_id, "run_id": run.id, "tag": n} for n in names]
        )


def take_tag_off(sql: sa.Connection, run: RunKey, name: str, **which: int) -> Sequence[int]:
    """Returns the ids of the entries that had it."""
    taken = sa.delete(tags).filter_by(run_id=run.id, tag=name, **which).returning(tags.c.entry_id)
    ids = sql.scalars(taken).all()
    runs.update(sql, run, retention_due_at=time.time())
    return ids


def tag(database: Database, run: RunKey, version: int, name: str, move: bool) -> Entry:
    with database.shared(run.project.id, run.name) as sql:
        found = find(sql, run, Selector(version=version))
        changed = {found.id}
        if move:
            changed.update(take_tag_off(sql, run, name))
        add_tags(sql, run, found.id, [name])
        (entry,) = describe(sql, run, [found])
        if len(entry.tags) > MAX_TAGS:
            raise TooLarge(f"{run}@{version} has {MAX_TAGS} tags, which is all that it may have")
        notes.note_entries(sql, run.id, changed)
        return entry


def untag(database: Database, run: RunKey, version: int, name: str) -> Entry:
    with database.shared(run.project.id, run.name) as sql:
        found = find(sql, run, Selector(version=version))
        take_tag_off(sql, run, name, entry_id=found.id)
        notes.note_entries(sql, run.id, [found.id])
        return describe(sql, run, [found])[0]


def guards(database: Database, run: RunKey, selector: Selector) -> Guards:
    with database.read() as sql:
        return guards_of(sql, run, find(sql, run, selector))


def delete(database: Database, run: RunKey, selector: Selector, force: bool) -> None:
    with database.shared(run.project.id, run.name) as sql:
        runs.row(sql, run, lock=True)
        found = find(sql, run, selector)
        guards_of(sql, run, found).check(name := f"{run}@{found.version}", force)
        audit.record(sql, run.project, "checkpoint.deleted", name, step=found.step, force=force)
        remove(sql, run.id, [found.id])


def guards_of(sql: sa.Connection, run: RunKey, row: Any) -> Guards:
    forks = sorted(runs.waiting_forks(sql, run).get(row.version, []))
    return Guards(describe(sql, run, [row])[0].tags, forks, runs.alias_names(sql, entries.c.id == row.id))


def remove(sql: sa.Connection, run_id: int, ids: Collection[int]) -> None:
    """Delete entries. Their chunks stay for as long as anything else needs them."""
    if ids:
        staleness.touch_all(sql, run_id)
        notes.note_removal(sql, run_id, erase(sql, ids))


def erase(sql: sa.Connection, ids: Collection[int]) -> Sequence[int]:
    """As `remove`, but with no journal entry. Returns their versions."""
    uploads.release(sql, uploads_table.c.entry_id.in_(ids))
    return sql.scalars(sa.delete(entries).where(entries.c.id.in_(ids)).returning(entries.c.version)).all()


def _newest(sql: sa.Connection, query: sa.Select[Any]) -> tuple[Any, dict[str, float]] | None:
    row = sql.execute(query.order_by(entries.c.version.desc()).limit(1)).first()
    return None if row is None else (row, {})


def _ranking(sql: sa.Connection, run: RunKey, selector: Selector) -> tuple[str, Mode]:
    retention = runs.retention_of(runs.row(sql, run))
    if (metric := selector.metric or retention.metric) is None:
        raise InvalidRequest(f"{run} has no retention metric, so say which is best: a metric, and min or max")
    if (mode := selector.mode or (retention.mode if metric == retention.metric else None)) is None:
        raise InvalidRequest(f"say whether the best {metric} is the min or the max")
    return metric, mode


def _matching(sql: sa.Connection, run: RunKey, selector: Selector) -> sa.Select[Any]:
    exact = {"version": selector.version, "name": selector.name, "step": selector.step}
    query = sa.select(entries).filter_by(run_id=run.id, **{k: v for k, v in exact.items() if v is not None})
    if selector.tag is not None:
        query = query.where(
            entries.c.id.in_(sa.select(tags.c.entry_id).filter_by(run_id=run.id, tag=selector.tag))
        )
    if selector.healthy:
        query = query.where(*health.conditions(sql, run, health.diverged_at(sql, run)))
    return query


def _in_history(selector: Selector) -> list[sa.ColumnElement[bool]]:
    return [] if selector.superseded or selector.version else [entries.c.superseded_at.is_(None)]


def _wording(selector: Selector) -> list[str]:
    given = {"version": selector.version, "name": selector.name, "tag": selector.tag, "step": selector.step}
    words = [f"{field} {value!r}" for field, value in given.items() if value is not None]
    return words + ["a clean bill of health"] * selector.healthy
