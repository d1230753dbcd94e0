"""Lets requests that arrive together read their common prefix once.

A waiting sequence, the follower, holds back until a running one, the leader, has made a checkpoint within that prefix.
It then resumes from the prefix cache like any later request. A leader's own reply never changes: it is asked for an
extra checkpoint only if windows read its prompt, since a pass rounds differently when it is cut elsewhere.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from strata.kernels import abi
from strata.kernels.sizes import ceil_div
from strata.scheduling.prefix_cache import NEARBY_TOKENS, PrefixCacheLimits
from strata.scheduling.prompt import Prompt
from strata.scheduling.sequence import LEAST_STORED_TOKENS, Fate, Sequence

_MOST_WAITED_PER_SAVED_TOKEN = 4  # A short prompt is not to wait for a long pass that would save it little.


class Lead(NamedTuple):
    """A checkpoint that a leader is going to make, and what it is worth to one follower."""

    leader: Sequence
    due: int  # the checkpoint's position
    resumes_at: int  # the follower's position then

    @property
    def is_coming(self) -> bool:
        """Returns whether the checkpoint is still to be made, provided that the leader has a slot."""
        return self.leader.fate is Fate.RUNS and self.due in self.leader.checkpoints_due


def follow(
    prompt: Prompt, position: int, running: Iterable[Sequence], cache: PrefixCacheLimits, pass_rows: int
) -> Lead | None:
    """Returns the checkpoint that a prompt is to wait for, instead of being read from `position`, if there is one."""
    leaders = [sequence for sequence in running if sequence.fate is Fate.RUNS and sequence.is_stored]
    leads = [lead for leader in leaders for lead in _leads(prompt, leader, cache, pass_rows)]
    worthwhile = [lead for lead in leads if _is_worthwhile(lead, position, cache, pass_rows)]
    best = max(worthwhile, key=lambda lead: (lead.resumes_at, -lead.due), default=None)
    if best and best.due not in best.leader.checkpoints_due:
        bisect.insort(best.leader.checkpoints_due, best.due)
    return best


def _leads(prompt: Prompt, leader: Sequence, cache: PrefixCacheLimits, pass_rows: int) -> list[Lead]:
    """Returns the checkpoints within a leader's prompt that would serve this prompt."""
    furthest = leader.prefix(len(leader.tokens)).shared_length(prompt) - 1
    dues = [due for due in leader.checkpoints_due if due < len(leader.tokens)]
    has_one_nearby = any(furthest - NEARBY_TOKENS <= due <= furthest for due in dues)
    if not pass_rows and leader.read <= furthest and not has_one_nearby:
        dues.append(furthest)
    serves_earlier_positions = not cache.state_frames
    return [Lead(leader, due, min(due, furthest)) for due in dues if due <= furthest or serves_earlier_positions]


def _is_worthwhile(lead: Lead, position: int, cache: PrefixCacheLimits, pass_rows: int) -> bool:
    leader = lead.leader
    saved_tokens = lead.resumes_at - position
    if lead.resumes_at < LEAST_STORED_TOKENS or saved_tokens <= NEARBY_TOKENS:
        return False
    if not cache.conversations or ceil_div(lead.due, abi.PAGE_TOKENS) + cache.state_frames > cache.frames:
        return False
    # The checkpoints inside a pass are complete only when that ends.
    ready_at = max(lead.due, min(leader.read + pass_rows, len(leader.tokens)))
    return ready_at - leader.read <= _MOST_WAITED_PER_SAVED_TOKEN * saved_tokens
