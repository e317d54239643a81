"""Routes for following a run's checkpoints as they commit."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from milepost_core.protocol.fields import MAX_BATCH, Count, Id, Label, Name
from milepost_core.protocol.following import MAX_WAIT_SECS, NewEntries
from milepost_server.api import routing
from milepost_server.api.access import Access, Caller
from milepost_server.api.routing import RUN, answer, done
from milepost_server.api.waiting import Probe, Waiting
from milepost_server.db.catalog import aliases, followers, following, retention, runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.service import Service

router = routing.router("following")


def probes(service: Service) -> dict[str, Probe]:
    return {
        runs.TOPIC: lambda ids: following.marks(service.database, ids, service.settings.lease_secs),
        aliases.TOPIC: lambda ids: aliases.marks(service.database, ids),
    }


@dataclass(frozen=True)
class _Question:
    waiting: Waiting
    name: str | None
    after: int
    limit: int
    wait_secs: float

    async def ask(self, caller: Access, run: RunKey) -> NewEntries:
        def look() -> tuple[NewEntries, Hashable]:
            lease_secs = caller.service.settings.lease_secs
            found, mark = following.look(caller.database, run, self.name, self.after, self.limit, lease_secs)
            if found.items:
                caller.bearer()  # the token may have been revoked during the wait
            return found, None if found.items or found.ended or not self.limit else mark

        return await self.waiting.wait((runs.TOPIC, run.id), self.wait_secs, look)


async def _question(
    request: Request,
    name: Label | None = None,
    after: Annotated[Count, Query(description="The last version that the follower has finished with.")] = 0,
    limit: Annotated[int, Query(ge=0, le=MAX_BATCH, description="The most entries in the answer.")] = 100,
    wait_secs: Annotated[float, Query(ge=0, le=MAX_WAIT_SECS, description="How long to wait for one.")] = 0,
) -> _Question:
    routing.refuse_other_parameters(request, {"name", "after", "limit", "wait_secs"})
    return _Question(request.app.state.waiting, name, after, limit, wait_secs)


Question = Annotated[_Question, Depends(_question)]


@router.get(RUN + "/follow", response_model=NewEntries)
async def follow_run(caller: Caller, project: Name, run: Name, question: Question) -> Response:
    """The entries after a version that are not superseded. It waits until there is one, or the run has ended.

    Ask again, with the last version as `after`, until the answer has `ended`.
    """
    return answer(await question.ask(caller, await run_in_threadpool(caller.run, project, run, "read")))


@router.put(RUN + "/followers/{follower}", response_model=NewEntries)
async def follow_with_hold(
    caller: Caller, project: Name, run: Name, follower: Id, question: Question
) -> Response:
    """As `follow`, and retention spares the entries after `after` until the hold lapses.

    The follower chooses its own id. Every request renews the hold, and one with `limit=0` does nothing else.
    """
    key = await run_in_threadpool(caller.run, project, run, "write")
    lease_secs = caller.service.settings.lease_secs
    hold = await run_in_threadpool(
        followers.hold, caller.database, key, follower, question.name, question.after, lease_secs
    )
    # A follower that only asks again and again must not lose its hold while it waits.
    question = dataclasses.replace(question, wait_secs=min(question.wait_secs, hold.lease_secs / 2))
    return answer(dataclasses.replace(await question.ask(caller, key), hold=hold))


@router.delete(RUN + "/followers/{follower}", status_code=204)
def release_hold(caller: Caller, project: Name, run: Name, follower: Id) -> Response:
    """End a follower's hold, if it has one, and apply the run's retention to what it spared."""
    with caller.changing(project, run) as key:
        if followers.release(caller.database, key, follower):
            retention.catch_up(caller.database, key)
    return done()
