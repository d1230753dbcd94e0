"""The stored conversations, which outlast the model's unloading."""

import logging
from pathlib import Path

from strata.errors import SetupError
from strata.kernels.sizes import MIB
from strata.kernels.threads import CancellationCheck
from strata.machine.folders import cache_folder
from strata.planning.blueprint import Blueprint
from strata.runtime.cache_memory import FrameMemory
from strata.runtime.conversation_folder import ConversationFolder
from strata.runtime.conversation_format import identify
from strata.scheduling.prefix_cache import Checkpoint, PrefixCache
from strata.scheduling.statistics import SchedulerStatistics

log = logging.getLogger(__name__)


def open_folder(blueprint: Blueprint, check_cancelled: CancellationCheck) -> ConversationFolder | None:
    """Returns the folder of --conversation-dir, if that is set. It blocks, and raises SetupError."""
    settings = blueprint.settings
    limits = blueprint.plan.prefix_cache
    wanted = settings.conversation_dir
    if wanted == "off":
        return None
    if not limits.frames or not limits.conversations:
        log.warning("--conversation-dir has no effect, since no conversation is stored in RAM first")
        return None
    older_checkpoints = limits.checkpoints // 2 if limits.state_frames else 0
    try:
        path = cache_folder() / "conversations" if wanted == "auto" else Path(wanted).expanduser().absolute()
        layout = identify(blueprint, check_cancelled)
        folder = ConversationFolder(path, layout, settings.conversation_dir_mib * MIB, older_checkpoints)
    except (OSError, RuntimeError) as error:  # the latter for the ~ of no user
        raise SetupError(f"--conversation-dir {wanted} cannot be used: {error}. Name a folder of your own.") from None
    log.info("conversations are kept in %s, up to %d MiB", folder.path, settings.conversation_dir_mib)
    return folder


class ConversationStore:
    """The prefix cache's books, its RAM and its folder. The engine owns it, and lends it to the actors of each load.

    While it is lent, only the scheduler uses the books.
    """

    def __init__(self, blueprint: Blueprint, folder: ConversationFolder | None) -> None:
        """Raises SetupError if the system will not promise the RAM."""
        self.cache = PrefixCache(blueprint.plan.prefix_cache)
        self.folder = folder
        self.last_in_slot: dict[int, tuple[Checkpoint, ...]] = {}  # with a folder, what a save of each slot would take
        try:
            self.memory = FrameMemory(blueprint.program, blueprint.plan.prefix_cache.frames)
        except OSError as error:
            raise SetupError(f"The conversation store got no RAM: {error}. Lower --conversation-cache-mib.") from None
        self._frame_bytes = blueprint.program.frame_bytes

    @property
    def used_bytes(self) -> int:
        return self.cache.used_frames * self._frame_bytes

    def statistics(self) -> SchedulerStatistics:
        """Returns what a scheduler without requests would report."""
        return SchedulerStatistics(
            running=(),
            waiting=0,
            generated=0,
            kv_bytes=0,
            stored_bytes=self.used_bytes,
            conversations=len(self.cache.conversations),
        )

    def shrink(self) -> None:
        """Gives the RAM of the free frames back to the system. It must not be lent."""
        self.memory.discard(self.cache.free_frames)

    def close(self) -> None:
        self.memory.close()
