"""Conversations on disk: what is written and when, what comes back, and whose files are taken."""

import os
import shutil
import stat
import sys
import time
import zipfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import trio

import strata
from strata.kernels.sizes import MIB
from strata.kernels.system.whole_file import write_whole
from strata.runtime import conversation_folder
from support import tiny_models
from support.conversations import HEADER, OPENING, SMALL, ask, bytes_in, files_in, follow_up_to, turn, with_folder
from support.engines import open_engine

STORED = len(OPENING) + 2  # The reply's last token was never read.
SAMPLES = Path(__file__).parents[1] / "data/conversations-v1.zip"
SAMPLE_TIME_NS = 1_700_000_000 * 10**9


def client_of(engine):
    return httpx.AsyncClient(transport=httpx.ASGITransport(strata.make_app(engine)), base_url="http://localhost")


@pytest.mark.slow_on_emulator
@pytest.mark.parametrize("architecture", ["granitemoe", "qwen4exp"])
async def test_after_a_restart_the_reply_is_that_of_an_engine_that_never_stopped(
    models, tmp_path, architecture, device
):
    async with with_folder(models[architecture], "off", device) as engine:
        expected = await ask(engine, await follow_up_to(engine, OPENING))
    async with with_folder(models[architecture], tmp_path, device) as engine:
        follow_up = await follow_up_to(engine, OPENING)
    async with with_folder(models[architecture], tmp_path, device, max_context=256, parallel=1) as engine:
        reply = await ask(engine, follow_up)
    assert reply.tokens == expected.tokens
    assert reply.finish.cached_tokens == expected.finish.cached_tokens == STORED


@pytest.mark.slow
async def test_a_draft_layer_s_kv_comes_back_and_is_not_for_an_engine_without_one(tmp_path):
    model = tiny_models.write_with_draft_layer(tmp_path, "qwen4exp")
    async with with_folder(model, tmp_path, spec=4) as engine:
        follow_up = await follow_up_to(engine, OPENING)
    async with with_folder(model, tmp_path, spec=4, lazy_load=True) as engine:
        resumed = await ask(engine, follow_up)
    async with with_folder(model, tmp_path, mtp="off") as engine:
        cold = await ask(engine, follow_up)
    assert resumed.tokens == cold.tokens
    assert (resumed.finish.cached_tokens, cold.finish.cached_tokens) == (STORED, 0)


async def test_a_second_engine_finds_a_turn_while_the_first_runs_and_the_pages_are_there_once(models, tmp_path):
    async with with_folder(models["granitemoe"], tmp_path) as one, with_folder(models["granitemoe"], tmp_path) as other:
        follow_up = await follow_up_to(one, OPENING)
        with trio.fail_after(20):
            while not files_in(tmp_path, "checkpoints"):
                await trio.sleep(0.01)
        assert (await ask(other, follow_up)).finish.cached_tokens == STORED
        assert (await ask(other, OPENING[:129] + turn(3, 9) + HEADER)).finish.cached_tokens == 128
    assert len(files_in(tmp_path, "checkpoints")) == 2, "the first turn is superseded"
    assert len(files_in(tmp_path, "blocks")) == 4, "two shared pages, and an unfinished one each"


@pytest.mark.parametrize("limit", ["conversation_cache_slots", "conversation_cache_mib"])
@pytest.mark.slow
async def test_conversations_that_ram_gives_up_come_back(models, tmp_path, limit, monkeypatch):
    def write_slowly(path, data):
        time.sleep(0.01)
        write_whole(path, data)

    if limit == "conversation_cache_mib":  # The next conversation needs the frames of the one that is being written.
        monkeypatch.setattr(conversation_folder, "write_whole", write_slowly)
    async with with_folder(models["qwen4exp"], tmp_path, **{limit: 1}) as engine:
        follow_ups = [await follow_up_to(engine, turn(seed, 130) + HEADER) for seed in range(3)]
        assert (await engine.statistics()).scheduler.conversations < 3
        assert [(await ask(engine, prompt)).finish.cached_tokens for prompt in follow_ups] == [STORED] * 3


@pytest.mark.slow
async def test_a_long_chat_keeps_few_checkpoints_and_its_system_prompt(models, tmp_path):
    system = turn(1, 100)
    prompt = system + turn(2, 20) + HEADER
    async with with_folder(models["qwen4exp"], tmp_path, prompt_cache=4) as engine:
        for seed in range(10):
            prompt = await follow_up_to(engine, prompt, seed)
    assert len(files_in(tmp_path, "checkpoints")) <= 4 + 2
    async with with_folder(models["qwen4exp"], tmp_path) as engine:
        assert (await ask(engine, system + turn(50, 9) + HEADER)).finish.cached_tokens == len(system)


@pytest.mark.slow
async def test_the_cap_holds_and_the_oldest_conversation_goes_first(models, tmp_path):
    prompts = [turn(seed, 400) + HEADER for seed in range(12)]
    async with with_folder(models["granitemoe"], tmp_path, conversation_dir_mib=1, kv="fp16") as engine:
        for prompt in prompts:
            await ask(engine, prompt, max_tokens=1)
            await engine.unload()  # This waits for the write.
            assert bytes_in(tmp_path) <= MIB
    assert bytes_in(tmp_path) > MIB / 2
    async with with_folder(models["granitemoe"], tmp_path, kv="fp16") as engine:
        assert (await ask(engine, prompts[-1])).finish.cached_tokens == 402
        assert (await ask(engine, prompts[0])).finish.cached_tokens == 0


@pytest.mark.parametrize("change", ["kv", "one weight", "all weights at the same time"])
@pytest.mark.slow
async def test_another_models_files_are_not_taken(models, tmp_path, change):
    model = shutil.copy(models["granitemoe"], tmp_path / "m.gguf")
    written = model.stat()
    async with with_folder(model, tmp_path) as engine:
        await ask(engine, OPENING)
    if change == "one weight":
        model.write_bytes(model.read_bytes()[:-2] + bytes(2))
        os.utime(model, ns=(0, written.st_mtime_ns + 10**9))
    elif change != "kv":
        tiny_models.write(model, "granitemoe", change=lambda all: {name: -values for name, values in all.items()})
        os.utime(model, ns=(0, written.st_mtime_ns))
    async with with_folder(model, tmp_path, kv="fp16" if change == "kv" else "int8") as engine:
        assert (await ask(engine, OPENING)).finish.cached_tokens == 0
    assert len(files_in(tmp_path, "checkpoints")) == 2, "each keeps its own"


@pytest.mark.skipif(sys.platform == "win32", reason="the folder has an access list there, and no mode")
async def test_the_folder_is_off_by_default_and_private_even_after_it_was_deleted(models, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    async with open_engine(models["granitemoe"], **SMALL) as engine:
        await ask(engine, OPENING)
    assert not list(tmp_path.iterdir())
    tmp_path.chmod(0o755)
    async with with_folder(models["granitemoe"], tmp_path) as engine:
        shutil.rmtree(tmp_path / "strata-v1")
        await ask(engine, OPENING)
    assert files_in(tmp_path, "checkpoints")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, tmp_path / "strata-v1")] == [0o755, 0o700]


async def test_a_folder_that_cannot_be_made_stops_the_start(models, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(strata.SetupError, match=r"--conversation-dir .* cannot be used"):
        async with with_folder(models["granitemoe"], tmp_path / "file"):
            pass


# Saved slots


async def test_a_saved_slot_outlasts_its_checkpoints_and_a_restart(models, tmp_path):
    body = {"filename": "my chat.bin"}
    async with with_folder(models["qwen4exp"], tmp_path) as engine:
        follow_up = await follow_up_to(engine, OPENING)
        saved = (await client_of(engine).post("/slots/0?action=save", json=body)).json()
        expected = await ask(engine, follow_up)
    assert (saved["id_slot"], saved["filename"], saved["n_saved"]) == (0, "my chat.bin", STORED)
    shutil.rmtree(tmp_path / "strata-v1/checkpoints")
    async with with_folder(models["qwen4exp"], tmp_path) as engine:
        await ask(engine, turn(9, 70))
        await engine.unload()  # Its write has removed all blocks that nothing names.
        restored = (await client_of(engine).post("/slots/1?action=restore", json=body)).json()
        reply = await ask(engine, follow_up)
    assert (restored["n_restored"], restored["n_read"]) == (STORED, saved["n_written"])
    assert (reply.tokens, reply.finish.cached_tokens) == (expected.tokens, STORED)


async def test_slot_requests_that_cannot_be_served_say_why_and_write_nothing(models, tmp_path):
    folder = tmp_path / "folder"

    async def refusal(route, **body):
        response = await client_of(engine).post(route, **body)
        return response.status_code, response.json()["error"]["message"]

    async with with_folder(models["granitemoe"], folder) as engine:
        await ask(engine, OPENING)
        for name in [
            "../x",
            "a/../../x",
            "a\\b",
            str(tmp_path / "x"),
            "C:x",
            "",
            ".",
            "..",
            "a\0",
            "a\n",
            "é" * 101,
            1,
        ]:
            for action in ("save", "restore"):
                status, message = await refusal(f"/slots/0?action={action}", json={"filename": name})
                assert status == 400 and "without a folder" in message
        for route, words in [
            ("/slots/0?action=restore", "No slot was saved"),
            ("/slots/1?action=save", "no conversation to save"),
            ("/slots/4?action=save", "from 0 to 3"),
            ("/slots/0?action=erase", "save or restore"),
        ]:
            status, message = await refusal(route, json={"filename": "a"})
            assert status == 400 and words in message
        assert (await refusal("/slots/0?action=save", content=b"[]"))[0] == 400
        assert (await refusal("/slots/0?action=save", content=bytes(5000)))[0] == 413
        assert (list(tmp_path.iterdir()), files_in(folder, "slots")) == ([folder], [])
        assert (await client_of(engine).post("/slots/0?action=save", json={"filename": "a"})).is_success
    async with with_folder(models["granitemoe"], folder, kv="fp16") as engine:
        assert "another model" in (await refusal("/slots/0?action=restore", json={"filename": "a"}))[1]
        files_in(folder, "slots")[0].write_bytes(b"short")
        assert "damaged" in (await refusal("/slots/0?action=restore", json={"filename": "a"}))[1]
    async with open_engine(models["granitemoe"], **SMALL) as engine:
        assert (await refusal("/slots/0?action=save", json={"filename": "a"}))[0] == 501


# The stored format


@pytest.mark.slow_on_emulator
async def test_a_folder_of_version_1_still_opens(tmp_path, device):
    """The sample has a model, and the folder that each back end left after it had answered OPENING and saved a slot.

    Never write it again: add another for a new version.
    """
    with zipfile.ZipFile(SAMPLES) as samples:
        samples.extractall(tmp_path)
    model = tmp_path / "m.gguf"
    os.utime(model, ns=(SAMPLE_TIME_NS, SAMPLE_TIME_NS))  # This is part of its identity.
    async with with_folder(model, "off", device) as engine:
        cold = await ask(engine, [*OPENING, 7], max_tokens=1)
    async with with_folder(model, tmp_path, device) as engine:
        assert (await engine.restore_slot("cpu" if device == "cpu" else "gpu")).tokens == STORED
    async with with_folder(model, tmp_path, device) as engine:
        resumed = await ask(engine, [*OPENING, 7], max_tokens=1)
    assert resumed.finish.cached_tokens >= len(OPENING) - 1
    assert resumed.tokens[0].id == cold.tokens[0].id
    assert np.isclose(resumed.tokens[0].logprob, cold.tokens[0].logprob, atol=0.02)
