"""What all routes need of ASGI and of the app: the engine, JSON replies, and work that stops when its client leaves."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Send

from strata.api.embedded.engine import Engine
from strata.api.embedded.portal import STOPPED
from strata.errors import ungrouped

T = TypeVar("T")


def engine_of(request: Request) -> Engine:
    """Returns the app's engine. Raises a 503 while it starts, and after it has stopped."""
    engine: Engine | None = request.app.state.engine
    if engine is None:
        raise HTTPException(503, "The model is not loaded yet.")
    if engine.has_stopped:
        raise HTTPException(503, STOPPED)
    return engine


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Returns a reply of JSON in ASCII, which can carry even half of a surrogate pair."""
    return Response(json.dumps(body), status, headers, media_type="application/json")


async def while_connected(receive: Receive, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """Returns `await work(*arguments)`. If the client leaves first, this cancels the work and raises ClientDisconnect.

    It discards what is left of the request's body. The work must not send the reply's last message: a server reports
    the end of a reply as a disconnect too, and to cancel that send would leave the connection open for ever.
    """
    results: list[T] = []
    has_left = anyio.Event()

    async def cancel_on_leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        has_left.set()
        tasks.cancel_scope.cancel()

    with ungrouped():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_leaving)
            results.append(await work(*arguments))
            tasks.cancel_scope.cancel()
    if has_left.is_set():  # The work may have ended too, but the server does not say this twice.
        raise ClientDisconnect
    return results[0]


class StreamWriter:
    """Writes a reply of status 200 piece by piece. The response that makes it owns it."""

    def __init__(self, send: Send, media_type: str) -> None:
        self._send = send
        self._media_type = media_type

    async def start(self, own_headers: Mapping[str, str] | None = None) -> None:
        """Sends the status and the headers, which ask proxies to pass each piece on at once."""
        headers = [
            (b"content-type", self._media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            *((name.encode(), value.encode()) for name, value in (own_headers or {}).items()),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, text: str) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def end(self, text: str) -> None:
        """Sends the last piece. Call it outside `while_connected`."""
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": False})
