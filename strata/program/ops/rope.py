"""Rotary position embedding (RoPE), with YaRN's longer context. kernels/common/rope.h has the kernels' side."""

import math

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels.steps import Pointer
from strata.program.weights import Weights

_UNITS_PER_TURN = 2**64
_FREQUENCY = np.dtype(np.uint64)

# The last bit of a power depends on the system's C library, and would change replies. Frequencies are therefore
# rounded to this many binary digits, which moves no angle by more than 2e-6 radians at position 1,000,000.
_FREQUENCY_BITS = 40


@attrs.frozen(kw_only=True)
class Yarn:
    """YaRN stretches a context by slowing the pairs that made few turns within the original one."""

    factor: float
    original_context: int
    beta_fast: float = 32.0  # A pair that made more turns than this keeps its frequency.
    beta_slow: float = 1.0  # A pair that made fewer is slowed by the whole factor.

    @property
    def gain(self) -> float:
        """The factor on rotated channels that YaRN's paper gives. Qwen's models use it, and DeepSeek's do not."""
        return 1 + 0.1 * math.log(self.factor)

    @property
    def context(self) -> int:
        """The length of the stretched context."""
        return int(self.factor * self.original_context)

    def slowdowns(self, rotated: int, base: float) -> NDArray[np.float64]:
        """Returns what each pair's frequency is multiplied by: first 1, then a linear ramp, and then 1 / factor."""

        def pair_that_makes(turns: float) -> float:
            return rotated / 2 * math.log(self.original_context / (math.tau * turns), base)

        ramp_start = max(math.floor(pair_that_makes(self.beta_fast)), 0)
        ramp_end = min(math.ceil(pair_that_makes(self.beta_slow)), rotated - 1)
        ramp = (np.arange(rotated // 2) - ramp_start) / max(ramp_end - ramp_start, 1)
        slowed_share = np.clip(ramp, 0.0, 1.0)
        return 1 - slowed_share + slowed_share / self.factor


def read_yarn(weights: Weights) -> Yarn | None:
    """Returns the YaRN that a file asks for, if any. Raises SetupError if it asks for another kind of scaling."""
    type_key = weights.full_key("rope.scaling.type")
    scaling = weights.files.value(type_key, str, "none")
    if scaling == "none":
        return None
    if scaling != "yarn":
        raise weights.unapplied(f"sets {type_key} to {scaling!r:.60}")

    defaults = attrs.fields(Yarn)
    context = weights.count("context_length")
    yarn = Yarn(
        factor=weights.number("rope.scaling.factor"),
        original_context=weights.count("rope.scaling.original_context_length", default=context),
        beta_fast=weights.number("rope.scaling.yarn_beta_fast", default=defaults.beta_fast.default),
        beta_slow=weights.number("rope.scaling.yarn_beta_slow", default=defaults.beta_slow.default),
    )
    weights.require(yarn.factor >= 1, "a rope.scaling.factor of 1 or more")
    weights.require(yarn.beta_fast >= yarn.beta_slow > 0, "a yarn_beta_slow above 0, and not above yarn_beta_fast")
    return yarn


@attrs.frozen(kw_only=True)
class Rope:
    """How positions rotate queries and keys."""

    rotated: int  # how many of a head's channels
    base: float
    adjacent_pairs: bool = False  # whether channel 2i turns with 2i + 1, or else i with i + rotated / 2
    yarn: Yarn | None = None

    def frequencies(self) -> NDArray[np.uint64]:
        """Returns the part of a turn by which one position rotates each pair, in units of 2^-64."""
        radians = self.base ** (-np.arange(0, self.rotated, 2) / self.rotated)
        if self.yarn:
            radians *= self.yarn.slowdowns(self.rotated, self.base)
        fractions, exponents = np.frexp(radians / math.tau * _UNITS_PER_TURN)
        digits = np.round(np.ldexp(fractions, _FREQUENCY_BITS))
        units: NDArray[np.float64] = np.ldexp(digits, exponents - _FREQUENCY_BITS)
        return units.astype(_FREQUENCY)

    def table(self, weights: Weights) -> Pointer:
        """Returns a new constant that holds the frequencies. Raises SetupError if the file's values give none."""
        weights.require(self.base > 1, "a rope.freq_base above 1")
        return weights.constant(_FREQUENCY.itemsize * (self.rotated // 2), self.frequencies)
