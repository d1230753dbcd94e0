"""`strata run`: one reply, or a chat in the terminal, with a model that it loads or with a running server."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import trio

from strata.api.cli.configure import configure
from strata.api.cli.control_characters import inert
from strata.api.cli.conversation import Conversation, read_picture
from strata.api.cli.piped_text import read_piped_text
from strata.api.cli.printing import print_note
from strata.api.cli.responders import EngineResponder, Responder, open_server
from strata.errors import RequestError, SetupError, StrataError
from strata.settings.configuration import Configuration
from strata.settings.fields import DEFAULT_MODEL, FIELDS
from strata.settings.sampling_options import HELP, SAMPLING_PREFIX
from strata.settings.sources import FLAGS, read_flags

if TYPE_CHECKING:
    from strata.api.embedded.start import Hooks

log = logging.getLogger(__name__)
# A request has fields with the same names as these settings, but for the prefix.
_REQUEST_SETTINGS = ("reasoning_effort", "reasoning_budget_tokens", *(SAMPLING_PREFIX + option for option in HELP))
_Opening = contextlib.AbstractAsyncContextManager[Responder]


def main(arguments: argparse.Namespace, hooks: "Hooks | None") -> None:
    opening: _Opening
    if arguments.url is None:
        if arguments.api_key is not None:
            raise SetupError("--api-key is the key of a running server. Name that server with --url.")
        opening = _open_engine(configure(arguments), hooks)
    else:
        api_key = arguments.api_key or os.getenv("STRATA_API_KEY")
        opening = open_server(arguments.url, api_key, _request_fields(arguments))
    pictures = [read_picture(name) for name in arguments.image]
    try:
        trio.run(_run, opening, arguments.prompt, arguments.system or "", pictures)
    except StrataError as error:  # its message may quote a server, or a model's template
        error.args = (inert(str(error)),)
        raise


def _request_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the settings that a request can carry. A flag that only a start could obey raises SetupError."""
    refused = [spelling for spelling, _ in arguments.flags if FLAGS[spelling] not in _REQUEST_SETTINGS]
    if arguments.config is not None:
        refused.append("--config")
    if refused:
        raise SetupError(f"With --url, the server has the model and its settings. Leave out {refused[0]}.")
    fields = {}
    for name, given in read_flags(arguments.flags).values.items():
        is_default = name in FIELDS and given.value == FIELDS[name].default
        if not is_default:
            fields[name.removeprefix(SAMPLING_PREFIX)] = given.value
    return fields


@contextlib.asynccontextmanager
async def _open_engine(configuration: Configuration, hooks: "Hooks | None") -> AsyncIterator[Responder]:
    from strata.api.embedded.start import NO_HOOKS, start_engine  # slow to import, and --url does without it

    async with start_engine(configuration, hooks or NO_HOOKS) as engine:
        if engine.info.cards and configuration.service.model == DEFAULT_MODEL:
            log.info("this is the small default model; `strata models` names the Flash-Next file to pass with -m")
        yield EngineResponder(engine)


async def _run(opening: _Opening, prompt: str | None, system: str, pictures: list[str]) -> None:
    """Answers `prompt`, with any piped text before it. Without a prompt, it chats."""
    if prompt is not None:
        piped = await read_piped_text()
        prompt = "\n\n".join(text for text in (piped, prompt) if text)

    async with opening as responder:
        conversation = Conversation(responder, system, pictures)
        if prompt is not None:
            await conversation.say(prompt)
        elif sys.stdin is None:  # the caller has closed it
            return
        elif _has_terminal():
            from strata.api.cli.terminal_chat import TerminalChat  # slow to import, and a script does without it

            await TerminalChat(conversation).run()
        else:
            await _answer_each_line(conversation)


def _has_terminal() -> bool:
    """Tells whether a user types, and can see an editor."""
    return sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty())


async def _answer_each_line(conversation: Conversation) -> None:
    """Chats until standard input ends. A turn that is refused is reported, and stays out of the history."""
    while line := await _read_line():
        if not line.strip():
            continue
        try:
            await conversation.say(line.strip())
        except RequestError as error:
            print_note(f"strata: {error}")


async def _read_line() -> str:
    try:
        return await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
    except UnicodeDecodeError as error:
        raise RequestError(f"Standard input is not {error.encoding} text. Convert it with iconv.") from None
