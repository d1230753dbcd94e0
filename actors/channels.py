"""The bounded channels between the actors. Each actor is given its own ends, and no others.

                      Request, Cancel                   RunWindow, RunLayer, RunTransfer
              engine -----------------> scheduler <------------------------------------> verifier
                                            ^                                            ^  ^  ^
                                            | TakeTokens, Events               MaskRuns  |  |  |  ComputeExperts
                                            +-----------------> sampler <----------------+  |  +----------------> pool
                                                                                            |
                          Swaps           Swaps                   Traced, Borrow, Placement |
              swapper <--------- loader <------- router <-----------------------------------+

                         ExpectPrompt                    TakeNgramRows
              scheduler --------------> n-gram reader <-----------------> verifier

Each card has a swapper, which answers the sender of each copy. KV transfers reach the swappers through a relay.

A capacity is either the most that the protocol can have under way, so that `send_nowait` is safe, or it holds a sender
back whose receiver never waits for that sender.
"""

from typing import TypeVar

import attrs
import trio
from trio import MemoryReceiveChannel as Receiver
from trio import MemorySendChannel as Sender

from strata.actors import messages
from strata.errors import StrataError
from strata.experts.cache import MAX_REFILLS
from strata.experts.costs import PoolSpeed
from strata.experts.placement import Placement
from strata.experts.slots import PLACEMENTS
from strata.scheduling.statistics import RouterStatistics, SchedulerStatistics

Message = TypeVar("Message")

ToScheduler = (
    messages.Request
    | messages.Cancel
    | messages.Drain
    | messages.SaveSlot
    | messages.RestoreSlot
    | messages.DiskJobEnded
    | messages.PixelsRead
    | messages.Report[SchedulerStatistics]
    | messages.Tune
)
Order = messages.RunWindow | messages.RunLayer | messages.RunTower | messages.RunTransfer | messages.Tune
Result = messages.Launched | messages.WindowEnded | messages.LayerEnded | messages.TowerTurn | messages.Failed
ToSampler = (
    messages.OpenReply
    | messages.CloseReply
    | messages.PrefillAdvanced
    | messages.TowerAdvanced
    | messages.TakeTokens
    | messages.MaskRuns
)
SamplersAnswer = messages.Opened | messages.Events | StrataError
ToRouter = (
    messages.Traced
    | messages.Borrow
    | messages.AwaitSwaps
    | messages.Swapped
    | PoolSpeed
    | messages.Report[RouterStatistics]
    | messages.Tune
)
ToLoader = messages.Swaps | messages.ExpertsUsed
ToSwapper = messages.Swaps | messages.TransferCopies
ToPool = messages.ComputeExperts | messages.MeasureDecoding
ToNgramReader = messages.ExpectPrompt | messages.ForgetPrompt | messages.TakeNgramRows

_MOST_TRANSFERS = 256  # This is more than can be in flight, so the relay never waits for the scheduler.
_MOST_STAGED_BATCHES = 4  # A pass has at most two in flight for its layer, and one for the next.
_MOST_SWAP_MESSAGES = 2 * MAX_REFILLS


def poll(receiver: Receiver[Message]) -> Message | None:
    """Returns the next message if there is one, and does not wait."""
    try:
        return receiver.receive_nowait()
    except trio.WouldBlock:
        return None


@attrs.frozen(kw_only=True)
class EngineEnds:
    """The way in from outside the actors."""

    scheduler: Sender[ToScheduler]
    router: Sender[ToRouter]


@attrs.frozen(kw_only=True)
class SchedulerEnds:
    inbox: Receiver[ToScheduler]
    itself: Sender[ToScheduler]
    verifier: Sender[Order]
    renewals: Sender[messages.Renew]
    results: Receiver[Result]
    transferred: Receiver[messages.Transferred]
    sampler: Sender[ToSampler]
    from_sampler: Receiver[SamplersAnswer]
    ngram_reader: Sender[ToNgramReader]
    router: Sender[ToRouter]


@attrs.frozen(kw_only=True)
class VerifierEnds:
    orders: Receiver[Order]
    renewals: Receiver[messages.Renew]
    results: Sender[Result]
    transferred: Sender[messages.Transferred]
    sampler: Sender[ToSampler]
    masked_runs: Receiver[messages.MaskedRuns]
    router: Sender[ToRouter]
    placements: Receiver[Placement]
    loader: Sender[ToLoader]
    relay: Sender[messages.TransferCopies]
    staged: tuple[Receiver[messages.Swapped], ...]  # by stage, as are all such tuples
    pool: Sender[ToPool]
    pool_done: tuple[Receiver[messages.PoolDone], ...]
    ngram_reader: Sender[ToNgramReader]
    ngram_rows: Receiver[messages.NgramRowsTaken]


@attrs.frozen(kw_only=True)
class SamplerEnds:
    inbox: Receiver[ToSampler]
    scheduler: Sender[SamplersAnswer]
    verifier: Sender[messages.MaskedRuns]


@attrs.frozen(kw_only=True)
class RouterEnds:
    inbox: Receiver[ToRouter]
    placements: Sender[Placement]
    loader: Sender[ToLoader]
    pool: Sender[ToPool]


@attrs.frozen(kw_only=True)
class LoaderEnds:
    inbox: Receiver[ToLoader]
    swappers: tuple[Sender[ToSwapper], ...]


@attrs.frozen(kw_only=True)
class SwapperEnds:
    inbox: Receiver[ToSwapper]
    router: Sender[ToRouter]
    verifier: Sender[messages.Swapped]
    relay: Sender[messages.Transferred]


@attrs.frozen(kw_only=True)
class RelayEnds:
    inbox: Receiver[messages.TransferCopies]
    swappers: tuple[Sender[ToSwapper], ...]
    from_swappers: Receiver[messages.Transferred]
    scheduler: Sender[messages.Transferred]


@attrs.frozen(kw_only=True)
class PoolEnds:
    inbox: Receiver[ToPool]
    verifier: tuple[Sender[messages.PoolDone], ...]
    router: Sender[ToRouter]


@attrs.frozen(kw_only=True)
class NgramReaderEnds:
    inbox: Receiver[ToNgramReader]
    verifier: Sender[messages.NgramRowsTaken]


@attrs.frozen(kw_only=True)
class Wiring:
    """Every end of every channel, for the nursery to hand out."""

    engine: EngineEnds
    scheduler: SchedulerEnds
    verifier: VerifierEnds
    sampler: SamplerEnds
    router: RouterEnds
    loader: LoaderEnds
    swappers: tuple[SwapperEnds, ...]
    relay: RelayEnds
    pool: PoolEnds
    ngram_reader: NgramReaderEnds


def connect(stages: int) -> Wiring:
    """Opens the channels for a model that runs on so many cards, or without any on the CPU."""
    to_scheduler, scheduler_inbox = trio.open_memory_channel[ToScheduler](256)
    send_orders, orders = trio.open_memory_channel[Order](1)
    send_renewals, renewals = trio.open_memory_channel[messages.Renew](1)
    send_results, results = trio.open_memory_channel[Result](2)
    send_transferred, transferred = trio.open_memory_channel[messages.Transferred](_MOST_TRANSFERS)
    to_sampler, sampler_inbox = trio.open_memory_channel[ToSampler](16)
    send_samplers_answers, samplers_answers = trio.open_memory_channel[SamplersAnswer](1)
    send_masked_runs, masked_runs = trio.open_memory_channel[messages.MaskedRuns](1)
    to_router, router_inbox = trio.open_memory_channel[ToRouter](16)
    send_placements, placements = trio.open_memory_channel[Placement](PLACEMENTS)
    to_loader, loader_inbox = trio.open_memory_channel[ToLoader](_MOST_SWAP_MESSAGES)
    to_relay, relay_inbox = trio.open_memory_channel[messages.TransferCopies](_MOST_TRANSFERS)
    send_copied, copied = trio.open_memory_channel[messages.Transferred](stages)
    swapping = [trio.open_memory_channel[ToSwapper](_MOST_SWAP_MESSAGES + 1) for _ in range(stages)]
    to_swappers = tuple(sender for sender, _ in swapping)
    staging = [trio.open_memory_channel[messages.Swapped](_MOST_STAGED_BATCHES) for _ in range(stages)]
    to_pool, pool_inbox = trio.open_memory_channel[ToPool](2)
    pool_answers = [trio.open_memory_channel[messages.PoolDone](1) for _ in range(stages)]
    to_ngram_reader, ngram_reader_inbox = trio.open_memory_channel[ToNgramReader](16)
    send_ngram_rows, ngram_rows = trio.open_memory_channel[messages.NgramRowsTaken](1)
    return Wiring(
        engine=EngineEnds(scheduler=to_scheduler, router=to_router),
        scheduler=SchedulerEnds(
            inbox=scheduler_inbox,
            itself=to_scheduler,
            verifier=send_orders,
            renewals=send_renewals,
            results=results,
            transferred=transferred,
            sampler=to_sampler,
            from_sampler=samplers_answers,
            ngram_reader=to_ngram_reader,
            router=to_router,
        ),
        verifier=VerifierEnds(
            orders=orders,
            renewals=renewals,
            results=send_results,
            transferred=send_transferred,
            sampler=to_sampler,
            masked_runs=masked_runs,
            router=to_router,
            placements=placements,
            loader=to_loader,
            relay=to_relay,
            staged=tuple(receiver for _, receiver in staging),
            pool=to_pool,
            pool_done=tuple(receiver for _, receiver in pool_answers),
            ngram_reader=to_ngram_reader,
            ngram_rows=ngram_rows,
        ),
        sampler=SamplerEnds(inbox=sampler_inbox, scheduler=send_samplers_answers, verifier=send_masked_runs),
        router=RouterEnds(inbox=router_inbox, placements=send_placements, loader=to_loader, pool=to_pool),
        loader=LoaderEnds(inbox=loader_inbox, swappers=to_swappers),
        swappers=tuple(
            SwapperEnds(inbox=inbox, router=to_router, verifier=send_staged, relay=send_copied)
            for (_, inbox), (send_staged, _) in zip(swapping, staging, strict=True)
        ),
        relay=RelayEnds(inbox=relay_inbox, swappers=to_swappers, from_swappers=copied, scheduler=send_transferred),
        pool=PoolEnds(inbox=pool_inbox, verifier=tuple(sender for sender, _ in pool_answers), router=to_router),
        ngram_reader=NgramReaderEnds(inbox=ngram_reader_inbox, verifier=send_ngram_rows),
    )
