"""`report capacity`: is the pool large enough, and for how long?"""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

from msgspec import Struct, structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.gauges import CAPACITY_GAUGES, WAITING_GAUGE, hourly_means, latest_slots
from condormeter.ledger.spans import first_run_end_time, has_runs
from condormeter.ledger.sums.demand import Allocation, allocated_and_used, wait_percentiles, waited_seconds
from condormeter.ledger.sums.reading import stage_open_runs
from condormeter.ledger.sums.waste import freeable_core_seconds
from condormeter.model.planning.trend import MIN_WEEKS, fit_trend
from condormeter.model.units import MIB, SECONDS_PER_HOUR
from condormeter.reports.coverage import with_coverage_notes
from condormeter.reports.report import Chart, Report, Row, Section, TimeChart, percentile
from condormeter.reports.selection import Selection, fitting_unit
from condormeter.reports.window import Window, find_window
from condormeter.settings.sections import Settings
from condormeter.text import size

SIZE_LABELS = {
    1: "1 core",
    4: "2 to 4 cores",
    8: "5 to 8 cores",
    32: "9 to 32 cores",
    33: "33 or more cores",
    0: "with GPUs",
}
_WINDOW_NOTE = "The period begins at the first run's end, as earlier demand is only partly on record. See --since."
_SPARE_SLOT_COLUMNS = (
    "free_memory_bytes",
    "free_gpus",
    "claimed_cores",
    "draining_cores",
    "poll_time",
    "stranded_cores",
)
_PERCENTS = (50, 90, 99)
_MEANS = ("capacity_cores", "allocated_cores", "used_cores", "waiting_cores", "demand_cores")
_GPU_MEANS, _MEMORY_MEANS = (
    tuple(f"{kind}_{resource}" for kind in ("capacity", "allocated", "waiting", "demand"))
    for resource in ("gpus", "memory_bytes")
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


@with_coverage_notes
def capacity_report(
    ledger: Ledger, selection: Selection, settings: Settings, unit: str | None = None, known_cores: float | None = None
) -> Report:
    stage_open_runs(ledger, settings.policy)
    window = find_window(ledger, selection)
    first_time, last_time = _whole_part(ledger, selection, window)
    hourly = (
        _hours(ledger, selection, selection.edges("hour", first_time, last_time), known_cores)
        if last_time > first_time
        else []
    )
    slots: list[Row] = [
        {"pool": pool, "poll_time": polled} | structs.asdict(each) for pool, polled, each in latest_slots(ledger)
    ]
    capacity_cores = known_cores or (sum(row["total_cores"] for row in slots) if slots else None)
    shown_part = structs.replace(selection, since_time=first_time, until_time=last_time)
    summary = _summary(hourly, capacity_cores, freeable_core_seconds(ledger, shown_part) if hourly else 0)
    periods = _periods(hourly, selection.edges(unit or fitting_unit(last_time - first_time), first_time, last_time))
    shown_periods = {"start_time": "From"} | {name: name.removesuffix("_cores").capitalize() for name in _MEANS}
    shown_periods |= {"demand_gpus": "GPU demand", "demand_memory_bytes": "Memory demand"}
    shown_waits = {"size": "Size", "runs": "Runs"} | {
        f"p{percent}_wait_seconds": f"{percent}% within" for percent in _PERCENTS
    }
    shown_slots = {"pool": "Pool", "poll_time": "As of", "machines": "Nodes"}
    shown_slots |= {name: name.replace("_", " ").capitalize() for name in CAPACITY_GAUGES}
    shown_slots |= {
        "total_memory_bytes": "Memory",
        "free_memory_bytes": "Free",
        "total_gpus": "GPUs",
        "free_gpus": "Free",
    }
    sections = [
        Section.of("periods", "Mean cores", periods, shown_periods, spare=["demand_memory_bytes", "demand_gpus"]),
        Section.of("waits", "Queue waits", _waits(ledger, selection), shown_waits),
        Section.of("slots", "Slots", slots, shown_slots if slots else {}, spare=_SPARE_SLOT_COLUMNS),
        Section.of("summary", "", [summary], {}),
    ]
    return Report(
        "Capacity",
        sections,
        _shortages(hourly) + _findings(summary, selection),
        ([_WINDOW_NOTE] if hourly and not selection.since_time else []) + window.notes,
        lambda: _charts(hourly, selection),
    )


def _whole_part(ledger: Ledger, selection: Selection, window: Window) -> tuple[int, int]:
    """History forgets jobs in the order in which they ended, so it is whole only from its first end onwards."""
    first_time, whole_time = window.first_time, first_run_end_time(ledger, window.first_time) or 0
    if not selection.since_time and first_time < whole_time < window.stop_time - SECONDS_PER_HOUR:
        first_time = whole_time
    return (first_time, window.stop_time - 1) if has_runs(ledger) else (0, 0)


def _hours(ledger: Ledger, selection: Selection, edges: list[int], known_cores: float | None) -> list[_Hour]:
    usage = allocated_and_used(ledger, selection, edges)
    capacity, gpus, memory = (
        hourly_means(ledger, f"total_{name}", edges[0], edges[-1]) for name in ("cores", "gpus", "memory_bytes")
    )
    # Polls see the jobs that have not started yet, but they count them for the whole schedd only.
    polled = {} if selection.names else hourly_means(ledger, WAITING_GAUGE, edges[0], edges[-1])
    waited = waited_seconds(ledger, selection, edges)
    hourly = []
    for index, (first_time, stop_time) in enumerate(pairwise(edges)):
        seconds, hour_time = stop_time - first_time, first_time // SECONDS_PER_HOUR * SECONDS_PER_HOUR
        core_seconds, cpu_seconds, gpu_seconds, byte_seconds = usage.get(first_time, Allocation())
        used = None if core_seconds and cpu_seconds is None else (cpu_seconds or 0) / seconds
        waiting = max(polled.get(hour_time, 0), waited[index][0] / seconds)
        hourly.append(
            _Hour(
                first_time,
                seconds,
                known_cores or capacity.get(hour_time),
                (core_seconds or 0) / seconds,
                used,
                waiting,
                *(gpus.get(hour_time), (gpu_seconds or 0) / seconds, waited[index][1] / seconds),
                *(memory.get(hour_time), (byte_seconds or 0) / seconds, waited[index][2] * MIB / seconds),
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
    waits = wait_percentiles(ledger, selection, _PERCENTS)
    return [
        {"size": label, "runs": waits[size].runs}
        | {f"p{percent}_wait_seconds": seconds for percent, seconds in zip(_PERCENTS, waits[size].seconds, strict=True)}
        for size, label in SIZE_LABELS.items()
        if size in waits
    ]


def _summary(hourly: list[_Hour], capacity_cores: float | None, freeable_seconds: float) -> Row:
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
        "freeable_cores": freeable_seconds / seconds if seconds else None,
        "trend_cores_per_week": trend and trend.cores_per_week,
        "trend_margin_cores_per_week": trend and trend.margin_cores_per_week,
        **{
            name: each if each and each > now else None
            for name, each in zip(("earliest_full_time", "full_time", "latest_full_time"), crossings, strict=True)
        },
        "is_full_by_trend": bool(crossings[1] and crossings[1] <= now) if trend and capacity_cores else None,
        **{
            f"p{percent}_demand_{name}": percentile(sorted(getattr(hour, f"demand_{name}") for hour in hourly), percent)
            for name in ("gpus", "memory_bytes")
            for percent in _PERCENTS
        },
    }


def _shortages(hourly: list[_Hour]) -> list[str]:
    shares = []
    for noun, name in (("cores", "cores"), ("GPUs", "gpus"), ("memory", "memory_bytes")):
        known = [(hour, capacity) for hour in hourly if (capacity := getattr(hour, f"capacity_{name}"))]
        short = sum(hour.seconds for hour, capacity in known if getattr(hour, f"demand_{name}") > 1.001 * capacity)
        if short and (share := short / sum(hour.seconds for hour, _ in known)) >= 0.01:
            shares.append(f"{noun} {share:.0%}")
    return [f"The share of the time in which demand was above capacity: {', '.join(shares)}."] * bool(shares)


def _findings(summary: Row, selection: Selection) -> list[str]:
    if not summary["hours"]:
        return ["There are no runs in this period, so nothing can be said about demand."]
    findings = []
    amounts: list[tuple[str, str, Callable[[float], str]]] = [
        ("Cores", "cores", "{:,.1f}".format),
        ("GPUs", "gpus", "{:,.1f}".format),
        ("Memory", "memory_bytes", size),
    ]
    for noun, name, spell in amounts:
        if summary[f"p99_demand_{name}"] or name == "cores":
            needs = ", ".join(f"{spell(summary[f'p{percent}_demand_{name}'])} for {percent}%" for percent in _PERCENTS)
            findings.append(f"{noun} that would have covered demand: {needs} of the time.")
    if summary["freeable_cores"] >= 0.05:
        findings.append(f"Right-sized requests would free {summary['freeable_cores']:,.1f} cores on average.")
    slope, margin, capacity = (
        summary["trend_cores_per_week"],
        summary["trend_margin_cores_per_week"],
        summary["capacity_cores"],
    )
    if slope is None:
        cure = " If there are older runs, choose a period that begins earlier." * bool(selection.since_time)
        return [*findings, f"Too little history for a forecast: it takes {MIN_WEEKS} weeks.{cure}"]
    findings.append(f"Demand changes by {slope:+,.1f} ± {margin:,.1f} cores a week (95% confidence).")
    earliest, likeliest, latest = (
        selection.local(when, "%Y-%m-%d") if (when := summary[f"{name}full_time"]) else otherwise
        for name, otherwise in (("earliest_", "now"), ("", ""), ("latest_", "beyond ten years"))
    )
    if slope - margin <= 1e-9:
        findings.append("That is no clear growth, so no date is forecast.")
    elif not capacity:
        findings.append("Capacity is unknown: let the daemon poll the slots, or give --cores.")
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


def _charts(hourly: list[_Hour], selection: Selection) -> list[Chart]:
    if not hourly:
        return []
    first_time, last_time = hourly[0].first_time, hourly[-1].first_time + hourly[-1].seconds
    rows = _periods(hourly, selection.edges("hour" if len(hourly) < 500 else "day", first_time, last_time))
    series = {name.removesuffix("_cores"): [row[name] for row in rows] for name in _MEANS}
    edges = [*(row["start_time"] for row in rows), last_time]
    return [
        TimeChart(
            "Demand against capacity",
            "mean cores",
            edges,
            {"allocated": series["allocated"], "waiting": series["waiting"]},
            {"capacity": series["capacity"], "really used": series["used"]},
        )
    ]
