"""Any body is served or refused, and never a server's error. A conversation means the same in each API."""

import contextlib
import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata import RequestError
from strata.api.http import anthropic_format, openai_format
from strata.api.http.exchange import read_body
from strata.api.http.responses_format import Responses
from strata.files.shards import open_model
from strata.text.preparer import Preparer
from support import scripted
from support.scripted import LS, called, said

TEXT = [{"type": "text", "text": "a"}]
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
TOOL = LS | {"parameters": {"properties": {"a": {"enum": ["b"]}, "c": {"anyOf": [{"$ref": "#"}]}}, "required": ["a"]}}
COMMON = {
    "stream": True,
    "stop": ["a"],
    "logit_bias": {"1": 1},
    "seed": 1,
    "think": True,
    "chat_template_kwargs": {"reasoning_effort": "low"},
}
BODIES = {
    openai_format.Chat: {
        "messages": [
            said("system", TEXT),
            said("user", [{"type": "file", "file": {"filename": "a", "file_data": "YQ=="}}]),
            {"role": "assistant", "refusal": "a", "tool_calls": [{"type": "custom", "custom": {"name": "c"}}]},
            called("a", "ls", "{}") | {"reasoning": "a"},
            said("tool", TEXT),
        ],
        "tools": [{"type": "function", "function": TOOL}, {"type": "custom", "custom": {"name": "c", "format": {}}}],
        "tool_choice": {"function": {"name": "ls"}},
        "response_format": {"type": "json_schema", "json_schema": FORMAT},
        "reasoning_budget_tokens": 5,
        "stream_options": {"include_usage": True},
        "logprobs": True,
    },
    openai_format.Completion: {"prompt": [[1]], "echo": True, "logprobs": 1},
    anthropic_format.Messages: {
        "system": TEXT,
        "messages": [
            said("user", [{"type": "document", "source": {"type": "text", "data": "a"}}]),
            said(
                "assistant",
                [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "a", "name": "ls", "input": {}}],
            ),
            said(
                "user",
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [{"type": "tool_reference", "tool_name": "a"}],
                    }
                ],
            ),
            said(
                "system", [{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "b"}}}]
            ),
            said("assistant", [{"type": "server_tool_use", "input": {"a": ["b"]}}]),
            said("user", [{"type": "search_result", "title": "a", "content": TEXT}]),
        ],
        "tools": [{"name": "ls", "input_schema": LS["parameters"]}, {"type": "bash_20250124", "name": "bash"}],
        "tool_choice": {"type": "tool", "name": "ls"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"effort": "low", "format": FORMAT},
    },
    Responses: {
        "instructions": "a",
        "input": [
            said("user", TEXT),
            {"type": "reasoning", "summary": TEXT},
            said("assistant", TEXT),
            {"type": "function_call", "call_id": "a", "namespace": "n", "name": "ls", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "c", "input": "a"},
            {"type": "function_call_output", "call_id": "a", "output": TEXT},
            {"type": "shell_call", "call_id": "c", "action": {"commands": ["a"]}},
            {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a", "outcome": {"type": "exit"}}]},
            {"type": "tool_search_output", "tools": [{"type": "shell", "environment": {"type": "local"}}]},
            {"type": "configuration_update", "tools": {"add": [{"reference": {"name": "a"}}], "remove": []}},
            {"type": "web_search_call", "action": {"query": "a"}},
            {"type": "agent_message", "author": "a", "content": [{"type": "encrypted_content"}]},
        ],
        "tools": [
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "custom", "name": "c", "format": {"definition": "a"}}],
            }
        ],
        "tool_choice": "auto",
        "text": {"format": FORMAT},
        "reasoning": {"effort": "low", "summary": "auto"},
    },
}
JUNK = [None, True, -1, 1e999, 10**30, "", "?\udc00", [], [[]], [None], {}, {"a": []}]
TEXTS = st.lists(st.sampled_from([*'a \né"<\ud83d', "<|im_end|>", "<|im_", "end|>", "</think>"]), max_size=4).map(
    "".join
)
each_reader = pytest.mark.parametrize("reader", BODIES, ids=lambda reader: reader.__name__)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


PARTS = [place for body in BODIES.values() for place in places(body)]


@pytest.fixture(scope="module")
def preparer(tmp_path_factory):
    return Preparer(open_model(scripted.write_model(tmp_path_factory.mktemp("bodies"))), 1 << 14)


def tokens(preparer, reader, body):
    return read_body(preparer, reader, json.dumps(body).encode(), False).prepared.tokens


@each_reader
def test_junk_in_any_place(preparer, reader):
    body = copy.deepcopy(COMMON | BODIES[reader])
    assert tokens(preparer, reader, body)
    for inside, key in places(body):
        own = inside[key]
        for inside[key] in JUNK:
            with contextlib.suppress(RequestError):
                tokens(preparer, reader, body)
        inside[key] = own


@each_reader
@given(draw=st.randoms(use_true_random=True))
def test_parts_of_any_apis_body_in_the_wrong_places(preparer, reader, draw):
    body = copy.deepcopy(COMMON | BODIES[reader])
    for _ in range(draw.randint(1, 4)):
        (inside, key), (other, name) = draw.choice(list(places(body))), draw.choice(PARTS)
        if isinstance(inside, dict) and isinstance(name, str) and draw.random() < 0.5:
            del inside[key]
            key = name
        inside[key] = copy.deepcopy(other[name])
    with contextlib.suppress(RequestError):
        assert tokens(preparer, reader, body)


@given(
    steps=st.lists(
        st.tuples(TEXTS, TEXTS, st.dictionaries(TEXTS, TEXTS | st.booleans(), max_size=2), TEXTS), max_size=3
    )
)
def test_a_conversation_has_the_same_tokens_in_each_api(preparer, steps):
    chat, messages, items = ([said("user", "Hi")] for _ in range(3))
    for thought, text, arguments, result in steps:
        chat += [called("a", "ls", json.dumps(arguments)) | {"content": text, "reasoning_content": thought}]
        chat += [said("tool", result), said("system", text)]
        blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        messages += [said("assistant", [*blocks, {"type": "tool_use", "name": "ls", "input": arguments}])]
        messages += [said("user", [{"type": "tool_result", "content": result}]), said("system", text)]
        items += [{"type": "reasoning", "content": [{"text": thought}]}, said("assistant", text)]
        items += [{"type": "function_call", "name": "ls", "arguments": json.dumps(arguments)}]
        items += [{"type": "function_call_output", "output": result}, said("developer", text)]
    expected = tokens(preparer, openai_format.Chat, {"messages": chat})
    assert tokens(preparer, anthropic_format.Messages, {"messages": messages, "thinking": True}) == expected
    assert tokens(preparer, Responses, {"input": items}) == expected
    assert expected.count(preparer.tokenizer.eos) == 2 + sum(2 + bool(text.strip()) for _, text, _, _ in steps)
