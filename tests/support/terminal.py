"""Runs a command in a pseudo-terminal, and shows a test what a user would see on the screen."""

import contextlib
import os
import time

import pexpect
import pyte

ROWS = 24
COLUMNS = 100
UP = "\x1b[A"
ENTER = "\r"
ALT_ENTER = "\x1b\r"
CTRL_C = "\x03"
CTRL_D = "\x04"


def pasted(text):
    """Returns what a terminal sends for a paste, to a program that has asked for pastes to be marked."""
    return "\x1b[200~" + text.replace("\n", ENTER) + "\x1b[201~"


class Terminal:
    """A running command, its screen, and everything that it has written."""

    def __init__(self, process):
        self.process = process
        self.output = ""
        self.screen = pyte.HistoryScreen(COLUMNS, ROWS, history=100_000)
        self.screen.write_process_input = process.send  # the answer to a question for the cursor's place
        self._stream = pyte.Stream(self.screen)

    @property
    def lines(self):
        """The lines that have scrolled away, and then those on the screen."""
        scrolled = ["".join(row[column].data for column in range(COLUMNS)) for row in self.screen.history.top]
        return [line.rstrip() for line in [*scrolled, *self.screen.display]]

    def wait_until(self, condition, timeout_s=90):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, "\n".join(self.lines)
            with contextlib.suppress(pexpect.TIMEOUT):
                self._show(self.process.read_nonblocking(1 << 16, timeout=0.1))

    def wait_for(self, text):
        self.wait_until(lambda: any(text in line for line in self.screen.display))

    def wait_for_prompt(self):
        self.wait_until(lambda: self.screen.display[self.screen.cursor.y].rstrip() == ">")

    def enter(self, keys):
        """Types at the prompt, presses Enter, and returns when the editor has taken the line."""
        self.wait_for_prompt()
        start = len(self.output)
        self.process.send(keys + ENTER)
        self.wait_until(lambda: "\x1b[?2004l" in self.output[start:])  # it no longer asks for marked pastes

    def say(self, keys):
        """Enters a line, and waits for the next prompt."""
        self.enter(keys)
        self.wait_for_prompt()

    def wait_for_exit(self):
        """Returns the exit status."""
        self._show(self.process.read())
        return self.process.wait()

    def _show(self, text):
        self.output += text
        self._stream.feed(text)


@contextlib.contextmanager
def in_terminal(*command):
    """Yields a Terminal with the command in it."""
    environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
    program, *arguments = map(str, command)
    process = pexpect.spawn(
        program,
        arguments,
        env=environment | {"TERM": "xterm"},
        dimensions=(ROWS, COLUMNS),
        encoding="utf-8",
        timeout=90,
    )
    with contextlib.closing(process):
        yield Terminal(process)
