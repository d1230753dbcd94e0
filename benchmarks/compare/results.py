"""The figures of a comparison, as a table of medians and ratios and as JSON."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence

import attrs

from strata.benchmarks.bench.report import format_number
from strata.benchmarks.compare.rows import RowSpec

_FORMAT_VERSION = 1
_MISSING = "-"


@attrs.define
class Comparison:
    """All that has been measured so far. Ratios are to the first of `versions`, the baseline."""

    about: dict[str, str]
    versions: Sequence[str]
    rows: Sequence[RowSpec]
    failures: list[str] = attrs.Factory(list)
    # For each row and version, the values of each turn.
    _turns: defaultdict[tuple[RowSpec, str], list[list[float]]] = attrs.field(
        init=False, factory=lambda: defaultdict(list)
    )

    def add_turn(self, row: RowSpec, version: str, values: Sequence[float]) -> None:
        self._turns[row, version].append(list(values))

    def median(self, row: RowSpec, version: str) -> float | None:
        """Returns the median over the values of all the version's turns, or None if it has had no turn."""
        values = [value for turn in self._turns[row, version] for value in turn]
        return statistics.median(values) if values else None

    def ratio(self, row: RowSpec, version: str) -> float | None:
        """Returns the version's median over the baseline's, or None if either is missing."""
        median = self.median(row, version)
        baseline = self.median(row, self.versions[0])
        return median / baseline if median is not None and baseline else None

    def to_json(self) -> str:
        rows = [
            {
                "name": row.name,
                "unit": row.unit,
                "versions": {version: self._entry(row, version) for version in self.versions},
            }
            for row in self.rows
        ]
        document = {"version": _FORMAT_VERSION, "about": self.about, "rows": rows, "failures": self.failures}
        return json.dumps(document, indent=1) + "\n"

    def _entry(self, row: RowSpec, version: str) -> dict[str, object]:
        return {
            "median": self.median(row, version),
            "ratio": self.ratio(row, version),
            "turns": self._turns[row, version],
        }

    def to_markdown(self) -> str:
        """Returns a Markdown table whose columns also line up in a terminal."""
        baseline, *others = self.versions
        headings = ["row", "unit", *self.versions, *(f"{version} / {baseline}" for version in others)]
        body = [self._cells(row) for row in self.rows]
        widths = [max(len(cell) for cell in column) for column in zip(headings, *body, strict=True)]
        rule = ["-" * (width - 1) + ":" for width in widths]
        lines = []
        for cells in [headings, rule, *body]:
            padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
            lines.append(f"| {' | '.join(padded)} |")
        return "\n".join(lines)

    def _cells(self, row: RowSpec) -> list[str]:
        cells = [row.name, row.unit]
        for version in self.versions:
            median = self.median(row, version)
            cells.append(_MISSING if median is None else format_number(median))
        for version in self.versions[1:]:
            ratio = self.ratio(row, version)
            cells.append(_MISSING if ratio is None else f"{ratio:.3f}")
        return cells
