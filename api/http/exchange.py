"""What the HTTP APIs have in common. Each only translates: a body into a request, and events into its own JSON."""

import abc
import json
import re
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from strata.api.http.request_fields import ignored_sampling_fields
from strata.errors import BusyError, ContextOverflowError, RequestError, StrataError
from strata.events import Event, Finish
from strata.kernels.sizes import MIB
from strata.text.messages import Json, field, parse_object
from strata.text.preparer import Prepared, Preparer

T = TypeVar("T")
MAX_BODY_BYTES = 32 * MIB  # both as sent and unzipped
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS  # with this window size, zlib tells the two apart by their headers
_ID_BYTES = 12
_START_OF_QUOTATION = re.compile(r"""(^|\s)['"\[{]|:\s|(?<=, not)\s""")
_OPENAI_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class BodyTooLargeError(RequestError):
    """A request's body has more than MAX_BODY_BYTES."""

    def __str__(self) -> str:
        return f"The request's body is larger than {MAX_BODY_BYTES // MIB} MiB."


def read_body(preparer: Preparer, reader: Callable[[Preparer, Json], T], raw: bytes, is_zipped: bool) -> T:
    """This job for the worker unzips and parses a body, and returns what `reader` makes of its JSON object."""
    try:
        if is_zipped:
            raw = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(raw, max_length=MAX_BODY_BYTES + 1)
        if len(raw) > MAX_BODY_BYTES:
            raise BodyTooLargeError
        body = parse_object(raw)
    except (ValueError, zlib.error) as error:
        raise RequestError(f"The request's body is not a valid JSON object: {error}.") from None
    return reader(preparer, body)


def status_of(error: StrataError) -> int:
    """Returns the HTTP status that reports this error."""
    if isinstance(error, BodyTooLargeError):
        return 413
    if isinstance(error, RequestError):
        return 400
    if isinstance(error, BusyError):
        return 429
    return 500


def reason_for_log(error: StrataError) -> str:
    """Returns an error's message without anything that it quotes, since the log holds no text of a request.

    The messages of the engine quote only in quotation marks or brackets, after a colon, or after ", not".
    """
    message = str(error)
    quotation = _START_OF_QUOTATION.search(message)
    if quotation is None or isinstance(error, ContextOverflowError):
        return message
    return message[: quotation.start()] + " ..."


def openai_error(status: int, error: Exception) -> Json:
    """Returns an error's body in OpenAI's shape, which all routes but Anthropic's use."""
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else _OPENAI_ERROR_CODES.get(status)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def _phase_timings(phase: str, tokens: int, ms: float, *, timed_tokens: int) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": ms,
        f"{phase}_per_token_ms": ms / timed_tokens if timed_tokens else None,
        f"{phase}_per_second": 1000 * timed_tokens / ms if ms else None,
    }


def timings(finish: Finish, decoded_tokens: int) -> Json:
    """Returns a reply's `timings`, which are llama-server's fields and Strata's own `prompt_passes`.

    `finish` may be the sum of several choices, so the caller says how many tokens its `reply_ms` has timed.
    """
    fresh_tokens = finish.prompt_tokens - finish.cached_tokens
    return {
        "cache_n": finish.cached_tokens,
        **_phase_timings("prompt", fresh_tokens, finish.prompt_ms, timed_tokens=fresh_tokens),
        **_phase_timings("predicted", finish.reply_tokens, finish.reply_ms, timed_tokens=decoded_tokens),
        "draft_n": finish.drafts,
        "draft_n_accepted": finish.drafts_accepted,
        "prompt_passes": finish.prompt_passes,
    }


def skipped_tools_field(skipped: Sequence[str]) -> Json:
    """Returns the field of a reply that tells the client which types of its tools the model was not offered."""
    return {"skipped_tools": list(dict.fromkeys(skipped))} if skipped else {}


def new_id(prefix: str) -> str:
    """Returns a random id for a reply or one of its parts."""
    return prefix + secrets.token_hex(_ID_BYTES)


class Exchange(abc.ABC):
    """One request and its reply, in the terms of one HTTP API.

    The worker makes it from the request's body, and sends it to the server, where a Generation owns it. The Generation
    runs the `requests`, and gives their events either all together to `response`, or one by one to `chunks`. A chunk is
    the JSON of one server-sent event.
    """

    prepared: Prepared  # the first of the `requests`. Any others have the same grammar.

    def __init__(self, preparer: Preparer, body: Json) -> None:
        self.is_streamed = field(body, "stream", bool, False)
        self.ignored_fields = ignored_sampling_fields(body)
        self._model_name = preparer.name
        self._created_at = int(time.time())

    @property
    def requests(self) -> Sequence[Prepared]:
        """What the engine is to run. Only an API whose replies have several choices has more than one."""
        return [self.prepared]

    @abc.abstractmethod
    def response(self, *replies: Sequence[Event]) -> Json:
        """Returns the body of a reply that is not streamed, from each request's events, which end with its Finish."""

    def opening(self) -> list[Json]:
        """Returns the chunks with which a stream begins, before any event."""
        return []

    @abc.abstractmethod
    def chunks(self, event: Event, index: int = 0) -> list[Json]:
        """Returns the chunks that tell the client of the next event of the request `index`. There may be none."""

    @abc.abstractmethod
    def keep_alive(self) -> str:
        """Returns the text that a silent stream sends, which adds nothing to the reply."""

    @abc.abstractmethod
    def failure(self, error: StrataError) -> Json:
        """Returns the last chunk of a stream that has failed."""

    def closing(self) -> str:
        """Returns the text that follows the last chunk of a stream that has finished."""
        return ""

    def frame(self, chunk: Json) -> str:
        """Returns a chunk as the text of a server-sent event."""
        return f"event: {chunk['type']}\ndata: {json.dumps(chunk)}\n\n"
