"""How the server treats its connections: closing them, HTTP/2, proxies, and clients that leave, stall or flood."""

import contextlib
import functools
import json
import shutil
import socket
import subprocess
import time

import anthropic
import h2.config
import h2.connection
import h2.events
import httpx
import openai
import pytest
import trio
import trio.testing
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.routing import Mount

import strata
from strata.api.http.access import Access
from strata.api.http.app import build_app
from strata.api.http.asgi import StreamWriter, while_connected
from strata.api.http.bodies import BodyReader
from strata.api.http.connections import serve_connections
from strata.api.http.exchange import MAX_BODY_BYTES
from support import scripted
from support.serving import ROUTES, asking, connect, send_post, serving, wait_until

# Each token's chunk is about 2 kB, so that the sockets' buffers fill soon.
WORDY = {"prompt": "a", "ignore_eos": True, "stream": True, "logprobs": 20, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted.scripted_server(tmp_path_factory.mktemp("connections")) as server:
        yield server


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_an_http_1_0_reply_ends_with_its_connection(server, route, stream):
    with send_post(server.url, route, asking(route, max_tokens=2, stream=stream), version="1.0") as connection:
        assert b'"timings"' in read_to_end(connection)


def test_an_http_1_0_calibration_ends_with_its_connection(server):
    with send_post(server.url, "/calibrate?rounds=2", b"", version="1.0") as connection:
        assert read_to_end(connection).endswith(b'{"done": true}\n')


def test_a_connection_is_kept_alive_after_a_generation(server):
    with httpx.Client(base_url=server.url, timeout=10) as http:
        replies = [http.post(ROUTES[0], json=asking("", max_tokens=2, stream=stream)) for stream in (True, False, True)]
        assert len({reply.extensions["network_stream"] for reply in replies}) == 1


def test_a_refusal_reaches_a_client_that_first_sends_its_whole_body(server):
    with send_post(server.url, "/nowhere", b" " * (20 << 20)) as connection:
        assert read_to_end(connection).startswith(b"HTTP/1.1 404")


@pytest.fixture
def nginx(server, tmp_path):
    """Yields the URL of an nginx with its default proxy settings, which speak HTTP/1.0 to the server."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = "".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    site = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {server.url}; }} }}"
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {folders} {site} }}"
    )
    url = f"http://127.0.0.1:{port}"

    def is_up():
        with contextlib.suppress(httpx.ConnectError):
            return httpx.get(url + "/health").is_success

    with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(is_up)
            server.says("</think>\n\n" + scripted.call("ls", dir="src"), after={"main.py": "</think>\n\nOne file."})
            yield url
        finally:
            server.says(None)
            process.terminate()


def test_openais_sdk_streams_a_tool_round_behind_nginx(nginx):
    client = openai.OpenAI(base_url=nginx + "/v1", api_key="none", max_retries=0, timeout=10)
    messages = [scripted.said("user", "What is in src?")]

    def turn():
        tools = [{"type": "function", "function": scripted.LS}]
        with client.chat.completions.stream(model="any", messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0].message

    (call,) = turn().tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("ls", {"dir": "src"})
    messages.append(scripted.called(call.id, "ls", call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "main.py"})
    assert turn().content == "One file."


def test_anthropics_sdk_streams_a_tool_round_behind_nginx(nginx):
    client = anthropic.Anthropic(base_url=nginx, api_key="none", max_retries=0, timeout=10)
    messages = [scripted.said("user", "What is in src?")]

    def turn():
        tools = [{"name": "ls", "input_schema": scripted.LS["parameters"]}]
        options = {"max_tokens": 200, "thinking": {"type": "adaptive"}}
        with client.messages.stream(model="any", messages=messages, tools=tools, **options) as stream:
            return stream.get_final_message().content[-1]

    call = turn()
    assert (call.name, call.input) == ("ls", {"dir": "src"})
    messages.append(
        scripted.said("assistant", [{"type": "tool_use", "id": call.id, "name": "ls", "input": call.input}])
    )
    messages.append(scripted.said("user", [{"type": "tool_result", "tool_use_id": call.id, "content": "main.py"}]))
    assert turn().text == "One file."


class Http2:
    """A cleartext HTTP/2 client whose frames a test sends one by one."""

    def __init__(self, connection):
        self._socket = connection
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(validate_outbound_headers=False))
        self.h2.initiate_connection()

    def open(self, method, path, *, ends=True):
        stream_id = self.h2.get_next_available_stream_id()
        headers = [(":method", method), (":path", path), (":scheme", "http"), (":authority", "localhost")]
        self.h2.send_headers(stream_id, headers, end_stream=ends)
        return stream_id

    def status_of(self, stream_id):
        """Reads until the stream has ended. Returns None if it was reset, or if the connection closed."""
        self._socket.sendall(self.h2.data_to_send())
        status = None
        while data := self._socket.recv(1 << 16):
            for event in self.h2.receive_data(data):
                if getattr(event, "stream_id", None) != stream_id:
                    continue
                if isinstance(event, h2.events.ResponseReceived):
                    status = int(dict(event.headers)[b":status"])
                if isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                    return status
        return None


@pytest.fixture
def http2(server):
    with connect(server.url) as connection:
        yield Http2(connection)


def test_an_http_2_request_that_is_refused_before_its_body_ends_nothing_else(http2):
    refused = http2.open("POST", "/nowhere", ends=False)
    assert http2.status_of(refused) == 404
    time.sleep(0.1)  # for the server to forget the stream
    http2.h2.send_data(refused, b"{}", end_stream=True)
    assert http2.status_of(http2.open("GET", "/health")) == 200


def test_an_http_2_body_that_is_not_read_blocks_no_other_stream(http2):
    refused = http2.open("POST", "/nowhere", ends=False)
    for _ in range(100):
        http2.h2.send_data(refused, b" ")
    assert http2.status_of(http2.open("GET", "/health")) == 200


@pytest.mark.parametrize("method, path, status", [("GET", "/été", 404), ("GÉT", "/health", None)])
def test_an_http_2_request_that_is_not_ascii_ends_nothing_else(http2, method, path, status):
    assert http2.status_of(http2.open(method.encode(), path.encode())) == status
    assert http2.status_of(http2.open("GET", "/health")) == 200


@pytest.mark.parametrize(
    "headers",
    [
        b"Connection: upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: A",
        b"Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: \xff",
    ],
    ids=["h2c", "websocket"],
)
def test_an_error_in_a_connection_ends_only_that_connection(server, headers):
    with connect(server.url) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n%s\r\n\r\n" % headers)
        read_to_end(connection)
    assert httpx.get(server.url + "/health").status_code == 200


@pytest.mark.slow
def test_requests_whose_clients_have_left_are_not_tokenized(tmp_path):
    slow = asking("", chat_template_kwargs={"slow": True})
    with serving("-m", scripted.write_model(tmp_path, scripted.SLOW)) as url:
        assert httpx.post(url + "/tokenize", json={}, timeout=60).status_code == 200
        for route in [ROUTES[0], "/v1/messages/count_tokens"] * 5:
            with send_post(url, route, slow):
                time.sleep(0.05)
        # Rendering all ten would take 50 s.
        assert httpx.post(url + ROUTES[0], json=asking("", max_tokens=1), timeout=25).status_code == 200


def test_the_bodies_that_wait_are_bounded_together(server):
    def post_large():
        return httpx.post(server.url + "/tokenize", content=b"{}".ljust(8 << 20), timeout=30)

    with contextlib.ExitStack() as uploads:
        for _ in range(4):
            unfinished = send_post(server.url, "/tokenize", bytes(MAX_BODY_BYTES - 1), length=MAX_BODY_BYTES)
            uploads.enter_context(unfinished)
        time.sleep(0.5)  # for the server to read what the sockets still hold
        refusal = post_large()
        assert (refusal.status_code, refusal.headers.get("retry-after")) == (429, "1")
        assert httpx.post(server.url + "/tokenize", json={}).status_code == 200, "small bodies still pass"
    wait_until(lambda: post_large().status_code == 200)


@pytest.mark.slow
def test_sigterm_ends_a_server_whose_client_has_stopped_reading(tmp_path):
    with contextlib.ExitStack() as outer, serving("-m", scripted.write_model(tmp_path)) as url:
        outer.enter_context(send_post(url, "/v1/completions", WORDY))
        wait_until(lambda: httpx.get(url + "/stats").json()["generated"] > 5000, timeout_s=120)


async def test_a_client_that_has_stopped_reading_is_dropped(nursery):
    has_left = trio.Event()

    async def write_for_ever(writer):
        await writer.start()
        while True:
            await writer.write("a" * 4096)

    async def respond(scope, receive, send):
        with contextlib.suppress(ClientDisconnect):
            await while_connected(receive, write_for_ever, StreamWriter(send, "text/plain"))
        has_left.set()

    app = Starlette(routes=[Mount("/", respond)])
    listener = socket.create_server(("127.0.0.1", 0))
    (url,) = await nursery.start(functools.partial(serve_connections, app, listener, idle_timeout_s=0.5))
    with send_post(url, "/", b""), trio.fail_after(20):
        await has_left.wait()


async def test_a_reply_that_is_sent_just_as_its_connection_is_closed_is_no_error(nursery, monkeypatch):
    """A client that leaves in the middle of its body makes Hypercorn close. Here that lasts until the reply is sent."""
    is_closing = trio.Event()
    has_replied = trio.Event()
    errors = []

    async def send_eof_slowly(stream):
        with stream._send_conflict_detector:
            is_closing.set()
            await has_replied.wait()

    async def respond(scope, receive, send):
        await send({"type": "http.response.start", "status": 413, "headers": []})
        connection.shutdown(socket.SHUT_WR)
        await is_closing.wait()
        try:
            await send({"type": "http.response.body", "body": b"too large", "more_body": True})
        except Exception as error:
            errors.append(error)
        has_replied.set()

    monkeypatch.setattr(trio.SocketStream, "send_eof", send_eof_slowly)
    app = Starlette(routes=[Mount("/", respond)])
    (url,) = await nursery.start(serve_connections, app, socket.create_server(("127.0.0.1", 0)))
    with send_post(url, "/", b"{", length=100) as connection, trio.fail_after(20):
        await has_replied.wait()
    assert not errors


async def test_an_upload_that_has_stalled_is_refused(models):
    async def stalled_body():
        yield b"{"
        await trio.sleep_forever()

    app = build_app(Access(), BodyReader(stall_timeout_s=0.1))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    async with strata.open_engine(models["granitemoe"], device="cpu", pool_workers=1) as app.state.engine:
        with trio.fail_after(20):
            assert (await http.post("/tokenize", content=stalled_body())).status_code == 408


async def test_a_client_that_leaves_just_as_its_prompt_is_ready_is_not_served():
    """The server reports a disconnect only once, so whoever takes that message has to act on it."""
    to_app, from_client = trio.open_memory_channel(1)

    async def prepare():
        await trio.testing.wait_all_tasks_blocked()
        to_app.send_nowait({"type": "http.disconnect"})
        return "the prompt"

    with pytest.raises(ClientDisconnect):
        await while_connected(from_client.receive, prepare)
