"""Sums of runs over periods of time. Reports and roll-ups both use this, so they cannot disagree."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from msgspec import Struct, structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.recorder import LONGEST_RUN
from condormeter.ledger.tables import RUNS
from condormeter.model.records import Run

_LOST_AS = {"evicted": "evicted", "held": "held", "failed": "failed", "removed": "removed"} | dict.fromkeys(
    ("lost", "not_started", "unknown"), "interrupted"
)
# Each is shared among periods in proportion to the time that the run spent in them.
_SHARED = {
    "core_seconds": "wall_seconds * cores",
    "cpu_seconds": "cpu_seconds",
    "measured_cpu_seconds": "CASE WHEN measured_core_seconds THEN cpu_seconds END",
    "measured_core_seconds": "measured_core_seconds",
    "gpu_seconds": "wall_seconds * gpus",
    "hs06_seconds": "wall_seconds * cores * hs06_per_core",
    "hs06_core_seconds": "CASE WHEN hs06_per_core NOTNULL THEN wall_seconds * cores END",
    "energy_wh": "energy_wh",
    "energy_core_seconds": "CASE WHEN energy_wh NOTNULL THEN wall_seconds * cores END",
    "co2_grams": "co2_grams",
}
_ENDS = "SELECT (SELECT min(end_time) FROM {0}), (SELECT max(end_time) FROM {0})"

Key = tuple[Any, ...]
"""The start of a period, then the values of the grouping expressions."""


class Usage(Struct):
    """None means that no run had a figure."""

    jobs: int = 0
    runs: int = 0
    core_seconds: float | None = None
    cpu_seconds: float | None = None
    measured_cpu_seconds: float | None = None
    measured_core_seconds: float | None = None
    gpu_seconds: float | None = None
    hs06_seconds: float | None = None
    hs06_core_seconds: float | None = None
    energy_wh: float | None = None
    energy_core_seconds: float | None = None
    co2_grams: float | None = None
    evicted_core_seconds: float = 0
    held_core_seconds: float = 0
    failed_core_seconds: float = 0
    removed_core_seconds: float = 0
    interrupted_core_seconds: float = 0
    provisional_core_seconds: float = 0

    def add(self, amounts: Iterable[tuple[str, float | None]]) -> None:
        for name, amount in amounts:
            if amount is not None:
                setattr(self, name, (getattr(self, name) or 0) + amount)


class UsageQuery(Struct, frozen=True):
    edges: Sequence[int]
    """Ascending times. A period includes its first second and not its last."""
    groups: Sequence[str] = ()
    """SQL expressions over the columns that runs and jobs share."""
    condition: str = "true"
    parameters: dict[str, object] = {}


def stage_open_runs(ledger: Ledger, open_runs: Iterable[Run]) -> None:
    """Put them into a temporary table, `open_runs`, for the same SQL as serves ended runs."""
    ledger.sql.execute(f"CREATE TEMP TABLE IF NOT EXISTS open_runs AS SELECT {RUNS.columns} FROM runs WHERE false")
    ledger.sql.execute("DELETE FROM open_runs")
    places = ", ".join("?" * len(Run.__struct_fields__))
    ledger.sql.executemany(f"INSERT INTO open_runs VALUES ({places})", map(structs.astuple, open_runs))


def recorded_span(ledger: Ledger, open_runs: list[Run], since_time: int, until_time: int) -> tuple[int, int]:
    """The part of a period in which there are records, with the second after the last."""
    (first_end, last_end), longest_seconds = ledger.rows(_ENDS.format("runs"))[0], ledger.get(LONGEST_RUN, int, 0)
    first_start = ledger.value(
        "SELECT min(start_time) FROM runs WHERE end_time <= ?", (first_end or 0) + longest_seconds
    )
    times = [first_start, last_end, *ledger.rows(_ENDS.format("jobs"))[0]]
    known = [*filter(None, times), *(time for run in open_runs for time in (run.start_time, run.end_time))]
    first_time = min(max(since_time, min(known, default=0)), until_time - 1)
    return first_time, max(first_time + 1, min(until_time, max(known, default=0) + 1))


def sum_usage(ledger: Ledger, query: UsageQuery, open_runs: Iterable[Run] = ()) -> defaultdict[Key, Usage]:
    """Runs and jobs are counted in the period in which they end. Needs a connection that no other thread uses."""
    with ThreadPoolExecutor(1) as second_core:
        job_counts = second_core.submit(_count_jobs, ledger, query)
        usage = _sum_runs(ledger, query, open_runs)
    for *key, jobs in job_counts.result():
        usage[tuple(key)].jobs = jobs
    return usage


def _stage_periods(ledger: Ledger, edges: Sequence[int]) -> None:
    ledger.sql.execute("CREATE TEMP TABLE IF NOT EXISTS periods (first INTEGER PRIMARY KEY, stop INTEGER)")
    ledger.sql.execute("DELETE FROM periods")
    ledger.sql.executemany("INSERT INTO periods VALUES (?, ?)", pairwise(edges))


def _count_jobs(ledger: Ledger, query: UsageQuery) -> list[Any]:
    keys = ", ".join(["first", *query.groups])
    statement = f"""
        SELECT {keys}, count(*) FROM periods CROSS JOIN jobs ON end_time >= first AND end_time < stop
        WHERE NOT superseded AND status IN ('completed', 'removed') AND ({query.condition}) GROUP BY {keys}
    """
    with ledger.snapshot() as reader:
        _stage_periods(reader, query.edges)
        return reader.sql.execute(statement, query.parameters).fetchall()


def _sum_runs(ledger: Ledger, query: UsageQuery, open_runs: Iterable[Run]) -> defaultdict[Key, Usage]:
    edges, keys, width = query.edges, ", ".join(["first", *query.groups]), 1 + len(query.groups)
    _stage_periods(ledger, edges)
    stage_open_runs(ledger, open_runs)
    parameters = query.parameters | {
        "since": edges[0],
        "until": edges[-1],
        "longest_period": max(stop - first for first, stop in pairwise(edges)),
        "longest_run": ledger.get(LONGEST_RUN, int, 0),
    }
    ended = "NOT superseded AND outcome != 'running'"
    # Most runs lie within one period. They need no share, which makes them faster to sum.
    within = "periods CROSS JOIN runs ON end_time >= first AND end_time < stop AND start_time >= first"
    overlapping = (
        "CROSS JOIN periods ON first <= end_time AND first > start_time - :longest_period AND stop > start_time"
    )
    across = "end_time >= :since AND end_time < :until + :longest_run AND (start_time < first OR end_time >= stop)"
    if len(edges) == 2:
        across += " AND (end_time <= :since + :longest_run OR end_time >= :until)"  # The index alone answers this.
    share = " * coalesce((min(end_time, stop) - max(start_time, first)) * 1.0 / (end_time - start_time), 1)"
    usage: defaultdict[Key, Usage] = defaultdict(Usage)
    for source, condition, factor, ends_here in (
        (within, ended, "", "attempts"),
        (f"runs {overlapping}", f"{ended} AND {across}", share, "(end_time < stop) * attempts"),
        (f"open_runs {overlapping}", "true", share, "0"),
    ):
        sums = ", ".join(f"sum(({expression}){factor})" for expression in _SHARED.values())
        statement = f"""
            SELECT {keys}, outcome, sum({ends_here}), {sums} FROM {source}
            WHERE {condition} AND ({query.condition}) GROUP BY {keys}, outcome
        """
        for row in ledger.sql.execute(statement, parameters):
            totals, (outcome, runs, *amounts) = usage[row[:width]], row[width:]
            totals.runs += runs
            totals.add(zip(_SHARED, amounts, strict=True))
            if kind := "provisional" if outcome == "running" else _LOST_AS.get(outcome):
                totals.add([(f"{kind}_core_seconds", amounts[0])])
    return usage
