"""Shows the results of `strata bench` as a table, for the terminal and in Markdown. `old` results add two columns."""

import re

import attrs
import numpy as np

from strata.benchmarks.bench.results import Results, Row


@attrs.frozen
class _Column:
    """A column of the table. Its width is fixed, so that each row can be printed as soon as it is measured."""

    heading: str
    width: int
    is_text: bool = False  # Text is aligned left, and numbers right.


_COLUMNS = (
    _Column("", 34, is_text=True),
    _Column("median", 7),
    _Column("unit", 6, is_text=True),
    _Column("range", 15),
    _Column("p95", 6),
    _Column("n", 2),
    _Column("clock", 6, is_text=True),
    _Column("other clock", 11),
)
_COMPARISON_COLUMNS = (_Column("old", 7), _Column("change", 8))


def format_number(value: float, unit: str = "") -> str:
    """Returns a number with three or four significant digits. A count of tokens is always whole."""
    if value >= 1000 or unit == "tokens":
        return f"{value:,.0f}"
    if value >= 10:
        return f"{value:,.1f}"
    return f"{value:,.2f}"


def _columns(old: Results | None) -> tuple[_Column, ...]:
    return _COLUMNS + _COMPARISON_COLUMNS if old else _COLUMNS


def _comparison_cells(row: Row, old_row: Row | None) -> list[str]:
    if not old_row:
        return ["", ""]
    change = f"{row.median / old_row.median - 1:+.1%}" if old_row.median else ""
    return [format_number(old_row.median, row.unit), change]


def _cells(row: Row, old: Results | None) -> list[str]:
    """Returns a row's text for each of the columns."""
    summary = {name: format_number(value, row.unit) for name, value in row.summary.items()}
    cells = [
        row.name,
        summary["median"],
        row.unit,
        f"{summary['min']} - {summary['max']}",
        summary["p95"] if row.unit == "ms" else "",
        str(len(row.values)),
        row.clock,
        format_number(float(np.median(row.other_clock))) if row.other_clock else "",
    ]
    if old:
        cells += _comparison_cells(row, old.rows.get(row.name))
    return cells


def _terminal_line(cells: list[str], columns: tuple[_Column, ...]) -> str:
    padded = []
    for cell, column in zip(cells, columns, strict=True):
        alignment = "<" if column.is_text else ">"
        padded.append(f"{cell:{alignment}{column.width}}")
    return " ".join(padded).rstrip()


def heading_line(old: Results | None) -> str:
    """Returns the first line of the table for the terminal."""
    columns = _columns(old)
    return _terminal_line([column.heading for column in columns], columns)


def row_line(row: Row, old: Results | None) -> str:
    """Returns a row of the table for the terminal."""
    return _terminal_line(_cells(row, old), _columns(old))


def facts(results: Results, old: Results | None) -> dict[str, str]:
    """Returns what was measured and how, with what the old results had wherever they differ."""
    old_about = old.about if old else {}
    described = {}
    for name, text in results.about.items():
        old_text = old_about.get(name, text)
        described[name] = text if old_text == text else f"{text} (old: {old_text})"
    return described


def _escape_markdown(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", one_line)


def _markdown_list(items: dict[str, str]) -> str:
    return "\n".join(f"- **{_escape_markdown(name)}:** {_escape_markdown(text)}" for name, text in items.items())


def _markdown_table(results: Results, old: Results | None) -> str:
    columns = _columns(old)
    lines = [
        [column.heading for column in columns],
        ["---" if column.is_text else "--:" for column in columns],
        *(_cells(row, old) for row in results.rows.values()),
    ]
    return "\n".join(f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in lines)


def markdown(results: Results, old: Results | None) -> str:
    """Returns the text of report.md."""
    paragraphs = [
        "# strata bench",
        _markdown_list(facts(results, old)),
        _markdown_table(results, old),
        "The median is p50. `other clock` is the median by the clock that the row does not use.",
        "![The table as a plot](plot.svg)",
    ]
    if results.left_out:
        paragraphs += ["## Left out", _markdown_list(results.left_out)]
    return "\n\n".join(paragraphs) + "\n"
