"""Renders a conversation with the chat template in the GGUF, as transformers would."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from strata.errors import RequestError
from strata.model_files import ModelFiles
from strata.tokenizer import Tokenizer

Message = Mapping[str, Any]
_MAX_DEPTH = 64


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _content(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError("A message's content must be text, or a list of text parts.")
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise RequestError(f"A message holds a part of type {kind!r}. Strata reads only text parts.")
    return "".join(part["text"] for part in content)


class ChatFormat:
    def __init__(self, files: ModelFiles, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        for name, token in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)):
            environment.globals[name] = "" if token is None else tokenizer.decode([token])
        source = files.value("tokenizer.chat_template", str, "")
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateError as error:
            raise files.unusable(f"its chat template does not compile ({error})") from None
        self._tokenizer = tokenizer

    def _guarded(self, value: Any, keep_tags: bool = False, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise RequestError(f"A message or a tool is nested more than {_MAX_DEPTH} deep.")
        if isinstance(value, str):
            return self._tokenizer.guard(value, keep_tags)
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(item, keep_tags, depth + 1) for key, item in value.items()}
        return (
            [self._guarded(item, keep_tags, depth + 1) for item in value] if isinstance(value, list | tuple) else value
        )

    def prompt(self, messages: Sequence[Message], tools: Sequence[Message] | None, options: Message) -> str:
        """The text up to the start of the reply, for Tokenizer.encode. No message in it can make a control token."""
        if self._template is None:
            raise RequestError("This model has no chat template. Ask for a completion instead.")
        if not messages or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
            raise RequestError("messages must be a list of one or more objects, each with a role.")
        # Templates look for the tags, such as </think>, that the model itself wrote in earlier turns.
        turns = [self._guarded({**m, "content": _content(m)}, keep_tags=m["role"] == "assistant") for m in messages]
        variables = self._guarded(options) | {
            "messages": turns,
            "tools": self._guarded(tools),
            "add_generation_prompt": True,
        }
        try:
            text = self._template.render(variables)
        except Exception as error:  # a template can fail as any Python expression can
            reason = str(error).encode(errors="ignore").decode()
            raise RequestError(f"The model's chat template refuses these messages: {reason}") from None
        start = self._tokenizer.decode(self._tokenizer.prefix)
        return text if text.startswith(start) else start + text
