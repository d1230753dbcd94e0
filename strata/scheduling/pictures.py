"""A sequence's pictures: what the prefix cache knows them by, their places for M-RoPE, and their rows."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.sizes import MIB, WORD_BYTES
from strata.text.pictures import Picture

Rows = NDArray[np.float16]  # [token][width]: what the vision tower makes of a picture

_MOST_CACHED_BYTES = 256 * MIB  # This is about 50 of Flash-Next's pictures at 1,024 tokens.


class ShownPicture(NamedTuple):
    """A picture in a sequence. It gets rows only if the sequence has to read it, and did not resume beyond it."""

    picture: Picture
    rows: Rows | None = None


def row_keys(picture: Picture) -> NDArray[np.int32]:
    """Returns what stands for each of a picture's rows in a Prompt's keys. All are negative, so none is a token.

    They are a hash of its content. A checkpoint serves only if the key after its position agrees too, so the reuse of
    even one row of another picture would take two keys to collide.
    """
    hashed = hashlib.shake_128(picture.digest).digest(WORD_BYTES * picture.grid.tokens)
    keys: NDArray[np.int32] = np.frombuffer(hashed, "<i4") | np.iinfo(np.int32).min
    return keys


def picture_table(pictures: Sequence[ShownPicture]) -> abi.Pictures:
    """Returns a sequence's pictures as the kernels read them (pictures.h)."""
    table = abi.Pictures(count=len(pictures))
    saved_steps = 0  # how far M-RoPE's time is behind the position
    for index, (picture, _) in enumerate(pictures):
        time = picture.first - saved_steps
        time_after = time + max(picture.grid)
        table.span[index] = abi.PictureSpan(
            first=picture.first, end=picture.end, across=picture.grid.across, time=time, time_after=time_after
        )
        saved_steps = picture.end - time_after
    return table


def rows_within(pictures: Sequence[ShownPicture], positions: range) -> Iterator[tuple[int, Rows]]:
    """Yields each picture's rows at these positions, with the index among the positions at which they begin."""
    for picture, rows in pictures:
        first = max(picture.first, positions.start)
        end = min(picture.end, positions.stop)
        if first < end:
            assert rows is not None
            yield first - positions.start, rows[first - picture.first : end - picture.first]


class RowCache:
    """The rows of the pictures that were used last, for prompts that the prefix cache cannot serve.

    The scheduler owns it.
    """

    def __init__(self) -> None:
        self._by_digest: OrderedDict[bytes, Rows] = OrderedDict()
        self._held_bytes = 0

    def find(self, picture: Picture) -> Rows | None:
        if picture.digest in self._by_digest:
            self._by_digest.move_to_end(picture.digest)
        return self._by_digest.get(picture.digest)

    def add(self, picture: Picture, rows: Rows) -> None:
        if picture.digest not in self._by_digest:
            self._by_digest[picture.digest] = rows
            self._held_bytes += rows.nbytes
        while self._held_bytes > _MOST_CACHED_BYTES:
            _, oldest = self._by_digest.popitem(last=False)
            self._held_bytes -= oldest.nbytes
