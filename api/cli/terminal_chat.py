"""The chat of `strata run` with a user at a terminal: the line editor, the commands, and Ctrl-C."""

import contextlib
import functools
import re
import shlex
import signal
import threading
from collections.abc import AsyncIterator
from pathlib import Path

import trio
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from strata.api.cli.conversation import Conversation, read_picture
from strata.api.cli.printing import print_note
from strata.errors import RequestError, StrataError, ungrouped

_HELP = """\
/system TEXT  sets the system prompt; alone it shows the prompt, and /system off removes it
/image FILE   adds a picture to the next message
/clear        forgets the chat so far, but not the system prompt
/bye          leaves, as Ctrl-D does
/help         shows this
Alt+Enter starts a new line, Up recalls earlier messages, and Ctrl-C stops a reply."""
_COMMAND = re.compile(r"/([a-zA-Z?]+)(?:\s+(.*))?", re.DOTALL)  # a message may begin with a path, such as /etc/hosts
_LEAVING_COMMANDS = ("bye", "exit", "quit")
_CLOSING_TIMEOUT_S = 1


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def start_new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


class _LineEditor:
    """Reads messages. prompt_toolkit runs on asyncio, so it gets a thread while the engine goes on in this one."""

    def __init__(self) -> None:
        self._session: PromptSession[str] = PromptSession(
            "> ",
            prompt_continuation="  ",
            key_bindings=_key_bindings(),
            output=create_output(always_prefer_tty=True),  # standard output may be a pipe
        )

    async def read(self) -> str | None:
        """Returns the next message, or None for Ctrl-D. Cancellation closes the editor, which restores the terminal."""
        has_closed = threading.Event()
        try:
            return await trio.to_thread.run_sync(self._prompt, has_closed, abandon_on_cancel=True)
        except trio.Cancelled:
            app = self._session.app
            if app.loop:
                app.loop.call_soon_threadsafe(functools.partial(app.exit, result=""))
            has_closed.wait(_CLOSING_TIMEOUT_S)
            raise

    def _prompt(self, has_closed: threading.Event) -> str | None:
        try:
            return self._session.prompt(handle_sigint=False)
        except KeyboardInterrupt:  # the editor raises it for the key, and no signal is sent
            print_note("Use /bye or Ctrl-D to leave.")
            return ""
        except EOFError:
            return None
        finally:
            has_closed.set()


def _file_name(typed: str) -> str:
    """Returns the name of a file as it was typed, or as a terminal quotes a file that is dropped on it."""
    if re.fullmatch(r'".*"', typed):  # Windows does not escape its backslashes
        return typed[1:-1]
    with contextlib.suppress(OSError, ValueError):  # a name that is too long, or a single quote
        if not Path(typed).exists() and typed[0] in "'/~." and len(words := shlex.split(typed)) == 1:
            return words[0]
    return typed


class TerminalChat:
    """Takes turns between the user and the model. It owns the terminal and SIGINT while it runs."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._reply_scope = trio.CancelScope()  # of the latest reply

    async def run(self) -> None:
        """Returns when the user leaves."""
        with ungrouped(), trio.open_signal_receiver(signal.SIGINT) as interrupts:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._stop_replies, interrupts)
                await self._take_turns()
                nursery.cancel_scope.cancel()

    async def _stop_replies(self, interrupts: AsyncIterator[int]) -> None:
        async for _ in interrupts:
            self._reply_scope.cancel()

    async def _take_turns(self) -> None:
        editor = _LineEditor()
        print_note("Type a message, or /help.")
        while (typed := await editor.read()) is not None:
            command = _COMMAND.fullmatch(typed.rstrip())
            try:
                if command and command[1].lower() in _LEAVING_COMMANDS:
                    return
                if command:
                    print_note(self._obey(command[1].lower(), command[2] or ""))
                elif typed.strip():
                    await self._say(typed.rstrip().lstrip("\n"))
            except StrataError as error:
                print_note(f"strata: {error}")

    async def _say(self, text: str) -> None:
        self._reply_scope = trio.CancelScope()
        with self._reply_scope:
            await self._conversation.say(text)
        if self._reply_scope.cancelled_caught:
            print_note("[stopped]")

    def _obey(self, name: str, argument: str) -> str:
        """Carries out a command, and returns what to tell the user."""
        conversation = self._conversation
        match name, argument:
            case ("help" | "?", _):
                return _HELP
            case ("clear", _):
                conversation.clear()
                return "The chat is cleared."
            case ("system", ""):
                return conversation.system or "There is no system prompt."
            case ("system", "off"):
                conversation.system = ""
                return "The system prompt is removed."
            case ("system", text):
                conversation.system = text
                return "The system prompt is set."
            case ("image", ""):
                raise RequestError("Name a file, as in /image photo.jpg.")
            case ("image", typed):
                conversation.pictures.append(read_picture(_file_name(typed)))
                return "The picture goes with your next message."
        raise RequestError(f"There is no command /{name}. See /help, or begin with a space to send this.")
