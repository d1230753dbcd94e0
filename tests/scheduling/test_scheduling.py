"""The scheduler's arithmetic, against a make-believe device whose pages and states say which tokens they stand for."""

from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.kernels.abi import C
from strata.program.program import Limits
from strata.scheduling import batch as scheduling
from strata.scheduling.batch import Batch, Sequence
from strata.scheduling.prefix_store import Store, StoreLimits
from strata.scheduling.runs import Outcome

TURN, PAGE = 9, C.PAGE_TOKENS


class Machine:
    """A page or a state is the tokens up to its end. Moves complete late, and what is not held is overwritten."""

    def __init__(self, limits, store, seed=0):
        self.limits, self.batch, self.random = limits, Batch(limits, Store(store)), np.random.default_rng(seed)
        self.pages, self.states, self.blocks = {}, {}, {}  # a state is (base, tokens read)
        self.moves, self.live, self.began, self.layers, self.reading = deque(), {}, {}, 0, None

    def add(self, prompt, reply=1):
        sequence = Sequence(list(prompt), None, len(prompt), len(prompt) + reply - 1)
        sequence.mark_turns([TURN])
        self.live[sequence] = len(prompt) + reply
        self.batch.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.live[sequence]
        self.batch.remove(sequence)

    def complete_a_move(self):
        move = self.moves.popleft()
        sides = [(self.pages, place, block) for place, block in move.pages]
        for near, at, block in sides + [(self.states, move.slot, block) for block in move.state]:
            if move.is_save:
                self.blocks[block] = near[at]
            else:
                near[at] = self.blocks[block]
        self.batch.moved()

    def read(self, sequence, what, count):
        """Checks that the device has the tokens before these rows, and writes the rows."""
        tokens, at = tuple(sequence.tokens), what.position
        self.began.setdefault(sequence, at)
        for n in range(-(-at // PAGE)):
            assert self.pages[what.pages[n]][: (end := min(at, (n + 1) * PAGE))] == tokens[:end]
        if at and self.batch.store.limits.state_blocks:
            base, read = self.states[what.slot]
            assert base + what.replay == at and read[:at] == tokens[:at]
        for n in range(at // PAGE, -(-(at + count) // PAGE)):
            self.pages[what.pages[n]] = tokens[: min(at + count, (n + 1) * PAGE)]
        self.states[what.slot] = at, tokens[: at + count]

    def read_layer(self, sequence, reading):
        if reading is not self.reading:
            self.reading, self.layers = reading, 0
            self.rows = min(self.limits.pass_rows, len(reading.tokens) - 1 - reading.position)
            self.read(sequence, reading, self.rows)
            self.states[reading.slot] = None
            for mark, blocks in reading.marks.items():
                self.blocks |= dict.fromkeys(blocks, (mark, tuple(sequence.tokens[:mark])))
        self.layers += 1
        if self.layers == 3:
            end = reading.position + self.rows
            self.states[reading.slot] = end, tuple(sequence.tokens[:end])
            self.batch.end_pass(self.rows)

    def step(self, fails=False):
        batch = self.batch
        while self.moves and self.random.random() < 0.4:
            self.complete_a_move()
        window, reading = batch.next_window(), batch.next_reading()
        self.moves += batch.take_moves()
        self.pages = {at: page for at, page in self.pages.items() if self.limits.group_of(at) in batch.holding.groups}
        self.states = {slot: state for slot, state in self.states.items() if slot in batch.holding.slots}
        assert window or reading or self.moves or not batch, "it stands still"
        assert sum(len(run.tokens) for run in window.values()) <= self.limits.rows
        if reading:
            self.read_layer(*reading)
        for sequence, run in window.items():
            assert len(run.pages) * PAGE >= run.end >= run.position + len(run.tokens)
            self.read(sequence, run, len(run.tokens))
            if fails:
                self.states[run.slot], sequence.is_sound = None, False
            else:
                sequence.commit(Outcome(run, [], self.random.integers(4, size=run.sampled).tolist()))
            if fails or len(sequence.tokens) == self.live[sequence]:
                self.remove(sequence)

    def drain(self):
        while self.batch or self.moves:
            self.step()

    def ask(self, prompt, reply=1):
        """Returns the tokens that were not read again, and the conversation so far."""
        sequence = self.add(prompt, reply)
        self.drain()
        return self.began[sequence], sequence.tokens

    def check_for_leaks(self):
        store = self.batch.store
        checkpoints = [one for own in store.conversations for one in own.checkpoints]
        pages = Counter(page for one in checkpoints for page in one.pages)
        blocks = [page.block for page in pages] + [block for one in checkpoints for block in one.state]
        assert sorted(blocks + store._free) == list(range(store.limits.blocks))
        assert all((page.keepers, page.users) == (count, 0) for page, count in pages.items())
        assert self.batch.used_pages == 0 and not self.batch.running
        assert len(store.conversations) <= store.limits.conversations
        assert all(len(own.checkpoints) <= store.limits.checkpoints for own in store.conversations)


def machine(blocks=200, state_blocks=3, checkpoints=6, conversations=32, context=4096, pass_rows=0, seed=0):
    limits = Limits(rows=16, slots=3, context=context, kv="int8", drafts=3, pass_rows=pass_rows)
    return Machine(limits, StoreLimits(blocks, state_blocks, checkpoints, conversations), seed)


def turn(seed, length):
    return [TURN, *np.random.default_rng(seed).integers(8, size=length - 1).tolist()]


HEADER = turn(0, 4)


@given(
    st.integers(0, 1 << 30),
    st.sampled_from([0, 6, 15, 40, 300]),
    st.sampled_from([0, 2]),
    st.sampled_from([(1, 1), (2, 3), (6, 32)]),
    st.sampled_from([0, 90, 1000]),
)
@settings(deadline=None, max_examples=120)
def test_arrivals_edits_cancellations_and_evictions_mix_nothing_up_and_leak_nothing(seed, blocks, state, counts, rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduling, "_INTERVAL", 200)
        patch.setattr("strata.program.program._PAGES_AT_ONCE", 2)
        device, sequences = machine(blocks, state, *counts, context=600, pass_rows=rows, seed=seed), []
        random = device.random
        for n in range(200):
            if random.random() < 0.1:
                earlier = sequences[random.integers(len(sequences))].tokens if sequences else []
                kept = earlier[: random.choice([0, len(earlier), len(earlier), random.integers(600)])]
                prompt = (kept + turn(n, random.integers(1, 200)) + HEADER)[:590]
                sequences.append(device.add(prompt, random.integers(1, min(601 - len(prompt), 90))))
            if device.live and random.random() < 0.03:
                device.remove(list(device.live)[random.integers(len(device.live))])
            device.step(fails=random.random() < 0.01)
        device.drain()
        assert not device.live
        device.check_for_leaks()


@pytest.mark.parametrize("pass_rows", [0, 1000], ids=["by windows", "by passes"])
def test_a_change_resumes_from_the_last_checkpoint_before_it(pass_rows):
    device, system, first, second = machine(pass_rows=pass_rows), turn(1, 300), turn(2, 100), turn(3, 100)
    reused, so_far = device.ask(system + first + HEADER, 40)
    assert reused == 0
    assert device.ask(so_far + second + HEADER, 40)[0] == len(so_far) - 1, "a follow-up"
    assert device.ask(so_far + second + HEADER, 40)[0] >= len(so_far) + len(second), "a retry"
    assert device.ask(so_far + turn(4, 100) + HEADER)[0] == len(so_far) - 1, "an edit"
    assert device.ask(system + first + HEADER + turn(5, 30)[1:] + second + HEADER)[0] >= 400, "a rewritten reply"
    assert 300 <= device.ask(system + turn(6, 100) + HEADER)[0] < 316, "a new chat"


def test_the_last_message_of_a_long_conversation_can_be_edited_again_and_again(monkeypatch):
    monkeypatch.setattr(scheduling, "_INTERVAL", 500)
    device, history = machine(pass_rows=1000), turn(1, 3600)
    reused = [device.ask(history + turn(2 + n, 60) + HEADER, 40)[0] for n in range(3)]
    assert min(reused[1:]) >= len(history)


def test_without_recurrent_state_any_prefix_serves():
    device, text = machine(state_blocks=0), turn(1, 500)
    device.ask(text)
    assert device.ask([*text[:333], 8, *text[334:]])[0] == 332


def test_side_chats_never_push_out_the_long_conversation_but_another_long_one_does():
    device = machine(blocks=55, conversations=4)
    so_far = device.ask(turn(1, 2000) + HEADER, 40)[1]
    for n in range(60):
        side = device.ask(turn(10 + n, 100 + 5 * n) + HEADER, 5)[1]
    assert device.ask(side + HEADER)[0] == len(side) - 1
    assert device.ask(so_far + turn(2, 20))[0] == len(so_far) - 1
    other = device.ask(turn(3, 1900) + HEADER, 40)[1]
    assert (device.ask(other + HEADER)[0], device.ask(so_far + HEADER)[0]) == (len(other) - 1, 0)


def test_a_client_that_leaves_keeps_its_finished_passes():
    device, prompt = machine(pass_rows=500), turn(1, 3000)
    sequence = device.add(prompt)
    while sequence.read < 1000 or sequence.is_sound:
        device.step()
    device.remove(sequence)
    assert device.ask(prompt)[0] == 1000


def test_a_short_prompt_does_not_wait_for_a_long_one_s_pass():
    device = machine(context=1 << 15, pass_rows=1 << 15)
    long = device.add(turn(1, 30000))
    device.step()
    short = device.add(turn(2, 300))
    device.step()
    assert (long.read, short.read) == (0, 16)
