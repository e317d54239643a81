"""Restores a project's audit log from the journal, and with it the aliases and the ends of grants."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from milepost_server.db import tables
from milepost_server.db.catalog import aliases
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import Database
from milepost_server.db.journal import notes
from milepost_server.db.paging import batches

_events = tables.audit_events


def audit_log(database: Database, project: ProjectKey, journaled: Sequence[dict[str, Any]]) -> None:
    """Call it once the entries are back. The journal's event replaces a backup's of the same number."""
    for batch in batches(journaled, 200):
        with database.exclusive(project.id) as sql:
            own = sa.delete(_events).filter_by(project_id=project.id)
            sql.execute(own.where(_events.c.number.in_([fields["number"] for fields in batch])))
            sql.execute(sa.insert(_events), [fields | {"project_id": project.id} for fields in batch])
    with database.exclusive(project.id) as sql:
        changes = notes.IS_ALIAS_MOVE | _events.c.action.in_(["token.granted", "token.revoked"])
        log = sa.select(_events).filter_by(project_id=project.id).where(changes).order_by(_events.c.number)
        roles = {}
        for event in sql.execute(log).all():
            if event.action.startswith("alias."):
                aliases.apply(sql, event)
            else:
                roles[event.subject] = event.details.get("role")
        # An old backup must not give a token back a role that it has lost.
        for uid, role in roles.items():
            token = sa.select(tables.tokens.c.id).filter_by(uid=uid).scalar_subquery()
            change = sa.update(tables.grants).values(role=role) if role else sa.delete(tables.grants)
            sql.execute(change.filter_by(project_id=project.id, token_id=token))
