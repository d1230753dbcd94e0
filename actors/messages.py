"""What the actors say to each other. A message, and all that it refers to, never changes once it has been sent.

channels.py shows who sends what to whom, and docs/architecture.md the order of a window's and a pass's messages.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

import attrs
import numpy as np
import trio
from numpy.typing import NDArray

from strata.errors import EngineError, StrataError
from strata.events import Event
from strata.experts.costs import PcieSpeed, PoolSpeed
from strata.experts.placement import LentRanges, Placement, Trace
from strata.kernels import abi
from strata.kernels.devices.base import Copy
from strata.kernels.devices.pool import Calls
from strata.planning.passes import PassPlan
from strata.program.program import Reservation
from strata.scheduling.ngram_queue import NgramProgress, TableRows
from strata.scheduling.pictures import Rows
from strata.scheduling.prompt import Prompt, TokenIds
from strata.scheduling.runs import Allowance, Mask, Outcome, PrefillJob, Run
from strata.scheduling.transfers import KvTransfer
from strata.settings.fields import Settings
from strata.text.pictures import Picture, Pixels
from strata.text.reply_parser import ReplyFormat
from strata.text.sampling import Sampling

Statistics = TypeVar("Statistics")
PixelReader = Callable[[Picture], Awaitable[Pixels]]  # decodes a picture elsewhere, or raises StrataError


# From the engine


class Constraint(Protocol):
    """Limits the tokens of a reply, as a grammar does. Once its request has been sent, only the sampler uses it."""

    def masks(self, reply: Sequence[int], drafts: Sequence[int]) -> list[Mask]:
        """Returns what may follow the reply so far, and then what may follow each draft, as long as those are allowed.

        The reply only grows from call to call. This runs between two windows, so it has to be quick.
        """


@attrs.frozen(eq=False)
class Request:
    """Asks the scheduler for a reply. The last event that it gets is a Finish or an error, unless it is cancelled."""

    prompt: Prompt
    sampling: Sampling
    max_tokens: int
    score_prompt: bool  # whether the prompt's own tokens are reported, with their log-probabilities
    deliver: Callable[[Event | StrataError], None]  # takes each event, and must not block
    reply_format: ReplyFormat
    constraint: Constraint | None = None
    is_stored: bool = True  # whether the prefix cache may keep the conversation
    pictures: tuple[Picture, ...] = ()
    read_pixels: PixelReader | None = None  # needed if there are pictures


@attrs.frozen
class Cancel:
    """Tells the scheduler that nobody wants this reply any more. It may have ended already."""

    request: Request


@attrs.frozen
class Drain:
    """Tells the scheduler that no request follows. It sets the event once it has nothing left to run or to store.

    From then on it leaves the prefix cache alone, so that the actors can be stopped and the cache be used again.
    """

    is_done: trio.Event


@attrs.frozen
class SlotFile:
    """Describes a slot that was saved to the conversation folder, or restored from there."""

    tokens: int
    size_bytes: int  # with the blocks that it shares


@attrs.frozen
class SaveSlot:
    """Has the scheduler save the conversation that last ended in a slot. The channel for the answer must have room."""

    slot: int
    name: str
    answer: trio.MemorySendChannel[SlotFile | StrataError]


@attrs.frozen
class RestoreSlot:
    """Has the scheduler bring a saved slot into the prefix cache, where prompts of any slot find it."""

    name: str
    answer: trio.MemorySendChannel[SlotFile | StrataError]


@attrs.frozen
class DiskJobEnded:
    """Wakes the scheduler, from one of its own tasks for the conversation folder."""


@attrs.frozen
class Report(Generic[Statistics]):
    """Asks the scheduler or the router for its statistics. The channel for the answer must have room."""

    answer: trio.MemorySendChannel[Statistics]


@attrs.frozen
class Tune:
    """Gives the scheduler the live settings, which it passes on to the router and the verifier."""

    settings: Settings


@attrs.frozen(eq=False)
class PixelsRead:
    """Brings the scheduler the picture that it has sent for, or the reason why there is none."""

    pixels: Pixels | StrataError


# From the scheduler to the verifier, and back


@attrs.frozen
class RunWindow:
    """Starts a series of decode windows. The answer is Launched, and then WindowEnded or Failed for each window."""

    runs: tuple[Run, ...]
    reservation: Reservation
    keeps_pass: bool  # whether the prefill pass or the picture under way is to go on afterwards


@attrs.frozen
class Renew:
    """Comes once for each window, while it runs. With allowances, the verifier may start the next window by itself."""

    allowances: tuple[Allowance, ...] | None


@attrs.frozen
class RunLayer:
    """Takes this job's pass through a turn of one or more layers, or begins it. The answer is LayerEnded or Failed."""

    job: PrefillJob
    reservation: Reservation


@attrs.frozen(eq=False)
class TowerJob:
    """One picture for the vision tower."""

    pixels: Pixels


@attrs.frozen
class RunTower:
    """Takes this job's picture further through the tower, or begins it. It ends any pass. The answer is TowerTurn."""

    job: TowerJob
    reservation: Reservation


@attrs.frozen(eq=False)
class TowerTurn:
    """Says that a picture has come some stages further."""

    rows: Rows | None  # if that completes it


@attrs.frozen
class RunTransfer:
    """Starts a KV transfer. No window is in flight. The scheduler later gets Transferred."""

    transfer: KvTransfer
    reservation: Reservation
    keeps_pass: bool


@attrs.frozen
class Launched:
    """Says that the first window of a series is in flight, so that the scheduler's other work no longer delays it."""


@attrs.frozen
class WindowEnded:
    """Has the outcome of each run of a window. The times are by `time.perf_counter`."""

    outcomes: tuple[Outcome, ...]
    launched_at: float
    ended_at: float
    goes_on: bool  # whether the next window is in flight already


@attrs.frozen
class LayerEnded:
    """Says that a pass has come a turn further, or has to wait for n-gram rows."""

    began_at: float
    completed: PassPlan | None  # the pass's plan, if this was its last layer
    rows_inside: int  # the most rows of a pass that may interrupt this one before its next layer
    awaits_drive: bool


@attrs.frozen
class Failed:
    """Says that a window or a layer has no result. Its sequences' state is lost, but the engine can go on."""

    error: EngineError


@attrs.frozen
class Transferred:
    """Says that a KV transfer is complete: to the relay on one card, and to the scheduler on all."""

    transfer_id: int


# To the sampler, and back


@attrs.frozen
class OpenReply:
    """Gives the sampler a request. The answer is its sampling options for the kernels, as Opened, or else an error."""

    request_id: int
    request: Request


@attrs.frozen
class Opened:
    sampling: abi.Sampling


@attrs.frozen
class CloseReply:
    """Makes the sampler forget a request that was cancelled or has failed."""

    request_id: int


@attrs.frozen
class PrefillAdvanced:
    """Tells the sampler of a pass's layer, for the request's timings."""

    request_id: int
    position: int  # where the pass began
    layer: LayerEnded


@attrs.frozen
class TowerAdvanced:
    """Tells the sampler of the tower's work on a request's picture, for its timings."""

    request_id: int
    position: int  # from which its prompt is to be read
    began_at: float


@attrs.frozen
class TakeTokens:
    """Gives the sampler the outcomes of those runs of a window whose requests are still open. The answer is Events."""

    outcomes: tuple[Outcome, ...]
    launched_at: float
    ended_at: float


@attrs.frozen
class Events:
    """Has what each request is to be told, by its id. After a Finish or an error, the sampler has forgotten it."""

    by_request: Mapping[int, tuple[Event | StrataError, ...]]


@attrs.frozen
class MaskRuns:
    """Asks the sampler, from the verifier, to constrain the next window's runs. The answer is MaskedRuns."""

    runs: tuple[Run, ...]
    replies: Mapping[int, tuple[int, ...]]  # by request id, the reply before the drafts of each run that needs masks


@attrs.frozen
class MaskedRuns:
    runs: tuple[Run, ...]


# About the experts


@attrs.frozen
class Traced:
    """Tells the router that a window has ended. One that failed or never ran has no trace."""

    trace: Trace | None
    placement: Placement | None  # if this window was the first to use it; the router then sends a new one
    seconds: float


@attrs.frozen
class Borrow:
    """Tells the router which ranges of the arenas the sequences and the pass need from now on."""

    ranges: LentRanges


@attrs.frozen
class AwaitSwaps:
    """Asks the router to set the event once all swaps that it has ordered are complete."""

    are_complete: trio.Event


@attrs.frozen(eq=False)
class Swaps:
    """Asks for experts to be copied to one card. It goes through the loader to its swapper, which answers Swapped."""

    stage: int
    swaps: NDArray[np.int64]  # rows of a Swap's fields
    for_pass: bool = False  # If so, it comes from the verifier, and otherwise from the router.
    holds_up_decoding: bool = False


@attrs.frozen(eq=False)
class Swapped:
    """Tells the sender of Swaps that their copies are complete."""

    stage: int
    swaps: NDArray[np.int64]
    ended_at: float
    pcie: PcieSpeed


@attrs.frozen(eq=False)
class ExpertsUsed:
    """Tells the loader, if RAM is short, which experts the CPU pool has read, and how the expert cache stands."""

    experts: NDArray[np.intp]
    table: NDArray[np.uint32]
    expected: NDArray[np.float32]


@attrs.frozen
class TransferCopies:
    """Has the copies of a KV transfer. The relay gives it to every swapper, and each answers with Transferred."""

    transfer_id: int
    copies: tuple[tuple[Copy, ...], ...]  # of each stage
    may_block: bool  # whether queueing them can take as long as they do


# To the CPU pool, and back


@attrs.frozen(eq=False)
class ComputeExperts:
    """Has the pool compute its share of one layer of a pass. No window is in flight. The answer is PoolDone."""

    stage: int
    calls: Calls
    rows: NDArray[np.intp]  # of each expert
    expert_bytes: int


@attrs.frozen
class PoolDone:
    speed: PoolSpeed


@attrs.frozen
class MeasureDecoding:
    """Asks the pool, from the router, for its speed. It answers with a PoolSpeed."""


# To and from the n-gram reader


@attrs.frozen(eq=False)
class ExpectPrompt:
    """Has the reader start on the n-gram rows of a request that has just arrived."""

    request_id: int
    tokens: TokenIds
    first: int  # the position at which its first pass will probably begin


@attrs.frozen
class ForgetPrompt:
    """Says that a request has ended."""

    request_id: int


@attrs.frozen(eq=False)
class TakeNgramRows:
    """Asks for the rows of some positions, and makes that prompt the reader's first. The answer is NgramRowsTaken.

    With no positions, it only asks how far the reading has come from there on.
    """

    request_id: int
    tokens: TokenIds
    positions: range


@attrs.frozen(eq=False)
class NgramRowsTaken:
    """Comes at once. It has all the rows that were asked for, or none if some are still to be read."""

    batches: tuple[TableRows, ...]
    progress: NgramProgress
