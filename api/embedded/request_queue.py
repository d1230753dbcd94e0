"""The requests between their callers and the scheduler: who gets a place, who waits for one, and how each has ended.

There is a place for each sequence slot, and MAX_WAITING more. A request holds its place only for as long as the
scheduler has it. So a reply that is complete but not yet read keeps nobody out.
"""

import enum
import functools
import logging
from collections.abc import Callable

import attrs
import trio

from strata.actors.messages import PixelReader
from strata.api.embedded.constraints import ConstraintMaker
from strata.api.embedded.lifecycle import Lifecycle, Load
from strata.api.embedded.portal import STOPPED, Mailbox
from strata.errors import BusyError, EngineError, SetupError, StrataError
from strata.events import Event, Finish
from strata.text.preparer import Prepared

log = logging.getLogger(__name__)
MAX_WAITING = 64  # the scheduler looks at all of them between windows


class WhenFull(enum.Enum):
    """What becomes of a request that finds every place taken."""

    WAIT = enum.auto()
    REFUSE = enum.auto()  # with BusyError


@attrs.define
class Totals:
    """Sums over the requests that have ended. Tokens and times are those of the requests that finished."""

    requests: int = 0  # all that were admitted: finished, failed or cancelled
    failed: int = 0
    cancelled: int = 0
    refused: int = 0  # by a full queue
    prompt_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    reply_tokens: int = 0
    decoded_tokens: int = 0  # those of them that `reply_ms` times
    prompt_ms: float = 0
    reply_ms: float = 0
    drafts: int = 0
    drafts_accepted: int = 0

    def add(self, end: Finish | StrataError | None) -> None:
        """Counts an admitted request by its last event, which is None if its caller left."""
        self.requests += 1
        if end is None:
            self.cancelled += 1
        elif isinstance(end, StrataError):
            self.failed += 1
        else:
            self.prompt_tokens += end.prompt_tokens
            self.cached_tokens += end.cached_tokens
            self.reply_tokens += end.reply_tokens
            self.decoded_tokens += end.decoded_tokens
            self.prompt_ms += end.prompt_ms
            self.reply_ms += end.reply_ms
            self.drafts += end.drafts
            self.drafts_accepted += end.drafts_accepted


@attrs.frozen
class Admitted:
    """Tells a caller that its request has a place, and goes to the scheduler as soon as the model is loaded."""


@attrs.frozen(eq=False)
class Submission:
    """A request as its caller hands it to the queue.

    The mailbox gets either a StrataError alone, or Admitted and then the events, which end with Finish or an error.
    """

    prepared: Prepared
    max_tokens: int
    when_full: WhenFull
    read_pixels: PixelReader
    mailbox: Mailbox[Admitted | Event | StrataError]


@attrs.define
class _Progress:
    """How far an open submission has come."""

    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)  # of its task, and cancelled when it ends
    is_admitted: bool = False
    cancel_request: Callable[[], None] | None = None  # once the scheduler has it


class RequestQueue:
    """Sees each submission to its end, in a task of its own. The engine owns it, and uses it on its loop only."""

    def __init__(
        self, sequence_slots: int, constraints: ConstraintMaker, lifecycle: Lifecycle, nursery: trio.Nursery
    ) -> None:
        """The tasks run in `nursery`. Cancelling it ends the open submissions with EngineError."""
        self.totals = Totals()
        self._lifecycle = lifecycle
        self._nursery = nursery
        self._constraints = constraints
        self._places = trio.CapacityLimiter(sequence_slots + MAX_WAITING)
        self._open: dict[Submission, _Progress] = {}

    @property
    def open_requests(self) -> int:
        """How many submissions have not ended, with a place or without."""
        return len(self._open)

    @property
    def waiting_before_the_scheduler(self) -> int:
        """How many submissions the scheduler does not know of yet, because the queue is full or the model loads."""
        for_the_model = sum(progress.is_admitted and not progress.cancel_request for progress in self._open.values())
        return self._places.statistics().tasks_waiting + for_the_model

    def submit(self, submission: Submission) -> None:
        """Starts the submission's task."""
        if self._lifecycle.has_stopped:
            submission.mailbox.put(EngineError(STOPPED))
            return
        progress = _Progress()
        self._open[submission] = progress
        self._nursery.start_soon(self._serve, submission, progress)

    def withdraw(self, submission: Submission) -> None:
        """Cancels a submission whose caller has left, unless it has ended already."""
        self._cancel(submission, None)

    def _cancel(self, submission: Submission, error: StrataError | None) -> None:
        if progress := self._open.get(submission):
            if progress.cancel_request:
                progress.cancel_request()
            self._end(submission, error)

    async def _serve(self, submission: Submission, progress: _Progress) -> None:
        """Keeps the model loaded until the submission has ended, and ends it whatever happens."""
        try:
            with progress.scope, self._lifecycle.use() as load:
                await self._take_place(submission.when_full)
                try:
                    await self._run(submission, progress, load)
                finally:
                    self._places.release()
        except SetupError as error:
            log.error("the model could not be loaded: %s", error)
            self._end(submission, EngineError(f"The model could not be loaded: {error}"))
        except StrataError as error:
            self._end(submission, error)
        except Exception as error:  # such as a lack of threads, which is no reason to end other requests
            log.error("a request could not be started: %s", type(error).__name__)
            self._end(submission, EngineError(f"The request could not be started: {error!r}."))
        finally:
            self._cancel(submission, EngineError(STOPPED))

    async def _run(self, submission: Submission, progress: _Progress, load: Load) -> None:
        """Hands a submission that has a place to the model, and waits to be cancelled by its end."""
        constraint = await self._constraints.make(submission.prepared)
        await trio.lowlevel.checkpoint_if_cancelled()  # the caller may have left meanwhile
        progress.is_admitted = True
        submission.mailbox.put(Admitted())  # before the loading, so that a stream is open during it
        model = await load.model()
        await trio.lowlevel.checkpoint_if_cancelled()
        deliver = functools.partial(self._deliver, submission)
        progress.cancel_request = model.submit(
            submission.prepared, submission.max_tokens, constraint, deliver, submission.read_pixels
        )
        await trio.sleep_forever()

    async def _take_place(self, when_full: WhenFull) -> None:
        if when_full is WhenFull.WAIT:
            await self._places.acquire()
            return
        try:
            self._places.acquire_nowait()
        except trio.WouldBlock:
            self.totals.refused += 1
            raise BusyError(f"{MAX_WAITING} requests are waiting already. Try again later.") from None

    def _deliver(self, submission: Submission, event: Event | StrataError) -> None:
        if isinstance(event, Finish | StrataError):
            self._end(submission, event)
        elif submission in self._open:
            submission.mailbox.put(event)

    def _end(self, submission: Submission, end: Finish | StrataError | None) -> None:
        """Counts the submission, stops its task and tells its caller. Only the first call for each has an effect."""
        progress = self._open.pop(submission, None)
        if progress is None:
            return
        progress.scope.cancel()
        if progress.is_admitted:
            self.totals.add(end)
        if end is not None:
            submission.mailbox.put(end)
