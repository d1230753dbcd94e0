"""The part of the scheduler that moves checkpoints between the prefix cache and the conversation folder.

Each job is a task of the scheduler's that pins its checkpoints, and waits for a thread to do the reading or writing.
It changes the books only between two waits, and sends the scheduler DiskJobEnded at its end. The folder is a cache:
whatever goes wrong with it costs a warning, and prompts are read as if it were empty.
"""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import trio

from strata.actors.channels import ToScheduler
from strata.actors.messages import DiskJobEnded, RestoreSlot, SaveSlot, SlotFile
from strata.errors import EngineError, RequestError
from strata.kernels import system
from strata.runtime.conversation_folder import (
    Block,
    ConversationFolder,
    FolderFullError,
    RamCheckpoint,
    Stored,
    size_of,
)
from strata.runtime.conversation_format import DamagedError, Manifest
from strata.runtime.conversation_store import ConversationStore
from strata.runtime.frame_lease import Frame, FrameLease
from strata.scheduling.batch import Batch
from strata.scheduling.kv_pages import Page
from strata.scheduling.prefix_cache import LIVE_CHECKPOINTS, Checkpoint, Conversation
from strata.scheduling.prompt import Prompt
from strata.scheduling.sequence import LEAST_STORED_TOKENS, Sequence

log = logging.getLogger(__name__)
T = TypeVar("T")

STALL_S = 120  # for one job, which is enough to move the longest conversation on a hard disk
_POLL_S = 0.001  # for KV transfers, which take a few of these
_WRITE_POLL_S = 0.01
_check_cancelled = trio.from_thread.check_cancelled


class _NoRoomError(Exception):
    """The prefix cache's RAM cannot take a checkpoint."""


_FAILURES = (OSError, DamagedError, FolderFullError, _NoRoomError)


def _page_block(page: Page) -> Block:
    assert page.frame is not None
    return Block(Frame(page.frame, holds_state=False), page.digest)


def _state_blocks(checkpoint: Checkpoint) -> tuple[Block, ...]:
    digests = checkpoint.state_digests or [None] * len(checkpoint.state_frames)
    frames = [Frame(frame, holds_state=True) for frame in checkpoint.state_frames]
    return tuple(Block(frame, digest) for frame, digest in zip(frames, digests, strict=True))


def _for_a_thread(checkpoint: Checkpoint) -> RamCheckpoint:
    pages = tuple(map(_page_block, checkpoint.pages))
    return RamCheckpoint(checkpoint.prompt, checkpoint.base, checkpoint.settled, pages, _state_blocks(checkpoint))


class DiskTier:
    """Writes each conversation when its turn has ended, and restores one for a prompt that RAM serves less well.

    Only one conversation is written at a time, so a slow drive pins little RAM. One that RAM gives up while it waits
    for its turn is never written.
    """

    def __init__(
        self,
        store: ConversationStore,
        folder: ConversationFolder,
        batch: Batch,
        nursery: trio.Nursery,
        scheduler: trio.MemorySendChannel[ToScheduler],
    ) -> None:
        self._store = store
        self._cache = store.cache
        self._folder = folder
        self._batch = batch
        self._nursery = nursery
        self._scheduler = scheduler
        self._all_cpus = system.allowed_cpus()  # The engine's thread is pinned only after its actors are made.
        self._jobs = 0
        self._unwritten: deque[tuple[Checkpoint, ...]] = deque()  # those of each turn that has ended
        self._is_writing_a_turn = False
        self._is_restoring = False
        self._one_writer = trio.StrictFIFOLock()
        self._has_stalled = False
        self._last_write_error: str | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs or self._unwritten)

    def look(self) -> None:
        """Starts the jobs that are due. Call it after each `next_window`, and after taking messages."""
        for slot, checkpoints in self._batch.take_ended():
            self._store.last_in_slot[slot] = checkpoints
            self._unwritten.append(checkpoints)
        while self._unwritten and not self._is_writing_a_turn:
            if pinned := self._pin(self._unwritten.popleft()):
                self._is_writing_a_turn = True
                self._start(self._write_turn, pinned)
        if not self._is_restoring and (sequence := self._batch.next_for_disk()):
            self._is_restoring = True
            self._start(self._restore_for, sequence)

    def forget(self, prompt: Prompt) -> None:
        """Has the checkpoints removed that a prompt could resume from, since they may be why its logits were bad."""
        self._start(self._forget, prompt)

    def take(self, message: SaveSlot | RestoreSlot) -> None:
        self._start(self._answer, message)

    def _start(self, job: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        async def run() -> None:
            await job(*arguments)
            self._jobs -= 1
            await self._scheduler.send(DiskJobEnded())

        self._jobs += 1
        self._nursery.start_soon(run)

    async def _in_thread(self, work: Callable[[FrameLease], T]) -> T:
        """Raises TimeoutError if the drive stalls, and from then on at once, so that no request waits for it again."""
        if not self._has_stalled:
            lease = FrameLease(self._store.memory)
            with trio.move_on_after(STALL_S), contextlib.closing(lease):
                return await trio.to_thread.run_sync(work, lease, abandon_on_cancel=True)
            self._has_stalled = True
        raise TimeoutError(f"the folder has stalled for {STALL_S} s, and is left alone until the model's next load")

    async def _after_transfers(self) -> None:
        """Waits for the KV transfers so far. They may still fill a new checkpoint's frames, or use an evicted one's."""
        earlier = self._batch.pending_transfers
        while not earlier.isdisjoint(self._batch.pending_transfers):
            await trio.sleep(_POLL_S)

    # Writing

    def _pin(self, checkpoints: tuple[Checkpoint, ...]) -> list[Checkpoint]:
        """Pins those of the checkpoints that RAM still has, and returns them."""
        present = [checkpoint for checkpoint in checkpoints if checkpoint.is_cached]
        for checkpoint in present:
            self._cache.pin(checkpoint)
        return present

    @contextlib.contextmanager
    def _unpinning(self, checkpoints: list[Checkpoint]) -> Iterator[None]:
        try:
            yield
        finally:
            for checkpoint in checkpoints:
                self._cache.unpin(checkpoint)

    async def _write_turn(self, pinned: list[Checkpoint]) -> None:
        """A full disk fails every turn, so a warning is not repeated until a write has succeeded."""
        try:
            await self._write(pinned, slot_name=None)
        except _FAILURES as error:
            reason = _reason(error)
            if reason != self._last_write_error:
                log.warning("a conversation was not written to %s: %s", self._folder.path, reason)
            self._last_write_error = reason
        else:
            self._last_write_error = None
        self._is_writing_a_turn = False

    async def _write(self, pinned: list[Checkpoint], slot_name: str | None) -> Manifest:
        """Writes checkpoints and unpins them. They keep their digests, so that no frame is hashed twice."""
        with self._unpinning(pinned):
            await self._after_transfers()
            async with self._one_writer:
                in_ram = [_for_a_thread(checkpoint) for checkpoint in pinned]
                written = await self._in_thread(
                    lambda lease: self._folder.write(in_ram, slot_name, lease, _check_cancelled)
                )
            for checkpoint, on_disk in zip(pinned, written.checkpoints, strict=True):
                checkpoint.state_digests = on_disk.state
                for page, digest in zip(checkpoint.pages, on_disk.pages, strict=True):
                    page.digest = digest
        return written

    async def _forget(self, prompt: Prompt) -> None:
        try:
            async with self._one_writer:
                await self._in_thread(lambda _: self._folder.forget(prompt, _check_cancelled))
        except _FAILURES as error:
            log.warning("a conversation was not removed from %s: %s", self._folder.path, _reason(error))

    # Restoring

    async def _restore_for(self, sequence: Sequence) -> None:
        """Brings the folder's best checkpoint for a waiting sequence into RAM, and then lets the sequence enter."""
        prompt = sequence.prefix(sequence.scored)
        while self._is_writing_a_turn and self._cache.do_pins_crowd(prompt):  # This happens only with little RAM.
            await trio.sleep(_WRITE_POLL_S)
        began_at = time.perf_counter()
        match = self._cache.find(prompt)
        beyond = max(match.position if match else 0, LEAST_STORED_TOKENS - 1)
        try:
            can_gain = beyond < len(prompt) - 1 and not self._has_stalled
            if can_gain and (stored := await self._in_thread(lambda _: self._folder.find(prompt, beyond))):
                await self._restore(stored, Conversation(length=len(prompt), settled=stored.checkpoint.settled))
                took_ms = 1000 * (time.perf_counter() - began_at)
                log.info("restored %d tokens from disk in %.0f ms", stored.checkpoint.position, took_ms)
        except _FAILURES as error:
            log.warning("a conversation was not restored from %s: %s", self._folder.path, _reason(error))
        sequence.awaits_disk = False
        self._is_restoring = False

    async def _restore(self, stored: Stored, conversation: Conversation) -> None:
        """Adds a checkpoint to the prefix cache. It reads only the pages that RAM lacks."""
        on_disk = stored.checkpoint
        pages = self._cache.first_pages_with(on_disk.pages)
        pages += [Page(digest=digest) for digest in on_disk.pages[len(pages) :]]
        checkpoint = Checkpoint(
            conversation, on_disk.prompt, on_disk.base, pages, (), on_disk.settled, state_digests=on_disk.state
        )
        new_pages = self._cache.stage(checkpoint)
        if new_pages is None:
            raise _NoRoomError("the conversation store in RAM has no room for it")
        with self._unpinning([checkpoint]):
            blocks = [*map(_page_block, new_pages), *_state_blocks(checkpoint)]
            await self._after_transfers()
            await self._in_thread(lambda lease: self._read_on_all_cpus(stored, blocks, lease))
            self._cache.publish(checkpoint)

    def _read_on_all_cpus(self, stored: Stored, blocks: list[Block], lease: FrameLease) -> None:
        """A request waits for this, so it is not kept to the few CPUs beside the pool, as a write is."""
        with system.thread_pinned_to(self._all_cpus):
            self._folder.read(stored.path, blocks, lease, _check_cancelled)

    # Saved slots

    async def _answer(self, message: SaveSlot | RestoreSlot) -> None:
        try:
            if isinstance(message, SaveSlot):
                message.answer.send_nowait(await self._save_slot(message.slot, message.name))
            else:
                message.answer.send_nowait(await self._restore_slot(message.name))
        except RequestError as error:
            message.answer.send_nowait(error)
        except DamagedError as error:
            message.answer.send_nowait(RequestError(f"The saved slot is damaged: {error}."))
        except _FAILURES as error:
            message.answer.send_nowait(EngineError(f"The conversation folder failed: {_reason(error)}."))

    async def _save_slot(self, slot: int, name: str) -> SlotFile:
        while self._batch.is_leaving(slot):  # Its client has the reply, but the last checkpoint is still being made.
            await trio.sleep(_POLL_S)
        pinned = self._pin(self._store.last_in_slot.get(slot, ())[-LIVE_CHECKPOINTS:])
        if not pinned:
            raise RequestError(
                f"Slot {slot} has no conversation to save. One of {LEAST_STORED_TOKENS} tokens or more must have ended "
                "there, and still be in RAM."
            )
        manifest = await self._write(pinned, name)
        return SlotFile(tokens=pinned[-1].position, size_bytes=size_of([manifest]))

    async def _restore_slot(self, name: str) -> SlotFile:
        path, manifest = await self._in_thread(lambda _: self._folder.open_slot(name))
        latest = manifest.checkpoints[-1]
        conversation = Conversation(length=latest.position, settled=latest.settled)
        for checkpoint in manifest.checkpoints:
            if not self._cache.has(checkpoint.prompt):
                await self._restore(Stored(path, checkpoint), conversation)
        return SlotFile(tokens=latest.position, size_bytes=size_of([manifest]))


def _reason(error: Exception) -> str:
    """Leaves out the file's name, which differs each time and is of no use to anybody."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
