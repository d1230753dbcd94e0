"""The steps that look tokens up in the embedding table."""

import attrs

from strata.kernels.c_types import F32, I32
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import DecodeStep, PrefillStep, RowLaunch, launch
from strata.kernels.steps import Mat, Ptr


@attrs.frozen(kw_only=True, eq=False)
class Embed(DecodeStep):
    """Sets every stream of each row's residual to its token's embedding."""

    name = "embed"

    table: Mat
    residual: Ptr = None
    pictures: Ptr = None
    host_picture_rows: Ptr = None
    scale: F32 = 0
    streams: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        table = self.table
        return [
            launch(
                self,
                card,
                "window.cu",
                "embed",
                grid=[capacity],
                threads=128,
                TABLE_TYPE=table.format.name,
                WIDTH=table.columns,
            )
        ]


@attrs.frozen(kw_only=True, eq=False)
class PromptEmbed(PrefillStep):
    """Embeds the tokens of a span, which it takes from the sequence's history."""

    name = "prompt_embed"

    table: Mat
    history: Ptr = None
    out: Ptr = None
    seen: Ptr = None
    pictures: Ptr = None
    picture_rows: Ptr = None
    scale: F32 = 0
    streams: I32 = 0
    pages: I32 = 0
    ahead: I32 = 0
    vocabulary: I32 = 0
    common: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        table = self.table
        embed = launch(
            self,
            card,
            "prompt_rows.cu",
            "prompt_embed",
            grid=[1],
            threads=128,
            TABLE_TYPE=table.format.name,
            WIDTH=table.columns,
        )
        return [RowLaunch(embed)]
