"""Store jobs' changed evidence, and bring their rows up to date with it. A job for which that fails is noted."""

import sqlite3
from collections import defaultdict
from typing import Any

import structlog

from condormeter.ledger.dags import link_dags
from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.evidence import EvidenceStore, StoredEvidence
from condormeter.ledger.revision import Revision
from condormeter.ledger.schedds import Books, note_schedd
from condormeter.ledger.tables import JOBS, RUNS, RecordTable, StoredRecord
from condormeter.model.facts import Job, Run
from condormeter.model.runs.archive import split_off_early_ads
from condormeter.model.runs.evidence import split_job_key
from condormeter.model.runs.reconcile import Policy, inherited, reconcile
from condormeter.model.units import END_OF_TIME

log = structlog.get_logger()


class JobChange(StoredEvidence, eq=False):
    has_rows: bool = True
    has_news: bool = False
    was_made_whole: bool = False
    merged_ids: list[int] = []
    """Of evidence that had passed for another job's."""


class Reviser:
    def __init__(self, ledger: Ledger, store: EvidenceStore, policy: Policy) -> None:
        self.ledger, self.store, self.policy = ledger, store, policy

    def make_whole(self, change: JobChange) -> JobChange:
        if change.evidence.earlier is not None:
            change.evidence, change.was_made_whole = self.store.whole(change), True
            self.store.delete_early_ads([change.id])
        return change

    def revise(self, changes: list[JobChange], pool: str | None, *, settle: bool) -> list[JobChange]:
        """Bring these jobs' rows up to date, and return the jobs that could not be worked out."""
        if not changes:
            return []
        ledger = self.ledger
        old_jobs = self._old_rows(JOBS, changes)
        old_runs = self._old_rows(RUNS, [change for change in changes if not change.evidence.earlier])
        books, unreadable = Books(ledger), []
        forget_unreadable(ledger, [id_ for change in changes for id_ in (change.id, *change.merged_ids)])
        run_revision, job_revision = Revision(ledger, RUNS), Revision(ledger, JOBS)
        unsettled: dict[int, str | None] = {}

        def is_settled(run: Run) -> bool:
            return settle or run.booked_end_time is not None

        for change in changes:
            own_jobs = old_jobs.get(change.id, [])
            try:
                job, runs = self._reconcile(change, own_jobs, old_runs)
            except sqlite3.Error:
                raise
            except Exception:
                # One job must not block all others. Its evidence is kept, for a release that can read it.
                log.exception("job.unreadable", job_id="{}.{}".format(*split_job_key(change.key)))
                note_unreadable(ledger, change)
                unreadable.append(change)
                continue
            if job is not None:
                if job.schedd and (job.schedd not in books.pools or (pool and not books.pools[job.schedd])):
                    books.pools[job.schedd] = note_schedd(ledger, job.schedd, pool)
                self._set_early_ads_aside(change, job, runs)
                books.enter(
                    job, runs, None if job.schedd else pool or next((row.record.pool for row in own_jobs), None)
                )
            if run_revision.replace(change.id, old_runs.get(change.id, []), runs, is_settled):
                unsettled[change.id] = runs[0].schedd
            job_revision.replace(change.id, own_jobs, [job] if job else [], lambda _: True)
        self.store.save(change for change in changes if change.has_news or change.was_made_whole)
        run_revision.write()
        job_revision.write()
        link_dags(ledger, (row.record for row in job_revision.added))
        self._forget_merged(changes)
        settled_ids = [
            id_
            for change in changes
            if change.has_rows and change.id not in unsettled
            for id_ in (change.id, *change.merged_ids)
        ]
        ledger.sql.execute(f"DELETE FROM unsettled WHERE evidence_id {IN_LIST}", (as_list(settled_ids),))
        ledger.sql.executemany("INSERT OR IGNORE INTO unsettled VALUES (?, ?, 0)", unsettled.items())
        return unreadable

    def _reconcile(
        self, change: JobChange, old_jobs: list[StoredRecord[Job]], old_runs: dict[int, list[StoredRecord[Run]]]
    ) -> tuple[Job | None, list[Run]]:
        """Work a job out. If its early ads were set aside, also find the rows that can have changed."""
        job, runs = reconcile(change.evidence, self.policy)
        if (earlier := change.evidence.earlier) is None:
            return job, runs
        # All runs take their owner, batch and more from the job. If those have changed, so have the early runs.
        is_alike = job is not None and [inherited(row.record) for row in old_jobs] == [inherited(job)]
        condition = "evidence_id = ? AND start_time >= ? AND NOT superseded ORDER BY +id"
        old_runs[change.id] = RUNS.select(self.ledger, condition, change.id, earlier.before_time if is_alike else 0)
        return (job, runs) if is_alike else reconcile(self.make_whole(change).evidence, self.policy)

    def _set_early_ads_aside(self, change: JobChange, job: Job, runs: list[Run]) -> None:
        if early_ads := split_off_early_ads(change.evidence, job, runs, self.policy):
            self.store.add_early_ads(change.id, early_ads)
            change.has_news = True

    def _old_rows(self, table: RecordTable[Any], changes: list[JobChange]) -> dict[int, list[StoredRecord[Any]]]:
        homes = {id_: change.id for change in changes if change.has_rows for id_ in (change.id, *change.merged_ids)}
        rows: defaultdict[int, list[StoredRecord[Any]]] = defaultdict(list)
        for row in table.select(self.ledger, f"evidence_id {IN_LIST} AND NOT superseded ORDER BY +id", as_list(homes)):
            rows[homes[row.evidence_id]].append(row)
        return rows

    def _forget_merged(self, changes: list[JobChange]) -> None:
        if moves := [(change.id, id_) for change in changes for id_ in change.merged_ids]:
            self.store.delete([id_ for _, id_ in moves])
            for table in (RUNS, JOBS):
                self.ledger.sql.executemany(f"UPDATE {table.name} SET evidence_id = ? WHERE evidence_id = ?", moves)
            self.ledger.sql.executemany("DELETE FROM unsettled WHERE evidence_id = ?", [(id_,) for _, id_ in moves])


def note_unreadable(ledger: Ledger, stored: StoredEvidence) -> None:
    evidence = stored.evidence
    ads = evidence.observations
    times = [time for ad in ads for time in (ad.submit_time, ad.start_time, ad.seen_time) if time]
    times += [event.time for log in evidence.logs for event in log.events]
    row = stored.id, "{}.{}".format(*evidence.job_id), evidence.schedd, ads[0].owner if ads else None
    span = min(times, default=0), max(times, default=END_OF_TIME)
    ledger.sql.execute("REPLACE INTO unreadable_jobs VALUES (?, ?, ?, ?, ?, ?)", (*row, *span))


def forget_unreadable(ledger: Ledger, evidence_ids: list[int]) -> None:
    if ledger.value("SELECT 1 FROM unreadable_jobs LIMIT 1"):
        ledger.sql.execute(f"DELETE FROM unreadable_jobs WHERE evidence_id {IN_LIST}", (as_list(evidence_ids),))
