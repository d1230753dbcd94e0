"""The results of `strata bench`, and their file results.json, which later runs are compared with."""

import enum
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from strata.errors import StrataError

FORMAT_VERSION = 2
FILE_NAME = "results.json"


class Clock(enum.StrEnum):
    """Whose clock a row's values come from."""

    CLIENT = "client"
    SERVER = "server"
    NONE = ""  # The values are counts.


@attrs.frozen
class Row:
    """One measured quantity. The names of its fields are keys in results.json."""

    name: str
    unit: str
    values: Sequence[float]  # one for each run or request
    clock: str = Clock.CLIENT
    other_clock: list[float] = attrs.Factory(list)  # the same values by the other side's clock, if it is known
    size: int | None = None  # the prompt's tokens, if the row is a point of a curve

    @property
    def summary(self) -> dict[str, float]:
        """The statistics of the values, under their keys in results.json."""
        least, median, p95, most = map(float, np.percentile(self.values, [0, 50, 95, 100]))
        return {"median": median, "min": least, "max": most, "p50": median, "p95": p95}

    @property
    def median(self) -> float:
        return self.summary["median"]


@attrs.define
class Results:
    """All that one run of `strata bench` found. Its report owns it, and fills it in as the workloads end."""

    about: dict[str, str]  # what was measured and how, by heading
    rows: dict[str, Row] = attrs.Factory(dict)  # by name
    left_out: dict[str, str] = attrs.Factory(dict)  # the reason for each workload that was skipped or failed

    def save(self, folder: Path) -> None:
        document = {
            "version": FORMAT_VERSION,
            "about": self.about,
            "rows": [attrs.asdict(row) | row.summary for row in self.rows.values()],
            "left_out": self.left_out,
        }
        (folder / FILE_NAME).write_text(json.dumps(document, indent=1) + "\n")


def _texts(mapping: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in mapping.items()}


def _parse(document: dict[str, Any]) -> Results:
    if document["version"] != FORMAT_VERSION:
        raise ValueError(f"its format is version {document['version']}, not {FORMAT_VERSION}")
    rows = [Row(**{name: saved[name] for name in attrs.fields_dict(Row)}) for saved in document["rows"]]
    if not all(np.isfinite(row.median) for row in rows):
        raise ValueError("a value is not finite")
    return Results(_texts(document["about"]), {row.name: row for row in rows}, _texts(document["left_out"]))


def load_results(path: Path) -> Results:
    """Reads a results.json, or the one in a folder."""
    if path.is_dir():
        path /= FILE_NAME
    try:
        return _parse(json.loads(path.read_bytes()))
    except (OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StrataError(f"{path} cannot be read as results of `strata bench`: {error}") from None
