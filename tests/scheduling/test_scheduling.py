"""The scheduler's policy: what resumes from where, who goes first, and that nothing is mixed up or lost."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.scheduling.prompt import Prompt
from support.pretend_machine import LAYERS, Machine, turn

HEADER = turn(0, 4)


@given(
    seed=st.integers(0, 1 << 30),
    frames=st.sampled_from([0, 6, 15, 40, 300]),
    state_frames=st.sampled_from([0, 2]),
    counts=st.sampled_from([(1, 1), (2, 3), (6, 32)]),
    pass_rows=st.sampled_from([0, 90, 1000]),
    has_tails=st.booleans(),
)
@settings(deadline=None, max_examples=120)
def test_arrivals_edits_cancellations_and_evictions_mix_nothing_up_and_leak_nothing(
    seed, frames, state_frames, counts, pass_rows, has_tails
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("strata.program.program._PAGES_AT_ONCE", 2)
        machine = Machine(
            frames,
            state_frames,
            *counts,
            context=600,
            pass_rows=pass_rows,
            interval=200,
            seed=seed,
            has_tails=has_tails,
        )
        random = machine.random
        sequences = []
        for step in range(200):
            if random.random() < 0.1:
                earlier = sequences[random.integers(len(sequences))].tokens if sequences else []
                kept = earlier[: random.choice([0, len(earlier), len(earlier), random.integers(600)])]
                prompt = (kept + turn(step, random.integers(1, 200)) + HEADER)[:590]
                sequences.append(machine.add(prompt, reply=random.integers(1, min(601 - len(prompt), 90))))
            live = list(machine.final_lengths)
            if live and random.random() < 0.03:
                machine.remove(live[random.integers(len(live))])
            machine.step(fails=random.random() < 0.01)
        machine.drain()
        assert all(machine.has_ended(sequence) for sequence in sequences)
        machine.check_for_leaks()


@given(st.lists(st.integers(0, 3), max_size=300), st.integers(0, 300), st.lists(st.integers(0, 3), max_size=200))
def test_page_hashes_find_the_common_prefix(tokens, kept, tail):
    other = tokens[:kept] + tail
    pairs = list(zip(tokens, other, strict=False))
    expected = next((index for index, (one, another) in enumerate(pairs) if one != another), len(pairs))
    grown = Prompt.of(tokens).prefix(min(kept, len(tokens))).extended(tail)
    assert grown.page_hashes == Prompt.of(other).page_hashes
    assert Prompt.of(tokens).shared_length(grown) == expected


def test_a_pages_hash_depends_on_the_pages_before_it():
    assert Prompt.of([1] * 64 + [3] * 64).page_hashes[1] != Prompt.of([2] * 64 + [3] * 64).page_hashes[1]


# The prefix cache


@pytest.mark.parametrize("pass_rows", [0, 1000], ids=["by windows", "by passes"])
def test_a_change_resumes_from_the_last_checkpoint_before_it(pass_rows):
    machine = Machine(pass_rows=pass_rows)
    system = turn(1, 300)
    first = turn(2, 100)
    second = turn(3, 200)
    reused, so_far = machine.ask(system + first + HEADER, 40)
    assert reused == 0
    assert machine.ask(so_far + second + HEADER, 40)[0] == len(so_far) - 1, "a follow-up"
    assert machine.ask(so_far + second + HEADER, 40)[0] >= len(so_far) + len(second), "a retry"
    assert machine.ask(so_far + turn(4, 100) + HEADER)[0] == len(so_far) - 1, "an edit"
    assert machine.ask(system + first + HEADER + turn(5, 30)[1:] + second + HEADER)[0] >= 400, "a rewritten reply"
    assert 300 <= machine.ask(system + turn(6, 100) + HEADER)[0] < 316, "a new chat"


def test_the_last_message_of_a_long_conversation_can_be_edited_again_and_again():
    machine = Machine(pass_rows=1000, interval=500)
    history = turn(1, 3600)
    reused = [machine.ask(history + turn(2 + edit, 60) + HEADER, 40)[0] for edit in range(3)]
    assert min(reused[1:]) >= len(history)


def test_without_recurrent_state_any_prefix_serves():
    machine = Machine(state_frames=0)
    text = turn(1, 500)
    machine.ask(text)
    assert machine.ask([*text[:333], 8, *text[334:]])[0] == 332


def test_side_chats_never_push_out_the_long_conversation_but_another_long_one_does():
    machine = Machine(frames=55, conversations=4)
    _, so_far = machine.ask(turn(1, 2000) + HEADER, 40)
    for number in range(60):
        _, side = machine.ask(turn(10 + number, 100 + 5 * number) + HEADER, 5)
    assert machine.ask(side + HEADER)[0] == len(side) - 1
    assert machine.ask(so_far + turn(2, 20))[0] == len(so_far) - 1
    _, other = machine.ask(turn(3, 1900) + HEADER, 40)
    assert machine.ask(other + HEADER)[0] == len(other) - 1
    assert machine.ask(so_far + HEADER)[0] == 0


def test_a_client_that_leaves_keeps_its_finished_passes():
    machine = Machine(pass_rows=500)
    prompt = turn(1, 3000)
    sequence = machine.add(prompt)
    while sequence.read < 1000 or sequence.is_sound:
        machine.step()
    machine.remove(sequence)
    assert machine.ask(prompt)[0] == 1000


def test_where_passes_skip_layers_a_client_that_leaves_keeps_only_the_checkpoints_that_were_due():
    machine = Machine(pass_rows=500, interval=700, has_tails=True)
    prompt = turn(1, 3000)
    sequence = machine.add(prompt)
    while sequence.read < 1000:
        machine.step()
    machine.remove(sequence)
    assert machine.ask(prompt)[0] == 700


# Requests that arrive together


def resume_points(machine, prompts, reply=5):
    """Adds the first prompt, and the others a step later. Returns where each began to be read."""
    sequences = [machine.add(prompts[0], reply)]
    machine.step()
    sequences += [machine.add(prompt, reply) for prompt in prompts[1:]]
    machine.drain()
    machine.check_for_leaks()
    return [machine.resumed_at[sequence] for sequence in sequences]


@pytest.mark.parametrize("state_frames", [0, 3])
@pytest.mark.parametrize("pass_rows", [0, 1000], ids=["by windows", "by passes"])
def test_copies_of_a_prompt_and_chats_with_one_system_prompt_read_it_once(pass_rows, state_frames):
    system = turn(1, 700)
    copies = [system + turn(2, 50) + HEADER] * 5
    first, *others = resume_points(Machine(pass_rows=pass_rows, state_frames=state_frames), copies)
    assert first == 0 and min(others) >= 750
    chats = [system + turn(seed, 50) + HEADER for seed in range(2, 7)]
    first, *others = resume_points(Machine(pass_rows=pass_rows, state_frames=state_frames), chats)
    assert first == 0 and min(others) >= 700


@pytest.mark.parametrize("pass_rows, state_frames", [(0, 0), (0, 3), (1000, 0)])
def test_a_prefix_that_ends_inside_a_message_is_read_once(pass_rows, state_frames):
    questions = [turn(1, 700) + turn(seed, 50)[1:] + HEADER for seed in range(2, 5)]
    first, *others = resume_points(Machine(pass_rows=pass_rows, state_frames=state_frames), questions)
    assert first == 0 and min(others) >= 699


def test_a_follower_never_changes_where_a_pass_is_cut():
    machine = Machine(pass_rows=300)
    leader = machine.add(turn(1, 700) + turn(2, 50)[1:] + HEADER)
    planned = list(leader.checkpoints_due)
    machine.add(turn(1, 700) + turn(3, 50)[1:] + HEADER)
    machine.step()
    assert leader.checkpoints_due == planned


def test_chats_that_began_together_each_keep_their_own_checkpoints():
    machine = Machine()
    chats = [machine.add(turn(1, 300) + turn(seed, 100) + HEADER, 20) for seed in range(2, 5)]
    machine.drain()
    assert [machine.ask(chat.tokens + HEADER)[0] for chat in chats] == [423] * 3


def test_a_follower_goes_on_alone_if_its_leader_leaves():
    machine = Machine(pass_rows=1000)
    leader, *followers = [machine.add(turn(1, 700) + HEADER) for _ in range(3)]
    machine.step()
    machine.remove(leader)
    machine.drain()
    assert [machine.resumed_at[follower] for follower in followers] == [0, 703]


@pytest.mark.parametrize("frames, unshared", [(200, 3000), (0, 10)], ids=["a long pass", "no prefix cache"])
def test_nobody_waits_for_what_does_not_pay(frames, unshared):
    machine = Machine(frames=frames, pass_rows=4000)
    machine.add(turn(1, 200) + turn(2, unshared) + HEADER)
    machine.add(turn(1, 200) + turn(3, 10) + HEADER)
    machine.step()
    assert len(machine.batch.running) == 2


# Who goes first


def test_a_short_prompt_does_not_wait_for_a_long_ones_pass():
    machine = Machine(context=1 << 15, pass_rows=1 << 15)
    long = machine.add(turn(1, 30000))
    machine.step()
    short = machine.add(turn(2, 300))
    assert machine.steps_until_end_of(short) <= LAYERS + 1
    assert long.read == 0


def test_a_pass_gets_a_layer_between_two_that_interrupt_it():
    machine = Machine(frames=0, pass_rows=4096)
    long = machine.add(turn(1, 4000))
    machine.step()
    assert steps_amid_a_stream_of_small_requests(machine, long, prompt_tokens=200, reply=1) <= LAYERS * (LAYERS + 1)


def test_a_short_prompt_does_not_wait_for_a_long_ones_windows():
    machine = Machine()
    machine.add(turn(1, 1200))
    machine.step()
    assert machine.steps_until_end_of(machine.add(turn(2, 40))) <= 4


def test_a_short_pass_goes_before_a_long_prompts_next_pass():
    machine = Machine(frames=0, pass_rows=500)
    long = machine.add(turn(1, 3000))
    machine.step()
    machine.steps_until_end_of(machine.add(turn(2, 200)))
    assert not machine.has_ended(long)
    assert long.read <= 1000


def steps_amid_a_stream_of_small_requests(machine, sequence, prompt_tokens, reply):
    """Keeps three small requests in the engine until `sequence` has ended."""
    small = []
    for steps in range(3000):
        if machine.has_ended(sequence):
            return steps
        small = [one for one in small if not machine.has_ended(one)]
        if len(small) < 3:
            small.append(machine.add(turn(100 + steps, prompt_tokens), reply))
        machine.step()
    raise AssertionError("it starves")


def test_short_prompts_leave_a_long_one_a_share_of_the_rows():
    machine = Machine()
    long = machine.add(turn(1, 1200))
    assert steps_amid_a_stream_of_small_requests(machine, long, prompt_tokens=60, reply=1) <= 1200 / 4


def test_short_passes_do_not_starve_a_long_one():
    machine = Machine(frames=0, pass_rows=500)
    long = machine.add(turn(1, 2000))
    assert steps_amid_a_stream_of_small_requests(machine, long, prompt_tokens=200, reply=1) < 100


def test_a_small_request_passes_a_large_one_that_does_not_fit():
    machine = Machine(context=1024)
    running = machine.add(turn(1, 500), reply=300)
    machine.step()
    large = machine.add(turn(2, 900))
    small = machine.add(turn(3, 20), reply=4)
    assert machine.steps_until_end_of(small) < 10
    assert not machine.has_ended(running)
    assert large.read == 0


def test_small_requests_do_not_starve_a_large_one_that_needs_every_page():
    machine = Machine(context=1024)
    machine.add(turn(1, 500), reply=50)
    machine.step()
    large = machine.add(turn(2, 1020))
    assert steps_amid_a_stream_of_small_requests(machine, large, prompt_tokens=150, reply=37) < 500
