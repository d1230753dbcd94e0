"""Writes the replies of OpenAI's Chat Completions and Completions APIs, whole or as chunks.

A reply has `n` choices for each of its prompts, and each choice is a request of its own to the engine. The scheduler
reads a prompt that several requests share only once.
"""

import json
from collections.abc import Sequence

import attrs

from strata.api.http.exchange import Exchange, new_id, openai_error, status_of, timings
from strata.api.http.openai_choices import ChatChoice, Choice, ChoiceStyle, CompletionChoice, Echo
from strata.api.http.openai_request import read_chat_completions
from strata.api.http.request_fields import refuse_unsupported, sampling_options
from strata.api.http.tokenizer_format import token_ids
from strata.errors import RequestError, StrataError
from strata.events import Event, Finish
from strata.text.messages import Json, field
from strata.text.preparer import Prepared, Preparer

MAX_CHOICES = 64  # An idle server's queue has room for so many.


def _usage(finish: Finish) -> Json:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.reply_tokens,
        "total_tokens": finish.prompt_tokens + finish.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
    }


def _total(finishes: Sequence[Finish], choices_per_prompt: int) -> Finish:
    """Adds up the counts and times of all choices. A prompt counts once, by the choice that read the most of it."""
    readers = [
        min(finishes[first : first + choices_per_prompt], key=lambda finish: finish.cached_tokens)
        for first in range(0, len(finishes), choices_per_prompt)
    ]
    return attrs.evolve(
        readers[0],
        prompt_tokens=sum(finish.prompt_tokens for finish in readers),
        cached_tokens=sum(finish.cached_tokens for finish in readers),
        prompt_ms=sum(finish.prompt_ms for finish in readers),
        prompt_passes=tuple(one for finish in readers for one in finish.prompt_passes),
        reply_tokens=sum(finish.reply_tokens for finish in finishes),
        reasoning_tokens=sum(finish.reasoning_tokens for finish in finishes),
        reply_ms=sum(finish.reply_ms for finish in finishes),
        drafts=sum(finish.drafts for finish in finishes),
        drafts_accepted=sum(finish.drafts_accepted for finish in finishes),
    )


def _checked_choices_per_prompt(body: Json, prompts: int) -> int:
    count: int = field(body, "n", int, 1)
    if count < 1:
        raise RequestError("n must be 1 or more.")
    if count * prompts > MAX_CHOICES:
        raise RequestError(f"A request can have {MAX_CHOICES} choices, which are n for each prompt. Send several.")
    return count


class _ChoiceExchange(Exchange):
    """What the two APIs share: a reply is an envelope around its choices, and a chunk is one around one choice."""

    id_prefix: str
    response_object: str  # the field `object` of a whole reply
    chunk_object: str  # the field `object` of a chunk

    def __init__(self, preparer: Preparer, body: Json, prompts: int) -> None:
        """A subclass goes on by calling `_add_choice` for each choice, in the order of their indexes."""
        super().__init__(preparer, body)
        stream_options = field(body, "stream_options", dict, {})
        self._streams_usage = field(stream_options, "include_usage", bool, False)
        self._names_tokens_by_id = field(body, "return_tokens_as_token_ids", bool, False)
        self._head = {"id": new_id(self.id_prefix), "created": self._created_at, "model": self._model_name}
        self._choices_per_prompt = _checked_choices_per_prompt(body, prompts)
        self._requests: list[Prepared] = []
        self._choices: list[Choice] = []
        self._finishes: dict[int, Finish] = {}  # by the choice's index

    @property
    def requests(self) -> Sequence[Prepared]:
        return self._requests

    def _style_of(self, prepared: Prepared) -> ChoiceStyle:
        return ChoiceStyle(
            is_streamed=self.is_streamed,
            wants_logprobs=prepared.sampling.logprobs is not None,
            names_tokens_by_id=self._names_tokens_by_id,
        )

    def _add_choice(self, prepared: Prepared, choice: Choice) -> None:
        number = len(self._choices) % self._choices_per_prompt
        self._requests.append(attrs.evolve(prepared, sampling=prepared.sampling.for_choice(number)))
        self._choices.append(choice)
        self.prepared = self._requests[0]

    def _next_fields(self, index: int, events: Sequence[Event]) -> Json:
        """Returns a choice's JSON for its next events, which is empty if they are not worth a chunk."""
        fields = self._choices[index].fields(events)
        if not fields:
            return {}
        last = events[-1]
        if not isinstance(last, Finish):
            return {"index": index, **fields, "finish_reason": None}
        self._finishes[index] = last
        return {"index": index, **fields, "finish_reason": last.reason}

    def _chunk(self, choice: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [choice]}

    def _total(self) -> Finish:
        return _total([self._finishes[index] for index in range(len(self._choices))], self._choices_per_prompt)

    def _timings(self) -> Json:
        return timings(self._total(), sum(finish.decoded_tokens for finish in self._finishes.values()))

    def response(self, *replies: Sequence[Event]) -> Json:
        choices = [self._next_fields(index, events) for index, events in enumerate(replies)]
        figures = {"timings": self._timings(), "usage": _usage(self._total())}
        return {**self._head, "object": self.response_object, "choices": choices, **figures}

    def chunks(self, event: Event, index: int = 0) -> list[Json]:
        choice = self._next_fields(index, [event])
        if not choice:
            return []
        chunk = self._chunk(choice)
        if len(self._finishes) < len(self._choices):
            return [chunk]
        chunk["timings"] = self._timings()
        if self._streams_usage:
            return [chunk, chunk | {"choices": [], "usage": _usage(self._total())}]
        return [chunk]

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def failure(self, error: StrataError) -> Json:
        return openai_error(status_of(error), error)

    def closing(self) -> str:
        return "data: [DONE]\n\n"

    def frame(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"


class Chat(_ChoiceExchange):
    """An exchange on /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body, prompts=1)
        read = read_chat_completions(body)
        prepared = preparer.chat(read.request)
        style = self._style_of(prepared)
        self._messages = [ChatChoice(style, read.custom_tools) for _ in range(self._choices_per_prompt)]
        for message in self._messages:
            self._add_choice(prepared, message)

    def opening(self) -> list[Json]:
        """OpenAI's SDK fails unless several choices first appear in the order of their indexes."""
        if len(self._messages) == 1:
            return []
        return [
            self._chunk({"index": index, **message.opening(), "finish_reason": None})
            for index, message in enumerate(self._messages)
        ]


def apply_template(preparer: Preparer, body: Json) -> str:
    """Answers llama-server's /apply-template in the worker, with the text that a chat's prompt would have."""
    return json.dumps({"prompt": preparer.render(read_chat_completions(body).request)})


def _completion_prompts(body: Json) -> list[str | list[int]]:
    prompt = body.get("prompt")
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list):
        raise RequestError("prompt must be a text or a list of token ids, or a list of those.")
    if not prompt or not all(isinstance(item, str | list) for item in prompt):
        return [token_ids(prompt, "A prompt that is no text")]
    return [item if isinstance(item, str) else token_ids(item, "A prompt that is no text") for item in prompt]


def _echo_of(preparer: Preparer, prepared: Prepared) -> Echo | None:
    if not prepared.tokens:  # The engine refuses it.
        return None
    first_token = prepared.tokens[0]
    return Echo(preparer.tokenizer.decode(prepared.tokens), first_token, preparer.tokenizer.token_bytes(first_token))


class Completion(_ChoiceExchange):
    """An exchange on /v1/completions."""

    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, preparer: Preparer, body: Json) -> None:
        prompts = _completion_prompts(body)
        super().__init__(preparer, body, len(prompts))
        refuse_unsupported(body, best_of=[1, self._choices_per_prompt], suffix=[""])
        refuse_unsupported(body, json_schema=[], response_format=[{"type": "text"}])
        echoes = field(body, "echo", bool, False)
        logprobs = body.get("logprobs")
        if isinstance(logprobs, bool):  # as in a chat, where it is no number of alternatives
            logprobs = 0 if logprobs else None
        options = sampling_options(body, logprobs=logprobs)

        for prompt in prompts:
            prepared = preparer.completion(prompt, options, score_prompt=echoes and logprobs is not None)
            echo = _echo_of(preparer, prepared) if echoes else None
            for _ in range(self._choices_per_prompt):
                self._add_choice(prepared, CompletionChoice(self._style_of(prepared), echo))
