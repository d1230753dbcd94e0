"""What the scheduler and the router report about themselves. The monitoring routes turn these into their figures."""

import attrs
import numpy as np
from numpy.typing import NDArray


@attrs.frozen
class Running:
    """A sequence that has a slot."""

    slot: int
    tokens: int  # the prompt and the reply so far
    read: int  # those of them that the model has seen


@attrs.frozen
class SchedulerStatistics:
    """The sequences and their memory at one moment."""

    running: tuple[Running, ...]
    waiting: int
    generated: int  # tokens, since the model was loaded
    kv_bytes: int  # of the pages in use
    stored_bytes: int  # of the prefix cache's RAM in use
    conversations: int  # in the prefix cache


@attrs.frozen
class StageStatistics:
    """How the picks of one card's layers were served."""

    picks: tuple[int, ...]  # of all windows so far, by window.h's route
    pcie_share: float


@attrs.frozen(eq=False)
class RouterStatistics:
    """Where the experts are, and how their picks were served."""

    table: NDArray[np.uint32] | None  # window.h's place of each expert, by its number; None without a GPU
    stages: tuple[StageStatistics, ...]  # none without a GPU

    @property
    def picks(self) -> tuple[int, ...]:
        """Returns the picks of all stages together."""
        return tuple(map(sum, zip(*(stage.picks for stage in self.stages), strict=True)))

    @property
    def pcie_share(self) -> float:
        """Returns the mean of the stages' shares."""
        return sum(stage.pcie_share for stage in self.stages) / max(len(self.stages), 1)
