"""How fast PCIe and the CPU pool are on this machine, and what a swap costs. All of it is measured while serving.

The two speeds are immutable values. Each has one owner, the swapper or the CPU pool's actor, which replaces it after
each measurement and sends it to whoever plans by it.
"""

from collections.abc import Mapping
from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

_GUESSED_PCIE_BYTES_PER_S = 20e9
_PCIE_MEMORY_BYTES = 8e8  # PCIe's speed is the mean over about this many bytes.
_COPY_GAP_S = 2.2e-6  # the copy engine's pause between two copies
_MOST_GAPS_SHARE = 0.2
_CORE_BYTES_PER_S = 2e9  # a guess, until the pool is measured
_RECOVERY_FACTOR = 1.25  # An estimate of a tenth of the guess then recovers in about ten checks.
_FURTHER_ROW_COST = 0.3  # of an expert on the CPU, as a share of its first row


@attrs.frozen
class PcieSpeed:
    """How fast experts reach VRAM. The defaults are a guess for PCIe 4.

    Times are averaged, and not speeds: when one batch's end is seen late, the next seems to take no time.
    """

    seconds_per_byte: float = 1 / _GUESSED_PCIE_BYTES_PER_S
    copies_per_byte: float = 0.0
    is_measured: bool = False
    # Copies from RAM that is not page-locked are far slower, and so say nothing about a kernel that reads locked RAM.
    of_locked_copies: "PcieSpeed | None" = None

    def after(self, size_bytes: int, copies: int, seconds: float, *, are_locked: bool = True) -> "PcieSpeed":
        """Returns the estimate after a batch of copies. The first that is large replaces the guess."""
        of_locked_copies = self.of_locked_copies
        if are_locked:
            of_locked_copies = (of_locked_copies or PcieSpeed())._averaged_with(size_bytes, copies, seconds)
        return attrs.evolve(self._averaged_with(size_bytes, copies, seconds), of_locked_copies=of_locked_copies)

    def _averaged_with(self, size_bytes: int, copies: int, seconds: float) -> "PcieSpeed":
        weight = min(size_bytes / _PCIE_MEMORY_BYTES, 0.5)
        if not self.is_measured and weight == 0.5:
            weight = 1
        return PcieSpeed(
            seconds_per_byte=(1 - weight) * self.seconds_per_byte + weight * seconds / size_bytes,
            copies_per_byte=(1 - weight) * self.copies_per_byte + weight * copies / size_bytes,
            is_measured=True,
        )

    @property
    def copy_bytes_per_s(self) -> float:
        """Returns the speed of the copy stream, which brings swaps and a prefill pass's experts."""
        return 1 / self.seconds_per_byte

    @property
    def fetch_bytes_per_s(self) -> float:
        """Returns the speed of a kernel that reads RAM, which does not pause between matrices as copies do."""
        locked = self.of_locked_copies
        if not locked:
            return max(self.copy_bytes_per_s, _GUESSED_PCIE_BYTES_PER_S)
        gaps = min(locked.copies_per_byte * _COPY_GAP_S, _MOST_GAPS_SHARE * locked.seconds_per_byte)
        return 1 / (locked.seconds_per_byte - gaps)


def pool_work(rows: NDArray[np.intp]) -> NDArray[np.float64]:
    """Takes the rows of some experts, and returns what each costs the CPU, in units of an expert with one row."""
    return 1 + _FURTHER_ROW_COST * (rows - 1)


@attrs.frozen
class PoolSpeed:
    """How many bytes of experts the CPU pool computes in a second.

    A decode window brings it a few experts at a time and a prefill pass dozens, so the two are measured apart. A pass
    also knows the experts' size, which stands for their weight types, and each size has a factor of its own.
    """

    decode_bytes_per_s: float
    _prefill_bytes_per_s: float
    _factors: Mapping[int, float] = attrs.Factory(dict)

    @classmethod
    def guess(cls, threads: int) -> Self:
        return cls(threads * _CORE_BYTES_PER_S, threads * _CORE_BYTES_PER_S)

    def prefill_bytes_per_s(self, expert_bytes: int) -> float:
        """Returns the speed for experts of this size with one row each."""
        return self._prefill_bytes_per_s * self._factors.get(expert_bytes, 1)

    def after_decode(self, size_bytes: int, seconds: float) -> Self:
        return attrs.evolve(self, decode_bytes_per_s=size_bytes / seconds)

    def after_little_decoding(self, threads: int) -> Self:
        """Returns the estimate after a check that found too little work to measure. A low one rises towards the guess.

        If another program has had the cores for a while, the estimate is so low that the pool gets no misses. It would
        then never be measured again.
        """
        recovered = min(_RECOVERY_FACTOR * self.decode_bytes_per_s, threads * _CORE_BYTES_PER_S)
        return attrs.evolve(self, decode_bytes_per_s=max(self.decode_bytes_per_s, recovered))

    def after_prefill(self, rows: NDArray[np.intp], expert_bytes: int, seconds: float) -> Self:
        """Takes the rows of each expert that the pool computed for one layer of a pass."""
        seen = float(pool_work(rows).sum()) * expert_bytes / seconds
        factor = self._factors.get(expert_bytes, 1)
        speed = self._prefill_bytes_per_s + (seen / factor - self._prefill_bytes_per_s) / 4
        factor += (seen / speed - factor) / 8
        return attrs.evolve(self, prefill_bytes_per_s=speed, factors={**self._factors, expert_bytes: factor})


def pcie_share(pcie: PcieSpeed, pool: PoolSpeed) -> float:
    """Returns the share of a window's misses to fetch, so that PCIe and the pool finish together."""
    return pcie.fetch_bytes_per_s / (pcie.fetch_bytes_per_s + pool.decode_bytes_per_s)


class SwapCost:
    """Fits a window's time to its rows, its fetches, its misses on the CPU and the swaps beside it. The router owns it.

    `in_misses` is how many misses a swap must save to pay for itself. Where copies disturb a window, as on some laptops
    and under WSL2, it rises, and swaps become rare.
    """

    _DECAY = 0.995  # for each window
    _WINDOWS_PER_FIT = 64
    # The ridge of each term. That of the swaps pulls their cost towards 0 when few were seen, so they are tried again.
    _RIDGE = np.diag([1e-3, 1e-3, 1e-3, 1e-3, 20])
    _LEAST_MISSES = 0.25
    _MOST_MISSES = 100

    def __init__(self) -> None:
        self.in_misses = 1.0
        self._new_windows: list[tuple[float, ...]] = []  # the terms of each since the last fit, and then its time
        self._term_products = np.zeros_like(self._RIDGE)
        self._time_products = np.zeros(len(self._RIDGE))

    def add(self, rows: int, fetches: int, on_cpu: int, swaps: int, seconds: float) -> None:
        self._new_windows.append((1, rows, fetches, on_cpu, swaps, seconds))
        if len(self._new_windows) == self._WINDOWS_PER_FIT:
            self._fit()

    def _fit(self) -> None:
        windows = np.array(self._new_windows)
        self._new_windows = []
        terms = windows[:, :-1]
        seconds = windows[:, -1]
        ages = np.arange(len(windows))[::-1]
        weighted_terms = terms.T * self._DECAY**ages
        kept = self._DECAY ** len(windows)
        self._term_products = kept * self._term_products + weighted_terms @ terms
        self._time_products = kept * self._time_products + weighted_terms @ seconds

        _fixed_s, _row_s, fetch_s, cpu_s, swap_s = np.linalg.solve(
            self._term_products + self._RIDGE, self._time_products
        )
        miss_s = max(fetch_s, cpu_s)
        if miss_s > 0:
            self.in_misses = float(np.clip(swap_s / miss_s, self._LEAST_MISSES, self._MOST_MISSES))
