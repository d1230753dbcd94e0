"""The stored conversations, which outlast the model's unloading."""

from strata.errors import SetupError
from strata.planning.blueprint import Blueprint
from strata.runtime.cache_memory import FrameMemory
from strata.scheduling.prefix_cache import PrefixCache
from strata.scheduling.statistics import SchedulerStatistics


class ConversationStore:
    """The prefix cache's books and its RAM. The engine owns it, and lends it to the actors of each load.

    While it is lent, only the scheduler uses the books.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        """Raises SetupError if the system will not promise the RAM."""
        self.cache = PrefixCache(blueprint.plan.prefix_cache)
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
