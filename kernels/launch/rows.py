"""The steps whose kernels serve both a decode window and a span of a prefill pass (kernels/common/rows.h)."""

from collections.abc import Sequence

import attrs

from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import DEFAULT_REGISTERS, DecodeStep, PrefillStep, RowLaunch, launch
from strata.kernels.steps import Step


@attrs.frozen
class Launcher:
    """Makes the launches of a RowStep for one card, either in a window or in a pass."""

    step: Step  # the RowStep itself, or the SpanStep that holds it
    card: Card
    capacity: int | None  # of the window, or None in a pass
    most_rows: int | None = None  # of a launch in a pass, if its step has such a limit

    @property
    def is_prefill(self) -> bool:
        return self.capacity is None

    def launch(
        self,
        file: str,
        name: str,
        *,
        grid: Sequence[int],
        threads: int,
        block_rows: int = 1,
        shared_bytes: int = 0,
        registers: int = DEFAULT_REGISTERS,
        **constants: int,
    ) -> RowLaunch:
        """Returns a launch that has a block along y for each `block_rows` rows, whatever `grid` says there."""
        kernel = launch(
            self.step,
            self.card,
            file,
            name,
            grid=grid,
            threads=threads,
            shared_bytes=shared_bytes,
            registers=registers,
            IS_PREFILL=int(self.is_prefill),
            BLOCK_ROWS=block_rows,
            **constants,
        )
        return RowLaunch(kernel, items_per_block=block_rows)


class RowStep(DecodeStep):
    """A decode step that a pass can run too, inside a SpanStep."""

    def row_launches(self, launcher: Launcher) -> list[RowLaunch]:
        raise NotImplementedError

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        by_rows = self.row_launches(Launcher(self, card, capacity))
        return [attrs.evolve(one.launch, grid=one.grid(capacity)) for one in by_rows]


class SpanStep(PrefillStep):
    """Runs a RowStep on a span. A subclass declares the field `step` with that step's struct."""

    step: RowStep

    def shapes(self) -> dict[str, int]:
        return self.step.shapes()

    def launches(self, card: Card) -> list[RowLaunch]:
        return self.step.row_launches(Launcher(self, card, capacity=None, most_rows=self.most_rows))
