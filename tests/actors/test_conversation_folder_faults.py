"""Whatever happens to the conversation folder costs a reread, and never a token."""

import contextlib
import errno
import functools
import itertools
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
import trio

import strata
from strata.actors import disk_tier
from strata.runtime.frame_lease import FrameLease
from support.conversations import OPENING, SEEDED, ask, bytes_in, files_in, follow_up_to, turn, with_folder
from support.serving import serving

STORED = len(OPENING) + 2


@pytest.fixture(scope="module")
def written(models, tmp_path_factory):
    """Has a folder with one turn, the prompt of the next, and the reply of an engine without a folder."""
    folder = tmp_path_factory.mktemp("written")

    async def converse():
        async with with_folder(models["qwen4exp"], folder) as engine:
            follow_up = await follow_up_to(engine, OPENING)
        async with with_folder(models["qwen4exp"], "off") as engine:
            return folder, follow_up, (await ask(engine, follow_up)).tokens

    return trio.run(converse)


async def cached_after_a_restart(models, folder, written):
    """Checks the reply to the follow-up, and returns how much of its prompt was not read."""
    _, follow_up, expected = written
    async with with_folder(models["qwen4exp"], folder) as engine:
        reply = await ask(engine, follow_up)
    assert reply.tokens == expected
    return reply.finish.cached_tokens


@contextlib.contextmanager
def failing(folder, modes, n, *, stays=False):
    """Makes the nth opening of a file in the folder with one of these modes fail. Yields a list of the failures.

    A write leaves some bytes, as on a full disk. With `stays`, all later openings fail too.
    """
    real_open = Path.open
    calls = itertools.count()
    failures = []

    def open_or_fail(path, mode="r", *arguments, **named):
        if folder in path.parents and mode in modes and (next(calls) == n or (stays and failures)):
            failures.append(path)
            if mode == "xb":
                with real_open(path, mode) as file:
                    file.write(b"half")
            raise OSError(errno.EIO, "Input/output error") if mode == "rb" else OSError(errno.ENOSPC, "No space left")
        return real_open(path, mode, *arguments, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_or_fail)
        yield failures


@pytest.fixture
def calls_to_fail(is_exhaustive):
    return itertools.count(step=1 if is_exhaustive else 5)


@pytest.mark.slow
@pytest.mark.parametrize("stays", [False, True], ids=["once", "for good"])
async def test_the_nth_write_fails(models, tmp_path, written, caplog, stays, calls_to_fail):
    for n in calls_to_fail:
        folder = tmp_path / str(n)
        caplog.clear()
        with failing(folder, {"xb", "ab"}, n, stays=stays) as failures:
            async with with_folder(models["qwen4exp"], folder) as engine:
                assert await follow_up_to(engine, OPENING) == written[1]
        if not failures:
            break
        assert "was not written" in caplog.text
        assert bool(files_in(folder, "blocks")) == bool(files_in(folder, "checkpoints")), "no block is left over"
        assert await cached_after_a_restart(models, folder, written) < STORED
        assert await cached_after_a_restart(models, folder, written) > STORED, "the folder is in use again"
    assert n > 5


@pytest.mark.slow
async def test_the_nth_read_fails(models, tmp_path, written, calls_to_fail):
    outcomes = set()
    for n in calls_to_fail:
        folder = shutil.copytree(written[0], tmp_path / str(n))
        with failing(folder, {"rb"}, n) as failures:
            outcomes.add(await cached_after_a_restart(models, folder, written))
        if not failures:
            break
        assert await cached_after_a_restart(models, folder, written) >= STORED
    assert n > 5 and outcomes == {0, STORED}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "a flipped bit": flip_a_bit,
    "empty": lambda path: path.write_bytes(b""),
    "gone": Path.unlink,
}


@pytest.mark.parametrize(
    "damage", ["a flipped bit", *(pytest.param(name, marks=pytest.mark.slow) for name in ("empty", "gone"))]
)
@pytest.mark.parametrize("kind", ["blocks", "checkpoints"])
async def test_damaged_files_are_reread_and_replaced(models, tmp_path, written, kind, damage):
    folder = shutil.copytree(written[0], tmp_path / "copy")
    for path in files_in(folder, kind):
        DAMAGES[damage](path)
    assert await cached_after_a_restart(models, folder, written) == 0
    assert await cached_after_a_restart(models, folder, written) > STORED


@pytest.mark.slow
async def test_a_stored_nan_fails_one_request_and_no_later_start(models, tmp_path, written, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FrameLease, "read", lambda lease, frame: b"\xff" * lease.size_of(frame))
        async with with_folder(models["qwen4exp"], tmp_path) as engine:
            await ask(engine, OPENING)
    async with with_folder(models["qwen4exp"], tmp_path) as engine:
        with pytest.raises(strata.EngineError, match="not finite"):
            await ask(engine, written[1])
    assert await cached_after_a_restart(models, tmp_path, written) == 0


@pytest.mark.slow
async def test_a_drive_that_hangs_holds_up_one_request_for_a_while(models, tmp_path, written, monkeypatch, caplog):
    folder = shutil.copytree(written[0], tmp_path / "copy")
    released = threading.Event()
    read_bytes = Path.read_bytes

    def read_late(path):
        if path.parent.name == "blocks":
            released.wait(60)
        return read_bytes(path)

    monkeypatch.setattr(disk_tier, "STALL_S", 0.2)
    monkeypatch.setattr(Path, "read_bytes", read_late)
    try:
        with trio.fail_after(30):
            assert await cached_after_a_restart(models, folder, written) == 0
    finally:
        released.set()
    assert "has stalled" in caplog.text


@pytest.mark.slow
async def test_two_engines_that_crowd_one_small_folder_give_the_replies_of_none(models, tmp_path):
    async def chat(engines, seed, replies):
        prompt = turn(seed, 200)
        for number in range(4):
            prompt = await follow_up_to(engines[(seed + number) % len(engines)], prompt, number)
        replies[seed] = prompt

    async def chats(*engines):
        replies = {}
        async with trio.open_nursery() as nursery:
            for seed in range(8):
                nursery.start_soon(chat, engines, seed, replies)
        return replies

    async with with_folder(models["qwen4exp"], "off", prompt_cache=0) as engine:
        expected = await chats(engine)
    crowded = functools.partial(with_folder, models["qwen4exp"], tmp_path, conversation_dir_mib=1)
    async with crowded(conversation_cache_slots=2) as one, crowded(conversation_cache_mib=1) as other:
        assert await chats(one, other) == expected
    assert 0 < bytes_in(tmp_path) <= 1 << 20


STUCK_IN_A_WRITE = """
import itertools, pathlib, sys, time
from strata.api.cli.main import main

stuck_at = int(sys.argv.pop(1))
writes = itertools.count()
real_open = pathlib.Path.open

def open_and_stick(path, mode="r", *arguments, **named):
    file = real_open(path, mode, *arguments, **named)
    if mode == "xb" and "strata-v1" in path.parts and next(writes) == stuck_at:
        file.write(b"half")
        file.flush()
        print("writing", flush=True)
        time.sleep(600)
    return file

pathlib.Path.open = open_and_stick
sys.exit(main())
"""


def complete(url, prompt):
    body = {"prompt": prompt, "max_tokens": 3, **SEEDED}
    return httpx.post(url + "/v1/completions", json=body, timeout=60).raise_for_status().json()


@pytest.mark.slow
@pytest.mark.parametrize("which", ["the first block", "a later block", "the last manifest"])
def test_a_server_that_is_killed_in_a_write_leaves_a_folder_that_works(models, tmp_path, written, which):
    writes = len(files_in(written[0], "blocks")) + len(files_in(written[0], "checkpoints"))
    stuck_at = {"the first block": 0, "a later block": 2, "the last manifest": writes - 1}[which]
    options = ["-m", models["qwen4exp"], "--conversation-dir", tmp_path, "--spec=0", "--device=cpu", "--port=0"]
    command = [sys.executable, "-c", STUCK_IN_A_WRITE, str(stuck_at), "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if "ready in" in line)
            complete(ready.split()[-1], OPENING)
            assert server.stdout.readline() == "writing\n"
        finally:
            server.kill()
    assert list(tmp_path.rglob("*.part"))
    assert trio.run(cached_after_a_restart, models, tmp_path, written) < STORED
    assert trio.run(cached_after_a_restart, models, tmp_path, written) > STORED
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.slow
def test_a_server_that_is_asked_to_stop_stores_the_reply_that_it_cuts(models, tmp_path):
    options = ["-m", models["qwen4exp"], "--conversation-dir", tmp_path]
    body = {"prompt": OPENING, "stream": True, "ignore_eos": True}
    with contextlib.ExitStack() as streams, serving(*options) as url:
        reply = streams.enter_context(httpx.stream("POST", url + "/v1/completions", json=body, timeout=60))
        lines = reply.iter_lines()
        next(line for line in lines if "choices" in line)
    with serving(*options) as url:
        assert complete(url, OPENING)["timings"]["cache_n"] >= len(OPENING) - 3
