"""Serves an ASGI app on Hypercorn, so that whatever happens in one connection stays in it.

Hypercorn has no hooks for this. So this module subclasses two of its private classes, and pyproject.toml bounds its
version. tests/api/http/test_connections.py has a test for each change.
"""

import contextlib
import logging
import socket
import string
from typing import Any, cast
from urllib.parse import quote_from_bytes

import h2.errors
import h2.events
import h2.exceptions
import hypercorn.protocol
import hypercorn.trio.run
import trio
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.trio.tcp_server import TCPServer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strata.errors import ungrouped

log = logging.getLogger(__name__)
_IDLE_TIMEOUT_S = 120  # proxies keep idle connections for 90 s
_LINGER_S = 10  # for a refused client to finish sending
_SEND_BYTES = 1 << 16  # a client that takes this much within the idle timeout has not stalled


class _Connection(TCPServer):
    """One client's TCP connection. Hypercorn makes and runs one for each."""

    async def run(self) -> None:
        """Serves the connection. An error ends only the connection, where Hypercorn's would end the server."""
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._close_when_cancelled)
                    await super().run()
                    nursery.cancel_scope.cancel()
        except Exception as error:
            log.warning("a connection ended with %s", type(error).__name__)  # its message may quote the request

    async def _close_when_cancelled(self) -> None:
        """Closes the socket when the server stops, which wakes a send that waits for a client that does not read."""
        try:
            await trio.sleep_forever()
        finally:
            await trio.aclose_forcefully(self.stream)

    async def protocol_send(self, event: Event) -> None:
        """Sends as Hypercorn does, but drops a client that has stopped reading, whose reply would pile up for ever."""
        if not isinstance(event, RawData):
            await super().protocol_send(event)
            return
        async with self.send_lock:
            try:
                for start in range(0, len(event.data), _SEND_BYTES):
                    # Shielded, because half of a frame would break the other streams of an HTTP/2 connection.
                    with trio.fail_after(self.config.keep_alive_timeout, shield=True):
                        await self.stream.send_all(event.data[start : start + _SEND_BYTES])
            # The stream is busy only while Hypercorn closes it, which it does without the lock.
            except (trio.TooSlowError, trio.BrokenResourceError, trio.ClosedResourceError, trio.BusyResourceError):
                await trio.aclose_forcefully(self.stream)
                await self.protocol.handle(Closed())

    async def _read_data(self) -> None:
        """Reads until the client closes. Hypercorn would then keep the socket until the idle timeout."""
        await super()._read_data()
        await self.idle_task.stop()


class _Http2(H2Protocol):
    """HTTP/2 on one connection, in which a bad or refused request does not end the others."""

    async def _handle_events(self, events: list[h2.events.Event]) -> None:
        for event in events:  # one at a time, since a stream can end while an earlier event is handled
            if isinstance(event, h2.events.DataReceived) and event.stream_id not in self.streams:
                # The reply has gone out before the whole body came in.
                self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.RequestReceived):
                await self._handle_request(event)
            else:
                await super()._handle_events([event])
        await self._flush()

    async def _handle_request(self, request: h2.events.RequestReceived) -> None:
        """Hands Hypercorn a request only with a method and a path in ASCII, as it takes those for granted."""
        fields = dict(request.headers)
        if not fields[b":method"].isascii() or b":path" not in fields:
            with contextlib.suppress(h2.exceptions.StreamClosedError):  # the client may have reset it already
                self.connection.reset_stream(request.stream_id, h2.errors.ErrorCodes.PROTOCOL_ERROR)
            return
        path = quote_from_bytes(fields[b":path"], safe=string.punctuation).encode()
        headers: list[Any] = [(name, path if name == b":path" else value) for name, value in request.headers]
        await super()._handle_events([h2.events.RequestReceived(stream_id=request.stream_id, headers=headers)])


class _BodyDrain:
    """Stands between Hypercorn and the app for one request, and discards the part of the body that the app leaves.

    Hypercorn stops reading a connection while a body waits for the app, and cannot even end the reply then. And a
    socket that is closed with unread data is reset, which loses the refusal for a client that is still sending.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._is_http_2 = scope["http_version"] == "2"
        headers = Headers(scope=scope)
        has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        self._is_body_left = self._is_http_2 or has_body  # HTTP/2 needs neither header for a body

    async def receive(self) -> Message:
        message = await self._receive()
        if not message.get("more_body"):
            self._is_body_left = False
        return message

    async def send(self, message: Message) -> None:
        if not self._is_body_left or message.get("more_body"):
            await self._send(message)
        elif message["type"] == "http.response.start":
            closing = [] if self._is_http_2 else [(b"connection", b"close")]
            await self._send({**message, "headers": [*message["headers"], *closing]})
        else:
            await self._end_early(message)

    async def _end_early(self, last_message: Message) -> None:
        """Sends the reply's last message while the body may still be coming."""
        await self._send({**last_message, "more_body": True})
        if not self._is_http_2:  # there the connection stays open, so nothing is reset
            with trio.move_on_after(_LINGER_S):
                while self._is_body_left:
                    await self.receive()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._discard_everything)
            await self._send({"type": "http.response.body"})
            nursery.cancel_scope.cancel()

    async def _discard_everything(self) -> None:
        while True:
            await self._receive()


async def serve_connections(
    app: ASGIApp,
    listener: socket.socket,
    idle_timeout_s: float = _IDLE_TIMEOUT_S,
    *,
    task_status: trio.TaskStatus[Any] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serves `app` until it is cancelled, which closes every connection at once. It takes over the listening socket.

    A connection is closed after `idle_timeout_s` without a request, or without its client reading what is sent.
    """

    async def draining_app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            drain = _BodyDrain(scope, receive, send)
            await app(scope, drain.receive, drain.send)
        else:
            await app(scope, receive, send)

    vars(hypercorn.trio.run)["TCPServer"] = _Connection
    vars(hypercorn.protocol)["H2Protocol"] = _Http2
    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.keep_alive_timeout = idle_timeout_s
    config.errorlog = logging.getLogger("hypercorn")
    await hypercorn.trio.serve(cast(Any, draining_app), config, task_status=task_status)
