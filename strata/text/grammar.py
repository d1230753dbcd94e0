"""Writes what an answer may be as a grammar in llguidance's Lark syntax: JSON of a schema, tool calls, or either."""

import json
from typing import Any

from llguidance import LLMatcher

from strata.errors import RequestError
from strata.text.messages import Json, Message
from strata.text.reply_parser import CALL, CALL_END, FUNCTION, FUNCTION_END, GRANITE_CALL, PARAMETER, PARAMETER_END
from strata.text.template import CallForm
from strata.text.tokenizer import Tokenizer
from strata.text.tool_schemas import listed_values, parameter_types

# Unbounded whitespace would let a model that dislikes the schema pad until max_tokens.
_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,40}", "coerce_one_of": True}
_VALUE_END = json.dumps(f"\n{PARAMETER_END}\n")


def _json(schema: Message, lenient: bool = False) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _OPTIONS | {"lenient": lenient}})


def _fault(rule: str) -> str:
    """Why this rule does not compile, if it does not."""
    return LLMatcher.validate_grammar(f"start: {rule.partition(':')[0].removesuffix('[lazy]')}\n{rule}")


def _xml_value(rule: str, schema: Any, root: Json, is_text: bool) -> str:
    schema = schema if isinstance(schema, dict) else {}
    if not is_text:
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f"{rule}: {_json(shared | schema, lenient=True)} {_VALUE_END}"
    if values := listed_values(schema, root):
        texts = (value if isinstance(value, str) else json.dumps(value) for value in values)
        return f"{rule}: ({' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)}) {_VALUE_END}"
    least, most = (n if type(n := schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    return f"{rule}[lazy]: /(?s:.){{{least or 0},{most}}}/ {_VALUE_END}"


def _xml_arguments(rule: str, schema: Json) -> list[str]:
    """The parameters come in the schema's order."""
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        head = f"{json.dumps(PARAMETER)} /[^<>\\n]{{1,64}}>\\n/"
        return [f"{rule}: ({head} {rule}_value)*", _xml_value(f"{rule}_value", {}, schema, True)]
    types, sequence, values = parameter_types(schema), ['""'], []
    for n, (key, own) in enumerate(properties.items()):
        head = json.dumps(f"{PARAMETER}{key}>\n", ensure_ascii=False)
        sequence.append(f"({head} {rule}_{n})" + "?" * (not isinstance(required, list) or key not in required))
        value = _xml_value(f"{rule}_{n}", own, schema, "string" in types.of(key))
        values.append(_xml_value(f"{rule}_{n}", {}, schema, True) if _fault(value) else value)
    return [f"{rule}: {' '.join(sequence)}", *values]


def _call(rule: str, function: Json, form: CallForm) -> list[str]:
    """Any legal tool must be callable, so what llguidance cannot compile is left unchecked."""
    name, schema, arguments = function["name"], function["parameters"], f"{rule}_arguments"
    if form == "xml":
        head = json.dumps(f"{FUNCTION}{name}>\n", ensure_ascii=False)
        return [f"{rule}: {head} {arguments} {json.dumps(FUNCTION_END)}", *_xml_arguments(arguments, schema)]
    head = json.dumps(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ', ensure_ascii=False)
    closed = {"additionalProperties": False} if "properties" in schema else {}
    typed = f"{arguments}: {_json(closed | schema | {'type': 'object'}, lenient=True)}"
    return [
        f'{rule}: {head} {arguments} "}}"',
        f"{arguments}: {_json({'type': 'object'})}" if _fault(typed) else typed,
    ]


def _calls(tools: list[Json], form: CallForm, tokenizer: Tokenizer) -> list[str]:
    def tag(text: str) -> str:
        return f"<[{tokenizer.special[text]}]>" if text in tokenizer.special else json.dumps(text)

    rules = [
        f'calls: {tag(GRANITE_CALL)} "[" call (", " call)* "]"'
        if form == "granite"
        else f'calls: tagged ("\\n" tagged)*\ntagged: {tag(CALL)} "\\n" call "\\n" {tag(CALL_END)}',
        "call: " + " | ".join(f"call_{n}" for n in range(len(tools))),
    ]
    return rules + [rule for n, tool in enumerate(tools) for rule in _call(f"call_{n}", tool["function"], form)]


def answer_grammar(
    schema: Message | None, tools: list[Json], form: CallForm, tokenizer: Tokenizer, after_reasoning: bool
) -> str:
    """For JSON of `schema` or calls to `tools`. Raises RequestError if the schema cannot be enforced."""
    choices = {"calls": _calls(tools, form, tokenizer)} if tools else {}
    if schema is not None:
        choices["answer"] = [f"answer: {_json(schema)}"]
        if fault := _fault(*choices["answer"]):
            raise RequestError(f"Strata cannot enforce this JSON schema: {fault.splitlines()[0][:300]}")
    start = "start: " + "/\\n{1,2}/? " * after_reasoning + f"({' | '.join(choices)})"
    return "\n".join([start, *(rule for rules in choices.values() for rule in rules)])
