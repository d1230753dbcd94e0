"""What the scheduler and the router report of themselves. Not public."""

import attrs
import numpy as np
from numpy.typing import NDArray


@attrs.frozen
class Running:
    slot: int
    tokens: int  # the prompt and the reply so far
    read: int  # those of them that the model has seen


@attrs.frozen
class SchedulerStatistics:
    running: tuple[Running, ...]
    waiting: int
    generated: int  # tokens, since the start
    kv_bytes: int  # in use
    stored_bytes: int  # of the conversation store, in RAM
    conversations: int


@attrs.frozen(eq=False)
class RouterStatistics:
    """Without a GPU nothing is placed, and `table` is None."""

    table: NDArray[np.uint32] | None  # window.h's place of each expert, by its number
    picks: tuple[int, ...]  # of all windows so far, by window.h's route
    pcie_share: float
