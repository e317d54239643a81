"""Makes, finds, lists and revokes tokens. Only their hashes are stored."""

import hashlib
import secrets
import time
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import Page
from milepost_core.protocol.errors import NotFound
from milepost_core.protocol.tokens import IssuedToken, NewToken, Token
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import PROJECT, Database
from milepost_server.db.journal import notes
from milepost_server.db.paging import page
from milepost_server.db.tables import projects, tokens

_WITH_PROJECT = sa.select(tokens, projects.c.name.label("project")).join(projects)
_LOOK_UP = _WITH_PROJECT.where(tokens.c.hash == sa.bindparam("hash"))


def by_secret(database: Database, secret: str) -> Token | None:
    with database.glance() as sql:
        found = sql.execute(_LOOK_UP, {"hash": _hash(secret)}).first()
    return _describe(found, found.project) if found else None


def by_id(database: Database, uid: str) -> Token | None:
    with database.glance() as sql:
        found = sql.execute(_WITH_PROJECT.where(tokens.c.uid == uid)).first()
    return _describe(found, found.project) if found else None


def issue(database: Database, project: ProjectKey, wanted: NewToken, secret: str) -> IssuedToken:
    now = time.time()
    fresh = sa.insert(tokens).values(
        uid=secrets.token_hex(6),
        project_id=project.id,
        hash=_hash(secret),
        role=wanted.role,
        name=wanted.name,
        created_at=now,
        expires_at=None if wanted.expires_in_secs is None else now + wanted.expires_in_secs,
    )
    with database.write() as sql:
        found = sql.execute(fresh.returning(tokens)).one()
    return IssuedToken(**vars(_describe(found, project.name)), token=secret)


def listing(database: Database, project: ProjectKey, cursor: int | None, limit: int) -> Page[Token]:
    with database.read() as sql:
        rows, following = page(
            sql, sa.select(tokens).filter_by(project_id=project.id), tokens.c.id, cursor, limit
        )
    return Page([_describe(row, project.name) for row in rows], following)


def revoke(database: Database, project: ProjectKey, uid: str) -> None:
    mine = sa.update(tokens).filter_by(project_id=project.id, uid=uid)
    with database.shared(project.id, PROJECT) as sql:
        if not sql.execute(
            mine.values(revoked_at=sa.func.coalesce(tokens.c.revoked_at, time.time()))
        ).rowcount:
            raise NotFound(f"project {project.name} has no token {uid}", "token_not_found")
        notes.note_project(sql, project.id)


def _hash(secret: str) -> str:
    # Issued tokens hold 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def _describe(row: Any, project: str) -> Token:
    times = row.created_at, row.expires_at, row.revoked_at
    return Token(
        row.uid,
        project,
        row.role,
        row.name,
        *times,
        expired=row.expires_at is not None and row.expires_at <= time.time(),
    )
