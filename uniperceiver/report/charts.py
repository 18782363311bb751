"""Line charts as inline SVG, and heat maps as tables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from uniperceiver.report.page import Markup, tag

Points = Sequence[tuple[float, float]]

MOST_POINTS = 300
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")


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
        shapes.append(tag("text", f"{tick:.5g}", {"x": left - 5, "y": y(tick) + 4, "text-anchor": "end"}))
    for step in (tick for tick in _ticks(0, last) if tick <= last and tick == int(tick)):
        shapes.append(tag("text", f"{step:,.0f}", {"x": x(step), "y": bottom + 16, "text-anchor": "middle"}))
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
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}", "class": "curves faint"}
    chart = tag("svg", shapes, {**size, "role": "img", "aria-label": title})
    return tag("figure", [tag("figcaption", title), chart, tag("div", legend, {"class": "legend"})])


def heat_map(title: str, columns: Sequence[str], rows: Iterable[tuple[str, Iterable[Markup]]]) -> Markup:
    """Each row is a label and its `cell`s."""
    style = {"class": "upright"} if max(map(len, columns)) > 3 else {}
    lines = [tag("tr", [tag("th"), *(tag("th", tag("span", name), style) for name in columns)])]
    lines += [tag("tr", [tag("th", label), *cells]) for label, cells in rows]
    return tag("figure", [tag("figcaption", title), tag("table", lines, {"class": "heat"})])


def cell(value: float | None, hint: str, text: str = "") -> Markup:
    """`value` runs from -1, red, through white to 1, blue. None is grey. `hint` shows under the pointer."""
    strength, full = min(abs(value or 0), 1), "#be2319" if (value or 0) < 0 else "#08519c"
    fill = "#c9ced6" if value is None else f"color-mix(in srgb, {full} {strength:.0%}, #f6f6f6)"
    style = f"background: {fill}; color: {'#fff' if strength > 0.6 else '#000'}"
    return tag("td", text, {"title": hint, "style": style})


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
