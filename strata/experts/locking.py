"""Chooses the experts to page-lock, when the driver will not lock them all.

A lock pays each time that its expert misses, since the GPU can then fetch it. It saves time and costs RAM, both in
proportion to the expert's size. So the experts to lock are those that miss most: the most used that VRAM lacks.
"""

import numpy as np
from numpy.typing import NDArray

from strata.experts.profile import Ranking
from strata.experts.usage import use_by_rank
from strata.program.program import Shape

# The cache follows the topic, so it holds the profile's best experts only mostly. The odds that an expert is absent are
# taken to grow with this power of its rank. They are even at the rank of the cache's last slot.
_ABSENCE_POWER = 4


def choose_locked(
    shape: Shape, expert_bytes: NDArray[np.int64], profile: Ranking | None, cached: int, room_bytes: int
) -> NDArray[np.bool_]:
    """Returns which experts to lock within `room_bytes`, given each one's size and how many the cache holds."""
    ranks = _ranks(shape, profile)
    odds_of_absence = (ranks / max(cached, 1)) ** _ABSENCE_POWER
    misses = use_by_rank(ranks, shape.all_experts) * odds_of_absence / (1 + odds_of_absence)
    best_first = np.argsort(-misses, kind="stable")
    is_chosen = np.zeros(shape.all_experts, bool)
    is_chosen[best_first] = expert_bytes[best_first].cumsum() <= room_bytes
    return is_chosen


def _ranks(shape: Shape, profile: Ranking | None) -> NDArray[np.float64]:
    """Returns each expert's rank in use. Where no profile says, each layer's are spread evenly over the ranks."""
    layers = [shape.numbers(layer) for layer in range(shape.layers + 1)]
    ranks = np.concatenate([np.arange(0.5, len(layer)) * shape.all_experts / len(layer) for layer in layers if layer])
    if profile is not None:
        ranks[profile] = np.arange(0.5, len(profile))
    return ranks
