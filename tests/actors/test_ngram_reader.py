"""N-gram rows are read from a request's arrival on, and a slow drive holds up no stream and changes no bit."""

import math
import threading

import numpy as np
import pytest
import trio

from strata.actors import prefill
from strata.actors.passes import Prefiller
from strata.kernels.ops.engram import CarryTableRows
from strata.kernels.ops.ngram_table import NgramTable
from strata.planning import passes
from strata.scheduling import batch, ngram_queue
from strata.scheduling.ngram_queue import NgramQueue, PromptRows
from support.engines import open_engine
from support.expected import DEEPSEEK, SEEDED

SETTINGS = {"kv": "fp16", "max_context": 256, "spec": 0, "expert_cache": 10}
PROMPT = np.random.default_rng(0).integers(256, size=59).tolist()


class Drive:
    """Lets the reader have the rows before `open_until`, and notes which positions it has asked for."""

    def __init__(self):
        self.asked = []
        self._open_until = math.inf
        self._changed = threading.Condition()

    def open_until(self, position):
        with self._changed:
            self._open_until = position
            self._changed.notify_all()

    def pass_through(self, positions):
        self.asked += positions
        with self._changed:
            self._changed.wait_for(lambda: positions.stop <= self._open_until)


@pytest.fixture
def drive(monkeypatch):
    """With it, PROMPT is a pass of chunks of 20, 19 and 19 rows, and is read in batches of 7 tokens."""
    drive = Drive()
    read = NgramTable.read

    def read_when_allowed(table, tokens, positions):
        drive.pass_through(positions)
        return read(table, tokens, positions)

    monkeypatch.setattr(NgramTable, "read", read_when_allowed)
    monkeypatch.setattr(ngram_queue, "_LEAST_BATCH_TOKENS", 7)
    monkeypatch.setattr(ngram_queue, "_MOST_BATCH_TOKENS", 7)
    monkeypatch.setattr(passes, "MOST_CHUNK_ROWS", 22)
    monkeypatch.setattr(batch, "_MOST_WINDOWED_TOKENS", 4)
    yield drive
    drive.open_until(math.inf)


async def test_a_pass_goes_ahead_with_the_chunks_that_have_arrived_and_no_bit_changes(models, cuda, drive, monkeypatch):
    run_layer = Prefiller.run_layer

    async def open_the_drive_after_a_pass(*arguments):
        completed = await run_layer(*arguments)
        if completed:
            drive.open_until(math.inf)
        return completed

    monkeypatch.setattr(Prefiller, "run_layer", open_the_drive_after_a_pass)
    async with open_engine(models["qwen4exp"], cuda, prompt_cache=0, **SETTINGS) as engine:
        monkeypatch.setattr(prefill, "_UNHIDDEN_FETCH_SHARE", 1e12)
        at_once = await engine.complete(PROMPT, max_tokens=2, **SEEDED)
        monkeypatch.setattr(prefill, "_UNHIDDEN_FETCH_SHARE", 0)
        drive.open_until(30)
        in_turns = await engine.complete(PROMPT, max_tokens=2, **SEEDED)
    assert at_once.finish.prompt_passes == ("58 rows in 3 chunks, by layer (the whole prompt)",)
    assert in_turns.finish.prompt_passes[0] == "20 rows (the drive is still reading the later n-gram rows)"
    assert in_turns.tokens == at_once.tokens
    for asked in (drive.asked[:58], drive.asked[58:]):  # Two batches may reach the drive in either order.
        assert sorted(asked) == list(range(58)), "each row is read once for each request"


@pytest.mark.slow
async def test_carried_values_stay_in_place_when_a_pass_loses_its_longest_chunk(cuda, drive, monkeypatch):
    """They lie behind the working buffers, which a pass that resumes lays out anew for its longest chunk."""
    places = {}  # by the longest chunk's rows
    run_layer = prefill.StagePrefiller.run_layer

    async def resume_and_note_the_place(stage, current):
        stage.launcher.make_room(current.plan)
        carry = next(step for step in stage.launcher._arguments.of if isinstance(step, CarryTableRows))
        places[current.plan.chunk_rows] = stage.launcher._arguments.of[carry].stored
        if len(places) == 2:
            request.cancel()
        await run_layer(stage, current)

    monkeypatch.setattr(prefill.StagePrefiller, "run_layer", resume_and_note_the_place)
    monkeypatch.setattr(prefill, "_UNHIDDEN_FETCH_SHARE", 0)
    monkeypatch.setattr(passes, "_chunks", lambda rooms, unread, most_rows: (7, unread - 7))
    async with open_engine(DEEPSEEK, cuda, prompt_cache=0, **SETTINGS | {"max_context": 512}) as engine:
        drive.open_until(7)
        with trio.CancelScope() as request:
            await engine.complete([5] * 308, max_tokens=1)
        drive.open_until(math.inf)
    assert places[7] == places[300]


async def test_a_stream_goes_on_while_a_pass_waits_for_the_drive(models, cuda, drive):
    async with open_engine(models["qwen4exp"], cuda, **SETTINGS) as engine:
        drive.open_until(0)
        async with engine.stream_completion(PROMPT[:20], max_tokens=1) as waiting:
            reply = await engine.complete([5], max_tokens=4, **SEEDED)
            drive.open_until(math.inf)
            *_, finish = [event async for event in waiting]
    assert len(reply.tokens) == 4
    assert finish.prompt_passes


async def test_a_queued_request_s_rows_are_read_before_it_has_a_slot(models, cuda, drive):
    async with (
        open_engine(models["qwen4exp"], cuda, parallel=1, **SETTINGS) as engine,
        engine.stream_completion([5], max_tokens=200, **SEEDED) as running,
    ):
        await anext(running)
        async with engine.stream_completion(PROMPT, max_tokens=1):
            while len(drive.asked) < 58:
                await trio.sleep(0.01)
            assert (await engine.statistics()).scheduler.waiting == 1


async def test_the_drive_is_asked_for_a_second_batch_before_the_first_has_ended(models, cuda, drive):
    async with open_engine(models["qwen4exp"], cuda, **SETTINGS) as engine:
        drive.open_until(0)
        async with engine.stream_completion(PROMPT, max_tokens=1):
            with trio.move_on_after(5):
                while len(drive.asked) < 14:
                    await trio.sleep(0.01)
            asked = sorted(drive.asked)
            drive.open_until(math.inf)
    assert asked == list(range(14))


def test_batches_that_share_the_drive_count_together_towards_its_speed():
    prompt = PromptRows(np.zeros(1000), first=0)
    for ordered in [prompt.order_batch(), prompt.order_batch()]:
        prompt.add(ordered, np.zeros((len(ordered.positions), 1)), seconds=2)
    assert prompt.arrived_until == 512
    assert prompt.tokens_per_s == 256


def test_rows_behind_a_failed_batch_do_not_take_its_place():
    prompt = PromptRows(np.zeros(1000), first=0)
    failed, following = prompt.order_batch(), prompt.order_batch()
    prompt.add(failed, None, seconds=1)
    prompt.add(following, np.zeros((256, 1)), seconds=1)
    assert prompt.progress.has_failed
    assert prompt.arrived_until == 0
    assert not prompt.next_batch


def read_next(queue):
    """Reads a batch, whose rows hold their positions. Returns the prompt's first token, or None if nothing is due."""
    if prompt := queue.next_prompt():
        ordered = prompt.order_batch()
        prompt.add(ordered, np.array(ordered.positions)[:, None], seconds=1)
        return prompt.tokens[0]
    return None


def test_the_awaited_prompt_comes_first_and_the_others_within_a_bound(monkeypatch):
    monkeypatch.setattr(ngram_queue, "_MOST_HELD_TOKENS", 600)
    queue = NgramQueue()
    for request_id in range(3):
        queue.expect(request_id, np.full(1000 if request_id else 257, request_id), first=0)
    assert [read_next(queue) for _ in range(4)] == [0, 1, 1, None]
    awaited = queue.await_from(2, np.full(1000, 2), first=0)
    assert [read_next(queue) for _ in range(4)] == [2, 2, 2, None]
    assert np.concatenate(awaited.take_until(300), axis=None).tolist() == list(range(300))
    assert [read_next(queue) for _ in range(2)] == [2, None]
    queue.forget(2)
    queue.forget(0)
    assert read_next(queue) == 1


@pytest.mark.parametrize(
    "first, length, arrived_until",
    [(200, 1000, 356), (50, 1000, 50), (500, 1000, 500), (100, 1200, 100)],
    ids=["among the rows", "before them", "past them", "with more tokens"],
)
def test_a_pass_may_begin_elsewhere_than_expected(first, length, arrived_until):
    queue = NgramQueue()
    queue.expect(0, np.zeros(1000), first=100)
    read_next(queue)
    prompt = queue.await_from(0, np.zeros(length), first)
    assert prompt.arrived_until == arrived_until
    read_next(queue)
    assert np.concatenate(prompt.take_until(first + 200), axis=None).tolist() == list(range(first, first + 200))
