"""`report months`: usage and cost month beside month, with the change."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from heapq import nlargest
from itertools import pairwise
from math import fsum

from msgspec import structs

from condormeter.ledger.queries import recorded_span
from condormeter.ledger.rollups.reading import Query
from condormeter.ledger.usage import sum_usage
from condormeter.model.units import ratio
from condormeter.reports.billing import Bill, money
from condormeter.reports.colours import colours
from condormeter.reports.columns import Unit, columns
from condormeter.reports.coverage import without_other_pools
from condormeter.reports.question import Asked, Keys, Question, parameter
from condormeter.reports.report import OTHERS, BarChart, Chart, Report, Row, Section, hours, incomplete
from condormeter.text import Words, quantity

_SHOWN_MONTHS, _CHARTED = 13, 7
_MONTHS = Section(
    "months",
    columns("WORD month FLAG is_whole HOURS core_hours gpu_hours MONEY cost HOURS core_hours_change MONEY cost_change"),
)
_CORE_HOURS, _COST = (Section(name, {}, is_optional=True) for name in ("core_hours", "cost"))


class Months(Question):
    """Each group's or project's usage and cost, month beside month, with the change."""

    tab, default_days = (75, "Months"), 183
    example, sections = "--by project --since 2026-07", (_MONTHS, _COST, _CORE_HOURS)
    choices_of_by = ("group", "owner")
    by: Keys = parameter(["group"], "KEY", "A row for each group, project, owner or other value.", max_length=1)

    def answer(self, asked: Asked) -> Report:
        selection, notes = without_other_pools(asked.ledger, asked.selection, of_visitors_only=True)
        asked, (by,) = structs.replace(asked, selection=selection), self.by or ["group"]
        first_time, stop_time = recorded_span(asked.ledger, *selection.period)
        edges = selection.edges("month", first_time, stop_time)
        # A month is whole if the period and the records have both of its edges.
        calendar = {*selection.edges("month", max(0, first_time - 1), stop_time + 1)[1:-1]}
        is_whole = {
            selection.local(first, "%Y-%m"): {first, stop} <= calendar and stop <= time.time()
            for first, stop in pairwise(edges)
        }
        query = Query(selection, [asked.dimension(by)], edges, has_open_runs=True)
        bill = Bill(asked, query) if asked.settings.prices else None
        rows, pair = _rows(asked, query, bill, by, is_whole), [month for month, own in is_whole.items() if own][-2:]
        tables = [_side_by_side(_CORE_HOURS.of([], title="Core-hours"), Unit.HOURS, rows, by, is_whole)]
        if bill:
            title = f"Cost, {asked.settings.billing.currency}".rstrip(", ")
            tables.insert(0, _side_by_side(_COST.of([], title=title), Unit.MONEY, rows, by, is_whole))
            notes += [incomplete("some runs have no price, and no cost.")] if bill.unpriced_core_seconds > 1 else []
        if not all(is_whole.values()) and rows:
            notes.append("A month with a * is only partly in the period or on record, and is not compared.")
        if len(is_whole) > _SHOWN_MONTHS:
            notes.append(f"The tables show the last {_SHOWN_MONTHS} months. CSV has all.")
        charts = partial(_charts, asked, rows, by, tables[0])
        return Report("Months", [_MONTHS.by([by]).of(rows), *tables], _summary(asked, rows, by, pair), notes, charts)


def _rows(asked: Asked, query: Query, bill: Bill | None, by: str, is_whole: dict[str, bool]) -> list[Row]:
    """Each cost is rounded by itself, as the total of its statement is."""
    usage, rows = sum_usage(asked.ledger, query), list[Row]()
    for name in sorted({name for (_, name), own in usage.items() if own.core_seconds}, key=lambda name: name or ""):
        before: Row = {"is_whole": False}
        for edge, month in zip(query.edges, is_whole, strict=False):
            own = usage[edge, name]
            row: Row = {by: name, "month": month, "is_whole": is_whole[month], "gpu_hours": hours(own.gpu_seconds or 0)}
            row |= {"core_hours": hours(own.core_seconds or 0), "cost": bill and round(bill.exact_costs[edge, name], 2)}
            row["exact"] = {"core_hours": row["core_hours"], "cost": bill and bill.exact_costs[edge, name]}
            for key, digits in (("core_hours", 9), ("cost", 2)):
                is_known = before["is_whole"] and row["is_whole"] and row[key] is not None
                row[f"{key}_change"] = round(row[key] - before[key], digits) if is_known else None
            rows.append(before := row)
    return rows


def _total(rows: list[Row], month: str, key: str) -> float:
    return fsum(row["exact"][key] for row in rows if row["month"] == month)


def _side_by_side(section: Section, unit: Unit, rows: list[Row], by: str, is_whole: dict[str, bool]) -> Section:
    by_name: defaultdict[object, Row] = defaultdict(dict)
    for row in rows:
        own = by_name[row[by]]
        own |= {by: row[by], row["month"]: row[section.name]}
        if (change := row[f"{section.name}_change"]) is not None:
            own |= {"change": change, "change_share": ratio(change, row[section.name] - change)}
    amounts = [*is_whole, "change"]
    foot: Row = {by: "All"} | {month: _total(rows, month, section.name) for month in is_whole}
    if len(pair := [foot[month] for month in is_whole if is_whole[month]][-2:]) == 2:
        foot |= {"change": pair[1] - pair[0], "change_share": ratio(pair[1] - pair[0], pair[0])}
    shown = {month: month if is_whole[month] else f"{month}*" for month in list(is_whole)[-_SHOWN_MONTHS:]}
    last = next((month for month in reversed(is_whole) if is_whole[month]), "")
    return section.of(
        sorted(by_name.values(), key=lambda own: -fsum(own[month] for month in is_whole)),
        columns={by: Unit.NAME} | dict.fromkeys(amounts, unit) | {"change_share": Unit.RATIO},
        shown={by: by.capitalize()} | shown | {"change": f"Change in {last}", "change_share": "In percent"},
        spare=" ".join(list(shown)[:-3]),
        foot=foot,
    )


def _summary(asked: Asked, rows: list[Row], by: str, pair: list[str]) -> list[Words]:
    if not rows or len(pair) < 2:
        return ["It takes two whole months to compare, and this period has fewer."] if rows else []
    key = "core_hours" if rows[0]["cost"] is None else "cost"

    def spelt(amount: float) -> str:
        return money(amount, asked.settings) if key == "cost" else f"{quantity(amount)} core-hours"

    before, last = (_total(rows, month, key) for month in pair)
    most = max((row for row in rows if row["month"] == pair[1]), key=lambda row: abs(row[f"{key}_change"]))
    share, change = f" ({last / before - 1:+.0%})" if before else "", most[f"{key}_change"]
    moved = (
        f"{most[by] or f'Jobs without a {by}'} changed most: {spelt(abs(change))} {'more' if change > 0 else 'less'}."
    )
    return [[f"{pair[1]} came to {spelt(last)}, after {spelt(before)} in {pair[0]}{share}.", moved if change else None]]


def _charts(asked: Asked, rows: list[Row], by: str, table: Section) -> list[Chart]:
    labels = list(dict.fromkeys(row["month"] + ("" if row["is_whole"] else "*") for row in rows))
    by_name = defaultdict[str, list[float]](list)
    for row in rows:
        by_name[row[by] or "none"].append(row[table.name])
    series: dict[str, Sequence[float]] = dict(nlargest(_CHARTED, by_name.items(), key=lambda item: sum(item[1])))
    if others := [amounts for name, amounts in by_name.items() if name not in series]:
        series[OTHERS] = list(map(fsum, zip(*others, strict=True)))
    return [BarChart("By month", table.title, labels, series, colours(asked.ledger, asked.dimension(by)))]
