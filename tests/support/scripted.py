"""A tiny model with a chat format like Qwen's, whose replies a test can dictate.

Run as a program, this is the `strata` command with one change: a constraint forces each reply's tokens. So the real
engine runs, with its prompt reuse.
"""

import contextlib
import json
import sys
from pathlib import Path

import attrs
import numpy as np

from strata.api.cli import main as cli
from strata.api.embedded import engine
from strata.text.constraint import mask_of
from support import tiny_models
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
    return {"role": role, "content": content}


def called(id, name, arguments):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def call(name, /, **values):
    """As Qwen writes it."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def write_model(folder, template=QWEN):
    """The tiny hybrid model, with the tags of tool calls in place of its last three merges."""
    tags = {"<tool_call>": 4, "</tool_call>": 4, "<|tool_call|>": 3} | tiny_models.SPECIAL
    tokens = [*tiny_models.TOKENS[: -len(tags)], *tags]
    metadata = {
        "qwen4exp.context_length": 1 << 18,
        "tokenizer.chat_template": template,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([tags.get(token, 1) for token in tokens], np.int32),
        "tokenizer.ggml.merges": tiny_models.MERGES[:-3],
    }
    return tiny_models.write(folder / "tiny.gguf", "qwen4exp", metadata=metadata)[0]


@attrs.frozen
class Server:
    url: str
    folder: Path
    log: list

    def says(self, reply, after=()):
        """From now on. `after` maps a text to the reply to any prompt that holds it. None leaves the model free."""
        (self.folder / "script.json").write_text(json.dumps([*dict(after).items(), ("", reply)]))

    @property
    def prompts(self):
        return [json.loads(line) for line in (self.folder / "prompts.jsonl").read_text().splitlines()]


@contextlib.contextmanager
def scripted_server(folder, *arguments):
    log, threads = [], ["--pool-workers", 1, "--pool-affinity", "none"]
    program = [*PROGRAM, str(folder)]
    with serving("-m", write_model(folder), *threads, *arguments, program=program, log=log) as url:
        server = Server(url, folder, log)
        server.says(None)
        yield server


class Script:
    """Forces `tokens` for as long as the request's own constraint allows them, and then leaves the reply to that."""

    def __init__(self, tokens, own):
        self._tokens, self._own = tokens, own

    def masks(self, reply, drafts):
        masks, tokens = [], list(reply)
        for n, own in enumerate(self._own.masks(reply, drafts) if self._own else [None] * (1 + len(drafts))):
            follows = len(tokens) < len(self._tokens) and tokens == self._tokens[: len(tokens)]
            forced = mask_of([self._tokens[len(tokens)]], tiny_models.VOCABULARY) if follows else None
            follows = follows and (own is None or (own[: len(forced)] & forced).any())
            masks.append(forced if follows else own)
            if follows and list(drafts[n : n + 1]) != [self._tokens[len(tokens)]]:
                break
            tokens += drafts[n : n + 1]
        return masks


def main(folder, *arguments):
    async def constraint(self, prepared, real=engine.Engine._constraint):
        own, prompt = await real(self, prepared), self.detokenize(prepared.tokens)
        with Path(folder, "prompts.jsonl").open("a") as prompts:
            print(json.dumps(prompt), file=prompts)
        reply = next(reply for text, reply in json.loads(Path(folder, "script.json").read_text()) if text in prompt)
        return own if reply is None else Script(self._blueprint.tokenizer.encode(reply + "<|im_end|>"), own)

    engine.Engine._constraint = constraint
    return cli.main(arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
