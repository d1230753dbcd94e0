"""Runs a model file's chat template as transformers would, with no way out and a bound on its output.

Time and memory are bounded by the process that this runs in (api/embedded/worker.py).
"""

import itertools
import json
import re
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from strata.errors import RequestError

MAX_OUTPUT_LENGTH = 64 << 20
_PIECES_PER_CHECK = 64  # Checking the length after every piece would slow a long conversation.
_MAX_REASON_LENGTH = 500
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(?=\s*[-+]?%})")
_DICT_ATTRIBUTES = frozenset(dir(dict))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Writes JSON as transformers' `tojson` does. Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Sandbox(ImmutableSandboxedEnvironment):
    """The Jinja environment of one model's template. Its `ChatFormat` owns it.

    `getattr` and `call` decide as the base class does, with shortcuts for the common cases. The base class's checks
    would take most of the time of rendering a long conversation.
    """

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = _to_json
        self.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}

    def preprocess(self, source: str, name: str | None = None, filename: str | None = None) -> str:
        """Turns `generation` blocks, which only mark the assistant's words for training, into plain `with` blocks."""
        return _GENERATION_TAG.sub(r"\1\2with", source)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) in (LoopContext, Namespace) and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is not Macro:
            return super().call(context, obj, *args, **kwargs)
        # Jinja passes these to every call, for the functions that ask for the context. A macro does not.
        kwargs.pop("_block_vars", None)
        kwargs.pop("_loop_vars", None)
        return obj(context.eval_ctx, *args, **kwargs)

    def render(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        """Returns the template's text. Raises RequestError if the template fails or writes too much."""
        pieces: list[str] = []
        length = 0
        output = template.generate(variables)
        try:
            while more := list(itertools.islice(output, _PIECES_PER_CHECK)):
                pieces += more
                length += sum(map(len, more))
                if length > MAX_OUTPUT_LENGTH:
                    _refuse(f"it writes more than {MAX_OUTPUT_LENGTH:,} characters")
        except Exception as error:  # A template can fail as any Python expression can.
            reason = str(error) or type(error).__name__
            reason = reason[:_MAX_REASON_LENGTH].encode(errors="ignore").decode()  # It may hold guards.
            raise RequestError(f"The model's chat template refuses these messages: {reason}") from None
        return "".join(pieces)
