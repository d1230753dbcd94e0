"""`strata run`: one reply, or a chat in the terminal.

Only answers go to standard output, so that it can be piped on. Reasoning and statistics go to standard error.
"""

import argparse
import sys

import trio
from rich.console import Console

from strata.api.cli.configure import configure
from strata.api.cli.piped_text import read_piped_text
from strata.api.embedded.engine import Engine
from strata.api.embedded.start import NO_HOOKS, Hooks, start_engine
from strata.errors import RequestError
from strata.events import Finish, Reasoning, Text
from strata.settings.configuration import Configuration

Message = dict[str, str]
_MS_PER_S = 1000
_REASONING_CONSOLE = Console(stderr=True, style="dim", highlight=False)


def main(arguments: argparse.Namespace, hooks: Hooks | None) -> None:
    trio.run(run, configure(arguments), arguments.prompt, hooks or NO_HOOKS)


async def run(configuration: Configuration, prompt: str | None, hooks: Hooks) -> None:
    """Answers `prompt`, with any piped text before it. Without a prompt, each line of standard input is a turn."""
    if prompt is not None:
        piped = await read_piped_text()
        prompt = "\n\n".join(text for text in (piped, prompt) if text)

    async with start_engine(configuration, hooks) as engine:
        if prompt is None:
            await _chat(engine)
        else:
            await _print_reply(engine, [{"role": "user", "content": prompt}])


async def _chat(engine: Engine) -> None:
    """Chats until standard input ends. A turn that is refused is reported, and stays out of the history."""
    history: list[Message] = []
    while line := await _read_line():
        if not line.strip():
            continue
        question = {"role": "user", "content": line.strip()}
        try:
            reply = await _print_reply(engine, [*history, question])
        except RequestError as error:
            print(f"strata: {error}", file=sys.stderr)
        else:
            history += [question, reply]


async def _read_line() -> str:
    if sys.stdin is None:  # the caller has closed it
        return ""
    if sys.stdin.isatty():
        print("> ", end="", flush=True)
    try:
        return await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
    except UnicodeDecodeError as error:
        raise RequestError(f"Standard input is not {error.encoding} text. Convert it with iconv.") from None


async def _print_reply(engine: Engine, messages: list[Message]) -> Message:
    """Prints the assistant's reply as it comes, and returns it as a message."""
    answer = ""
    reasoning = ""
    async with engine.stream(messages) as events:
        async for event in events:
            if isinstance(event, Reasoning):
                _REASONING_CONSOLE.out(event.text, end="")
                reasoning += event.text
            elif isinstance(event, Text) and event.text:
                if reasoning and not answer:
                    _REASONING_CONSOLE.out("\n")
                print(event.text, end="", flush=True)
                answer += event.text
            elif isinstance(event, Finish):
                print(flush=True)
                print(_statistics(event), file=sys.stderr)
    return {"role": "assistant", "content": answer, "reasoning_content": reasoning}


def _statistics(finish: Finish) -> str:
    parts = [f"{finish.reply_tokens} tokens"]
    if finish.reply_ms:
        timed_tokens = finish.reply_tokens - 1  # the clock starts at the first token
        parts.append(f"{_MS_PER_S * timed_tokens / finish.reply_ms:.1f} tok/s")
    if finish.reason == "length":
        parts.append("cut off")
    return f"[{', '.join(parts)}]"
