"""Questions about single runs and jobs, and the times that they span. Each needs a connection of its own thread."""

from collections.abc import Iterator
from typing import Any, TypeVar

from condormeter.errors import CondormeterError, ParameterError
from condormeter.ledger.database import Ledger, StateColumn, as_list
from condormeter.ledger.filters import WHOLE, Filter, Page
from condormeter.ledger.running import stage_open_runs
from condormeter.ledger.tables import ENDED_JOB, JOBS, RUNS, UNFINISHED_JOB, RecordTable
from condormeter.model.facts import Cause, Job, Outcome, Run, site_values
from condormeter.model.runs.evidence import job_key
from condormeter.model.units import END_OF_TIME

R = TypeVar("R", Run, Job)
_JOB_OUTCOMES = {
    Outcome.COMPLETED: "status = 'completed' AND cause ISNULL",
    Outcome.FAILED: "status = 'completed' AND cause NOTNULL",
    Outcome.REMOVED: "status = 'removed'",
    Outcome.HELD: "status = 'held'",
}
MERGED_SPAN = StateColumn("ledger_state", "merged_span", list[int], [])
_TIMES = (
    ("runs", "start_time"),
    ("runs", "end_time"),
    ("jobs", "end_time"),
    ("open_runs", "start_time"),
    ("open_runs", "end_time"),
)
PRUNED_UNTIL = StateColumn("ledger_state", "pruned_until_time", int, 0)


def find_runs(
    ledger: Ledger, filter_: Filter, page: Page = WHOLE, outcome: Outcome | None = None, cause: Cause | None = None
) -> Iterator[Run]:
    """Yield the runs that ended in the period."""
    condition = f"outcome = '{Outcome(outcome)}'" if outcome else "outcome != 'running'"
    return _find(ledger, RUNS, condition + _with_cause(cause), filter_, page)


def find_jobs(
    ledger: Ledger,
    filter_: Filter,
    page: Page = WHOLE,
    outcome: Outcome | None = None,
    cause: Cause | None = None,
    *,
    unfinished: bool = False,
) -> Iterator[Job]:
    if outcome and outcome not in _JOB_OUTCOMES:
        raise ParameterError("outcome", f"only a run ends so; a job is {', '.join(_JOB_OUTCOMES)}", outcome)
    condition = _JOB_OUTCOMES[outcome] if outcome else "true" if unfinished else ENDED_JOB
    return _find(ledger, JOBS, condition + _with_cause(cause), filter_, page)


def _with_cause(cause: Cause | None) -> str:
    return f" AND cause = '{Cause(cause)}'" if cause else ""


def _find(ledger: Ledger, table: RecordTable[R], condition: str, filter_: Filter, page: Page) -> Iterator[R]:
    if page.sort not in table.column_names:
        raise CondormeterError(f"{table.name} cannot be sorted by {page.sort}")
    direction = "DESC" if page.is_descending else "ASC"
    # Which rows make a page must not depend on the order in which they were recorded.
    names = ("id",) if page == WHOLE else ("end_time", "schedd", "cluster", "proc", "id")
    ties = ", ".join(f"{name} {direction}" for name in names)
    unknown = "" if page.sort == "end_time" else "NULLS LAST"
    query = f"""
        SELECT {table.columns} FROM {table.name}
        WHERE NOT superseded AND {condition} AND end_time >= :since AND end_time < :until AND {filter_.condition()}
        ORDER BY "{page.sort}" {direction} {unknown}, {ties} LIMIT :limit OFFSET :offset
    """
    parameters = filter_.parameters | {"limit": -1 if page.limit is None else page.limit, "offset": page.offset}
    return (table.kind(*row) for row in ledger.sql.execute(query, parameters))


def has_unfinished_jobs(ledger: Ledger, filter_: Filter) -> bool:
    query = f"""SELECT 1 FROM jobs INDEXED BY unfinished_jobs WHERE {UNFINISHED_JOB} AND NOT superseded
        AND end_time >= :since AND end_time < :until AND {filter_.condition()} LIMIT 1"""
    return bool(ledger.sql.execute(query, filter_.parameters).fetchall())


def count_unsized_runs(ledger: Ledger, filter_: Filter) -> int:
    """Count the runs that executed in the period, and whose cores or wall time are unknown."""
    query = f"""
        SELECT count(*) FROM runs INDEXED BY runs_of_unknown_size WHERE (cores ISNULL OR wall_seconds ISNULL)
        AND NOT superseded AND outcome != 'not_started' AND end_time >= :since AND start_time < :until
        AND {filter_.condition()}
    """
    return int(ledger.sql.execute(query, filter_.parameters).fetchone()[0])


def count_runs_without_memory(ledger: Ledger, filter_: Filter) -> int:
    query = f"""SELECT count(*) FROM runs INDEXED BY runs_without_memory WHERE allocated_memory_bytes ISNULL AND cores
        AND NOT superseded AND wall_seconds AND end_time > :since AND start_time < :until
        AND {filter_.condition()}"""
    return int(ledger.sql.execute(query, filter_.parameters).fetchone()[0])


def newest_site_values(ledger: Ledger) -> dict[str, Any]:
    """Return the tags and fields of the newest run. The settings of the day may no longer name them."""
    return next(
        (site_values(*row) for row in ledger.rows("SELECT tags, fields FROM runs ORDER BY id DESC LIMIT 1")), {}
    )


def count_job_rows(ledger: Ledger) -> int:
    return int(ledger.value("SELECT count(*) FROM jobs WHERE NOT superseded"))


def doubtful_jobs(ledger: Ledger, filter_: Filter) -> list[Job | Run]:
    """Return the names and doubts of the doubted jobs that were in the queue during the period."""
    names = ("schedd", "owner", "cluster", "proc", "doubt")
    query = f"""SELECT {", ".join(names)} FROM jobs INDEXED BY doubtful_jobs WHERE doubt NOTNULL AND NOT superseded
        AND end_time >= :since AND coalesce(submit_time, 0) < :until AND {filter_.condition()} ORDER BY end_time"""
    return [Job(**dict(zip(names, row, strict=True))) for row in ledger.sql.execute(query, filter_.parameters)]


def has_any_job(ledger: Ledger, schedd: str | None, ends: list[tuple[int, int]], slack_seconds: int) -> bool:
    """Tell whether any of these jobs is on record. Each is a key and an end time."""
    query = """SELECT 1 FROM json_each(?1) AS each CROSS JOIN evidence ON job_key = json_extract(each.value, '$[0]')
        CROSS JOIN jobs ON evidence_id = evidence.id
        WHERE jobs.schedd IS ?2 AND abs(end_time - json_extract(each.value, '$[1]')) <= ?3 LIMIT 1"""
    return bool(ledger.value(query, as_list(ends), schedd, slack_seconds))


def _nearest_time(ledger: Ledger, function: str, condition: str, time: int) -> int | None:
    stage_open_runs(ledger)
    found = ", ".join(
        f"(SELECT {function}({column}) FROM {table} WHERE {column} {condition})" for table, column in _TIMES
    )
    times = list(filter(None, ledger.rows(f"SELECT {found}", time)[0]))
    return (min if function == "min" else max)(times, default=None)


def first_time_after(ledger: Ledger, time: int) -> int | None:
    return _nearest_time(ledger, "min", "> ?1", time)


def last_time_until(ledger: Ledger, time: int) -> int | None:
    return _nearest_time(ledger, "max", "<= ?1", time)


def recorded_span(ledger: Ledger, since_time: int, until_time: int) -> tuple[int, int]:
    """Return the part of a period in which there are records, with the second after the last."""
    first_time = min(max(since_time, first_time_after(ledger, 0) or 0), until_time - 1)
    return first_time, max(first_time + 1, min(until_time, (last_time_until(ledger, END_OF_TIME) or 0) + 1))


def first_run_end_time(ledger: Ledger, since_time: int) -> int | None:
    return ledger.value("SELECT min(end_time) FROM runs WHERE end_time >= ?", since_time)  # type: ignore[no-any-return]


def last_run_end_time(ledger: Ledger, until_time: int) -> int | None:
    return ledger.value("SELECT max(end_time) FROM runs WHERE end_time <= ?", until_time)  # type: ignore[no-any-return]


def has_runs(ledger: Ledger) -> bool:
    return bool(ledger.value(f"SELECT EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM {stage_open_runs(ledger)})"))


def span_of_ends(ledger: Ledger) -> tuple[int, int]:
    """Return the first end of a run or a job, and the last. A history has all that ended in between."""
    ends = ", ".join(f"(SELECT {end}(end_time) FROM {table})" for end in ("min", "max") for table in ("runs", "jobs"))
    times = [*filter(None, ledger.rows(f"SELECT {ends}")[0]), *MERGED_SPAN.get(ledger)]
    return min(times, default=END_OF_TIME), max(times, default=0)


def has_first_cluster(ledger: Ledger, schedd: str) -> bool:
    """Tell whether cluster 1 is on record. Then the schedd was new when its records began."""
    return bool(ledger.value("SELECT 1 FROM evidence WHERE job_key < ? AND schedd = ?", job_key(2, 0), schedd))


def unreadable_job_ids(ledger: Ledger, filter_: Filter) -> list[str]:
    """Return the ids of the unreadable jobs that may belong to what the filter chooses."""
    query = """SELECT job_id FROM unreadable_jobs WHERE last_time >= ? AND first_time < ?
        AND coalesce(schedd = ?, true) AND coalesce(owner = ?, true) ORDER BY evidence_id"""
    owner = dict(filter_.scope).get("owner", filter_.owner)  # Their groups are unknown.
    return [id_ for (id_,) in ledger.rows(query, filter_.since_time, filter_.until_time, filter_.schedd, owner)]


def is_unreadable(ledger: Ledger, evidence_id: int | None) -> bool:
    return bool(ledger.value("SELECT 1 FROM unreadable_jobs WHERE evidence_id = ?", evidence_id))


def changed_runs(ledger: Ledger, after_id: int, since_time: float) -> list[tuple[bool, Run]]:
    """Return, job by job, the runs since that time of the jobs that have a newer row, each with whether it counts."""
    changed = "SELECT evidence_id FROM runs NOT INDEXED WHERE id > ?1 AND end_time >= ?2"
    rows = RUNS.select(
        ledger, f"evidence_id IN ({changed}) AND +end_time >= ?2 ORDER BY evidence_id", after_id, since_time
    )
    return [(row.is_ready and not row.superseded, row.record) for row in rows]
