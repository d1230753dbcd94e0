"""Starts the real command on loopback, and speaks to it over plain sockets."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

from support.processes import INTERRUPTIBLE, ask_to_stop

STRATA = [sys.executable, "-m", "strata"]
ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]


def asking(route, content="Hi", **fields):
    """Returns the body of a chat of one message, in the shape that `route` takes."""
    key = "input" if route == "/v1/responses" else "messages"
    return {key: [{"role": "user", "content": content}], **fields}


def strata(*arguments, stdin=""):
    """Runs the command to its end, and returns the completed process."""
    command = [*STRATA, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", timeout=120)


@contextlib.contextmanager
def serving(*arguments, program=STRATA, log=None):
    """Yields the server's URL, and adds its lines to the list `log` as they come. It must stop cleanly when asked."""
    if log is None:
        log = []
    command = [*program, "serve", "--port", "0", "--device", "cpu", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", **INTERRUPTIBLE) as process:
        try:
            while not (ready := re.search(r"ready in .* at (\S+)", "".join(log))):
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
            reader = threading.Thread(target=log.extend, args=[process.stderr])
            reader.start()
            yield ready[1]
            ask_to_stop(process)
            process.wait(timeout=5)
            reader.join()
            assert process.returncode == 0 and "Traceback" not in "".join(log), "".join(log)
        finally:
            process.kill()


def connect(url):
    """Returns a socket to the server at `url`."""
    parts = urlsplit(url)
    return socket.create_connection((parts.hostname, parts.port), timeout=20)


def send_post(url, route, body, *, length=None, version="1.1"):
    """Sends bytes or a JSON value, and returns the socket with the reply unread. `length` may promise more bytes."""
    if not isinstance(body, bytes):
        body = json.dumps(body).encode()
    head = f"POST {route} HTTP/{version}\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection = connect(url)
    connection.sendall(head.encode() + body)
    return connection


def wait_until(condition, timeout_s=20):
    """Calls `condition` until it gives a true value, and returns that value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return value
