"""Prints a reply as it comes: as Markdown on a terminal, and as plain text in a pipe.

Only answers go to standard output, so that it can be piped on. Reasoning, statistics and notes go to standard error.
"""

import contextlib
import sys
from collections.abc import AsyncIterator

import trio
from rich.console import Console

from strata.api.cli.control_characters import inert
from strata.api.cli.live_markdown import LiveMarkdown
from strata.errors import ungrouped
from strata.events import Finish

_MS_PER_S = 1000


def print_note(text: str) -> None:
    """Prints a line that is no part of an answer. It may quote a server."""
    print(inert(text), file=sys.stderr, flush=True)


class ReplyPrinter:
    """Prints one reply, and keeps its text as the model wrote it."""

    def __init__(self) -> None:
        self.answer = ""
        self.reasoning = ""
        self._reasoning_console = Console(stderr=True, style="dim", highlight=False)
        console = Console()
        is_terminal = console.file.isatty() and not console.is_dumb_terminal
        self._markdown = LiveMarkdown(console) if is_terminal else None

    @contextlib.asynccontextmanager
    async def printing(self) -> AsyncIterator[None]:
        """The reply is added within this block. However that is left, all of its text is printed, with a line's end."""
        has_finished = False
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    if self._markdown:
                        nursery.start_soon(self._markdown.draw_forever)
                    yield
                    has_finished = True
                    nursery.cancel_scope.cancel()
        finally:
            if self.reasoning and not self.answer:
                self._reasoning_console.out("")
            if self._markdown:
                self._markdown.finish()
            elif self.answer or has_finished:
                print(flush=True)

    def add_reasoning(self, text: str) -> None:
        if text:
            self.reasoning += text
            self._reasoning_console.out(inert(text), end="")

    def add_answer(self, text: str) -> None:
        if not text:
            return
        if self.reasoning and not self.answer:
            self._reasoning_console.out("\n")
        self.answer += text
        if self._markdown:
            self._markdown.add(inert(text))
        else:
            print(inert(text), end="", flush=True)

    def print_statistics(self, finish: Finish) -> None:
        parts = [f"{finish.reply_tokens} tokens"]
        if finish.reply_ms:
            parts.append(f"{_MS_PER_S * finish.decoded_tokens / finish.reply_ms:.1f} tok/s")
        if finish.reason == "length":
            parts.append("cut off")
        self._reasoning_console.out(f"[{', '.join(parts)}]")
