"""Pictures in a running engine: the prefix cache, the tower's turns, and the memory that it borrows."""

import functools
import io

import pytest
import trio
from PIL import Image

from strata.actors import tower
from strata.api.embedded.worker_link import WorkerLink
from strata.errors import RequestError
from strata.events import Text
from strata.kernels.sizes import KIB
from strata.planning.memory import VRAM_KINDS, bytes_of, tower_bytes
from strata.runtime.tower import TowerRunner
from strata.scheduling import pictures
from strata.text.preparer import Preparer
from support import vision
from support.devices import plan
from support.engines import open_engine
from support.vision import data_url, noise, showing

GREEDY = dict(temperature=0, max_tokens=3, logprobs=0)
LONG_TEXT = "This text is long enough for a checkpoint. " * 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.write_seeing_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def work(monkeypatch):
    """Lists "decode" for each picture that the worker is asked for, and "encode" for each that the tower begins."""
    done = []
    call = WorkerLink.call
    begin = TowerRunner.begin

    async def noted_call(link, function, *arguments):
        if function is Preparer.pixels or Preparer.prove_picture in arguments:
            done.append("decode")
        return await call(link, function, *arguments)

    monkeypatch.setattr(WorkerLink, "call", noted_call)
    monkeypatch.setattr(TowerRunner, "begin", lambda runner, pixels: [done.append("encode"), begin(runner, pixels)])
    return done


def answer(reply):
    return [(token.id, token.logprob) for token in reply.tokens]


async def test_the_prefix_cache_knows_a_picture_by_its_content(model, work, monkeypatch):
    monkeypatch.setattr(pictures, "_MOST_CACHED_BYTES", 0)
    system = {"role": "system", "content": LONG_TEXT}
    first = [system, showing(noise(1), "What is it?")]
    other = [system, showing(noise(2), "What is it?")]
    follow_up = [*first, {"role": "assistant", "content": "Noise."}, showing("And this?", noise(3))]
    async with open_engine(model, prompt_cache=0) as engine:
        fresh = [await engine.chat(messages, **GREEDY) for messages in (first, other, follow_up)]
        assert answer(fresh[0]) != answer(fresh[1])
    async with open_engine(model) as engine:
        await engine.chat(first, **GREEDY)
        reply = await engine.chat(other, **GREEDY)
        assert answer(reply) == answer(fresh[1])
        assert len(LONG_TEXT) - 20 < reply.finish.cached_tokens < reply.finish.prompt_tokens - 64

        work.clear()
        assert answer(await engine.chat(first, **GREEDY)) == answer(fresh[0])
        assert work == []

        reply = await engine.chat(follow_up, **GREEDY)
        assert answer(reply) == answer(fresh[2])
        assert reply.finish.cached_tokens > fresh[0].finish.prompt_tokens - 16
        assert work.count("encode") == 1


async def test_a_picture_after_another_text_is_not_encoded_again(model, work):
    async with open_engine(model) as engine:
        await engine.chat([showing("One", noise(1), noise(1))], **GREEDY)
        assert work.count("encode") == 1
        work.clear()
        reply = await engine.chat([showing("Two", noise(1))], **GREEDY)
    assert (reply.finish.cached_tokens, work) == (0, [])


async def test_the_conversation_folder_knows_a_picture_by_its_content(model, tmp_path, work):
    chats = [[showing(noise(seed), LONG_TEXT)] for seed in (1, 2)]
    async with open_engine(model, conversation_dir=tmp_path) as engine:
        first = await engine.chat(chats[0], **GREEDY)
        await engine.unload()
    async with open_engine(model, conversation_dir=tmp_path) as engine:
        other = await engine.chat(chats[1], **GREEDY)
        work.clear()
        again = await engine.chat(chats[0], **GREEDY)
    assert other.finish.cached_tokens == 0
    assert again.finish.cached_tokens > 64
    assert answer(again) == answer(first) != answer(other)
    assert "encode" not in work


async def test_the_embedded_api_takes_bytes_an_image_or_a_data_url(model):
    file = vision.stored("turned.jpg")
    parts = [
        {"type": "image", "image": file},
        {"type": "image", "image": Image.open(io.BytesIO(file))},
        {"type": "image", "image": data_url(file)},
        {"type": "image_url", "image_url": {"url": data_url(file)}},
    ]
    async with open_engine(model, prompt_cache=0) as engine:
        assert engine.sees_pictures
        chats = [[{"role": "user", "content": [part]}] for part in parts]
        replies = [await engine.chat(chat, **GREEDY) for chat in chats]
        assert await engine.count_tokens(chats[1]) == replies[0].finish.prompt_tokens
        with pytest.raises(RequestError, match="Picture 1 of the request must be a data URL"):
            await engine.chat([showing(5)])
        await engine.unload()
        replies.append(await engine.chat(chats[0], **GREEDY))
    assert all(answer(reply) == answer(replies[0]) for reply in replies)


@pytest.mark.slow_on_emulator
async def test_other_streams_go_on_and_keep_their_replies(model, device, monkeypatch):
    """The plan leaves the tower too little room of its own, so its buffers lie over experts that the stream needs."""

    def too_little_room(program):
        half_of_experts_bytes = program.layers[0].slot_bytes * program.shape.all_experts // 2
        return max(0, tower_bytes(program) - half_of_experts_bytes)

    monkeypatch.setattr(tower, "_TURN_S", 0)
    monkeypatch.setattr("strata.actors.scheduler._WINDOWS_SHARE", 1e-9)
    monkeypatch.setattr("strata.planning.memory.tower_bytes", too_little_room)
    events = []
    streamed = []
    has_begun = trio.Event()
    is_accepted = trio.Event()
    run_turn = tower.PictureEncoder.run_turn
    chats = [[showing(noise(seed))] for seed in (1, 2)]
    options = dict(temperature=0, max_tokens=24, ignore_eos=True)

    async def turn_after_the_stream_is_accepted(encoder, *arguments):
        has_begun.set()
        await is_accepted.wait()
        events.append("turn")
        return await run_turn(encoder, *arguments)

    async def stream():
        await has_begun.wait()
        async with engine.stream_completion([5, 6, 7], **options) as reply:
            is_accepted.set()
            async for event in reply:
                if isinstance(event, Text):
                    events.append("token")
                    streamed.append(event.token.id)

    async with open_engine(model, device, max_context=512, kv="fp16", prefill=0, image_max_tokens=64) as engine:
        alone = await engine.complete([5, 6, 7], **options)
        monkeypatch.setattr(tower.PictureEncoder, "run_turn", turn_after_the_stream_is_accepted)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream)
            for chat in chats:
                nursery.start_soon(functools.partial(engine.chat, chat, **GREEDY))
    assert streamed == [token.id for token in alone.tokens]
    assert "turn" in events[events.index("token") :]


@pytest.mark.slow_on_emulator
async def test_a_request_that_leaves_inside_the_tower_harms_no_other(model, device, monkeypatch):
    monkeypatch.setattr(tower, "_TURN_S", 0)
    leaving = trio.CancelScope()
    start = TowerRunner.start
    expected = vision.oracle("qwen35moe")["greedy"][:3].tolist()
    monkeypatch.setattr(TowerRunner, "start", lambda runner, stage: [leaving.cancel(), start(runner, stage)])
    async with open_engine(model, device, max_context=256, kv="fp16", expert_cache=8) as engine:
        with leaving:
            await engine.chat([showing(noise(1), noise(2))], **GREEDY)
        assert leaving.cancelled_caught
        reply = await engine.chat(vision.oracle_messages("qwen35moe"), **GREEDY)
    assert [token.id for token in reply.tokens] == expected


def test_the_tower_has_no_vram_of_its_own(model):
    programs = [plan(model, "emulator", mmproj=mmproj).program for mmproj in ("auto", "off")]
    assert tower_bytes(programs[0]) > 1000 * KIB
    assert bytes_of(programs[0], *VRAM_KINDS) - bytes_of(programs[1], *VRAM_KINDS) < 100 * KIB  # the slots' Pictures
