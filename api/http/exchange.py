"""What the HTTP APIs have in common. Each only translates: a body to a ChatRequest, and events to its own JSON."""

import abc
import json
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from strata.errors import BusyError, ContextOverflowError, RequestError, StrataError
from strata.events import Event, Finish
from strata.text.messages import Json, field, parse_object
from strata.text.preparer import Prepared, Preparer

T = TypeVar("T")
MAX_BODY_BYTES = 32 << 20


class BodyTooLargeError(RequestError):
    def __str__(self) -> str:
        return f"The request's body is larger than {MAX_BODY_BYTES >> 20} MiB."


def read_body(preparer: Preparer, reader: Callable[[Preparer, Json], T], raw: bytes, is_zipped: bool) -> T:
    """Runs in the worker."""
    try:
        if is_zipped:
            raw = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(raw, MAX_BODY_BYTES + 1)  # gzip or deflate
        if len(raw) > MAX_BODY_BYTES:
            raise BodyTooLargeError
        body = parse_object(raw)
    except (ValueError, zlib.error) as error:
        raise RequestError(f"The request's body is not a valid JSON object: {error}.") from None
    return reader(preparer, body)


def status_of(error: StrataError) -> int:
    kinds = {BodyTooLargeError: 413, RequestError: 400, BusyError: 429, StrataError: 500}
    return next(status for kind, status in kinds.items() if isinstance(error, kind))


def openai_error(status: int, error: Exception) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else code
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def timings(finish: Finish) -> Json:
    """llama-server's fields, and one more."""
    fields: Json = {"cache_n": finish.cached_tokens}
    for name, n, ms in (
        ("prompt", finish.prompt_tokens - finish.cached_tokens, finish.prompt_ms),
        ("predicted", finish.reply_tokens, finish.reply_ms),
    ):
        fields |= {
            f"{name}_n": n,
            f"{name}_ms": ms,
            f"{name}_per_token_ms": ms / n if n else None,
            f"{name}_per_second": 1000 * n / ms if ms else None,
        }
    return fields | {
        "draft_n": finish.drafts,
        "draft_n_accepted": finish.drafts_accepted,
        "prompt_passes": finish.prompt_passes,
    }


def skipped_tools_field(skipped: Sequence[str]) -> Json:
    """Returns the field of a reply that tells the client which types of its tools the model was not offered."""
    return {"skipped_tools": list(dict.fromkeys(skipped))} if skipped else {}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Exchange(abc.ABC):
    """One request, made in the worker from its body. The server runs `prepared`, and gives its events either one by
    one to `chunks`, or all together to `response`."""

    prepared: Prepared

    def __init__(self, preparer: Preparer, body: Json) -> None:
        self.is_streamed = field(body, "stream", bool, False)
        self._model, self._created = preparer.name, int(time.time())

    def opening(self) -> list[Json]:
        return []

    @abc.abstractmethod
    def chunks(self, event: Event) -> list[Json]: ...

    @abc.abstractmethod
    def response(self, events: Sequence[Event]) -> Json: ...

    @abc.abstractmethod
    def keep_alive(self) -> str: ...

    @abc.abstractmethod
    def failure(self, error: StrataError) -> Json:
        """The last chunk of a stream that failed."""

    def closing(self) -> str:
        """The end of a stream that finished."""
        return ""

    def frame(self, chunk: Json) -> str:
        """As a server-sent event."""
        return f"event: {chunk['type']}\ndata: {json.dumps(chunk)}\n\n"
