"""The data of a matplotlib figure, in the form of E2B's `chart`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

Chart = dict[str, Any]


def describe(figure: Any) -> Chart | None:
    charts = [describe_axes(axes) for axes in figure.get_axes()]
    if len(charts) <= 1:
        return charts[0] if charts else None
    title = figure.texts[0].get_text() if figure.texts else None
    return {"type": "superchart", "title": title, "elements": charts}


def describe_axes(axes: Any) -> Chart:
    title = axes.get_title() or None
    chart: Chart = {"type": "unknown", "title": title, "elements": []}
    wedges = of_type(axes.patches, "Wedge")
    dots = of_type(axes.collections, "PathCollection")
    bars = of_type(axes.containers, "BarContainer")
    if wedges:
        return {**chart, "type": "pie", "elements": [slice_of(it) for it in wedges]}
    if boxes := find_boxes(axes):
        return {**chart, **labels(axes), "type": "box_and_whisker", "elements": boxes}
    if bars:
        return {**chart, **bar_chart(axes, bars)}
    if dots:
        series = [(it.get_label(), it.get_offsets()) for it in dots]
        return {**chart, **point_chart(axes, series, "Dataset"), "type": "scatter"}
    if axes.lines:
        series = [(it.get_label(), it.get_xydata()) for it in axes.lines]
        return {**chart, **point_chart(axes, series, "Line"), "type": "line"}
    return chart


def of_type(artists: Iterable[Any], name: str) -> list[Any]:
    return [artist for artist in artists if type(artist).__name__ == name]


def label_or(label: str | None, fallback: str) -> str:
    """matplotlib's own labels begin with an underscore."""
    return label if label and not label.startswith("_") else fallback


def labels(axes: Any, is_turned: bool = False) -> Chart:
    texts = [axes.get_xlabel(), axes.get_ylabel()]
    found: Chart = {}
    for name, text in zip("yx" if is_turned else "xy", texts):
        unit = re.search(r"\s[(\[](.+?)[)\]]", text)
        found.update({f"{name}_label": text or None, f"{name}_unit": unit and unit[1]})
    return found


def slice_of(wedge: Any) -> Chart:
    angle = round(abs(float(wedge.theta2) - float(wedge.theta1)), 4)
    return {"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)}


def name_at(axis: Any, position: float) -> str:
    """The label of the tick that a bar or a box stands at."""
    ticks = zip(axis.get_ticklocs(), axis.get_ticklabels())
    distance, label = min((abs(at - position), it.get_text()) for at, it in ticks)
    is_counted = type(axis.get_major_locator()).__name__ == "AutoLocator"
    return f"{position:g}" if is_counted and distance > 1e-9 else str(label)


def bar_chart(axes: Any, groups: list[Any]) -> Chart:
    is_turned = groups[0].orientation == "horizontal"
    axis = axes.yaxis if is_turned else axes.xaxis
    elements = [
        {
            "label": name_at(axis, float(bar.get_center()[int(is_turned)])),
            "group": label_or(group.get_label(), f"Group {number}"),
            "value": float(value),
        }
        for number, group in enumerate(groups)
        for bar, value in zip(group, group.datavalues)
    ]
    return {**labels(axes, is_turned), "type": "bar", "elements": elements}


def find_boxes(axes: Any) -> list[Chart]:
    """`boxplot` draws each as an outline or a patch, two whiskers, two caps, a median and the outliers."""
    lines = [line.get_xydata() for line in axes.lines]
    size = 6 if of_type(axes.patches, "PathPatch") else 7
    groups = [lines[at : at + size][-6:] for at in range(0, len(lines), size)]
    if len(lines) % size or any(len(it) != 2 for group in groups for it in group[:5]):
        return []
    boxes = []
    for low, high, _, _, median, outliers in groups:
        along = int(low[0][0] == low[1][0] == high[0][0])
        if low[0][1 - along] != high[1][1 - along]:
            return []
        values = [low[1], low[0], median[0], high[0], high[1]]
        names = ["min", "first_quartile", "median", "third_quartile", "max"]
        box: Chart = {name: float(it[along]) for name, it in zip(names, values)}
        box["label"] = name_at(axes.xaxis if along else axes.yaxis, low[0][1 - along])
        boxes.append({**box, "outliers": [float(it[along]) for it in outliers]})
    return boxes


def point_chart(axes: Any, series: list[tuple[str, Any]], noun: str) -> Chart:
    chart = labels(axes)
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = scale_of(axis)
        chart[f"{name}_ticks"] = values_on(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [it.get_text() for it in axis.get_ticklabels()]
    chart["elements"] = [
        {
            "label": label_or(label, f"{noun} {number}"),
            "points": list(
                zip(
                    values_on(axes.xaxis, points[:, 0]),
                    values_on(axes.yaxis, points[:, 1]),
                )
            ),
        }
        for number, (label, points) in enumerate(series)
    ]
    return chart


def scale_of(axis: Any) -> str:
    get_converter = getattr(axis, "get_converter", lambda: axis.converter)
    converter = type(get_converter()).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def values_on(axis: Any, positions: Iterable[Any]) -> list[Any]:
    scale, numbers = scale_of(axis), [float(position) for position in positions]
    if scale == "datetime":
        dates = sys.modules["matplotlib.dates"].num2date(numbers)
        return [date.isoformat() for date in dates]
    if scale == "categorical":
        return list(axis.get_major_formatter().format_ticks(numbers))
    return numbers
