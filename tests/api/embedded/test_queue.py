"""Who waits for a place in the engine's queue, who is refused, and when a place is free again."""

import asyncio
import concurrent.futures
import contextlib

import httpx
import pytest
import trio

import strata
from support import scripted
from support.expected import HELLO

ONE_SLOT = {"device": "cpu", "pool_workers": 1, "parallel": 1}
PLACES = 1 + 64
SHORT = {"prompt": [1], "max_tokens": 1}


@pytest.fixture
def long_model(tmp_path):
    """A model whose context is so long that a reply which ignores the end token outlasts a test."""
    return scripted.write_model(tmp_path)


def client_of(engine):
    return httpx.AsyncClient(transport=httpx.ASGITransport(strata.make_app(engine)), base_url="http://localhost")


def test_hundreds_of_asyncio_calls_wait_and_hold_no_thread_of_the_host(models):
    class Unusable(concurrent.futures.ThreadPoolExecutor):
        def submit(self, *_):
            raise AssertionError("the host's executor was used")

    async def ask():
        asyncio.get_running_loop().set_default_executor(Unusable())
        async with strata.open_engine(models["granitemoe"], **ONE_SLOT) as engine:
            return await asyncio.gather(*(engine.chat(HELLO, max_tokens=2, ignore_eos=True) for _ in range(300)))

    assert [len(reply.tokens) for reply in asyncio.run(ask())] == [2] * 300


async def test_with_a_full_queue_an_embedded_call_waits_and_http_is_refused(long_model):
    replies = []

    async def ask():
        replies.append(await engine.complete([1], max_tokens=1))

    async with strata.open_engine(long_model, **ONE_SLOT) as engine, trio.open_nursery() as nursery:
        http = client_of(engine)
        async with contextlib.AsyncExitStack() as streams:
            for _ in range(PLACES):
                await streams.enter_async_context(engine.stream_completion([1], ignore_eos=True))
            nursery.start_soon(ask)
            refusal = await http.post("/v1/completions", json=SHORT)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            stats = (await http.get("/stats")).json()
            assert (stats["waiting"], stats["totals"]["refused"], replies) == (PLACES, 1, [])
    assert len(replies) == 1


async def test_a_reply_that_nobody_reads_keeps_no_place(models):
    async with strata.open_engine(models["granitemoe"], **ONE_SLOT) as engine, contextlib.AsyncExitStack() as streams:
        http = client_of(engine)
        for _ in range(PLACES):
            events = await streams.enter_async_context(engine.stream_completion([1], max_tokens=1))
        await anext(events)
        assert (await http.post("/v1/completions", json=SHORT)).status_code == 200


async def test_leaving_a_stream_frees_its_place(long_model):
    async with strata.open_engine(long_model, **ONE_SLOT) as engine:
        async with engine.stream_completion([1], ignore_eos=True, max_tokens=2000) as events:
            await anext(events)
        assert len((await engine.complete([2], max_tokens=2, ignore_eos=True)).tokens) == 2
        stats = (await client_of(engine).get("/stats")).json()
    assert stats["generated"] < 500, "the only slot was free long before the first reply's 2,000 tokens"
    assert stats["totals"]["cancelled"] == 1


async def test_asking_for_statistics_while_the_engine_stops_ends_in_an_error(models):
    async def ask_until_it_stops():
        with pytest.raises(strata.EngineError, match="stopped"):
            while True:
                await engine.statistics()

    with trio.fail_after(20):
        async with trio.open_nursery() as outliving, strata.open_engine(models["granitemoe"], **ONE_SLOT) as engine:
            for _ in range(8):  # out of step with each other, so that some are under way at the stop
                outliving.start_soon(ask_until_it_stops)
                await trio.lowlevel.checkpoint()
