"""Aliases. A move takes the project alone, so that retention cannot delete either checkpoint meanwhile."""

import time
from collections.abc import Hashable, Sequence
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.aliases import NOWHERE, Alias, AliasChange, AliasMove
from milepost_core.protocol.catalog import Page, Selector
from milepost_core.protocol.errors import CheckpointNotFound, Conflict, InvalidRequest
from milepost_core.protocol.references import Address, parse_alias, parse_checkpoint
from milepost_server.db import audit, tables, webhooks
from milepost_server.db.catalog import entries, runs
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database, announce
from milepost_server.db.journal import notes
from milepost_server.db.paging import batches, page
from milepost_server.db.tables import aliases
from milepost_server.db.tables import audit_events as events

# The kind of topic that has a project's id as its key, and that changes when one of its aliases moves.
TOPIC = "aliases"

# The run's name comes from its row, since a recovery may have given it another than the log has.
_WITH_MOVE = (
    sa.select(aliases, events.c.by, tables.runs.c.name.label("run"), tables.entries.c.version)
    .join_from(aliases, tables.entries)
    .join(tables.runs)
    .join(events, (events.c.project_id == aliases.c.project_id) & (events.c.number == aliases.c.number))
)


def get(database: Database, project: ProjectKey, name: str) -> Alias:
    with database.glance() as sql:
        return _describe(project, _row(sql, project, name) or _absent(project, name))


def target(database: Database, project: ProjectKey, name: str) -> tuple[Address, Selector]:
    return parse_checkpoint(get(database, project, name).checkpoint)


def listing(database: Database, project: ProjectKey, cursor: str | None, limit: int) -> Page[Alias]:
    with database.read() as sql:
        own = _WITH_MOVE.where(aliases.c.project_id == project.id)
        rows, following = page(sql, own, aliases.c.name, cursor, limit)
    return Page([_describe(project, row) for row in rows], following)


def history(
    database: Database, project: ProjectKey, name: str, cursor: int | None, limit: int
) -> Page[AliasMove]:
    with database.read() as sql:
        rows, following = page(sql, _moves(project, name), events.c.number, cursor, limit)
    if not rows and cursor is None:
        _absent(project, name)
    moves = [AliasMove(r.details["checkpoint"], r.details["previous"], r.at, r.by, r.number) for r in rows]
    return Page(moves, following)


def move(database: Database, project: ProjectKey, name: str, wanted: AliasChange) -> Alias:
    if wanted.rollback == (wanted.checkpoint is not None):
        raise InvalidRequest("give either a checkpoint, such as project/run@12, or rollback")
    with database.exclusive(project.id) as sql:
        if repeated := _made_by(sql, project, name, wanted.id):
            return Alias(name, repeated.details["checkpoint"], repeated.at, repeated.by, repeated.number)
        before = _row(sql, project, name)
        previous = _check_expected(project, name, before, wanted.expected)
        if wanted.checkpoint is None:
            run, entry = _before_last_move(sql, project, name)
        else:
            run, entry = resolve(sql, project, wanted.checkpoint)
        if before and before.entry_id == entry.id:
            return _describe(project, before)
        checkpoint, run_uid = f"{run}@{entry.version}", runs.row(sql, run).uid
        details = {"checkpoint": checkpoint, "previous": previous, "run_id": run_uid, "request_id": wanted.id}
        _change(sql, before, audit.record(sql, project, "alias.moved", name, **details))
        text = f"{project.name}@{name} now names {checkpoint}" + f", and no longer {previous}" * bool(
            previous
        )
        data = {"alias": name, "checkpoint": checkpoint, "previous": previous, "by": project.actor}
        webhooks.emit(sql, project, "alias.moved", lambda: webhooks.Message(f"{text}.", run.name, data))
        return _describe(project, _row(sql, project, name))


def remove(database: Database, project: ProjectKey, name: str, expected: str | None) -> None:
    with database.exclusive(project.id) as sql:
        before = _row(sql, project, name) or _absent(project, name)
        previous = _check_expected(project, name, before, expected)
        event = audit.record(sql, project, "alias.removed", name, checkpoint=None, previous=previous)
        _change(sql, before, event)


def has_named(database: Database, project: ProjectKey, name: str, checkpoint: str) -> bool:
    with database.read() as sql:
        moves = sql.scalars(_moves(project, name).with_only_columns(events.c.details)).all()
    return any(details["checkpoint"] == checkpoint for details in moves)


def apply(sql: sa.Connection, event: Any) -> None:
    """Make the alias what an event of the log says. Recovery replays the log through this."""
    found = _entry_of(sql, event)
    point(sql, event.project_id, event.subject, found.id if found else None, event.number, event.at)


def point(
    sql: sa.Connection, project_id: int, name: str, entry_id: int | None, number: int, at: float
) -> None:
    """Write the alias's row alone, with nothing logged or announced. With no entry, remove it."""
    own = {"project_id": project_id, "name": name}
    previous_id = sql.scalar(sa.delete(aliases).filter_by(**own).returning(aliases.c.entry_id))
    if entry_id is not None:
        moved = {"entry_id": entry_id, "previous_id": previous_id, "number": number, "moved_at": at}
        sql.execute(sa.insert(aliases).values(own | moved))


def look(database: Database, project: ProjectKey, name: str, after: int) -> tuple[Alias | None, Hashable]:
    """The alias if it has moved since that number; otherwise the mark to wait on.

    A lower number is news too: the project may have been deleted and made anew.
    """
    mark = marks(database, [project.id]).get(project.id)
    with database.glance() as sql:
        found = _row(sql, project, name)
    return (_describe(project, found), None) if found and found.number != after else (None, mark)


def marks(database: Database, project_ids: Sequence[int]) -> dict[int, Hashable]:
    """The number of each project's last event, which every move changes."""
    table = tables.projects.c
    last = sa.select(sa.func.coalesce(sa.func.max(events.c.number), 0)).where(events.c.project_id == table.id)
    query = sa.select(table.id, last.scalar_subquery())
    with database.glance() as sql:
        return {
            row[0]: row[1]
            for ids in batches(project_ids)
            for row in sql.execute(query.where(table.id.in_(ids)))
        }


def _change(sql: sa.Connection, before: Any, event: Any) -> None:
    apply(sql, event)
    if before:
        released = sa.select(tables.entries.c.run_id).where(
            tables.entries.c.id.in_([before.entry_id, before.previous_id])
        )
        owners = sa.update(tables.runs).where(tables.runs.c.id.in_(released))
        sql.execute(owners.values(retention_due_at=time.time()))
    notes.note_project(sql, event.project_id)
    announce(sql, (TOPIC, event.project_id))


def _row(sql: sa.Connection, project: ProjectKey, name: str) -> Any:
    return sql.execute(_WITH_MOVE.where(aliases.c.project_id == project.id, aliases.c.name == name)).first()


def _absent(project: ProjectKey, name: str) -> Any:
    raise CheckpointNotFound(f"project {project.name} has no alias {name}", "alias_not_found")


def _moves(project: ProjectKey, name: str) -> sa.Select[Any]:
    return sa.select(events).filter_by(project_id=project.id, subject=name).where(notes.IS_ALIAS_MOVE)


def _made_by(sql: sa.Connection, project: ProjectKey, name: str, request_id: str | None) -> Any:
    """A request is sent again within moments, so its move is among the latest."""
    recent = sql.execute(_moves(project, name).order_by(events.c.number.desc()).limit(100)).all()
    return next((row for row in recent if request_id and row.details.get("request_id") == request_id), None)


def _check_expected(project: ProjectKey, name: str, row: Any, expected: str | None) -> str | None:
    """Returns the checkpoint that the alias names now."""
    now = _describe(project, row).checkpoint if row else None
    if expected not in (None, NOWHERE):
        address, selector = parse_checkpoint(str(expected))
        if selector.version is None:
            raise InvalidRequest(f"expected must have a version, as in {address}@12, or be {NOWHERE!r}")
        expected = f"{address}@{selector.version}"
    if expected not in (None, now or NOWHERE):
        fact = f"names {now}" if now else "does not exist"
        raise Conflict(f"{project.name}@{name} {fact}, and {expected} was expected", "alias_elsewhere")
    return now


def resolve(sql: sa.Connection, project: ProjectKey, reference: str) -> tuple[RunKey, Any]:
    if reference.partition("@")[0].partition("/")[0] != project.name:
        raise InvalidRequest(f"an alias names a checkpoint of its own project, as in {project.name}/RUN@12")
    if other := parse_alias(reference):
        reference = _describe(project, _row(sql, project, other[1]) or _absent(project, other[1])).checkpoint
    address, selector = parse_checkpoint(reference)
    run = runs.find_in(sql, address)
    return run, entries.find(sql, run, selector)


def _before_last_move(sql: sa.Connection, project: ProjectKey, name: str) -> tuple[RunKey, Any]:
    moves = sql.execute(_moves(project, name).order_by(events.c.number.desc()).limit(2)).all()
    if len(moves) < 2 or not (checkpoint := moves[1].details["checkpoint"]):
        raise Conflict(f"{project.name}@{name} named no checkpoint before its last move", "no_rollback")
    if not (found := _entry_of(sql, moves[1])):
        raise CheckpointNotFound(f"{checkpoint}, which {project.name}@{name} named before, has been deleted")
    return resolve(sql, project, f"{project.name}/{found.name}@{found.version}")


def _entry_of(sql: sa.Connection, event: Any) -> Any:
    """By the run's id, since another run may have its name by now."""
    if not event.details["checkpoint"]:
        return None
    run, version = tables.runs.c, parse_checkpoint(event.details["checkpoint"])[1].version
    own = run.project_id == event.project_id, run.uid == event.details["run_id"], run.name.is_not(None)
    query = sa.select(*tables.entries.c["id", "version"], run.name).join_from(tables.entries, tables.runs)
    return sql.execute(query.where(*own, tables.entries.c.version == version)).first()


def _describe(project: ProjectKey, row: Any) -> Alias:
    return Alias(row.name, f"{project.name}/{row.run}@{row.version}", row.moved_at, row.by, row.number)
