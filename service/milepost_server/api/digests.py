"""Checks the Content-Digest of a request that has one, and puts one on each answer in JSON."""

from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from milepost_core.protocol import digests


def guard_bodies(app: FastAPI) -> None:
    app.add_middleware(_Digests)


class _Digests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # An upload of files checks its own, off the event loop.
            is_upload = scope["method"] == "POST" and scope["path"].endswith("/checkpoints")
            if not is_upload and (header := Headers(scope=scope).get(digests.HEADER)):
                receive = _checking(receive, digests.Check(header))
            send = _stamping(send)
        await self._app(scope, receive, send)


def _checking(receive: Receive, check: digests.Check) -> Receive:
    """Every route reads its whole body before it acts, so it is enough to withhold the last part."""

    async def checked() -> Message:
        message = await receive()
        if message["type"] == "http.request":
            check.update(message.get("body", b""))
            if not message.get("more_body"):
                check.require()
        return message

    return checked


def _stamping(send: Send) -> Send:
    held: list[Message] = []

    async def stamped(message: Message) -> None:
        if message["type"] == "http.response.start":
            if Headers(scope=message).get("content-type", "").endswith(("/json", "+json")):
                held.append(message)
                return
        elif held:
            if message.get("body") and not message.get("more_body"):
                MutableHeaders(scope=held[0])[digests.HEADER] = digests.header_for(message["body"])
            await send(held.pop())
        await send(message)

    return stamped
