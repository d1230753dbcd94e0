"""Draws the results of `strata bench` as one SVG. Every axis is logarithmic."""

import html
import math
from collections.abc import Callable, Iterable, Iterator

from strata.benchmarks.bench.report import Results, Row, format_number

_WIDTH, _RIGHT, _LINE = 860, 790, 22
_NEW, _OLD = "#1f6fd0", "#d9822b"
_Series = dict[str, list[Row]]  # by colour


def _text(x: float, y: float, text: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{html.escape(text)}</text>'


def _path(points: Iterable[tuple[float, float]], colour: str = "#e3e6ea", width: float = 1) -> str:
    joined = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{joined}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>'


def _axis(
    values: list[float], start: float, end: float, base: int = 10
) -> tuple[Callable[[float], float], dict[str, float]]:
    """Where a value lies, and each tick's label and place."""
    least, most = min(values), max(values)
    steps = (1, 2, 5) if base == 10 and most < 1000 * least else (1,)
    powers = range(math.floor(math.log(least, base)) - 1, math.ceil(math.log(most, base)) + 2)
    ticks = [step * float(base) ** power for power in powers for step in steps]
    low = max(tick for tick in ticks if tick <= least)
    high = min(tick for tick in ticks if tick >= most and tick > low)

    def place(value: float) -> float:
        return start + (end - start) * math.log(value / low) / math.log(high / low)

    return place, {f"{tick:,.10g}": place(tick) for tick in ticks if low <= tick <= high}


def _values(series: _Series) -> list[float]:
    return [value for rows in series.values() for row in rows for value in row.values]


def _ranges(series: _Series, top: int, bottom: int) -> Iterator[str]:
    x, ticks = _axis(_values(series), 260, _RIGHT)
    for label, at in ticks.items():
        yield _path([(at, top), (at, bottom)]) + _text(at, bottom + 16, label, "middle")
    heights = {row.name: top + _LINE * (n + 0.5) for n, row in enumerate(series[_NEW])}
    for row in series[_NEW]:
        y = heights[row.name] + 4
        yield _text(248, y, row.name, "end") + _text(_WIDTH - 16, y, format_number(row.median), "end")
    for colour, rows in series.items():
        for row in rows:
            y = heights[row.name] + 6 * (colour == _OLD)
            yield _path([(x(min(row.values)), y), (x(max(row.values)), y)], colour, 2) + _dot(x(row.median), y, colour)


def _curves(series: _Series, top: int, bottom: int) -> Iterator[str]:
    x, x_ticks = _axis([row.size or 1 for row in series[_NEW]], 80, _RIGHT, base=2)
    y, y_ticks = _axis(_values(series), bottom, top)
    for label, at in x_ticks.items():
        yield _path([(at, top), (at, bottom)]) + _text(at, bottom + 16, label, "middle")
    for label, at in y_ticks.items():
        yield _path([(80, at), (_RIGHT, at)]) + _text(72, at + 4, label, "end")
    for colour, rows in series.items():
        points = [(x(row.size or 1), y(row.median)) for row in rows]
        yield _path(points, colour, 1.5)
        for row, (at, median) in zip(rows, points, strict=True):
            yield _path([(at, y(min(row.values))), (at, y(max(row.values)))], colour, 2) + _dot(at, median, colour)


def svg(results: Results, old: Results | None) -> str:
    """Speeds and times, each as its median and range."""
    parts, top = [], 16
    for colour, shown in {_NEW: results, **({_OLD: old} if old else {})}.items():
        caption = ", ".join(shown.about.get(name, "") for name in ("Model", "Date"))
        parts.append(_dot(20, top + 4, colour) + _text(30, top + 8, "old: " * (colour == _OLD) + caption))
        top += 18
    for title, unit, is_curve in (
        ("Speed, in tok/s", "tok/s", False),
        ("Time, in ms", "ms", False),
        ("Prompt speed in tok/s, by its tokens", "tok/s", True),
        ("Prompt time in ms, by its tokens", "ms", True),
    ):
        rows = [row for row in results.rows.values() if row.unit == unit and bool(row.size) == is_curve]
        if rows := [row for row in rows if min(row.values) > 0]:
            before = [old.rows[row.name] for row in rows if old and row.name in old.rows]
            series = {_OLD: [row for row in before if min(row.values) > 0], _NEW: rows}
            bottom = top + 40 + (220 if is_curve else _LINE * len(rows))
            parts.append(_text(16, top + 24, title, more='font-size="14" font-weight="bold"'))
            parts += (_curves if is_curve else _ranges)(series, top + 40, bottom)
            top = bottom + 28
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top}" width="{_WIDTH}" height="{top}" '
        'font-family="sans-serif" font-size="12" fill="#24292f">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
