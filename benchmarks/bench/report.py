"""The results of `strata bench`: as results.json, as lines for the terminal, and as Markdown."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from strata.errors import StrataError

FORMAT_VERSION = 2


@attrs.frozen
class Row:
    name: str
    unit: str
    values: Sequence[float]  # one for each run or request
    clock: str = "client"  # or "server", or "" for counts
    other_clock: list[float] = attrs.Factory(list)
    size: int | None = None  # the prompt's tokens, for a point of a curve

    @property
    def summary(self) -> dict[str, float]:
        least, median, p95, most = map(float, np.percentile(self.values, [0, 50, 95, 100]))
        return {"median": median, "min": least, "max": most, "p50": median, "p95": p95}

    @property
    def median(self) -> float:
        return self.summary["median"]


@attrs.define
class Results:
    about: dict[str, str]
    rows: dict[str, Row] = attrs.Factory(dict)
    left_out: dict[str, str] = attrs.Factory(dict)  # workloads, each with the reason

    def to_json(self) -> str:
        rows = [attrs.asdict(row) | row.summary for row in self.rows.values()]
        whole = {"version": FORMAT_VERSION, "about": self.about, "rows": rows, "left_out": self.left_out}
        return json.dumps(whole, indent=1) + "\n"


def load(path: Path) -> Results:
    """From a results.json or its folder."""
    path = path / "results.json" if path.is_dir() else path
    try:
        whole = json.loads(path.read_bytes())
        if whole["version"] != FORMAT_VERSION:
            raise ValueError(f"its format is version {whole['version']}, not {FORMAT_VERSION}")
        rows = [Row(**{name: row[name] for name in attrs.fields_dict(Row)}) for row in whole["rows"]]
        if not all(np.isfinite(row.median) for row in rows):
            raise ValueError("a value is not finite")
        about, left_out = ({name: str(text) for name, text in whole[key].items()} for key in ("about", "left_out"))
        return Results(about, {row.name: row for row in rows}, left_out)
    except (OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StrataError(f"{path} cannot be read as results of `strata bench`: {error}") from None


def format_number(value: float, unit: str = "") -> str:
    return f"{value:,.{0 if value >= 1000 or unit == 'tokens' else 1 if value >= 10 else 2}f}"


def headings(old: Results | None) -> list[str]:
    return ["", "median", "unit", "range", "p95", "n", "clock", "other clock"] + ["old", "change"] * bool(old)


def cells(row: Row, old: Results | None) -> list[str]:
    shown = {name: format_number(value, row.unit) for name, value in row.summary.items()}
    other = format_number(float(np.median(row.other_clock))) if row.other_clock else ""
    spread, p95 = f"{shown['min']} - {shown['max']}", shown["p95"] * (row.unit == "ms")
    own = [row.name, shown["median"], row.unit, spread, p95, str(len(row.values)), row.clock, other]
    if old and (before := old.rows.get(row.name)):
        change = f"{row.median / before.median - 1:+.1%}" if before.median else ""
        return [*own, format_number(before.median, row.unit), change]
    return own + ["", ""] * bool(old)


def line(texts: list[str]) -> str:
    """Columns of fixed width, so that each row can be printed as soon as it is measured."""
    formats = ("<34", ">7", "<6", ">15", ">6", ">2", "<6", ">11", ">7", ">8")
    return " ".join(format(text, spec) for text, spec in zip(texts, formats, strict=False)).rstrip()


def facts(results: Results, old: Results | None) -> dict[str, str]:
    """What was measured and how, with what the old results had where they differ."""
    before = old.about if old else {}
    return {
        name: value + f" (old: {before.get(name)})" * (before.get(name, value) != value)
        for name, value in results.about.items()
    }


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", " ".join(text.split()))


def markdown(results: Results, old: Results | None) -> str:
    def bullets(items: dict[str, str]) -> str:
        return "\n".join(f"- **{_escaped(name)}:** {_escaped(text)}" for name, text in items.items())

    names = headings(old)
    rule = ["---" if name in ("", "unit", "clock") else "--:" for name in names]
    table = [names, rule, *(cells(row, old) for row in results.rows.values())]
    parts = [
        "# strata bench",
        bullets(facts(results, old)),
        "\n".join(f"| {' | '.join(map(_escaped, texts))} |" for texts in table),
        "The median is p50. `other clock` is the median by the clock that the row does not use.",
        "![The table as a plot](plot.svg)",
    ]
    return "\n\n".join(parts + ["## Left out", bullets(results.left_out)] * bool(results.left_out)) + "\n"
