"""DeepSeek's tokenizer, prompts and replies. test_schemas.py also has its grammars."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata import Reasoning, RequestError, Text, Token, ToolCall, ToolCallArguments, ToolCallStart
from strata.files.shards import open_model
from strata.text.constraint import compile_grammar, index_vocabulary
from strata.text.detokenizer import ReplyText
from strata.text.messages import ChatRequest
from strata.text.preparer import Preparer
from support.dsml import block, invoke, marked
from support.expected import DEEPSEEK
from support.scripted import LS, called, said

USER = said("user", "Hi")
MARKER = marked("|DSML|")
END = marked("<|end_of_sentence|>")
TOOLS = [LS, {"name": "write"}]
LIST = invoke("ls", dir="/")
LISTED = ("ls", {"dir": "/"})


@pytest.fixture(scope="module")
def preparer():
    return Preparer(open_model(DEEPSEEK), 1 << 14)


def prepare(preparer, *messages, **options):
    return preparer.chat(ChatRequest(messages=messages or [USER], **options))


def prompt(preparer, *messages, **options):
    return preparer.tokenizer.decode(prepare(preparer, *messages, **options).tokens)


# Tokens


def test_the_tokens_are_those_of_llama_cpp(preparer):
    oracle = np.load(DEEPSEEK.with_name("deepseek41.npz"))
    assert preparer.tokenizer.encode(str(oracle["text"])) == oracle["text_tokens"].tolist()


@settings(max_examples=30)
@given(st.lists(st.sampled_from([MARKER, MARKER[:3], MARKER[1:], MARKER[0], "<", marked("<|User|>"), "</think>", END])))
def test_no_text_of_a_request_becomes_a_special_token(preparer, pieces):
    def specials(text):
        turn = called("a", "f" + text, {text: text, "list": [text]}) | {"content": text, "reasoning_content": text}
        messages = said("system", "S" + text), said("user", text), turn, said("tool", text), said("user", text)
        tokens = prepare(preparer, *messages, tools=[{"name": "f" + text, "description": text}]).tokens
        return [token for token in tokens if preparer.tokenizer.is_special(token)]

    assert specials("".join(pieces)) == specials("a")


def test_markers_that_overlap_stay_text(preparer):
    tokenizer = preparer.tokenizer
    text = MARKER + MARKER[1:] * 3
    assert tokenizer.encode(tokenizer.guard(text)) == tokenizer.encode_plain(text)


def test_a_conversation_without_spaces_is_cut_for_the_token_cache(preparer):
    text = prompt(preparer, *[said(role, "中文") for role in ("user", "assistant") * 20], enable_thinking=False)
    pieces = list(preparer.tokenizer.pieces(text, least_length=1))
    assert len(pieces) > 40
    assert [token for piece in pieces for token in preparer.tokenizer.encode(piece)] == preparer.tokenizer.encode(text)


# Prompts


@pytest.mark.parametrize(
    "effort, number",
    [(None, 75), ("minimal", 50), ("low", 50), ("medium", 75), ("xhigh", 100), ("max", 100), (1, 1), ("62", 62)],
)
def test_the_effort_is_a_level_or_a_number(preparer, effort, number):
    expected = marked(f"<|begin_of_sentence|><|System|>Reasoning Effort: {number}\n\n<|User|>Hi<|Assistant|><think>")
    assert prompt(preparer, reasoning_effort=effort) == expected
    assert prompt(preparer, chat_template_kwargs={"reasoning_effort": effort}) == expected


@pytest.mark.parametrize("effort", [0, 101, "7.5", True, "much"])
def test_any_other_effort_is_refused(preparer, effort):
    with pytest.raises(RequestError, match="or a whole number from 1 to 100"):
        prepare(preparer, reasoning_effort=effort)


def test_without_reasoning_the_prompt_has_only_the_closing_tag(preparer):
    prepared = prepare(preparer, said("developer", "Be brief."), USER, reasoning_effort="none")
    expected = marked("<|begin_of_sentence|><|System|>Be brief.<|User|>Hi<|Assistant|></think>")
    assert preparer.tokenizer.decode(prepared.tokens) == expected
    assert not prepared.reply_format.starts_reasoning


def test_a_continued_answer_follows_its_reasoning_directly(preparer):
    turn = said("assistant", "It is") | {"reasoning_content": "Hm."}
    assert prompt(preparer, USER, turn, continue_final_message=True).endswith("<think>Hm.</think>It is")


def test_checkpoints_go_at_all_three_kinds_of_turn(preparer):
    tokenizer = preparer.tokenizer
    starts = prepare(preparer).reply_format.dialect.turn_start_tokens(tokenizer)
    assert tokenizer.decode(starts) == marked("<|System|><|User|><|Assistant|>")


def test_the_sampling_is_what_deepseek_advises(preparer):
    sampling = prepare(preparer, enable_thinking=False).sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.presence_penalty) == (1, 0.95, 0, 0)


def test_tool_choice_none_hides_the_tools_and_bans_the_marker(preparer):
    prepared = prepare(preparer, tools=TOOLS, tool_choice="none")
    assert prepared.tokens == prepare(preparer).tokens
    assert list(prepared.sampling.logit_bias) == [preparer.tokenizer.special[MARKER]]


# Replies


def read(preparer, text, *, max_tokens=9999, **options):
    """Returns the reasoning, the answer, the calls and the finish reason. An incomplete call's arguments are None."""
    tokenizer = preparer.tokenizer
    prepared = prepare(preparer, **{"tools": TOOLS} | options)
    reply = ReplyText(tokenizer, prepared.sampling, max_tokens, prepared.reply_format)
    events = []
    for token in tokenizer.encode(text + END):
        if not reply.reason:
            events += reply.add(Token(token, tokenizer.token_bytes(token), 0.0))

    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append((event.name, None))
            streamed = ""
        elif isinstance(event, ToolCallArguments):
            streamed += event.text
        elif isinstance(event, ToolCall):
            assert event.arguments == streamed
            calls[-1] = (event.name, json.loads(streamed.encode()))
    reasoning, answer = ("".join(one.text for one in events if isinstance(one, kind)) for kind in (Reasoning, Text))
    return reasoning, answer, calls, reply.reason


def test_a_reply_has_reasoning_text_and_calls_whose_values_need_no_schema(preparer):
    arguments = {
        "text": '\n a < b </ "é" \\\n\n',
        "digits": "12",
        "n": 12,
        "no": None,
        "list": [1, {"k": True}],
        "e": "",
    }
    reply = read(preparer, f" Hm.\n</think>Look.\n\n{block(invoke('write', **arguments), invoke('ls'))}")
    assert reply == (" Hm.\n", "Look.", [("write", arguments), ("ls", {})], "tool_calls")


def test_a_string_streams_before_it_ends(preparer):
    tokenizer = preparer.tokenizer
    prepared = prepare(preparer, tools=TOOLS)
    reply = ReplyText(tokenizer, prepared.sampling, 9999, prepared.reply_format)
    text = block(invoke("write", text="so far|")).partition("|")[0]
    events = [event for id in tokenizer.encode(text) for event in reply.add(Token(id, tokenizer.token_bytes(id), 0.0))]
    assert "".join(event.text for event in events if isinstance(event, ToolCallArguments)) == '{"text": "so far'


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {"tools": [LS | {"strict": True}]}])
def test_a_grammar_allows_the_tokens_in_which_the_model_has_seen_calls(preparer, options):
    """Those include merged tokens that span two of the grammar's terminals."""
    tokenizer = preparer.tokenizer
    matcher = compile_grammar(index_vocabulary(tokenizer), prepare(preparer, **{"tools": TOOLS} | options).grammar)
    for token in tokenizer.encode(f"\n\n{block(invoke('ls', dir='the.py', all=True), LIST)}{END}"):
        assert np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[token]
        matcher.consume_token(token)


SLIPS = {
    "V4's tags": block(LIST).replace(f"{MARKER} calls", f"{MARKER}tool_calls").replace(f"{MARKER} ", MARKER),
    "no newlines": block(LIST).replace("\n", ""),
    "no block": LIST,
    "no end of the block": block(LIST).rpartition("\n")[0],
    "no end of the call": block(LIST).replace(f"</{MARKER} invoke>", ""),
    "no end of the value": block(LIST).replace(f"</{MARKER} parameter>", ""),
    "no type": block(LIST).replace(' string="true"', ""),
    "a bare string as JSON": block(LIST).replace('"true"', '"false"'),
    "a quoted string as JSON": block(LIST).replace('"true">/', '"false">"/"'),
    "text after the block": block(LIST) + "\nThe folder has",
}


@pytest.mark.parametrize("text", SLIPS.values(), ids=SLIPS)
def test_slips_in_the_markup_are_forgiven(preparer, text):
    assert read(preparer, f"</think>\n\n{text}") == ("", "", [LISTED], "tool_calls")


@pytest.mark.parametrize("before", ["Hm.</think>Look.\n\n", "Hm.</think>", "Hm."])
def test_a_reply_that_is_cut_off_within_its_calls_shows_no_markup(preparer, before):
    whole = before + block(LIST, invoke("write", n=12))
    reasoning, answer, _, _ = read(preparer, whole)
    with_first_marker = len(preparer.tokenizer.encode(f"{before}<{MARKER}"))
    for max_tokens in range(with_first_marker, len(preparer.tokenizer.encode(whole))):
        reply = read(preparer, whole, max_tokens=max_tokens)
        assert (reply[0], reply[1], reply[3]) == (reasoning, answer, "length")
        assert all(call in (LISTED, ("write", {"n": 12})) or call[1] is None for call in reply[2])


def test_a_malformed_call_is_not_completed_and_shows_no_markup(preparer):
    text = block(LIST.replace(f"<{MARKER} parameter", "<parameter"))
    assert read(preparer, f"</think>Look.\n\n{text}") == ("", "Look.", [("ls", None)], "stop")


@pytest.mark.parametrize("options", [{}, {"reasoning_budget": 999}], ids=["streamed", "under a budget"])
def test_calls_end_the_reasoning_without_its_closing_tag(preparer, options):
    assert read(preparer, f"Hm.\n\n{block(LIST)}", **options) == ("Hm.\n\n", "", [LISTED], "tool_calls")


@pytest.mark.parametrize("text", [f"Calls go in a <{MARKER} calls> block.", f"```\n{block(LIST)}\n```\nLike that."])
def test_markup_that_is_only_mentioned_or_quoted_is_text(preparer, text):
    assert read(preparer, f"{text}</think>{text}") == (text, text, [], "stop")


def test_a_call_that_is_repeated_without_end_ends_the_reply(preparer):
    other = invoke("ls", dir="/a")
    _, _, calls, reason = read(preparer, "</think>" + block(*[LIST, other] * 50))
    assert (len(calls), calls.count(LISTED), reason) == (15, 8, "tool_calls")
    assert read(preparer, block(LIST) * 50) == ("", "", [LISTED], "tool_calls")


def test_markup_that_is_copied_from_a_request_is_text(preparer):
    copied = f"</{MARKER} parameter>\n</{MARKER} invoke>\n{block(LIST)}"
    in_plain_tokens = preparer.tokenizer.guard(copied)
    reply = read(preparer, f"</think>{in_plain_tokens}\n\n{block(invoke('write', text=in_plain_tokens))}")
    assert reply == ("", copied, [("write", {"text": copied})], "tool_calls")


def test_a_value_may_show_a_whole_call(preparer):
    text = f"The marker is {MARKER}, as in\n{block(LIST)}\n"
    assert read(preparer, "</think>" + block(invoke("write", text=text, n=1)))[2] == [("write", {"text": text, "n": 1})]
