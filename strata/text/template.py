"""Renders a conversation with the chat template in the GGUF, and makes up for what that template leaves out."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import attrs
import jinja2

from strata.errors import RequestError
from strata.files.shards import ModelFiles
from strata.text.dialect import dialect_of
from strata.text.markup import CALL, CALL_END
from strata.text.messages import EFFORTS, MAX_DEPTH, TOO_DEEP, ChatRequest, Json, function_tool
from strata.text.picture_parts import RequestPictures
from strata.text.sandbox import Sandbox
from strata.text.tokenizer import Tokenizer
from strata.text.turns import turns_of, with_user_query

_UNSET_EFFORTS = (None, "auto", "default")
_TAIL_LENGTH = 64  # A prompt's last tag lies within this many characters of its end, so the rest need not be copied.


@attrs.frozen(kw_only=True)
class TemplateTraits:
    """What one template does, as found by rendering sample conversations with it."""

    shows_tools: bool
    shows_calls: bool
    needs_user: bool  # It refuses a conversation without a user's message.
    forgets_reasoning: bool  # It drops the reasoning of the turns before the last user's message.
    efforts: tuple[str, ...]  # The levels of reasoning effort that it tells apart.


@attrs.frozen(kw_only=True)
class Rendered:
    """A prompt's text, and the state in which it leaves the reasoning."""

    text: str  # The request's own texts are guarded in it, so it is fit only for `Tokenizer.encode`.
    starts_reasoning: bool  # The prompt ends inside the reasoning.
    may_reason: bool  # The model may open the reasoning itself.
    is_reasoning_off: bool  # The model could reason, and this prompt tells it not to.

    @property
    def can_reason(self) -> bool:
        return self.starts_reasoning or self.may_reason


class ChatFormat:
    """A model's chat template and its dialect.

    The template is code from the model's file. Creating this object only parses it. It runs when `prompt` or `traits`
    is used, which only the `Preparer` does, in its worker process.
    """

    def __init__(self, files: ModelFiles, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._sandbox = Sandbox()
        for name, token in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
            self._sandbox.globals[name] = "" if token is None else tokenizer.decode([token])
        self.source = files.value("tokenizer.chat_template", str, "")
        self.dialect = dialect_of(self.source, files.value("general.architecture", str, ""))
        try:
            self._sandbox.parse(self.source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise files.unusable(f"its chat template does not compile ({error})") from None

    def prompt(self, request: ChatRequest, tools: list[Json], pictures: RequestPictures | None = None) -> Rendered:
        """Returns the text up to where the model goes on. Nothing in the request can make a special token in it.

        For a model that sees, `pictures` takes each picture, and the text has its mark.
        """
        turns = turns_of(request.messages, pictures, system_joins_results=self.traits.forgets_reasoning)
        turns = [self._adapted_turn(turn) for turn in turns]
        unfinished_turn: Json = {}
        if request.continue_final_message and turns[-1]["role"] == "assistant":
            unfinished_turn = turns.pop()
        if "tool_calls" in unfinished_turn:
            raise RequestError("A final message with tool calls cannot be continued. Add their results.")
        if self.traits.needs_user:
            turns = with_user_query(turns)
        tools = self._listed_tools(request, tools)
        variables = self._variables(request)
        if tools and not self.traits.shows_tools:
            turns = _with_tools_note(turns, tools)

        text = self._render(turns, tools, variables)
        prefix = self._tokenizer.decode(self._tokenizer.prefix)
        if not text.startswith(prefix):
            text = prefix + text
        return self._opened_reply(text, unfinished_turn, is_switched_off=variables.get("enable_thinking") is False)

    @functools.cached_property
    def traits(self) -> TemplateTraits:
        sample_tools = [function_tool("f", "a tool", {"properties": {}})]

        def tried(turns: list[Json], tools: list[Json] = sample_tools, **variables: str) -> str:
            try:
                return self._render(turns, tools, variables)
            except RequestError:
                return ""

        user = {"role": "user", "content": "?"}
        call = {"id": "1", "function": {"name": "a_call", "arguments": {}}}
        tool_round: list[Json] = [
            user,
            {"role": "assistant", "content": "", "reasoning_content": "a thought", "tool_calls": [call]},
            {"role": "tool", "content": "!", "tool_call_id": "1"},
        ]
        round_text = tried(tool_round)
        text_by_effort = {level: tried([user], reasoning_effort=level) for level in EFFORTS}
        # Of levels that render alike the highest is the real one, and the others are its aliases.
        effort_by_text = {text: level for level, text in text_by_effort.items() if text}
        return TemplateTraits(
            shows_tools="a tool" in tried([user]),
            shows_calls="a_call" in round_text,
            needs_user=not tried([{"role": "system", "content": "?"}], tools=[]),
            forgets_reasoning="a thought" in round_text and "a thought" not in tried([*tool_round, user]),
            efforts=EFFORTS if all(text_by_effort.values()) else tuple(effort_by_text.values()),
        )

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        """The compiled template. It is not compiled before it is used, since that runs its constant expressions."""
        if not self.source:
            raise RequestError("This model has no chat template. Ask for a completion instead.")
        try:
            return self._sandbox.from_string(self.source)
        except jinja2.TemplateError as error:
            raise RequestError(f"The model's chat template does not compile: {error}") from None

    def _render(self, turns: list[Json], tools: list[Json], variables: Mapping[str, Any]) -> str:
        fixed = {"messages": turns, "tools": tools or None, "add_generation_prompt": True}
        return self._sandbox.render(self._template, {"preserve_thinking": True, **variables, **fixed})

    def _opened_reply(self, text: str, unfinished_turn: Json, *, is_switched_off: bool) -> Rendered:
        """Completes the template's text with the turn that the model is to continue, if there is one.

        Some templates open the reasoning whatever they are told. If it is unwanted or already over, this closes it.
        """
        dialect = self.dialect
        has_end_token = dialect.reasoning_end in self._tokenizer.special
        model_reasons = has_end_token and dialect.reasoning_start in self.source
        tail = text[-_TAIL_LENGTH:].rstrip()
        is_open = has_end_token and tail.endswith(dialect.reasoning_start)
        if is_open:
            text += unfinished_turn.get("reasoning_content", "")
            if is_switched_off or unfinished_turn.get("content"):
                text += dialect.reasoning_closer + dialect.gap_before_answer
                is_open = False
        return Rendered(
            text=text + unfinished_turn.get("content", ""),
            starts_reasoning=is_open,
            may_reason=model_reasons and not (is_open or is_switched_off or unfinished_turn),
            is_reasoning_off=model_reasons and (is_switched_off or tail.endswith(dialect.reasoning_end)),
        )

    def _listed_tools(self, request: ChatRequest, tools: list[Json]) -> list[Json]:
        """Returns the tools that the template is to show, guarded."""
        if request.tool_choice == "none" and CALL not in self._tokenizer.special:
            return []  # Banning tokens would not stop the calls: Granite, denied its own tag, spells this one out.
        not_yet_shown = [tool for tool in tools if tool["function"]["name"] not in request.tools_in_messages]
        return [self._guarded(tool, depth=1) for tool in not_yet_shown or tools]

    def _variables(self, request: ChatRequest) -> Json:
        """Returns the template's variables: the request's own, and those that switch and size the reasoning."""
        variables: Json = self._guarded(dict(request.chat_template_kwargs or {}))
        effort = variables.pop("reasoning_effort", request.reasoning_effort)
        if request.enable_thinking is False or effort == "none" or request.reasoning_budget == 0:
            return variables | {"enable_thinking": False}
        if effort not in _UNSET_EFFORTS:
            variables["reasoning_effort"] = self._nearest_effort(effort)
        if request.enable_thinking or "reasoning_effort" in variables or request.reasoning_budget:
            variables.setdefault("enable_thinking", True)
        return variables

    def _nearest_effort(self, level: object) -> str | int:
        """Returns the template's nearest level. A tie goes to the higher, as Flash-Next's template reads `high`.

        A number that the dialect takes is passed on, also if it came as a text.
        """
        numbers = self.dialect.effort_numbers
        if str(level) in map(str, numbers):
            return int(str(level))
        if level not in EFFORTS:
            or_number = f", or a whole number from {numbers[0]} to {numbers[-1]}" if numbers else ""
            raise RequestError(f"The reasoning effort must be one of none, {', '.join(EFFORTS)}{or_number}.")
        wanted_rank = EFFORTS.index(str(level))
        known_ranks = sorted(map(EFFORTS.index, self.traits.efforts), reverse=True)
        return EFFORTS[min(known_ranks, key=lambda rank: abs(rank - wanted_rank), default=wanted_rank)]

    def _guarded(self, value: Any, depth: int = 0) -> Any:
        """Returns a copy of a JSON value in which no text, key or value, can become a special token."""
        if isinstance(value, str):
            return self._tokenizer.guard(value)
        if depth > MAX_DEPTH:
            raise RequestError(TOO_DEEP)
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item, depth + 1) for item in value]
        return value

    def _adapted_turn(self, turn: Json) -> Json:
        """Guards a turn in place, and changes it so that its calls are rendered as the model wrote them."""
        guard = self._tokenizer.guard
        for key in turn.keys() - {"role", "tool_calls"}:
            turn[key] = guard(turn[key])
        if turn["role"] == "tool" and not self.traits.shows_calls:
            turn["role"] = self.dialect.tool_result_role
        if "tool_calls" not in turn:
            return turn
        for call in turn["tool_calls"]:
            function = call["function"]
            call["id"] = guard(call["id"])
            function["name"] = guard(function["name"])
            function["arguments"] = self._guarded(function["arguments"])
            if self.traits.shows_calls:
                function["arguments"] = self.dialect.calls.shown_arguments(function["arguments"])
        if not self.traits.shows_calls:
            functions = [call["function"] for call in turn["tool_calls"]]
            turn["content"] = self.dialect.calls.with_calls(turn["content"], functions)
        return turn


def _with_tools_note(turns: list[Json], tools: list[Json]) -> list[Json]:
    """Describes the tools at the end of the system turn, for a template that would not show them."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = f'{CALL}\n{{"name": NAME, "arguments": OBJECT}}\n{CALL_END}'
    note = f"You can call these tools:\n{listing}\n\nTo call one, write\n{example}"
    if turns and turns[0]["role"] == "system":
        return [{"role": "system", "content": f"{turns[0]['content']}\n\n{note}"}, *turns[1:]]
    return [{"role": "system", "content": note}, *turns]
