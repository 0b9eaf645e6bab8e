"""`report capacity`: is the pool large enough, and for how long?"""

import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from operator import itemgetter

from msgspec import Struct, structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import DIMENSIONS
from condormeter.ledger.gauges import OTHER_WAITING_GAUGES, WAITING_GAUGE, hourly_means, latest_slots, polled_waiting
from condormeter.ledger.queries import first_run_end_time, has_runs
from condormeter.ledger.rollups.reading import Query, read_totals
from condormeter.ledger.rollups.subjects import PRICED, USAGE
from condormeter.ledger.usage import WaitLengths, count_ended, wait_classes, waited_seconds
from condormeter.model.periods import Level
from condormeter.model.planning.series import MIN_WEEKS, fit_trend
from condormeter.model.planning.slots import SIZE_LABELS, Capacity
from condormeter.model.units import MIB, SECONDS_PER_HOUR
from condormeter.reports.columns import Unit, columns, declared_columns, headings
from condormeter.reports.coverage import Window, find_window, without_other_pools
from condormeter.reports.diagnoses import freeable_core_seconds
from condormeter.reports.question import Asked, Keys, Question, parameter, split_by
from condormeter.reports.report import Chart, Report, Row, Section, TimeChart, percentile
from condormeter.reports.selection import Selection, fitting_unit
from condormeter.text import Hint, Words, size

_PERCENTS, _UNITS = (50, 90, 99), ("hour", "day", "month")
_MEANS = ("capacity_cores", "allocated_cores", "used_cores", "waiting_cores", "demand_cores")
_GPU_MEANS, _MEMORY_MEANS = (
    tuple(f"{kind}_{resource}" for kind in ("capacity", "allocated", "waiting", "demand"))
    for resource in ("gpus", "memory_bytes")
)
_WINDOW_NOTE = (
    "The period begins at the first run's end, as earlier demand is only partly on record.",
    Hint("See --since."),
)
_MOST_DIAGNOSED_RUNS, _RECENT_DAYS = 500_000, 7
"""Over more runs than that, what right-sizing would free is worked out for the last days alone."""
_PERIODS = Section(
    "periods",
    columns("""TIME start_time end_time MEAN capacity_cores allocated_cores used_cores waiting_cores demand_cores
        capacity_gpus allocated_gpus waiting_gpus demand_gpus BYTES capacity_memory_bytes allocated_memory_bytes
        waiting_memory_bytes demand_memory_bytes"""),
    headings("""start_time: From, capacity_cores: Capacity, allocated_cores: Allocated, used_cores: Used,
        waiting_cores: Waiting, demand_cores: Demand, demand_gpus: GPU demand, demand_memory_bytes: Memory demand"""),
    "Mean cores",
    spare="demand_memory_bytes demand_gpus",
)
_WAITS = Section(
    "waits",
    columns("NAME size NUMBER runs SECONDS p50_wait_seconds p90_wait_seconds p99_wait_seconds"),
    headings(
        """size, runs, p50_wait_seconds: 50% within, p90_wait_seconds: 90% within, p99_wait_seconds: 99% within"""
    ),
    "Queue waits",
)
_SLOTS = Section(
    "slots",
    {"pool": Unit.NAME, "poll_time": Unit.TIME} | declared_columns(Capacity, Capacity.__struct_fields__),
    headings("""pool, poll_time: As of, machines: Nodes, total_cores, claimed_cores, free_cores, draining_cores,
        stranded_cores, total_memory_bytes: Memory, free_memory_bytes: Free, total_gpus: GPUs, free_gpus: Free"""),
    "Slots",
    spare="free_memory_bytes free_gpus claimed_cores draining_cores poll_time stranded_cores",
    is_optional=True,
)
_SUMMARY = Section(
    "summary",
    columns("""HOURS hours TIME end_time MEAN capacity_cores p50_demand_cores p90_demand_cores p99_demand_cores
        freeable_cores trend_cores_per_week trend_margin_cores_per_week TIME earliest_full_time full_time
        latest_full_time FLAG is_full_by_trend MEAN p50_demand_gpus p90_demand_gpus p99_demand_gpus
        BYTES p50_demand_memory_bytes p90_demand_memory_bytes p99_demand_memory_bytes TIME freeable_since_time"""),
)


class _Hour(Struct):
    first_time: int
    seconds: int
    capacity_cores: float | None
    allocated_cores: float
    used_cores: float | None
    waiting_cores: float
    capacity_gpus: float | None
    allocated_gpus: float
    waiting_gpus: float
    capacity_memory_bytes: float | None
    allocated_memory_bytes: float
    waiting_memory_bytes: float

    @property
    def demand_gpus(self) -> float:
        return self.allocated_gpus + self.waiting_gpus

    @property
    def demand_memory_bytes(self) -> float:
        return self.allocated_memory_bytes + self.waiting_memory_bytes

    @property
    def demand_cores(self) -> float:
        return self.allocated_cores + self.waiting_cores


class CapacityPlan(Question):
    """Demand against capacity, queue waits, and the trend."""

    tab, default_days = (90, "Capacity"), 63
    example, sections = "--since 180d --html capacity.html", (_PERIODS, _WAITS, _SLOTS, _SUMMARY)
    by: Keys = parameter(
        [], "KEYS", "A row's period: hour, day or month. Also project, site or another attribute.", max_length=2
    )
    cores: float | None = parameter(None, "N", "Plan against this capacity, and not the polled one.", ge=1, le=1e9)

    @property
    def is_pool_total(self) -> bool:
        return not (self.group or self.chooses_jobs) and set(self.by) <= set(_UNITS)

    def answer(self, asked: Asked) -> Report:
        selection, notes = without_other_pools(asked.ledger, asked.selection)
        asked, names = structs.replace(asked, selection=selection), [name for name in self.by if name not in _UNITS]
        for name in names:
            asked.dimension(name, (*_UNITS, *DIMENSIONS))
        report = split_by(asked, names, self._plan)
        report.notes += notes
        return report

    def _plan(self, asked: Asked) -> Report:
        ledger, selection = asked.ledger, asked.selection
        window = find_window(ledger, selection)
        first_time, last_time = _whole_part(ledger, selection, window)
        hourly = (
            _hours(ledger, selection, selection.edges("hour", first_time, last_time), self.cores)
            if last_time > first_time
            else []
        )
        slots: list[Row] = [
            {"pool": pool, "poll_time": time} | structs.asdict(capacity)
            for pool, time, capacity in latest_slots(ledger)
        ]
        summary = _summary(hourly, self.cores or (sum(row["total_cores"] for row in slots) if slots else None))
        if hourly:
            summary |= _freeable(ledger, structs.replace(selection, since_time=first_time, until_time=last_time))
        unit = next((name for name in self.by if name in _UNITS), fitting_unit(last_time - first_time))
        periods = _periods(hourly, selection.edges(unit, first_time, last_time))
        sections = [
            _PERIODS.of(periods),
            _WAITS.of(_waits(ledger, selection)),
            _SLOTS.of(slots),
            _SUMMARY.of([summary]),
        ]
        notes = [_WINDOW_NOTE, *window.notes] if hourly and not selection.since_time else window.notes
        return Report(
            "Capacity",
            sections,
            [*_shortages(hourly), *_findings(summary, selection)],
            notes,
            lambda: _charts(hourly, selection, summary["capacity_cores"]),
            lambda: _lead(hourly, summary),
        )


def _freeable(ledger: Ledger, period: Selection) -> Row:
    recent_time = Level.DAY.floor(period.until_time) - _RECENT_DAYS * Level.DAY
    if is_cut := recent_time > period.since_time and count_ended(ledger, period, "runs") > _MOST_DIAGNOSED_RUNS:
        period = structs.replace(period, since_time=recent_time)
    cores = freeable_core_seconds(ledger, period) / (period.until_time - period.since_time)
    return {"freeable_cores": cores, "freeable_since_time": recent_time if is_cut else None}


def _whole_part(ledger: Ledger, selection: Selection, window: Window) -> tuple[int, int]:
    """Return the period from the first end onwards. History forgets jobs in the order in which they ended."""
    first_time, whole_time = window.first_time, first_run_end_time(ledger, window.first_time) or 0
    if not selection.since_time and first_time < whole_time < window.stop_time - SECONDS_PER_HOUR:
        first_time = whole_time
    return (first_time, window.stop_time - 1) if has_runs(ledger) else (0, 0)


def _hours(ledger: Ledger, selection: Selection, edges: list[int], known_cores: float | None) -> list[_Hour]:
    query = Query(selection, edges=edges, measures=["cpu_seconds", *PRICED], has_open_runs=True)
    usage = {row[0]: row[1:] for row in read_totals(ledger, USAGE, query)}
    capacity, gpus, memory = (
        hourly_means(ledger, f"total_{name}", edges[0], edges[-1]) for name in ("cores", "gpus", "memory_bytes")
    )
    # Polls see the jobs that have not started yet, but they count them for the whole schedd only.
    polled = [[0.0] * 3 for _ in edges]
    for place, name in enumerate(() if selection.is_narrowed else (WAITING_GAUGE, *OTHER_WAITING_GAUGES)):
        for since_time, until_time, amount in polled_waiting(ledger, name, edges[0], edges[-1]):
            for index in range(
                max(0, bisect_right(edges, since_time) - 1), min(len(edges) - 1, bisect_left(edges, until_time))
            ):
                polled[index][place] += amount * (min(until_time, edges[index + 1]) - max(since_time, edges[index]))
    waited = waited_seconds(ledger, Query(selection, edges=edges)).get((), [[0.0] * 3] * len(edges))
    hourly = []
    for index, (first_time, stop_time) in enumerate(pairwise(edges)):
        seconds, hour_time = stop_time - first_time, first_time // SECONDS_PER_HOUR * SECONDS_PER_HOUR
        cpu_seconds, core_seconds, gpu_seconds, byte_seconds = usage.get(first_time, (None,) * 4)
        used = None if core_seconds and cpu_seconds is None else (cpu_seconds or 0) / seconds
        waiting, waiting_gpus, waiting_bytes = (
            max(seen, unit * recorded) / seconds
            for seen, recorded, unit in zip(polled[index], waited[index], (1, 1, MIB), strict=True)
        )
        hourly.append(
            _Hour(
                first_time,
                seconds,
                known_cores or capacity.get(hour_time),
                (core_seconds or 0) / seconds,
                used,
                waiting,
                *(gpus.get(hour_time), (gpu_seconds or 0) / seconds, waiting_gpus),
                *(memory.get(hour_time), (byte_seconds or 0) / seconds, waiting_bytes),
            )
        )
    return hourly


def _mean(hourly: list[_Hour], name: str) -> float | None:
    known = [(value, hour.seconds) for hour in hourly if (value := getattr(hour, name)) is not None]
    return sum(value * seconds for value, seconds in known) / sum(seconds for _, seconds in known) if known else None


def _periods(hourly: list[_Hour], edges: list[int]) -> list[Row]:
    members: defaultdict[int, list[_Hour]] = defaultdict(list)
    for hour in hourly:
        members[bisect_right(edges, hour.first_time) - 1].append(hour)
    return [
        {"start_time": edges[index], "end_time": edges[index + 1]}
        | {name: _mean(hours, name) for name in (*_MEANS, *_GPU_MEANS, *_MEMORY_MEANS)}
        for index, hours in members.items()
    ]


def _waits(ledger: Ledger, selection: Selection) -> list[Row]:
    by_size = defaultdict[int, WaitLengths](WaitLengths)
    for place, *wait_class in wait_classes(ledger, selection, "size"):
        by_size[place].add(*wait_class)
    return [
        {"size": label, "runs": waits.runs}
        | {f"p{percent}_wait_seconds": waits.percentile(percent) for percent in _PERCENTS}
        for place, label in SIZE_LABELS.items()
        if (waits := by_size.get(place))
    ]


def _summary(hourly: list[_Hour], capacity_cores: float | None) -> Row:
    demands, seconds = [hour.demand_cores for hour in hourly], sum(hour.seconds for hour in hourly)
    end_time = hourly[0].first_time + seconds if hourly else None
    trend = fit_trend(demands, end_time or 0)
    crossings = trend.crossing_times(capacity_cores) if trend and trend.is_growing and capacity_cores else [None] * 3
    now = max(end_time or 0, time.time())
    return {
        "hours": seconds / SECONDS_PER_HOUR,
        "end_time": end_time,
        "capacity_cores": capacity_cores,
        **{f"p{percent}_demand_cores": percentile(sorted(demands), percent) for percent in _PERCENTS},
        "trend_cores_per_week": trend and trend.cores_per_week,
        "trend_margin_cores_per_week": trend and trend.margin_cores_per_week,
        **{
            name: full_time if full_time and full_time > now else None
            for name, full_time in zip(("earliest_full_time", "full_time", "latest_full_time"), crossings, strict=True)
        },
        "is_full_by_trend": bool(crossings[1] and crossings[1] <= now) if trend and capacity_cores else None,
        **{
            f"p{percent}_demand_{name}": percentile(sorted(getattr(hour, f"demand_{name}") for hour in hourly), percent)
            for name in ("gpus", "memory_bytes")
            for percent in _PERCENTS
        },
    }


def _short_shares(hourly: list[_Hour]) -> dict[str, float]:
    shares = {}
    for noun, name in (("cores", "cores"), ("GPUs", "gpus"), ("memory", "memory_bytes")):
        if known := [(hour, capacity) for hour in hourly if (capacity := getattr(hour, f"capacity_{name}"))]:
            short = sum(hour.seconds for hour, capacity in known if getattr(hour, f"demand_{name}") > 1.001 * capacity)
            shares[noun] = short / sum(hour.seconds for hour, _ in known)
    return shares


def _shortages(hourly: list[_Hour]) -> list[str]:
    shares = [f"{noun} {share:.0%}" for noun, share in _short_shares(hourly).items() if share >= 0.01]
    return [f"The share of the time in which demand was above capacity: {', '.join(shares)}."] if shares else []


def _findings(summary: Row, selection: Selection) -> list[Words]:
    if not summary["hours"]:
        return ["There are no runs in this period, so nothing can be said about demand."]
    findings: list[Words] = []
    amounts: list[tuple[str, str, Callable[[float], str]]] = [
        ("Cores", "cores", "{:,.1f}".format),
        ("GPUs", "gpus", "{:,.1f}".format),
        ("Memory", "memory_bytes", size),
    ]
    for noun, name, spelling in amounts:
        if summary[f"p99_demand_{name}"] or name == "cores":
            needs = ", ".join(
                f"{spelling(summary[f'p{percent}_demand_{name}'])} for {percent}%" for percent in _PERCENTS
            )
            findings.append(f"{noun} that would have covered demand: {needs} of the time.")
    if summary["freeable_cores"] >= 0.05:
        since = (
            f", going by the jobs since {selection.local(recent, '%Y-%m-%d')}"
            if (recent := summary["freeable_since_time"])
            else ""
        )
        findings.append(f"Right-sized requests would free {summary['freeable_cores']:,.1f} cores on average{since}.")
    slope = summary["trend_cores_per_week"]
    margin = summary["trend_margin_cores_per_week"]
    capacity = summary["capacity_cores"]
    if slope is None:
        fix = " If there are older runs, choose a period that begins earlier." if selection.since_time else ""
        return [*findings, f"Too little history for a forecast: it takes {MIN_WEEKS} weeks.{fix}"]
    findings.append(f"Demand changes by {slope:+,.1f} ± {margin:,.1f} cores a week (95% confidence).")
    earliest, likeliest, latest = (
        selection.local(when, "%Y-%m-%d") if (when := summary[f"{name}full_time"]) else otherwise
        for name, otherwise in (("earliest_", "now"), ("", ""), ("latest_", "beyond ten years"))
    )
    if slope - margin <= 1e-9:
        findings.append("That is no clear growth, so no date is forecast.")
    elif not capacity:
        findings.append(["Capacity is unknown: let the daemon poll the slots.", Hint("Or give --cores.")])
    elif summary["is_full_by_trend"]:
        until = selection.local(summary["end_time"], "%Y-%m-%d")
        findings.append(
            f"By the trend up to {until}, mean demand is already above the capacity of {capacity:,.0f} cores."
        )
    elif not likeliest:
        findings.append(f"By this trend, mean demand stays below {capacity:,.0f} cores for ten years.")
    else:
        findings.append(
            f"Mean demand would pass {capacity:,.0f} cores: {likeliest} (earliest {earliest}, latest {latest})."
        )
    return findings


def _lead(hourly: list[_Hour], summary: Row) -> str | None:
    if not hourly or not summary["capacity_cores"]:
        return None
    demand, allocated = (_mean(hourly, f"{name}_cores") or 0 for name in ("demand", "allocated"))
    name, share = max(_short_shares(hourly).items(), key=itemgetter(1), default=("", 0))
    verdict = f"It is short of {name} most: {share:.0%} of the time." if share >= 0.01 else "It is large enough."
    return (
        f"The pool has {summary['capacity_cores']:,.0f} cores. {verdict if name else ''} On average, "
        f"jobs asked for {demand:,.1f} cores and were allocated {allocated:,.1f}."
    )


def _charts(hourly: list[_Hour], selection: Selection, present_cores: float | None) -> list[Chart]:
    if not hourly:
        return []
    first_time, last_time = hourly[0].first_time, hourly[-1].first_time + hourly[-1].seconds
    rows = _periods(hourly, selection.edges("hour" if len(hourly) < 500 else "day", first_time, last_time))
    series = {name.removesuffix("_cores"): [row[name] for row in rows] for name in _MEANS}
    label = "capacity (the latest, where none is on record)" if None in series["capacity"] else "capacity"
    edges = [*(row["start_time"] for row in rows), last_time]
    gpus = {name.removesuffix("_gpus"): [row[name] for row in rows] for name in _GPU_MEANS[:3]}
    of_gpus = TimeChart("GPUs", "mean GPUs", edges, {**gpus}, {"capacity": gpus["capacity"]})
    del of_gpus.stacked["capacity"]
    return [
        TimeChart(
            "Demand against capacity",
            "mean cores",
            edges,
            {"allocated": series["allocated"], "waiting": series["waiting"]},
            {label: [cores or present_cores for cores in series["capacity"]], "really used": series["used"]},
        ),
        *([of_gpus] if any(gpus["allocated"]) else []),
    ]
