"""What the requests of the three chat APIs mean, checked on the prompts and the sampling that they become."""

import base64

import pytest

from strata import RequestError
from strata.api.http.anthropic_format import Messages
from strata.api.http.anthropic_request import read_messages
from strata.api.http.openai_format import Chat
from strata.api.http.openai_request import read_chat_completions
from strata.api.http.responses_format import Responses
from strata.api.http.responses_request import read_responses
from strata.files.shards import open_model
from strata.text.messages import strict_tool_names
from strata.text.preparer import Preparer
from strata.text.sampling import Defaults
from support import scripted
from support.scripted import LS, called, said

USER = said("user", "Hi")
REASONING_OFF = "<think>\n\n</think>\n\n"
REASONING_ON = "assistant\n<think>\n"
IMAGES = {
    Chat: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    Messages: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    Responses: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
}
LS_TOOL = {
    Chat: {"type": "function", "function": LS},
    Messages: {"name": "ls", "description": LS["description"], "input_schema": LS["parameters"]},
    Responses: {"type": "function", **LS},
}
each_api = pytest.mark.parametrize("api", [Chat, Messages, Responses])


@pytest.fixture(scope="module")
def preparer(tmp_path_factory):
    return Preparer(open_model(scripted.write_model(tmp_path_factory.mktemp("requests"))), 1 << 16)


@pytest.fixture(scope="module")
def prepare(preparer):
    def prepare(api, *messages, defaults=None, **fields):
        body = {"input" if api is Responses else "messages": list(messages), **fields}
        return preparer.under(defaults or Defaults(), api, body).prepared

    return prepare


@pytest.fixture(scope="module")
def prompt(preparer, prepare):
    return lambda *arguments, **fields: preparer.tokenizer.decode(prepare(*arguments, **fields).tokens)


def request_of(api, **fields):
    read = {Chat: read_chat_completions, Messages: read_messages, Responses: read_responses}[api]
    return read({"input" if api is Responses else "messages": [USER], **fields}).request


def texts(*values):
    return [{"type": "text", "text": value} for value in values]


@each_api
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_text_parts_are_joined_with_a_newline(prompt, api, role):
    parts = texts("price is 12", "", "3 of them cost?")
    assert "price is 12\n3 of them cost?" in prompt(api, USER, said(role, parts), USER)


def test_the_items_of_one_reply_are_joined_with_a_newline(prompt):
    thoughts = [{"type": "reasoning", "summary": texts("1", "2")}, {"type": "reasoning", "content": texts("3")}]
    text = prompt(Responses, USER, *thoughts, said("assistant", "4"), said("assistant", "5"), USER)
    assert "<think>\n1\n2\n3\n</think>\n\n4\n5<|im_end|>" in text


def test_documents_and_search_results_keep_their_titles(prompt):
    document = {"type": "document", "title": "Lease", "source": {"type": "text", "data": "Rent is 9."}}
    found = {"type": "search_result", "title": "Rents", "source": "wiki", "content": texts("Up.")}
    assert "Title: Lease\nRent is 9.\nTitle: Rents\nSource: wiki\nUp." in prompt(
        Messages, said("user", [document, found])
    )


def test_a_file_is_read_if_it_is_text(prompt):
    def file(data):
        return {"filename": "a.csv", "file_data": "data:text/csv;base64," + base64.b64encode(data).decode()}

    assert "File: a.csv\né,1" in prompt(Chat, said("user", [{"type": "file", "file": file("é,1".encode())}]))
    assert "File: a.csv\nb,2" in prompt(Responses, said("user", [{"type": "input_file", **file(b"b,2")}]))
    for binary in (b"%PDF-1.4", b"\xff\xd8", b"a\0b"):
        with pytest.raises(RequestError, match="input_file"):
            prompt(Responses, said("user", [{"type": "input_file", **file(binary)}]))


@each_api
def test_a_picture_is_refused_in_the_newest_message_and_a_note_in_the_history(prompt, api):
    shown = said("user", [*texts("See"), IMAGES[api]])
    for after in ([], [said("system", "budget: 1")]):
        with pytest.raises(RequestError, match=IMAGES[api]["type"]):
            prompt(api, USER, shown, *after)
    # A client keeps the refused message in its history, with or without an answer after it.
    for after in ([USER], [said("assistant", "No."), USER]):
        text = prompt(api, shown, *after)
        assert f"See\n[{IMAGES[api]['type']} left out" in text
        assert "AAAA" not in text


def test_a_picture_is_refused_before_a_message_that_is_continued(prompt):
    with pytest.raises(RequestError, match="image"):
        prompt(Messages, said("user", [IMAGES[Messages]]), said("assistant", "It shows"))


def test_a_note_holds_no_ciphertext_and_no_encoded_media(prompt):
    blob = "QUJD" * 500
    items = [
        {"type": "compaction", "encrypted_content": "secret"},
        {"type": "image_generation_call", "result": blob, "revised_prompt": "a heron"},
        {"type": "from_the_future", "words": "kept", "picture": f"data:image/png;base64,{blob}"},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "gAAAAA" + blob}]},
    ]
    text = prompt(Responses, USER, *items, USER)
    assert all(word in text for word in ("[compaction", "a heron", "kept", "[encrypted_content left out"))
    assert "QUJD" not in text
    assert "secret" not in text


def test_a_codex_sub_agent_gets_its_task(prompt):
    """Codex labels the task as encrypted, though it is what the parent model wrote."""
    content = [
        {"type": "input_text", "text": "Message Type: NEW_TASK\nPayload:"},
        {"type": "encrypted_content", "encrypted_content": "Count the herons."},
    ]
    task = {"type": "agent_message", "author": "/root", "recipient": "/root/count", "content": content}
    assert "Payload:\nCount the herons.<|im_end|>" in prompt(Responses, said("developer", "S"), task)


def test_a_compacted_history_without_a_users_message_is_served_alike(prompt):
    system = said("system", "S")
    use = said("assistant", [{"type": "tool_use", "id": "a", "name": "ls", "input": {}}])
    result = said("user", [{"type": "tool_result", "tool_use_id": "a", "content": "x.c"}])
    call = {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": "x.c"}
    expected = prompt(Chat, system, called("a", "ls", "{}"), said("tool", "x.c"))
    assert "x.c" in expected
    assert prompt(Messages, system, use, result, thinking={"type": "adaptive"}) == expected
    assert prompt(Responses, system, call, output) == expected


@each_api
@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": False},
        {"think": False},
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
        {"thinking": {"type": "between_tools"}},
        {"reasoning": {"enabled": False}},
    ],
    ids=str,
)
def test_each_off_switch_beats_an_effort(prompt, api, switch):
    assert prompt(api, USER, reasoning_effort="low", **switch).endswith(REASONING_OFF)


@each_api
@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": True},
        {"think": True},
        {"think": "low"},
        {"thinking": {"type": "adaptive"}},
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
        {"reasoning": {"enabled": True}},
        {"reasoning": {"max_tokens": 9}},
        {"output_config": {"effort": "low"}},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"chat_template_kwargs": {"reasoning_effort": "low"}},
    ],
    ids=str,
)
def test_each_on_switch_beats_the_servers_default(prompt, api, switch):
    assert prompt(api, USER, defaults=Defaults(reasoning_effort="none"), **switch).endswith(REASONING_ON)


def test_only_messages_is_off_when_a_request_says_nothing(prompt):
    for defaults in (Defaults(), Defaults(reasoning_effort="low", reasoning_budget=9)):
        assert prompt(Messages, USER, defaults=defaults).endswith(REASONING_OFF)
        assert prompt(Chat, USER, defaults=defaults).endswith(REASONING_ON)
        assert prompt(Responses, USER, defaults=defaults).endswith(REASONING_ON)
    low = Defaults(reasoning_effort="low")
    assert "Effort: low." in prompt(Messages, USER, defaults=low, thinking={"type": "adaptive"})


@each_api
def test_qwens_advice_is_the_default_sampling_without_reasoning(prepare, api):
    def sampling(**fields):
        own = prepare(api, USER, **fields).sampling
        return own.temperature, own.top_p, own.top_k, own.presence_penalty

    assert sampling(reasoning_effort="none") == (0.7, 0.8, 20, 1.5)
    assert sampling(reasoning_effort="low") == (0.8, 0.95, 40, 0)
    configured = Defaults(sampling={"top_k": 5, "top_p": 0.5})
    assert sampling(reasoning_effort="none", defaults=configured, top_k=7, presence_penalty=0) == (0.7, 0.5, 7, 0)


def test_a_configuration_update_changes_effort_format_and_tools(prepare, prompt):
    def tools_after(*changes):
        updates = [{"type": "configuration_update", "tools": change} for change in changes]
        return list(prepare(Responses, USER, *updates, tools=[LS_TOOL[Responses]]).reply_format.tools)

    ls = {"type": "function", "name": "ls"}
    shell = {"definition": {"type": "shell"}}
    assert tools_after({"add": [shell]}) == ["ls", "shell"]
    assert tools_after({"remove": [ls]}) == []
    assert tools_after({"replace": [shell]}) == ["shell"]
    assert tools_after({"remove": [ls]}, {"add": [{"reference": ls}]}) == ["ls"]

    update = {
        "type": "configuration_update",
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_object"}},
    }
    assert "Effort: low." in prompt(Responses, USER, update, reasoning={"effort": "medium"})
    assert prepare(Responses, USER, update).reply_format.is_json


def test_a_system_message_of_messages_changes_effort_and_tools(prepare, prompt):
    tools = [LS_TOOL[Messages]]
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "rm"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ls"}}
    assert list(prepare(Messages, USER, said("system", [added]), tools=tools).reply_format.tools) == ["ls", "rm"]
    assert list(prepare(Messages, USER, said("system", [added, removed]), tools=tools).reply_format.tools) == ["rm"]
    compacted = said("assistant", [{"type": "compaction", "content": "So far.", "tool_changes": [added, removed]}])
    assert list(prepare(Messages, compacted, USER, tools=tools).reply_format.tools) == ["rm"]
    assert "Effort: low." in prompt(Messages, USER, {"role": "system", "output_config": {"effort": "low"}})

    passing = said("system", "Be brief.") | {"clear_at": "next_user_message"}
    assert "Be brief." in prompt(Messages, USER, passing)
    assert "Be brief." not in prompt(Messages, USER, passing, said("assistant", "Yes."), USER)


@each_api
def test_strict_is_passed_on_and_leaves_the_prompt_alone(prompt, api):
    tool = LS_TOOL[api]
    strict = {"type": "function", "function": LS | {"strict": True}} if api is Chat else tool | {"strict": True}
    assert prompt(api, USER, tools=[strict]) == prompt(api, USER, tools=[tool])
    assert strict_tool_names(request_of(api, tools=[strict]).tools) == {"ls"}
    assert strict_tool_names(request_of(api, tools=[tool]).tools) == set()


def test_allowed_tools_name_the_functions_that_the_model_sees():
    allowed = {"mode": "auto", "tools": [{"type": "custom", "custom": {"name": "sql"}}]}
    choice = request_of(Chat, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}).tool_choice
    assert choice["allowed_tools"] == {"mode": "auto", "tools": [{"type": "function", "function": {"name": "sql"}}]}

    tools = [{"type": "namespace", "name": "fs", "tools": [LS_TOOL[Responses]]}, {"type": "shell"}]
    references = [{"type": "namespace", "name": "fs"}, {"type": "shell"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": references}
    functions = [{"type": "function", "name": "fs__ls"}, {"type": "function", "name": "shell"}]
    assert request_of(Responses, tools=tools, tool_choice=choice).tool_choice == choice | {"tools": functions}


def test_two_kinds_of_tool_cannot_share_a_name(prepare):
    with pytest.raises(RequestError, match="shell"):
        prepare(Responses, USER, tools=[{"type": "shell"}, {"type": "function", "name": "shell"}])
