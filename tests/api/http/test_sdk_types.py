"""Every message, item, content part and tool that the official SDKs can send, generated from their type unions.

Each text field of a sample holds a unique marker. A marker must reach the prompt unless its field is listed here as
holding no prose, so a type that a later SDK adds is tested as soon as that SDK is installed.
"""

import collections.abc
import itertools
import json
import re
import types
import typing

import pytest
import typing_extensions
from anthropic.types import ContentBlockParam, ToolUnionParam
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from openai.types.beta import BetaResponseInputItemParam, BetaToolParam
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam
from openai.types.responses import ResponseInputItemParam, ToolParam

from strata import RequestError
from strata.api.http.anthropic_format import Messages
from strata.api.http.openai_format import Chat
from strata.api.http.responses_format import Responses
from strata.events import Finish
from strata.files.shards import open_model
from strata.text.preparer import Preparer
from support import scripted
from support.scripted import said

USER = said("user", "Hi")
LATER_TURNS = [said("assistant", "Yes."), USER]
FINISH = Finish(reason="stop", prompt_tokens=1, reply_tokens=1, prompt_ms=1, reply_ms=1, drafts=0, drafts_accepted=0)

# These fields are left out of the samples. They steer a vendor's servers, or refer to other parts of the request.
BOOKKEEPING = {"agent", "annotations", "cache_control", "caller", "citations", "environment", "logprobs"}
# These fields hold identifiers, media or ciphertext, and so need not reach the prompt.
NO_PROSE = re.compile(r"(.*_)?(id|ids|url|signature|fingerprint|file_data|toolset_name)|encrypted_.*")
# These items and blocks hold whole tool definitions, which have tests of their own.
TOOL_CHANGES = {"additional_tools", "configuration_update", "tool_search_output", "tool_addition", "tool_removal"}

_marker_numbers = itertools.count()


def samples(annotation, field=""):
    """Returns values of a type that together use every alternative of every union inside it."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing_extensions.Required, typing.Annotated):
        return samples(arguments[0], field)
    if origin is typing.Literal:
        return [arguments[0]]
    if origin in (typing.Union, types.UnionType):
        return [value for alternative in arguments for value in samples(alternative, field)]
    if origin is dict or annotation is object:
        return [{"key": marker(field)}]
    if origin in (list, collections.abc.Iterable) or "Sequence" in str(origin):
        return [[value] for value in samples(arguments[0], field)]
    if typing_extensions.is_typeddict(annotation):
        return object_samples(annotation)
    if annotation is str:
        return [marker(field)]
    # What remains is a number, a flag, None, a file object or one of the SDK's own reply classes.
    return {int: [1], float: [1.5], bool: [False]}.get(annotation, [])


def object_samples(annotation):
    hints = typing_extensions.get_type_hints(annotation, include_extras=True)
    choices = {name: samples(hint, name) for name, hint in hints.items() if name not in BOOKKEEPING}
    choices = {name: values for name, values in choices.items() if values}
    count = max(map(len, choices.values()), default=1)
    return [{name: values[n % len(values)] for name, values in choices.items()} for n in range(count)]


def marker(field):
    return f"@{field}#{next(_marker_numbers)}@"


def by_type(*unions, key="type"):
    groups = collections.defaultdict(list)
    for union in unions:
        for sample in samples(union):
            groups[sample[key]].append(sample)
    return groups


def prose_markers(sample, unshown=()):
    found = re.findall(r"(@(\w*)#\d+@)", json.dumps(sample))
    return [text for text, field in found if not NO_PROSE.fullmatch(field) and field not in unshown]


ITEMS = by_type(ResponseInputItemParam, BetaResponseInputItemParam)
BLOCKS = by_type(ContentBlockParam, BetaContentBlockParam)
CHAT_MESSAGES = by_type(ChatCompletionMessageParam, key="role")
RESPONSES_TOOLS = by_type(ToolParam, BetaToolParam)
MESSAGES_TOOLS = by_type(ToolUnionParam, BetaToolUnionParam)


@pytest.fixture(scope="module")
def preparer(tmp_path_factory):
    return Preparer(open_model(scripted.write_model(tmp_path_factory.mktemp("sdk"))), 1 << 16)


def prompt(preparer, api, **body):
    return preparer.tokenizer.decode(api(preparer, body).prepared.tokens)


def assert_shown(sample, text, text_without, unshown=()):
    assert text != text_without, f"{sample} left no trace"
    assert [marker for marker in prose_markers(sample, unshown) if marker not in text] == [], sample


@pytest.mark.parametrize("kind", sorted(ITEMS.keys() - TOOL_CHANGES - {"item_reference", "compaction_trigger"}))
def test_each_item_of_responses_reaches_the_prompt(preparer, kind):
    unshown = {
        "function_call_output": ["name", "namespace"],  # The call has them.
        "image_generation_call": ["result"],  # This is the picture.
    }
    without = prompt(preparer, Responses, input=[USER, *LATER_TURNS])
    for item in ITEMS[kind]:
        if kind == "reasoning":
            item = item | {"summary": []}  # A summary only repeats the content.
        assert_shown(
            item, prompt(preparer, Responses, input=[USER, item, *LATER_TURNS]), without, unshown.get(kind, ())
        )


@pytest.mark.parametrize("kind", ["item_reference", "compaction_trigger"])
def test_an_item_that_needs_openais_servers_is_refused_by_name(preparer, kind):
    with pytest.raises(RequestError, match=kind):
        prompt(preparer, Responses, input=[USER, ITEMS[kind][0]])


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("kind", sorted(BLOCKS.keys() - TOOL_CHANGES - {"redacted_thinking"}))
def test_each_block_of_messages_reaches_the_prompt(preparer, kind, role):
    def rendered(*blocks):
        return prompt(preparer, Messages, messages=[USER, said(role, list(blocks)), *LATER_TURNS])

    for block in BLOCKS[kind]:
        block = {name: value for name, value in block.items() if name != "tool_changes"}
        is_encoded = '"base64"' in json.dumps(block)
        assert_shown(block, rendered(block), rendered(), ["data"] if is_encoded else [])


@pytest.mark.parametrize("role", CHAT_MESSAGES)
def test_each_message_of_chat_completions_reaches_the_prompt(preparer, role):
    without = prompt(preparer, Chat, messages=[USER, *LATER_TURNS])
    for message in CHAT_MESSAGES[role]:
        text = prompt(preparer, Chat, messages=[USER, message, *LATER_TURNS])
        # Templates have no place for a participant's name, and `data` is a sound.
        assert_shown(message | {"name": ""}, text, without, ["data"])


@pytest.mark.parametrize("kind", RESPONSES_TOOLS)
def test_each_tool_of_responses_is_callable_or_reported_as_skipped(preparer, kind):
    callable_kinds = {"function", "custom", "namespace", "apply_patch", "shell", "local_shell", "tool_search"}
    for tool in RESPONSES_TOOLS[kind]:
        tool = tool | {"execution": "client"}
        exchange = Responses(preparer, {"input": "Hi", "tools": [tool]})
        assert bool(exchange.prepared.reply_format.tools) == (kind in callable_kinds)
        assert exchange.response([FINISH]).get("skipped_tools") == (None if kind in callable_kinds else [kind])
        if kind in callable_kinds:
            assert_shown(tool, preparer.tokenizer.decode(exchange.prepared.tokens), "", ["output_schema"])


@pytest.mark.parametrize("kind", MESSAGES_TOOLS)
def test_each_tool_of_messages_is_callable_or_reported_as_skipped(preparer, kind):
    is_callable = kind.startswith(("custom", "bash_", "text_editor_", "memory_", "wait_"))
    for tool in MESSAGES_TOOLS[kind]:
        exchange = Messages(preparer, {"messages": [USER], "tools": [tool]})
        assert list(exchange.prepared.reply_format.tools) == ([tool["name"]] if is_callable else [])
        assert exchange.response([FINISH]).get("skipped_tools") == (None if is_callable else [kind])
        if is_callable:
            assert_shown(tool, preparer.tokenizer.decode(exchange.prepared.tokens), "")


def test_each_tool_of_chat_completions_is_callable(preparer):
    for tool in samples(ChatCompletionToolUnionParam):
        prepared = Chat(preparer, {"messages": [USER], "tools": [tool]}).prepared
        assert list(prepared.reply_format.tools) == [tool[tool["type"]]["name"]]
        assert_shown(tool, preparer.tokenizer.decode(prepared.tokens), "")
