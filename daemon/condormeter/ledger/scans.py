"""Whole periods of single records: for a replay, for the shares and for exports. Months are those of UTC."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from heapq import merge
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter, dimension_sql
from condormeter.ledger.rollups.reading import Query, overlapping_runs, read_totals
from condormeter.ledger.rollups.subjects import PROFILED_RUNS, WAITS
from condormeter.ledger.running import stage_open_runs
from condormeter.ledger.tables import ENDED_RUN, JOBS, RUNS, WAIT, RecordTable
from condormeter.model.dags.files import DagFile
from condormeter.model.diagnosis.profile import Kind
from condormeter.model.facts import Job
from condormeter.model.periods import Level
from condormeter.model.planning.workload import RecordedRun

_TOOK_A_SLOT = "cores AND wall_seconds NOTNULL AND coalesce(universe, '') NOT IN ('local', 'grid')"
ENDED = {RUNS.name: "outcome != 'running'", JOBS.name: "status IN ('completed', 'removed')"}


def recorded_runs(ledger: Ledger, filter_: Filter) -> Iterator[RecordedRun]:
    """Yield the period's runs in order of their starts."""
    kind = ", ".join(map(PROFILED_RUNS.column, Kind._fields))
    columns = f"""start_time, end_time, {WAIT}, allocated_memory_bytes, outcome = 'completed',
        cluster, proc, schedd, dag, dagman_id, dag_node, {kind}"""
    chosen, ended = f"{_TOOK_A_SLOT} AND {filter_.condition()}", "NOT superseded AND outcome != 'running'"
    parents = (
        "CASE WHEN dag_node NOTNULL THEN (SELECT max(dag_parents) FROM jobs WHERE evidence_id = runs.evidence_id) END"
    )
    queries = (
        f"""SELECT {columns}, {parents} FROM {overlapping_runs(":since", ":since")}
            WHERE end_time > :since AND {chosen} AND {ended} ORDER BY 1""",
        f"""SELECT {columns}, {parents} FROM runs INDEXED BY runs_by_start
            WHERE start_time >= :since AND start_time < :until AND {chosen} AND {ended} ORDER BY 1""",
        f"""SELECT {columns}, NULL FROM {stage_open_runs(ledger)}
            WHERE start_time < :until AND end_time > :since AND {chosen} ORDER BY 1""",
    )
    make_kind = cache(Kind._make)

    @lru_cache(maxsize=16)
    def file_of(dag: str | None) -> DagFile | None:
        body = ledger.value("SELECT body FROM dag_files WHERE dag = ?", dag)
        return None if body is None else msgspec.json.decode(body, type=DagFile)

    for row in merge(*(ledger.sql.execute(query, filter_.parameters) for query in queries), key=itemgetter(0)):
        cluster, proc, schedd, dag, dagman_id, node = row[5:11]
        names = row[-1]
        if node and names is None and (file := file_of(dag)) and node in file.parents:
            names = ",".join(file.parents_of(node))
        submission = (schedd, dag, dagman_id) if node else None
        yield RecordedRun._make(((schedd, cluster, proc), make_kind(row[11:-1]), *row[:5], submission, node, names))


def runs_and_waits(ledger: Ledger, filter_: Filter, dimension: str) -> Iterator[tuple[Any, bool, int, int, float]]:
    """Yield each run and each wait that touches the period: its name, whether it is a wait, its times and its cores."""
    columns = f"{dimension_sql(dimension)}, cores, start_time, end_time, {WAIT}"
    chosen, ended = f"cores AND {filter_.condition()}", f"NOT superseded AND {ENDED_RUN}"
    query = f"""
        SELECT {columns} FROM {overlapping_runs(":since", ":until")} WHERE {chosen} AND {ended}
        UNION ALL SELECT {columns} FROM {stage_open_runs(ledger)} WHERE {chosen}
        UNION ALL SELECT {columns} FROM runs INDEXED BY runs_by_start WHERE start_time >= :until
            AND start_time <= :until + :longest AND start_time - {WAIT} < :until AND {chosen} AND {ended}
    """
    later = Query(Filter(since_time=Level.DAY.floor(filter_.until_time)), measures=["longest"])
    longest_seconds = max((seconds for _, seconds in read_totals(ledger, WAITS, later)), default=0)
    for name, cores, start_time, end_time, wait_seconds in ledger.sql.execute(
        query, filter_.parameters | {"longest": longest_seconds}
    ):
        yield name, False, start_time, end_time, cores
        if wait_seconds:
            yield name, True, start_time - wait_seconds, start_time, cores


class JobTotals(NamedTuple):
    """Over all of a job's runs."""

    start_time: int | None
    runs_without_wall: int
    runs_without_cpu: int
    benchmark_core_seconds: float
    """Each run's time, times its own machine's score."""
    benchmark_cpu_seconds: float
    runs_without_benchmark: int


def month_marks(ledger: Ledger, table: RecordTable[Any]) -> Iterator[tuple[int, str]]:
    """Yield the start of each month that has records, and a text that changes whenever one of them does."""
    following, stop_time = f"SELECT min(end_time) FROM {table.name} WHERE end_time >= ?", 0
    while (time := ledger.value(following, stop_time)) is not None:
        first_time, stop_time = Level.MONTH.floor(time), Level.MONTH.ceiling(time + 1)
        totals = f"SELECT count(*), max(id), sum(end_time) FROM {table.name} WHERE end_time >= ? AND end_time < ?"
        ((count, last_id, time_sum),) = ledger.rows(totals, first_time, stop_time)
        recorded_time = ledger.value(f"SELECT recorded_time FROM {table.name} WHERE id = ?", last_id)
        yield first_time, f"{count} {last_id} {time_sum} {recorded_time} {ledger.state_dir.absolute()}"


def columns_of_month(
    ledger: Ledger, table: RecordTable[Any], names: Sequence[str], first_time: int, rows_at_once: int
) -> Iterator[dict[str, Sequence[Any]]]:
    """Yield a month's records, by column. Fetching takes most of the time, so columns without a value are left out."""
    rows = f"FROM {table.name} WHERE end_time >= ? AND end_time < ? AND NOT superseded AND {ENDED[table.name]}"
    period = first_time, Level.MONTH.ceiling(first_time + 1)
    (counts,) = ledger.rows(f"""SELECT {", ".join(f'count("{name}")' for name in names)} {rows}""", *period)
    if names := list(compress(names, counts)):
        listed = ", ".join(f'"{name}"' for name in names)
        cursor = ledger.sql.execute(f"SELECT {listed} {rows} ORDER BY end_time, id", period)
        while batch := cursor.fetchmany(rows_at_once):
            yield dict(zip(names, zip(*batch, strict=True), strict=True))


def jobs_with_totals(
    ledger: Ledger, filter_: Filter, default_benchmark: float | None
) -> Iterator[tuple[Job, JobTotals]]:
    """Yield the jobs that ended in the period, with the totals of their runs."""
    score, has_run = "coalesce(hs06_per_core, :default)", "outcome != 'not_started' AND wall_seconds IS NOT 0"
    totals = f"""SELECT json_array(min(start_time), total({has_run} AND wall_seconds ISNULL),
            total({has_run} AND cpu_seconds ISNULL),
            total(wall_seconds * cores * {score}), total(cpu_seconds * {score}),
            total(wall_seconds > 0 AND {score} ISNULL))
        FROM runs WHERE evidence_id = jobs.evidence_id AND NOT superseded"""
    query = f"""SELECT ({totals}), {JOBS.columns} FROM jobs WHERE end_time >= :since AND end_time < :until
        AND NOT superseded AND {ENDED[JOBS.name]} AND {filter_.condition()}
        ORDER BY end_time, cluster, proc, schedd"""
    for row in ledger.sql.execute(query, filter_.parameters | {"default": default_benchmark}):
        yield Job(*row[1:]), JobTotals(*msgspec.json.decode(row[0]))
