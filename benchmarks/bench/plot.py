"""Draws the results of `strata bench` as one SVG. Every axis is logarithmic, and every length is in pixels."""

import html
import math
from collections.abc import Iterable, Iterator

import attrs

from strata.benchmarks.bench.report import format_number
from strata.benchmarks.bench.results import Results, Row

_NEW_COLOUR = "#1f6fd0"
_OLD_COLOUR = "#d9822b"
_GRID_COLOUR = "#e3e6ea"

_WIDTH = 860
_MARGIN = 16
_AXIS_RIGHT = 790  # The medians are written to the right of this.
_RANGES_LEFT = 260  # The rows' names are written to the left of this.
_CURVES_LEFT = 80
_CAPTION_HEIGHT = 18
_TITLE_BASELINE = 24  # from the top of a panel
_TITLE_HEIGHT = 40
_ROW_HEIGHT = 22
_CURVES_HEIGHT = 220
_TICK_BASELINE = 16  # from the bottom of a panel's grid
_PANEL_GAP = 28
_OLD_ROW_OFFSET = 6  # An old range is drawn this far under the new one, so that both show.
_TEXT_DROP = 4  # Text looks centred on a line if its baseline is this far below.


@attrs.frozen
class _Panel:
    """One chart of the plot. It shows the rows of one unit, either as a curve over their sizes or one under another."""

    title: str
    unit: str
    is_curve: bool


_PANELS = (
    _Panel("Speed, in tok/s", "tok/s", is_curve=False),
    _Panel("Time, in ms", "ms", is_curve=False),
    _Panel("Prompt speed in tok/s, by its tokens", "tok/s", is_curve=True),
    _Panel("Prompt time in ms, by its tokens", "ms", is_curve=True),
)


@attrs.frozen
class _Axis:
    """A logarithmic axis. Its first tick lies at the pixel `start`, and its last at `end`."""

    ticks: list[float]
    start: float
    end: float

    @classmethod
    def covering(cls, values: list[float], start: float, end: float, base: int = 10) -> "_Axis":
        """Returns the shortest axis between two round numbers that holds all the values."""
        least = min(values)
        most = max(values)
        has_room_for_more_ticks = base == 10 and most < 1000 * least
        multiples = (1, 2, 5) if has_room_for_more_ticks else (1,)
        powers = range(math.floor(math.log(least, base)) - 1, math.ceil(math.log(most, base)) + 2)
        candidates = [multiple * float(base) ** power for power in powers for multiple in multiples]
        first = max(tick for tick in candidates if tick <= least)
        last = min(tick for tick in candidates if tick >= most and tick > first)
        return cls([tick for tick in candidates if first <= tick <= last], start, end)

    def place(self, value: float) -> float:
        """Returns the pixel at which a value lies."""
        first = self.ticks[0]
        return self.start + (self.end - self.start) * math.log(value / first) / math.log(self.ticks[-1] / first)


def _text(x: float, y: float, text: str, anchor: str = "start", attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {attributes}>{html.escape(text)}</text>'


def _line(points: Iterable[tuple[float, float]], colour: str = _GRID_COLOUR, width: float = 1) -> str:
    joined = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{joined}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>'


def _tick_label(tick: float) -> str:
    return f"{tick:,.10g}"


def _vertical_grid(axis: _Axis, top: int, bottom: int) -> Iterator[str]:
    for tick in axis.ticks:
        x = axis.place(tick)
        yield _line([(x, top), (x, bottom)]) + _text(x, bottom + _TICK_BASELINE, _tick_label(tick), anchor="middle")


def _all_values(rows: list[Row]) -> list[float]:
    return [value for row in rows for value in row.values]


def _draw_range(row: Row, axis: _Axis, y: float, colour: str) -> str:
    ends = [(axis.place(min(row.values)), y), (axis.place(max(row.values)), y)]
    return _line(ends, colour, width=2) + _dot(axis.place(row.median), y, colour)


def _draw_ranges(rows: list[Row], old_rows: list[Row], top: int, bottom: int) -> Iterator[str]:
    """Draws each row as a line from its least value to its greatest, with a dot at its median."""
    axis = _Axis.covering(_all_values(rows + old_rows), _RANGES_LEFT, _AXIS_RIGHT)
    yield from _vertical_grid(axis, top, bottom)
    y_by_name = {row.name: top + _ROW_HEIGHT * (index + 0.5) for index, row in enumerate(rows)}
    for row in rows:
        baseline = y_by_name[row.name] + _TEXT_DROP
        name = _text(_RANGES_LEFT - 12, baseline, row.name, anchor="end")
        median = _text(_WIDTH - _MARGIN, baseline, format_number(row.median), anchor="end")
        yield name + median
    for row in old_rows:
        yield _draw_range(row, axis, y_by_name[row.name] + _OLD_ROW_OFFSET, _OLD_COLOUR)
    for row in rows:
        yield _draw_range(row, axis, y_by_name[row.name], _NEW_COLOUR)


def _draw_curve(rows: list[Row], x_axis: _Axis, y_axis: _Axis, colour: str) -> Iterator[str]:
    medians = [(x_axis.place(row.size or 1), y_axis.place(row.median)) for row in rows]
    yield _line(medians, colour, width=1.5)
    for row, (x, y) in zip(rows, medians, strict=True):
        ends = [(x, y_axis.place(min(row.values))), (x, y_axis.place(max(row.values)))]
        yield _line(ends, colour, width=2) + _dot(x, y, colour)


def _draw_curves(rows: list[Row], old_rows: list[Row], top: int, bottom: int) -> Iterator[str]:
    """Draws the rows' medians as a curve over their sizes, with the range of each."""
    x_axis = _Axis.covering([row.size or 1 for row in rows], _CURVES_LEFT, _AXIS_RIGHT, base=2)
    y_axis = _Axis.covering(_all_values(rows + old_rows), bottom, top)
    yield from _vertical_grid(x_axis, top, bottom)
    for tick in y_axis.ticks:
        y = y_axis.place(tick)
        label = _text(_CURVES_LEFT - 8, y + _TEXT_DROP, _tick_label(tick), anchor="end")
        yield _line([(_CURVES_LEFT, y), (_AXIS_RIGHT, y)]) + label
    yield from _draw_curve(old_rows, x_axis, y_axis, _OLD_COLOUR)
    yield from _draw_curve(rows, x_axis, y_axis, _NEW_COLOUR)


def _draw_caption(results: Results, top: int, colour: str, prefix: str = "") -> str:
    caption = ", ".join(results.about.get(name, "") for name in ("Model", "Date"))
    y = top + 4
    return _dot(_MARGIN + 4, y, colour) + _text(_MARGIN + 14, y + _TEXT_DROP, prefix + caption)


def _plottable(rows: Iterable[Row]) -> list[Row]:
    """Leaves out the rows with a value that a logarithmic axis cannot show."""
    return [row for row in rows if min(row.values) > 0]


def svg(results: Results, old: Results | None) -> str:
    """Returns the text of plot.svg, which shows each speed and each time as its median and range."""
    elements = [_draw_caption(results, _MARGIN, _NEW_COLOUR)]
    top = _MARGIN + _CAPTION_HEIGHT
    if old:
        elements.append(_draw_caption(old, top, _OLD_COLOUR, prefix="old: "))
        top += _CAPTION_HEIGHT

    for panel in _PANELS:
        rows = _plottable(
            row for row in results.rows.values() if row.unit == panel.unit and bool(row.size) == panel.is_curve
        )
        if not rows:
            continue
        old_rows = _plottable(old.rows[row.name] for row in rows if old and row.name in old.rows)
        title_style = 'font-size="14" font-weight="bold"'
        elements.append(_text(_MARGIN, top + _TITLE_BASELINE, panel.title, attributes=title_style))
        top += _TITLE_HEIGHT
        if panel.is_curve:
            bottom = top + _CURVES_HEIGHT
            elements += _draw_curves(rows, old_rows, top, bottom)
        else:
            bottom = top + _ROW_HEIGHT * len(rows)
            elements += _draw_ranges(rows, old_rows, top, bottom)
        top = bottom + _PANEL_GAP

    opening_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top}" width="{_WIDTH}" height="{top}" '
        'font-family="sans-serif" font-size="12" fill="#24292f">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening_tag, background, *elements, "</svg>"]) + "\n"
