"""`strata bench`, against its own server and against a stand-in whose counts and delays are known."""

import contextlib
import json
import os
import threading
import time
import xml.etree.ElementTree as ET
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from strata.api.cli.main import main
from strata.benchmarks.bench.workloads import WORKLOADS
from support import tiny_models
from support.serving import strata

MODEL = "a<b>|c"
OPENAI_FIELDS = {"model", "messages", "max_tokens", "stream", "stream_options", "tools"}
OPENAI_FIELDS |= {"temperature", "top_p", "presence_penalty"}


class Plain(BaseHTTPRequestHandler):
    """Only chats, with a key and no timings. A word is a token, and a prompt stops all streams for 20 us a token."""

    def log_message(self, *_):
        pass

    def begin(self, status):
        self.send_response(status)
        self.end_headers()

    def send(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())

    def do_GET(self):
        self.begin(200 if self.headers["Authorization"] == "Bearer secret" else 401)
        self.wfile.write(json.dumps({"data": [{"id": MODEL}]}).encode())

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if self.path != "/v1/chat/completions" or body.keys() - OPENAI_FIELDS:
            return self.begin(400)
        prompt = [word for message in body["messages"] for word in (message["role"], *message["content"].split())]
        if len(prompt) > 12000:
            return self.begin(400)
        self.begin(200)
        with contextlib.suppress(ConnectionError):
            self.send(choices=[{"delta": {"role": "assistant", "content": ""}}])
            with server.busy:
                cached = max(len(os.path.commonprefix([prompt, seen])) for seen in server.seen)  # noqa: RUF071
                server.seen.append([*prompt, "assistant", *["a"] * body["max_tokens"]])
                time.sleep(20e-6 * (len(prompt) - cached))
            for _ in range(body["max_tokens"]):
                with server.busy:
                    self.send(choices=[{"delta": {"content": "a\u2028"}}])
                time.sleep(0.001 if body["max_tokens"] > 1000 else 0.0001)
            counts = {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}
            self.send(choices=[], usage=counts | {"prompt_tokens_details": {"cached_tokens": cached}})
        return None


@pytest.fixture
def plain():
    with ThreadingHTTPServer(("127.0.0.1", 0), Plain) as server:
        server.busy, server.seen = threading.Lock(), [[]]
        server.options = ["bench", "--url", f"http://127.0.0.1:{server.server_port}/v1", "--api-key", "secret"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def read(folder):
    results = json.loads((folder / "results.json").read_text())
    return results | {"rows": {row["name"]: row for row in results["rows"]}}


def test_it_starts_its_own_server(tmp_path):
    (model,) = tiny_models.write(tmp_path / "tiny.gguf", "qwen4exp", metadata={"qwen4exp.context_length": 4096})
    only = ("--only", "together,prompt-600,prompt-4k,turns,sizes", "--sizes", "16,64,2000", "--clients", 2)
    result = strata(
        "bench", "-m", model, "--device", "cpu", "--max-context", 900, *only, "--runs", 1, "--out", tmp_path
    )
    assert result.returncode == 0 and not result.stderr, result.stderr
    results = read(tmp_path)
    rows, reading = results["rows"], results["rows"]["600-token prompt"]
    assert results["about"]["Random prompts"] == "sent as token ids" and rows["ready"]["median"] > 0
    assert reading["clock"] == "server" and 0 < reading["other_clock"][0] < 1.02 * reading["median"]
    assert len(rows["2 clients together"]["values"]) == 1 and len(rows["small turn: first token"]["values"]) == 5
    assert {row["size"] for row in rows.values()} == {None, 16, 64}
    assert list(results["left_out"]) == ["prompt-4k"] and "4,097 tokens, and has 900" in result.stdout


def test_a_plain_server_is_measured_by_usage_and_the_clock(plain, tmp_path, capsys):
    assert main([*plain.options, "--runs", "1", "--out", str(tmp_path)]) == 1
    assert "These workloads failed: text-16k." in capsys.readouterr().err
    results = read(tmp_path)
    about, rows = results["about"], results["rows"]
    assert "OpenAI's fields only" in about["Random prompts"] and "client's clock" in about["Speeds"]
    assert "not stated" in about["Context"] and "answered 400" in results["left_out"]["text-16k"]
    assert all(row["clock"] != "server" for row in rows.values())
    assert rows["4K prompt"]["median"] < 1 / 20e-6 and rows["4K text: first token"]["min"] > 4096 * 20e-3
    assert rows["4K beside a stream: longest pause"]["min"] > 4096 * 20e-3 / 2  # its start may be seen late
    # Each follow-up adds its role and its words.
    assert rows["back to 4K: fresh"]["values"] == [6] and rows["back to 4K: cached"]["values"] == [2 + 4000 + 5]
    assert rows["small turn: fresh"]["values"] == [6] * 5
    assert rows["agent: read again"]["values"] == [0] and 66 < rows["agent: cache hits"]["median"] < 70
    assert "secret" not in "".join(path.read_text() for path in tmp_path.iterdir())


def test_only_what_is_selected_is_read(plain, tmp_path):
    assert main([*plain.options, "--only", "alternating", "--long", "--context", "2000", "--out", str(tmp_path)]) == 0
    assert len(read(tmp_path)["rows"]["back to 1.7K: cached"]["values"]) == 3
    assert len({tuple(seen[:1000]) for seen in plain.seen if len(seen) > 1000}) == 3


def test_the_report_compares(tmp_path, capsys):
    for name, values in {"old": [50.0], "new": [*range(0, 201, 10)]}.items():
        row = {"name": "wait", "unit": "ms", "values": values, "clock": "client", "other_clock": [], "size": None}
        rows = [row, row | {"name": "16 tokens", "values": [5, 7], "size": 16}]
        whole = {"version": 2, "about": {"Model": MODEL, "Date": name}, "rows": rows, "left_out": {}}
        (tmp_path / name).write_text(json.dumps(whole))
    assert main(["bench", f"--results={tmp_path}/new", f"--compare={tmp_path}/old", f"--out={tmp_path}"]) == 0
    assert "Date: new (old: old)" in capsys.readouterr().out
    report = (tmp_path / "report.md").read_text()
    assert "| wait | 100.0 | ms | 0.00 - 200.0 | 190.0 | 21 | client |  | 50.0 | +100.0% |" in report
    assert r"a\<b\>\|c" in report and f"old: {MODEL}, old" in ET.parse(tmp_path / "plot.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--api-key", "wrong"], "answered 401"),
        (["--compare", __file__], "cannot be read as results"),
        (["--out", f"{__file__}/under"], "cannot be made"),
        (["--only", "decode,all"], f"'all' is no workload. Use {', '.join(WORKLOADS)}"),
        (["--runs", "0"], "no whole number from 1"),
        (["--vram", "24"], "options of the engine need -m"),
    ],
)
def test_bad_options_are_refused_before_any_prompt(plain, tmp_path, capsys, options, message):
    with contextlib.suppress(SystemExit):
        assert main([*plain.options, "--out", str(tmp_path), *options]) == 1
    assert message in capsys.readouterr().err and plain.seen == [[]]


def test_a_server_that_does_not_start_says_why(tmp_path):
    result = strata("bench", "-m", tmp_path, "--parallel", 99, "--out", tmp_path)
    assert result.returncode == 1 and "--parallel must be" in result.stderr
