"""The jobs that had no slot at each schedd's latest poll, and those that files show as idle or held."""

from collections.abc import Iterator

from condormeter.ledger.database import Ledger, StateColumn
from condormeter.ledger.filters import Filter
from condormeter.ledger.schedds import QUEUE_TIME, pools_by_schedd
from condormeter.ledger.tables import JOBS, UNFINISHED_JOB
from condormeter.model.facts import Job, Status
from condormeter.model.runs.evidence import LAST_PROC, job_key
from condormeter.model.waiting import Examination, ExaminedJobs, IdRange, WaitingJobs

WAITING_JOBS = StateColumn("schedds", "waiting", list[WaitingJobs], [])
EXAMINED = StateColumn("schedds", "examined", dict[str, Examination], {})


def polled_waiting_jobs(ledger: Ledger) -> Iterator[ExaminedJobs]:
    for schedd, poll_time in QUEUE_TIME.by_name(ledger).items():
        examined = EXAMINED.get(ledger, schedd)
        for waiting in WAITING_JOBS.get(ledger, schedd):
            yield ExaminedJobs(schedd, poll_time, waiting, examined.get(waiting.name) if examined else None)


def waiting_jobs(ledger: Ledger, filter_: Filter) -> Iterator[ExaminedJobs]:
    """Yield the waiting jobs of the latest polls and, for other schedds, those that files have left unfinished."""
    pools = pools_by_schedd(ledger)
    for found in polled_waiting_jobs(ledger):
        if filter_.admits(found.waiting, schedd=found.schedd, pool=pools.get(found.schedd or "")):
            yield found
    names = (
        'schedd, owner, "group", batch, status, cores, gpus, requested_memory_bytes, tags, fields, cause, '
        "reason_pattern"
    )
    # With min(), SQLite takes the other columns from the row that has the minimum.
    query = f"""SELECT count(*), min(end_time * 1e6 + proc % 1000000), {JOBS.columns}
        FROM jobs INDEXED BY unfinished_jobs
        WHERE {UNFINISHED_JOB} AND status IN ('idle', 'held') AND NOT superseded AND {filter_.condition()}
            AND coalesce(schedd, '') NOT IN (SELECT name FROM schedds WHERE queue_time NOTNULL)
        GROUP BY {names}, iif(status = 'idle', cluster, 0)"""
    for jobs, _, *values in ledger.sql.execute(query, filter_.parameters).fetchall():
        job = Job(*values)
        key, request = job_key(job.cluster, job.proc), (job.cores, job.gpus, job.requested_memory_bytes)
        waiting = WaitingJobs(job.owner, job.group, Status(job.status), jobs, *request, job.batch, job.tags, job.fields)
        waiting.ids = [IdRange(key, key, 1, job.end_time)]
        yield ExaminedJobs(job.schedd, 0, waiting, Examination(0, job))


def waiting_with_id(ledger: Ledger, cluster: int, proc: int | None) -> Iterator[tuple[ExaminedJobs, IdRange]]:
    """Yield the ranges of waiting jobs that span a job, or lie in a cluster. Those that surely have it come first."""
    first_key, last_key = job_key(cluster, proc or 0), job_key(cluster, LAST_PROC if proc is None else proc)
    found = [
        (own, ids)
        for own in polled_waiting_jobs(ledger)
        for ids in own.waiting.ids
        if own.waiting.status in (Status.IDLE, Status.HELD)
        if (first_key <= ids.first_key <= ids.last_key <= last_key)
        or ids.first_key <= first_key == last_key <= ids.last_key
    ]
    yield from sorted(
        found, key=lambda pair: not (pair[1].is_dense or first_key in (pair[1].first_key, pair[1].last_key))
    )
