"""Renders Markdown on a terminal while it is being written.

A block, such as a paragraph or a table, is printed for good once the next has begun. Only the last block is drawn again
as it grows, and only as much of it as fits on the screen, since a terminal cannot erase what has scrolled away.
"""

import time
from typing import ClassVar

import trio
from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax

from strata.api.cli.control_characters import inert

_LEAST_PAUSE_S = 0.08
_LONGEST_PAUSE_S = 1.0  # the first drawing of code is slow only because it imports the lexer
_PAUSE_PER_DRAWING_S = 20  # for each second that a drawing took, since it holds up the loop that feeds the GPU
_FREE_ROWS = 2  # below the last block, for the cursor

# Rich's own parser drops whatever looks like HTML, such as the <int> of List<int>.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


class _Code(CodeBlock):
    """Code in the terminal's own colours and without a margin, so that it can be copied as it stands."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip()
        yield Syntax(code, self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Markdown(Markdown):
    """Markdown that keeps the model's line breaks, and shows where each link leads."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"fence": _Code, "code_block": _Code}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False, inline_code_theme="ansi_dark")
        self.parsed = _PARSER.parse(text)
        for block in self.parsed:
            for token in block.children or ():
                if token.type == "softbreak":
                    token.type = "hardbreak"
                token.content = inert(token.content)  # the parser decodes escapes, such as the %1B of <http://a/%1B>


def _last_block(text: str) -> Token | None:
    """Returns the opening token of the last block that begins in a whole line. Half a line may yet change its kind."""
    whole_lines = text[: text.rfind("\n") + 1]
    openings = [token for token in _PARSER.parse(whole_lines) if token.level == 0 and token.map]
    return openings[-1] if openings else None


def _without_padding(line: list[Segment]) -> list[Segment]:
    """Rich fills each line with spaces, which would be copied with it and would wrap in a narrowed window."""
    text = "".join(segment.text for segment in line)
    return Segment.adjust_line_length(line, Segment(text.rstrip()).cell_length)


class LiveMarkdown:
    """One text on a terminal. It owns the console from the first drawing until `finish`."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._unprinted = ""
        self._has_printed = False
        self._has_grown = trio.Event()

    def add(self, text: str) -> None:
        """Adds to the text, which must hold no control characters."""
        self._unprinted += text
        self._has_grown.set()

    async def draw_forever(self) -> None:
        while True:
            await self._has_grown.wait()
            self._has_grown = trio.Event()
            began_at = time.perf_counter()
            self._draw()
            pause_s = _PAUSE_PER_DRAWING_S * (time.perf_counter() - began_at)
            await trio.sleep(min(max(pause_s, _LEAST_PAUSE_S), _LONGEST_PAUSE_S))

    def finish(self) -> None:
        """Prints the rest for good, and gives the cursor back."""
        self._live.update("")
        self._live.stop()
        self._print(self._unprinted)

    def _draw(self) -> None:
        rows = max(self._console.height - _FREE_ROWS, 1)
        lines = self._unprinted.split("\n")
        block = _last_block(self._unprinted)
        if block and block.map:
            start = block.map[0]
            self._print("\n".join(lines[:start]))
            lines = lines[start:]
            self._unprinted = "\n".join(lines)
            is_still_open = block.map[1] - start >= len(lines) - 1
            if block.type == "fence" and is_still_open:
                lines = [lines[0], *lines[1:][-rows:]]  # to highlight what is off the screen would take long
        self._live.update(SegmentLines(self._rendered("\n".join(lines))[-rows:], new_lines=True))
        self._live.start()
        self._live.refresh()

    def _print(self, text: str) -> None:
        if lines := self._rendered(text):
            self._console.print(SegmentLines(lines, new_lines=True), end="")
            self._has_printed = True

    def _rendered(self, text: str) -> list[list[Segment]]:
        """Returns the lines of some blocks, with one blank line between them and those before."""
        lines = [_without_padding(line) for line in self._console.render_lines(_Markdown(text), pad=False)]
        filled = [index for index, line in enumerate(lines) if Segment.get_line_length(line)]
        if not filled:
            return []
        lines = lines[filled[0] : filled[-1] + 1]
        return [[], *lines] if self._has_printed else lines
