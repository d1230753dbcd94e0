"""The names that users give to models on Hugging Face."""

import re
from pathlib import Path
from typing import NamedTuple

from strata.machine.folders import cache_folder

SOURCES = "sources"  # the subfolder of a model that holds its checkpoint until that is converted
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>\w[\w.-]*))?")


class HubName(NamedTuple):
    """A model on Hugging Face, as a user names it: `owner/repo`, or `owner/repo:QUANT`."""

    repo: str
    quant: str  # in capitals, and empty if none was named

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo

    @property
    def folder(self) -> Path:
        """The model's place in the cache."""
        return cache_folder() / "models" / self.repo / (self.quant or "default")


def parse_hub_name(model: str) -> HubName | None:
    """Returns None if `model` cannot be the name of a model on Hugging Face."""
    named = _HUB_NAME.fullmatch(model)
    if not named or model.lower().endswith(".gguf"):
        return None
    return HubName(repo=named["repo"], quant=(named["quant"] or "").upper())
