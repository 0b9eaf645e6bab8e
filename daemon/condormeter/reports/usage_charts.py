"""Usage over time, as charts."""

from collections import Counter
from collections.abc import Sequence

from condormeter.ledger.database import Ledger
from condormeter.ledger.rollups.reading import Query, read_totals
from condormeter.ledger.rollups.subjects import USAGE
from condormeter.reports.colours import colours
from condormeter.reports.coverage import find_window
from condormeter.reports.report import OTHERS, Chart, TimeChart
from condormeter.reports.selection import Selection, fitting_unit

_CHARTED_SERIES = 7


def chart_edges(ledger: Ledger, selection: Selection) -> tuple[str, list[int]]:
    """Return a unit of time that suits the period, and its edges."""
    window = find_window(ledger, selection)
    seconds = window.stop_time - window.first_time
    unit = "minute" if seconds < 4 * 3600 else fitting_unit(seconds)
    return unit, selection.edges(unit, window.first_time, window.stop_time)


def usage_charts(ledger: Ledger, selection: Selection, group: str) -> list[Chart]:
    unit, edges = chart_edges(ledger, selection)
    rows = read_totals(
        ledger, USAGE, Query(selection, [group], edges, ["core_seconds", "energy_wh"], has_open_runs=True)
    )
    sizes: Counter[str | None] = Counter()
    for _, name, core_seconds, _ in rows:
        sizes[name] += round(core_seconds or 0)
    largest = [name for name, _ in sizes.most_common(_CHARTED_SERIES)]
    places, numbers = {edge: index for index, edge in enumerate(edges)}, colours(ledger, group)

    def chart(title: str, noun: str, column: int, divisor: float) -> Chart:
        values = {name or "none": [0.0] * (len(edges) - 1) for name in [*largest, OTHERS][: len(sizes)]}
        for row in rows:
            values[(row[1] or "none") if row[1] in largest else OTHERS][places[row[0]]] += (row[column] or 0) / divisor
        series: dict[str, Sequence[float | None]] = dict(values)
        return TimeChart(title, f"{noun} per {unit}", edges, series, colours=numbers)

    energy = [chart("Estimated energy over time", "kWh", 3, 1000)] if any(row[3] for row in rows) else []
    return [chart("Usage over time", "core-hours", 2, 3600), *energy]
