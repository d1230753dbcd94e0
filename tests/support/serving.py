"""Starts the real command on loopback."""

import contextlib
import re
import subprocess
import sys
import threading

STRATA = [sys.executable, "-m", "strata"]
ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]


def asking(route, content="Hi", **fields):
    """The body of a chat of one message."""
    return {"input" if route == "/v1/responses" else "messages": [{"role": "user", "content": content}], **fields}


def strata(*arguments, stdin=""):
    return subprocess.run([*STRATA, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=120)


@contextlib.contextmanager
def serving(*arguments, program=STRATA, log=None):
    """Yields the server's URL, and adds its lines to the list `log` as they come. SIGTERM must end it cleanly."""
    log = [] if log is None else log
    command = [*program, "serve", "--port", "0", "--device", "cpu", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (ready := re.search(r"ready in .* at (\S+)", "".join(log))):
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
            reader = threading.Thread(target=log.extend, args=[process.stderr])
            reader.start()
            yield ready[1]
            process.terminate()
            process.wait(timeout=5)
            reader.join()
            assert process.returncode == 0 and "Traceback" not in "".join(log), "".join(log)
        finally:
            process.kill()
