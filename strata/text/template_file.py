"""Reads a chat template from a file of its own, which then stands in for the template in the model's file."""

import codecs
import os
from pathlib import Path

import attrs
import jinja2

from strata.errors import SetupError
from strata.files.shards import ModelFiles
from strata.kernels.sizes import MIB
from strata.text.sandbox import Sandbox

_MAX_BYTES = MIB  # Real templates have a few KiB.


def with_template_from(name: str, files: ModelFiles) -> ModelFiles:
    """Returns the model's header with the template of the file `name`. Raises SetupError if that holds none."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
    source = _read_text(path)
    if "{{" not in source or "messages" not in source or source.lstrip().startswith(('{"', "{\n")):
        raise SetupError(f"{path} is no chat template. --chat-template-file takes Jinja text that shows `messages`.")
    try:
        Sandbox().parse(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"The chat template {path} does not compile: line {error.lineno}: {error.message}") from None
    except RecursionError:
        raise SetupError(f"The chat template {path} is nested too deeply to compile.") from None
    return attrs.evolve(files, metadata=files.metadata | {"tokenizer.chat_template": source})


def _read_text(path: Path) -> str:
    """Takes UTF-8, and the marked UTF-16 that Windows PowerShell writes. Lines may end as they do on Windows."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SetupError(f"The chat template {path} cannot be read: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise SetupError(f"{path} is no chat template: it has more than {_MAX_BYTES // MIB} MiB.")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text, from byte {error.start} on. Save it as UTF-8.") from None
