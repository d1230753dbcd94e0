"""A tiny model with a chat format like Qwen's or DeepSeek's, whose replies a test can dictate.

Run as a program, this is the `strata` command with a hook passed in: a constraint forces each reply's tokens. So the
real engine runs, with its prefix cache. The test and that program share a folder, which holds the script of replies and
the record of prompts.
"""

import contextlib
import functools
import json
import sys
from pathlib import Path

import attrs
import numpy as np
from gguf import TokenType

from strata.api.cli import main as cli
from strata.api.embedded.start import Hooks
from strata.text.constraint import mask_of
from support import dsml, tiny_models
from support.serving import serving

PROGRAM = [sys.executable, "-m", "support.scripted"]

# The habits of Flash-Next's template, in fewer words.
QWEN = r"""
{%- set effort = reasoning_effort | default('xhigh') %}
{%- if effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('Unknown effort.') }}{% endif %}
{%- set last = namespace(query=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.query = loop.index0 %}{% endif %}{% endfor %}
{%- if last.query < 0 %}{{ raise_exception('No user query.') }}{% endif %}
{{- '<|im_start|>system\nEffort: ' + effort + '.' }}
{%- for tool in tools or [] %}{{ '\n' + tool | tojson }}{% endfor %}
{%- if messages[0].role == 'system' %}{{ '\n\n' + messages[0].content | trim }}{% endif %}
{{- '<|im_end|>\n' }}
{%- for m in messages %}
  {%- set content = m.content | trim %}
  {%- if m.role == 'user' %}
    {{- '<|im_start|>user\n' + content + '<|im_end|>\n' }}
  {%- elif m.role == 'assistant' %}
    {{- '<|im_start|>assistant\n' }}
    {%- if preserve_thinking is not false or loop.index0 > last.query %}
      {{- '<think>\n' + m.reasoning_content | default('') | trim + '\n</think>\n\n' }}
    {%- endif %}
    {{- content }}
    {%- for call in m.tool_calls or [] %}
      {{- ('\n' if not loop.first else '\n\n' if content else '') }}
      {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
      {%- for key, value in call.function.arguments | items %}
        {{- '<parameter=' + key + '>\n' }}
        {{- value | tojson if value is iterable and value is not string else value }}
        {{- '\n</parameter>\n' }}
      {%- endfor %}
      {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
    {{- '\n<tool_response>\n' + content + '\n</tool_response>' }}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- elif m.role != 'system' or not loop.first %}
    {{- raise_exception('A message is out of place.') }}
  {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}"""
FORGETFUL = QWEN.replace("preserve_thinking is not false or ", "")  # as Qwen3.5's
# Like Granite 3.1's, it shows the tools, and of a message only its role and content.
GRANITE = "{{ 'Use <|tool_call|> for ' + tools | tojson if tools }}" + tiny_models.CHATML
# Rendering takes all of the worker's time limit if the request says `slow`.
SLOW = "{% if slow %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}a"

CALL_TAGS = {
    "<tool_call>": TokenType.USER_DEFINED,
    "</tool_call>": TokenType.USER_DEFINED,
    "<|tool_call|>": TokenType.CONTROL,
}
# These keep the end of a turn at the id that it has in the other tiny models.
DEEPSEEK_TAGS = {
    **{dsml.marked(f"<|{name}|>"): TokenType.CONTROL for name in ("System", "User", "Assistant", "begin_of_sentence")},
    dsml.marked("|DSML|"): TokenType.USER_DEFINED,
    dsml.marked("<|end_of_sentence|>"): TokenType.CONTROL,
    "<think>": TokenType.USER_DEFINED,
    "</think>": TokenType.USER_DEFINED,
}
LS = {
    "name": "ls",
    "description": "Lists files",
    "parameters": {
        "type": "object",
        "properties": {"dir": {"type": "string", "maxLength": 12}, "all": {"type": "boolean"}},
        "required": ["dir"],
    },
}


def said(role, content):
    """Returns a message."""
    return {"role": role, "content": content}


def called(id, name, arguments):
    """Returns the assistant's message that makes one tool call, in OpenAI's shape."""
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def call(name, /, **values):
    """Returns the text of a tool call, as Qwen writes it."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def write_model(folder, template=QWEN):
    """Writes the tiny hybrid model, with the tags of tool calls in place of its last merges, and returns its path."""
    tags = DEEPSEEK_TAGS if template == dsml.TEMPLATE else CALL_TAGS | tiny_models.SPECIAL
    tokens = [*tiny_models.TOKENS[: -len(tags)], *tags]
    metadata = {
        "qwen4exp.context_length": 1 << 18,
        "tokenizer.chat_template": template,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([tags.get(token, TokenType.NORMAL) for token in tokens], np.int32),
        "tokenizer.ggml.merges": tiny_models.MERGES[: -len(CALL_TAGS)],
    }
    return tiny_models.write(folder / "tiny.gguf", "qwen4exp", metadata=metadata)[0]


@attrs.frozen
class Server:
    """A running scripted server, as its test sees it."""

    url: str
    folder: Path
    log: list

    def says(self, reply, after=()):
        """Sets the reply to later prompts, or with None leaves the model free.

        `after` maps a text to another reply, for the prompts that hold the text.
        """
        rules = [*dict(after).items(), ("", reply)]
        (self.folder / "script.json").write_text(json.dumps(rules))

    @property
    def prompts(self):
        """The text of each prompt so far."""
        return [json.loads(line) for line in (self.folder / "prompts.jsonl").read_text().splitlines()]


@contextlib.contextmanager
def scripted_server(folder, *arguments, template=QWEN):
    """Yields a Server whose model is free until the test says otherwise. `arguments` go to `strata serve`."""
    log = []
    one_thread = ["--pool-workers", 1, "--pool-affinity", "none"]
    model = write_model(folder, template)
    with serving("-m", model, *one_thread, *arguments, program=[*PROGRAM, str(folder)], log=log) as url:
        server = Server(url, folder, log)
        server.says(None)
        yield server


class Script:
    """A constraint that forces `tokens` while the request's own constraint allows them, and then leaves it to that."""

    def __init__(self, tokens, own):
        self._tokens = tokens
        self._own = own

    def masks(self, reply, drafts):
        own_masks = self._own.masks(reply, drafts) if self._own else [None] * (1 + len(drafts))
        masks = []
        for taken, own_mask in enumerate(own_masks):
            forced = self._forced_token([*reply, *drafts[:taken]], own_mask)
            if forced is None:
                masks.append(own_mask)
                continue
            masks.append(mask_of([forced], tiny_models.VOCABULARY))
            if taken == len(drafts) or drafts[taken] != forced:
                break
        return masks

    def _forced_token(self, reply, own_mask):
        """Returns the script's next token, or None if the reply has left the script or `own_mask` forbids the token."""
        if len(reply) >= len(self._tokens) or reply != self._tokens[: len(reply)]:
            return None
        token = self._tokens[len(reply)]
        mask = mask_of([token], tiny_models.VOCABULARY)
        if own_mask is not None and not (own_mask[: len(mask)] & mask).any():
            return None
        return token


def follow_script(folder, prepared, own_constraint, tokenizer):
    """The hook: it records the request's prompt, and returns the constraint for the reply that the script gives it."""
    prompt = tokenizer.decode(list(prepared.tokens))
    with Path(folder, "prompts.jsonl").open("a") as prompts:
        print(json.dumps(prompt), file=prompts)
    rules = json.loads(Path(folder, "script.json").read_text())
    reply = next(reply for text, reply in rules if text in prompt)
    if reply is None:
        return own_constraint
    return Script([*tokenizer.encode(reply), tokenizer.eos], own_constraint)


def main(folder, *arguments):
    return cli.main(arguments, Hooks(constrain=functools.partial(follow_script, folder)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
