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

# These are imported at first use, so that the worker process and the lower layers do not load the whole engine.
_MODULES_OF_LAZY_NAMES = {
    "Engine": "strata.api.embedded.engine",
    "make_app": "strata.api.http.app",
    "open_engine": "strata.api.embedded.start",
}


def __getattr__(name: str) -> Any:
    """Imports a lazy name of the public API."""
    if name not in _MODULES_OF_LAZY_NAMES:
        raise AttributeError(f"module 'strata' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_OF_LAZY_NAMES[name]), name)
