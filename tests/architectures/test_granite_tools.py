"""The real default model, behind --granite: a tool round trip and a JSON schema."""

import json

import openai
import pydantic
from test_granite import model, url  # noqa: F401


class Country(pydantic.BaseModel):
    name: str
    capital: str
    is_in_europe: bool


def test_it_calls_a_tool_uses_the_result_and_fills_in_a_schema(url):  # noqa: F811
    chat, options = (
        openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions,
        {"model": "", "temperature": 0},
    )
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "Gets the current weather in a city", "parameters": parameters}
    options |= {"max_tokens": 60, "tools": [{"type": "function", "function": weather}]}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    choice = chat.create(messages=messages, **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (
        "tool_call"
        not in chat.create(messages=messages, tool_choice="none", **options | {"max_tokens": 12})
        .choices[0]
        .message.content
    )
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"temperature": "17 C"}'}]
    assert "17" in chat.create(messages=messages, **options).choices[0].message.content

    del options["tools"]
    described = chat.parse(
        messages=[{"role": "user", "content": "Describe France."}], response_format=Country, **options
    )
    assert described.choices[0].message.parsed.capital == "Paris"
