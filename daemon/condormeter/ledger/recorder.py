"""Add evidence to the ledger: find the job that each piece is about, and have that job's rows revised."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from typing import Any

from msgspec import Struct

from condormeter.ledger.database import BULK_JOBS, IN_LIST, Ledger, as_list
from condormeter.ledger.evidence import EvidenceStore
from condormeter.ledger.outbox import save_keys
from condormeter.ledger.queries import PRUNED_UNTIL
from condormeter.ledger.reviser import JobChange, Reviser
from condormeter.ledger.revision import Revision, write_anew
from condormeter.ledger.rollups.refreshing import refresh_rollups
from condormeter.ledger.sums import note_sums_of_records
from condormeter.ledger.tables import RECORD_TABLES, RecordTable, StoredRecord
from condormeter.model.facts import Job, Run
from condormeter.model.runs.archive import leaves_early_runs_alone
from condormeter.model.runs.evidence import Evidence, JobLog, Observation, Source, job_key, merged, schedd_names
from condormeter.model.runs.matching import closest, is_same_job
from condormeter.model.runs.reconcile import Policy

_SETTLE_POLLS = 3


class Recorded(Struct):
    changed_ids: list[int] = []
    """Of the evidence of each job that has news."""
    merged_ids: list[int] = []
    """Of evidence that turned out to be about another of those jobs."""
    pruned_records: int = 0
    ambiguous_job_ids: list[str] = []
    unreadable_job_ids: list[str] = []


class Restored(Struct):
    """A record as an output has it."""

    record: Run | Job
    key: int
    row_id: int | None
    """The ledger's own version of it, if it has one."""


class Recorder:
    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self.ledger, self.policy = ledger, policy
        self._store = EvidenceStore(ledger)
        self._reviser = Reviser(ledger, self._store, policy)

    def record(
        self,
        ads: Iterable[Observation] = (),
        logs: Iterable[JobLog] = (),
        *,
        pool: str | None = None,
        settle: bool = False,
    ) -> Recorded:
        """Add evidence. `pool` is for new schedds, and `settle` makes runs ready without awaiting more."""
        result = Recorded()
        ads, logs = list(ads), list(logs)
        if ads or logs:
            with self.ledger.transaction():
                changes, _ = self._match(self._unpruned(ads, logs, result), result)
                unreadable = self._reviser.revise(changes, pool, settle=settle)
                result.unreadable_job_ids = ["{}.{}".format(*job_change.evidence.job_id) for job_change in unreadable]
        return result

    def record_evidence(self, news: list[Evidence]) -> None:
        """Add another ledger's evidence."""
        with self.ledger.transaction():
            self._reviser.revise(self._match(news, Recorded(), may_stand_alone=True)[0], None, settle=True)

    def restore(self, output: str, restored: list[Restored]) -> bool:
        """Take in an output's records that the ledger lacks or knows otherwise. Return whether any was new."""
        records = [other.record for other in restored]
        news = [
            Evidence(restored_runs=[record]) if isinstance(record, Run) else Evidence(restored_job=record)
            for record in records
        ]
        with self.ledger.transaction():
            changes, homes = self._match(news, Recorded(), may_stand_alone=True)
            for table in RECORD_TABLES:
                own = [
                    (other, home)
                    for other, home in zip(restored, homes, strict=True)
                    if isinstance(other.record, table.kind)
                ]
                self._add_as_published(output, table, own)
            self._reviser.revise(list(dict.fromkeys([*changes, *filter(None, homes)])), records[0].pool, settle=True)
        return bool(changes)

    def _add_as_published(
        self, output: str, table: RecordTable[Any], restored: list[tuple[Restored, JobChange | None]]
    ) -> None:
        """Store records as if this ledger had sent them, so that the next revision continues or supersedes them."""
        # Rows that the output has in another version must reach it again, even if they stay as they are.
        write_anew(self.ledger, table, [other.row_id for other, _ in restored if other.row_id])
        revision = Revision(self.ledger, table)
        foreign = [(other, home) for other, home in restored if other.row_id is None and home]
        revision.added = [StoredRecord(0, home.id, True, False, False, restored.record) for restored, home in foreign]
        # A row that no output has seen makes way, so that its record can take over the published one.
        own_rows = table.select(self.ledger, f"evidence_id {IN_LIST}", as_list({home.id for _, home in foreign}))
        revision.removed = [row for row in own_rows if not row.is_published]
        revision.write()
        # The output has their sums too. If a record now moves, the sum that it leaves must become zero.
        note_sums_of_records(self.ledger, table.name, [row.id for row in revision.added])
        save_keys(
            self.ledger,
            output,
            table,
            [(row.id, restored.key) for row, (restored, _) in zip(revision.added, foreign, strict=False)],
        )
        for _, home in foreign:
            home.has_rows = True

    def count_poll(self, schedd: str, *, is_last: bool = False) -> None:
        """Make the runs ready that have waited long enough for better evidence."""
        if self.ledger.value("SELECT 1 FROM unsettled WHERE schedd = ?", schedd):
            with self.ledger.transaction() as sql:
                sql.execute("UPDATE unsettled SET polls = polls + 1 WHERE schedd = ?", (schedd,))
                self._settle("schedd = ? AND polls >= ?", schedd, 0 if is_last else _SETTLE_POLLS)

    def settle_unpolled(self) -> None:
        """Make an import's runs ready. Schedds that a daemon polls are left to it."""
        polled = "SELECT name FROM schedds WHERE queue_time NOTNULL"
        while self._settle(f"coalesce(schedd, '') NOT IN ({polled}) LIMIT {BULK_JOBS}"):
            self.ledger.give_way()

    def recompute(self) -> None:
        """Apply the present policy to all evidence."""
        last_id = 0
        while True:
            with self.ledger.transaction():
                if not (found := self._store.after(last_id, BULK_JOBS)):
                    break
                changes = [
                    self._reviser.make_whole(JobChange(stored.id, stored.key, stored.evidence)) for stored in found
                ]
                self._reviser.revise(changes, None, settle=True)
            last_id = found[-1].id
            self.ledger.give_way()
        refresh_rollups(self.ledger)

    def ads_on_record(self, ads: list[Observation]) -> defaultdict[int, list[Observation]]:
        """Return the latest ads of the same jobs of one schedd, by their keys."""
        by_key, found = {job_key(ad.cluster, ad.proc): ad for ad in ads}, defaultdict[int, list[Observation]](list)
        for stored in self._store.of_jobs(by_key, schedd_names(ads)):
            if stored.evidence.observations and is_same_job(stored.evidence, Evidence([by_key[stored.key]])):
                found[stored.key] = stored.evidence.observations
        return found

    def _settle(self, condition: str, *parameters: object) -> bool:
        with self.ledger.transaction():
            ids = [
                id_ for (id_,) in self.ledger.rows(f"SELECT evidence_id FROM unsettled WHERE {condition}", *parameters)
            ]
            changes = [JobChange(stored.id, stored.key, stored.evidence) for stored in self._store.by_ids(ids)]
            self.ledger.sql.execute(f"DELETE FROM unsettled WHERE evidence_id {IN_LIST}", (as_list(ids),))
            self._reviser.revise(changes, None, settle=True)
        return bool(ids)

    def _unpruned(self, ads: list[Observation], logs: list[JobLog], result: Recorded) -> list[Evidence]:
        """Gather the evidence by job. A pruned job is left out, as it could be counted twice."""
        horizon = PRUNED_UNTIL.get(self.ledger)
        by_job: defaultdict[object, list[Observation]] = defaultdict(list)
        for ad in ads:
            if horizon and (ad.source is Source.EPOCH or ad.is_final) and _end_time(ad) <= horizon:
                result.pruned_records += 1
            else:
                by_job[ad.global_id, ad.owner, ad.schedd].append(ad)
        recent_logs = [log for log in logs if log.events[-1].time > horizon]
        result.pruned_records += len(logs) - len(recent_logs)
        news = [Evidence(merged(job_ads) if job_ads[1:] else job_ads) for job_ads in by_job.values()]
        return news + [Evidence(logs=[log]) for log in recent_logs]

    def _match(
        self, news: list[Evidence], result: Recorded, *, may_stand_alone: bool = False
    ) -> tuple[list[JobChange], list[JobChange | None]]:
        """Return the jobs that have changed, and the job that each piece of news went to."""
        keys = [job_key(*evidence.job_id) for evidence in news]
        first_ads = [evidence.observations[0] for evidence in news if evidence.observations]
        schedds = schedd_names(first_ads) if len(first_ads) == len(news) else None
        known: defaultdict[int, list[JobChange]] = defaultdict(list)
        for stored in self._store.of_jobs(keys, schedds):
            known[stored.key].append(JobChange(stored.id, stored.key, stored.evidence))
        last_id = self.ledger.last_id("evidence")
        changed: dict[int, JobChange] = {}
        homes: list[JobChange | None] = []
        for key, evidence in zip(keys, news, strict=True):
            matches = _same_jobs(known[key], evidence) if known[key] else []
            if matches is None and not may_stand_alone and evidence.logs:
                result.ambiguous_job_ids.append("{}.{}".format(*evidence.job_id))
                homes.append(None)
                continue
            if not matches:
                job = JobChange(last_id := last_id + 1, key, evidence, has_rows=False, has_news=True)
                known[key].append(job)
            else:
                job, *others = matches
                self._absorb(job, evidence, others)
                for other in others:
                    known[key].remove(other)
                    changed.pop(other.id, None)
                    homes = [job if home is other else home for home in homes] if may_stand_alone else homes
            homes.append(job)
            if job.has_news:
                changed[job.id] = job
        result.changed_ids = list(changed)
        result.merged_ids = [id_ for job in changed.values() for id_ in job.merged_ids]
        return list(changed.values()), homes

    def _absorb(self, job: JobChange, news: Evidence, others: list[JobChange]) -> None:
        if job.evidence.earlier is not None and (others or not leaves_early_runs_alone(news, job.evidence.earlier)):
            self._reviser.make_whole(job)
        for other in others:
            job.evidence.absorb(self._reviser.make_whole(other).evidence)
            job.merged_ids += [other.id, *other.merged_ids]
            job.has_rows = job.has_news = True
        job.has_news |= job.evidence.absorb(news)


def _end_time(ad: Observation) -> int:
    """Return when an ad's run ended. In an epoch record, CompletionDate may be what the owner submitted."""
    return (ad.is_final and ad.completion_time) or ad.seen_time or 0


def _same_jobs(known: list[JobChange], news: Evidence) -> list[JobChange] | None:
    """Return the known jobs that the news is about, or None if it could be any of several."""
    matches = [job for job in known if is_same_job(job.evidence, news)]
    if all(is_same_job(one.evidence, other.evidence) for one, other in combinations(matches, 2)):
        return matches
    if named := [job for job in matches if job.evidence.observations and news.observations]:
        return named
    index = closest([job.evidence for job in matches], news)
    return None if index is None else [matches[index]]
