"""The real default model, behind --granite: tool calls, free and bound, and JSON schemas."""

import json

import openai
import pydantic
import pytest
from test_granite import model, url  # noqa: F401

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
OPTIONS = {"model": "", "temperature": 0, "max_tokens": 60}


class Country(pydantic.BaseModel):
    name: str
    capital: str
    is_in_europe: bool


def weather_tool(name="get_weather", city=None, **fields):
    parameters = {"type": "object", "properties": {"city": city or {"type": "string"}}, "required": ["city"]}
    function = {"name": name, "description": "Gets the current weather in a city", "parameters": parameters}
    return {"type": "function", "function": function | fields}


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.fixture
def chat(url):  # noqa: F811
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions


def test_it_calls_a_tool_and_uses_the_result(chat):
    options = OPTIONS | {"tools": [weather_tool()]}
    choice = chat.create(messages=[QUESTION], **options).choices[0]
    assert calls_of(choice.message) == [("get_weather", {"city": "Paris"})]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": '{"temperature": "17 C"}'}
    assert "17" in chat.create(messages=[QUESTION, choice.message, result], **options).choices[0].message.content


def test_it_writes_no_call_under_tool_choice_none(chat):
    options = OPTIONS | {"tools": [weather_tool()], "tool_choice": "none", "max_tokens": 12}
    assert "tool_call" not in chat.create(messages=[QUESTION], **options).choices[0].message.content


def test_a_strict_tool_is_enforced_under_auto(chat):
    tools = [weather_tool(city={"type": "string", "pattern": "^[A-Z]{3}$"}, strict=True)]
    [(_, arguments)] = calls_of(chat.create(messages=[QUESTION], tools=tools, **OPTIONS).choices[0].message)
    assert len(arguments["city"]) == 3
    assert arguments["city"].isupper()


def test_it_calls_only_an_allowed_tool(chat):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "look_up"}}]}
    options = OPTIONS | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    reply = chat.create(messages=[QUESTION], tools=[weather_tool(), weather_tool("look_up")], **options)
    assert calls_of(reply.choices[0].message) == [("look_up", {"city": "Paris"})]


def test_it_fills_in_a_schema(chat):
    reply = chat.parse(messages=[{"role": "user", "content": "Describe France."}], response_format=Country, **OPTIONS)
    assert reply.choices[0].message.parsed.capital == "Paris"
