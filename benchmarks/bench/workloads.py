"""What `strata bench` asks of a server, and the rows that it makes of the answers. docs/bench.md describes each."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import attrs

from strata.benchmarks.bench.client import Client, Json, Timed, tagged, user
from strata.benchmarks.bench.method import REPLY_TOKENS, SHORT_PROMPT
from strata.benchmarks.bench.report import Row

# A prompt of more than 144 tokens is read by passes.
SIZES = (16, 32, 64, 96, 128, 144, 146, 192, 256, 512, *(1024 << n for n in range(7)))
_QUESTIONS = (
    "Explain how a hash table deals with collisions.",
    "Why do the seasons change? Answer for a child of ten.",
    "Write a Python function that merges two sorted lists.",
)
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {p: {"type": "string"} for p in names}, "required": names},
        },
    }
    for name, description, names in (
        ("read_file", "Returns the text of a file.", ["path"]),
        ("write_file", "Replaces the text of a file.", ["path", "text"]),
        ("search", "Lists the lines under a folder that match a pattern.", ["pattern", "folder"]),
        ("run", "Runs a shell command, and returns its output.", ["command"]),
    )
]
_SYSTEM = "You maintain a manual. Sum up each part that you are shown. Use a tool only when you are asked to."


class Skipped(Exception):
    """The workload does not suit this server or these options."""


@attrs.frozen
class Plan:
    client: Client
    runs: int
    clients: int
    long: bool = False
    sizes: Sequence[int] = SIZES
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter  # shows the progress through a loop

    def need(self, tokens: float) -> None:
        if self.client.context and tokens > self.client.context:
            raise Skipped(f"it needs a context of {tokens:,.0f} tokens, and has {self.client.context:,}")

    def repeat(self, request: Callable[[], Timed]) -> list[Timed]:
        return [request() for _ in self.track(range(self.runs))]

    def at_once(self, request: Callable[[int], Timed]) -> list[list[Timed]]:
        if self.clients == 1:
            raise Skipped("--clients is 1")
        with ThreadPoolExecutor(self.clients) as threads:
            return [list(threads.map(request, range(self.clients))) for _ in self.track(range(self.runs))]


def _rates(pairs: Iterable[tuple[float, float | None]]) -> list[float]:
    return [tokens / seconds for tokens, seconds in pairs if tokens > 0 and seconds]


def _by_either(name: str, unit: str, server: list[float], client: list[float], size: int | None = None) -> Row:
    return Row(name, unit, server, "server", client, size) if server else Row(name, unit, client, size=size)


def _decoding(name: str, timed: list[Timed]) -> Row:
    server = _rates((one.decoded, one.server_decode_s) for one in timed)
    return _by_either(name, "tok/s", server, _rates((one.decoded, one.last_at - one.first_at) for one in timed))


def _reading(name: str, timed: list[Timed], size: int | None = None) -> Row:
    server = _rates((one.fresh, one.server_prompt_s) for one in timed)
    return _by_either(name, "tok/s", server, _rates((one.fresh, one.first_at - one.sent_at) for one in timed), size)


def _first_token(name: str, timed: list[Timed]) -> Row:
    return Row(f"{name}: first token", "ms", [one.first_token_ms for one in timed])


def _follow_ups(name: str, timed: list[Timed]) -> Iterator[Row]:
    yield _first_token(name, timed)
    yield Row(f"{name}: fresh", "tokens", [one.fresh for one in timed if one.cached is not None], "")
    yield Row(f"{name}: cached", "tokens", [one.cached for one in timed if one.cached is not None], "")


class _Conversation:
    def __init__(self, client: Client, *messages: Json, **fields: Any) -> None:
        self._client, self._messages, self._fields = client, list(messages), fields

    def say(self, text: str, reply_tokens: int = 4) -> Timed:
        """Short replies keep a turn small even if they come back as other tokens than the model chose."""
        self._messages.append(user(text if self._messages else tagged(text)))
        timed = self._client.chat(self._messages, reply_tokens, **self._fields)
        self._messages.append({"role": "assistant", "content": timed.text})
        return timed

    def small_turn(self) -> Timed:
        """About 20 new tokens, with the template's own."""
        return self.say(self._client.words(5))


def decode(plan: Plan) -> Iterator[Row]:
    plan.need(SHORT_PROMPT + REPLY_TOKENS)
    yield _decoding("decode", plan.repeat(lambda: plan.client.complete(SHORT_PROMPT, REPLY_TOKENS)))


def together(plan: Plan) -> Iterator[Row]:
    """The clients' clock counts here, since the server's leaves out the wait for a slot."""
    plan.need(SHORT_PROMPT + REPLY_TOKENS)
    runs = plan.at_once(lambda _: plan.client.complete(SHORT_PROMPT, REPLY_TOKENS))
    client = _rates(
        (sum(one.decoded for one in run), max(one.last_at for one in run) - min(one.first_at for one in run))
        for run in runs
    )
    server = [sum(_rates((one.decoded, one.server_decode_s) for one in run)) for run in runs if plan.client.has_timings]
    yield Row(f"{plan.clients} clients together", "tok/s", client, "client", server)


def prompt(label: str, size: int, reply_tokens: int, plan: Plan) -> Iterator[Row]:
    plan.need(size + reply_tokens)
    timed = plan.repeat(lambda: plan.client.complete(size, reply_tokens))
    yield _reading(f"{label} prompt", timed)
    if reply_tokens > 1:
        yield _decoding(f"decode after {label}", timed)


def chat(plan: Plan) -> Iterator[Row]:
    timed = [_Conversation(plan.client).say(question, 100) for question in plan.track(_QUESTIONS * plan.runs)]
    yield _decoding("chat: decode", timed)
    yield _first_token("chat", timed)


def text(size: int, plan: Plan) -> Iterator[Row]:
    plan.need(1.05 * size)
    client, name = plan.client, f"{size >> 10}K text"
    timed = plan.repeat(lambda: _Conversation(client).say(f"{client.words(size)}\nWhat are these words about?", 24))
    yield _reading(f"{name}: prompt", timed)
    yield _first_token(name, timed)


def agent(plan: Plan) -> Iterator[Row]:
    plan.need(11_000)
    runs = []
    for _ in plan.track(range(plan.runs)):
        talk = _Conversation(plan.client, {"role": "system", "content": tagged(_SYSTEM)}, tools=_TOOLS)
        turns = [f"{plan.client.passage(1800, index)}\nSum this part up." for index in range(5)]
        runs.append([talk.say(turn, 64) for turn in ("Say how you will go about it.", *turns)])
    follow_ups = [one for run in runs for one in run[1:]]
    yield _decoding("agent: decode", follow_ups)
    yield _first_token("agent", follow_ups)
    if all(one.cached is not None for one in follow_ups):
        hits = [100 * sum(one.cached or 0 for one in run[1:]) / sum(o.prompt_tokens for o in run[1:]) for run in runs]
        yield Row("agent: cache hits", "%", hits, "")
        reread = [
            sum(max(0, last.prompt_tokens + last.decoded - (one.cached or 0)) for last, one in itertools.pairwise(run))
            for run in runs
        ]
        yield Row("agent: read again", "tokens", reread, "")


def clients(plan: Plan) -> Iterator[Row]:
    runs = plan.at_once(lambda n: _Conversation(plan.client).say(_QUESTIONS[n % len(_QUESTIONS)], 128))
    name, timed = f"{plan.clients} chats", [one for run in runs for one in run]
    total = _rates(
        (sum(1 + one.decoded for one in run), max(one.last_at for one in run) - min(one.sent_at for one in run))
        for run in runs
    )
    yield Row(f"{name}: total", "tok/s", total)
    yield _first_token(name, timed)
    yield Row(f"{name}: latency", "ms", [1000 * (one.last_at - one.sent_at) for one in timed])


def alternating(plan: Plan) -> Iterator[Row]:
    """Three conversations take turns, so each return follows two others and only three long prompts are read."""
    plan.need(1024)
    size = 30_000 if plan.long else 4000
    size = min(size, (plan.client.context or 2 * size) * 85 // 100)
    talks = [_Conversation(plan.client) for _ in range(3)]
    for talk in plan.track(talks):
        talk.say(plan.client.words(size))
    timed = [talks[n % len(talks)].small_turn() for n in plan.track(range(plan.runs))]
    yield from _follow_ups(f"back to {size / 1000:.3g}K", timed)


def turns(plan: Plan) -> Iterator[Row]:
    count = 5 * plan.runs
    plan.need(600 + 50 * count)
    talk = _Conversation(plan.client)
    talk.say(plan.client.words(500))
    pairs = []
    for _ in plan.track(range(count)):
        turn = talk.small_turn()
        pairs.append((turn, plan.client.complete(turn.fresh, 4)))
    yield from _follow_ups("small turn", [turn for turn, _ in pairs])
    yield _first_token("as many cold tokens", [cold for _, cold in pairs])


def _beside_a_stream(client: Client, size: int) -> tuple[Timed, float]:
    """A prompt that is read while another reply streams, and that reply's longest pause in ms."""
    stream = client.arrivals(client.room(2048, beside=size))
    arrivals = list(itertools.islice(stream, 8))
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(client.complete, size, 1)
        for at in stream:
            arrivals.append(at)
            if reading.done() and at > reading.result().last_at:
                return reading.result(), 1000 * max(b - a for a, b in itertools.pairwise(arrivals[7:]))
    raise Skipped("the stream ended before the prompt was read, as when a server runs one request at a time")


def interference(plan: Plan) -> Iterator[Row]:
    size = 32768 if plan.long else 4096
    plan.need(size + 1024)
    runs = [(*_beside_a_stream(plan.client, size), plan.client.complete(size, 1)) for _ in plan.track(range(plan.runs))]
    name = f"{size >> 10}K beside a stream"
    yield Row(f"{name}: longest pause", "ms", [pause_ms for _, pause_ms, _ in runs])
    yield _first_token(name, [beside for beside, _, _ in runs])
    yield Row(f"{name}: over alone", "x", [beside.first_token_ms / alone.first_token_ms for beside, _, alone in runs])


def sizes(plan: Plan) -> Iterator[Row]:
    plan.need(min(plan.sizes) + 1)
    for size in plan.track([n for n in sorted(plan.sizes) if n < (plan.client.context or n + 1)]):
        timed = [plan.client.complete(size, 1) for _ in range(plan.runs)]
        server = [1000 * one.server_prompt_s for one in timed if one.server_prompt_s]
        yield _reading(f"{size:,} tokens: speed", timed, size)
        yield _by_either(f"{size:,} tokens: time", "ms", server, [one.first_token_ms for one in timed], size)


WORKLOADS: dict[str, Callable[[Plan], Iterator[Row]]] = {
    "decode": decode,
    "together": together,
    "prompt-600": partial(prompt, "600-token", 600, 1),
    "prompt-4k": partial(prompt, "4K", 4096, 1),
    "prompt-32k": partial(prompt, "32K", 32768, REPLY_TOKENS),
    "chat": chat,
    "text-4k": partial(text, 4096),
    "text-16k": partial(text, 16384),
    "text-32k": partial(text, 32768),
    "agent": agent,
    "clients": clients,
    "alternating": alternating,
    "turns": turns,
    "interference": interference,
    "sizes": sizes,
}


def by_default(long: bool) -> list[str]:
    return [name for name in WORKLOADS if name != "sizes" and (long or not name.endswith("32k"))]
