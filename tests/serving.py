"""Starts the real command on loopback."""

import contextlib
import re
import subprocess
import sys

STRATA = [sys.executable, "-m", "strata"]


def strata(*arguments, stdin=None):
    return subprocess.run([*STRATA, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=120)


@contextlib.contextmanager
def serving(*arguments):
    """Yields the server's URL. SIGTERM must end it cleanly."""
    command = [*STRATA, "serve", "--port", "0", "--device", "cpu", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (ready := re.search(r"ready in .* at (\S+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield ready[1]
            process.terminate()
            rest = process.communicate(timeout=5)[1]
            assert process.returncode == 0 and "Traceback" not in rest, rest
        finally:
            process.kill()
