"""What `strata bench` asks of a server. Each workload yields rows of the report, and docs/bench.md describes it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import attrs

from strata.benchmarks.bench import rows
from strata.benchmarks.bench.client import Client, Json, TimedReply, user_message, with_unique_start
from strata.benchmarks.bench.method import REPLY_TOKENS, SHORT_PROMPT
from strata.benchmarks.bench.results import Clock, Row

# The sizes are dense around 144 tokens, above which a prompt is read by prefill passes.
SIZES = (16, 32, 64, 96, 128, 144, 146, 192, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)

_QUESTIONS = (
    "Explain how a hash table deals with collisions.",
    "Why do the seasons change? Answer for a child of ten.",
    "Write a Python function that merges two sorted lists.",
)
# A reply may come back in the next prompt as other tokens than the model chose. If it is short, few are read again.
_SHORT_REPLY_TOKENS = 4
_SMALL_TURN_TOKENS = 5  # With the chat template's own, a small turn adds about 20 tokens.
_TOKENS_BEFORE_INTERFERENCE = 8  # A stream has reached its pace by then.


def _tool(name: str, description: str, *parameters: str) -> Json:
    """Returns OpenAI's declaration of a tool whose parameters are all required strings."""
    schema = {
        "type": "object",
        "properties": {parameter: {"type": "string"} for parameter in parameters},
        "required": list(parameters),
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_AGENT_PROMPT = "You maintain a manual. Sum up each part that you are shown. Use a tool only when you are asked to."
_AGENT_TOOLS = [
    _tool("read_file", "Returns the text of a file.", "path"),
    _tool("write_file", "Replaces the text of a file.", "path", "text"),
    _tool("search", "Lists the lines under a folder that match a pattern.", "pattern", "folder"),
    _tool("run", "Runs a shell command, and returns its output.", "command"),
]
_AGENT_PARTS = 5
_AGENT_PART_TOKENS = 1800
_AGENT_CONTEXT = 11_000  # the parts, the tools and the replies, with some to spare


class Skipped(Exception):
    """The workload does not suit this server or these options."""


@attrs.frozen
class Plan:
    """The server to measure and the options of the command line, which every workload is given."""

    client: Client
    runs: int
    clients: int
    long: bool = False
    sizes: Iterable[int] = SIZES
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter  # wraps a loop's items, to show its progress

    def require_context(self, tokens: float) -> None:
        """Skips the workload if the server's context is known to be smaller."""
        if self.client.context and tokens > self.client.context:
            raise Skipped(f"it needs a context of {tokens:,.0f} tokens, and has {self.client.context:,}")

    def each_run(self) -> Iterable[int]:
        return self.track(range(self.runs))

    def run_concurrently(self, request: Callable[[int], TimedReply]) -> list[list[TimedReply]]:
        """Returns the replies of each run, in which all clients call `request` at once, each with its index."""
        if self.clients == 1:
            raise Skipped("--clients is 1")
        with ThreadPoolExecutor(self.clients) as threads:
            return [list(threads.map(request, range(self.clients))) for _ in self.each_run()]


class _Conversation:
    """A chat that grows with each turn, and shares no prefix with any other. `fields` go with every request."""

    def __init__(self, client: Client, system_prompt: str | None = None, **fields: Any) -> None:
        self._client = client
        self._fields = fields
        self._messages: list[Json] = []
        if system_prompt:
            self._messages.append({"role": "system", "content": with_unique_start(system_prompt)})

    def say(self, text: str, reply_tokens: int = _SHORT_REPLY_TOKENS) -> TimedReply:
        if not self._messages:
            text = with_unique_start(text)
        self._messages.append(user_message(text))
        reply = self._client.chat(self._messages, reply_tokens, **self._fields)
        self._messages.append({"role": "assistant", "content": reply.text})
        return reply

    def small_turn(self) -> TimedReply:
        return self.say(self._client.words(_SMALL_TURN_TOKENS))


def decode(plan: Plan) -> Iterator[Row]:
    """Measures one sequence that decodes after a short prompt."""
    plan.require_context(SHORT_PROMPT + REPLY_TOKENS)
    yield rows.decode_speed("decode", [plan.client.complete(SHORT_PROMPT, REPLY_TOKENS) for _ in plan.each_run()])


def _decoded_together(replies: list[TimedReply]) -> tuple[int, float]:
    """Returns the tokens that all decoded, and the seconds from the first token of any to the last of all."""
    seconds = max(reply.last_token_at for reply in replies) - min(reply.first_token_at for reply in replies)
    return sum(reply.decoded_tokens for reply in replies), seconds


def together(plan: Plan) -> Iterator[Row]:
    """Measures several sequences that decode at once.

    The clients' clock counts here, since the server's leaves out the wait for a sequence slot.
    """
    plan.require_context(SHORT_PROMPT + REPLY_TOKENS)
    runs = plan.run_concurrently(lambda _index: plan.client.complete(SHORT_PROMPT, REPLY_TOKENS))
    by_client = rows.speeds(map(_decoded_together, runs))
    by_server = [sum(rows.decode_speeds_by_server(replies)) for replies in runs] if plan.client.has_timings else []
    yield Row(f"{plan.clients} clients together", "tok/s", by_client, clock=Clock.CLIENT, other_clock=by_server)


def prompt(plan: Plan, *, label: str, size: int, reply_tokens: int = 1) -> Iterator[Row]:
    """Measures the prefill of a random prompt, and the decoding after it if the reply has more than one token."""
    plan.require_context(size + reply_tokens)
    replies = [plan.client.complete(size, reply_tokens) for _ in plan.each_run()]
    yield rows.prefill_speed(f"{label} prompt", replies)
    if reply_tokens > 1:
        yield rows.decode_speed(f"decode after {label}", replies)


def chat(plan: Plan) -> Iterator[Row]:
    """Measures greedy answers to ordinary questions."""
    questions = plan.track(_QUESTIONS * plan.runs)
    replies = [_Conversation(plan.client).say(question, reply_tokens=100) for question in questions]
    yield rows.decode_speed("chat: decode", replies)
    yield rows.first_token("chat", replies)


def text(plan: Plan, *, size: int) -> Iterator[Row]:
    """Measures a chat whose one message is that many tokens of random words."""
    plan.require_context(1.05 * size)  # The count of tokens in the words is only an estimate.
    replies = []
    for _ in plan.each_run():
        message = f"{plan.client.words(size)}\nWhat are these words about?"
        replies.append(_Conversation(plan.client).say(message, reply_tokens=24))
    name = f"{size // 1024}K text"
    yield rows.prefill_speed(f"{name}: prompt", replies)
    yield rows.first_token(name, replies)


def _run_agent(client: Client) -> list[TimedReply]:
    """Returns the reply to an agent's opening turn, and then those to each part of the manual."""
    conversation = _Conversation(client, _AGENT_PROMPT, tools=_AGENT_TOOLS)
    messages = ["Say how you will go about it."]
    messages += [f"{client.passage(_AGENT_PART_TOKENS, index)}\nSum this part up." for index in range(_AGENT_PARTS)]
    return [conversation.say(message, reply_tokens=64) for message in messages]


def _percent_cached(replies: list[TimedReply]) -> float:
    return 100 * sum(reply.cached_tokens or 0 for reply in replies) / sum(reply.prompt_tokens for reply in replies)


def _tokens_read_again(replies: list[TimedReply]) -> int:
    """Counts the tokens of a conversation that the server had seen in the turn before, and still did not reuse."""
    total = 0
    for previous, reply in itertools.pairwise(replies):
        seen = previous.prompt_tokens + previous.decoded_tokens
        total += max(0, seen - (reply.cached_tokens or 0))
    return total


def agent(plan: Plan) -> Iterator[Row]:
    """Measures a conversation with tools that grows by a long passage in each turn."""
    plan.require_context(_AGENT_CONTEXT)
    runs = [_run_agent(plan.client) for _ in plan.each_run()]
    follow_ups = [reply for replies in runs for reply in replies[1:]]
    yield rows.decode_speed("agent: decode", follow_ups)
    yield rows.first_token("agent", follow_ups)
    if all(reply.cached_tokens is not None for reply in follow_ups):
        yield Row("agent: cache hits", "%", [_percent_cached(replies[1:]) for replies in runs], clock=Clock.NONE)
        yield Row("agent: read again", "tokens", [_tokens_read_again(replies) for replies in runs], clock=Clock.NONE)


def _answered_together(replies: list[TimedReply]) -> tuple[int, float]:
    """Returns the tokens of all replies, and the seconds from the first request to the last token of all."""
    seconds = max(reply.last_token_at for reply in replies) - min(reply.sent_at for reply in replies)
    return sum(1 + reply.decoded_tokens for reply in replies), seconds


def clients(plan: Plan) -> Iterator[Row]:
    """Measures several chats that start at once, as their users see them."""

    def ask(index: int) -> TimedReply:
        return _Conversation(plan.client).say(_QUESTIONS[index % len(_QUESTIONS)], reply_tokens=128)

    runs = plan.run_concurrently(ask)
    replies = list(itertools.chain.from_iterable(runs))
    name = f"{plan.clients} chats"
    yield Row(f"{name}: total", "tok/s", rows.speeds(map(_answered_together, runs)))
    yield rows.first_token(name, replies)
    yield Row(f"{name}: latency", "ms", [1000 * (reply.last_token_at - reply.sent_at) for reply in replies])


def alternating(plan: Plan) -> Iterator[Row]:
    """Measures the return to a long conversation.

    Three conversations take turns, so each return follows two others and only three long prompts are read.
    """
    plan.require_context(1024)
    size = 30_000 if plan.long else 4000
    if plan.client.context:
        size = min(size, plan.client.context * 85 // 100)  # The rest is for the turns, and for words that run long.
    conversations = [_Conversation(plan.client) for _ in range(3)]
    for conversation in plan.track(conversations):
        conversation.say(plan.client.words(size))
    replies = [conversations[run % len(conversations)].small_turn() for run in plan.each_run()]
    yield from rows.follow_ups(f"back to {size / 1000:.3g}K", replies)


def turns(plan: Plan) -> Iterator[Row]:
    """Measures small turns of one conversation, each beside a new prompt of as many tokens as the turn had to read."""
    count = 5 * plan.runs
    plan.require_context(600 + 50 * count)  # the opening message and the turns, each with some to spare
    conversation = _Conversation(plan.client)
    conversation.say(plan.client.words(500))
    small_turns = []
    cold_prompts = []
    for _ in plan.track(range(count)):
        turn = conversation.small_turn()
        small_turns.append(turn)
        cold_prompts.append(plan.client.complete(turn.fresh_tokens, _SHORT_REPLY_TOKENS))
    yield from rows.follow_ups("small turn", small_turns)
    yield rows.first_token("as many cold tokens", cold_prompts)


@attrs.frozen
class _Interference:
    """A prompt that was read while another reply streamed, and the longest pause in that stream meanwhile."""

    reply: TimedReply
    longest_pause_ms: float


def _prefill_beside_a_stream(client: Client, size: int) -> _Interference:
    stream = client.token_arrivals(client.tokens_that_fit(2048, in_other_use=size))
    undisturbed = list(itertools.islice(stream, _TOKENS_BEFORE_INTERFERENCE))
    arrivals = undisturbed[-1:]
    with ThreadPoolExecutor(1) as thread:
        prefill = thread.submit(client.complete, size, reply_tokens=1)
        for arrived_at in stream:
            arrivals.append(arrived_at)
            if prefill.done() and arrived_at > prefill.result().last_token_at:
                longest_pause_s = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
                return _Interference(prefill.result(), longest_pause_ms=1000 * longest_pause_s)
    raise Skipped("the stream ended before the prompt was read, as when a server runs one request at a time")


def interference(plan: Plan) -> Iterator[Row]:
    """Measures what a long prompt and a streaming reply cost each other."""
    size = 32768 if plan.long else 4096
    plan.require_context(size + 1024)  # The stream needs room to outlast the prompt.
    runs = []
    slowdowns = []
    for _ in plan.each_run():
        run = _prefill_beside_a_stream(plan.client, size)
        alone = plan.client.complete(size, reply_tokens=1)
        runs.append(run)
        slowdowns.append(run.reply.first_token_ms / alone.first_token_ms)
    name = f"{size // 1024}K beside a stream"
    yield Row(f"{name}: longest pause", "ms", [run.longest_pause_ms for run in runs])
    yield rows.first_token(name, [run.reply for run in runs])
    yield Row(f"{name}: over alone", "x", slowdowns)


def sizes(plan: Plan) -> Iterator[Row]:
    """Measures prefill at each size that fits the context, as the points of a curve."""
    plan.require_context(min(plan.sizes) + 1)
    context = plan.client.context
    fitting = [size for size in sorted(plan.sizes) if not context or size < context]
    for size in plan.track(fitting):
        replies = [plan.client.complete(size, reply_tokens=1) for _ in range(plan.runs)]
        yield rows.prefill_speed(f"{size:,} tokens: speed", replies, size)
        yield rows.prefill_time(f"{size:,} tokens: time", replies, size)


WORKLOADS: dict[str, Callable[[Plan], Iterator[Row]]] = {
    "decode": decode,
    "together": together,
    "prompt-600": partial(prompt, label="600-token", size=600),
    "prompt-4k": partial(prompt, label="4K", size=4096),
    "prompt-32k": partial(prompt, label="32K", size=32768, reply_tokens=REPLY_TOKENS),
    "chat": chat,
    "text-4k": partial(text, size=4096),
    "text-16k": partial(text, size=16384),
    "text-32k": partial(text, size=32768),
    "agent": agent,
    "clients": clients,
    "alternating": alternating,
    "turns": turns,
    "interference": interference,
    "sizes": sizes,
}


def default_workloads(*, long: bool, with_sizes: bool) -> list[str]:
    """Returns the names of the workloads that run without --only."""
    left_out = set()
    if not long:
        left_out |= {"prompt-32k", "text-32k"}
    if not with_sizes:
        left_out.add("sizes")
    return [name for name in WORKLOADS if name not in left_out]
