"""The events that a reply is streamed as, and the `Reply` that collects them. These classes are public.

A stream has any `Scored` events first and one `Finish` last. Each generated token gives one `Text`, and may also give
`Reasoning` or the events of a tool call: `ToolCallStart`, some `ToolCallArguments`, and then `ToolCall`.
"""

from typing import Any, Literal

import attrs


@attrs.frozen
class Token:
    """One token, with the probability that the model gave it."""

    id: int
    data: bytes  # Its UTF-8, which may be only part of a character.
    logprob: float  # The model's own value, before penalties and temperature.
    alternatives: tuple["Token", ...] = ()  # The likeliest tokens, as many as `logprobs` asked for.


@attrs.frozen
class Scored:
    """A token of the prompt with its probability. With `score_prompt`, every token but the first has this event."""

    token: Token


@attrs.frozen
class Text:
    """One generated token, and the text that it adds to the answer.

    The text is empty for a token of the reasoning or of a tool call. Text that could be the start of a character, a
    call or a stop is held back, and comes with a later token.
    """

    text: str
    token: Token


@attrs.frozen
class Reasoning:
    """More of the model's reasoning, without its tags."""

    text: str


@attrs.frozen
class ToolCallStart:
    """The model has begun a call to the tool `name`. The tool's result is to refer to the call by `id`."""

    id: str
    name: str


@attrs.frozen
class ToolCallArguments:
    """More of the JSON object of the call that started last."""

    text: str


@attrs.frozen
class ToolCall:
    """The call that started last is complete. One that was cut off or malformed never gets this event."""

    id: str
    name: str
    arguments: str  # The text of a JSON object.


@attrs.frozen
class Finish:
    """The last event of a reply, which says why it ended and what it cost."""

    reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    reply_tokens: int
    prompt_ms: float  # The time from the start of prefill to the first token.
    reply_ms: float  # The time from the first token to the last.
    drafts: int  # The draft tokens that were verified, whether or not they were accepted.
    drafts_accepted: int
    prompt_passes: tuple[str, ...] = ()  # The size and order of each prefill pass, and the reason for them.
    cached_tokens: int = 0  # The prompt's tokens that came from the prefix cache.
    reasoning_tokens: int = 0  # The reply's tokens that were reasoning.
    stop_text: str | None = None  # The text in `stop` that ended the reply.
    checkpoints: int | None = None  # How many checkpoints the prefix cache holds of this conversation.
    parted_at: int | None = None  # If the prompt began as a cached conversation does, its first different position.

    @property
    def decoded_tokens(self) -> int:
        """The tokens that `reply_ms` times, and that every decode speed counts. The first token comes from prefill."""
        return max(self.reply_tokens - 1, 0)


Event = Scored | Text | Reasoning | ToolCallStart | ToolCallArguments | ToolCall | Finish


@attrs.frozen
class Reply:
    """A whole reply, collected from its events. `tool_calls` holds only the calls that are complete."""

    text: str
    tokens: tuple[Token, ...]
    finish: Finish
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, for the next request's `messages`."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text, "reasoning_content": self.reasoning, "tool_calls": calls}
