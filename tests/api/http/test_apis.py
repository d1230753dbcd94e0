"""The three chat APIs through their official SDKs, against a real server whose replies are dictated."""

import http.server
import json
import re
import time

import anthropic
import httpx
import openai
import pytest

from support.scripted import LS, call, called, said, scripted_server
from support.serving import ROUTES, asking

USER = said("user", "Hi")
CONTEXT = 30000
THINKING = {"type": "adaptive"}
CALLS = f"Hm.\n</think>\n\nLook.\n\n{call('ls', dir='é', all='true')}\n{call('ls', dir='007')}"
ARGUMENTS = [{"dir": "é", "all": True}, {"dir": "007"}]
DONE = "Good.\n</think>\n\nTwo files."
CHAT_TOOLS = [{"type": "function", "function": LS}]
MESSAGES_TOOLS = [{"name": "ls", "description": LS["description"], "input_schema": LS["parameters"]}]
RESPONSES_TOOLS = [{"type": "function", **LS}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("apis"), "--parallel", 1, "--max-context", CONTEXT) as server:
        yield server


@pytest.fixture(scope="module")
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True)


def post(server, route, body):
    return httpx.post(server.url + route, content=json.dumps(body), timeout=20)


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def assert_second_turn_reuses_the_first(server, first_tokens, cached_tokens):
    assert cached_tokens >= first_tokens - 1  # a window need not have read the token that ended the turn
    first, second = server.prompts[-2:]
    results = "".join(f"\n<tool_response>\nresult {n}\n</tool_response>" for n in (0, 1))
    assert second == f"{first}{CALLS}<|im_end|>\n<|im_start|>user{results}<|im_end|>\n<|im_start|>assistant\n<think>\n"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_round_trip_in_chat_completions(server, gpt, streamed):
    def ask(*messages):
        options = {"model": "any", "messages": messages, "tools": CHAT_TOOLS}
        if not streamed:
            return gpt.chat.completions.create(**options)
        with gpt.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    server.says(CALLS, after={"result 1": DONE})
    first = ask(USER)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content, first.choices[0].finish_reason) == (
        "Hm.",
        "Look.",
        "tool_calls",
    )
    assert [json.loads(one.function.arguments) for one in message.tool_calls] == ARGUMENTS
    assert first.usage.completion_tokens_details.reasoning_tokens == len("Hm.\n") + 1
    results = [said("tool", f"result {n}") | {"tool_call_id": one.id} for n, one in enumerate(message.tool_calls)]
    second = ask(USER, message, *reversed(results))
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Two files.", "stop")
    assert_second_turn_reuses_the_first(
        server, first.usage.total_tokens, second.usage.prompt_tokens_details.cached_tokens
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_round_trip_in_messages(server, claude, streamed):
    def ask(*messages):
        options = {"model": "any", "max_tokens": 999, "messages": messages, "tools": MESSAGES_TOOLS}
        options["thinking"] = THINKING
        if not streamed:
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as stream:
            return stream.get_final_message()

    server.says(CALLS, after={"result 1": DONE})
    first = ask(USER)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "Look.", "tool_use") and thinking.signature
    assert [one.input for one in calls] == ARGUMENTS
    results = [{"type": "tool_result", "tool_use_id": one.id, "content": f"result {n}"} for n, one in enumerate(calls)]
    messages = (
        USER,
        said("assistant", [{"type": "redacted_thinking", "data": "?"}, *first.content]),
        said("user", results),
    )
    second = ask(*messages)
    assert (second.content[1].text, second.stop_reason) == ("Two files.", "end_turn")
    first_tokens = first.usage.input_tokens + first.usage.cache_read_input_tokens + first.usage.output_tokens
    assert_second_turn_reuses_the_first(server, first_tokens, second.usage.cache_read_input_tokens)
    usage = second.usage
    counted = claude.messages.count_tokens(model="any", messages=messages, tools=MESSAGES_TOOLS, thinking=THINKING)
    assert (
        usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == counted.input_tokens
    )


@pytest.mark.parametrize("streamed, summary", [(False, None), (True, None), (True, "auto")])
def test_a_tool_round_trip_in_responses(server, gpt, streamed, summary):
    def ask(*items):
        options = {"model": "any", "input": list(items), "tools": RESPONSES_TOOLS, "reasoning": {"summary": summary}}
        if not streamed:
            return gpt.responses.create(**options)
        with gpt.responses.stream(**options) as stream:
            numbers = [event.sequence_number for event in stream]
            assert numbers == list(range(len(numbers)))
            return stream.get_final_response()

    server.says(CALLS, after={"result 1": DONE})
    first = ask(USER)
    reasoning, _, *calls = first.output
    assert [part.text for part in (reasoning.summary if summary else reasoning.content)] == ["Hm."]
    assert first.output_text == "Look." and [json.loads(one.arguments) for one in calls] == ARGUMENTS
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": f"result {n}"} for n, c in enumerate(calls)
    ]
    second = ask(USER, *first.output, *reversed(results))
    assert (second.output_text, second.status) == ("Two files.", "completed")
    assert_second_turn_reuses_the_first(
        server, first.usage.total_tokens, second.usage.input_tokens_details.cached_tokens
    )


def test_an_edit_after_side_requests_resumes_before_the_change(server, gpt):
    def ask(*messages):
        reply = gpt.chat.completions.create(model="any", messages=messages, max_tokens=8, seed=1)
        cached, timings = reply.usage.prompt_tokens_details.cached_tokens, reply.timings
        assert (timings["cache_n"], timings["prompt_n"]) == (cached, reply.usage.prompt_tokens - cached)
        return timings["prompt_n"]

    server.says(None)
    history = [said("user", "long " * 100), said("assistant", "Yes.")]
    assert ask(*history, said("user", "first")) > 400
    for title in "abc":
        ask(said("user", title))
    assert ask(*history, said("user", "edited")) < 40
    shared = post(server, "/tokenize", {"content": server.prompts[-1].partition("edited")[0]}).json()["tokens"]
    assert server.log[-1].endswith(f" checkpoints, parted from a stored conversation at token {len(shared)}\n")


def test_all_three_render_alike_and_ignore_unknown_fields(server):
    server.says(DONE)
    noise = {"zzz": 1, "context_management": {}, "service_tier": "auto"}
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "S")]
    bodies = [
        {"messages": [said("system", "S"), USER], "tools": CHAT_TOOLS, "reasoning_effort": "high"},
        {
            "system": system,
            "messages": [said("user", [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}])],
            "tools": [*MESSAGES_TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
            "output_config": {"effort": "high"},
            "thinking": {"type": "adaptive"},
        },
        {"instructions": "S", "input": "Hi", "tools": RESPONSES_TOOLS, "reasoning": {"effort": "high"}},
    ]
    assert [post(server, route, body | noise).status_code for route, body in zip(ROUTES, bodies, strict=True)] == [
        200
    ] * 3
    (prompt,) = set(server.prompts[-3:])
    assert "Effort: xhigh." in prompt and "Lists files" in prompt


def test_a_tool_that_claude_code_finds_later_leaves_the_prefix_alone(server):
    server.says("</think>" + call("ls", all="true"))
    search = {"name": "search", "input_schema": {}}
    post(server, "/v1/messages", {"messages": [USER], "tools": [search], "thinking": THINKING})
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "ls"}]}
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    messages = [USER, said("assistant", [use]), said("user", [found])]
    tools = [MESSAGES_TOOLS[0] | {"defer_loading": True}, search]
    reply = post(server, "/v1/messages", {"messages": messages, "tools": tools, "thinking": THINKING}).json()
    assert server.prompts[-1].startswith(server.prompts[-2]) and server.prompts[-1].count("Lists files") == 1
    assert reply["content"][0]["input"] == {"all": True}


def test_codexs_namespaces_and_custom_tools_come_back_as_they_went(server):
    patch = "*** Begin\n\tx\n"
    server.says(f"</think>\n\n{call('db__query', n=1)}\n{call('apply_patch', input=patch)}", after={"rows": DONE})
    query = {"type": "function", "name": "query", "parameters": {"properties": {"n": {"type": "integer"}}}}
    tools = [{"type": "namespace", "name": "db", "tools": [query]}, {"type": "web_search"}]
    items = [{"type": "additional_tools", "tools": [{"type": "custom", "name": "apply_patch"}]}, USER]
    streamed = events(post(server, "/v1/responses", {"input": items, "tools": tools, "stream": True}))
    function, custom = done = [event["item"] for event in streamed if event["type"] == "response.output_item.done"]
    assert (function["namespace"], function["name"], function["arguments"]) == ("db", "query", '{"n": 1}')
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "apply_patch", patch)
    results = [{"type": item["type"] + "_output", "call_id": item["call_id"], "output": "rows"} for item in done]
    post(server, "/v1/responses", {"input": items + done + results, "tools": tools})
    assert f"{call('db__query', n=1)}\n{call('apply_patch', input=patch)}" in server.prompts[-1]
    assert "web_search" not in server.prompts[-1]


SEARCH_TOOL = {"type": "tool_search", "execution": "client"}
CLIENT_RUN_TOOLS = {
    "shell": (
        {"type": "shell", "environment": {"type": "local"}},
        call("shell", commands='["ls", "pwd"]', timeout_ms=5),
        {"action": {"commands": ["ls", "pwd"], "timeout_ms": 5}},
        {"output": [{"stdout": "x.c", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]},
    ),
    "local_shell": (
        {"type": "local_shell"},
        call("local_shell", command='["ls", "-l"]'),
        {"action": {"type": "exec", "command": ["ls", "-l"], "env": {}}},
        {"output": "x.c"},
    ),
    "apply_patch": (
        {"type": "apply_patch"},
        call("apply_patch", type="update_file", path="a", diff="@@\n-1\n+2\n"),
        {"operation": {"type": "update_file", "path": "a", "diff": "@@\n-1\n+2\n"}},
        {"status": "failed", "output": "x.c"},
    ),
    "tool_search": (
        SEARCH_TOOL,
        call("tool_search", query="files"),
        {"execution": "client", "arguments": {"query": "files"}},
        {"type": "tool_search_output", "tools": [{"type": "function", "name": "x.c"}]},
    ),
}


@pytest.mark.parametrize("kind", CLIENT_RUN_TOOLS)
def test_a_client_run_tool_comes_back_as_its_own_item_and_replays_as_it_was_written(server, gpt, kind):
    tool, written, fields, result = CLIENT_RUN_TOOLS[kind]
    server.says(written, after={"x.c": "Done."})
    options = {"model": "any", "tools": [tool], "reasoning": {"effort": "none"}}
    with gpt.responses.stream(input=[USER], **options) as stream:
        (item,) = stream.get_final_response().output
    assert (item.type, item.status) == (f"{kind}_call", "completed")
    assert item.model_dump(include=set(fields), exclude_none=True) == fields

    result = {"type": f"{kind}_call_output", "call_id": item.call_id} | result
    assert gpt.responses.create(input=[USER, item, result], **options).output_text == "Done."
    first, second = server.prompts[-2:]
    assert second.startswith(f"{first}{written}<|im_end|>")


def test_a_tool_that_codex_finds_later_is_callable(server, gpt):
    server.says("</think>" + call("fs__ls", all="true"))
    found = [{"type": "namespace", "name": "fs", "description": "Files.", "tools": RESPONSES_TOOLS}]
    search = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "files"}}
    items = [USER, search, {"type": "tool_search_output", "call_id": "a", "tools": found}]
    (item,) = gpt.responses.create(model="any", input=items, tools=[SEARCH_TOOL]).output
    assert (item.namespace, item.name, item.arguments) == ("fs", "ls", '{"all": true}')
    assert server.prompts[-1].count("Lists files") == 1


def test_anthropics_text_editor_is_callable_with_typed_arguments(server, claude):
    server.says(call("str_replace_based_edit_tool", command="view", path="1", view_range="[1, 9]"))
    tool = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}
    (block,) = claude.messages.create(model="any", max_tokens=999, messages=[USER], tools=[tool]).content
    assert block.input == {"command": "view", "path": "1", "view_range": [1, 9]}


def test_a_custom_tool_round_trip_in_chat_completions(server, gpt):
    written = call("sql", input='SELECT "a"')
    server.says(written, after={"x.c": "Done."})
    tool = {"type": "custom", "custom": {"name": "sql"}}
    options = {"model": "any", "tools": [tool], "reasoning_effort": "none"}
    message = gpt.chat.completions.create(messages=[USER], tool_choice=tool, **options).choices[0].message
    (made,) = message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "sql", 'SELECT "a"')
    gpt.chat.completions.create(messages=[USER, message, said("tool", "x.c") | {"tool_call_id": made.id}], **options)
    assert server.prompts[-1].startswith(server.prompts[-2] + written)

    chunks = events(post(server, ROUTES[0], {"messages": [USER], "stream": True, **options}))
    (streamed,) = [one for chunk in chunks for one in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert (streamed["index"], streamed["custom"]) == (0, {"name": "sql", "input": 'SELECT "a"'})


def test_a_call_that_is_cut_off_never_looks_runnable_and_can_be_replayed(server, gpt, claude):
    server.says("</think>" + call("ls", dir="a" * 50))
    choice = gpt.chat.completions.create(model="any", messages=[USER], tools=CHAT_TOOLS, max_tokens=36).choices[0]
    (cut,) = choice.message.tool_calls
    assert choice.finish_reason == "length" and re.fullmatch(r'\{"dir": "a+', cut.function.arguments)
    replay = [USER, choice.message, said("tool", "bad arguments") | {"tool_call_id": cut.id}]
    assert gpt.chat.completions.create(model="any", messages=replay, tools=CHAT_TOOLS, max_tokens=1).choices

    message = claude.messages.create(
        model="any", messages=[USER], tools=MESSAGES_TOOLS, max_tokens=36, thinking=THINKING
    )
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    body = {"input": "Hi", "tools": RESPONSES_TOOLS, "max_output_tokens": 36, "stream": True}
    *streamed, last = events(post(server, "/v1/responses", body))
    assert not any(event["type"].endswith(".done") for event in streamed)
    assert (last["type"], last["response"]["output"]) == ("response.incomplete", [])


def test_a_malformed_call_ends_as_an_incomplete_item_in_responses(server, gpt):
    broken = "<tool_call>\n<function=ls>\n<parameter=dir>\na"
    server.says(f'</think><tool_call>{{"name": "ls", "arguments": {{</tool_call>{call("ls")}{broken}')
    with gpt.responses.stream(model="any", input="Hi", tools=RESPONSES_TOOLS) as stream:
        items = [(item.status, item.arguments) for item in stream.get_final_response().output]
    assert items == [("incomplete", "{"), ("completed", "{}"), ("incomplete", '{"dir": "a')]


def test_stops_prefill_and_the_off_switch_in_messages(server, claude):
    server.says("b END c")
    options = {"model": "any", "max_tokens": 99, "stop_sequences": ["END"]}
    for more in [{"messages": [USER, said("assistant", "a")]}, {"messages": [USER], "thinking": {"type": "disabled"}}]:
        message = claude.messages.create(**options, **more)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("b ", "stop_sequence", "END")
    assert server.prompts[-2] == server.prompts[-1] + "a"


def test_a_stop_may_be_a_control_token(server):
    server.says("a<|im_start|>b")
    replies = [post(server, "/v1/completions", {"prompt": "x", "stop": stop}).json() for stop in ([], "<|im_start|>")]
    assert [reply["choices"][0]["text"] for reply in replies] == ["ab", "a"]


def test_a_schema_that_nothing_fits_is_the_requests_fault(server):
    server.says(DONE)
    response = post(server, ROUTES[0], asking(ROUTES[0], json_schema={"$ref": "#"}))
    assert response.status_code == 400 and "cannot enforce" in response.text


@pytest.mark.parametrize("route", ROUTES)
def test_a_reasoning_budget_closes_the_reasoning(server, route):
    server.says("abcdefghij" * 5)
    budget = {"thinking": {"type": "enabled", "budget_tokens": 7}, "reasoning_budget_tokens": 7}
    assert '"abcdefg"' in post(server, route, asking(route, max_tokens=20, seed=1, **budget)).text


def test_each_api_can_force_a_call_or_a_schema(server, gpt, claude):
    server.says("Hm.</think>No.")
    schema, named = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}, {"name": "ls"}
    schema["additionalProperties"] = False
    chat, messages = (
        {"model": "any", "messages": [USER], "max_tokens": 999},
        {"model": "any", "messages": [USER], "max_tokens": 999, "thinking": THINKING},
    )
    choice = gpt.chat.completions.create(**chat, tools=CHAT_TOOLS, tool_choice={"type": "function", "function": named})
    message = claude.messages.create(**messages, tools=MESSAGES_TOOLS, tool_choice={"type": "tool", **named})
    response = gpt.responses.create(
        input="Hi", tools=RESPONSES_TOOLS, tool_choice="required", parallel_tool_calls=False
    )
    assert "dir" in json.loads(choice.choices[0].message.tool_calls[0].function.arguments)
    assert "dir" in message.content[1].input and "dir" in json.loads(response.output[1].arguments)

    form = {"type": "json_schema", "schema": schema}
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    texts = [
        gpt.chat.completions.create(**chat, response_format=wrapped).choices[0].message.content,
        claude.messages.create(**messages, output_config={"format": form}).content[1].text,
        gpt.responses.create(input="Hi", text={"format": form | {"name": "n"}}).output_text,
    ]
    assert list(map(json.loads, texts)) == [{"a": 7}] * 3


@pytest.mark.parametrize("route", ROUTES)
def test_overflow_is_a_400_before_the_stream_and_max_tokens_is_clamped(server, route):
    server.says(DONE)
    response = post(server, route, asking(route, "x" * CONTEXT, stream=True))
    error = response.json()["error"]
    assert response.status_code == 400 and error["type"] == "invalid_request_error"
    assert re.fullmatch(rf"prompt is too long: 300\d\d tokens > {CONTEXT} maximum", error["message"])
    assert response.json()["type"] == "error" if route == "/v1/messages" else error["code"] == "context_length_exceeded"
    assert "Two files." in post(server, route, asking(route, max_tokens=10 * CONTEXT)).text


def test_no_url_is_fetched_and_an_image_in_a_tool_result_becomes_a_note(server):
    class Counting(http.server.BaseHTTPRequestHandler):
        def handle(self):
            visits.append(self)

    server.says(DONE)
    with http.server.HTTPServer(("127.0.0.1", 0), Counting) as mock:
        visits, url, mock.timeout = [], f"http://127.0.0.1:{mock.server_port}/a.png", 0.1
        images = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "image", "source": {"type": "url", "url": url}},
            {"type": "input_image", "image_url": (server.folder / "script.json").as_uri()},
        ]
        results = [
            {"messages": [USER, called("a", "ls", "{}"), said("tool", images[:1])]},
            {"messages": [USER, said("user", [{"type": "tool_result", "content": images[1:2]}])]},
            {"input": [USER, {"type": "function_call_output", "output": images[2:]}]},
        ]
        for route, image, result in zip(ROUTES, images, results, strict=True):
            response = post(server, route, asking(route, [image]))
            assert response.status_code == 400 and image["type"] in response.json()["error"]["message"]
            assert post(server, route, result).status_code == 200
            assert f"[{image['type']} left out" in server.prompts[-1]
        assert post(server, ROUTES[0], asking(ROUTES[0], json_schema={"$ref": url})).status_code == 400
        mock.handle_request()
    assert not visits


@pytest.mark.parametrize(
    "route, fields, says",
    [
        *[(route, {"n": 2}, "of n") for route in ROUTES[1:]],
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "stores no items"),
        ("/v1/responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ("/v1/messages", {"messages": [USER, said("assistant", [{"type": "tool_use", "name": "ls"}])]}, "results"),
        ("/v1/messages", {"tool_choice": {"type": "any"}}, "tool_choice"),
        ("/v1/chat/completions", {"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "rm"}}}, "tool_choice"),
        ("/v1/chat/completions", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("/v1/chat/completions", {"reasoning_effort": "some"}, "effort must be"),
        ("/v1/chat/completions", {"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_says_so(server, route, fields, says):
    response = post(server, route, asking(route, stream=True) | fields)
    assert response.status_code == 400 and says in response.json()["error"]["message"]


def test_each_request_logs_one_line_without_its_prompt(server):
    server.says(DONE)
    time.sleep(0.1)
    before = len(server.log)
    usage = post(server, ROUTES[0], asking(ROUTES[0], "a secret")).json()["usage"]
    post(server, ROUTES[0], asking(ROUTES[0], [{"type": "a secret"}]))
    time.sleep(0.1)
    done, refused = server.log[before:]
    took = r"in \d+ ms \([\d.]+ tok/s\)"
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert re.search(
        rf"strata serve: prompt {usage['prompt_tokens']} tokens = {cached} reused \+ {usage['prompt_tokens'] - cached} "
        rf"read {took}, {usage['completion_tokens']} generated {took}, drafts accepted \d+ of \d+",
        done,
    )
    assert "400" in refused and "secret" not in "".join(server.log)


def test_models_and_props(server, claude):
    assert [model.id for model in claude.models.list()] == ["tiny"]
    props = httpx.get(server.url + "/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (CONTEXT, 1)
