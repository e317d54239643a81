"""Routes for a project's aliases."""

from collections.abc import Hashable
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from milepost_core.protocol.aliases import Alias, AliasChange, AliasMove, AliasName, AliasNews
from milepost_core.protocol.catalog import Page
from milepost_core.protocol.fields import Count, Label, Name
from milepost_core.protocol.following import MAX_WAIT_SECS
from milepost_server.api import file_downloads, routing
from milepost_server.api.access import Caller
from milepost_server.api.file_downloads import Choice, Conditions
from milepost_server.api.routing import PROJECT, Cursor, Limit, answer, done
from milepost_server.db.catalog import aliases
from milepost_server.usecases.serving import Download

router = routing.router("aliases")

_ALIAS = PROJECT + "/aliases/{alias}"


@router.get(PROJECT + "/aliases", response_model=Page[Alias])
def list_aliases(caller: Caller, project: Name, cursor: Name | None = None, limit: Limit = 100) -> Response:
    """The project's aliases, by name."""
    return answer(aliases.listing(caller.database, caller.project(project, "read"), cursor, limit))


@router.get(_ALIAS, response_model=Alias)
def get_alias(caller: Caller, project: Name, alias: AliasName) -> Response:
    """The checkpoint that an alias names."""
    return answer(aliases.get(caller.database, caller.project(project, "read"), alias))


@router.put(_ALIAS, response_model=Alias)
def set_alias(caller: Caller, project: Name, alias: AliasName, body: AliasChange) -> Response:
    """Make or move an alias, in one step. If it is not where `expected` says, the answer is 409."""
    with caller.changing_project(project, "write") as key:
        return answer(aliases.move(caller.database, key, alias, body))


@router.delete(_ALIAS, status_code=204)
def remove_alias(
    request: Request, caller: Caller, project: Name, alias: AliasName, expected: Label | None = None
) -> Response:
    """Remove an alias. Its history stays, and retention may then delete its checkpoint."""
    with caller.changing_project(project, "write") as key:
        routing.refuse_other_parameters(request, {"expected"})
        aliases.remove(caller.database, key, alias, expected)
    return done()


@router.get(_ALIAS + "/history", response_model=Page[AliasMove])
def list_alias_moves(
    caller: Caller, project: Name, alias: AliasName, cursor: Cursor = None, limit: Limit = 100
) -> Response:
    """Its moves, oldest first."""
    return answer(aliases.history(caller.database, caller.project(project, "read"), alias, cursor, limit))


@router.get(_ALIAS + "/follow", response_model=AliasNews)
async def follow_alias(
    request: Request,
    caller: Caller,
    project: Name,
    alias: AliasName,
    after: Annotated[Count, Query(description="The `number` of the alias as last seen.")] = 0,
    wait_secs: Annotated[
        float, Query(ge=0, le=MAX_WAIT_SECS, description="How long to wait for a move.")
    ] = 0,
) -> Response:
    """The alias, as soon as it exists and has moved since `after`."""
    key = await run_in_threadpool(caller.project, project, "read")
    routing.refuse_other_parameters(request, {"after", "wait_secs"})

    def look() -> tuple[Alias | None, Hashable]:
        caller.project(project, "read")  # the token or the project may have gone during the wait
        return aliases.look(caller.database, key, alias, after)

    return answer(AliasNews(await request.app.state.waiting.wait((aliases.TOPIC, key.id), wait_secs, look)))


@router.head(_ALIAS + "/download", include_in_schema=False)
@router.get(_ALIAS + "/download", response_class=StreamingResponse, responses=file_downloads.RESPONSES)
def download_alias(
    caller: Caller, project: Name, alias: AliasName, wanted: Choice, conditions: Conditions
) -> Response:
    """As the download of the checkpoint that it names."""
    address, selector = aliases.target(caller.database, caller.project(project, "read"), alias)
    run = caller.run(project, address.run, "read")
    return file_downloads.send(Download(caller.service, run, selector, wanted), conditions)
