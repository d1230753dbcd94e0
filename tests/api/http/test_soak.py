"""Mixed requests and disconnects against the real command. `--soak 10000` is the long form."""

import collections
import contextlib
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from support import tiny_models
from support.devices import setting_for
from support.processes import child_pids, linux_only
from support.serving import ROUTES, STRATA, asking, serving, wait_until

pytestmark = linux_only("it reads /proc")
CLIENTS = 8
CHAT = "/v1/chat/completions"
MAX_GROWTH_KB = 4096
TOOL = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}


def usage(model):
    """Returns the open files and threads of this model's server and its worker, and each one's private RAM in kB."""
    (server,) = [pid for pid in child_pids() if str(model) in Path(f"/proc/{pid}/cmdline").read_text()]
    (worker,) = child_pids(server)
    totals = collections.Counter()
    for name, pid in {"server_kb": server, "worker_kb": worker}.items():
        process = Path(f"/proc/{pid}")
        status = dict(re.findall(r"(\w+):\s+(\d+)", (process / "status").read_text()))
        totals[name] = int(status["RssAnon"])
        totals["threads"] += int(status["Threads"])
        totals["files"] += len(list((process / "fd").iterdir()))
    return totals


def ask(http, draw, history):
    """Makes one request of a kind that `draw` picks, checks the reply, and returns the kind."""
    kind = draw.choice(["new", "follow-up", "follow-up", "tool", "schema", "completion", "bad", "too long", "stats"])
    route = draw.choice(ROUTES)
    text = "".join(draw.choices("the inner 12 é→", k=draw.randrange(1, 150)))
    options = {"max_tokens": draw.randrange(1, 40), "stream": draw.random() < 0.6}
    match kind:
        case "stats":
            http.get(draw.choice(["/stats", "/metrics", "/slots", "/props"])).raise_for_status()
            return kind
        case "bad":
            assert http.post(route, json=asking(route, text, temperature=-1, **options)).status_code == 400
            return kind
        case "too long":
            assert http.post(route, json=asking(route, text * 3000, **options)).status_code == 400
            return kind
        case "new":
            body = asking(route, text)
        case "follow-up":
            route = CHAT
            history[:] = [*history[: draw.choice([0, 2, 4, 4])], {"role": "user", "content": text[:50]}]
            body = {"messages": list(history)}
            history.append({"role": "assistant", "content": "the"})
        case "tool":
            route = CHAT
            body = asking(route, text[:20], tools=[TOOL], tool_choice="required")
        case "schema":
            route = CHAT
            body = asking(route, text, json_schema=TOOL["parameters"])
        case "completion":
            route = "/v1/completions"
            body = {"prompt": text, "logprobs": 2, "echo": draw.random() < 0.3}
    body |= options
    if draw.random() < 0.25:
        leave_early(http, route, body, patience_s=draw.uniform(0.001, 0.035))
        return "disconnect"
    reply = http.post(route, json=body)
    assert reply.status_code == 200 and '"timings"' in reply.text, reply.text[-300:]
    return kind


def leave_early(http, route, body, patience_s):
    """Asks for a long reply, and disconnects after its first line or after `patience_s`."""
    long_body = body | {"max_tokens": 900, "ignore_eos": True}
    timeout = httpx.Timeout(60, read=patience_s)
    with contextlib.suppress(httpx.ReadTimeout), http.stream("POST", route, json=long_body, timeout=timeout) as reply:
        next(reply.iter_lines())


EMULATOR_SLOWDOWN = 4  # The emulator gets this many times fewer requests, and has this many times as long for each.


@pytest.mark.slow
def test_mixed_requests_end_with_no_error_no_hang_and_no_growth(tmp_path, request, device, monkeypatch):
    """On a GPU or the emulator, this meets passes, drafts, swaps and KV transfers, all at their default settings."""
    # By default glibc keeps freed large blocks, so its heap would grow with the most long bodies that happen to meet.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    tiny_models.write_draft(tmp_path / "mtp-m.gguf")
    (model,) = tiny_models.write(tmp_path / "m.gguf", "qwen4exp")
    kinds = collections.Counter()
    each = request.config.getoption("--soak") // (2 * CLIENTS)
    program = STRATA
    timeout_s = 60
    if device == "emulator":
        each //= EMULATOR_SLOWDOWN
        timeout_s *= EMULATOR_SLOWDOWN
        program = [sys.executable, "-m", "support.emulator"]

    def client(seed):
        with httpx.Client(base_url=url, timeout=timeout_s) as http:
            draw = random.Random(seed)
            history = []
            return [ask(http, draw, history) for _ in range(each)]

    def run_half(first_seed):
        """Makes half of the requests, and returns what the server uses afterwards."""
        with ThreadPoolExecutor(CLIENTS) as threads:
            for done in threads.map(client, range(first_seed, first_seed + CLIENTS)):
                kinds.update(done)
        wait_until(lambda: httpx.get(url + "/stats").json()["kv_bytes"] == 0)
        time.sleep(0.5)
        return usage(model)

    options = "--conversation-cache-mib", 4, "--pool-workers", 1, "--pool-affinity", "none"
    options += ("--device", setting_for(device), "--expert-cache", 30)
    with serving("-m", model, *options, program=program) as url:
        with httpx.Client(base_url=url) as http:  # On a slow machine, the others may all leave before they are queued.
            leave_early(http, "/v1/completions", {"prompt": "the", "stream": True}, patience_s=timeout_s)
        before = run_half(first_seed=0)
        after = run_half(first_seed=CLIENTS)
        stats = httpx.get(url + "/stats").json()
    print(dict(kinds), stats["totals"], before, after, sep="\n")
    assert len(kinds) == 9 and stats["totals"]["cancelled"] > 0 and stats["totals"]["cached_tokens"] > 0
    assert (stats["totals"]["failed"], stats["waiting"], stats["kv_bytes"]) == (0, 0, 0)
    assert not any(slot["is_processing"] for slot in stats["slots"])
    assert after["files"] <= before["files"]
    assert after["threads"] <= before["threads"] + CLIENTS
    assert all(after[name] < before[name] + MAX_GROWTH_KB for name in ("server_kb", "worker_kb"))
