"""`report usage`: who ran how much."""

import time
from collections.abc import Sequence
from functools import partial
from zlib import crc32

from msgspec import structs

from condormeter.errors import ParameterError
from condormeter.ledger.filters import DIMENSIONS
from condormeter.ledger.queries import count_unsized_runs, recorded_span
from condormeter.ledger.rollups.reading import Query
from condormeter.ledger.usage import sum_usage
from condormeter.model.facts import Usage
from condormeter.model.units import END_OF_TIME, GIB, ratio
from condormeter.reports.billing import CHARGES, Bill, money
from condormeter.reports.columns import columns, headings
from condormeter.reports.coverage import without_other_pools
from condormeter.reports.question import Asked, Keys, Question, parameter
from condormeter.reports.report import Report, Row, Section, hours, incomplete
from condormeter.reports.selection import Selection
from condormeter.reports.usage_charts import usage_charts
from condormeter.settings.sections import Settings
from condormeter.settings.types import matches_any
from condormeter.text import Hint, Words, counted, energy, scaled

_PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
_BADPUT = ("evicted", "held", "failed", "removed", "interrupted")
_USAGE = Section(
    "usage",
    columns("""NUMBER jobs runs HOURS core_hours cpu_hours RATIO cpu_efficiency HOURS measured_cpu_hours
        measured_core_hours gpu_hours hs06_hours RATIO hs06_coverage WATT_HOURS energy_wh RATIO energy_coverage
        NUMBER co2_grams HOURS lost_core_hours evicted_core_hours held_core_hours failed_core_hours
        removed_core_hours interrupted_core_hours provisional_core_hours memory_gib_hours RATIO gpu_efficiency
        HOURS input_hours output_hours MONEY cost"""),
    headings("""jobs, runs, core_hours: Core-h, cpu_hours: CPU-h, cpu_efficiency: Effic., gpu_hours: GPU-h,
        hs06_hours: HS06-h, energy_wh: Energy, energy_coverage: Covers, lost_core_hours: Badput core-h,
        provisional_core_hours: Provisional, cost"""),
    spare="energy_coverage hs06_hours cpu_hours energy_wh runs provisional_core_hours lost_core_hours",
)


class UsageAndCost(Question):
    """Core-hours, CPU, GPUs, energy and cost. A run that crosses a period's edge is split."""

    tab = 70, "Usage and cost"
    example, sections = "--by group,owner --since 2026-11 --until 2026-12", (_USAGE, CHARGES)
    choices_of_by = ("owner", "group", "group,owner", "month", "week", "day", "schedd")
    by: Keys = parameter(["owner"], "KEYS", f"Any of {', '.join([*DIMENSIONS, *_PERIODS])}, project, site or your own.")

    def answer(self, asked: Asked) -> Report:
        ledger, selection, by = asked.ledger, asked.selection, self.by or ["owner"]
        periods = [name for name in _PERIODS if name in by]
        if periods == ["week", "month"]:
            raise ParameterError("by", "a week can lie in two months; choose one, or add day", "week,month")
        groups = {name: asked.dimension(name, [*DIMENSIONS, *_PERIODS]) for name in by if name not in _PERIODS}
        selection, notes = (
            (selection, []) if "pool" in by else without_other_pools(ledger, selection, of_visitors_only=True)
        )
        edges = selection.edges(periods[0], *recorded_span(ledger, *selection.period)) if periods else selection.period
        query = Query(selection, list(groups.values()), edges, has_open_runs=True)
        bill = Bill(structs.replace(asked, selection=selection), query) if asked.settings.prices else None
        rows, total = list[Row](), sum_usage(ledger, Query(selection, has_open_runs=True))[selection.since_time,]
        order = asked.order
        needed_rows = order.limit + order.offset if order.limit and not (order.key or bill or self.section) else None
        for key, usage in sorted(
            sum_usage(ledger, query).items(), key=lambda item: (item[0][0], -round(item[1].core_seconds or 0, 3))
        ):
            if len(rows) == needed_rows:
                break
            if usage.runs or usage.jobs or usage.core_seconds:
                row = _amounts(usage)
                row.update(zip(groups, key[1:], strict=True), cost=bill and bill.costs.get(key))
                rows.append(
                    row | {name: selection.local(key[0], _PERIODS[name]) for name in periods} if periods else row
                )
        if unsized_runs := count_unsized_runs(ledger, selection):
            notes.insert(
                0,
                incomplete(f"the core-hours lack {counted(unsized_runs, 'run')} whose cores or wall time are unknown."),
            )
        section = _USAGE.by(by).of(rows)
        if total.energy_wh is None or (_amounts(total)["energy_coverage"] or 0) > 0.9995:
            del section.shown["energy_coverage"]
        charts = partial(usage_charts, ledger, selection, next(iter(groups.values()), "owner"))
        report = Report("Usage", [section], _summary(total) if rows else [], notes, charts)
        return _as_bill(report, bill, total, asked, by) if bill else report


def _as_bill(report: Report, bill: Bill, total: Usage, asked: Asked, by: Sequence[str]) -> Report:
    selection, settings = asked.selection, asked.settings
    has_payer = selection.group or selection.owner or any("." in dimension for dimension, _ in selection.where)
    report.is_bill, report.is_statement = (
        True,
        bool(has_payer) and not selection.scope and selection.until_time < END_OF_TIME,
    )
    report.sections.append(bill.section(is_shown=report.is_statement))
    report.notes += bill.notes(total)
    amount: list[Words] = [] if bill.total is None else [f"Total: {money(bill.total, settings)}."]
    if not report.is_statement:
        report.summary[1:1] = amount
        return report
    usage = report.sections[0]
    shown = {key: heading for key, heading in usage.shown.items() if key not in (*usage.spare.split(), "cost")}
    shown |= {"memory_gib_hours": "GiB-h", "cost": "Cost"}
    report.sections[0] = usage.of(usage.rows, title=f"Usage by {' and '.join(by).replace('_', ' ')}", shown=shown)
    report.title, report.summary = f"Statement for {selection.chosen}, {_period_words(selection)}", report.summary[:1]
    report.opening, report.particulars, report.tables_come_first = (
        amount,
        _particulars(selection, settings, bill.total),
        True,
    )
    return report


def _period_words(selection: Selection) -> str:
    if selection.is_one_month:
        return selection.local(selection.since_time, "%B %Y")
    last = selection.local(selection.until_time - 1, "%Y-%m-%d")
    return selection.days(*selection.period) if selection.since_time else f"until {last}"


def _particulars(selection: Selection, settings: Settings, total: float | None) -> dict[str, str]:
    """The number stays while the total does. So a copy cannot be booked twice, nor a revision pass for a copy."""
    billing, checksum = settings.billing, crc32(repr((selection.chosen.lower(), selection.period, total)).encode())
    references = (
        text for name, text in billing.references.items() for _, payer in selection.names if matches_any(payer, [name])
    )
    found = {
        "Statement no.": f"{selection.local(selection.until_time - 1, '%Y-%m')}-{checksum:08X}",
        "Issued by": billing.issuer,
        "For": selection.chosen,
        "Reference": ", ".join(references),
        "Period": f"{selection.days(*selection.period)} ({selection.zone})" if selection.since_time else None,
        "Date of issue": selection.local(time.time(), "%Y-%m-%d"),
        "Currency": billing.currency,
        "Terms": billing.terms,
    }
    return {label: text for label, text in found.items() if text}


def _amounts(usage: Usage) -> Row:
    lost = {f"{kind}_core_hours": (getattr(usage, f"{kind}_core_seconds") or 0) / 3600 for kind in _BADPUT}
    return {
        "jobs": usage.jobs,
        "runs": usage.runs,
        "core_hours": hours(usage.core_seconds) if usage.runs else hours(usage.core_seconds or 0),
        "cpu_hours": hours(usage.cpu_seconds),
        "cpu_efficiency": ratio(usage.measured_cpu_seconds, usage.measured_core_seconds),
        "measured_cpu_hours": hours(usage.measured_cpu_seconds),
        "measured_core_hours": hours(usage.measured_core_seconds),
        "gpu_hours": hours(usage.gpu_seconds),
        "hs06_hours": hours(usage.hs06_seconds),
        "hs06_coverage": ratio(usage.hs06_core_seconds or 0, usage.core_seconds),
        "energy_wh": usage.energy_wh,
        "energy_coverage": ratio(usage.energy_core_seconds or 0, usage.core_seconds),
        "co2_grams": usage.co2_grams,
        "lost_core_hours": sum(lost.values()),
        **lost,
        "provisional_core_hours": hours(usage.provisional_core_seconds or 0),
        "memory_gib_hours": hours(ratio(usage.memory_byte_seconds, GIB)),
        "gpu_efficiency": ratio(usage.used_gpu_seconds, usage.measured_gpu_seconds),
        "input_hours": hours(usage.input_seconds),
        "output_hours": hours(usage.output_seconds),
    }


def _summary(total: Usage) -> list[Words]:
    row = _amounts(total)
    efficiency = "unknown" if row["cpu_efficiency"] is None else f"{row['cpu_efficiency']:.1%}"
    lines: list[Words] = [
        f"In all: {counted(total.jobs, 'job')}, {counted(total.runs, 'run')}, "
        f"{row['core_hours'] or 0:,.2f} core-hours; efficiency {efficiency}."
    ]
    if row["lost_core_hours"]:
        shares = {kind: row[f"{kind}_core_hours"] / row["lost_core_hours"] for kind in _BADPUT}
        names = {kind: "interrupted or with no known end" if kind == "interrupted" else kind for kind in _BADPUT}
        parts = [f"{share:.0%} {names[kind]}" for kind, share in shares.items() if share >= 0.005]
        hint = Hint("`condormeter report failures` has the causes.", "The page of failures has the causes.")
        lines.append([f"Of the badput, {', '.join(parts)}.", hint])
    if total.provisional_core_seconds:
        lines.append(f"{row['provisional_core_hours']:,.2f} core-hours are provisional: those runs are still going.")
    if total.energy_wh is not None:
        co2 = "" if total.co2_grams is None else f" ({scaled(total.co2_grams, ('g', 'kg', 't'), 1000)} of CO2)"
        covered = f"covering {row['energy_coverage'] or 0:.1%} of core-hours"
        lines.append(f"Energy is an estimate: {energy(total.energy_wh)}{co2}, {covered}.")
    return lines
