"""The audit log. Each event is also a journal entry, so the store alone restores the log and the aliases."""

import time
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.audit import Action, AuditEvent
from milepost_core.protocol.catalog import Page
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import PROJECT, Database, take_turn
from milepost_server.db.journal import notes
from milepost_server.db.paging import page
from milepost_server.db.tables import audit_events as events


def record(sql: sa.Connection, project: ProjectKey, action: Action, subject: str, **details: Any) -> Any:
    """Returns the event's row. The project's events take turns for their numbers, so call it late."""
    take_turn(sql, project.id, PROJECT)
    last = sql.scalar(sa.select(sa.func.max(events.c.number)).filter_by(project_id=project.id)) or 0
    values = {"number": last + 1, "at": time.time(), "by": project.actor, "details": details}
    fresh = sa.insert(events).values(project_id=project.id, action=action, subject=subject, **values)
    row = sql.execute(fresh.returning(events)).one()
    notes.note_event(sql, project.uid, row)
    return row


def listing(
    database: Database, project_ids: list[int], cursor: int | None, limit: int, newest_first: bool
) -> Page[AuditEvent]:
    query = sa.select(events).where(events.c.project_id.in_(project_ids))
    with database.read() as sql:
        rows, following = page(sql, query, events.c.id, cursor, limit, newest_first, [events.c.details])
    return Page([AuditEvent(r.number, r.at, r.by, r.action, r.subject, r.details) for r in rows], following)
