"""The process that prepares requests: its limits, its restarts, and what it knows of the model."""

import asyncio
import json
import os
import shutil
import signal
import time

import attrs
import pytest
import trio

import strata
from strata.api.embedded.worker import Setup
from strata.api.embedded.worker_link import WorkerLink
from strata.files.shards import open_model
from strata.kernels import system
from support import scripted
from support.expected import HELLO
from support.processes import IS_WINE, child_pids, linux_only

CPU = {"device": "cpu", "pool_workers": 1}


async def kill(pid):
    os.kill(pid, signal.SIGTERM)  # The worker does not catch it, and on Windows nothing can.
    await trio.sleep(0.2)


async def test_a_template_that_runs_away_fails_its_request_and_stalls_nobody(tmp_path):
    template = "{% if large %}{{ ('x' * large) | length }}{% endif %}" + scripted.SLOW
    others = child_pids()
    ended = []

    async def decode():
        await trio.sleep(0.3)
        await engine.complete([1], max_tokens=50, ignore_eos=True)
        ended.append("decoding")

    async with strata.open_engine(scripted.write_model(tmp_path, template), **CPU) as engine:
        if not IS_WINE:  # It accepts a job's memory limit, and ignores it.
            with pytest.raises(strata.RequestError, match="MemoryError"):
                await engine.chat(HELLO, chat_template_kwargs={"large": 3 << 30})
        await engine.count_tokens(HELLO)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(decode)
            with pytest.raises(strata.RequestError, match="more than 5 s"):
                await engine.chat(HELLO, chat_template_kwargs={"slow": True})
            assert ended == ["decoding"]
        assert await engine.count_tokens(HELLO) == 1
        with trio.move_on_after(0.2):
            await engine.chat(HELLO, chat_template_kwargs={"slow": True})
        leaving = time.monotonic()
    assert child_pids() == others and time.monotonic() - leaving < 2


def prepare_with_little_time_left(preparer, property_count):
    """This job gives a request with a schema of that many properties, and leaves itself little of its time limit."""
    schema = {"type": "object", "properties": {f"k{n}": {"type": "integer"} for n in range(property_count)}}
    prepared = preparer.completion([1], {}, score_prompt=False)
    prepared = attrs.evolve(prepared, grammar=f"start: %json {json.dumps(schema)}")
    system.end_after_cpu_time(0.2)
    return prepared


def cpu_time_left(preparer):
    return signal.getitimer(signal.ITIMER_PROF)[0]


@linux_only("a POSIX timer")
async def test_a_context_of_a_million_tokens_gets_the_time_to_tokenize_them(models):
    setup = Setup(open_model(models["granitemoe"]), max_context=1 << 20, picture_tokens=0, cpus=system.allowed_cpus())
    link = WorkerLink(setup)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(link.run)
        assert await link.call(cpu_time_left) == pytest.approx(20, abs=1)
        nursery.cancel_scope.cancel()


async def test_compiling_a_schema_counts_against_the_time_limit(models):
    async with strata.open_engine(models["granitemoe"], **CPU) as engine:
        assert (await engine.prepare(prepare_with_little_time_left, 1)).grammar
        with pytest.raises(strata.RequestError, match="more than 5 s"):
            await engine.prepare(prepare_with_little_time_left, 12_000)  # This schema takes llguidance seconds.


async def test_a_worker_that_is_killed_is_replaced(models):
    others = child_pids()
    async with strata.open_engine(models["granitemoe"], **CPU) as engine:
        count = await engine.count_tokens(HELLO)
        (worker,) = child_pids() - others
        await kill(worker)
        assert await engine.count_tokens(HELLO) == count
        assert worker not in child_pids()


@linux_only("Windows lets nobody remove a model in use")
async def test_a_model_that_is_repointed_or_deleted_gives_the_same_tokens(models, tmp_path):
    model = shutil.copy(models["granitemoe"], tmp_path / "first.gguf")
    link = tmp_path / "link.gguf"
    link.symlink_to(model)
    text = "<tool_call>"  # one token in the other model only
    others = child_pids()
    async with strata.open_engine(link, **CPU) as engine:
        link.unlink()
        link.symlink_to(scripted.write_model(tmp_path))
        tokens = await engine.tokenize(text)
        assert engine.detokenize(tokens) == text

        link.unlink()
        model.unlink()
        (worker,) = child_pids() - others
        await kill(worker)
        assert await engine.tokenize(text) == tokens


@linux_only("Windows has no limit on open files")
async def test_a_worker_that_cannot_be_spawned_fails_only_that_request(models):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with strata.open_engine(models["granitemoe"], **CPU) as engine:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            with pytest.raises(strata.EngineError, match="Too many open files"):
                await engine.count_tokens(HELLO)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert await engine.count_tokens(HELLO) > 0


def test_calls_that_asyncio_has_cancelled_are_not_rendered(tmp_path):
    async def count_after_thirty_have_left():
        async with strata.open_engine(scripted.write_model(tmp_path, scripted.SLOW), **CPU) as engine:
            for _ in range(30):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(engine.count_tokens(HELLO, chat_template_kwargs={"slow": True}), 0.05)
            return await asyncio.wait_for(engine.count_tokens(HELLO), 75)  # Rendering them all would take 150 s.

    assert asyncio.run(count_after_thirty_have_left()) == 1
