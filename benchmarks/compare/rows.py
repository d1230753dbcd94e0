"""The rows that a comparison can measure, and which of them can share one process of a version.

A row is written `WHAT@GIB`, such as `decode@12`: what is measured, and the cap on VRAM that it is measured under.
"""

import argparse
import re
from collections.abc import Iterable

import attrs

READY = "ready"
# The workloads of `strata bench` that are rows here. A server always gets them in this order, whatever order they were
# asked in, since each leaves the expert cache changed for the next.
SERVER_WORKLOADS = ("decode", "together", "prompt-600", "prompt-4k", "prompt-32k")
_DRAFTS = "drafts-"
_DEFAULT_VRAM = "24"
_NO_CAP = "all"
_ROW = re.compile(
    rf"(?P<measure>{READY}|{'|'.join(SERVER_WORKLOADS)}|{_DRAFTS}(100|[1-9]?[0-9]))"
    rf"(@(?P<vram>{_NO_CAP}|[1-9][0-9]{{0,3}}(\.[0-9]+)?))?"
)

DEFAULT_ROWS = "ready,decode,together,prompt-600,prompt-4k,prompt-32k,drafts-75,drafts-98,decode@12,decode@all"
DEFAULT_DESKTOP_ROWS = "decode,together,prompt-600,prompt-32k,decode@12,drafts-75"


@attrs.frozen
class RowSpec:
    """One row of the table: what is measured, and under what cap on VRAM. A cap of None is the whole card."""

    measure: str
    vram_gib: float | None
    has_drift: bool = False  # It shows in the name, as such a model's figures cannot be set beside another's.

    @property
    def name(self) -> str:
        cap = _NO_CAP if self.vram_gib is None else f"{self.vram_gib:g}"
        return f"{self.measure}@{cap}+drift" if self.has_drift else f"{self.measure}@{cap}"

    @property
    def unit(self) -> str:
        return "s" if self.measure == READY else "tok/s"

    @property
    def is_drafts(self) -> bool:
        return self.measure.startswith(_DRAFTS)

    @property
    def acceptance_percent(self) -> int:
        """The simulated acceptance of a row of drafts."""
        return int(self.measure.removeprefix(_DRAFTS))


@attrs.frozen
class Group:
    """The rows that one process of a version measures: a server, or the benchmark of drafts."""

    vram_gib: float | None
    is_drafts: bool
    rows: list[RowSpec]


def parse_rows(text: str) -> list[RowSpec]:
    """Reads the value of --rows."""
    rows = []
    for word in text.split(","):
        found = _ROW.fullmatch(word)
        if not found:
            known = ", ".join([READY, *SERVER_WORKLOADS, f"{_DRAFTS}PERCENT"])
            raise argparse.ArgumentTypeError(f"{word!r} is no row. Use {known}, each with an optional @GIB or @all")
        vram = found["vram"] or _DEFAULT_VRAM
        rows.append(RowSpec(found["measure"], vram_gib=None if vram == _NO_CAP else float(vram)))
    return list(dict.fromkeys(rows))


def group_rows(rows: Iterable[RowSpec]) -> list[Group]:
    """Sorts the rows into as few groups as possible, in the order of each group's first row."""
    groups: dict[tuple[float | None, bool], Group] = {}
    for row in rows:
        group = groups.setdefault((row.vram_gib, row.is_drafts), Group(row.vram_gib, row.is_drafts, rows=[]))
        group.rows.append(row)
    return list(groups.values())
