"""The history of a chat in the terminal, and how it is shortened when the context is full."""

import base64
from collections.abc import Sequence
from pathlib import Path

from strata.api.cli.printing import ReplyPrinter, print_note
from strata.api.cli.responders import Message, Responder
from strata.errors import ContextOverflowError, RequestError
from strata.kernels.sizes import MIB

_MAX_PICTURE_BYTES = 64 * MIB
_SHORTEST_HALVED_REPLY = 64  # characters; less than this tells the model nothing worth the room
_MEDIA_TYPE_OF_START = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"RIFF": "image/webp",
    b"GIF8": "image/gif",
    b"BM": "image/bmp",
    b"II*\0": "image/tiff",
    b"MM\0*": "image/tiff",
}


def read_picture(name: str) -> str:
    """Returns the picture in a file as a data URL, or raises a RequestError that names the file and the cause."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(_MAX_PICTURE_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:  # RuntimeError is for the ~ of no user
        cause = error.strerror if isinstance(error, OSError) else "there is no such file"
        raise RequestError(f"The picture {name} cannot be read: {cause}.") from None
    if len(data) > _MAX_PICTURE_BYTES:
        raise RequestError(f"The picture {name} is larger than {_MAX_PICTURE_BYTES // MIB} MiB. Scale it down.")
    for start, media_type in _MEDIA_TYPE_OF_START.items():
        if data.startswith(start):
            return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    raise RequestError(f"{name} is not a PNG, JPEG, WebP, GIF, BMP or TIFF picture.")


def shortened(history: Sequence[Message]) -> list[Message]:
    """Returns less of a history, in which questions and replies take turns. docs/chat.md gives the order of the cuts.

    Half of the turns go at once, since every cut makes the engine read the whole prompt again.
    """
    turns = len(history) // 2
    if turns > 1:
        return list(history[2 * (turns // 2) :])
    question, reply = history
    if reply["content"] and reply["reasoning_content"]:
        return [question, reply | {"reasoning_content": ""}]
    part = "content" if reply["content"] else "reasoning_content"
    text = reply[part]
    if len(text) > _SHORTEST_HALVED_REPLY:
        return [question, reply | {part: text[len(text) // 2 :]}]
    return []


class Conversation:
    """The turns so far, the system prompt, and the pictures that wait for the next message."""

    def __init__(self, responder: Responder, system: str, pictures: Sequence[str]) -> None:
        self.system = system
        self.pictures = list(pictures)  # as data URLs
        self._responder = responder
        self._history: list[Message] = []

    def clear(self) -> None:
        """Forgets everything but the system prompt."""
        self._history = []
        self.pictures = []

    async def say(self, text: str) -> None:
        """Prints the reply to a message, and adds both to the history.

        If the reply fails or is cancelled, as much of it as has come is kept. If nothing has, the history is unchanged.
        """
        question = self._question(text)
        opening = [{"role": "system", "content": self.system}] if self.system else []
        history = self._history
        printer = ReplyPrinter()
        finish = None
        try:
            async with printer.printing():
                while finish is None:
                    try:
                        finish = await self._responder.respond([*opening, *history, question], printer)
                    except ContextOverflowError:
                        if not history:
                            raise
                        history = shortened(history)
            printer.print_statistics(finish)
        except RequestError as error:
            if not self.pictures:
                raise
            self.pictures = []  # or a picture that is refused would spoil every later message
            raise RequestError(f"{error} The message and its pictures were dropped.") from None
        finally:
            if finish or printer.answer or printer.reasoning:
                if history is not self._history:
                    print_note("The context was full, so the model has forgotten the start of this chat.")
                reply = {"role": "assistant", "content": printer.answer, "reasoning_content": printer.reasoning}
                self._history = [*history, question, reply]
                self.pictures = []

    def _question(self, text: str) -> Message:
        """Returns the user's message, with the waiting pictures before its text."""
        pictures = [{"type": "image_url", "image_url": {"url": url}} for url in self.pictures]
        return {"role": "user", "content": [*pictures, {"type": "text", "text": text}] if pictures else text}
