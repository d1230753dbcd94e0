"""Keeps what a model or a server writes from driving the terminal."""

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # but for the tab and the ends of lines


def inert(text: str) -> str:
    """Returns a text with its control characters spelled out. Even a pipe may end in a terminal, as through `tee`."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text).replace("\r", "")
