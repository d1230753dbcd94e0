"""What the actors say to each other, and the channels that carry it."""

import ctypes
from typing import Any, Generic, TypeVar

import attrs
import numpy as np
import trio
from numpy.typing import NDArray

from strata.errors import EngineError, StrataError
from strata.events import Event
from strata.experts.cache import MAX_REFILLS, Placement, Trace
from strata.experts.slots import PLACEMENTS
from strata.planning.passes import PassPlan
from strata.program.program import Holding
from strata.runtime.store_memory import Copy
from strata.scheduling.runs import Constraint, Move, Outcome, Reading, Run
from strata.settings.fields import Settings
from strata.text.sampling import Sampling

T = TypeVar("T")
_MOST_MOVES = 256  # more than can be in flight, so that the swapper never waits for the scheduler


class Inbox(Generic[T]):
    """A bounded channel with one reader."""

    def __init__(self, capacity: int) -> None:
        sender, receiver = trio.open_memory_channel[T](capacity)
        self.send, self.send_nowait = sender.send, sender.send_nowait
        self.receive, self._receive_nowait = receiver.receive, receiver.receive_nowait

    def poll(self) -> T | None:
        try:
            return self._receive_nowait()
        except trio.WouldBlock:
            return None


@attrs.frozen(eq=False)
class Request:
    """To the scheduler. `events` has room for the whole reply, so a slow reader blocks nobody."""

    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    score_prompt: bool
    events: Inbox[Event | StrataError]
    constraint: Constraint | None = None
    is_stored: bool = True  # as a conversation


@attrs.frozen
class Cancel:
    request: Request


@attrs.frozen
class Report:
    """To the scheduler or the router, which answers here with its statistics."""

    answer: Inbox[Any] = attrs.Factory(lambda: Inbox(1))


@attrs.frozen
class Tune:
    """To the router, and through the scheduler to the verifier: the live settings, for all later requests."""

    settings: Settings


@attrs.frozen
class Open:
    """To the sampler, which answers with Opened."""

    request: Request


@attrs.frozen
class Opened:
    sampling: ctypes.Structure


@attrs.frozen
class RunWindow:
    """To the verifier, which answers with Launched, and later with Ended or Failed."""

    runs: list[Run]
    holding: Holding
    beside_pass: bool  # whether a prompt pass is to go on afterwards


@attrs.frozen
class ReadLayer:
    """To the verifier: one more layer of this reading's pass. It answers with LayerRead or Failed."""

    reading: Reading
    holding: Holding


@attrs.frozen
class Carry:
    """To the verifier, with no window in flight. Once the move is complete, the scheduler gets Moved."""

    move: Move
    holding: Holding
    beside_pass: bool


@attrs.frozen
class Copies:
    """A move, from the verifier to the swapper."""

    copies: list[Copy]
    blocks: bool  # whether queueing them may take as long as they do


@attrs.frozen
class Moved:
    pass


@attrs.frozen
class LayerRead:
    began_at: float
    plan: PassPlan | None  # once the pass is complete


@attrs.frozen
class Renew:
    """To the verifier, once in each window: the positions up to which the same sequences may go on, if they may."""

    ends: list[int] | None


@attrs.frozen
class Launched:
    pass


@attrs.frozen
class Ended:
    outcomes: list[Outcome]
    launched_at: float
    ended_at: float
    goes_on: bool  # whether the next window is in flight already


@attrs.frozen
class Failed:
    error: EngineError


@attrs.frozen
class Reads:
    """To the sampler, for the request's timings."""

    request: Request
    position: int  # where the pass began
    layer: LayerRead


@attrs.frozen
class Judge:
    """To the sampler, which answers with Verdicts."""

    outcomes: dict[Request, Outcome]
    window: Ended


@attrs.frozen
class Verdicts:
    events: dict[Request, list[Event]]  # a Finish ends the request


@attrs.frozen
class Traced:
    """To the router: a window has ended. One that failed or never ran has no trace."""

    trace: Trace | None
    placement: Placement | None  # if this window was the first to use it
    seconds: float


@attrs.frozen
class Borrow:
    """To the router: the stretches of the arena that the sequences need from now on."""

    stretches: tuple[range, ...]


@attrs.frozen
class Swaps:
    """From the router, or for a prompt pass from the verifier, to the loader, and on to the swapper."""

    swaps: NDArray[np.int64]  # rows of a Swap's fields
    for_pass: bool = False


@attrs.frozen
class Used:
    """To the loader, with little RAM: the pool has read these experts, and this is the cache's table and its scores."""

    experts: NDArray[np.intp]
    table: NDArray[np.uint32]
    expected: NDArray[np.float32]


@attrs.frozen
class Swapped:
    """To whoever sent the Swaps: these copies are complete."""

    swaps: NDArray[np.int64]
    size_bytes: int
    seconds: float
    ended_at: float


@attrs.frozen
class ReportSpeed:
    """To the pool, which answers the router with PoolSpeed once it has done enough work to tell."""


@attrs.frozen
class PoolSpeed:
    bytes_per_s: float


@attrs.frozen
class Inboxes:
    scheduler: Inbox[Request | Cancel | Report | Tune] = attrs.Factory(lambda: Inbox(256))
    answers: Inbox[Any] = attrs.Factory(lambda: Inbox(1))  # from the sampler to the scheduler
    windows: Inbox[Launched | Ended | LayerRead | Failed] = attrs.Factory(
        lambda: Inbox(2)
    )  # from the verifier to the scheduler
    moved: Inbox[Moved] = attrs.Factory(lambda: Inbox(_MOST_MOVES))  # to the scheduler
    renewals: Inbox[Renew] = attrs.Factory(lambda: Inbox(1))
    verifier: Inbox[RunWindow | ReadLayer | Carry | Tune] = attrs.Factory(lambda: Inbox(1))
    staged: Inbox[Swapped] = attrs.Factory(lambda: Inbox(4))  # to the verifier
    placements: Inbox[Placement] = attrs.Factory(lambda: Inbox(PLACEMENTS))  # to the verifier
    sampler: Inbox[Open | Reads | Judge | Cancel] = attrs.Factory(lambda: Inbox(16))
    router: Inbox[Traced | Borrow | Swapped | PoolSpeed | Report | Tune] = attrs.Factory(lambda: Inbox(16))
    loader: Inbox[Swaps | Used] = attrs.Factory(lambda: Inbox(2 * MAX_REFILLS))
    swapper: Inbox[Swaps | Copies] = attrs.Factory(lambda: Inbox(2 * MAX_REFILLS + _MOST_MOVES))
    pool: Inbox[ReportSpeed] = attrs.Factory(lambda: Inbox(1))
