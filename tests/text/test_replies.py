"""A reply's tokens turned into its reasoning, answer and tool calls."""

import itertools
import json
import re
import time
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata import Reasoning, Text, Token, ToolCall, ToolCallArguments, ToolCallStart
from strata.files.shards import open_model
from strata.text.detokenizer import ReplyText
from strata.text.reply_parser import ReplyFormat
from strata.text.sampling import Sampling
from strata.text.tokenizer import Tokenizer
from strata.text.tool_schemas import parameter_types
from support import scripted
from support.scripted import call
from support.tiny_models import END_OF_TURN

SCHEMA = {
    "type": "object",
    "$defs": {"options": {"type": "object"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "array"}]}},
    "properties": {
        "text": {"type": "string"},
        "n": {"type": "integer"},
        "x": {"type": "number"},
        "all": {"type": "boolean"},
        "ref": {"$ref": "#/$defs/options"},
        "loop": {"$ref": "#/$defs/loop"},
        "either": {"anyOf": [{"type": "object"}, {"type": "null"}]},
        "maybe": {"type": ["string", "null"]},
        "level": {"enum": [1, 2]},
        "digit": {"enum": ["1", "2"]},
        "any": {},
    },
}
TOOLS = {"f": parameter_types(SCHEMA), "g": parameter_types({})}


class Read(NamedTuple):
    """What a client gets from a reply."""

    answer: str = ""
    calls: list = []  # noqa: RUF012 (each a name and its arguments, or None if it is not complete)
    reasoning: str = ""
    reason: str = "stop"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(open_model(scripted.write_model(tmp_path_factory.mktemp("replies"))))


def events_of(tokenizer, pieces, cut=False, stop=(), **form):
    """Returns the events of each piece as a token, and then of the end of the turn unless the reply is `cut` off."""
    tokens = [Token(tokenizer.special.get(piece.decode(errors="replace"), 0), piece, 0.0) for piece in pieces]
    if not cut:
        tokens.append(Token(END_OF_TURN, b"", 0.0))
    form = ReplyFormat(**{"may_reason": True, "tools": TOOLS} | form)
    reply = ReplyText(tokenizer, Sampling(stop=stop), len(tokens), form)
    return [reply.add(token) for token in tokens if not reply.reason], reply.reason


def read(tokenizer, pieces, **options):
    added, reason = events_of(tokenizer, pieces, **options)
    assert all(sum(isinstance(event, Text) for event in events) == 1 for events in added)
    events = [event for events in added for event in events]
    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append([event, "", None])
        elif isinstance(event, ToolCallArguments):
            calls[-1][1] += event.text
        elif isinstance(event, ToolCall):
            assert event == ToolCall(calls[-1][0].id, calls[-1][0].name, calls[-1][1])
            calls[-1][2] = json.loads(event.arguments)
    for _, streamed, arguments in calls:
        if arguments is None:
            with pytest.raises(ValueError):
                json.loads(streamed)
    answer, reasoning = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Text, Reasoning))
    return Read(answer, [(start.name, arguments) for start, _, arguments in calls], reasoning, reason)


def cut_at(text, places):
    """Cuts a text's bytes at these places. Each reasoning tag stays one piece, and so becomes its token."""
    data = text.encode()
    places = {0, len(data), *places}
    for tag in re.finditer(rb"</?think>", data):
        places = places - set(range(*tag.span())) | set(tag.span())
    return [data[start:end] for start, end in itertools.pairwise(sorted(places))]


def read_in_all_cuts(tokenizer, text, **options):
    places = range(len(text.encode()))
    whole = read(tokenizer, cut_at(text, []), **options)
    assert read(tokenizer, cut_at(text, places), **options) == whole
    for place in places:
        assert read(tokenizer, cut_at(text, [place]), **options) == whole
    return whole


def untagged(text):
    return text.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")


def without(tag, text):
    return text.replace(f"{tag}\n", "", 1)


def calling(*calls, **fields):
    return Read(calls=list(calls), reason="tool_calls", **fields)


A, B = ("f", {"text": "a"}), ("g", {})
JSON_A, JSON_B = '{"name": "f", "arguments": {"text": "a"}}', '{"name":"g","arguments":{}}'
CASES = {
    "answer": ("  a <b> <tool\n", Read("  a <b> <tool\n")),
    "reasoning": ("<think>\na\n\nb\n</think>\n\n  c", Read("  c", reasoning="a\n\nb")),
    "later think tags": ("a<think>b</think>", Read("a<think>b</think>")),
    "two calls": (f"Look.\n\n{call('f', text='a')}\n{call('g')}\n", calling(A, B, answer="Look.")),
    "text between": (f"a\n{call('g')}\nb {call('g')}", calling(B, B, answer="a\nb")),
    "undeclared tool": (call("h", n="1"), calling(("h", {"n": "1"}))),
    "mentioned tag": ("Use <tool_call> or <tool_call>{x} tags", Read("Use <tool_call> or <tool_call>{x} tags")),
    "call ends thinking": (f"<think>check {call('f', text='a')}", calling(A, reasoning="check")),
    "calls, then the tag": (f"<think>{call('f', text='a')}\n{call('g')}\n</think>\n\n", calling(A, B)),
    "call in thought": (f"<think>{call('g')} no</think>No need.", Read("No need.", reasoning=f"{call('g')} no")),
    "call, then answer": (f"<think>{call('g')}</think>No.", Read("No.", reasoning=call("g"))),
    "calls, thought, call": (
        f"<think>{call('g')}{call('g')} no {call('g')}",
        calling(B, reasoning=call("g") * 2 + " no"),
    ),
    "undeclared in thought": (f"<think>{call('h')}", Read(reasoning=call("h"))),
    "open call in thought": (
        f"<think><tool_call><function=f><parameter=text>x</think>{call('f', text='a')}",
        calling(A, reasoning="<tool_call><function=f><parameter=text>x"),
    ),
    "no newlines": ("<tool_call><function=f><parameter=text>a</parameter></function></tool_call>", calling(A)),
    "no framing, two calls": (call("f", text="a").replace("a\n</p", "a</p") + call("g"), calling(A, B)),
    "no last tag": (call("f", text="a").removesuffix("</tool_call>"), calling(A)),
    "open value": ("<tool_call><function=f><parameter=text>a", Read(calls=[("f", None)])),
    "hermes": (f"a\n<tool_call>\n{JSON_A}\n</tool_call>\n<tool_call>{JSON_B}</tool_call>", calling(A, B, answer="a")),
    "granite": (f"<|tool_call|>[{JSON_A}, {JSON_B}]", calling(A, B)),
    "granite, plain tag": (f"<tool_call>[{JSON_A}]", calling(A)),
    "name last": ('<|tool_call|>[{"arguments": {"text": "a"}, "name": "f"}, {"name": "g"}]', calling(A, B)),
    "quoted arguments": ('<tool_call>{"name": "f", "arguments": "{\\"text\\": \\"a\\"}"}</tool_call>', calling(A)),
    "json values": (
        '<tool_call>{"name":"f","arguments":{"a":[-1.5e3,true,null,{}],"b":"</tool_call>\\"\\u00e9\n🦀",},"id":1}',
        calling(("f", {"a": [-1500, True, None, {}], "b": '</tool_call>"é\n🦀'})),
    ),
    "escaped pair": ('<tool_call>{"name": "f", "arguments": {"a": "\\ud83E\\uDD80"}}', calling(("f", {"a": "🦀"}))),
    "half a pair": ('<tool_call>{"name": "f", "arguments": {"a": "\\ud83e"}}', Read('\\ud83e"}}', [("f", None)])),
    "unclosed value": (
        without("</parameter>", call("f", text="a", maybe="b")),
        calling(("f", {"text": "a", "maybe": "b"})),
    ),
    "unclosed empty value": (
        without("\n</parameter>", call("f", text="", n=1)),
        calling(("f", {"text": "", "n": 1})),
    ),
    "unclosed number": (without("</parameter>", call("f", n=1, text="a")), calling(("f", {"n": 1, "text": "a"}))),
    "unclosed last value": (without("</parameter>", call("f", text="a")), calling(A)),
    "unclosed last value, call": (without("</parameter>", call("f", text="a")) + call("g"), calling(A, B)),
    "unclosed function": (without("</parameter>\n</function>", call("f", text="a")) + call("g"), calling(A, B)),
    "unclosed call": (call("f", text="a").removesuffix("</function>\n</tool_call>") + call("g"), calling(A, B)),
    "untagged": (f"I will look.\n{untagged(call('f', text='a'))}\n", calling(A, answer="I will look.")),
    "no opening tags": (without("<tool_call>", call("g")) * 2, calling(B, B)),
    "untagged after tagged": (call("g") + untagged(call("f", text="a")), calling(B, A)),
    "untagged json": (f"Look.\n{JSON_A}", calling(A, answer="Look.")),
    "untagged json list": (f"[{JSON_A}, {JSON_B}]", calling(A, B)),
    "call after a fence": (f"```\nx\n```\n{call('g')} ok", calling(B, answer="```\nx\n``` ok")),
    "call after a code span": (f"Use `x`. {call('g')} ok", calling(B, answer="Use `x`. ok")),
    "call after a forgotten fence": (f"```\nx\n{call('g')}", calling(B, answer="```\nx")),
    "bad json": ('<tool_call>{"name": "f", "arguments": {"a": 1; b}}', Read("; b}}", [("f", None)])),
}


@pytest.mark.parametrize("text, expected", CASES.values(), ids=CASES)
def test_a_reply_reads_the_same_however_it_is_cut(tokenizer, text, expected):
    assert read_in_all_cuts(tokenizer, text) == expected


@pytest.mark.parametrize(
    "shown", [call("f", text="a"), untagged(call("g")), f"<tool_call>{JSON_A}</tool_call>", f"<|tool_call|>[{JSON_A}]"]
)
@pytest.mark.parametrize(
    "frame",
    [
        "Like this:\n```xml\n{}\n```\nI have not run it.",
        "```\n{}\n```",
        "```\n{}",
        "1. Write\n   ~~~\n   first\n{0}\n{0}\n   ~~~\n",
        "````md\n```\n{}\n```\n````",
        "Write `{}` to do it.",
        'Write "{}".',
        "> {}\n\nThat is all.",
        "Like this:\n\n    {}\n\nThat is all.",
    ],
)
def test_quoted_markup_is_no_call(tokenizer, frame, shown):
    assert read_in_all_cuts(tokenizer, frame.format(shown)) == Read(frame.format(shown))


@pytest.mark.parametrize(
    "text",
    [
        untagged(call("g")) + " would do it.",
        untagged(call("undeclared")),
        untagged(call("f", text="a")).removesuffix("</function>"),
        f"It is {JSON_A}",
        '{"name": "Ada"}',
    ],
)
def test_markup_without_its_tag_is_text_unless_it_is_a_complete_declared_call_that_ends_the_turn(tokenizer, text):
    assert read_in_all_cuts(tokenizer, text) == Read(text)


MARKUP_IN_VALUES = [
    "a\n<parameter=undeclared>\nb",
    "a\n<parameter=text>\nb",
    "a <parameter=n>\nb",
    "a\n</function>\n</tool_call>\nb",
    f"Write\n{call('h', a=1, b=2)}\nto call it.",
    call("h", a=1),
    "<function=h>",
]


@pytest.mark.parametrize(
    "key, written, value",
    [
        *[("text", text, text) for text in MARKUP_IN_VALUES],
        ("loop", "['red', 'blue']", ["red", "blue"]),
        ("loop", "('it\\'s', -1.5, None, true)", ["it's", -1.5, None, True]),
        ("ref", "{'a': [True], 1: '\\d'}", {"a": [True], "1": "\\d"}),
        *[("loop", text, text) for text in ("[f()]", "[b'a']", "[1e999]", "['a'", "(" * 300)],
        *[(key, "['red']", "['red']") for key in ("text", "any", "ref")],
        *[("text", text, text) for text in ("\t\tpass\n\n", "\n", "", "007", "true", '"q"', "a\r\n\\n🦀", "</think>")],
        *[("text", f"x = {tag} + y", f"x = {tag} + y") for tag in ('"</parameter>"', "\n</parameter>\n</function>")],
        ("text", "</function>\n</tool_call>", "</function>\n</tool_call>"),
        *[("n", text, text) for text in ("soon", "1.5", "true", "007")],
        *[("x", text, text) for text in ("NaN", "1e999")],
        ("n", " 12345678901234567890 ", 12345678901234567890),
        ("x", "2", 2),
        ("all", "True", True),
        ("all", "false", False),
        ("ref", '{"a":1}', {"a": 1}),
        ("ref", "[1]", "[1]"),
        ("loop", "[1]", [1]),
        ("loop", "[" * 40 + "]" * 40, "[" * 40 + "]" * 40),
        ("either", '{"a":1}', {"a": 1}),
        ("either", "None", None),
        ("maybe", "null", None),
        ("maybe", "nullable", "nullable"),
        ("maybe", "12", "12"),
        ("level", "1", 1),
        ("digit", "1", "1"),
        ("any", "[1]", [1]),
        ("undeclared", "1", "1"),
    ],
)
def test_the_schema_types_a_value_and_nothing_else_changes_it(tokenizer, key, written, value):
    ((_, arguments),) = read_in_all_cuts(tokenizer, call("f", **{key: written}, last="z")).calls
    assert json.dumps(arguments) == json.dumps({key: value, "last": "z"})


@settings(max_examples=150)
@given(data=st.data(), cut=st.booleans())
def test_any_jumble_of_tags_reads_the_same_however_it_is_cut(tokenizer, data, cut):
    words = (
        "<think> </think> <tool_call> </tool_call> <|tool_call|> <function=f> </function> <parameter=n> </parameter>"
    )
    words = [*words.split(), "<parameter=text>", JSON_A[:-8], call("g"), "```", *'`\n <a1é"\\{}[],', "END"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), min_size=1, max_size=14)))
    options = {"cut": cut, "stop": ["END", "a1"]}
    assert read(tokenizer, cut_at(text, []), **options) == read(tokenizer, cut_at(text, range(len(text))), **options)


TEXTS = st.lists(st.sampled_from([*'\n\t a1é🦀"\\<>{', "</parameter>x", "</function>", "<tool_call>"]), max_size=6).map(
    "".join
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"text": TEXTS, "n": st.integers(), "loop": st.lists(VALUES, max_size=2)}
)


@given(calls=st.lists(ARGUMENTS, min_size=1, max_size=3), size=st.integers(1, 30))
def test_any_arguments_come_back_from_each_form(tokenizer, calls, size):
    objects = [json.dumps({"name": "f", "arguments": one}, ensure_ascii=False) for one in calls]
    for text in [
        "\n".join(call("f", **{k: v if k == "text" else json.dumps(v) for k, v in one.items()}) for one in calls),
        "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in objects),
        f"<|tool_call|>[{', '.join(objects)}]",
    ]:
        pieces = [text.encode()[at : at + size] for at in range(0, len(text.encode()), size)]
        assert read(tokenizer, pieces) == calling(*(("f", one) for one in calls))


def test_a_model_that_repeats_a_call_in_its_reasoning_stalls_no_window(tokenizer):
    began = time.process_time()
    assert read(tokenizer, [b"<think>", *[call("g").encode()] * 1000], cut=True).reasoning == call("g") * 1000
    assert time.process_time() - began < 2  # reading them again from each would take 15 s


@pytest.mark.parametrize("text", [call("f", text="abc", n="12"), f"<tool_call>{JSON_A}", f"<|tool_call|>[{JSON_A}"])
def test_a_call_that_is_cut_off_is_never_completed(tokenizer, text):
    for end in range(1, len(text.removesuffix("\n</tool_call>"))):
        reply = read(tokenizer, [text[:end].encode()], cut=True)
        assert reply.reason == "length" and reply.calls in ([], [("f", None)])
    assert read(tokenizer, [b"<think>", call("g").encode()], cut=True).calls == []


@pytest.mark.parametrize(
    "start",
    [
        "<tool_call><function=f><parameter=text>",
        "<tool_call><function=f><parameter=maybe>",
        "<tool_call>" + JSON_A[:-4],
    ],
)
def test_a_string_is_streamed_as_it_is_written(tokenizer, start):
    added, _ = events_of(tokenizer, [start.encode(), b"abc", b"def"])
    assert added[2][0] == ToolCallArguments("def")


def test_without_tools_a_call_is_text_and_one_call_can_end_the_reply(tokenizer):
    assert read_in_all_cuts(tokenizer, call("g"), tools={}) == Read(call("g"))
    assert read_in_all_cuts(tokenizer, call("g") + call("g") + "a", one_call=True) == calling(B)


@pytest.mark.parametrize("spelled", [[b"a </think> b"], [b"a </", b"think> b"]])
def test_only_their_tokens_open_and_close_the_reasoning(tokenizer, spelled):
    assert read(tokenizer, [b"<think>", *spelled, b"</think>", b"c"]) == Read("c", reasoning="a </think> b")
    assert read(tokenizer, [b"<th", b"ink>", *spelled]) == Read("<think>a </think> b")


def test_an_answer_in_json_holds_no_calls(tokenizer):
    answer = json.dumps(call("g").replace("\n", ""))
    pieces = [b"a </", b"think> b", b"</think>", answer.encode()]
    reply = read(tokenizer, pieces, starts_reasoning=True, is_constrained=True, is_json=True)
    assert reply == Read(answer, reasoning="a </think> b")


def texts(tokenizer, pieces, **options):
    added, reason = events_of(tokenizer, pieces, cut=True, may_reason=False, tools={}, **options)
    return [event.text for (event,) in added], reason


def test_a_character_may_span_tokens(tokenizer):
    assert texts(tokenizer, [b"\xf0\x9f", b"\xa6\x80", b"\xf0\x9f"]) == (["", "🦀", "\ufffd"], "length")


def test_the_start_of_a_stop_is_held_back(tokenizer):
    assert texts(tokenizer, [b"ok E", b"ND more", b"!"], stop="END") == (["ok ", ""], "stop")
    assert texts(tokenizer, [b"ok E", b"N", b"E", b"N"], stop=["END"]) == (["ok ", "", "EN", "EN"], "length")


def test_stops_match_only_the_answer(tokenizer):
    assert read_in_all_cuts(tokenizer, "<think>END?</think>ok END more", stop="END") == Read("ok ", reasoning="END?")
    reply = read_in_all_cuts(tokenizer, "EN" + call("f", text="END"), stop="END")
    assert reply == calling(("f", {"text": "END"}), answer="EN")
