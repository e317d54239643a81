"""Routes that turn a token, or the ticket in a link, into a session cookie."""

from dataclasses import dataclass
from typing import Annotated, TypeAlias

from fastapi import Depends, Query, Request, Response
from pydantic import Field

from milepost_core.protocol.errors import AuthError
from milepost_server.api import routing
from milepost_server.api.access import Caller, refuse_forgery
from milepost_server.api.routing import private
from milepost_server.auth import bearers
from milepost_server.auth.bearers import Bearer
from milepost_server.auth.sessions import Sessions

router = routing.router("dashboard")

_SESSION_SECS = 7 * 86400
_OWN_PAGE = [Depends(refuse_forgery)]

# Only the browser knows the prefix that a proxy serves the page under. The cookie is kept to it.
_PagePath: TypeAlias = Annotated[str, Query(pattern=r"^/[!-:<-~]*$", max_length=1024)]


@dataclass(frozen=True)
class _Proof:
    token: Annotated[str, Field(max_length=1024)] = ""
    ticket: Annotated[str, Field(max_length=1024)] = ""


@router.post("/ui/tickets")
def issue_ticket(
    request: Request, caller: Caller, secs: Annotated[int, Query(ge=0, le=86400)] = 60
) -> Response:
    if not request.headers.get("authorization", "").lower().startswith("bearer "):
        raise AuthError("a ticket needs a token: a session may not prolong itself", "forbidden")
    return private({"ticket": _sessions(request).issue("link", caller.bearer(), secs)})


@router.post("/ui/session", dependencies=_OWN_PAGE)
def start_session(request: Request, proof: _Proof, path: _PagePath = "/") -> Response:
    state, sessions = request.app.state, _sessions(request)
    if proof.ticket:
        bearer = sessions.check("link", proof.ticket)
    else:
        bearer = bearers.authenticate(state.service.database, state.admin_token, proof.token.strip())
    response = _describe(bearer)
    _set_cookie(request, response, path, sessions.issue("session", bearer, _SESSION_SECS), _SESSION_SECS)
    return response


@router.get("/ui/session", dependencies=_OWN_PAGE)
def get_session(request: Request) -> Response:
    """Null for a visitor who is not signed in, which is no error."""
    sessions = _sessions(request)
    try:
        return _describe(sessions.check("session", request.cookies.get(sessions.cookie, "")))
    except AuthError:
        return private(None)


@router.delete("/ui/session", dependencies=_OWN_PAGE)
def end_session(request: Request, path: _PagePath = "/") -> Response:
    response = routing.done()
    _set_cookie(request, response, path, "", 0)
    return response


def _sessions(request: Request) -> Sessions:
    sessions: Sessions = request.app.state.sessions
    return sessions


def _describe(bearer: Bearer) -> Response:
    """`reads` has the projects in which it may change nothing, and `oversees` is null for all projects."""
    roles = bearer.roles or {}
    reads = [project for project, role in roles.items() if role == "read"]
    return private(
        {
            "project": next(iter(roles), None),
            "writes": not roles or len(reads) < len(roles),
            "reads": reads,
            "oversees": None if bearer.roles is None else list(filter(bearer.oversees, roles)),
        }
    )


def _set_cookie(request: Request, response: Response, path: str, value: str, secs: int) -> None:
    # The browser's own word for its scheme holds behind any proxy, however that is set up.
    schemes = (request.headers.get("origin", ""), request.headers.get("x-forwarded-proto", ""))
    secure = any(scheme.startswith("https") for scheme in (*schemes, request.url.scheme))
    response.set_cookie(
        _sessions(request).cookie, value, secs, path=path, secure=secure, httponly=True, samesite="strict"
    )
