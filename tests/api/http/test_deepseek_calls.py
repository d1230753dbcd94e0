"""DeepSeek's chat format in the three APIs and the embedded one, on a model whose replies are dictated or forced."""

import json

import anthropic
import jsonschema
import openai
import pytest

from support import dsml
from support.dsml import block, invoke, marked
from support.engines import open_engine
from support.scripted import LS, said, scripted_server, write_model

USER = said("user", "Hi")
ARGUMENTS = [{"dir": "é\n", "all": True}, {"dir": "007"}]
CALLS = f"Hm.\n</think>Look.\n\n{block(*(invoke('ls', **arguments) for arguments in ARGUMENTS))}"
DONE = "Good.</think>Two files."
EFFORT = 42


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("dsml"), "--max-context", 4096, template=dsml.TEMPLATE) as server:
        yield server


@pytest.fixture(scope="module")
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def assert_second_prompt_extends_the_first(server):
    """The results were sent in reverse, and the model must get them in the order of its calls."""
    first, second = server.prompts[-2:]
    results = "<tool_result>result 0</tool_result>\n\n<tool_result>result 1</tool_result>"
    assert f"Reasoning Effort: {EFFORT}\n" in first
    assert second == first + CALLS + marked(f"<|end_of_sentence|><|User|>{results}<|Assistant|><think>")


def test_chat_completions(server, gpt):
    def ask(*messages, **options):
        tools = [{"type": "function", "function": LS}]
        with gpt.chat.completions.stream(model="any", messages=messages, tools=tools, **options) as stream:
            return stream.get_final_completion().choices[0]

    server.says(CALLS, after={"result 1": DONE})
    first = ask(USER, reasoning_effort=EFFORT)
    calls = first.message.tool_calls
    assert (first.message.reasoning_content, first.message.content) == ("Hm.\n", "Look.")
    assert ([json.loads(call.function.arguments) for call in calls], first.finish_reason) == (ARGUMENTS, "tool_calls")
    results = [said("tool", f"result {n}") | {"tool_call_id": call.id} for n, call in enumerate(calls)]
    assert ask(USER, first.message, *reversed(results), reasoning_effort=str(EFFORT)).message.content == "Two files."
    assert_second_prompt_extends_the_first(server)

    server.says("</think>I would rather not.")
    forced = ask(USER, tool_choice={"type": "function", "function": {"name": "ls"}}, seed=0)
    jsonschema.validate(json.loads(forced.message.tool_calls[0].function.arguments), LS["parameters"])


def test_messages(server):
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def ask(*messages, **options):
        tools = [{"name": "ls", "description": LS["description"], "input_schema": LS["parameters"]}]
        options |= {"model": "any", "max_tokens": 999, "output_config": {"effort": EFFORT}}
        with claude.messages.stream(messages=messages, tools=tools, **options) as stream:
            return stream.get_final_message()

    server.says(CALLS, after={"result 1": DONE})
    first = ask(USER)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text) == ("Hm.\n", "Look.")
    assert ([call.input for call in calls], first.stop_reason) == (ARGUMENTS, "tool_use")
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": f"result {n}"} for n, c in enumerate(calls)]
    assert ask(USER, said("assistant", first.content), said("user", results[::-1])).content[1].text == "Two files."
    assert_second_prompt_extends_the_first(server)

    server.says("</think>I would rather not.")
    forced = ask(USER, tool_choice={"type": "tool", "name": "ls"})
    jsonschema.validate(forced.content[-1].input, LS["parameters"])


def test_responses(server, gpt):
    def ask(*items, **options):
        options |= {"model": "any", "tools": [{"type": "function", **LS}], "reasoning": {"effort": EFFORT}}
        with gpt.responses.stream(input=list(items), **options) as stream:
            return stream.get_final_response()

    server.says(CALLS, after={"result 1": DONE})
    first = ask(USER)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm.\n", "Look.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": f"result {n}"} for n, c in enumerate(calls)
    ]
    assert ask(USER, *first.output, *reversed(results)).output_text == "Two files."
    assert_second_prompt_extends_the_first(server)

    server.says("</think>I would rather not.")
    forced = ask(USER, tool_choice={"type": "function", "name": "ls"})
    jsonschema.validate(json.loads(forced.output[-1].arguments), LS["parameters"])


@pytest.mark.slow
async def test_an_embedded_call_is_forced_after_a_budget_of_reasoning(tmp_path):
    options = {"tools": [LS], "reasoning_effort": EFFORT, "seed": 1}
    async with open_engine(write_model(tmp_path, dsml.TEMPLATE), pool_workers=1, max_context=1024) as engine:
        (closing_tag,) = await engine.tokenize("</think>")
        reply = await engine.chat(
            [USER], **options, tool_choice={"name": "ls"}, reasoning_budget=3, logit_bias={closing_tag: -50}
        )
        again = await engine.chat([USER, reply.message, said("tool", "x.c")], **options, max_tokens=1)
    assert reply.tokens[3].id == closing_tag
    assert (reply.text, reply.finish.reason) == ("", "tool_calls")
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), LS["parameters"])
    assert again.finish.cached_tokens >= reply.finish.prompt_tokens - 2
