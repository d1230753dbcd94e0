"""JSON schemas, forced calls and reasoning budgets, on a model that left alone would write noise."""

import contextlib
import json
import random

import jsonschema
import pytest

from support import scripted
from support.engines import open_engine
from support.scripted import GRANITE, LS, QWEN, said
from support.tiny_models import CHATML, TOKENS, VOCABULARY

HELLO = [said("user", "Hi")]
SHORT = {"type": "string", "maxLength": 6}
SCHEMA = {
    "type": "object",
    "$defs": {"point": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3}},
    "properties": {"name": SHORT, "kind": {"enum": ["a", "é"]}, "at": {"$ref": "#/$defs/point"}},
    "required": ["name", "kind", "at"],
    "additionalProperties": False,
}
TOOLS = [LS, {"name": "mark", "parameters": SCHEMA}]
FORMS = {"xml": QWEN, "hermes": CHATML, "granite": GRANITE}


@contextlib.asynccontextmanager
async def opened(folder, template=QWEN, **settings):
    threads = {"pool_workers": 1, "pool_affinity": "none", "max_context": 4096}
    async with open_engine(scripted.write_model(folder, template), **threads | settings) as engine:
        yield engine


async def test_the_answer_fits_the_schema_and_the_reasoning_is_free(tmp_path):
    async with opened(tmp_path, device="cpu") as engine:
        for seed in range(4):
            reply = await engine.chat(HELLO, json_schema=SCHEMA, reasoning_budget=20, seed=seed)
            jsonschema.validate(json.loads(reply.text), SCHEMA)
            assert reply.finish.reason == "stop" and reply.finish.reasoning_tokens <= 22
            free = await engine.chat(HELLO, max_tokens=10, seed=seed, ignore_eos=True)
            assert [token.id for token in free.tokens] == [token.id for token in reply.tokens[:10]]


@pytest.mark.slow_on_emulator
async def test_drafts_change_no_constrained_reply(tmp_path, device):
    options = [
        {"json_schema": SCHEMA, "reasoning_budget": 6, "seed": 1},
        {"tools": TOOLS, "tool_choice": {"name": "mark"}, "reasoning_budget": 6, "seed": 2},
    ]
    if device != "cpu":
        options = options[:1]
    async with opened(tmp_path, device=device, spec=0) as engine:
        plain = [await engine.chat(HELLO, **one) for one in options]
    draw = random.Random(0)
    wanted = []

    def drafter(tokens, count):
        right = wanted[len(tokens) :][:3]  # a space is often allowed and wrong, and any other token seldom allowed
        return [draw.choices([token, TOKENS.index("Ġ"), draw.randrange(VOCABULARY)], [6, 2, 1])[0] for token in right]

    async with opened(tmp_path, device=device, drafter=drafter) as engine:
        for one, expected in zip(options, plain, strict=True):
            wanted[:] = [0] * expected.finish.prompt_tokens + [token.id for token in expected.tokens]
            reply = await engine.chat(HELLO, **one)
            assert reply.tokens == expected.tokens and 0 < reply.finish.drafts_accepted < reply.finish.drafts


@pytest.mark.parametrize("template", FORMS.values(), ids=FORMS)
async def test_a_forced_call_fits_its_tool(tmp_path, template):
    options = {"tools": TOOLS, "reasoning_effort": "none", "parallel_tool_calls": False}
    schemas = {tool["name"]: tool["parameters"] for tool in TOOLS}
    names = set()
    async with opened(tmp_path, template, device="cpu") as engine:
        for seed, letter in enumerate("lmlm"):
            biases = {TOKENS.index(letter): 20}
            reply = await engine.chat(HELLO, **options, tool_choice="required", seed=seed, logit_bias=biases)
            (call,) = reply.tool_calls
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            assert (reply.text, reply.finish.reason) == ("", "tool_calls")
            names.add(call.name)
        assert names == {"ls", "mark"}
        named = await engine.chat(HELLO, **options, tool_choice={"type": "function", "function": {"name": "ls"}})
        assert [call.name for call in named.tool_calls] == ["ls"]
        again = [*HELLO, named.message, said("tool", "x.c")]
        assert await engine.count_tokens(again, **options) > named.finish.prompt_tokens + 20

        odd = [{"maxLength": 900_000}, {"pattern": r"\p{L}+"}, {"pattern": "(?<=a)b"}, {"$ref": "#/no"}, True]
        odd += [{"type": "array", "uniqueItems": True}, {"enum": []}, {"type": "integer", "minimum": 2, "maximum": 1}]
        tools = [{"name": "bare"}, {"name": "open", "parameters": {}}]
        tools += [{"name": f'"{n}', "parameters": {"properties": {"a": one}}} for n, one in enumerate(odd)]
        for choice in ("auto", "required"):
            assert len((await engine.chat(HELLO, tools=tools, tool_choice=choice, max_tokens=1)).tokens) == 1


async def test_a_forced_call_in_xml_keeps_to_values_that_are_listed_indirectly(tmp_path):
    properties = {"a": {"$ref": "#/$defs/a"}, "b": {"anyOf": [{"const": "x"}, {"type": "null"}]}}
    schema = {"$defs": {"a": {"type": "string", "enum": ["y"]}}, "properties": properties, "required": ["a", "b"]}
    options = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": {"name": "f"}, "reasoning_budget": 0}
    async with opened(tmp_path, device="cpu") as engine:
        for bias, value in ((50, "x"), (-50, None)):
            reply = await engine.chat(HELLO, **options, logit_bias={TOKENS.index("x"): bias}, max_tokens=200)
            assert json.loads(reply.tool_calls[0].arguments) == {"a": "y", "b": value}


async def test_tool_choice_none_keeps_the_prompt_and_bans_the_call(tmp_path):
    async with opened(tmp_path, device="cpu") as engine:
        (tag,) = await engine.tokenize("<tool_call>")
        options = {"tools": TOOLS, "logit_bias": {tag: 100}, "max_tokens": 1}
        free, bound = [await engine.chat(HELLO, **options, tool_choice=choice) for choice in ("auto", "none")]
        assert free.tokens[0].id == tag != bound.tokens[0].id
        assert free.finish.prompt_tokens == bound.finish.prompt_tokens


async def test_a_model_that_opens_its_own_reasoning_may_do_so_before_the_json(tmp_path):
    async with opened(tmp_path, CHATML + "{# <think> #}", device="cpu") as engine:
        for bias in (100, -100):
            biases = {TOKENS.index("<think>"): bias}
            reply = await engine.chat(HELLO, json_schema=SHORT, reasoning_budget=3, logit_bias=biases, seed=0)
            jsonschema.validate(json.loads(reply.text), SHORT)
            assert bool(reply.reasoning) == (bias > 0)
