"""The scheduler's part that gets the sequences the rows of their pictures.

A sequence that has a slot knows where it resumes, and needs rows only for the pictures from there on. It stands still
until it has them all. For each one that the row cache lacks, the worker supplies the pixels, and the verifier then
takes those through the vision tower.
"""

from collections.abc import Mapping

import attrs
import trio

from strata.actors.channels import ToScheduler
from strata.actors.messages import PixelsRead, Request, TowerJob
from strata.errors import StrataError
from strata.scheduling.batch import Batch
from strata.scheduling.pictures import RowCache, Rows
from strata.scheduling.sequence import Sequence
from strata.text.pictures import Picture


@attrs.define
class Encoding:
    """The picture that is on its way to its rows."""

    sequence: Sequence
    picture: Picture
    job: TowerJob | None = None  # None while the worker has it


class PictureFeed:
    """Has one picture on its way at a time. The worker's jobs run in `nursery`, and report to the scheduler's inbox."""

    def __init__(
        self,
        batch: Batch,
        requests: Mapping[Sequence, Request],
        nursery: trio.Nursery,
        inbox: trio.MemorySendChannel[ToScheduler],
    ) -> None:
        """`requests` is the scheduler's own table of the requests that have not ended."""
        self._batch = batch
        self._requests = requests
        self._nursery = nursery
        self._inbox = inbox
        self._cache = RowCache()
        self._current: Encoding | None = None

    def give_cached_rows(self, sequence: Sequence) -> None:
        for picture, _ in sequence.pictures:
            if (rows := self._cache.find(picture)) is not None:
                sequence.take_rows(picture.digest, rows)

    def next_for_tower(self) -> Encoding | None:
        """Returns the picture that the tower is to work on now, and sends for the next one's pixels if there is none.

        The tower waits for a pass that is under way. No pass may begin while this returns a picture.
        """
        waiting = self._batch.awaiting_pictures()
        if self._current and self._current.job and self._current.sequence not in waiting:
            self._current = None
        if not self._current and waiting:
            sequence = min(waiting, key=lambda sequence: len(sequence.missing_pictures))
            self._current = Encoding(sequence, sequence.missing_pictures[0])
            self._nursery.start_soon(self._read_pixels, self._requests[sequence], self._current.picture)
        is_ready = self._current and self._current.job and not self._batch.has_pass
        return self._current if is_ready else None

    async def _read_pixels(self, request: Request, picture: Picture) -> None:
        assert request.read_pixels
        try:
            message = PixelsRead(await request.read_pixels(picture))
        except StrataError as error:
            message = PixelsRead(error)
        await self._inbox.send(message)

    def take_pixels(self, message: PixelsRead) -> Sequence:
        """Takes the worker's answer, and returns the sequence that it is for."""
        current = self._current
        assert current
        if isinstance(message.pixels, StrataError):
            self._current = None
        else:
            current.job = TowerJob(message.pixels)
        return current.sequence

    def take_rows(self, rows: Rows) -> None:
        """Takes the tower's result, and gives it to every sequence that shows the same picture."""
        assert self._current
        picture = self._current.picture
        self._current = None
        self._cache.add(picture, rows)
        for sequence in self._requests:
            sequence.take_rows(picture.digest, rows)
