"""Strata runs mixture-of-experts models that are far larger than the GPU.

The names in `__all__` are the public API. Every submodule is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from strata.errors import BusyError, ContextOverflowError, EngineError, RequestError, SetupError, StrataError

if TYPE_CHECKING:
    from strata.api.embedded.engine import Engine
    from strata.api.embedded.start import open_engine
    from strata.api.http.app import make_app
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

# These and the events are imported at first use, so that `strata --version`, the worker process and the lower layers
# do not load the whole engine.
_MODULES_OF_LAZY_NAMES = {
    "Engine": "strata.api.embedded.engine",
    "make_app": "strata.api.http.app",
    "open_engine": "strata.api.embedded.start",
}


def __getattr__(name: str) -> Any:
    """Imports a lazy name of the public API."""
    if name not in __all__:
        raise AttributeError(f"module 'strata' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_OF_LAZY_NAMES.get(name, "strata.events")), name)
