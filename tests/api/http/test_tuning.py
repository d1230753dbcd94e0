"""Changing a running server: by edits of its config, and by `strata calibrate`."""

import json
import time

import attrs
import httpx
import numpy as np
import pytest
import trio

from strata.api.cli.main import main
from strata.api.http.calibrator import Calibration
from strata.experts.profile import write_profile
from strata.kernels import abi
from strata.planning import calibration
from strata.planning.calibration import Arm, Work, judge, t_tail
from strata.scheduling.drafting import Drafting
from support import scripted
from support.devices import plan
from support.engines import open_engine
from support.serving import serving

KEY = "sk-9f8e7d"
CONFIG = {"api_key": KEY, "sampling": {"max_tokens": 3}, "pool_workers": 1, "pool_affinity": "none"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "strata.json").write_text(json.dumps(CONFIG))
    with scripted.scripted_server(folder, "--config", folder / "strata.json") as server:
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": KEY}) as client:
        yield client


def edit(server, config, until):
    seen, deadline = len(server.log), time.monotonic() + 10
    (server.folder / "new.json").write_text(config if isinstance(config, str) else json.dumps(CONFIG | config))
    (server.folder / "new.json").replace(server.folder / "strata.json")
    while until not in "".join(server.log[seen:]):
        assert time.monotonic() < deadline, server.log[seen:]
        time.sleep(0.02)


def test_the_c_plus_plus_engines_command_line_starts_the_server(tmp_path):
    model, log = scripted.write_model(tmp_path), []
    (tmp_path / "mtp").mkdir()
    (tmp_path / "mtp/experts.bin").touch()
    blueprint = plan(model, device="cpu")
    write_profile(tmp_path / "profile.bin", blueprint.program.shape, np.arange(5), 5)
    arguments = (
        f"--serve --pack {tmp_path}/pack --native {model} --ple-gguf {model} --expert-profile {tmp_path}/profile.bin "
        f"--expert-cache auto --prefill auto --spec 4 --spec-min-p 0.5 --mtp {tmp_path}/mtp --max-context 262144 "
        "--kv q4_0 --kv-resident 32768 --vision --vram-reserve-mib 966"
    )
    with serving(*arguments.split(), log=log) as url:
        props = httpx.get(url + "/props").json()
    assert props["settings"]["model"] == {"value": str(model), "source": "flag --native"}
    assert [line.split()[0] for line in props["unused"]] == ["--serve", "--pack", "--ple-gguf", "--vision"]
    for says in [*props["unused"], "mtp-Qwen3.8-Flash-Next-Q8_0.gguf", "version 0."]:
        assert "".join(log).count(says) == 1


def test_an_edit_applies_or_waits_and_a_broken_one_changes_nothing(server, http):
    def chat(**fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, **fields}
        reply = http.post("/v1/chat/completions", json=body).json()
        return reply["model"], reply["usage"]["completion_tokens"], server.prompts[-1].endswith("</think>\n\n")

    assert chat() == ("tiny", 3, False)
    live = {"sampling": {"max_tokens": 5}, "model_name": "a", "aliases": ["b"], "reasoning_effort": "none"}
    edit(server, live | {"kv": "fp16", "api_key": KEY * 2}, until="restart pending for kv = fp16 (config kv)")
    assert chat() == ("a", 5, True) and chat(max_tokens=2, reasoning_effort="low") == ("a", 2, False)
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["a", "b"]
    props = http.get("/props").json()
    assert props["settings"]["kv"] == {"value": "int8", "source": "default"}
    assert props["restart_pending"].keys() == {"kv", "api_key"}
    assert props["default_generation_settings"]["params"]["max_tokens"] == 5

    edit(server, {"sampling": {"max_tokens": 7}, "spec": 99}, until="the edit changes nothing")
    broken = http.get("/props").json()
    assert "spec must be" in broken["config_error"] and broken | {"config_error": None} == props
    assert chat() == ("a", 5, True)

    edit(server, {}, until="kv needs no restart any more")
    assert chat() == ("tiny", 3, False) and http.get("/props").json()["restart_pending"] == {}
    assert KEY not in "".join(server.log) + json.dumps(props)


def test_calibrate_runs_on_the_server_one_at_a_time_and_ends_with_its_client(server, http, capsys):
    command = ["calibrate", "--url", server.url, "--api-key", KEY, "--rounds"]
    with http.stream("POST", "/calibrate?rounds=200"):
        assert main([*command, "2"]) == 1 and "Another calibration" in capsys.readouterr().err
    deadline = time.monotonic() + 10
    while main([*command, "2"]):
        assert time.monotonic() < deadline
    said = capsys.readouterr().out
    assert "pcie_frac is left alone: no GPU" in said and "round 2 of 2" in said and said.count("on decoding") == 2
    assert main([*command, "1"]) == 1 and "rounds must be" in capsys.readouterr().err
    assert main(command[:3]) == 1 and "API key" in capsys.readouterr().err


async def calibrate(engine, rounds):
    lines = []

    async def say(line):
        lines.append(line)

    await Calibration(engine, say).run(rounds)
    return lines


@pytest.fixture
def slow_at_full_depth(monkeypatch, tmp_path):
    """Makes --spec 4 the slow choice, and returns the depths that the windows were allowed."""
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    monkeypatch.setattr(calibration, "_TRIED", {"spec": calibration.Trial(Work(60, 12), values=(4, 2))})
    monkeypatch.setattr(calibration, "_DECODING", Work(60, 12))
    depths, real = [], Drafting.observe

    def observe(drafting, outcomes):
        depths.append(drafting.tuner.most)
        time.sleep(0.01 * (depths[-1] == 3))
        real(drafting, outcomes)

    monkeypatch.setattr(Drafting, "observe", observe)
    return depths


CPU = {"device": "cpu", "pool_workers": 1, "pool_affinity": "none"}


async def test_a_real_gain_is_in_force_at_once_and_at_the_next_start(models, slow_at_full_depth, tmp_path, caplog):
    async def source(model="qwen4exp", **settings):
        async with open_engine(models[model], **CPU, **settings) as engine:
            await engine.complete([7], max_tokens=2)
            return slow_at_full_depth[-1], engine.configuration.values["spec"].source

    async with open_engine(models["qwen4exp"], **CPU) as engine:
        assert (await calibrate(engine, 8))[-2].endswith("kept")
        assert (await engine.statistics()).scheduler.conversations == 0
        await engine.complete([7], max_tokens=2)
        assert slow_at_full_depth[-1] == 1
    (path,) = (tmp_path / "calibrations").iterdir()
    assert json.loads(path.read_text()) == {"version": 1, "settings": {"spec": 2}}
    assert [await source(), await source(spec=3)] == [(1, "calibration"), (2, "keyword")]
    assert await source("granitemoe") == (3, "default")
    for damaged in ["", '{"version": 2, "settings": {"spec": 2}}', '{"version": 1, "settings": {"spec": "a"}}']:
        path.write_text(damaged)
        caplog.clear()
        assert await source() == (3, "default") and "is left out" in caplog.text


async def test_clients_come_first_and_a_cancelled_calibration_leaves_nothing(models, slow_at_full_depth):
    async with open_engine(models["qwen4exp"], **CPU) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(calibrate, engine, 200)
            while 1 not in slow_at_full_depth:
                await trio.sleep(0)
            async with engine.stream_completion([7], max_tokens=150, ignore_eos=True) as events:
                ended = engine.totals.requests
                for _ in range(40):
                    await anext(events)
                assert engine.totals.requests <= ended + 1
            slow_at_full_depth.clear()
            while 1 not in slow_at_full_depth:
                await trio.sleep(0)
            nursery.cancel_scope.cancel()
        await engine.complete([7], max_tokens=2)
        assert slow_at_full_depth[-1] == 3


async def test_the_pcie_share_changes_while_it_runs_and_the_reply_does_not(models):
    async with open_engine(models["granitemoe"], device="emulator", expert_cache=8, spec=0) as engine:
        replies, by_cpu = [], []
        for share in (0.0, 0.0, 1.0, 1.0):  # a few placements are made ahead
            engine.tune(attrs.evolve(engine.configuration.settings, pcie_frac=share))
            replies.append((await engine.complete([7], max_tokens=6, seed=1, ignore_eos=True)).tokens)
            by_cpu.append((await engine.statistics()).router.picks[abi.BY_CPU])
    assert by_cpu[0] < by_cpu[1] and by_cpu[2] == by_cpu[3] and len(set(replies)) == 1


def test_the_tail_of_students_t_is_the_tables():
    for t, freedom, tail in [(6.314, 1, 0.05), (2.571, 5, 0.025), (2.947, 15, 0.005), (-1.753, 15, 0.95)]:
        assert t_tail(t, freedom) == pytest.approx(tail, rel=0.002)


def test_noise_seldom_wins_and_the_best_real_gain_does():
    random, arms = np.random.default_rng(0), [Arm("ab"[n // 3], n, Work(1, 1)) for n in range(6)]

    def winners(gains):
        speeds = random.lognormal(0, 0.05, (7, 16))
        ratios = speeds[1:] * (1 + np.array(gains))[:, None] / speeds[0]
        return [n for n, verdict in enumerate(judge(arms, ratios)) if verdict.wins]

    assert sum(bool(winners([0] * 6)) for _ in range(200)) <= 10
    assert winners([0.15, 0.3, 0, -0.2, 0, 0.2]) == [1, 5]
    assert not judge(arms[:1], [[1.01] * 16])[0].wins
