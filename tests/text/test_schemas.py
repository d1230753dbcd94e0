"""What the grammars allow and forbid, token by token and without a model. The `jsonschema` package is the oracle."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import pathlib
import random
import re
from typing import Annotated

import jsonschema
import numpy as np
import pydantic
import pytest

from strata import RequestError, Text, Token, ToolCall
from strata.text.constraint import ReplyConstraint, compile_grammar, index_vocabulary
from strata.text.detokenizer import ReplyText
from strata.text.messages import ChatRequest
from strata.text.preparer import Preparer
from support import dsml, scripted
from support.scripted import GRANITE, QWEN, call, said
from support.tiny_models import CHATML, END_OF_TURN

TEMPLATES = {"xml": QWEN, "hermes": CHATML, "granite": GRANITE, "dsml": dsml.TEMPLATE}
STRING = {"type": "string"}
INTEGER = {"type": "integer"}


class Model:
    """Stands in for a model with one form of calls: it runs a request's constraint and parser over given tokens."""

    def __init__(self, folder, form):
        self.form = form
        self._preparer = Preparer(scripted.write_model(folder, TEMPLATES[form]), 1 << 18)
        self._tokenizer = self._preparer.tokenizer
        self._index = index_vocabulary(self._tokenizer)

    def prepare(self, **options):
        return self._preparer.chat(ChatRequest(messages=[said("user", "Hi")], **{"enable_thinking": False} | options))

    def spell(self, name, arguments):
        if self.form == "xml":
            return call(name, **{k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()})
        if self.form == "dsml":
            return dsml.block(dsml.invoke(name, **arguments))
        written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"<|tool_call|>[{written}]" if self.form == "granite" else f"<tool_call>\n{written}\n</tool_call>"

    def says(self, prepared, text):
        """Returns the answer and the calls that a client gets, or None if the grammar forbids the text."""
        tokens = iter([*self._tokenizer.encode(text), END_OF_TURN])
        return self._run(prepared, lambda allowed: token if (token := next(tokens)) in allowed else None)

    def babbles(self, prepared, seed):
        """Returns a random reply that the grammar allows. Whatever closes a value is favoured."""
        draw = random.Random(seed)
        texts = map(self._tokenizer.token_bytes, range(self._tokenizer.size))
        weights = [40 if re.search(rb'["\]}>/,\n]', text) else 1 for text in texts]
        value_end = dsml.marked("</|DSML|") if self.form == "dsml" else "\n</parameter>\n"
        planned = []

        def choose(allowed):
            if not planned and draw.random() < 0.2:
                planned.extend(self._tokenizer.encode(value_end))
            if planned and planned[0] in allowed:
                return planned.pop(0)
            planned.clear()
            return draw.choices(allowed, [weights[token] for token in allowed])[0]

        return self._run(prepared, choose)

    def _run(self, prepared, choose):
        tokenizer = self._tokenizer
        matcher = compile_grammar(self._index, prepared.grammar) if prepared.grammar else None
        constraint = ReplyConstraint(tokenizer, prepared.reply_format, matcher, None)
        reply = ReplyText(tokenizer, prepared.sampling, 5000, prepared.reply_format)
        tokens = []
        events = []
        while not reply.reason:
            (mask,) = constraint.masks(tokens, [])
            allowed = range(tokenizer.size)
            if mask is not None:
                allowed = np.flatnonzero(
                    np.unpackbits(mask.view(np.uint8), bitorder="little")[: tokenizer.size]
                ).tolist()
            token = choose(allowed)
            if token is None:
                return None
            tokens.append(token)
            events += reply.add(Token(token, tokenizer.token_bytes(token), 0.0))
        answer = "".join(event.text for event in events if isinstance(event, Text))
        return answer, [(event.name, json.loads(event.arguments)) for event in events if isinstance(event, ToolCall)]


@pytest.fixture(scope="module", params=["xml", "hermes", "granite", pytest.param("dsml", marks=pytest.mark.slow)])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("schemas"), request.param)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("schemas"), "xml")


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("schemas"), "dsml")


def tool(schema, name="f", **fields):
    return {"name": name, "parameters": schema, **fields}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def test_keys_come_in_any_order_and_each_once(model):
    schema = record(["path"], path=STRING, first=INTEGER, count=INTEGER, inner=record(a=INTEGER, b=INTEGER))
    prepared = model.prepare(tools=[tool(schema)], tool_choice="required")
    for pairs in itertools.permutations({"path": "a", "first": 1, "count": 2, "inner": {"b": 1, "a": 2}}.items()):
        assert model.says(prepared, model.spell("f", dict(pairs))) == ("", [("f", dict(pairs))])
    twice = model.spell("f", {"path": "a", "first": 1, "count": 2}).replace("count", "first")
    assert model.says(prepared, twice) is None


@pytest.mark.parametrize("required_count", [3, 70])
def test_a_tool_may_have_more_parameters_than_a_rule_has_bits(model, required_count):
    keys = [f"k{n}" for n in range(80)]
    prepared = model.prepare(
        tools=[tool(record(keys[:required_count], **dict.fromkeys(keys, INTEGER)))], tool_choice="required"
    )
    arguments = dict.fromkeys([*keys[:required_count], "k79", "k78"], 1)
    assert model.says(prepared, model.spell("f", arguments)) == ("", [("f", arguments)])
    del arguments[keys[required_count - 1]]
    assert model.says(prepared, model.spell("f", arguments)) is None


BASE = record(kind={"enum": ["x", "y"]}, a=INTEGER, b=STRING)
IS_X = {"properties": {"kind": {"const": "x"}}, "required": ["kind"]}
COMPOSED = {
    "oneOf of required keys": BASE | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "keys that only a branch has": record(["kind"], kind=STRING)
    | {"oneOf": [record(["a"], kind={"const": "x"}, a=INTEGER), record(["b"], kind={"const": "y"}, b=STRING)]},
    "anyOf": BASE | {"anyOf": [{"required": ["a"]}, {"required": ["b", "kind"]}]},
    "allOf and $ref": {"$defs": {"base": BASE}, "allOf": [{"$ref": "#/$defs/base"}, record(["a"], a={"minimum": 5})]},
    "if": BASE | {"if": IS_X, "then": {"required": ["a"]}, "else": {"required": ["b"]}},
    "not": BASE | {"not": {"required": ["a", "b"]}},
    "not a value": record(kind={"type": "string", "not": {"const": "x"}}, a=INTEGER | {"not": {"const": 1}}, b=STRING),
    "dependentRequired": BASE | {"dependentRequired": {"a": ["b"]}},
    "counts": BASE | {"minProperties": 1, "maxProperties": 2, "required": ["b"]},
    "pattern": BASE | record(kind=STRING, a=INTEGER, b={"type": "string", "pattern": "^t", "minLength": 2}),
    "other keys": record(a=INTEGER) | {"additionalProperties": {"type": "string", "maxLength": 1}},
    "key patterns": record(a=INTEGER, b=STRING) | {"patternProperties": {"^k": {"const": "y"}, "a": {"maximum": 3}}},
    "listed objects": {"enum": [{"a": 1}, {"a": 7}, {"b": "t", "a": 7}], "properties": {"a": {"minimum": 5}}},
    "listed strings": record(["b"], kind=STRING, a=INTEGER, b={"enum": ["t", "text"], "minLength": 2}),
    "unions": record(kind=STRING, b={"type": ["string", "null"]}, a={"type": ["string", "integer"], "minimum": 5}),
}
BOUND = {"required": ({"tool_choice": "required"}, {}), "strict": ({}, {"strict": True})}


@pytest.mark.parametrize("options, fields", BOUND.values(), ids=BOUND)
@pytest.mark.parametrize("schema", COMPOSED.values(), ids=COMPOSED)
def test_a_bound_call_can_be_written_exactly_if_it_fits_the_whole_schema(model, schema, options, fields):
    prepared = model.prepare(tools=[tool(schema, **fields)], **options)
    validator = jsonschema.Draft202012Validator(schema)
    for values in itertools.product([None, "t", "text"], [None, 1, 7], [None, "x", "y"]):
        arguments = {key: value for key, value in zip(["b", "a", "kind"], values, strict=True) if value is not None}
        reply = model.says(prepared, model.spell("f", arguments))
        if reply is not None:
            ((_, delivered),) = reply[1]
            validator.validate(delivered)
        # A key that only another branch declares is allowed by the schema, and not offered by the grammar.
        is_mixed = schema is COMPOSED["keys that only a branch has"] and {"a", "b"} <= arguments.keys()
        if validator.is_valid(arguments) and not is_mixed:
            assert reply == ("", [("f", arguments)])


@pytest.mark.parametrize("options, fields", BOUND.values(), ids=BOUND)
def test_the_grammar_and_the_parser_agree_on_a_forgotten_closing_tag(qwen, options, fields):
    schema = record(["path", "body"], path=STRING, body=STRING | {"maxLength": 30}, n=INTEGER)
    prepared = qwen.prepare(tools=[tool(schema, **fields)], **options)
    for arguments in ({"path": "notes.txt", "body": "milk"}, {"body": "milk", "path": "a\n<parameter=body>"}):
        for count in (1, 2):
            text = call("f", **arguments).replace("</parameter>\n", "", count)
            assert qwen.says(prepared, text) == ("", [("f", arguments)])
    assert qwen.says(prepared, call("f", body="b", path="a\n<parameter=n>\nmany")) is None


def test_a_strict_tool_leaves_the_rest_of_the_reply_free(model):
    prepared = model.prepare(tools=[tool(record(["a"], a=INTEGER), strict=True), tool({}, "g")])
    good = model.spell("f", {"a": 1})
    for text in ("No call, a < b. `<function=`", f"```\n{good}\n```\nI have not run it."):
        assert model.says(prepared, text) == (text, [])
    both = f"{good}\n{model.spell('g', {'k': 'v'})}"
    if model.form == "dsml":
        both = dsml.block(dsml.invoke("f", a=1), dsml.invoke("g", k="v"))
    reply = model.says(prepared, f"Look.\n{both}")
    assert reply == ("Look.", [("f", {"a": 1}), ("g", {"k": "v"})])


def test_no_spelling_gets_a_bad_call_past_a_strict_tool(model):
    prepared = model.prepare(tools=[tool(record(["a"], a=INTEGER), strict=True)])
    as_json = '{"name": "f", "arguments": {"a": "x"}}'
    spellings = [call("f", a="x"), call("f", a="x").removeprefix("<tool_call>"), call(" f", a="x"), as_json]
    spellings += [f"<tool_call>{as_json}", f"<|tool_call|>[{as_json}]", '<tool_call>{"arguments": {}, "name": "f"}']
    in_dsml = dsml.invoke("f", a="x")
    spellings += [in_dsml, dsml.block(in_dsml), dsml.block(in_dsml).replace(" calls", "tool_calls")]
    for text in spellings:
        assert model.says(prepared, text) in (None, (text, []))


def test_a_call_to_a_strict_tool_in_the_reasoning_must_be_written_again(qwen):
    prepared = qwen.prepare(tools=[tool(record(["a"], a=INTEGER), strict=True)], enable_thinking=True)
    thought = call("f", a="x")
    assert qwen.says(prepared, thought) is None
    assert qwen.says(prepared, f"{thought}</think>\n\n") is None
    assert qwen.says(prepared, f"{thought}</think>\n\n{call('f', a=1)}") == ("", [("f", {"a": 1})])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_the_calls_and_keep_the_prompt(model, mode):
    tools = [tool(record(), name) for name in "fgh"]
    nested = {"allowed_tools": {"mode": mode, "tools": [{"function": {"name": name}} for name in "fg"]}}
    flat = {"mode": mode, "tools": [{"type": "function", "name": name} for name in "fg"]}
    for choice in (nested, flat):
        prepared = model.prepare(tools=tools, tool_choice={"type": "allowed_tools", **choice})
        assert prepared.tokens == model.prepare(tools=tools).tokens
        assert not prepared.reply_format.one_call
        assert model.says(prepared, model.spell("g", {})) == ("", [("g", {})])
        assert model.says(prepared, model.spell("h", {})) is None
        assert model.says(prepared, "Hello") == (("Hello", []) if mode == "auto" else None)
    with pytest.raises(RequestError, match="'g', which is not one of the tools"):
        model.prepare(tools=tools[:1], tool_choice={"type": "allowed_tools", **flat})


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


UUID = "123e4567-e89b-42d3-a456-426614174000"
# zod_schemas.json holds what zod 4.6's `toJSONSchema` writes for an object whose key `v` has each type.
ZOD_SCHEMAS = json.loads((pathlib.Path(__file__).parent / "zod_schemas.json").read_text())
# Each type has a value that fits and one that does not.
ZOD_VALUES = {
    "record": ({"a": 1, "b": 2}, {"a": "1"}),
    "enum_record": ({"a": 1, "b": 2}, {"a": 1}),
    "partial_record": ({"b": 2}, {"c": 1}),
    "regex_record": ({"ab": 1}, {"A": 1}),
    "min_record": ({"a": 1}, {"": 1}),
    "uuid_record": ({UUID: 1}, {"a": 1}),
    "email": ("a.b@example.org", "a..b@example.org"),
    "url": ("https://example.org/a?b=1", "no url"),
    "uuid": (UUID, "1"),
    "datetime": ("2024-02-29T10:00:00Z", "2023-02-29T10:00:00Z"),
    "date": ("2024-01-31", "2024-04-31"),
    "time": ("10:00:00", "25:00:00"),
    "duration": ("P1DT2H", "P1DT"),
    "ipv4": ("10.0.0.1", "10.0.0.256"),
    "ipv6": ("2001:db8::1", "g::"),
    "cidr": ("10.0.0.0/8", "10.0.0.0/33"),
    "base64": ("YQ==", "YQ="),
    "cuid2": ("abc1", "A"),
    "ulid": ("01ARZ3NDEKTSV4RRFFQ69G5FAV", "0"),
    "nanoid": ("a" * 21, "a"),
    "emoji": ("🦀", "1"),
    "jwt": ("a.b.c", 1),
    "e164": ("+4912345678", "4912345678"),
    "hostname": ("example.org", "-a"),
    "starts": ("a-b/c", "c"),
    "includes": ("a x.", "a."),
    "lower": ('a "b"', "A"),
    "regex": ("a-.b/12\n", "a,b/12x"),
    "int": (3, 1.5),
    "positive": (0.25, 0),
    "tuple": (["a", 1], [1, "a"]),
    "tuple7": (["a", 1], [1, "a"]),
    "nullable": (None, 1),
    "union": ({"k": "b", "n": 1}, {"k": "b"}),
    "both": ({"a": "x", "b": "y"}, {"a": "x"}),
    "json": ({"a": [1, {"b": None}]}, float("nan")),
    "any": ([1], float("nan")),
    "template": ("id-1", "id-"),
    "readonly": (["a"], [1]),
}
PYDANTIC_VALUES = {
    "decimal": (decimal.Decimal, "+1.50", []),
    "uuid4": (pydantic.UUID4, UUID, UUID.replace("-4", "-1")),
    "path": (pathlib.Path, "/a", 1),
    "url": (pydantic.HttpUrl, "https://example.org", ""),
    "secret": (pydantic.SecretStr, "a", 1),
    "bytes": (bytes, "a", 1),
    "timedelta": (datetime.timedelta, "P1D", "a day"),
    "set of an enum": (set[Colour], ["blue", "red"], ["red", "red"]),
    "dict by an enum": (dict[Colour, int], {"blue": 1}, {"green": 1}),
    "dict by a pattern": (dict[Annotated[str, pydantic.Field(pattern="^a", max_length=2)], int], {"ab": 1}, {"abc": 1}),
    "address": (pydantic.IPvAnyAddress, "::1", 1),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8", 1),
    "pattern": (re.Pattern, "a+", 1),
    "fraction": (fractions.Fraction, "1/2", []),
    "tuple with a path": (tuple[int, pathlib.Path], [1, "a"], [1]),
}
TYPES = {f"zod {name}": (ZOD_SCHEMAS[name], *values) for name, values in ZOD_VALUES.items()}
for name, (annotation, *values) in PYDANTIC_VALUES.items():
    TYPES[f"pydantic {name}"] = (pydantic.create_model("M", v=(annotation, ...)).model_json_schema(), *values)


@pytest.mark.parametrize("schema, good, bad", TYPES.values(), ids=TYPES)
def test_types_as_zod_and_pydantic_write_them_are_enforced(qwen, schema, good, bad):
    prepared = qwen.prepare(json_schema=schema)
    answer = json.dumps({"v": good}, ensure_ascii=False)
    assert qwen.says(prepared, answer) == (answer, [])
    assert qwen.says(prepared, json.dumps({"v": bad})) is None
    prepared = qwen.prepare(tools=[tool(schema, strict=True)])
    assert qwen.says(prepared, qwen.spell("f", {"v": good})) == ("", [("f", {"v": good})])


@pytest.mark.parametrize("schema", [*COMPOSED.values(), ZOD_SCHEMAS["never"], ZOD_SCHEMAS["regex_record"]])
def test_a_random_walk_through_a_grammar_ends_in_a_value_that_fits(qwen, schema):
    prepared = qwen.prepare(json_schema=schema)
    for seed in range(10):
        jsonschema.validate(json.loads(qwen.babbles(prepared, seed)[0]), schema)
    prepared = qwen.prepare(tools=[tool(schema)], tool_choice={"name": "f"})
    for seed in range(10):
        _, [(_, arguments)] = qwen.babbles(prepared, seed)
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    "pattern",
    [r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^(?=.*a)(?=.*\d).{3}$", r"a(?!1)", r"^a$|1\.", r"(?i)^A{2,}[\d-a]?"],
)
def test_a_pattern_allows_what_python_finds_it_in(qwen, pattern):
    prepared = qwen.prepare(json_schema={"type": "string", "pattern": pattern, "format": "unknown-to-all"})
    for length in range(4):
        for text in map("".join, itertools.product("a1.-", repeat=length)):
            is_found = bool(re.search(pattern.replace(r"\d-a", r"\d\-a"), text))
            assert (qwen.says(prepared, json.dumps(text)) is not None) == is_found, text


@pytest.mark.parametrize(
    "schema, keyword",
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": r"(a)\1"}, "pattern"),
        ({"type": "array", "contains": INTEGER}, "contains"),
        ({"not": {"multipleOf": 2}}, "not"),
        ({"$ref": "#/nowhere"}, r"\$ref"),
        ({"minLength": "1"}, "minLength"),
    ],
)
def test_what_cannot_be_enforced_is_named_with_its_place(qwen, schema, keyword):
    whole = record(list={"type": "array", "items": schema})
    for options in ({"json_schema": whole}, {"tools": [tool(whole, strict=True)]}):
        with pytest.raises(RequestError, match=f"{keyword} at #/properties/list/items "):
            qwen.prepare(**options)


def test_many_tools_and_a_tool_with_many_kinds_of_strings_fit_one_grammar(qwen):
    kinds = [STRING, INTEGER, STRING | {"maxLength": 2000}, {"type": "array", "items": record(a=STRING, b=INTEGER)}]
    tools = [tool(record(**{f"k{n}": kinds[n % 4] for n in range(12)}), f"t{n}") for n in range(127)]
    tools.append(tool(record(**{f"k{n}": STRING | {"maxLength": 100 + n} for n in range(150)})))
    prepared = qwen.prepare(tools=tools, tool_choice="required")
    arguments = {"k9": "<b>" * 30, "k1": "a"}
    assert qwen.says(prepared, call("f", **arguments)) == ("", [("f", arguments)])
    assert qwen.says(prepared, call("f", k0="a" * 101)) is None


def test_references_that_multiply_leave_a_tool_callable(qwen):
    prepared = qwen.prepare(tools=[tool({"anyOf": [{"$ref": "#"}, {"$ref": "#"}]})], tool_choice="required")
    assert qwen.says(prepared, call("f", a="b")) == ("", [("f", {"a": "b"})])


@pytest.mark.slow
@pytest.mark.parametrize("schema", [*COMPOSED.values(), ZOD_SCHEMAS["regex_record"]])
def test_a_random_walk_through_dsml_ends_in_a_call_that_fits(deepseek, schema):
    prepared = deepseek.prepare(tools=[tool(schema)], tool_choice={"name": "f"})
    for seed in range(5):
        answer, [(_, arguments)] = deepseek.babbles(prepared, seed)
        jsonschema.validate(arguments, schema)
        assert not answer


@pytest.mark.parametrize("options, fields", BOUND.values(), ids=BOUND)
def test_a_bound_value_in_dsml_may_be_any_text_and_keeps_its_type(deepseek, options, fields):
    prepared = deepseek.prepare(tools=[tool(record(text=STRING, v={"enum": ["1", 2]}), **fields)], **options)
    spelled_out = dsml.marked("a </|DSML| parameter>\n</")
    in_plain_tokens = deepseek._tokenizer.guard(spelled_out)
    for value in ("1", 2):
        reply = deepseek.says(prepared, "\n\n" + deepseek.spell("f", {"text": in_plain_tokens, "v": value}))
        assert reply == ("", [("f", {"text": spelled_out, "v": value})])
    for value in (1, "2"):
        assert deepseek.says(prepared, deepseek.spell("f", {"v": value})) is None


@pytest.mark.slow
def test_many_tools_fit_one_grammar_in_dsml(deepseek):
    kinds = [STRING, INTEGER, STRING | {"maxLength": 2000}, {"type": "array", "items": record(a=STRING, b=INTEGER)}]
    tools = [tool(record(**{f"t{t}k{n}": kinds[n % 4] for n in range(12)}), f"t{t}") for t in range(128)]
    prepared = deepseek.prepare(tools=tools, tool_choice="required")
    arguments = {"t9k2": "<b>", "t9k1": 1}
    assert deepseek.says(prepared, deepseek.spell("t9", arguments)) == ("", [("t9", arguments)])
