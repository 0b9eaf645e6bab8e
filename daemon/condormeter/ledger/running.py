"""The runs that were going at each schedd's latest poll, and those that files show as going."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct, structs

from condormeter.ledger.dags import link_running_dags
from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.evidence import EvidenceStore, Layouts, encode
from condormeter.ledger.filters import Filter
from condormeter.ledger.schedds import QUEUE_TIME, QUEUE_TOTALS, Books
from condormeter.ledger.tables import RUNS, StoredRecord
from condormeter.ledger.waiting import waiting_jobs
from condormeter.model.diagnosis.findings.stalled import stalled_seconds
from condormeter.model.facts import Run
from condormeter.model.running.jobs import RunningJob, RunState, follow
from condormeter.model.running.queue import Followed, Queue
from condormeter.model.running.totals import QueueTotals, queue_totals
from condormeter.model.runs.chain import in_time_order, suspended_before_latest_run
from condormeter.model.runs.doubts import believed_ads
from condormeter.model.runs.evidence import Observation, job_key
from condormeter.model.runs.reconcile import Policy

QUEUE_DIMENSIONS = {"schedd", "owner", "group"}
_STAGED_AT_ONCE = 5000
_QUEUE_COLUMNS = "queue_time, first_answer_time, stopped_since_time, options_checksum"


class RunningAt(Struct, gc=False):
    pool: str | None
    schedd: str | None
    time: int
    """The schedd's clock when it was last asked."""
    job: RunningJob

    def as_run(self, policy: Policy) -> Run:
        """Return the run as far as it has come."""
        run = self.job.as_run(self.time, policy.energy)
        run.pool, run.schedd = self.pool, self.schedd
        if policy.limits_of:
            run.stalled_seconds = stalled_seconds(self.job, policy.limits_of(self.job))
        return run


class RunningStore:
    """One schedd's running jobs, each with its latest ad."""

    def __init__(self, ledger: Ledger, schedd: str) -> None:
        self.ledger, self.schedd = ledger, schedd
        self._layouts = Layouts(ledger)

    def load(self) -> Queue:
        rows = self.ledger.rows("SELECT job_key, layout, job FROM running WHERE schedd = ?", self.schedd)
        running = {key: self._layouts.decode(RunningJob, layout_id, body) for key, layout_id, body in rows}
        ((time, first_time, stopped_since_time, checksum),) = self.ledger.rows(
            f"SELECT {_QUEUE_COLUMNS} FROM schedds WHERE name = ?", self.schedd
        ) or [(0, 0, 0, 0)]
        return Queue(running, time or 0, first_time or time or 0, stopped_since_time or 0, checksum or 0)

    def save_times(self, queue: Queue) -> None:
        self.ledger.sql.execute(
            f"UPDATE schedds SET ({_QUEUE_COLUMNS}) = (?, ?, ?, ?) WHERE name = ?",
            (queue.time, queue.first_answer_time, queue.stopped_since_time, queue.options_checksum, self.schedd),
        )

    def save(self, jobs: list[Followed]) -> None:
        self.ledger.insert(
            "INSERT INTO running (schedd, job_key, layout, job, ad, is_doubtful) VALUES {} "
            "ON CONFLICT (schedd, job_key) DO UPDATE SET layout = excluded.layout, job = excluded.job, "
            "ad = excluded.ad, is_doubtful = excluded.is_doubtful",
            [
                (self.schedd, job.key, self._layouts.present_id, encode(job), encode(ad), int(bool(job.doubt)))
                for job, ad in jobs
            ],
        )
        link_running_dags(self.ledger, (ad for _, ad in jobs))

    def ads(self, keys: list[int]) -> dict[int, Observation]:
        query = f"SELECT job_key, layout, ad FROM running WHERE schedd = ? AND job_key {IN_LIST}"
        rows = self.ledger.rows(query, self.schedd, as_list(keys))
        return {key: self._layouts.decode(Observation, layout_id, ad) for key, layout_id, ad in rows}

    def take(self, keys: list[int]) -> list[Followed]:
        rows = f"FROM running WHERE schedd = ? AND job_key {IN_LIST}"
        listed = as_list(keys)
        decode = self._layouts.decode
        found = self.ledger.rows(f"SELECT layout, job, ad {rows}", self.schedd, listed)
        self.ledger.sql.execute(f"DELETE {rows}", (self.schedd, listed))
        return [(decode(RunningJob, layout, job), decode(Observation, layout, ad)) for layout, job, ad in found]


def running_now(ledger: Ledger, policy: Policy, key: int | None = None) -> Iterator[RunningAt]:
    """Yield all running jobs, or those with one id."""
    yield from (
        sighting
        for sighting in _polled(ledger, "true" if key is None else f"job_key = {key:d}")
        if sighting.job.state != RunState.STOPPING
    )
    yield from running_in_files(ledger, policy, key)


def running_in_files(ledger: Ledger, policy: Policy, key: int | None = None) -> Iterator[RunningAt]:
    store = EvidenceStore(ledger)
    for row in _from_files(ledger):
        run, job = row.record, None
        if key not in (None, job_key(run.cluster, run.proc)):
            continue
        ads = (
            in_time_order(believed_ads(known)[0])
            if (known := store.by_ids([row.evidence_id])[0].evidence.observations)
            else []
        )
        for ad in (ad for ad in ads if ad.start_time == run.start_time):
            job = follow(job, ad, 0, suspended_before_latest_run(ads), policy)
        yield RunningAt(
            run.pool, run.schedd, run.end_time, structs.replace(job or RunningJob.from_log(run), group=run.group)
        )


def stage_runs(ledger: Ledger, runs: Iterable[Run], table: str = "given_runs") -> str:
    """Put runs into a temporary table, so that the same SQL serves them and those on record. Return its name."""
    ledger.sql.execute(f"CREATE TEMP TABLE IF NOT EXISTS {table} AS SELECT {RUNS.columns} FROM runs WHERE false")
    ledger.sql.execute(f"DELETE FROM {table}")
    rows = map(structs.astuple, runs)
    while batch := list(islice(rows, _STAGED_AT_ONCE)):
        ledger.insert_wide(table, RUNS.column_names, batch)
    return table


def stage_open_runs(ledger: Ledger) -> str:
    """Stage the runs that are still going. A reader sees one moment, so once is enough for it."""
    if not ledger.has_staged_open_runs:
        polled = [sighting.as_run(ledger.policy) for sighting in _polled(ledger)]
        unpolled = [row.record for row in _from_files(ledger)]
        if ledger.policy.limits_of:
            for run, sighting in zip(unpolled, running_in_files(ledger, ledger.policy), strict=True):
                run.stalled_seconds = sighting.as_run(ledger.policy).stalled_seconds
        stage_as_open_runs(ledger, polled + unpolled)
    return "open_runs"


def stage_as_open_runs(ledger: Ledger, runs: Iterable[Run]) -> None:
    """Let these runs stand for all that are going, until the reader's transaction ends."""
    stage_runs(ledger, runs, "open_runs")
    ledger.has_staged_open_runs = ledger.sql.in_transaction


def present_totals(ledger: Ledger, filter_: Filter) -> Iterator[QueueTotals]:
    """Yield the queue totals of the latest polls and, for other schedds, of the files' unfinished jobs."""
    polled, waiting = QUEUE_TIME.by_name(ledger), waiting_jobs(ledger, filter_)
    if filter_.dimensions <= QUEUE_DIMENSIONS:  # Then the polls' own totals spare a reading of every running job.
        for schedd in polled:
            accounts = QUEUE_TOTALS.get(ledger, schedd)
            yield from (
                totals for (owner, group), totals in accounts if filter_.admits(schedd=schedd, owner=owner, group=group)
            )
        running, waiting = running_in_files(ledger, ledger.policy), (own for own in waiting if own.schedd not in polled)
    else:
        running = running_now(ledger, ledger.policy)
    chosen = (
        sighting.job for sighting in running if filter_.admits(sighting.job, pool=sighting.pool, schedd=sighting.schedd)
    )
    yield from queue_totals(chosen, (own.waiting for own in waiting)).values()


def _polled(ledger: Ledger, condition: str = "true") -> Iterator[RunningAt]:
    # History is read after the queue, so it may already hold the end of a run that the queue still showed.
    # A run of no length proves nothing: the next one can have the same start date.
    query = f"""
        SELECT name, queue_time, running.layout, job,
            (SELECT max(runs.start_time) FROM evidence CROSS JOIN runs ON evidence_id = evidence.id
             WHERE evidence.job_key = running.job_key AND evidence.schedd = name
               AND basis = 'measured' AND NOT superseded AND runs.end_time > runs.start_time)
        FROM schedds CROSS JOIN running ON name = running.schedd
        WHERE queue_time NOTNULL AND {condition} ORDER BY name, job_key
    """
    layouts, books = Layouts(ledger), Books(ledger, learns=False)
    for schedd, queue_time, layout_id, body, last_ended_start in ledger.sql.execute(query):
        job = layouts.decode(RunningJob, layout_id, body)
        if job.start_time > (last_ended_start or 0):
            job.group = books.spellings.of(job.group)
            yield RunningAt(books.pool_of(schedd, job.remote_pool), schedd, max(queue_time, job.start_time), job)


def _from_files(ledger: Ledger) -> list[StoredRecord[Run]]:
    """Open runs of schedds that no poll covers. For the others, the latest poll knows better."""
    polled = "SELECT name FROM schedds WHERE queue_time NOTNULL"
    return RUNS.select(ledger, f"outcome = 'running' AND NOT superseded AND coalesce(schedd, '') NOT IN ({polled})")


def doubtful_running_jobs(ledger: Ledger) -> Iterator[RunningAt]:
    return _polled(ledger, "is_doubtful")
