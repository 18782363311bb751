"""Line charts and heat maps, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from uniperceiver.report.page import Markup, tag

Points = Sequence[tuple[float, float]]

MOST_POINTS, LONGEST_LABEL = 300, 40
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
_BLUE, _RED, _GREY = (8, 81, 156), (190, 35, 25), "#5f6b7a"
_LETTER = 6.6  # The width of an average letter, in pixels.


class Cell(NamedTuple):
    value: float | None
    """From -1, red, through white to 1, blue. None is grey."""
    hint: str
    """Shown under the pointer."""
    text: str = ""
    faint: bool = False


def line_chart(title: str, series: Mapping[str, Points]) -> Markup:
    """Finite values against steps. A legend follows unless the only series is called ""."""
    width, height, left, right, top, bottom = 364, 190, 48, 346, 10, 168
    series = {name: _thinned(points) for name, points in series.items()}
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    ticks, last = _ticks(min(values), max(values)), max(max(steps), 1)

    def x(step: float) -> float:
        return round(left + (right - left) * step / last, 1)

    def y(value: float) -> float:
        return round(bottom - (bottom - top) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    shapes, legend = [], []
    for tick in ticks:
        shapes.append(tag("path", "", {"d": f"M{left} {y(tick)}H{right}", "stroke": "#e3e7ed"}))
        shapes.append(_text(f"{tick:.5g}", left - 5, y(tick) + 4, "end", _GREY))
    for step in (tick for tick in _ticks(0, last) if tick <= last and tick == int(tick)):
        shapes.append(_text(f"{step:,.0f}", x(step), bottom + 16, "middle", _GREY))
    for index, (name, points) in enumerate(series.items()):
        colour, dashed = _COLOURS[index % len(_COLOURS)], index // len(_COLOURS) % 2
        line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        style = {"fill": "none", "stroke": colour, "stroke-width": 1.6, "stroke-dasharray": "4 3" if dashed else "none"}
        shapes.append(tag("polyline", "", {"points": line, **style}))
        for step, value in points if len(points) <= 12 else points[-1:]:
            hint = tag("title", f"{name or title}: {value:.4g} at step {step:,.0f}")
            shapes.append(tag("circle", hint, {"cx": x(step), "cy": y(value), "r": 2.5, "fill": colour}))
        if name:
            legend.append(tag("span", [tag("b", "╍ " if dashed else "━ ", {"style": f"color: {colour}"}), name]))
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}", "class": "curves"}
    chart = tag("svg", shapes, {**size, "role": "img", "aria-label": title})
    return tag("figure", [tag("figcaption", title), chart, tag("div", legend, {"class": "legend"})])


def heat_map(
    title: str,
    rows: Sequence[str],
    columns: Sequence[str],
    panels: Mapping[str, Sequence[Sequence[Cell]]],
    size: tuple[int, int],
) -> Markup:
    """Panels [rows, columns] side by side under their names, with one set of row labels. `size` is that of a cell."""
    rows, columns = ([_cut(label) for label in labels] for labels in (rows, columns))
    (wide, high), gap, longest = size, 14, _LETTER * max(map(len, columns))
    slanted = longest > wide + 2
    left, names = round(_LETTER * max(map(len, rows))) + 10, 18 * any(panels)
    top = names + (round(0.72 * longest) + 14 if slanted else 16)
    shapes = [_text(label, left - 6, top + (at + 0.5) * high + 4, "end") for at, label in enumerate(rows)]
    span = max(wide * len(columns), round(_LETTER * max(map(len, panels)))) + gap
    for place, (name, cells) in enumerate(panels.items()):
        start = left + place * span
        shapes.append(tag("text", name, {"x": start, "y": 13, "font-weight": 600}))
        for at, label in enumerate(columns):
            middle = start + (at + 0.5) * wide
            text = _text(label, middle, top - 4, "start" if slanted else "middle", _GREY)
            shapes.append(tag("g", text, {"transform": f"rotate(-45 {middle} {top - 4})"}) if slanted else text)
        for down, line in enumerate(cells):
            shapes += [_cell(cell, start + at * wide, top + down * high, size) for at, cell in enumerate(line)]
    width, height = left + len(panels) * span + round(0.5 * longest) * slanted, top + high * len(rows) + 2
    chart = tag("svg", shapes, {"width": width, "height": height, "role": "img", "aria-label": title or "Heat map"})
    return tag("figure", [tag("figcaption", title), chart])


def _cell(cell: Cell, x: float, y: float, size: tuple[int, int]) -> Markup:
    strength, fill = min(abs(cell.value or 0), 1), "#c9ced6"
    if cell.value is not None:
        full = _RED if cell.value < 0 else _BLUE
        fill = "#" + "".join(f"{round(246 + (channel - 246) * strength):02x}" for channel in full)
    shapes = [tag("title", cell.hint)]
    shapes.append(tag("rect", "", {"x": x, "y": y, "width": size[0] - 1, "height": size[1] - 1, "fill": fill}))
    if cell.text:
        ink = "#fff" if strength > 0.6 else "#7d8794" if cell.faint else "#000"
        shapes.append(_text(cell.text, x + size[0] / 2 - 0.5, y + size[1] / 2 + 3.5, "middle", ink))
    return tag("g", shapes)


def _text(text: str, x: float, y: float, anchor: str, colour: str = "currentColor") -> Markup:
    return tag("text", text, {"x": x, "y": y, "text-anchor": anchor, "fill": colour})


def _cut(label: str) -> str:
    """In the middle, since labels often differ only at one end."""
    half = LONGEST_LABEL // 2
    return label if len(label) <= LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"


def _thinned(points: Points) -> Points:
    """The means of neighbours, so that a long run makes no larger a page."""
    size = math.ceil(len(points) / MOST_POINTS)
    parts = (points[at : at + size] for at in range(0, len(points), size))
    return [(part[-1][0], fmean(value for _, value in part)) for part in parts]


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, the first at most `low` and the last at least `high`."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        low, high = min(low, 0), max(high, 0) if high else 1
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.001)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
