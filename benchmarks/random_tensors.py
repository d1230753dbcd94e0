"""Chooses the size of a generated tensor's random values, from its name and its shape."""

import math
import re
from collections.abc import Iterable, Mapping

import attrs

from strata.files.gguf_header import Entry
from strata.kernels.formats import Format

_UNIFORM_BOUND = math.sqrt(3)  # Uniform values between minus this and this have an RMS of 1.


@attrs.frozen
class Spread:
    """The size of a tensor's values. F32 is drawn uniformly between the two, and other formats with `high` as RMS."""

    low: float
    high: float


# A key is a pattern for the end of a tensor's name, and the first key that matches counts.
_FIXED_SPREADS = {
    "norm(_[a-z]+)?": Spread(0.9, 1.1),
    "ssm_a": Spread(-2.0, -0.05),
    "ssm_dt.bias": Spread(-3.0, 0.0),
    "ssm_conv1d": Spread(-0.5, 0.5),
    "hc_(attn|ffn)_scale|engram_gate": Spread(0.5, 1.0),
    "token_embd": Spread(0, 1.0),
}


@attrs.frozen
class RandomTensor:
    """A tensor whose values are yet to be drawn."""

    name: str
    shape: tuple[int, ...]  # the contiguous axis first
    format: Format
    spread: Spread

    @property
    def entry(self) -> Entry:
        """The fields that a GGUF header lists."""
        return self.name, self.shape, self.format


def _name_ends_with(name: str, pattern: str) -> bool:
    return bool(re.search(f"({pattern})$", name.removesuffix(".weight")))


def _choose_spread(entry: Entry, gains: Mapping[str, float]) -> Spread:
    name, shape, format = entry
    for pattern, spread in _FIXED_SPREADS.items():
        if _name_ends_with(name, pattern):
            return spread
    gain = next((gain for pattern, gain in gains.items() if _name_ends_with(name, pattern)), 1)
    rms = gain / math.sqrt(shape[0])
    if format.name == "F32":
        return Spread(-_UNIFORM_BOUND * rms, _UNIFORM_BOUND * rms)
    return Spread(0, rms)


def with_spreads(entries: Iterable[Entry], gains: Mapping[str, float]) -> list[RandomTensor]:
    """Gives each tensor its spread. A matrix multiplies the RMS of its input by its gain.

    The keys of `gains` are patterns for the end of a name, and the first that matches counts. The default gain is 1.
    """
    return [RandomTensor(*entry, _choose_spread(entry, gains)) for entry in entries]
