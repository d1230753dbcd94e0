"""Sends timed requests to an OpenAI-compatible server, and finds out what that server takes."""

import contextlib
import functools
import json
import random
import re
import secrets
import time
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import attrs
import httpx

from strata.benchmarks.bench.method import SAMPLING, SHORT_PROMPT, WARM_UP_TOKENS
from strata.errors import StrataError

Json = dict[str, Any]

_EXTENSIONS = ("ignore_eos", "top_k", "min_p", "chat_template_kwargs")
# How a random prompt may be sent, best first.
_IDS, _TEXT, _CHAT, _PLAIN_CHAT = "token ids", "text", "chat messages", "chat messages, with OpenAI's fields only"
_WORDS = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))  # Python's help texts
_PROBE_WORDS = 300
# What talking to a server raises when it is absent, or when its answers lack the shape of OpenAI's.
PROTOCOL_ERRORS = (httpx.HTTPError, httpx.InvalidURL, AttributeError, LookupError, TypeError, ValueError)


class ServerError(StrataError):
    """The server refused a request, or its reply cannot be measured."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@attrs.frozen
class Timed:
    """One request. The first token belongs to the prompt, so decoding covers `decoded` tokens after it."""

    text: str
    fresh: int
    cached: int | None  # None if the server does not say, as with its two times
    decoded: int
    server_prompt_s: float | None
    server_decode_s: float | None
    sent_at: float
    first_at: float
    last_at: float

    @property
    def prompt_tokens(self) -> int:
        return self.fresh + (self.cached or 0)

    @property
    def first_token_ms(self) -> float:
        return 1000 * (self.first_at - self.sent_at)


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def tagged(text: str) -> str:
    """Starts differently each time, so that no stored prompt helps."""
    return f"{secrets.token_hex(4)} {text}"


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        said = " ".join(response.read().decode(errors="replace").split())[:300]
        advice = " Check --api-key." * (response.status_code == 401)
        message = f"{response.url.path} answered {response.status_code}: {said}{advice}"
        raise ServerError(message, response.status_code)


def _is_token(chunk: Json) -> bool:
    """A chat may open with an empty chunk before its prompt is read."""
    return any(
        "delta" not in choice
        or choice.get("finish_reason")
        or any(value for name, value in choice["delta"].items() if name != "role")
        for choice in chunk.get("choices") or ()
    )


class Client:
    """Making one warms the server up. Several threads may use it at once."""

    def __init__(self, http: httpx.Client, model: str | None, context: int | None) -> None:
        self._http = http
        _check(listing := http.get("/v1/models"))
        served = listing.json()["data"]
        self.model: str = model or served[0]["id"]
        entry: Json = next((one for one in served if one["id"] == self.model), {})
        meta = entry.get("meta") or {}
        self.context: int | None = context or meta.get("n_ctx") or entry.get("max_model_len") or meta.get("n_ctx_train")
        self._ordinary_tokens = meta.get("n_vocab", 0) * 9 // 10  # special tokens are at the end
        for style in (_IDS, _TEXT, _CHAT, _PLAIN_CHAT)[not self._ordinary_tokens :]:
            self.style = style
            try:
                self.has_timings = self.complete(SHORT_PROMPT, self.room(WARM_UP_TOKENS)).server_prompt_s is not None
                break
            except ServerError as error:
                if style == _PLAIN_CHAT or error.status in (401, 403):
                    raise

    def room(self, reply_tokens: int, beside: int = 0) -> int:
        """As many of them as fit after a short prompt, while `beside` tokens of the context are in other use."""
        return min(reply_tokens, self.context - beside - 2 * SHORT_PROMPT) if self.context else reply_tokens

    @functools.cached_property
    def _tokens_per_word(self) -> float:
        """From a sample that has short and long words in their true shares."""
        step = len(_WORDS) // max(1, self.room(8 * _PROBE_WORDS) // 8)
        sample = sorted(_WORDS, key=lambda word: (len(word), word))[step // 2 :: step]
        probes = [tagged(""), tagged(" ".join(sample))]
        if self.style == _TEXT:
            short, long = (self._timed("/v1/completions", {"prompt": text, "max_tokens": 1}) for text in probes)
        else:
            short, long = (self.chat([user(text)], 1) for text in probes)
        return max(1, (long.prompt_tokens - short.prompt_tokens) / len(sample))

    def words(self, tokens: int) -> str:
        """Random words, of about that many tokens."""
        return " ".join(random.choices(_WORDS, k=max(1, round(tokens / self._tokens_per_word))))

    def passage(self, tokens: int, index: int) -> str:
        """Running text, of about that many tokens."""
        count = round(tokens / self._tokens_per_word)
        return " ".join(_WORDS[index * count : (index + 1) * count])

    def chat(self, messages: list[Json], reply_tokens: int, **fields: Any) -> Timed:
        """Greedy and without reasoning, unless `fields` say otherwise."""
        body = {"messages": messages, "max_tokens": reply_tokens, "temperature": 0, "presence_penalty": 0}
        return self._timed("/v1/chat/completions", body | {"chat_template_kwargs": {"enable_thinking": False}} | fields)

    def complete(self, prompt_tokens: int, reply_tokens: int) -> Timed:
        """Prompts are random and never reused."""
        return self._timed(*self._random_request(prompt_tokens, reply_tokens))

    def arrivals(self, reply_tokens: int) -> Iterator[float]:
        """When each token of a reply comes. Closing the iterator cancels the request."""
        return (at for at, chunk in self._chunks(*self._random_request(SHORT_PROMPT, reply_tokens)) if _is_token(chunk))

    def _random_request(self, prompt_tokens: int, reply_tokens: int) -> tuple[str, Json]:
        body = {"max_tokens": reply_tokens, **SAMPLING}
        if self.style == _IDS:
            return "/v1/completions", body | {"prompt": random.choices(range(self._ordinary_tokens), k=prompt_tokens)}
        if self.style == _TEXT:
            return "/v1/completions", body | {"prompt": self.words(prompt_tokens)}
        return "/v1/chat/completions", body | {"messages": [user(self.words(prompt_tokens))]}

    def _chunks(self, route: str, body: Json) -> Iterator[tuple[float, Json]]:
        body = body | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        if self.style == _PLAIN_CHAT:
            body = {name: value for name, value in body.items() if name not in _EXTENSIONS}
        with self._http.stream("POST", route, json=body) as response:
            _check(response)
            pending = b""
            for data in response.iter_bytes():  # iter_lines would also split at a reply's U+2028
                at, (*lines, pending) = time.perf_counter(), (pending + data).split(b"\n")
                for line in lines:
                    if re.match(rb"data: ?\{", line):
                        chunk = json.loads(line[5:].decode(errors="replace"))
                        if chunk.get("error"):
                            raise ServerError(f"{route} failed in its reply: {str(chunk['error'])[:300]}")
                        yield at, chunk

    def _timed(self, route: str, body: Json) -> Timed:
        sent_at, arrivals, text = time.perf_counter(), [], ""
        timings: Json = {}
        usage: Json = {}
        for at, chunk in self._chunks(route, body):
            timings, usage = chunk.get("timings") or timings, chunk.get("usage") or usage
            if _is_token(chunk):
                arrivals.append(at)
                text += chunk["choices"][0].get("delta", {}).get("content") or ""
        if not arrivals or not (timings or usage):
            raise ServerError(f"{route} streamed no reply with `timings` or `usage`, so its tokens cannot be counted.")
        clock = sent_at, arrivals[0], arrivals[-1]
        if timings:
            seconds = timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000
            return Timed(
                text, timings["prompt_n"], timings.get("cache_n"), timings["predicted_n"] - 1, *seconds, *clock
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        fresh = usage["prompt_tokens"] - (cached or 0)
        return Timed(text, fresh, cached, usage["completion_tokens"] - 1, None, None, *clock)


@contextlib.contextmanager
def connect(
    url: str, *, api_key: str | None = None, model: str | None = None, context: int | None = None
) -> Iterator[Client]:
    """Yields a client of the server at `url`, which has been warmed up."""
    with contextlib.ExitStack() as stack:
        try:
            http = httpx.Client(
                base_url=url.rstrip("/").removesuffix("/v1"),
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=httpx.Timeout(3600, connect=5),
                # llama-server closes a connection just after a stream, under the next request.
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                trust_env=False,
            )
            client = Client(stack.enter_context(http), model, context)
        except PROTOCOL_ERRORS as error:
            raise StrataError(f"{url} did not answer as an OpenAI server would ({error!r}). Check --url.") from None
        yield client
