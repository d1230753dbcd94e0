"""The prefix cache: checkpoints in RAM that a prompt can resume from, and the policy of which to give up.

Its RAM is cut into frames, each the size of a KV page. A checkpoint has a frame for each of its pages, which it shares
with other checkpoints of the same prefix, and a few frames for its recurrent state. This module only keeps the books.
The copies are ordered in transfers.py.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import attrs

from strata.kernels import abi
from strata.kernels.sizes import ceil_div
from strata.scheduling.kv_pages import Page
from strata.scheduling.prompt import Prompt

NEARBY_TOKENS = 16  # So few tokens cost less to read again than a checkpoint does.

# A conversation goes on from its reply's end, or from before the reply if the chat template rewrites that.
LIVE_CHECKPOINTS = 2


def resume_position(stored: Prompt, base: int, prompt: Prompt) -> int:
    """Returns the position from which a checkpoint would leave a prompt to be read, or 0 if it is of no use."""
    if min(len(prompt), len(stored)) <= base:
        return 0
    position = stored.shared_length(prompt) - 1
    return position if position >= base else 0


@attrs.frozen
class PrefixCacheLimits:
    """The size of the prefix cache. The default is a cache that keeps nothing."""

    frames: int = 0
    state_frames: int = 0  # of one checkpoint; 0 for a model without recurrent state
    checkpoints: int = 0  # of one conversation
    conversations: int = 0


@attrs.define(eq=False)
class Conversation:
    """A line of prompts, each of which went on from the one before, and its checkpoints, the oldest first."""

    length: int  # of its last prompt
    settled: int  # how many of those tokens the next prompt has too, if it belongs to this conversation
    checkpoints: list["Checkpoint"] = attrs.Factory(list)


@attrs.define(eq=False)
class Checkpoint:
    """All that is needed to go on from one position of a sequence.

    The recurrent state is that at `base`, with the updates of the later rows pending. So the checkpoint serves for any
    position from `base` to its own. `prompt` has one token more than was read, since the draft layer looks that far.
    """

    conversation: Conversation
    prompt: Prompt
    base: int
    pages: list[Page]
    state_frames: tuple[int, ...]
    settled: int  # how many of its tokens the next prompt has too, if that belongs to its conversation
    state_digests: tuple[bytes, ...] = ()  # of the state's frames, once the conversation folder has seen them
    used_at: int = 0  # by the cache's clock

    @property
    def position(self) -> int:
        return len(self.prompt) - 1

    @property
    def is_cached(self) -> bool:
        """Returns whether prompts can find it."""
        return self in self.conversation.checkpoints

    def resumes_at(self, prompt: Prompt) -> int:
        return resume_position(self.prompt, self.base, prompt)


@attrs.frozen
class Match:
    """The checkpoint that serves a prompt best, and the position from which the prompt is then read."""

    checkpoint: Checkpoint
    position: int


class PrefixCache:
    """The checkpoints of all conversations. The scheduler's Batch owns it.

    To make room it gives up what costs least to read again, by GreedyDual: a checkpoint is worth its cost plus the
    clock at its last use, and each eviction moves the clock on, so that old checkpoints go in the end however costly.
    The longest conversation never makes room for one of under half its length.
    """

    def __init__(self, limits: PrefixCacheLimits) -> None:
        self.limits = limits
        self.conversations: list[Conversation] = []  # the one that was added to last comes last
        self._clock = 0
        self._reserved_frames = 0
        self._pinned: Counter[Checkpoint] = Counter()  # These keep their frames even if they are given up.
        self._free = list(range(limits.frames))  # This is a heap, so that neighbouring pages are copied together.

    @property
    def used_frames(self) -> int:
        return self.limits.frames - len(self._free)

    @property
    def free_frames(self) -> list[int]:
        """Returns the frames that hold nothing, in ascending order."""
        return sorted(self._free)

    def _checkpoints(self) -> list[Checkpoint]:
        return [checkpoint for conversation in self.conversations for checkpoint in conversation.checkpoints]

    def find(self, prompt: Prompt) -> Match | None:
        """Returns the checkpoint that leaves the least of a prompt to read. Among equals, that is the latest."""
        best = None
        for checkpoint in self._checkpoints():
            position = checkpoint.resumes_at(prompt)
            if position and (best is None or position >= best.position):
                best = Match(checkpoint, position)
        return best

    def has(self, prompt: Prompt) -> bool:
        """Returns whether there is a checkpoint that leaves only the last token of this prompt to read."""
        match = self.find(prompt)
        return match is not None and match.position == len(prompt) - 1

    def first_pages_with(self, digests: Sequence[bytes]) -> list[Page]:
        """Returns the pages that have the first of these digests, from the checkpoint that has the most."""

        def shared(checkpoint: Checkpoint) -> list[Page]:
            pairs = zip(checkpoint.pages, digests, strict=False)
            return [page for page, _ in itertools.takewhile(lambda pair: pair[0].digest == pair[1], pairs)]

        return max(map(shared, self._checkpoints()), key=len, default=[])

    def parting(self, prompt: Prompt) -> int | None:
        """Returns where a prompt first differs from the conversation that it follows furthest, if it does differ."""
        stored = [conversation.checkpoints[-1].prompt for conversation in self.conversations]
        shared = [prompt.shared_length(other) for other in stored]
        furthest = max(shared, default=len(prompt))
        goes_on_from_one = any(length == furthest == len(other) for length, other in zip(shared, stored, strict=True))
        return None if goes_on_from_one or furthest == len(prompt) else furthest

    def resume(self, match: Match, prompt: Prompt, new: Conversation, *, is_taken: bool) -> Conversation:
        """Notes a checkpoint's use. Returns its conversation if the prompt goes on with that, and otherwise `new`.

        `is_taken` says that a running sequence is going on with that conversation already.
        """
        match.checkpoint.used_at = self._clock
        old = match.checkpoint.conversation
        if is_taken or match.position + NEARBY_TOKENS < min(old.settled, old.checkpoints[-1].position):
            return new
        self._drop([checkpoint for checkpoint in old.checkpoints if not checkpoint.resumes_at(prompt)])
        old.length = new.length
        old.settled = new.settled
        return old

    def reserve_state(self, conversation: Conversation) -> tuple[int, ...]:
        """Returns frames for the state of a checkpoint that is yet to come, or none if there is no room.

        They must go to `add` with their checkpoint, or else to `unreserve`.
        """
        if not self._make_room(conversation, [], self.limits.state_frames):
            return ()
        self._reserved_frames += self.limits.state_frames
        return self._take(self.limits.state_frames)

    def unreserve(self, frames: tuple[int, ...]) -> None:
        self._reserved_frames -= len(frames)
        self._release(frames)

    def add(self, checkpoint: Checkpoint) -> list[Page] | None:
        """Gives a checkpoint the frames that it lacks, and returns the pages that must now be copied into theirs.

        Returns None, and keeps nothing, if there is no room.
        """
        new_pages = self._give_frames(checkpoint)
        if new_pages is not None:
            self._list(checkpoint)
        return new_pages

    def stage(self, checkpoint: Checkpoint) -> list[Page] | None:
        """Is `add` for frames that are filled out of turn. The checkpoint is pinned, and nothing finds it yet."""
        new_pages = self._give_frames(checkpoint)
        if new_pages is not None:
            self.pin(checkpoint)
        return new_pages

    def publish(self, checkpoint: Checkpoint) -> None:
        """Lets prompts find a staged checkpoint, unless there is no room for its conversation any more."""
        if self._make_room(checkpoint.conversation, [], frames=0):
            self._list(checkpoint)

    def pin(self, checkpoint: Checkpoint) -> None:
        """Keeps a checkpoint's frames as they are until `unpin`, whether or not it stays in the cache."""
        self._pinned[checkpoint] += 1

    def unpin(self, checkpoint: Checkpoint) -> None:
        self._pinned -= Counter([checkpoint])
        self._free_if_unused(checkpoint)

    def do_pins_crowd(self, prompt: Prompt) -> bool:
        """Returns whether the pinned checkpoints may leave too few frames for those of this prompt."""
        match = self.find(prompt)
        new_pages = ceil_div(len(prompt) - (match.position if match else 0), abi.PAGE_TOKENS)
        wanted = new_pages + LIVE_CHECKPOINTS * (self.limits.state_frames + 1)
        shared_pages = match.checkpoint.pages if match else []
        return bool(self._pinned) and self._fixed_frames(self._pinned, shared_pages) + wanted > self.limits.frames

    def _fixed_frames(self, staying: Collection[Checkpoint], staying_pages: list[Page]) -> int:
        """Returns how many frames no eviction can free, if these checkpoints and pages are to stay."""
        pages = {page for page in staying_pages if page.frame is not None}
        pages.update(page for checkpoint in staying for page in checkpoint.pages)
        return len(pages) + len(staying) * self.limits.state_frames + self._reserved_frames

    def _give_frames(self, checkpoint: Checkpoint) -> list[Page] | None:
        for page in checkpoint.pages:
            page.keepers += 1
        new_pages = [page for page in checkpoint.pages if page.frame is None]
        lacking_state_frames = self.limits.state_frames - len(checkpoint.state_frames)
        if not self._make_room(checkpoint.conversation, checkpoint.pages, len(new_pages) + lacking_state_frames):
            self._let_go(checkpoint.pages)
            self.unreserve(checkpoint.state_frames)
            return None

        self._reserved_frames -= len(checkpoint.state_frames)
        checkpoint.state_frames += self._take(lacking_state_frames)
        for page, frame in zip(new_pages, self._take(len(new_pages)), strict=True):
            page.frame = frame
        return new_pages

    def _list(self, checkpoint: Checkpoint) -> None:
        checkpoint.used_at = self._clock
        conversation = checkpoint.conversation
        conversation.checkpoints.append(checkpoint)
        self.conversations = [other for other in self.conversations if other is not conversation]
        self.conversations.append(conversation)
        self._limit_checkpoints(conversation)
        self._limit_conversations(conversation)

    def clear(self) -> None:
        self._drop(self._checkpoints())

    def _limit_checkpoints(self, conversation: Conversation) -> None:
        """Without recurrent state, the latest checkpoint serves for every earlier position, so one is enough."""
        most = self.limits.checkpoints if self.limits.state_frames else 1
        protected = max(most // 2, 1)  # The later half stays, since most edits are to the last message.
        while len(conversation.checkpoints) > most:
            self._drop([min(conversation.checkpoints[:-protected], key=self._cost)])

    def _limit_conversations(self, newcomer: Conversation) -> None:
        if len(self.conversations) <= self.limits.conversations:
            return
        spared = self._spared(newcomer)
        others = [other for other in self.conversations if other is not newcomer]
        candidates = [other for other in others if other.checkpoints[-1] not in spared]
        victim = min(candidates, key=lambda other: self._worth(other.checkpoints[-1]))
        self._evict(victim.checkpoints)

    def _cost(self, checkpoint: Checkpoint) -> int:
        """Returns the tokens that a checkpoint's conversation would read again without it."""
        siblings = checkpoint.conversation.checkpoints
        if checkpoint in siblings[-LIVE_CHECKPOINTS:]:
            return checkpoint.position
        earlier = [sibling.position for sibling in siblings if sibling.position < checkpoint.position]
        return checkpoint.position - max(earlier, default=0)

    def _worth(self, checkpoint: Checkpoint) -> int:
        return checkpoint.used_at + self._cost(checkpoint)

    def _spared(self, newcomer: Conversation) -> list[Checkpoint]:
        """Returns the checkpoints that must not make room for this conversation."""
        longest = max(self.conversations, key=lambda other: other.checkpoints[-1].position, default=newcomer)
        if longest is newcomer or longest.checkpoints[-1].position <= 2 * newcomer.length:
            return []
        return longest.checkpoints[-LIVE_CHECKPOINTS:]

    def _make_room(self, newcomer: Conversation, staying: list[Page], frames: int) -> bool:
        """Evicts until so many frames are free, and returns True. If that cannot succeed, it evicts nothing."""
        spared = self._spared(newcomer)
        conversations_needed = 2 if spared else 1
        if self.limits.conversations < conversations_needed:
            return False
        must_evict = frames > len(self._free)
        if must_evict and self._fixed_frames({*spared, *self._pinned}, staying) + frames > self.limits.frames:
            return False
        while frames > len(self._free):
            candidates = [checkpoint for checkpoint in self._checkpoints() if checkpoint not in spared]
            self._evict([min(candidates, key=self._worth)])
        return True

    def _evict(self, checkpoints: list[Checkpoint]) -> None:
        self._clock = max(self._clock, self._worth(checkpoints[-1]))
        self._drop(list(checkpoints))

    def _drop(self, checkpoints: Iterable[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            checkpoint.conversation.checkpoints.remove(checkpoint)
            self._free_if_unused(checkpoint)
        self.conversations = [conversation for conversation in self.conversations if conversation.checkpoints]

    def _free_if_unused(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.is_cached and checkpoint not in self._pinned:
            self._let_go(checkpoint.pages)
            self._release(checkpoint.state_frames)

    def _let_go(self, pages: list[Page]) -> None:
        for page in pages:
            page.keepers -= 1
            if not page.keepers and page.frame is not None:
                self._release([page.frame])
                page.frame = None
                page.digest = None

    def _take(self, count: int) -> tuple[int, ...]:
        return tuple(heapq.heappop(self._free) for _ in range(count))

    def _release(self, frames: Iterable[int]) -> None:
        for frame in frames:
            heapq.heappush(self._free, frame)
