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

MODEL = "a<b>|c"  # It has to be escaped in both Markdown and SVG.
OPENAI_FIELDS = {
    "model",
    "messages",
    "max_tokens",
    "stream",
    "stream_options",
    "tools",
    "temperature",
    "top_p",
    "presence_penalty",
}
LONGEST_PROMPT = 12000
PREFILL_S_PER_TOKEN = 20e-6


def shared_length(first, second):
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are lists, not paths)


class PlainHandler(BaseHTTPRequestHandler):
    """Answers one request to a PlainServer."""

    def log_message(self, *_):
        pass

    def send_status(self, status):
        self.send_response(status)
        self.end_headers()

    def send_chunk(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())

    def do_GET(self):
        self.send_status(200 if self.headers["Authorization"] == "Bearer secret" else 401)
        self.wfile.write(json.dumps({"data": [{"id": MODEL}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions" or body.keys() - OPENAI_FIELDS:
            self.send_status(400)
            return
        prompt = [word for message in body["messages"] for word in (message["role"], *message["content"].split())]
        if len(prompt) > LONGEST_PROMPT:
            self.send_status(400)
            return
        self.send_status(200)
        with contextlib.suppress(ConnectionError):
            self.stream_reply(prompt, body["max_tokens"])

    def stream_reply(self, prompt, reply_tokens):
        server = self.server
        self.send_chunk(choices=[{"delta": {"role": "assistant", "content": ""}}])
        with server.busy:
            cached = max((shared_length(prompt, sequence) for sequence in server.sequences), default=0)
            server.sequences.append([*prompt, "assistant", *["a"] * reply_tokens])
            time.sleep(PREFILL_S_PER_TOKEN * (len(prompt) - cached))

        # The long stream of the workload `interference` is slower, so that it outlasts the prompt beside it.
        token_s = 0.001 if reply_tokens > 1000 else 0.0001
        for _ in range(reply_tokens):
            with server.busy:
                self.send_chunk(choices=[{"delta": {"content": "a\u2028"}}])  # U+2028 ends a word, and no SSE line.
            time.sleep(token_s)
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": reply_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        self.send_chunk(choices=[], usage=usage)


class PlainServer(ThreadingHTTPServer):
    """Serves only chats, with a key and without timings. A word is a token, and prefill stops all streams."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), PlainHandler)
        self.busy = threading.Lock()
        self.sequences = []  # the words of each prompt and its reply

    def bench(self, out, *options):
        """Runs `strata bench` against this server, and returns its exit status."""
        url = f"http://127.0.0.1:{self.server_port}/v1"
        return main(["bench", "--url", url, "--api-key", "secret", "--out", str(out), *options])


@pytest.fixture
def plain():
    with PlainServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def read_results(folder):
    """Returns results.json, with its rows by name."""
    results = json.loads((folder / "results.json").read_text())
    return results | {"rows": {row["name"]: row for row in results["rows"]}}


@pytest.mark.slow
def test_it_starts_its_own_server(tmp_path):
    (model,) = tiny_models.write(tmp_path / "tiny.gguf", "qwen4exp", metadata={"qwen4exp.context_length": 4096})
    engine_options = ("-m", model, "--device", "cpu", "--max-context", 900)
    workloads = ("--only", "together,prompt-600,prompt-4k,turns,sizes", "--sizes", "16,64,2000")
    process = strata("bench", *engine_options, *workloads, "--clients", 2, "--runs", 1, "--out", tmp_path)
    assert process.stderr == ""
    assert process.returncode == 0

    results = read_results(tmp_path)
    rows = results["rows"]
    assert results["about"]["Random prompts"] == "sent as token ids"
    assert results["about"]["Server"] == strata("--version").stdout.strip()
    assert "CPU" in results["about"]["Server's device"]
    assert "device = cpu, max_context = 900" in results["about"]["Server's settings"]
    assert "port" not in results["about"]["Server's settings"]
    assert rows["ready"]["median"] > 0
    prefill = rows["600-token prompt"]
    assert prefill["clock"] == "server"
    assert 0 < prefill["other_clock"][0] < 1.02 * prefill["median"]
    assert len(rows["2 clients together"]["values"]) == 1
    assert len(rows["small turn: first token"]["values"]) == 5
    assert {row["size"] for row in rows.values()} == {None, 16, 64}
    assert list(results["left_out"]) == ["prompt-4k"]
    assert "4,097 tokens, and has 900" in process.stdout


def test_a_plain_server_is_measured_by_usage_and_the_clock(plain, tmp_path, capsys):
    assert plain.bench(tmp_path, "--runs", "1") == 1
    assert "These workloads failed: text-16k." in capsys.readouterr().err
    assert "secret" not in "".join(path.read_text() for path in tmp_path.iterdir())

    results = read_results(tmp_path)
    assert results["about"]["Server"] == results["about"]["Server's settings"] == "not stated"
    assert "OpenAI's fields only" in results["about"]["Random prompts"]
    assert "client's clock" in results["about"]["Speeds"]
    assert "not stated" in results["about"]["Context"]
    assert "answered 400" in results["left_out"]["text-16k"]

    rows = results["rows"]
    prefill_of_4k_ms = 1000 * 4096 * PREFILL_S_PER_TOKEN
    assert all(row["clock"] != "server" for row in rows.values())
    assert rows["4K prompt"]["median"] < 1 / PREFILL_S_PER_TOKEN
    assert rows["4K text: first token"]["min"] > prefill_of_4k_ms
    assert rows["4K beside a stream: longest pause"]["min"] > prefill_of_4k_ms / 2  # Its start may be seen late.

    # A small turn adds its role and five words. Before it are a role and a tag, the words, and a role and four words.
    assert rows["small turn: fresh"]["values"] == [6] * 5
    assert rows["back to 4K: fresh"]["values"] == [6]
    assert rows["back to 4K: cached"]["values"] == [2 + 4000 + 5]
    assert rows["agent: read again"]["values"] == [0]
    assert 66 < rows["agent: cache hits"]["median"] < 70


def test_only_what_is_selected_is_read(plain, tmp_path):
    assert plain.bench(tmp_path, "--only", "alternating", "--long", "--context", "2000") == 0
    assert len(read_results(tmp_path)["rows"]["back to 1.7K: cached"]["values"]) == 3
    long_prompts = {tuple(sequence[:1000]) for sequence in plain.sequences if len(sequence) > 1000}
    assert len(long_prompts) == 3


def write_results(path, date, waits_ms):
    """Writes a results.json of format version 2, with one row of times and one point of a curve."""
    wait = {"name": "wait", "unit": "ms", "values": waits_ms, "clock": "client", "other_clock": [], "size": None}
    point = wait | {"name": "16 tokens", "values": [5, 7], "size": 16}
    about = {"Model": MODEL, "Date": date}
    path.write_text(json.dumps({"version": 2, "about": about, "rows": [wait, point], "left_out": {}}))


def test_the_report_compares(tmp_path, capsys):
    write_results(tmp_path / "old", date="old", waits_ms=[50.0])
    write_results(tmp_path / "new", date="new", waits_ms=list(range(0, 201, 10)))
    assert main(["bench", f"--results={tmp_path}/new", f"--compare={tmp_path}/old", f"--out={tmp_path}"]) == 0
    assert "Date: new (old: old)" in capsys.readouterr().out
    report = (tmp_path / "report.md").read_text()
    assert "| wait | 100.0 | ms | 0.00 - 200.0 | 190.0 | 21 | client |  | 50.0 | +100.0% |" in report
    assert r"a\<b\>\|c" in report
    assert f"old: {MODEL}, old" in ET.parse(tmp_path / "plot.svg").getroot().itertext()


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
    with contextlib.suppress(SystemExit):  # argparse exits by itself
        assert plain.bench(tmp_path, *options) == 1
    assert message in capsys.readouterr().err
    assert plain.sequences == []


def test_a_server_that_does_not_start_says_why(tmp_path):
    process = strata("bench", "-m", tmp_path, "--parallel", 99, "--out", tmp_path)
    assert process.returncode == 1
    assert "--parallel must be" in process.stderr
