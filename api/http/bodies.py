"""Receives requests' bodies and has the worker read them, with a bound on what all of them may hold meanwhile."""

from collections.abc import Callable
from typing import TypeVar

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from strata.api.http.asgi import engine_of, while_connected
from strata.api.http.exchange import MAX_BODY_BYTES, BodyTooLargeError, read_body
from strata.errors import BusyError
from strata.kernels.sizes import MIB
from strata.text.messages import Json
from strata.text.preparer import Preparer

T = TypeVar("T")
MAX_HELD_BYTES = 4 * MAX_BODY_BYTES  # of all bodies that are arriving or waiting for the worker
SMALL_BODY_BYTES = MIB // 4  # a body of this size passes even then, so that large uploads cannot shut chats out
MAX_WAITING_BODIES = 256  # this also bounds what the small ones hold
_ENCODINGS = ("identity", "gzip", "deflate")
_STALL_TIMEOUT_S = 60


class BodyReader:
    """Reads the bodies of one app's requests, and counts what they hold. The app owns it.

    An upload that sends nothing for `stall_timeout_s` gets a 408, since it would keep its share of the bound for ever.
    """

    def __init__(self, stall_timeout_s: float = _STALL_TIMEOUT_S) -> None:
        self._stall_timeout_s = stall_timeout_s
        self._held_bytes = 0
        self._waiting_bodies = 0

    async def read(self, request: Request, reader: Callable[[Preparer, Json], T]) -> T:
        """Returns what `reader` makes of the body in the worker. Raises ClientDisconnect if the client leaves first.

        Even the JSON is parsed in the worker, because that of a long conversation takes longer than a decode window.
        """
        engine = engine_of(request)
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in _ENCODINGS:
            raise HTTPException(415, f"Strata cannot read the content encoding {encoding[:40]!r}. Use gzip, or none.")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise BodyTooLargeError
        is_zipped = encoding != "identity"

        body = await self._receive(request)
        if self._waiting_bodies >= MAX_WAITING_BODIES:
            raise BusyError(f"{MAX_WAITING_BODIES} requests wait to be tokenized already. Try again later.")
        self._waiting_bodies += 1
        self._held_bytes += len(body)
        try:
            return await while_connected(request.receive, engine.prepare, read_body, reader, body, is_zipped)
        finally:
            self._waiting_bodies -= 1
            self._held_bytes -= len(body)

    async def _receive(self, request: Request) -> bytes:
        """Returns the whole body. Its bytes count as held only while this runs."""
        stream = request.stream()
        chunks: list[bytes] = []
        size_bytes = 0
        try:
            while True:
                with anyio.fail_after(self._stall_timeout_s):
                    chunk = await anext(stream, None)
                if chunk is None:
                    return b"".join(chunks)
                chunks.append(chunk)
                size_bytes += len(chunk)
                self._held_bytes += len(chunk)
                if size_bytes > MAX_BODY_BYTES:
                    raise BodyTooLargeError
                if size_bytes > SMALL_BODY_BYTES and self._held_bytes > MAX_HELD_BYTES:
                    raise BusyError(
                        f"{MAX_HELD_BYTES // MIB} MiB of requests wait to be read already. Try again later."
                    )
        except TimeoutError:
            raise HTTPException(408, f"No more of the request's body came for {self._stall_timeout_s:g} s.") from None
        finally:
            self._held_bytes -= size_bytes
            chunks.clear()  # an error's traceback keeps this frame for as long as the refusal takes to send
            await stream.aclose()
