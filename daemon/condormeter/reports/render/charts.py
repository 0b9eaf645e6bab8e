"""A report's charts as shapes for an SVG. Places are in percent, so that a chart fits any width."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise, starmap
from math import ceil, floor, log10
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct, structs

from condormeter.reports.report import OTHERS, BarChart, Chart, Histograms, TimeLine
from condormeter.reports.selection import Selection
from condormeter.text import duration, printable

_HISTOGRAM_BINS, _MOST_LANES, _TIME_LABELS = 24, 60, 4
_COLOURS_OF_STRETCHES = {
    "executing": 0,
    "input transfer": 1,
    "setting up": 2,
    "output transfer": 3,
    "on a slot": 4,
    "held": 5,
    "waiting": 7,
}
_COLOURS, _GREY = 16, 7


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float
    colour: int
    tip: str


class Drawing(Struct):
    """Either columns over an axis, or lanes that each have a label."""

    title: str = ""
    unit: str = ""
    boxes: list[Box] = []
    lines: list[tuple[float, float, float, int]] = []
    """Level stretches: left, right, height, and the number of their series."""
    lanes: list[tuple[str, list[Box]]] = []
    across: list[tuple[float, str]] = []
    """Labels, each with its place."""
    upwards: list[tuple[float, str]] = []
    legend: list[tuple[str, str]] = []
    """A class of the style sheet, and a name."""


def drawings_of(chart: Chart, selection: Selection) -> list[Drawing]:
    if isinstance(chart, Histograms):
        return [_histogram(name, seconds, chart.counted) for name, seconds in chart.seconds.items()]
    if isinstance(chart, BarChart):
        return [_bars(chart)] if chart.labels else []
    if isinstance(chart, TimeLine):
        return [_time_line(chart, selection)]
    pattern = _time_pattern((chart.edges[-1] - chart.edges[0]) / max(1, len(chart.edges) - 1))
    stacked, lines = (
        {name: values for name, values in series.items() if any(value is not None for value in values)}
        for series in (chart.stacked, chart.lines)
    )
    labels = [selection.local(edge, pattern) for edge in chart.edges[:-1]]
    places = [100 * (edge - chart.edges[0]) / (chart.edges[-1] - chart.edges[0] or 1) for edge in chart.edges]
    drawing = Drawing(unit=chart.unit)
    return [_columns(drawing, labels, places, stacked, lines, _colours(stacked, chart.colours))] if stacked else []


def _colours(names: Collection[str], numbers: Mapping[str, int] | None = None) -> dict[str, int]:
    """Give each name the colour of its number. With more names than colours, two can meet, and one moves on."""
    free, found = [colour for colour in range(_COLOURS) if colour != _GREY], dict[str, int]()
    for place, name in enumerate(names if numbers is None else sorted(names)):
        number = place if numbers is None else numbers.get(name, crc32(name.encode(errors="replace")))
        wished = (free[(number + step) % len(free)] for step in range(len(free)))
        found[name] = _GREY if name == OTHERS else next((own for own in wished if own not in found.values()), _GREY)
    return {name: found[name] for name in names}


def _time_pattern(step_seconds: float) -> str:
    return "%Y-%m-%d" if step_seconds > 72_000 else "%d %b %H:%M" if step_seconds >= 50 else "%H:%M:%S"


def _spelt(value: float) -> str:
    return f"{value:.3g}" if 1e-4 <= abs(value) < 10 else f"{round(value, 1):,.12g}"


def _axis(highest: float) -> tuple[float, list[tuple[float, str]]]:
    """Return the end of an axis from zero, and its labels at round values."""
    power = 10.0 ** floor(log10((highest or 1) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= (highest or 1))
    steps = max(1, ceil(highest / step - 1e-9))
    return steps * step, [(100 * place / steps, _spelt(place * step)) for place in range(steps + 1)]


def _stacks(
    labels: Sequence[str], stacked: Mapping[str, Sequence[float | None]], end: float, colours: Mapping[str, int]
) -> Iterator[tuple[int, float, float, int, str]]:
    """Yield each part of each stack: the stack's place, and the part's start, length, colour and tip."""
    for place, label in enumerate(labels):
        start = 0.0
        for name, values in stacked.items():
            if (value := values[place]) and value > 0:
                yield (
                    place,
                    start,
                    (length := 100 * value / end),
                    colours[name],
                    printable(f"{label}, {name}: {_spelt(value)}"),
                )
                start += length


def _highest(stacked: Mapping[str, Sequence[float | None]]) -> float:
    return max((sum(filter(None, parts)) for parts in zip(*stacked.values(), strict=True)), default=0)


def _legend(colours: Mapping[str, int]) -> list[tuple[str, str]]:
    return [(f"colour{colour}", printable(name)) for name, colour in colours.items()]


def _columns(
    drawing: Drawing,
    labels: Sequence[str],
    places: Sequence[float],
    stacked: Mapping[str, Sequence[float | None]],
    lines: Mapping[str, Sequence[float | None]],
    colours: Mapping[str, int],
) -> Drawing:
    """`places` are those of the columns' edges."""
    end, drawing.upwards = _axis(
        max([_highest(stacked), *(value or 0 for values in lines.values() for value in values)])
    )
    widths, gap = [right - left for left, right in pairwise(places)], 0.05 if len(labels) <= 60 else 0
    drawing.boxes = [
        Box(
            places[place] + gap * widths[place],
            100 - start - length,
            widths[place] * (1 - 2 * gap),
            length,
            colour,
            tip,
        )
        for place, start, length, colour, tip in _stacks(labels, stacked, end, colours)
    ]
    drawing.lines = [
        (places[place], places[place + 1], 100 - 100 * value / end, series)
        for series, values in enumerate(lines.values())
        for place, value in enumerate(values)
        if value is not None
    ]
    for left, label in zip(places, labels, strict=False):
        if not drawing.across or drawing.across[-1][0] + 100 / _TIME_LABELS <= left + 1e-6 < 80:
            drawing.across.append((left, label))
    drawing.legend = (
        [] if drawing.title else _legend(colours) + [(f"line{series}", name) for series, name in enumerate(lines)]
    )
    return drawing


def _histogram(name: str, seconds: Sequence[float], counted: str) -> Drawing:
    width, counts = (max(seconds) or 1) / _HISTOGRAM_BINS, [0] * _HISTOGRAM_BINS
    for value in seconds:
        counts[min(_HISTOGRAM_BINS - 1, int(value / width))] += 1
    labels = [duration(place * width) for place in range(_HISTOGRAM_BINS)]
    places = [100 * place / _HISTOGRAM_BINS for place in range(_HISTOGRAM_BINS + 1)]
    drawing = _columns(Drawing(printable(name), counted), labels, places, {counted: counts}, {}, {counted: 0})
    return structs.replace(drawing, across=drawing.across[::2])


def _bars(chart: BarChart) -> Drawing:
    (end, across), colours = _axis(_highest(chart.stacked)), _colours(chart.stacked, chart.colours)
    lanes: list[tuple[str, list[Box]]] = [(printable(label), []) for label in chart.labels]
    for place, start, length, colour, tip in _stacks(chart.labels, chart.stacked, end, colours):
        lanes[place][1].append(Box(start, 12, length, 76, colour, tip))
    return Drawing(
        unit=chart.unit, lanes=lanes, across=across, legend=_legend(colours) if len(chart.stacked) > 1 else []
    )


def _time_line(chart: TimeLine, selection: Selection) -> Drawing:
    shown = chart.lanes[-_MOST_LANES:]
    stretches = [stretch for _, lane in shown for stretch in lane]
    first_time = min(start for start, _, _ in stretches)
    seconds = max(1, max(end for _, end, _ in stretches) - first_time)

    def box(start: int, end: int, kind: str) -> Box:
        tip = f"{kind}: {selection.local(start)} to {selection.local(end)}"
        return Box(
            100 * (start - first_time) / seconds,
            12,
            max(0.3, 100 * (end - start) / seconds),
            76,
            _COLOURS_OF_STRETCHES[kind],
            tip,
        )

    return Drawing(
        lanes=[(printable(label), list(starmap(box, lane))) for label, lane in shown],
        across=[
            (50 * half, selection.local(first_time + seconds * half / 2, _time_pattern(seconds / 60)))
            for half in range(3)
        ],
        legend=[
            (f"colour{_COLOURS_OF_STRETCHES[kind]}", kind) for kind in dict.fromkeys(kind for _, _, kind in stretches)
        ],
    )
