"""The steps of an Engram layer, beside the look-up of its rows (ngrams.py) and its product."""

from typing import Annotated

import attrs

from strata.kernels.c_types import F32, I32, U32
from strata.kernels.devices.base import Card
from strata.kernels.launch.base import PrefillStep, RowLaunch, launch
from strata.kernels.launch.rows import Launcher, RowStep, SpanStep
from strata.kernels.steps import Mat, Ptr

_FILE = "engram.cu"


@attrs.frozen(kw_only=True, eq=False)
class EngramGate(RowStep):
    """Gates the n-grams' value for each stream, and adds it to the residual."""

    name = "engram_gate"

    keys_and_value: Ptr = None
    weight: Ptr = None
    residual: Ptr = None
    eps: F32 = 0
    streams: I32 = 0
    width: I32 = 0

    def row_launches(self, launcher: Launcher) -> list[RowLaunch]:
        return [launcher.launch(_FILE, "engram_gate_stream", grid=[self.streams], threads=256)]


@attrs.frozen(kw_only=True, eq=False)
class PromptEngramGate(SpanStep):
    """Runs EngramGate on a span."""

    name = "engram_gate"

    step: Annotated[EngramGate, EngramGate.struct()]


@attrs.frozen(kw_only=True, eq=False)
class CarryTableRows(PrefillStep):
    """Brings the table's rows for all Engram layers from RAM, and keeps them for the rest of the pass."""

    name = "carry_table_rows"

    host_rows: Ptr = None
    stored: Ptr = None
    carried_bytes: U32 = 0
    row_bytes: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return [RowLaunch(launch(self, card, _FILE, self.name, grid=[1], threads=256, IS_PREFILL=1))]


@attrs.frozen(kw_only=True, eq=False)
class PromptEngramRows(PrefillStep):
    """Decodes one layer's part of those rows."""

    name = "prompt_engram_rows"

    rows: Mat
    out: Ptr = None
    carried_bytes: U32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        decode = launch(
            self,
            card,
            _FILE,
            self.name,
            grid=[1],
            threads=128,
            IS_PREFILL=1,
            TABLE_TYPE=self.rows.format.name,
            WIDTH=self.rows.columns,
        )
        return [RowLaunch(decode)]
