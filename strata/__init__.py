"""Strata runs mixture-of-experts models that are far larger than the GPU.

The names in `__all__` are the public API. Every submodule is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from strata.errors import BusyError, ContextOverflowError, EngineError, RequestError, SetupError, StrataError
from strata.events import (
    Event,
    Finish,
    Reasoning,
    Reply,
    Scored,
    Text,
    Token,
    ToolCall,
    ToolCallArguments,
    ToolCallStart,
)

if TYPE_CHECKING:
    from strata.api.embedded.engine import Engine
    from strata.api.embedded.start import open_engine
    from strata.api.http.app import make_app

__all__ = [
    "BusyError",
    "ContextOverflowError",
    "Engine",
    "EngineError",
    "Event",
    "Finish",
    "Reasoning",
    "Reply",
    "RequestError",
    "Scored",
    "SetupError",
    "StrataError",
    "Text",
    "Token",
    "ToolCall",
    "ToolCallArguments",
    "ToolCallStart",
    "make_app",
    "open_engine",
]
_LAZY = {"Engine": "embedded.engine", "make_app": "http.app", "open_engine": "embedded.start"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'strata' has no attribute {name!r}")
    return getattr(importlib.import_module(f"strata.api.{_LAZY[name]}"), name)
