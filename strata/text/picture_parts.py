"""Takes the pictures out of a request's content parts, and puts their rows into its tokens. The worker runs this.

Templates get texts only. So each picture leaves a mark in its message's text, which becomes the model's placeholder
once the conversation is rendered. A mark has a secret of its request in it, so no text of the request can pass for one.
"""

import array
import base64
import hashlib
import re
import secrets
from collections import OrderedDict

import attrs
import numpy as np

from strata.errors import RequestError
from strata.kernels import abi
from strata.kernels.sizes import MIB
from strata.text.messages import Json
from strata.text.pictures import PLACEHOLDER_TOKENS, Grid, Picture, Pixels

PICTURE_TYPES = ("image", "image_url", "input_image")

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")  # It also drops line breaks and the padding.
_SECRET_BYTES = 16
_MOST_PROVEN_FILES = 16 * abi.MAX_PICTURES
_MOST_PIXEL_BYTES = 64 * MIB  # This is about 20 pictures, each of which is wanted again moments after its proof.


def _name_of(number: int) -> str:
    return f"Picture {number} of the request"


class PictureReader:
    """Reads pictures for one model, and remembers which it has decoded. The Preparer owns it."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._proven_grids: OrderedDict[bytes, Grid] = OrderedDict()  # by digest, the latest used last
        self._latest_pixels: OrderedDict[bytes, Pixels] = OrderedDict()

    def picture(self, source: object, number: int) -> Picture:
        """Takes a file's bytes or a Pillow image. It reads no more than a file's header, and raises RequestError."""
        from strata.text import picture_files  # A worker that gets no picture need not load Pillow.

        name = _name_of(number)
        if isinstance(source, bytes | bytearray):
            file = bytes(source)
        else:
            file = picture_files.as_file(source, self._most_tokens, name)
        digest = hashlib.sha256(f"{self._most_tokens}:".encode() + file).digest()
        if grid := self._proven_grids.get(digest):
            self._proven_grids.move_to_end(digest)
            return Picture(number=number, file=file, digest=digest, grid=grid, is_proven=True)
        grid = picture_files.read_grid(file, self._most_tokens, name)
        return Picture(number=number, file=file, digest=digest, grid=grid, is_proven=False)

    def pixels(self, picture: Picture) -> Pixels:
        """Decodes a picture, unless that was done lately. Raises RequestError if it is damaged."""
        from strata.text import picture_files

        latest = self._latest_pixels
        if picture.digest not in latest:
            latest[picture.digest] = picture_files.decode(picture.file, picture.grid, _name_of(picture.number))
        pixels = latest[picture.digest]
        while sum(kept.nbytes for kept in latest.values()) > _MOST_PIXEL_BYTES:
            latest.popitem(last=False)
        self._proven_grids[picture.digest] = picture.grid
        if len(self._proven_grids) > _MOST_PROVEN_FILES:
            self._proven_grids.popitem(last=False)
        return pixels


def _source_of(part: Json, number: int) -> object | None:
    """Returns the file or the image that a part holds, or None if it only names one: by a URL, a path or an id."""
    source = part.get("image_url", part.get("image", part.get("source")))
    if isinstance(source, dict) and source.get("type") == "base64":
        return _from_base64(source.get("data"), number)
    if isinstance(source, dict):
        source = source.get("url")
    if not isinstance(source, str):
        return source
    header = _DATA_URL.match(source)
    return _from_base64(source[header.end() :], number) if header else None


def _from_base64(text: object, number: int) -> bytes:
    try:
        digits = text.translate(_FROM_URL_SAFE) if isinstance(text, str) else "?"
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RequestError(f"{_name_of(number)} is damaged: its data is not base64.") from None


class RequestPictures:
    """The pictures of one request. Call `mark` for each, then `with_placeholders`, and then `with_rows`."""

    def __init__(self, reader: PictureReader) -> None:
        self._reader = reader
        self._secret = secrets.token_hex(_SECRET_BYTES)
        self._marked: list[Picture] = []
        self._shown: list[Picture] = []  # in the order of the prompt, which may differ from the request's

    def mark(self, part: Json) -> str | None:
        """Returns the text that stands for a part's picture, or None if it only names one. Raises RequestError."""
        number = len(self._marked) + 1
        source = _source_of(part, number)
        if source is None:
            return None
        if number > abi.MAX_PICTURES:
            raise RequestError(f"A request may hold at most {abi.MAX_PICTURES:,} pictures. Leave the older ones out.")
        self._marked.append(self._reader.picture(source, number))
        return f"[{self._secret}:{number}]"

    def with_placeholders(self, rendered: str, *, are_numbered: bool) -> str:
        """Returns a rendered conversation with the model's placeholder for each mark."""

        def placeholder(mark: re.Match[str]) -> str:
            self._shown.append(self._marked[int(mark[1]) - 1])
            label = f"Picture {len(self._shown)}: " if are_numbered else ""
            return label + "".join(PLACEHOLDER_TOKENS)

        return re.sub(rf"\[{self._secret}:(\d+)\]", placeholder, rendered) if self._marked else rendered

    def with_rows(self, tokens: "array.array[int]", pad: int) -> tuple["array.array[int]", tuple[Picture, ...]]:
        """Returns that text's tokens with each pad repeated for its rows, and the pictures in their places."""
        if not self._shown:
            return tokens, ()
        ids = np.asarray(tokens, np.int32)
        pads = np.flatnonzero(ids == pad)
        if len(pads) != len(self._shown) or len(pads) > abi.MAX_PICTURES:
            raise RequestError("The model's chat template writes placeholders of its own, so it cannot show pictures.")
        repeats = np.ones(len(ids), np.int64)
        repeats[pads] = [picture.grid.tokens for picture in self._shown]
        firsts = (repeats.cumsum() - repeats)[pads].tolist()
        placed = (attrs.evolve(picture, first=first) for picture, first in zip(self._shown, firsts, strict=True))
        return array.array("i", ids.repeat(repeats).tobytes()), tuple(placed)
