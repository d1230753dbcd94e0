"""What misses and swaps cost on this machine, from measurements made while serving."""

import numpy as np

LINK_SPEED, CORE_SPEED = 20e9, 2e9  # bytes a second, until they are measured
_FORGET = 0.995  # for each window
_WINDOWS_PER_FIT = 64
_COPY_GAP_S = 2.2e-6


def fetch_speed(size_bytes: int, copies: int, seconds: float) -> float:
    """Of a kernel that reads RAM, from the time of some copies. It does not pause between matrices as they do."""
    return size_bytes / max(seconds - copies * _COPY_GAP_S, 0.8 * seconds)


def pcie_share(link_speed: float, pool_speed: float) -> float:
    """The share of the misses to fetch, so that the link and the pool finish together."""
    return link_speed / (link_speed + pool_speed)


class SwapCost:
    """Fits window time to rows, fetches, CPU misses and the swaps that overlapped the window.

    `in_misses` is how many misses a swap must save to pay for itself. Where copies disturb the window, as on some
    laptops and under WSL2, it rises, and swaps become rare.
    """

    def __init__(self) -> None:
        self._moments, self._windows = np.zeros((6, 6)), 0
        self.in_misses = 1.0

    def add(self, rows: int, fetches: int, on_cpu: int, swaps: int, seconds: float) -> None:
        sample = np.array([1, rows, fetches, on_cpu, swaps, 1e6 * seconds])
        self._moments = _FORGET * self._moments + np.outer(sample, sample)
        self._windows += 1
        if self._windows % _WINDOWS_PER_FIT == 0:
            # The ridge pulls the cost of a swap towards 0 when few were seen, so that they are tried again.
            _, _, *each_us, swap_us = np.linalg.solve(
                self._moments[:5, :5] + np.diag([1e-3] * 4 + [20]), self._moments[:5, 5]
            )
            if (miss_us := max(each_us)) > 0:
                self.in_misses = float(np.clip(swap_us / miss_us, 0.25, 100))
