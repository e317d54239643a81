"""What all routes share: their paths and parameters, and how bodies come and go."""

import dataclasses
from collections.abc import Callable, Set
from typing import Annotated, Any, TypeAlias

import orjson
from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

from milepost_core.protocol import wire
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import MAX_BATCH, MAX_INT
from milepost_server import memory
from milepost_server.api import problems
from milepost_server.api.bodies import BoundedRoute

PROJECT = "/v1/projects/{project}"
RUN = PROJECT + "/runs/{run}"
BINARY_SCHEMA = {"type": "string", "format": "binary"}

Limit: TypeAlias = Annotated[int, Query(ge=1, le=MAX_BATCH, description="The most items on a page.")]
Cursor: TypeAlias = Annotated[int | None, Query(ge=0, le=MAX_INT, description="`next` of the page before.")]

_WRITE_BYTES = 2 << 20


def router(tag: str, streaming: bool = False) -> APIRouter:
    """A streaming router's routes read their own bodies, of any size."""
    problem = {"content": {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}}
    responses: Any = {
        "4XX": {"description": "The request is wrong, or not allowed.", **problem},
        "5XX": {
            "description": "The service could not answer. Nothing follows about what is stored.",
            **problem,
        },
    }
    return APIRouter(tags=[tag], route_class=APIRoute if streaming else BoundedRoute, responses=responses)


def published_as(name: str, model: type) -> type:
    """The model under the name that it was released with, which generated clients have as a class."""
    return dataclasses.make_dataclass(
        name, [], bases=(model,), frozen=True, namespace={"__doc__": model.__doc__}
    )


def answer(value: Any, status: int = 200) -> Response:
    """Written here rather than by FastAPI, which would turn NaN into null."""
    return Response(wire.dumps(value), status, media_type="application/json")


def public_url(request: Request) -> str:
    """Where people reach the service, for links."""
    return request.app.state.service.settings.public_url or str(request.base_url).rstrip("/")


def done() -> Response:
    return Response(status_code=204)


def refuse_other_parameters(request: Request, known: Set[str]) -> None:
    """Where a misspelt one, if it were ignored, would pick or label the wrong checkpoint."""
    if unknown := request.query_params.keys() - known:
        raise InvalidRequest(f"{min(unknown)} is not a known parameter; they are {', '.join(sorted(known))}")


async def drain(request: Request, write: Callable[[list[bytes]], None]) -> None:
    """Pass the body to a function that may block, a little at a time and off the event loop."""
    await memory.claim_async(2 * _WRITE_BYTES)
    parts: list[bytes] = []
    size = 0
    async for part in request.stream():
        parts.append(part)
        if (size := size + len(part)) >= _WRITE_BYTES:
            await run_in_threadpool(write, parts)
            parts, size = [], 0
    await run_in_threadpool(write, parts)


def answer_errors_with_problems(app: FastAPI) -> None:
    for kind in problems.KINDS:
        app.add_exception_handler(kind, problems.answer)


def private(value: Any) -> Response:
    """JSON that no cache keeps. A float that may not be finite must have been through `wire.number`."""
    return Response(orjson.dumps(value), 200, {"Cache-Control": "no-store"}, "application/json")
