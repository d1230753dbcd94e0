"""Tests the engine and its app inside other programs."""

import asyncio
import os
import re
import subprocess
import sys

import httpx
import openai
import pytest
import trio
from starlette.applications import Starlette
from starlette.routing import Mount

import strata
from strata.kernels.devices.base import DeviceError
from strata.kernels.system import allowed_cpus
from strata.runtime.backend import Backend
from support.expected import HELLO, ROOT, SEEDED
from support.processes import INTERRUPTIBLE, ask_to_stop, linux_only


def test_asyncio_gets_the_same_replies_and_can_cancel(models):
    async def use_engine():
        async with strata.open_engine(models["granitemoe"], device="cpu", parallel=1) as engine:
            async with engine.stream_completion([1], ignore_eos=True) as events:
                await anext(events)  # Leaving the block cancels the request.
            with pytest.raises(strata.RequestError, match="temperature"):
                await engine.chat(HELLO, temperature=-1)
            free = await engine.chat(HELLO, max_tokens=9, **SEEDED)
            constrained = await engine.chat(HELLO, json_schema={"enum": ["yes", "no"]}, seed=1)
        with pytest.raises(strata.EngineError, match="stopped"):
            await engine.chat(HELLO)
        assert engine.totals.cancelled == 1
        return free.tokens, constrained.text

    assert asyncio.run(use_engine()) == trio.run(use_engine)


def test_asyncio_gets_the_error_of_a_start():
    async def start():
        async with strata.open_engine("./nothing.gguf", device="cpu"):
            pass

    with pytest.raises(strata.SetupError, match=r"nothing\.gguf"):
        asyncio.run(start())


def test_asyncio_gets_the_gpus_error_in_the_request_and_on_leaving(models, monkeypatch):
    def fail(*_):
        raise DeviceError("CUDA_ERROR_LAUNCH_FAILED")

    async def ask():
        async with strata.open_engine(models["granitemoe"], device="cpu") as engine:
            with pytest.raises(strata.EngineError):
                await asyncio.wait_for(engine.complete([1]), timeout=20)

    monkeypatch.setattr(Backend, "start", fail)  # The public open_engine takes no stand-in for the device.
    with pytest.raises(strata.EngineError, match="LAUNCH_FAILED"):
        asyncio.run(ask())


@linux_only("it asks Linux for the thread's CPUs")
@pytest.mark.skipif(len(allowed_cpus()) < 2, reason="with one CPU nothing can be narrowed")
@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_pinning_leaves_the_hosts_thread_alone_and_a_reopened_engine_its_cpus(models, caplog, run):
    allowed = os.sched_getaffinity(0)
    caplog.set_level("INFO")

    async def open_twice():
        for _ in range(2):
            async with strata.open_engine(models["granitemoe"], device="cpu", pool_workers=1) as engine:
                await engine.chat(HELLO, max_tokens=1)
                assert os.sched_getaffinity(0) == allowed

    run(open_twice)
    assert re.findall(r"of (\d+) allowed CPUs", caplog.text) == [str(len(allowed))] * 2


async def test_a_mounted_app_keeps_its_key_and_error_shapes(models):
    async with strata.open_engine(models["granitemoe"], device="cpu") as engine:
        outer = Starlette(routes=[Mount("/llm", strata.make_app(engine, api_key="k"))])
        http = httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://localhost/llm")
        assert (await http.get("/")).status_code == 200
        assert (await http.get("/health")).status_code == 200
        assert (await http.get("/stats")).status_code == 401
        refusal = await http.post("/v1/messages", json={})
        assert refusal.json()["type"] == "error", "this is not the shape of Anthropic's errors"
        reply = await http.post("/v1/completions", json={"prompt": [1], "max_tokens": 2}, headers={"x-api-key": "k"})
        assert reply.status_code == 200
    assert (await http.get("/health")).status_code == 503


def test_the_manuals_example_runs(models):
    manual = (ROOT / "docs/api.md").read_text("utf-8")
    code = re.search(r"## Embedded\s+```python(.*?)```", manual, re.DOTALL)[1]
    code = code.replace("model.gguf", models["granitemoe"].as_posix()).replace("seed=1", "seed=1, max_tokens=9")
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120).strip()


def test_the_asyncio_example_runs(models):
    command = [sys.executable, ROOT / "examples/stream_with_asyncio.py", models["granitemoe"]]
    assert b"\nMeanwhile: " in subprocess.check_output(command, timeout=120)


def first_url(lines):
    for line in lines:
        if found := re.search(r"http://[\d.:]+", line):
            return found[0]
    raise AssertionError("the program ended without giving its address")


def test_the_mounting_example_streams(models):
    command = [sys.executable, ROOT / "examples/mount.py", models["granitemoe"], "127.0.0.1:0"]
    request = {"model": "any", "messages": HELLO, "stream": True, "extra_body": {"ignore_eos": True}}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **INTERRUPTIBLE) as process:
        try:
            url = first_url(process.stderr)
            assert httpx.get(url).text == "My own app"

            client = openai.OpenAI(base_url=url + "/llm/v1", api_key="none")
            with client.chat.completions.create(**request) as abandoned:
                next(abandoned)
            chunks = list(client.chat.completions.create(**request, max_tokens=5))
            assert chunks[-1].choices[0].finish_reason == "length"
            assert httpx.get(url + "/llm/stats").json()["totals"]["cancelled"] == 1

            ask_to_stop(process)
            assert process.wait(timeout=10) == 0
        finally:
            process.kill()
