"""Add evidence to the ledger, and bring the runs and jobs that it concerns up to date."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

import msgspec
import structlog

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.tables import JOBS, RUNS, Revision
from condormeter.model.chain import suspended_before_latest_run
from condormeter.model.evidence import COMPLETED, REMOVED, Evidence, JobLog, Observation, Source, job_key, split_job_key
from condormeter.model.matching import closest, is_same_job
from condormeter.model.reconcile import Rules, reconcile
from condormeter.model.records import SECONDS_PER_DAY, Job, Run

log = structlog.get_logger()
PRUNED_UNTIL = "pruned_until_time"
LONGEST_RUN = "longest_run_seconds"
_SETTLE_POLLS = 3

_encode = msgspec.msgpack.Encoder().encode
decode_evidence = msgspec.msgpack.Decoder(Evidence).decode


class _Entry(msgspec.Struct, eq=False):
    id: int
    key: int
    evidence: Evidence
    is_new: bool = False
    absorbed_ids: list[int] = []


class Recorded(msgspec.Struct):
    changed_jobs: int = 0
    pruned_records: int = 0
    ambiguous_job_ids: list[str] = []


class Recorder:
    def __init__(self, ledger: Ledger, rules: Rules) -> None:
        self.ledger, self.rules = ledger, rules

    def record(
        self,
        ads: Iterable[Observation] = (),
        logs: Iterable[JobLog] = (),
        *,
        pool: str | None = None,
        settle: bool = False,
    ) -> Recorded:
        """`pool` is that of schedds that are new to the ledger. `settle` publishes runs without awaiting more."""
        result = Recorded()
        with self.ledger.transaction():
            incoming = self._unpruned(list(ads), list(logs), result)
            if not incoming:
                return result
            known = self._load(incoming)
            next_id = (self.ledger.value("SELECT seq FROM sqlite_sequence WHERE name = 'evidence'") or 0) + 1
            changed: dict[int, _Entry] = {}
            for key, evidence in incoming:
                entries = known[key]
                matches = [entry for entry in entries if is_same_job(entry.evidence, evidence)]
                if len(matches) > 1 and not all(
                    is_same_job(a.evidence, b.evidence) for a, b in combinations(matches, 2)
                ):
                    matches = _narrow(matches, evidence)
                    if not matches and evidence.logs:
                        result.ambiguous_job_ids.append(f"{evidence.logs[0].cluster}.{evidence.logs[0].proc}")
                        continue
                if not matches:
                    entries.append(entry := _Entry(next_id, key, evidence, is_new=True))
                    changed[next_id] = entry
                    next_id += 1
                    continue
                entry, *others = matches
                for other in others:
                    entry.evidence.absorb(other.evidence)
                    entry.absorbed_ids += [other.id, *other.absorbed_ids]
                    entries.remove(other)
                    changed.pop(other.id, None)
                if entry.evidence.absorb(evidence) or others:
                    changed[entry.id] = entry
            self._save(list(changed.values()))
            self._revise(list(changed.values()), pool, settle)
        result.changed_jobs = len(changed)
        return result

    def count_poll(self, schedd: str, *, is_last: bool = False) -> None:
        """Publish the runs that have waited long enough for better evidence."""
        if not self.ledger.value("SELECT 1 FROM unsettled WHERE schedd = ?", schedd):
            return
        with self.ledger.transaction() as sql:
            sql.execute("UPDATE unsettled SET polls = polls + 1 WHERE schedd = ?", (schedd,))
            due = self.ledger.rows(
                "SELECT id, job_key, body FROM unsettled JOIN evidence ON id = evidence_id "
                "WHERE unsettled.schedd = ? AND polls >= ?",
                schedd,
                0 if is_last else _SETTLE_POLLS,
            )
            self._revise([_Entry(id_, key, decode_evidence(body)) for id_, key, body in due], None, settle=True)

    def settle_all(self) -> None:
        """For an import. Schedds that a daemon polls are left to it."""
        query = """SELECT id, job_key, body FROM unsettled JOIN evidence ON id = evidence_id
            WHERE coalesce(unsettled.schedd, '') NOT IN (SELECT name FROM schedds WHERE queue_time NOTNULL)
            LIMIT 2500"""
        while True:
            with self.ledger.transaction():
                if not (due := self.ledger.rows(query)):
                    return
                self._revise([_Entry(id_, key, decode_evidence(body)) for id_, key, body in due], None, settle=True)

    def recompute(self) -> None:
        """Apply the present rules to all evidence."""
        query, last_id = "SELECT id, job_key, body FROM evidence WHERE id > ? ORDER BY id LIMIT 2500", 0
        while True:
            with self.ledger.transaction():
                if not (rows := self.ledger.rows(query, last_id)):
                    return
                self._revise([_Entry(id_, key, decode_evidence(body)) for id_, key, body in rows], None, settle=False)
            last_id = rows[-1][0]

    def suspended_before_seconds(self, ad: Observation) -> float | None:
        entries = self._load([(job_key(ad.cluster, ad.proc), Evidence([ad]))])[job_key(ad.cluster, ad.proc)]
        ads = [other for entry in entries for other in entry.evidence.observations if other.global_id == ad.global_id]
        return suspended_before_latest_run(
            [ad, *(each for each in ads if (each.start_time or 0) <= (ad.start_time or 0))]
        )

    def _unpruned(self, ads: list[Observation], logs: list[JobLog], result: Recorded) -> list[tuple[int, Evidence]]:
        """A pruned job that came back with less evidence than before could be counted twice."""
        horizon = self.ledger.get(PRUNED_UNTIL, int, 0)
        by_job: dict[str, Evidence] = {}
        for ad in ads:
            is_final = horizon and (ad.source is Source.EPOCH or (ad.status in (COMPLETED, REMOVED) and ad.is_stopped))
            if is_final and (ad.completion_time or ad.seen_time or 0) <= horizon:
                result.pruned_records += 1
            elif (evidence := by_job.get(ad.global_id)) is None:
                by_job[ad.global_id] = Evidence([ad], [])
            else:
                evidence.absorb(Evidence([ad], []))
        recent_logs = [each for each in logs if each.events[-1].time > horizon]
        result.pruned_records += len(logs) - len(recent_logs)
        incoming = [
            (job_key(each.observations[0].cluster, each.observations[0].proc), each) for each in by_job.values()
        ]
        return incoming + [(job_key(each.cluster, each.proc), Evidence([], [each])) for each in recent_logs]

    def _load(self, incoming: list[tuple[int, Evidence]]) -> defaultdict[int, list[_Entry]]:
        query = f"SELECT id, job_key, body FROM evidence WHERE job_key {IN_LIST}"
        parameters = [as_list(key for key, _ in incoming)]
        if not any(evidence.logs for _, evidence in incoming):
            query += f" AND (+schedd IS NULL OR +schedd {IN_LIST})"
            parameters.append(as_list({evidence.observations[0].schedd for _, evidence in incoming}))
        known: defaultdict[int, list[_Entry]] = defaultdict(list)
        for id_, key, body in self.ledger.rows(query, *parameters):
            known[key].append(_Entry(id_, key, decode_evidence(body)))
        return known

    def _save(self, entries: list[_Entry]) -> None:
        sql = self.ledger.sql
        self.ledger.insert(
            "REPLACE INTO evidence VALUES {}",
            [
                (
                    entry.id,
                    entry.key,
                    ads[0].schedd if (ads := entry.evidence.observations) else None,
                    _encode(entry.evidence),
                )
                for entry in entries
            ],
        )
        sql.executemany(
            "DELETE FROM evidence WHERE id = ?", [(id_,) for entry in entries for id_ in entry.absorbed_ids]
        )

    def _revise(self, entries: list[_Entry], pool: str | None, settle: bool) -> None:
        old_ids = [
            id_
            for entry in entries
            if not entry.is_new or entry.absorbed_ids
            for id_ in (entry.id, *entry.absorbed_ids)
        ]
        old_runs, old_jobs = RUNS.current(self.ledger, old_ids), JOBS.current(self.ledger, old_ids)
        pools = dict(self.ledger.rows("SELECT name, pool FROM schedds WHERE pool IS NOT NULL"))
        run_revision, job_revision = Revision(RUNS, self.ledger), Revision(JOBS, self.ledger)
        unsettled: dict[int, str | None] = {}
        for entry in entries:
            try:
                job, runs = reconcile(entry.evidence, self.rules)
            except Exception:
                # One job must not block all others. Its evidence is kept, for a release that can read it.
                log.exception("job.unreadable", job_id="{}.{}".format(*split_job_key(entry.key)))
                continue
            jobs = [job] if job else []
            if job is not None:
                if job.schedd and job.schedd not in pools:
                    pools[job.schedd] = note_schedd(self.ledger, job.schedd, pool)
                job.pool = pools.get(job.schedd, pool) or next(
                    (row.record.pool for row in old_jobs.get(entry.id, []) if not job.schedd), None
                )
                for run in runs:
                    run.pool = job.pool
            for id_ in entry.absorbed_ids:
                old_runs[entry.id] += old_runs[id_]
                old_jobs[entry.id] += old_jobs[id_]
            settled = [settle or run.booked_end_time is not None for run in runs]
            if run_revision.replace(entry.id, old_runs.get(entry.id, []), runs, settled):
                unsettled[entry.id] = runs[0].schedd
            job_revision.replace(entry.id, old_jobs.get(entry.id, []), jobs, [True] * len(jobs))
        run_revision.write(self.ledger)
        job_revision.write(self.ledger)
        sql = self.ledger.sql
        sql.execute(f"DELETE FROM unsettled WHERE evidence_id {IN_LIST}", (as_list(set(old_ids) - set(unsettled)),))
        sql.executemany("INSERT OR IGNORE INTO unsettled VALUES (?, ?, 0)", unsettled.items())
        self._mark_stale(
            [row.record for row in run_revision.added + run_revision.removed],
            [row.record for row in job_revision.added + job_revision.removed],
        )

    def _mark_stale(self, runs: list[Run], jobs: list[Job]) -> None:
        """Note the days whose roll-ups no longer hold."""
        spans = {(run.start_time // SECONDS_PER_DAY, run.end_time // SECONDS_PER_DAY) for run in runs if run.has_ended}
        days = {day for first, last in spans for day in range(first, last + 1)}
        days.update({job.end_time // SECONDS_PER_DAY for job in jobs if job.has_ended})
        self.ledger.sql.executemany(
            "INSERT INTO stale_days VALUES (?, 1) ON CONFLICT (day) DO UPDATE SET changes = changes + 1",
            [(day,) for day in days],
        )
        longest_seconds = max((run.end_time - run.start_time for run in runs), default=0)
        if longest_seconds > self.ledger.get(LONGEST_RUN, int, 0):
            self.ledger.put(LONGEST_RUN, longest_seconds)


def _narrow(rivals: list[_Entry], evidence: Evidence) -> list[_Entry]:
    """Of several jobs that the evidence might be about, the one that fits clearly best, if any does."""
    named = [entry for entry in rivals if entry.evidence.observations and evidence.observations]
    index = closest([entry.evidence for entry in rivals], evidence)
    return named or ([] if index is None else [rivals[index]])


def note_schedd(ledger: Ledger, name: str, pool: str | None) -> str | None:
    """Returns the schedd's pool tag. It stays as first given: a changed tag would make every point a new one."""
    with ledger.transaction() as sql:
        sql.execute(
            "INSERT INTO schedds (name, pool) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET pool = ?2 WHERE pool IS NULL",
            (name, pool),
        )
        tag: str | None = ledger.value("SELECT pool FROM schedds WHERE name = ?", name)
        return tag
