"""Usage, waits, badput and costs over periods. Reports and outputs get them from here, so they cannot disagree."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise, takewhile
from operator import add
from typing import Any, Literal, NamedTuple

from msgspec import Struct, structs

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.filters import Filter, dimension_sql
from condormeter.ledger.profiles import Names
from condormeter.ledger.rollups.hosts import stage_victims, with_victims
from condormeter.ledger.rollups.reading import IS_VICTIM, Query, read_totals
from condormeter.ledger.rollups.subjects import (
    FAILED_RUNS,
    FAILURES,
    HELD_JOBS,
    HOLDS,
    USAGE,
    WAITING,
    WAITS,
    RollupSubject,
)
from condormeter.ledger.tables import JOBS, RECORD_TABLES, RUNS, UNFINISHED_JOB
from condormeter.model.accounts import Rates, at_depth
from condormeter.model.facts import Cause, Job, Run, Usage
from condormeter.model.runs.causes import Party, responsible_party
from condormeter.model.units import END_OF_TIME, nearest_rank
from condormeter.settings.billing import PriceList

UsageKey = tuple[Any, ...]
"""The start of a period, then the groups."""
MOST_SINGLE_RUNS = 200_000
"""Up to so many, a report may look at each run."""
_HARMLESS = f"(cause = '{Cause.CLAIM_REFUSED}' OR reason_code IS 1025)"
"""A refused claim costs nothing, and 1025 is a checkpoint."""


def sum_usage(ledger: Ledger, query: Query) -> defaultdict[UsageKey, Usage]:
    """Add up usage. Runs and jobs are counted in the period in which they end."""
    names, width = Usage.__struct_fields__, len(query.groups) + 1
    rows = read_totals(ledger, USAGE, structs.replace(query, measures=names))
    return defaultdict(
        Usage, {row[:width]: Usage(row[width] or 0, row[width + 1] or 0, *row[width + 2 :]) for row in rows}
    )


def count_ended(ledger: Ledger, filter_: Filter, records: Literal["runs", "jobs"]) -> int:
    return sum(count or 0 for _, count in read_totals(ledger, USAGE, Query(filter_, measures=[records])))


def core_seconds_by(
    ledger: Ledger, filter_: Filter, dimension: str, *, has_open_runs: bool = False
) -> dict[str | None, float]:
    query = Query(filter_, [dimension], measures=["core_seconds"], has_open_runs=has_open_runs)
    return {name: seconds or 0 for _, name, seconds in read_totals(ledger, USAGE, query)}


def waited_seconds(ledger: Ledger, query: Query) -> dict[tuple[Any, ...], list[list[float]]]:
    """Return, for each group and period, the time that the runs on record waited, times their cores, GPUs and MiB."""
    width, measures = len(query.groups) + 1, query.measures or WAITING.measures
    steps: defaultdict[tuple[Any, ...], dict[int, Any]] = defaultdict(dict)
    for row in read_totals(ledger, WAITING, structs.replace(query, edges=sorted({0, *query.edges}))):
        steps[row[1:width]][row[0]] = row[width:]
    found: dict[Any, Any] = {}
    no_steps = [0.0] * len(measures)
    for names, by_time in steps.items():
        waiting = by_time.get(0, no_steps)[::2] if query.edges[0] else no_steps[::2]
        found[names] = periods = []
        for first_time, stop_time in pairwise(query.edges):
            own = by_time.get(first_time, no_steps)
            # Each step counts from its own time to the period's end.
            periods.append(
                [
                    max(0.0, before * (stop_time - first_time) + (amount * stop_time - times))
                    for before, amount, times in zip(waiting, own[::2], own[1::2], strict=True)
                ]
            )
            waiting = list(map(add, waiting, own[::2]))
    return found


class WaitLengths:
    """The waits of some runs, as classes. Each is a number of runs, with their shortest and their longest wait."""

    def __init__(self) -> None:
        self.classes: defaultdict[int, list[int]] = defaultdict(lambda: [0, END_OF_TIME, 0])

    def add(self, key: int, runs: int, shortest_seconds: int, longest_seconds: int) -> None:
        known = self.classes[key]
        known[:] = known[0] + runs, min(known[1], shortest_seconds), max(known[2], longest_seconds)

    @property
    def runs(self) -> int:
        return sum(runs for runs, _, _ in self.classes.values())

    def percentile(self, percent: int) -> float | None:
        """Return a percentile. Within a class, the waits are taken to be evenly spread."""
        rank = nearest_rank(self.runs, percent)
        for _, (runs, shortest, longest) in sorted(self.classes.items()):
            if rank < runs:
                return float(round(shortest + (longest - shortest) * rank / max(1, runs - 1)))
            rank -= runs
        return None


def wait_classes(
    ledger: Ledger, filter_: Filter, group: str, *, has_open_runs: bool = False
) -> Iterator[tuple[Any, int, int, int, int]]:
    """Yield a group, and what `WaitLengths.add` takes, for the runs that started in the period.

    Unless there are very many runs, each wait is a class of its own.
    """
    key = "wait" if count_ended(ledger, filter_, "runs") <= MOST_SINGLE_RUNS else "wait_class"
    for _, name, wait_class, runs, negated_shortest, longest in read_totals(
        ledger, WAITS, Query(filter_, [group, key], has_open_runs=has_open_runs)
    ):
        yield name, wait_class, runs, -negated_shortest, longest


class Charge(NamedTuple):
    period_time: int
    """The start of the query's period that it lies in."""
    first_time: int
    names: tuple[Any, ...]
    payer: tuple[Any, ...]
    """Its value for each dimension that some price depends on."""
    rates: Rates | None
    amounts: list[Any]


def priced_totals(ledger: Ledger, subject: RollupSubject, query: Query, prices: PriceList) -> Iterator[Charge]:
    """Yield the query's totals, cut wherever a price changes or differs."""
    edges, depth, width = query.edges or query.filter.period, query.filter.group_depth, len(query.groups)
    cut_edges = sorted({*edges, *(time for time in prices.change_times if edges[0] < time < edges[-1])})
    whole_groups = structs.replace(query.filter, group_depth=None, subgroups=query.filter.has_subgroups)
    rates_of = cache(prices.rates)
    cut = structs.replace(query, edges=cut_edges, groups=[*query.groups, *prices.dimensions], filter=whole_groups)
    for first_time, *row in read_totals(ledger, subject, cut):
        payer = tuple(row[width : len(cut.groups)])
        yield Charge(
            edges[bisect_right(edges, first_time) - 1],
            first_time,
            tuple(
                at_depth(name, depth) if group == "group" else name
                for group, name in zip(query.groups, row, strict=False)
            ),
            payer,
            rates_of(payer, first_time),
            [amount or 0 for amount in row[len(cut.groups) :]],
        )


class _Alike(NamedTuple):
    seconds: int
    records: int
    last_time: int
    is_run: bool
    is_on_black_hole: bool
    cause: str
    pattern: int


class Failures(Struct):
    names: Names
    runs: int = 0
    holds_without_run: int = 0
    core_seconds: float = 0
    gpu_seconds: float = 0
    unsized_seconds: float = 0
    """The wall time of runs whose cores are unknown."""
    typical: Run | Job | None = None
    """The latest of those with the costliest cause, and its most frequent message."""
    alike: list[_Alike] = []

    @property
    def costliest(self) -> _Alike:
        """The cause that cost most time, and then its most frequent message."""
        seconds, records = Counter[object](), Counter[object]()
        for own in self.alike:
            seconds[own.is_on_black_hole, own.cause] += own.seconds
            records[own.is_on_black_hole, own.cause] += own.records
        return max(
            self.alike, key=lambda own: (seconds[key := (own.is_on_black_hole, own.cause)], records[key], own[1:3], own)
        )

    @property
    def responsible_party(self) -> Party | None:
        if self.typical is None:
            return None
        return Party.SITE if self.costliest.is_on_black_hole else responsible_party(self.typical)


def failures(ledger: Ledger, filter_: Filter, groups: Sequence[str], examples: int | None = None) -> list[Failures]:
    """Add them up by the groups. A cause's runs on black holes are set apart, since another party must act on them.

    Runs count where they end, and their time is split at the period's edges. The costliest come first, and with
    `examples`, only so many have a typical record.
    """
    found: dict[tuple[Names, bool], Failures] = {}

    def add(names: Sequence[Any], alike: _Alike) -> Failures:
        key = tuple(names), alike.is_on_black_hole and "cause" in groups
        total = found.setdefault(key, Failures(key[0]))
        total.alike.append(alike)
        return total

    query = with_victims(ledger, Query(filter_, [*groups, "cause", "reason_pattern", "billed_cause"]))
    for _, *names, cause, pattern, billed_cause, runs, cores, gpus, _, unsized, last_time in read_totals(
        ledger, FAILURES, query
    ):
        total = add(
            names,
            _Alike(round(cores + unsized), runs, last_time, True, billed_cause == Cause.BAD_HOST, cause, pattern or 0),
        )
        total.runs += runs
        total.core_seconds += cores
        total.gpu_seconds += gpus
        total.unsized_seconds += unsized
    for _, *names, cause, pattern, holds, last_time in read_totals(ledger, HOLDS, Query(filter_, query.groups[:-1])):
        add(names, _Alike(0, holds, last_time, False, False, cause or "", pattern or 0)).holds_without_run += holds
    ranked = sorted(
        found.values(),
        key=lambda own: (-round(own.core_seconds + own.unsized_seconds, 2), -own.runs, -own.holds_without_run),
    )
    _find_typical(ledger, filter_, groups, ranked[:examples])
    return ranked


def _find_typical(ledger: Ledger, filter_: Filter, groups: Sequence[str], totals: list[Failures]) -> None:
    for table, source in zip(RECORD_TABLES, (FAILED_RUNS, HELD_JOBS), strict=True):
        wanted = {
            (total.names, *best[4:]): (total, best.last_time)
            for total in totals
            if (best := total.costliest).is_run == (table is RUNS)
        }
        names_sql = [dimension_sql(name, source.column, filter_.group_depth) for name in groups]
        names_sql += [IS_VICTIM if table is RUNS else "false", "coalesce(cause, '')", "coalesce(reason_pattern, 0)"]
        chosen = f"""SELECT {", ".join(names_sql)}, end_time, id FROM {table.name}
            WHERE {source.condition} AND NOT superseded AND {filter_.condition(source.column)}"""
        times = [time for _, time in wanted.values()]
        parameters = filter_.parameters | {"times": as_list(times), "latest": max(times, default=0)}
        # The latest of a kind may be a black hole's. Then the one before it must be looked for.
        for is_search, when in enumerate(("IN (SELECT value FROM json_each(:times))", "BETWEEN :since AND :latest")):
            statement = f"{chosen} AND end_time {when} ORDER BY end_time DESC, schedd DESC, cluster DESC, proc DESC"
            for row in takewhile(lambda _: wanted, ledger.sql.execute(statement, parameters) if wanted else ()):  # noqa: B023
                key, end_time = (row[:-5], *row[-5:-2]), row[-2]
                if key in wanted and (end_time == wanted[key][1] or (is_search and end_time < wanted[key][1])):
                    (stored,) = table.select(ledger, "id = ?", row[-1])
                    wanted.pop(key)[0].typical = stored.record


def lost_runs(ledger: Ledger, since_time: int, causes: Iterable[Cause], *, on_black_holes: bool = False) -> list[Run]:
    """Return the runs that have ended for these causes since that time, in order."""
    stage_victims(ledger, (since_time, END_OF_TIME))
    query = f"""SELECT {RUNS.columns} FROM runs INDEXED BY runs_lost WHERE cause NOTNULL AND end_time >= ?
        AND NOT superseded AND +cause {IN_LIST} AND {IS_VICTIM} = ?"""
    return [Run(*row) for row in ledger.rows(query, since_time, as_list(causes), on_black_holes)]


def count_completed_runs(ledger: Ledger, since_time: int, owner: str | None, batch: str | None) -> int:
    query = """SELECT count(*) FROM runs WHERE owner IS ? AND end_time >= ? AND batch IS ? AND outcome = 'completed'
        AND NOT superseded"""
    return int(ledger.value(query, owner, since_time, batch))


def jobs_held_without_run(ledger: Ledger, since_time: int) -> list[Job]:
    condition = f"is_held_without_run AND end_time >= ? AND {UNFINISHED_JOB} AND NOT superseded"
    return [row.record for row in JOBS.select(ledger, condition, since_time)]


def restarting_jobs(ledger: Ledger, since_time: int, least_runs: int) -> list[tuple[Run, int, float]]:
    """Return unfinished jobs as their latest lost run, with the count and the core-seconds of those since that time."""
    stage_victims(ledger, (since_time, END_OF_TIME))
    # With max(), SQLite takes the other columns from the row that has the maximum.
    query = f"""SELECT {RUNS.columns}, sum(attempts), total(wall_seconds * cores), max(end_time) FROM runs
        WHERE evidence_id IN (SELECT evidence_id FROM jobs INDEXED BY unfinished_jobs
                              WHERE {UNFINISHED_JOB} AND end_time >= ?1 AND runs >= ?2 AND NOT superseded)
            AND +end_time >= ?1 AND +cause NOTNULL AND NOT {_HARMLESS} AND NOT superseded AND NOT {IS_VICTIM}
        GROUP BY evidence_id HAVING sum(attempts) >= ?2"""
    return [(Run(*row[:-3]), row[-3], row[-2]) for row in ledger.rows(query, since_time, least_runs)]
