"""Who is asking, and whether they may: the first thing that every route does."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import JOB_HEADER, RUN_ID_HEADER
from milepost_core.protocol.errors import AuthError, NotFound
from milepost_core.protocol.fields import Handle
from milepost_core.protocol.references import Address
from milepost_core.protocol.tokens import Role
from milepost_server.auth import bearers
from milepost_server.auth.bearers import Bearer
from milepost_server.db.catalog import holders, projects, runs
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.journal import notes
from milepost_server.journal import writer
from milepost_server.service import Service

# The dashboard's script sends it. A page of another origin cannot, since the service allows no CORS.
PAGE_HEADER = "milepost-page"


@dataclass(frozen=True)
class Access:
    """A route gets the keys that the catalog needs only from here, and only by naming a role."""

    service: Service
    _authenticate: Callable[[], Bearer]
    job: str | None = None
    run_id: str | None = None

    @property
    def database(self) -> Database:
        return self.service.database

    def bearer(self) -> Bearer:
        self.service.pairing.require()  # first, since a database that is out of date may not know the token
        return self._authenticate()

    def project(self, name: str, role: Role, create: bool = False) -> ProjectKey:
        (bearer := self.bearer()).require(name, role)
        found = (projects.ensure if create else projects.find)(self.database, name)
        return dataclasses.replace(found, actor=bearer.name)

    def run(self, project: str, run: str, role: Role) -> RunKey:
        (bearer := self.bearer()).require(project, role)
        found = runs.find(self.database, Address(project, run), self.run_id)
        return RunKey(found.id, run, dataclasses.replace(found.project, actor=bearer.name), self.job)

    def note(self, run: RunKey, attempt: int | None, rule: holders.Rule) -> None:
        """Apply a rule about who holds the run, for a request that names this attempt."""
        holders.apply(self.database, run, attempt, self.service.settings.lease_secs, rule)

    @contextlib.contextmanager
    def changing(self, project: str, run: str, role: Role = "write") -> Iterator[RunKey]:
        """For a change that the store must have a journal entry of before it is acknowledged."""
        try:
            key = self.run(project, run, role)
            yield key
        except NotFound:
            writer.flush(self.service)  # to a delete that is tried again, this answer means success
            raise
        writer.flush(self.service, key.id)

    @contextlib.contextmanager
    def changing_project(self, name: str, role: Role, create: bool = False) -> Iterator[ProjectKey]:
        """As `changing`."""
        try:
            yield self.project(name, role, create)
        except NotFound:
            writer.flush(self.service, notes.NO_RUN)
            raise
        writer.flush(self.service, notes.NO_RUN)

    def __repr__(self) -> str:
        return "Access()"


_SCHEME = HTTPBearer(auto_error=False, description="A project's token, or the service's admin token.")


async def _access(
    request: Request, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_SCHEME)]
) -> Access:
    state = request.app.state
    named = [
        wire.parse(Handle | None, request.headers.get(name), f"the header {name}")
        for name in (JOB_HEADER, RUN_ID_HEADER)
    ]
    if credentials is not None:
        secret = credentials.credentials
        return Access(
            state.service,
            lambda: bearers.authenticate(state.service.database, state.admin_token, secret),
            *named,
        )
    if (session := request.cookies.get(state.sessions.cookie)) is None:
        raise AuthError("send a token, as 'Authorization: Bearer TOKEN'")
    refuse_forgery(request)
    return Access(state.service, lambda: state.sessions.check("session", session), *named)


async def require_token(request: Request) -> None:
    """For work that comes before the route's own check, and that a stranger must not be able to cause."""
    await run_in_threadpool((await _access(request, await _SCHEME(request))).bearer)


def refuse_forgery(request: Request) -> None:
    """A browser adds the cookie whichever page asks, and SameSite does not tell ports or subdomains apart."""
    foreign = request.headers.get("sec-fetch-site") not in (None, "same-origin", "none")
    if foreign or (request.method not in ("GET", "HEAD") and PAGE_HEADER not in request.headers):
        raise AuthError("a session serves only the dashboard's own page", "forbidden")


Caller: TypeAlias = Annotated[Access, Depends(_access)]
