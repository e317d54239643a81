"""Makes, lists, revokes and checks tokens. Only their hashes are stored."""

import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.catalog import Page
from milepost_core.protocol.errors import AuthError, NotFound
from milepost_core.protocol.tokens import IssuedToken, NewToken, Role, Token
from milepost_server.db import journal
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import Database
from milepost_server.db.paging import page
from milepost_server.db.tables import projects, tokens

_RANKS: list[Role] = ["read", "write", "admin"]
_WITH_PROJECT = sa.select(tokens, projects.c.name.label("project")).join(projects)
_LOOK_UP = _WITH_PROJECT.where(tokens.c.hash == sa.bindparam("hash"))


@dataclass(frozen=True)
class Bearer:
    """What a token may do. The service's own admin token has no project, and reaches them all."""

    project: str | None
    role: Role
    token_id: str | None = None

    def require(self, project: str, role: Role) -> None:
        # Decided before anything is looked up, so that the answer does not show what exists.
        if self.project not in (None, project):
            raise AuthError(f"this token is for project {self.project}, not {project}", "forbidden")
        if _RANKS.index(self.role) < _RANKS.index(role):
            raise AuthError(f"this needs a token with the {role} role, not {self.role}", "forbidden")


def new_secret() -> str:
    return f"mp_{secrets.token_urlsafe(32)}"


def authenticate(database: Database, admin_token: str, secret: str) -> Bearer:
    hashed = _hash(secret)
    if hmac.compare_digest(hashed, _hash(admin_token)):
        return Bearer(None, "admin")
    with database.read() as sql:
        return _bearer(sql.execute(_LOOK_UP, {"hash": hashed}).first())


def by_id(database: Database, uid: str) -> Bearer:
    """For a caller who has proved in another way that they hold the token."""
    with database.read() as sql:
        return _bearer(sql.execute(_WITH_PROJECT.where(tokens.c.uid == uid)).first())


def _bearer(found: Any) -> Bearer:
    if found is None:
        raise AuthError("the service does not know this token")
    if found.revoked_at is not None:
        raise AuthError("this token has been revoked")
    if _has_expired(found):
        raise AuthError("this token has expired")
    return Bearer(found.project, found.role, found.uid)


def issue(database: Database, project: ProjectKey, wanted: NewToken) -> IssuedToken:
    secret, now = new_secret(), time.time()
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
    return IssuedToken(**vars(_describe(found, project)), token=secret)


def listing(database: Database, project: ProjectKey, cursor: int | None, limit: int) -> Page[Token]:
    with database.read() as sql:
        rows, following = page(
            sql, sa.select(tokens).filter_by(project_id=project.id), tokens.c.id, cursor, limit
        )
    return Page([_describe(row, project) for row in rows], following)


def revoke(database: Database, project: ProjectKey, uid: str) -> None:
    mine = sa.update(tokens).filter_by(project_id=project.id, uid=uid)
    with database.locked(project.id) as sql:
        if not sql.execute(
            mine.values(revoked_at=sa.func.coalesce(tokens.c.revoked_at, time.time()))
        ).rowcount:
            raise NotFound(f"project {project.name} has no token {uid}", "token_not_found")
        journal.note_project(sql, project.id)


def _hash(secret: str) -> str:
    # Issued tokens hold 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def _describe(row: Any, project: ProjectKey) -> Token:
    times = row.created_at, row.expires_at, row.revoked_at
    return Token(row.uid, project.name, row.role, row.name, *times, expired=_has_expired(row))


def _has_expired(row: Any) -> bool:
    return row.expires_at is not None and row.expires_at <= time.time()
