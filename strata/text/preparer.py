"""Turns a request into what the engine runs: its tokens, its sampling, and how its reply is to be read and bound."""

import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from strata.errors import ContextOverflowError
from strata.files.shards import ModelFiles, open_model
from strata.text.messages import ChatRequest, Json, Message, tools_of
from strata.text.picture_parts import PictureReader, RequestPictures
from strata.text.pictures import PAD_TOKEN, Picture, Pixels
from strata.text.reply_parser import ReplyFormat
from strata.text.reply_rules import reply_rules
from strata.text.sampling import Defaults, Sampling, biases_of_pairs, model_sampling
from strata.text.template import ChatFormat, Rendered
from strata.text.token_cache import CachingEncoder
from strata.text.tokenizer import Tokenizer, checked_text

_CACHE_BYTES_PER_CONTEXT_TOKEN = 256  # The token cache then holds about 30 conversations that fill the context.
_MIN_COUNTING_LIMIT = 1 << 18  # Clients count texts that are too long for the context, in order to shorten them.

# A text with more characters than this for each allowed token is probably too long, and is first counted in chunks.
_SUSPECT_CHARACTERS_PER_TOKEN = 8
_CHUNK_LENGTH = 1 << 16
_HOPELESS_FACTOR = 2  # The count stops at this multiple of the limit. Below it, the error gives the exact number.

_CLOSING_TOKENS = 2  # A spent reasoning budget is followed by at most a newline and the closing tag.
_BANNING_BIAS = -1e9


@attrs.frozen
class Prepared:
    """A request that is ready for the engine. It is sent from the worker process, so it holds only plain data."""

    tokens: "array.array[int]"  # Unpickling a long prompt as a list would take longer than a decode window.
    sampling: Sampling
    score_prompt: bool = False
    reply_format: ReplyFormat = attrs.Factory(ReplyFormat)
    grammar: str | None = None  # The grammar of the answer, for `compile_grammar`.
    reasoning_budget: int | None = None
    is_stored: bool = True  # The prefix cache keeps the conversation afterwards.
    pictures: tuple[Picture, ...] = ()


class _ChatPrompt(NamedTuple):
    rendered: Rendered
    tokens: "array.array[int]"
    pictures: tuple[Picture, ...]


def overflow(tokens: int, context: int) -> ContextOverflowError:
    """Returns the error for a prompt that is too long. Agents recognise its wording, and compact their history."""
    most = min(context, tokens - 1)  # A prompt that just fills the context leaves no room for a reply.
    return ContextOverflowError(f"prompt is too long: {tokens} tokens > {most} maximum")


class Preparer:
    """Renders and tokenizes the requests for one model.

    That work is slow Python and runs the model's template, so a worker process owns this (api/embedded/worker.py).
    """

    def __init__(self, model: Path | ModelFiles, context: int, picture_tokens: int = 0) -> None:
        """`picture_tokens` is the most of one picture, or 0 if the model takes none."""
        files = model if isinstance(model, ModelFiles) else open_model(model)
        self.tokenizer = Tokenizer(files)
        self._model_name = files.name
        self._context = context
        self._counting_limit = max(context, _MIN_COUNTING_LIMIT)
        self._chat = ChatFormat(files, self.tokenizer)
        self._model_sampling = model_sampling(files)
        self._defaults = Defaults()
        self._picture_reader = PictureReader(picture_tokens) if picture_tokens else None
        self._encoder = CachingEncoder(self.tokenizer, _CACHE_BYTES_PER_CONTEXT_TOKEN * context)

    def under(self, defaults: Defaults, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function(self, *arguments)` under a server's defaults, which an edit of its config may change."""
        self._defaults = defaults
        return function(self, *arguments)

    @property
    def name(self) -> str:
        """The name under which the model is served."""
        return self._defaults.name or self._model_name

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> Sequence[int]:
        """Returns a text's tokens. The two flags are those of llama-server's /tokenize."""
        self._refuse_if_hopeless(checked_text(text), self._counting_limit)
        tokens = array.array("i", self.tokenizer.prefix if add_special else [])
        tokens.extend(self._encoder.encode(text) if parse_special else self.tokenizer.encode(text, control=False))
        return tokens

    def completion(self, prompt: str | Sequence[int], options: Message, score_prompt: bool) -> Prepared:
        """Prepares a raw prompt, which is a text or token ids. `options` are sampling options."""
        sampling = self._overridden(self._model_sampling, options)
        if isinstance(prompt, str):
            tokens = array.array("i", self.tokenizer.prefix) + self._encode(checked_text(prompt), self._context)
        elif len(prompt) >= self._context:
            raise overflow(len(prompt), self._context)
        else:
            tokens = array.array("i", self.tokenizer.checked(prompt))
        return Prepared(tokens=tokens, sampling=sampling, score_prompt=score_prompt)

    def count(self, request: ChatRequest) -> int:
        """Returns the number of tokens in a chat's prompt."""
        return len(self._prompt_tokens(request))

    def render(self, request: ChatRequest) -> str:
        """Returns the text of a chat's prompt, without the start token that a completion would add again."""
        return self.tokenizer.decode(self._prompt_tokens(request)[len(self.tokenizer.prefix) :])

    def _prompt_tokens(self, request: ChatRequest) -> Sequence[int]:
        request = self._with_reasoning_defaults(request)
        return self._chat_prompt(request, tools_of(request.tools), self._counting_limit).tokens

    def chat(self, request: ChatRequest) -> Prepared:
        """Prepares a chat. Raises RequestError for whatever is wrong with the request."""
        request = self._with_reasoning_defaults(request)
        tools = tools_of(request.tools)
        rendered, tokens, pictures = self._chat_prompt(request, tools, self._context)
        sampling = self._chat_sampling(request, rendered)
        if request.tool_choice == "none" and tools:
            sampling = self._without_calls(sampling)

        # A constraint slows decoding, so a budget that could never act is dropped.
        budget = request.reasoning_budget
        reply_room = min(self._context - len(tokens), sampling.max_tokens or self._context)
        if not rendered.can_reason or (budget is not None and not 0 < budget < reply_room - _CLOSING_TOKENS):
            budget = None
        form, grammar = reply_rules(request, tools, rendered, self._chat.dialect, self.tokenizer, budget)
        return Prepared(
            tokens=tokens,
            sampling=sampling,
            reply_format=form,
            grammar=grammar,
            reasoning_budget=budget,
            pictures=pictures,
        )

    def pixels(self, picture: Picture) -> Pixels:
        """Decodes a picture of a prepared chat. Raises RequestError if it is damaged."""
        assert self._picture_reader
        return self._picture_reader.pixels(picture)

    def prove_picture(self, picture: Picture) -> None:
        """Does what `pixels` does, but keeps them here for when the engine asks."""
        self.pixels(picture)

    def _chat_prompt(self, request: ChatRequest, tools: list[Json], limit: int) -> _ChatPrompt:
        if not self._picture_reader:
            rendered = self._chat.prompt(request, tools)
            return _ChatPrompt(rendered, self._encode(rendered.text, limit), ())
        pictures = RequestPictures(self._picture_reader)
        rendered = self._chat.prompt(request, tools, pictures)
        are_numbered = bool((request.chat_template_kwargs or {}).get("add_vision_id"))
        tokens = self._encode(pictures.with_placeholders(rendered.text, are_numbered=are_numbered), limit)
        return _ChatPrompt(rendered, *pictures.with_rows(tokens, self.tokenizer.special[PAD_TOKEN]))

    def _chat_sampling(self, request: ChatRequest, rendered: Rendered) -> Sampling:
        """Overrides the model's sampling with the dialect's advice, then the server's defaults, then the request."""
        sampling = self._model_sampling
        if rendered.is_reasoning_off:
            sampling = sampling.with_options(self._chat.dialect.sampling_without_reasoning)
        return self._overridden(sampling, request.sampling)

    def _overridden(self, sampling: Sampling, options: Message) -> Sampling:
        """Overrides `sampling` with the server's defaults, and then with a request's options."""
        if isinstance(pairs := options.get("logit_bias"), list):
            biases = biases_of_pairs(pairs, lambda text: self.tokenize(text, add_special=False, parse_special=True))
            options = {**options, "logit_bias": biases}
        return sampling.with_options(self._defaults.sampling).with_options(options)

    def _without_calls(self, sampling: Sampling) -> Sampling:
        """Bans the tokens that open a call. The tools can then stay in the prompt, where the prefix cache has them."""
        bans = dict.fromkeys(self._chat.dialect.calls.tokens_to_ban(self.tokenizer), _BANNING_BIAS)
        return attrs.evolve(sampling, logit_bias={**(sampling.logit_bias or {}), **bans})

    def _with_reasoning_defaults(self, request: ChatRequest) -> ChatRequest:
        """Fills in the server's effort and budget where the request says nothing of its own."""
        effort = request.reasoning_effort
        budget = request.reasoning_budget
        if effort is None and budget is None and "enable_thinking" not in (request.chat_template_kwargs or {}):
            effort = self._defaults.reasoning_effort
            if request.enable_thinking and effort == "none":
                effort = None
        if budget is None:
            budget = self._defaults.reasoning_budget
        return attrs.evolve(request, reasoning_effort=effort, reasoning_budget=budget)

    def _encode(self, text: str, limit: int) -> "array.array[int]":
        self._refuse_if_hopeless(text, limit)
        return self._encoder.encode(text)

    def _refuse_if_hopeless(self, text: str, limit: int) -> None:
        """Refuses a text that is far over `limit` tokens from its start alone, with an estimate of its length."""
        if len(text) <= _SUSPECT_CHARACTERS_PER_TOKEN * limit:
            return
        count = 0
        for end in range(_CHUNK_LENGTH, len(text), _CHUNK_LENGTH):
            count += len(self._encoder.encode(text[end - _CHUNK_LENGTH : end]))
            if count > _HOPELESS_FACTOR * limit:
                raise overflow(count * len(text) // end, self._context)
