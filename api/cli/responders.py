"""The two things that `strata run` can chat with: an engine in this process, and a server."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import httpx

from strata.errors import BusyError, ContextOverflowError, RequestError, StrataError
from strata.events import Finish, Reasoning, Text

if TYPE_CHECKING:
    from strata.api.embedded.engine import Engine

Message = dict[str, Any]
_CONNECT_TIMEOUT_S = 5
_DATA_PREFIX = "data: "


class Listener(Protocol):
    """Takes the text of a reply as it comes. A piece may be empty."""

    def add_reasoning(self, text: str) -> None: ...

    def add_answer(self, text: str) -> None: ...


class Responder(Protocol):
    """Writes the assistant's next turn."""

    async def respond(self, messages: Sequence[Message], listener: Listener) -> Finish:
        """Streams the reply to `listener`, or raises StrataError. Cancellation ends the reply."""


@attrs.frozen
class EngineResponder:
    """Asks an engine, whose configuration has the sampling options."""

    _engine: "Engine"

    async def respond(self, messages: Sequence[Message], listener: Listener) -> Finish:
        async with self._engine.stream(messages) as events:
            async for event in events:
                if isinstance(event, Reasoning):
                    listener.add_reasoning(event.text)
                elif isinstance(event, Text):
                    listener.add_answer(event.text)
        assert isinstance(event, Finish)
        return event


@attrs.frozen
class ServerResponder:
    """Asks a server through Chat Completions, with the same fields each time. `open_server` makes it."""

    _client: httpx.AsyncClient
    _url: str
    _fields: Mapping[str, Any]

    async def check(self) -> None:
        """Raises StrataError unless the server is there and takes the key, before the user types a message."""
        async with self._request("GET", "/v1/models"):
            pass

    async def respond(self, messages: Sequence[Message], listener: Listener) -> Finish:
        body = json.dumps({**self._fields, "messages": messages, "stream": True})
        async with self._request("POST", "/v1/chat/completions", body) as response:
            async for line in response.aiter_lines():
                if not line.startswith(_DATA_PREFIX):
                    continue
                try:
                    finish = _read_chunk(json.loads(line.removeprefix(_DATA_PREFIX)), listener)
                except (json.JSONDecodeError, LookupError, TypeError):
                    raise StrataError(f"{self._url} did not answer as `strata serve` would.") from None
                if finish:
                    return finish
        raise StrataError(f"{self._url} ended the reply early. See its log.")

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, body: str | None = None) -> AsyncIterator[httpx.Response]:
        """Yields a successful response with its body unread. Whatever fails is raised as a StrataError."""
        try:
            async with self._client.stream(method, self._url + path, content=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._refusal(response)
                yield response
        except httpx.LocalProtocolError:  # its message would quote the key
            raise StrataError("The API key cannot be sent in a header. Check --api-key.") from None
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, OverflowError):
            raise StrataError(f"{self._url} is not a server's URL. Give one like http://127.0.0.1:8080.") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cause = str(error) or "it timed out"
            raise StrataError(f"{self._url} cannot be reached ({cause}). Is `strata serve` running there?") from None
        except httpx.HTTPError:
            raise StrataError(f"The connection to {self._url} was lost.") from None

    def _refusal(self, response: httpx.Response) -> StrataError:
        status = response.status_code
        if status == httpx.codes.UNAUTHORIZED:
            return StrataError("The server's API key is missing or wrong. Give it with --api-key or STRATA_API_KEY.")
        try:
            error = response.json()["error"]
            message = str(error["message"])
        except (ValueError, LookupError, TypeError):
            return StrataError(f"{self._url} answered with the status {status}. Is `strata serve` running there?")
        if error.get("code") == "context_length_exceeded" or status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            return ContextOverflowError(message)
        if status == httpx.codes.TOO_MANY_REQUESTS:
            return BusyError(message)
        return RequestError(message) if response.is_client_error else StrataError(message)


def _read_chunk(chunk: Mapping[str, Any], listener: Listener) -> Finish | None:
    """Passes a chunk's text on, and returns the reply's Finish if the chunk is the last."""
    if "error" in chunk:
        raise StrataError(chunk["error"]["message"])
    choice = chunk["choices"][0]
    listener.add_reasoning(choice["delta"].get("reasoning_content") or "")
    listener.add_answer(choice["delta"].get("content") or "")
    if not choice["finish_reason"]:
        return None
    timings = chunk["timings"]
    return Finish(
        reason=choice["finish_reason"],
        prompt_tokens=timings["cache_n"] + timings["prompt_n"],
        reply_tokens=timings["predicted_n"],
        prompt_ms=timings["prompt_ms"],
        reply_ms=timings["predicted_ms"],
        drafts=timings.get("draft_n", 0),
        drafts_accepted=timings.get("draft_n_accepted", 0),
    )


@contextlib.asynccontextmanager
async def open_server(url: str, api_key: str | None, fields: Mapping[str, Any]) -> AsyncIterator[ServerResponder]:
    """Yields a responder for the server at `url`, which may lack its scheme or end in /v1. Raises StrataError."""
    if "://" not in url:
        url = f"http://{url}"
    headers = {b"content-type": b"application/json"}
    if api_key:
        headers[b"authorization"] = b"Bearer " + api_key.strip().encode()
    async with httpx.AsyncClient(
        headers=headers,
        timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
        limits=httpx.Limits(max_keepalive_connections=0),  # the user may be silent for longer than a connection lasts
        trust_env=False,  # the server is the user's own, and a proxy would get its key
    ) as client:
        responder = ServerResponder(client, url.rstrip("/").removesuffix("/v1"), fields)
        await responder.check()
        yield responder
