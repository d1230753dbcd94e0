"""Turns a request into what the engine runs: its tokens, its sampling, and how its reply is to be read and bound."""

import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs

from strata.errors import ContextOverflowError
from strata.files.shards import ModelFiles, open_model
from strata.text.markup import CALL_TAGS
from strata.text.messages import ChatRequest, Message, tools_of
from strata.text.reply_parser import ReplyFormat
from strata.text.reply_rules import reply_rules
from strata.text.sampling import Defaults, Sampling, model_sampling
from strata.text.template import ChatFormat
from strata.text.tokenizer import CachingEncoder, Tokenizer, checked_text

_CACHED_BYTES = 256  # for each token of the context: about 30 conversations that fill it
_COUNTED_TOKENS = 1 << 18  # a text of up to about twice this many can be counted, however small the context
_SAMPLE_LENGTH = 1 << 16


@attrs.frozen
class Prepared:
    tokens: "array.array[int]"  # a list of a long prompt's would take longer to make than a window lasts
    sampling: Sampling
    score_prompt: bool = False
    reply_format: ReplyFormat = attrs.Factory(ReplyFormat)
    grammar: str | None = None  # of the answer
    reasoning_budget: int | None = None
    is_stored: bool = True  # as a conversation


def overflow(tokens: int, context: int) -> ContextOverflowError:
    """Agents recognise this wording, and then compact their conversation."""
    most = min(context, tokens - 1)  # a prompt that just fills the context leaves no room for a reply
    return ContextOverflowError(f"prompt is too long: {tokens} tokens > {most} maximum")


class Preparer:
    """Slow and pure Python, so it lives in a process of its own (api/worker.py)."""

    def __init__(self, model: Path | ModelFiles, context: int) -> None:
        files = model if isinstance(model, ModelFiles) else open_model(model)
        self._name, self.tokenizer, self._context = files.name, Tokenizer(files), context
        self._chat, self._sampling, self._defaults = (
            ChatFormat(files, self.tokenizer),
            model_sampling(files),
            Defaults(),
        )
        self._encoder = CachingEncoder(self.tokenizer, _CACHED_BYTES * context)

    def under(self, defaults: Defaults, function: Callable[..., Any], *arguments: Any) -> Any:
        """Each job brings the server's defaults, since an edit of its config may change them."""
        self._defaults = defaults
        return function(self, *arguments)

    @property
    def name(self) -> str:
        return self._defaults.name or self._name

    def _sampling_for(self, options: Message) -> Sampling:
        return self._sampling.with_options(self._defaults.sampling).with_options(options)

    def _with_defaults(self, request: ChatRequest) -> ChatRequest:
        effort, budget = request.reasoning_effort, request.reasoning_budget
        if effort is None and budget is None and "enable_thinking" not in (request.chat_template_kwargs or {}):
            effort = self._defaults.reasoning_effort
            if request.enable_thinking and effort == "none":
                effort = None
        budget = self._defaults.reasoning_budget if budget is None else budget
        return attrs.evolve(request, reasoning_effort=effort, reasoning_budget=budget)

    def _encode(self, text: str, limit: int, control: bool = True) -> "array.array[int]":
        """A text that is far over `limit` tokens is refused from its start alone, with an estimate."""
        count = 0
        for end in range(_SAMPLE_LENGTH, len(text) if len(text) > 8 * limit else 0, _SAMPLE_LENGTH):
            count += len(self._encoder.encode(text[end - _SAMPLE_LENGTH : end]))
            if count > 2 * limit:
                raise overflow(count * len(text) // end, self._context)
        return self._encoder.encode(text) if control else array.array("i", self.tokenizer.encode(text, control))

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> Sequence[int]:
        tokens = self._encode(checked_text(text), max(self._context, _COUNTED_TOKENS), parse_special)
        return array.array("i", self.tokenizer.prefix * add_special) + tokens

    def completion(self, prompt: str | Sequence[int], options: Message, score_prompt: bool) -> Prepared:
        sampling = self._sampling_for(options)
        if isinstance(prompt, str):
            tokens = array.array("i", self.tokenizer.prefix) + self._encode(checked_text(prompt), self._context)
        elif len(prompt) >= self._context:
            raise overflow(len(prompt), self._context)
        else:
            tokens = array.array("i", self.tokenizer.checked(prompt))
        return Prepared(tokens, sampling, score_prompt)

    def count(self, request: ChatRequest) -> int:
        text = self._chat.prompt(self._with_defaults(request), tools_of(request.tools)).text
        return len(self._encode(text, max(self._context, _COUNTED_TOKENS)))

    def chat(self, request: ChatRequest) -> Prepared:
        request = self._with_defaults(request)
        tools, budget = tools_of(request.tools), request.reasoning_budget
        rendered = self._chat.prompt(request, tools)
        advice = self._chat.sampling_without_reasoning if rendered.is_reasoning_off else {}
        sampling = self._sampling.with_options(advice).with_options(self._defaults.sampling)
        sampling = sampling.with_options(request.sampling)
        if request.tool_choice == "none" and tools:  # they stay in the prompt, so that it is still the stored one
            bans = {self.tokenizer.special[tag]: -1e9 for tag in CALL_TAGS if tag in self.tokenizer.special}
            sampling = attrs.evolve(sampling, logit_bias={**(sampling.logit_bias or {}), **bans})
        tokens, reasons = self._encode(rendered.text, self._context), rendered.starts_reasoning or rendered.may_reason
        room = min(self._context - len(tokens), sampling.max_tokens or self._context)
        if not reasons or (budget is not None and not 0 < budget < room - 2):
            budget = None  # it could never act, and a constraint slows decoding
        form, grammar = reply_rules(request, tools, rendered, self._chat.habits.call_form, self.tokenizer, budget)
        return Prepared(tokens, sampling, False, form, grammar, budget)
