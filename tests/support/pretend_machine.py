"""A make-believe device for the scheduler's policy, whose pages and states say which tokens they stand for."""

import itertools
from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from strata.kernels import abi
from strata.kernels.sizes import ceil_div
from strata.program.program import Limits
from strata.scheduling.batch import Batch
from strata.scheduling.prefix_cache import PrefixCache, PrefixCacheLimits
from strata.scheduling.prompt import Prompt
from strata.scheduling.runs import Outcome
from strata.scheduling.sequence import CHECKPOINT_INTERVAL, Sequence
from strata.scheduling.transfers import Direction

TURN = 9  # the token that opens a turn
LAYERS = 3
PAGE = abi.PAGE_TOKENS


def turn(seed, length):
    return [TURN, *np.random.default_rng(seed).integers(8, size=length - 1).tolist()]


class State(NamedTuple):
    """A recurrent state that has taken in `base` tokens, and has the rest of `tokens` pending."""

    base: int
    tokens: tuple
    is_whole: bool = True  # If not, passes have skipped its upper layers, and only a further pass may go on from it.


class Machine:
    """A page is the tokens up to its end. KV transfers complete late, and whatever is not reserved is overwritten."""

    def __init__(
        self,
        frames=200,
        state_frames=3,
        checkpoints=6,
        conversations=32,
        context=4096,
        pass_rows=0,
        interval=CHECKPOINT_INTERVAL,
        seed=0,
        has_tails=False,
    ):
        self.limits = Limits(
            rows=16, slots=3, context=context, kv="int8", drafts=3, pass_rows=pass_rows, has_tails=has_tails
        )
        self.batch = Batch(
            self.limits, PrefixCache(PrefixCacheLimits(frames, state_frames, checkpoints, conversations))
        )
        self.random = np.random.default_rng(seed)
        self.interval = interval
        self.pages = {}  # by place
        self.states = {}  # by slot
        self.frames = {}
        self.transfers = deque()
        self.final_lengths = {}  # of the sequences that have not ended
        self.resumed_at = {}
        self.layers_left = {}  # by job
        self.request_ids = itertools.count()

    def add(self, prompt, reply=1):
        end = len(prompt) + reply - 1
        sequence = Sequence(next(self.request_ids), Prompt.of(prompt), None, end=end, scored=len(prompt))
        sequence.plan_checkpoints([TURN], self.interval)
        self.final_lengths[sequence] = len(prompt) + reply
        self.batch.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.final_lengths[sequence]
        self.batch.remove(sequence)

    def has_ended(self, sequence):
        return sequence not in self.final_lengths

    def complete_a_transfer(self):
        transfer = self.transfers.popleft()
        pairs = [(self.pages, page.place, page.frame) for page in transfer.pages]
        pairs += [(self.states, transfer.slot, frame) for frame in transfer.state_frames]
        for on_device, index, frame in pairs:
            if transfer.direction is Direction.SAVE:
                assert on_device is self.pages or on_device[index].is_whole
                self.frames[frame] = on_device[index]
            else:
                on_device[index] = self.frames[frame]
        self.batch.transferred(transfer.id)

    def read(self, sequence, slot, pages, position, replay, count):
        """Checks that the device has the tokens before these rows, and writes the rows."""
        tokens = tuple(sequence.tokens)
        self.resumed_at.setdefault(sequence, position)
        for page in range(ceil_div(position, PAGE)):
            end = min(position, (page + 1) * PAGE)
            assert self.pages[pages[page]][:end] == tokens[:end]
        if position and self.batch.cache.limits.state_frames:
            state = self.states[slot]
            assert state.base + replay == position
            assert state.tokens[:position] == tokens[:position]
        for page in range(position // PAGE, ceil_div(position + count, PAGE)):
            self.pages[pages[page]] = tokens[: min(position + count, (page + 1) * PAGE)]
        self.states[slot] = State(position, tokens[: position + count])

    def run_layer(self, sequence, job):
        slot = job.sequence.slot
        rows = min(self.limits.pass_rows, job.unread)
        if job not in self.layers_left:
            self.layers_left[job] = LAYERS
            self.read(sequence, slot, job.sequence.pages, job.position, job.replay, rows)
            self.states[slot] = None
            assert set(job.checkpoint_frames) <= set(job.tail_ends)
            for position, frames in job.checkpoint_frames.items():
                self.frames |= dict.fromkeys(frames, State(position, tuple(sequence.tokens[:position])))
        self.layers_left[job] -= 1
        if self.layers_left[job]:
            self.batch.end_layer(rows_inside=0 if job.interrupts else rows // 2)
        else:
            end = job.position + rows
            is_whole = not self.limits.has_tails or end in job.tail_ends
            self.states[slot] = State(end, tuple(sequence.tokens[:end]), is_whole)
            self.batch.end_pass(rows)

    def run_rows(self, sequence, run, fails):
        assert len(run.pages) * PAGE >= run.end >= run.position + len(run.tokens)
        assert not run.position or not self.batch.cache.limits.state_frames or self.states[run.slot].is_whole
        self.read(sequence, run.slot, run.pages, run.position, run.replay, len(run.tokens))
        if fails:
            self.states[run.slot] = None
            sequence.is_sound = False
        else:
            sequence.commit(Outcome(run, (), tuple(self.random.integers(4, size=run.sampled).tolist())))
        if fails or len(sequence.tokens) == self.final_lengths[sequence]:
            self.remove(sequence)

    def step(self, fails=False):
        """Does one round of the scheduler's loop."""
        batch = self.batch
        while self.transfers and self.random.random() < 0.4:
            self.complete_a_transfer()
        window = batch.next_window()
        prefill = batch.next_prefill()
        self.transfers += batch.take_transfers()
        reserved = batch.reservation
        self.pages = {at: page for at, page in self.pages.items() if self.limits.group_of(at) in reserved.groups}
        self.states = {slot: state for slot, state in self.states.items() if slot in reserved.slots}
        assert window or prefill or self.transfers or not batch, "it stands still"
        assert sum(len(run.tokens) for run in window.values()) <= self.limits.rows
        if prefill:
            self.run_layer(*prefill)
        for sequence, run in window.items():
            self.run_rows(sequence, run, fails)

    def steps_until_end_of(self, sequence, most=10_000):
        for steps in range(most):
            if self.has_ended(sequence):
                return steps
            self.step()
        raise AssertionError("it starves")

    def drain(self):
        while self.batch or self.transfers:
            self.step()

    def ask(self, prompt, reply=1):
        """Returns the number of tokens that were not read again, and the conversation so far."""
        sequence = self.add(prompt, reply)
        self.drain()
        return self.resumed_at[sequence], sequence.tokens

    def check_for_leaks(self):
        cache = self.batch.cache
        checkpoints = [checkpoint for conversation in cache.conversations for checkpoint in conversation.checkpoints]
        keepers = Counter(page for checkpoint in checkpoints for page in checkpoint.pages)
        frames = [page.frame for page in keepers]
        frames += [frame for checkpoint in checkpoints for frame in checkpoint.state_frames]
        assert len(set(frames)) == len(frames) == cache.used_frames
        assert all((page.keepers, page.users) == (count, 0) for page, count in keepers.items())
        assert self.batch.used_pages == 0
        assert not self.batch.running
        assert len(cache.conversations) <= cache.limits.conversations
        assert all(len(conversation.checkpoints) <= cache.limits.checkpoints for conversation in cache.conversations)
