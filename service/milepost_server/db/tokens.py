"""Makes, finds, lists and revokes tokens. Only their hashes are stored."""

import hashlib
import secrets
import time
from typing import Any, TypeAlias

import sqlalchemy as sa

from milepost_core.protocol.catalog import Page
from milepost_core.protocol.errors import InvalidRequest, NotFound
from milepost_core.protocol.tokens import IssuedToken, NewToken, Role, Token
from milepost_server.db import audit
from milepost_server.db.catalog.projects import ProjectKey, require_living
from milepost_server.db.database import PROJECT, Database, upsert
from milepost_server.db.journal import notes
from milepost_server.db.paging import page
from milepost_server.db.tables import grants, projects, tokens

_WITH_PROJECT = sa.select(tokens, projects.c.name.label("project")).join_from(tokens, projects)
_other = projects.alias()
_WITH_GRANTS = _WITH_PROJECT.add_columns(
    _other.c.name.label("other"), grants.c.role.label("other_role")
).outerjoin_from(tokens, grants.join(_other), grants.c.token_id == tokens.c.id)
_BY_SECRET = _WITH_GRANTS.where(tokens.c.hash == sa.bindparam("key"))
_BY_ID = _WITH_GRANTS.where(tokens.c.uid == sa.bindparam("key"))

# A token, and its role in each project that it reaches.
Found: TypeAlias = tuple[Token, dict[str, Role]]


def by_secret(database: Database, secret: str) -> Found | None:
    return _look_up(database, _BY_SECRET, _hash(secret))


def by_id(database: Database, uid: str) -> Found | None:
    return _look_up(database, _BY_ID, uid)


def issue(database: Database, project: ProjectKey, wanted: NewToken, secret: str) -> IssuedToken:
    """The caller grants it the roles of `wanted.also`."""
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
    with database.shared(project.id, PROJECT) as sql:
        require_living(sql, project)
        found = sql.execute(fresh.returning(tokens)).one()
        audit.record(sql, project, "token.created", found.uid, name=wanted.name, role=wanted.role)
    return IssuedToken(**vars(_describe(found, project.name, found.role)), token=secret)


def grant(database: Database, project: ProjectKey, uid: str, role: Role) -> Token:
    """Give a token of another project a role in this one."""
    with database.shared(project.id, PROJECT) as sql:
        require_living(sql, project)
        found = sql.execute(_WITH_PROJECT.where(tokens.c.uid == uid, tokens.c.revoked_at.is_(None))).first()
        if found is None:
            raise NotFound(f"there is no token {uid}, or it has been revoked", "token_not_found")
        if found.project_id == project.id:
            raise InvalidRequest(
                f"token {uid} belongs to {project.name}, where its role is fixed; make another"
            )
        sql.execute(
            upsert(sql, grants, "role"), {"token_id": found.id, "project_id": project.id, "role": role}
        )
        audit.record(sql, project, "token.granted", uid, name=found.name, role=role)
    return _describe(found, found.project, role)


def listing(database: Database, project: ProjectKey, cursor: int | None, limit: int) -> Page[Token]:
    """Its own, and those of other projects that have a role in it."""
    here = (grants.c.token_id == tokens.c.id) & (grants.c.project_id == project.id)
    query = _WITH_PROJECT.add_columns(grants.c.role.label("granted")).outerjoin_from(tokens, grants, here)
    with database.read() as sql:
        reaching = query.where((tokens.c.project_id == project.id) | grants.c.role.is_not(None))
        rows, following = page(sql, reaching, tokens.c.id, cursor, limit)
    return Page([_describe(row, row.project, row.granted or row.role) for row in rows], following)


def revoke(database: Database, project: ProjectKey, uid: str) -> None:
    """A token of another project loses only its role in this one."""
    with database.shared(project.id, PROJECT) as sql:
        found = sql.execute(sa.select(tokens).filter_by(uid=uid)).first()
        if found and found.project_id == project.id:
            if found.revoked_at is not None:
                return
            sql.execute(sa.update(tokens).filter_by(id=found.id).values(revoked_at=time.time()))
            notes.note_project(sql, project.id)
        elif not (
            found
            and sql.execute(sa.delete(grants).filter_by(token_id=found.id, project_id=project.id)).rowcount
        ):
            raise NotFound(f"project {project.name} has no token {uid}", "token_not_found")
        audit.record(sql, project, "token.revoked", uid, name=found.name)


def _look_up(database: Database, query: sa.Select[Any], key: str) -> Found | None:
    with database.glance() as sql:
        rows = sql.execute(query, {"key": key}).all()
    if not rows:
        return None
    token = _describe(rows[0], rows[0].project, rows[0].role)
    return token, {token.project: token.role} | {row.other: row.other_role for row in rows if row.other}


def _hash(secret: str) -> str:
    # Issued tokens hold 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def _describe(row: Any, project: str, role: Role) -> Token:
    times = row.created_at, row.expires_at, row.revoked_at
    return Token(
        row.uid,
        project,
        role,
        row.name,
        *times,
        expired=row.expires_at is not None and row.expires_at <= time.time(),
    )
