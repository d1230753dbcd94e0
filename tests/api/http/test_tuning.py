"""Tests the two ways to change a running server: edits of its config, and `strata calibrate`."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attrs
import httpx
import numpy as np
import pytest
import trio

from strata import BusyError
from strata.api.cli.main import main
from strata.api.http import calibrator
from strata.api.http.calibrator import Calibration
from strata.experts.profile import write_profile
from strata.kernels import abi
from strata.planning import calibration
from strata.planning.calibration import Arm, Work, judge, t_tail
from strata.scheduling.depth_tuner import DepthTuner
from support import scripted
from support.devices import plan
from support.engines import open_engine
from support.serving import serving, wait_until

KEY = "sk-9f8e7d"
ONE_THREAD = {"pool_workers": 1, "pool_affinity": "none"}
CONFIG = {"api_key": KEY, "sampling": {"max_tokens": 3}, **ONE_THREAD}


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


def edit_config(server, changes, until_logged):
    """Replaces the server's config by CONFIG with these changes, and waits until the server has answered in its log."""
    earlier_lines = len(server.log)
    (server.folder / "new.json").write_text(json.dumps(CONFIG | changes))
    (server.folder / "new.json").replace(server.folder / "strata.json")
    wait_until(lambda: until_logged in "".join(server.log[earlier_lines:]), timeout_s=10)


def test_the_c_plus_plus_engines_command_line_starts_the_server(tmp_path):
    model = scripted.write_model(tmp_path)
    (tmp_path / "mtp").mkdir()
    (tmp_path / "mtp/experts.bin").touch()
    blueprint = plan(model, device="cpu")
    write_profile(tmp_path / "profile.bin", blueprint.program.shape, np.arange(5), slots=5)
    arguments = (
        f"--serve --pack {tmp_path}/pack --native {model} --ple-gguf {model} --expert-profile {tmp_path}/profile.bin "
        f"--expert-cache auto --prefill auto --spec 4 --spec-min-p 0.5 --mtp {tmp_path}/mtp --max-context 262144 "
        "--kv q4_0 --kv-resident 32768 --vision --vram-reserve-mib 966"
    )
    log = []
    with serving(*arguments.split(), log=log) as url:
        props = httpx.get(url + "/props").json()
    assert props["settings"]["model"] == {"value": str(model), "source": "flag --native"}
    assert [line.split()[0] for line in props["unused"]] == ["--serve", "--pack", "--ple-gguf", "--vision"]
    for text in [*props["unused"], "mtp is left out", "version 0."]:
        assert "".join(log).count(text) == 1


def test_an_edit_applies_or_waits_and_a_broken_one_changes_nothing(server, http):
    def chat(**fields):
        """Returns what a chat shows of the settings."""
        body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, **fields}
        reply = http.post("/v1/chat/completions", json=body).json()
        reasons = not server.prompts[-1].endswith("</think>\n\n")
        return {"model": reply["model"], "tokens": reply["usage"]["completion_tokens"], "reasons": reasons}

    as_started = {"model": "tiny", "tokens": 3, "reasons": True}
    as_edited = {"model": "a", "tokens": 5, "reasons": False}
    assert chat() == as_started

    live = {"sampling": {"max_tokens": 5}, "model_name": "a", "aliases": ["b"], "reasoning_effort": "none"}
    needs_restart = {"kv": "fp16", "api_key": KEY * 2}
    edit_config(server, live | needs_restart, until_logged="restart pending for kv = fp16 (config kv)")
    assert chat() == as_edited
    assert chat(max_tokens=2, reasoning_effort="low") == {"model": "a", "tokens": 2, "reasons": True}
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["a", "b"]
    props = http.get("/props").json()
    assert props["settings"]["kv"] == {"value": "int8", "source": "default"}
    assert props["restart_pending"].keys() == {"kv", "api_key"}
    assert props["default_generation_settings"]["params"]["max_tokens"] == 5

    edit_config(server, {"sampling": {"max_tokens": 7}, "spec": 99}, until_logged="the edit changes nothing")
    broken_props = http.get("/props").json()
    assert "spec must be" in broken_props["config_error"]
    assert broken_props | {"config_error": None} == props
    assert chat() == as_edited

    edit_config(server, {}, until_logged="kv needs no restart any more")
    assert chat() == as_started
    assert http.get("/props").json()["restart_pending"] == {}
    assert KEY not in "".join(server.log)
    assert KEY not in json.dumps(props)


def run_calibrate(server, rounds):
    """Runs `strata calibrate`, and returns its exit status."""
    return main(["calibrate", "--url", server.url, "--api-key", KEY, "--rounds", str(rounds)])


def test_calibrate_runs_on_the_server_one_at_a_time_and_ends_with_its_client(server, http, capsys):
    with http.stream("POST", "/calibrate?rounds=200"):
        assert run_calibrate(server, rounds=2) == 1
        assert "Another calibration" in capsys.readouterr().err
    wait_until(lambda: run_calibrate(server, rounds=2) == 0, timeout_s=10)
    output = capsys.readouterr().out
    assert "pcie_frac is left alone: no GPU" in output
    assert "round 2 of 2" in output
    assert output.count("on decoding") == 3


def test_calibrate_needs_two_rounds_and_the_key(server, capsys):
    assert run_calibrate(server, rounds=1) == 1
    assert "rounds must be" in capsys.readouterr().err
    assert main(["calibrate", "--url", server.url]) == 1
    assert "API key" in capsys.readouterr().err


class LlamaSwap(BaseHTTPRequestHandler):
    """Has llama-swap's routes, and passes those of the model "own/next" on to Strata."""

    def log_message(self, *_):
        pass

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        running = [{"model": name, "state": "ready"} for name in self.server.running]
        lists = {"/running": {"running": running}, "/v1/models": {"data": [{"id": "own/next"}, {"id": "other"}]}}
        self.reply(200, json.dumps(lists[self.path]).encode())

    def do_POST(self):
        if not self.path.startswith("/upstream/own/next/"):
            self.reply(404, b"404 page not found")
            return
        url = self.server.strata_url + self.path.removeprefix("/upstream/own/next")
        response = httpx.post(url, headers={"x-api-key": self.headers["x-api-key"]}, timeout=60)
        self.reply(response.status_code, response.content)


@pytest.mark.slow
def test_calibrate_finds_its_route_behind_llama_swap(server, capsys):
    def outcome(running, rounds, *options):
        proxy.running = running
        url = f"http://127.0.0.1:{proxy.server_port}/v1"
        status = main(["calibrate", "--url", url, "--api-key", KEY, "--rounds", str(rounds), *options])
        return status, "".join(capsys.readouterr())

    with ThreadingHTTPServer(("127.0.0.1", 0), LlamaSwap) as proxy:
        proxy.strata_url = server.url
        threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            status, said = outcome(["own/next"], 2)
            assert (status, "round 2 of 2" in said) == (0, True)
            assert "with --served-model: own/next, other" in outcome([], 2)[1]
            assert "rounds must be" in outcome([], 1, "--served-model", "own/next")[1]
            assert "has no model other that `strata serve` runs" in outcome(["other"], 2)[1]
        finally:
            proxy.shutdown()


async def calibrate(engine, rounds):
    """Returns the lines that the calibration reports."""
    lines = []

    async def say(line):
        lines.append(line)

    await Calibration(engine, say).run(rounds)
    return lines


class SlowAtFullDepth:
    """Opens engines that are slow with the default, --spec 8. That allows 7 drafts, and --spec 2 allows one."""

    def __init__(self):
        self.allowed_drafts = []  # in each run of each window so far

    def open_engine(self, model, **settings):
        allowed_drafts = self.allowed_drafts

        class SlowTuner(DepthTuner):
            def score(self, source, drafts, chosen):
                allowed_drafts.append(self.most)
                if self.most == 7:
                    time.sleep(0.01)
                super().score(source, drafts, chosen)

        return open_engine(model, device="cpu", new_depth_tuner=SlowTuner, **ONE_THREAD, **settings)

    async def drafts_in_force(self, engine):
        """Returns how many drafts a new request is allowed."""
        await engine.complete([7], max_tokens=2)
        return self.allowed_drafts[-1]

    async def wait_until_spec_2_is_tried(self):
        self.allowed_drafts.clear()
        while 1 not in self.allowed_drafts:
            await trio.sleep(0)


@pytest.fixture
def slow(monkeypatch, tmp_path):
    """Limits a calibration to --spec 8 against --spec 2, on short requests, and stores it under `tmp_path`."""
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    work = Work(prompt_tokens=60, reply_tokens=12)
    monkeypatch.setattr(calibration, "_TRIED", {"spec": calibration.Trial(work, values=(8, 2))})
    monkeypatch.setattr(calibration, "_DECODING", work)
    return SlowAtFullDepth()


async def test_a_real_gain_is_in_force_at_once_and_at_the_next_start(models, slow, tmp_path, caplog):
    async def next_start(architecture, **settings):
        """Returns the drafts that a new engine allows, and where that setting came from."""
        async with slow.open_engine(models[architecture], **settings) as engine:
            return await slow.drafts_in_force(engine), engine.configuration.values["spec"].source

    async with slow.open_engine(models["qwen4exp"]) as engine:
        *_, verdict, _where_it_is_stored = await calibrate(engine, rounds=8)
        assert verdict.endswith("kept")
        assert (await engine.statistics()).scheduler.conversations == 0
        assert await slow.drafts_in_force(engine) == 1

    (path,) = (tmp_path / "calibrations").iterdir()
    assert json.loads(path.read_text()) == {"version": 1, "settings": {"spec": 2}}
    assert await next_start("qwen4exp") == (1, "calibration")
    assert await next_start("qwen4exp", spec=3) == (2, "keyword")
    assert await next_start("granitemoe") == (7, "default")

    for damaged in ["", '{"version": 2, "settings": {"spec": 2}}', '{"version": 1, "settings": {"spec": "a"}}']:
        path.write_text(damaged)
        caplog.clear()
        assert await next_start("qwen4exp") == (7, "default")
        assert "is left out" in caplog.text


async def test_clients_come_first_and_a_cancelled_calibration_leaves_nothing(models, slow):
    async with slow.open_engine(models["qwen4exp"]) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(calibrate, engine, calibration.MOST_ROUNDS)
            await slow.wait_until_spec_2_is_tried()
            async with engine.stream_completion([7], max_tokens=150, ignore_eos=True) as events:
                ended_before = engine.totals.requests
                for _ in range(40):
                    await anext(events)
                assert engine.totals.requests <= ended_before + 1, "the calibration went on beside a client"
            await slow.wait_until_spec_2_is_tried()
            nursery.cancel_scope.cancel()
        assert await slow.drafts_in_force(engine) == 7


@pytest.mark.parametrize("reply_tokens", [1, 900], ids=["short requests in each timing", "one long request"])
async def test_a_calibration_gives_up_on_a_busy_server(models, slow, monkeypatch, reply_tokens):
    async def keep_busy():
        while True:
            await engine.complete([7], max_tokens=reply_tokens, ignore_eos=True)
            await trio.sleep(0.01)

    monkeypatch.setattr(calibrator, "PATIENCE_S", 0.3)
    monkeypatch.setattr(calibrator, "_IDLE_POLL_S", 0.001)
    async with slow.open_engine(models["qwen4exp"]) as engine, trio.open_nursery() as clients:
        clients.start_soon(keep_busy)
        with trio.fail_after(60), pytest.raises(BusyError, match=r"busy for 0\.3 s, so the calibration gives up"):
            await calibrate(engine, calibration.MOST_ROUNDS)
        clients.cancel_scope.cancel()


async def test_the_pcie_share_changes_while_it_runs_and_the_reply_does_not(models):
    replies = []
    cpu_picks_so_far = []
    async with open_engine(models["granitemoe"], device="emulator", expert_cache=8, spec=0) as engine:
        for share in (0.0, 0.0, 1.0, 1.0):  # Each comes twice, since a few placements are made ahead.
            engine.tune(attrs.evolve(engine.configuration.settings, pcie_frac=share))
            reply = await engine.complete([7], max_tokens=6, seed=1, ignore_eos=True)
            replies.append(reply.tokens)
            statistics = await engine.statistics()
            cpu_picks_so_far.append(statistics.router.picks[abi.BY_CPU])
    assert cpu_picks_so_far[0] < cpu_picks_so_far[1]
    assert cpu_picks_so_far[2] == cpu_picks_so_far[3]
    assert len(set(replies)) == 1


@pytest.mark.parametrize(
    "t, freedom, tail", [(6.314, 1, 0.05), (2.571, 5, 0.025), (2.947, 15, 0.005), (-1.753, 15, 0.95)]
)
def test_the_tail_of_students_t_is_the_tables(t, freedom, tail):
    assert t_tail(t, freedom) == pytest.approx(tail, rel=0.002)


def test_noise_seldom_wins_and_the_best_real_gain_does():
    random = np.random.default_rng(0)
    rounds = 16
    work = Work(prompt_tokens=1, reply_tokens=1)
    arms = [Arm(name, value, work) for value, name in enumerate("aaabbb")]  # two settings, with three values each

    def winners(true_gains):
        """Returns the indices of the arms that win, when every timing has 5% of noise."""
        own_speeds, *arm_speeds = random.lognormal(0, 0.05, (1 + len(arms), rounds))
        ratios = [speeds * (1 + gain) / own_speeds for speeds, gain in zip(arm_speeds, true_gains, strict=True)]
        return [index for index, verdict in enumerate(judge(arms, ratios)) if verdict.wins]

    false_alarms = sum(1 for _ in range(200) if winners([0] * len(arms)))
    assert false_alarms <= 10
    assert winners([0.15, 0.3, 0, -0.2, 0, 0.2]) == [1, 5]
    (certain_but_small,) = judge(arms[:1], [[1.01] * rounds])
    assert not certain_but_small.wins
