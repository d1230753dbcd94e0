"""Renders a conversation with the chat template in the GGUF, and makes up for what that template leaves out."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import jinja2

from strata.errors import RequestError
from strata.files.shards import ModelFiles
from strata.text.markup import CALL, CALL_END, FUNCTION, GRANITE_CALL, THINK, THINK_END
from strata.text.messages import MAX_DEPTH, TOO_DEEP, ChatRequest, Json, function_tool
from strata.text.sandbox import Sandbox
from strata.text.tokenizer import Tokenizer
from strata.text.turns import turns_of, with_user_query

CallForm = Literal["xml", "hermes", "granite"]
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_NO_CHOICE = (None, "auto", "default")
_CLOSE_REASONING = f"\n{THINK_END}\n\n"
_QWEN_SAMPLING_WITHOUT_REASONING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
_TOOLS_NOTE = (
    "You can call these tools:\n{}\n\nTo call one, write\n"
    f'{CALL}\n{{{{"name": NAME, "arguments": OBJECT}}}}\n{CALL_END}'
)


@attrs.frozen
class Habits:
    """What a template does, found by trying it."""

    call_form: CallForm
    shows_tools: bool
    shows_calls: bool
    needs_user: bool
    forgets_reasoning: bool  # of the turns before the last user's message
    efforts: tuple[str, ...]  # the levels that it tells apart


@attrs.frozen
class Rendered:
    text: str  # for Tokenizer.encode
    starts_reasoning: bool
    may_reason: bool
    is_reasoning_off: bool = False


class ChatFormat:
    def __init__(self, files: ModelFiles, tokenizer: Tokenizer) -> None:
        self._sandbox, self._tokenizer = Sandbox(), tokenizer
        for name, token in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
            self._sandbox.globals[name] = "" if token is None else tokenizer.decode([token])
        self.source = files.value("tokenizer.chat_template", str, "")
        is_qwen = files.value("general.architecture", str, "").startswith("qwen")
        self.sampling_without_reasoning = _QWEN_SAMPLING_WITHOUT_REASONING if is_qwen else {}
        try:
            self._sandbox.parse(self.source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise files.unusable(f"its chat template does not compile ({error})") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        """Not before it is used, since compiling already runs its constant expressions."""
        if not self.source:
            raise RequestError("This model has no chat template. Ask for a completion instead.")
        try:
            return self._sandbox.from_string(self.source)
        except jinja2.TemplateError as error:
            raise RequestError(f"The model's chat template does not compile: {error}") from None

    def _render(self, turns: list[Json], tools: list[Json], variables: Mapping[str, Any]) -> str:
        fixed = {"messages": turns, "tools": tools or None, "add_generation_prompt": True}
        return self._sandbox.render(self._template, {"preserve_thinking": True, **variables, **fixed})

    @functools.cached_property
    def habits(self) -> Habits:
        def tried(*turns: Json, **variables: str) -> str:
            try:
                return self._render([user, *turns], [function_tool("f", "a tool", {"properties": {}})], variables)
            except RequestError:
                return ""

        user, call = {"role": "user", "content": "?"}, {"id": "1", "function": {"name": "a_call", "arguments": {}}}
        called = {"role": "assistant", "content": "", "reasoning_content": "a thought", "tool_calls": [call]}
        result = {"role": "tool", "content": "!", "tool_call_id": "1"}
        text, by_effort = tried(called, result), {level: tried(reasoning_effort=level) for level in EFFORTS}
        # Of levels that render alike the highest is the real one, and the others are its aliases.
        distinct = {rendered: level for level, rendered in by_effort.items() if rendered}
        try:
            needs_user = not self._render([{"role": "system", "content": "?"}], [], {})
        except RequestError:
            needs_user = True
        return Habits(
            needs_user=needs_user,
            call_form="xml" if FUNCTION in self.source else "granite" if GRANITE_CALL in self.source else "hermes",
            shows_tools="a tool" in tried(),
            shows_calls="a_call" in text,
            forgets_reasoning="a thought" in text and "a thought" not in tried(called, result, user),
            efforts=EFFORTS if all(by_effort.values()) else tuple(distinct.values()),
        )

    def _nearest_effort(self, level: object) -> str:
        """Between two it takes the higher, as Flash-Next's template does with `high`."""
        if level not in EFFORTS:
            raise RequestError(f"The reasoning effort must be one of none, {', '.join(EFFORTS)}.")
        wanted = EFFORTS.index(str(level))
        known = sorted(map(EFFORTS.index, self.habits.efforts), reverse=True)
        return EFFORTS[min(known, key=lambda n: abs(n - wanted), default=wanted)]

    def _variables(self, request: ChatRequest) -> Json:
        variables: Json = self._guarded(dict(request.chat_template_kwargs or {}))
        effort = variables.pop("reasoning_effort", request.reasoning_effort)
        if request.enable_thinking is False or effort == "none" or request.reasoning_budget == 0:
            return variables | {"enable_thinking": False}
        if effort not in _NO_CHOICE:
            variables["reasoning_effort"] = self._nearest_effort(effort)
        is_wanted = request.enable_thinking or "reasoning_effort" in variables or request.reasoning_budget
        return {"enable_thinking": True} | variables if is_wanted else variables

    def _guarded(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self._tokenizer.guard(value)
        if depth > MAX_DEPTH:
            raise RequestError(TOO_DEEP)
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item, depth + 1) for key, item in value.items()}
        return [self._guarded(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    def _adapted(self, turn: Json) -> Json:
        """Guards a turn, and has its calls come out as the model wrote them."""
        guard, habits = self._tokenizer.guard, self.habits
        for key in turn.keys() - {"role", "tool_calls"}:
            turn[key] = guard(turn[key])
        if turn["role"] == "tool" and habits.call_form == "granite" and not habits.shows_calls:
            turn["role"] = "tool_response"
        if "tool_calls" not in turn:
            return turn
        functions = []
        for call in turn["tool_calls"]:
            function = call["function"]
            call["id"], function["name"] = guard(call["id"]), guard(function["name"])
            function["arguments"] = self._guarded(function["arguments"])
            functions.append(function)
        if not habits.shows_calls and habits.call_form == "granite":
            turn["content"] += GRANITE_CALL + json.dumps(functions, ensure_ascii=False)
        elif not habits.shows_calls:
            calls = [f"{CALL}\n{json.dumps(function, ensure_ascii=False)}\n{CALL_END}" for function in functions]
            turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        elif habits.call_form == "xml":  # some of these templates would print Python's True and None
            for arguments in (function["arguments"] for function in functions):
                arguments |= {key: json.dumps(v) for key, v in arguments.items() if v is None or type(v) is bool}
        return turn

    def prompt(self, request: ChatRequest, tools: list[Json]) -> Rendered:
        """The text up to where the model goes on. Nothing in the request can make a special token in it."""
        turns = turns_of(request.messages, system_joins_results=self.habits.forgets_reasoning)
        turns = list(map(self._adapted, turns))
        begun = turns.pop() if request.continue_final_message and turns[-1]["role"] == "assistant" else {}
        if "tool_calls" in begun:
            raise RequestError("A final message with tool calls cannot be continued. Add their results.")
        if self.habits.needs_user:
            turns = with_user_query(turns)
        if request.tool_choice == "none" and CALL not in self._tokenizer.special:
            tools = []  # there is no token to ban: Granite, denied its own, spells this tag out
        listed = [tool for tool in tools if tool["function"]["name"] not in request.tools_in_messages]
        tools = self._guarded(listed or tools)
        variables = self._variables(request)
        if tools and not self.habits.shows_tools:
            note = _TOOLS_NOTE.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
            system = [turns.pop(0)["content"]] if turns and turns[0]["role"] == "system" else []
            turns.insert(0, {"role": "system", "content": "\n\n".join([*system, note])})
        text, start = self._render(turns, tools, variables), self._tokenizer.decode(self._tokenizer.prefix)
        text = text if text.startswith(start) else start + text

        reasons = THINK_END in self._tokenizer.special
        is_open, is_off = reasons and text[-64:].rstrip().endswith(THINK), variables.get("enable_thinking") is False
        is_closed = text[-64:].rstrip().endswith(THINK_END)
        if is_open:
            text += begun.get("reasoning_content", "")
            if is_off or begun.get("content"):
                text, is_open = text + _CLOSE_REASONING, False
        may_reason = reasons and THINK in self.source and not (is_open or is_off or begun)
        is_reasoning_off = reasons and THINK in self.source and (is_off or is_closed)
        return Rendered(text + begun.get("content", ""), is_open, may_reason, is_reasoning_off)
