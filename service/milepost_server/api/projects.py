"""Routes for projects and their tokens."""

from fastapi import Response

from milepost_core.protocol.catalog import Page, Project, ProjectStats, Quota
from milepost_core.protocol.errors import AuthError
from milepost_core.protocol.fields import Id, Name
from milepost_core.protocol.tokens import IssuedToken, NewToken, Token
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import PROJECT, Cursor, Limit, answer, done
from milepost_server.auth import bearers
from milepost_server.db import tokens
from milepost_server.db.catalog import projects
from milepost_server.db.journal import notes
from milepost_server.db.summaries import stats
from milepost_server.journal import writer

router = routing.router("projects")


@router.get("/v1/projects", response_model=Page[Project])
def list_projects(caller: Caller, cursor: Name | None = None, limit: Limit = 100) -> Response:
    """The projects that the token reaches."""
    return answer(projects.listing(caller.database, caller.bearer().project, cursor, limit))


@router.get(PROJECT + "/stats", response_model=ProjectStats)
def get_project_stats(caller: Caller, project: Name) -> Response:
    """How many checkpoints the project has, and how many bytes they take."""
    return answer(stats.of_project(caller.database, caller.project(project, "read")))


@router.put(PROJECT + "/quota", status_code=204)
def set_quota(caller: Caller, project: Name, body: Quota) -> Response:
    """Limit the bytes that a project, new or not, may store. This needs the service's admin token."""
    if caller.bearer().project is not None:
        raise AuthError("only the service's admin token may set a quota", "forbidden")
    projects.set_quota(caller.database, caller.project(project, "admin", create=True), body.quota_bytes)
    writer.flush(caller.service, notes.NO_RUN)
    return done()


@router.post(PROJECT + "/tokens", response_model=IssuedToken, status_code=201)
def create_token(caller: Caller, project: Name, body: NewToken) -> Response:
    """Make a token, and the project if it is new."""
    key = caller.project(project, "admin", create=True)
    return answer(tokens.issue(caller.database, key, body, bearers.new_secret()), 201)


@router.get(PROJECT + "/tokens", response_model=Page[Token])
def list_tokens(caller: Caller, project: Name, cursor: Cursor = None, limit: Limit = 100) -> Response:
    """The project's tokens, without their secrets."""
    return answer(tokens.listing(caller.database, caller.project(project, "admin"), cursor, limit))


@router.delete(PROJECT + "/tokens/{token_id}", status_code=204)
def revoke_token(caller: Caller, project: Name, token_id: Id) -> Response:
    """Revoke a token at once. URLs already signed for it work until they expire."""
    tokens.revoke(caller.database, caller.project(project, "admin"), token_id)
    writer.flush(caller.service, notes.NO_RUN)
    return done()
