"""Routes for projects, their tokens and their audit log."""

import contextlib
from typing import Literal

from fastapi import Response

from milepost_core.protocol.audit import AuditEvent
from milepost_core.protocol.catalog import Page, Project, ProjectStats, Quota
from milepost_core.protocol.errors import AuthError, InvalidRequest, NotFound
from milepost_core.protocol.fields import Id, Name
from milepost_core.protocol.tokens import Grant, IssuedToken, NewToken, Token
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import PROJECT, Cursor, Limit, answer, done
from milepost_server.auth import bearers
from milepost_server.db import audit, tokens
from milepost_server.db.catalog import deletion, projects
from milepost_server.db.journal import notes
from milepost_server.db.summaries import stats
from milepost_server.journal import writer

router = routing.router("projects")


@router.get("/v1/projects", response_model=Page[Project])
def list_projects(caller: Caller, cursor: Name | None = None, limit: Limit = 100) -> Response:
    """The projects that the token reaches."""
    return answer(projects.listing(caller.database, caller.bearer().roles, cursor, limit))


@router.get(PROJECT + "/stats", response_model=ProjectStats)
def get_project_stats(caller: Caller, project: Name) -> Response:
    """How many checkpoints the project has, and how many bytes they take."""
    return answer(stats.of_project(caller.database, caller.project(project, "read")))


@router.put(PROJECT + "/quota", status_code=204)
def set_quota(caller: Caller, project: Name, body: Quota) -> Response:
    """Limit the bytes that a project, new or not, may store. This needs the service's admin token."""
    if not caller.bearer().is_operator:
        raise AuthError("only the service's admin token may set a quota", "forbidden")
    with caller.changing_project(project, "admin", create=True) as key:
        projects.set_quota(caller.database, key, body.quota_bytes)
    return done()


@router.delete(PROJECT, status_code=204)
def delete_project(caller: Caller, project: Name, force: bool = False) -> Response:
    """Delete the project with all its runs, and revoke its tokens. Aliases, tags and forks take `force`."""
    with caller.changing_project(project, "admin") as key:
        deletion.delete_project(caller.database, key, force)
    return done()


@router.get(PROJECT + "/audit", response_model=Page[AuditEvent])
def list_audit_events(
    caller: Caller,
    project: Name,
    order: Literal["oldest", "newest"] = "oldest",
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Who deleted, rewound or changed what. The service's admin also sees deleted projects of this name."""
    ids = projects.deleted_ids(caller.database, project) if caller.bearer().is_operator else []
    with contextlib.suppress(NotFound) if ids else contextlib.nullcontext():
        ids.append(caller.project(project, "admin").id)
    return answer(audit.listing(caller.database, ids, cursor, limit, order == "newest"))


@router.post(PROJECT + "/tokens", response_model=IssuedToken, status_code=201)
def create_token(caller: Caller, project: Name, body: NewToken) -> Response:
    """Make a token, and the project if it is new."""
    caller.bearer().require(project, "admin")
    if project in body.also:
        raise InvalidRequest(f"its role in {project} is given as role; also is for other projects")
    others = [(caller.project(name, "admin"), role) for name, role in body.also.items()]
    key = caller.project(project, "admin", create=True)
    issued = tokens.issue(caller.database, key, body, bearers.new_secret())
    for other, role in others:
        tokens.grant(caller.database, other, issued.id, role)
    writer.try_flush(caller.service, notes.NO_RUN)
    return answer(issued, 201)


@router.put(PROJECT + "/tokens/{token_id}", response_model=Token)
def grant_role(caller: Caller, project: Name, token_id: Id, body: Grant) -> Response:
    """Give a token of another project a role in this one, or change that role."""
    with caller.changing_project(project, "admin") as key:
        return answer(tokens.grant(caller.database, key, token_id, body.role))


@router.get(PROJECT + "/tokens", response_model=Page[Token])
def list_tokens(caller: Caller, project: Name, cursor: Cursor = None, limit: Limit = 100) -> Response:
    """The project's tokens, without their secrets."""
    return answer(tokens.listing(caller.database, caller.project(project, "admin"), cursor, limit))


@router.delete(PROJECT + "/tokens/{token_id}", status_code=204)
def revoke_token(caller: Caller, project: Name, token_id: Id) -> Response:
    """Revoke a token at once, or take away the role here of another project's. Signed URLs work on."""
    with caller.changing_project(project, "admin") as key:
        tokens.revoke(caller.database, key, token_id)
    return done()
