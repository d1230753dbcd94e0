"""Tells a reply's reasoning and tool calls from its answer, as the reply is written.

A call that opens with its tag in the answer's prose is streamed at once. Any other call is doubtful: one in the
reasoning, one in quoted text, and one without its opening tag. Doubtful calls are held back, and count only if they
are complete, name declared tools and are the last thing that the model says. DSML is the exception in that
an unquoted call ends the reasoning, since DeepSeek's models often leave out its closing tag.
"""

import re
from collections.abc import Callable, Mapping

import attrs

from strata.events import Reasoning
from strata.text.call_parser import CallEvent, CallParser, CallRules
from strata.text.dialect import HERMES, Dialect
from strata.text.markup import spelled_out
from strata.text.quoting import QuoteTracker
from strata.text.scanner import END, SPACE, Ending, Scanner, Steps
from strata.text.tool_schemas import ParameterTypes

Part = str | Reasoning | CallEvent  # A plain text belongs to the answer.

_NEWLINES = re.compile(r"\n*")


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """What a reply may hold besides its answer. By default all of a reply is its answer."""

    dialect: Dialect = HERMES
    starts_reasoning: bool = False  # The prompt has opened the reasoning.
    may_reason: bool = False  # The reply may open the reasoning itself.
    tools: Mapping[str, ParameterTypes] = attrs.Factory(dict)
    one_call: bool = False  # The first complete call ends the reply.
    is_constrained: bool = False  # A grammar or a reasoning budget limits the tokens.
    is_json: bool = False  # The answer is JSON, so a tag inside it is just text.
    are_calls_checked: bool = False  # A grammar checks the calls, so markup that it does not see is no call.


class ReplyParser:
    """Splits one reply into parts. The reply's `ReplyText` owns it.

    The reasoning and the answer are separate texts. Only their tokens open and close the reasoning, so the owner
    reports those through `open_reasoning` and `close_reasoning`, and tags that are spelled out are ordinary text.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._call_tags = form.dialect.calls.tags
        self._reasoning = Scanner()
        self._answer = Scanner()
        self._quotes = QuoteTracker()
        self._parts: list[Part] = []
        self._steps = self._read_reply()
        self._has_reasoning = form.starts_reasoning
        self.is_reasoning = form.starts_reasoning
        self.is_over = False  # The calls have ended the reply, whatever the model would go on to write.

    @property
    def may_open_reasoning(self) -> bool:
        """Whether the reply may reason and has said nothing yet."""
        return self._form.may_reason and not self._has_reasoning and bool(SPACE.fullmatch(self._answer.text))

    def open_reasoning(self) -> None:
        self._answer.text = ""
        self._has_reasoning = True
        self.is_reasoning = True

    def close_reasoning(self, last_text: str) -> None:
        self._reasoning.text += last_text
        self._reasoning.ending = "stop"
        self.is_reasoning = False

    def feed(self, text: str, ending: Ending | None = None) -> list[Part]:
        """Returns the parts that this text decides. The last piece comes with the reason why it is the last."""
        scanner = self._reasoning if self.is_reasoning else self._answer
        scanner.text += text
        scanner.ending = ending
        self._answer.ending = ending
        next(self._steps, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def _say(self, text: str) -> None:
        if text:
            self._parts.append(spelled_out(text))
            self._quotes.add(text)

    def _think(self, text: str) -> None:
        self._parts.append(Reasoning(spelled_out(text)))
        self._quotes.add(text)

    def _read_reply(self) -> Steps[None]:
        while self.may_open_reasoning and not self._answer.ending:
            yield
        if self._has_reasoning:
            yield from self._read_reasoning()
            self._quotes = QuoteTracker()
            yield from self._answer.take_run(_NEWLINES)
        yield from self._read_answer()

    def _read_reasoning(self) -> Steps[None]:
        scanner = self._reasoning
        # No grammar checks the reasoning. Where calls must be checked, the model has to write them in the answer.
        tags = self._call_tags if self._form.tools and not self._form.are_calls_checked else ()
        # Where the template will not trim the reasoning, only the exact text lets the next prompt extend this one.
        is_padded = self._form.dialect.pads_reasoning
        if is_padded:
            yield from scanner.take_run(SPACE)
        while tag := (yield from scanner.emit_until(tags, self._think, str.rstrip if is_padded else str)):
            start = scanner.position
            if (yield from self._does_call_end_reasoning()):
                self._answer.text = scanner.text[start:]
                self.is_reasoning = False
                return
            calls = yield from self._read_doubtful_calls(scanner)
            if not calls:
                self._think(scanner.take_through(tag))
            elif (yield from scanner.is_ahead(END)) and (yield from self._answer.take(END)):
                self._parts += calls
            else:
                self._think(scanner.text[start : scanner.position])

    def _does_call_end_reasoning(self) -> Steps[bool]:
        # A budget counts on, and might close the reasoning in the middle of the call.
        if self._form.is_constrained or self._quotes.is_quoted:
            return False
        return (yield from self._call_parser(self._reasoning, self._parts.append, is_doubtful=True).is_call_ahead())

    def _read_answer(self) -> Steps[None]:
        scanner = self._answer
        parser = self._call_parser(scanner, self._parts.append, is_doubtful=False)
        while self._form.tools and (yield from self._read_calls(parser)):
            if self.is_over:
                return
        if not self._form.tools or self._form.is_json:
            yield from scanner.emit_until((), self._say, str.rstrip if parser.started else str)
            return
        tags = (*self._call_tags, *parser.UNTAGGED_STARTS)
        while tag := (yield from scanner.emit_until(tags, self._say, str.rstrip)):
            place = self._quotes.after(scanner.text[scanner.position : scanner.start_of(tag)])
            if tag not in self._call_tags or place.is_quoted:
                yield from self._settle_doubtful_calls(tag, place)
            elif not (yield from self._read_calls(parser)):
                self._say(scanner.take_through(tag))
            elif self.is_over:
                return
        if not parser.started:
            self._say(scanner.take_through(END))

    def _read_calls(self, parser: CallParser) -> Steps[bool]:
        """Streams the calls that come next in the answer. Returns whether there were any, or the start of one."""
        has_started = yield from parser.read_tagged()
        self.is_over = parser.has_ended_reply
        return has_started or self.is_over

    def _settle_doubtful_calls(self, tag: str, place: QuoteTracker) -> Steps[None]:
        """Reads what starts with `tag` in the answer, as calls if they end the turn and otherwise as text.

        A quotation can thus hold real calls only if the model forgot to close it.
        """
        scanner = self._answer
        start = scanner.position
        is_json_in_prose = tag.startswith(("{", "[")) and not place.starts_line
        may_count = not (place.starts_quote or place.follows_backtick or is_json_in_prose)
        calls = yield from self._read_doubtful_calls(scanner)
        if not calls:
            self._say(scanner.take_through(tag))
        elif may_count and (yield from scanner.take(END)):
            self._parts += calls
        else:
            self._say(scanner.text[start : scanner.position])

    def _read_doubtful_calls(self, scanner: Scanner) -> Steps[list[CallEvent]]:
        """Takes the complete calls to declared tools that come next, and returns their events without emitting them."""
        calls: list[CallEvent] = []
        # The grammar of a JSON syntax notices a call only by its tag.
        takes_untagged = self._form.dialect.calls.is_xml or not self._form.are_calls_checked
        while True:
            start = scanner.position
            events: list[CallEvent] = []
            parser = self._call_parser(scanner, events.append, is_doubtful=True)
            has_started = yield from parser.read_tagged()
            if not has_started and takes_untagged:
                has_started = yield from parser.read_untagged()
            if not has_started or parser.completed < parser.started:
                scanner.position = start
                return calls
            calls += events

    def _call_parser(self, scanner: Scanner, emit: Callable[[CallEvent], object], *, is_doubtful: bool) -> CallParser:
        form = self._form
        syntax = form.dialect.calls
        rules = CallRules(
            tools=form.tools,
            # A plain call to an unknown tool is passed on, so that the client can tell the model of its mistake.
            takes_undeclared=not is_doubtful,
            takes_xml=syntax.is_xml or not form.are_calls_checked,
            takes_json=not syntax.is_xml or not form.are_calls_checked,
            values_may_show_calls=not form.are_calls_checked,
        )
        return syntax.parser(scanner, rules, emit)
