"""All that is known about one job or one cluster, worked out from its evidence, with what the latest poll saw."""

from collections import defaultdict

from msgspec import Struct

from condormeter.ledger.database import Ledger
from condormeter.ledger.evidence import EvidenceStore, running_ads
from condormeter.ledger.queries import is_unreadable
from condormeter.ledger.running import running_now
from condormeter.ledger.schedds import QUEUE_TIME, Books
from condormeter.ledger.tables import RUNS
from condormeter.ledger.waiting import waiting_with_id
from condormeter.model.facts import Job, Run, Status
from condormeter.model.runs.events import Hold
from condormeter.model.runs.evidence import LAST_PROC, Evidence, job_key, split_job_key
from condormeter.model.runs.matching import is_same_job
from condormeter.model.runs.reconcile import Policy, holds_of, reconcile
from condormeter.model.units import total
from condormeter.model.waiting import ExaminedJobs


class KnownJob(Struct):
    job: Job
    runs: list[Run]
    holds: list[Hold]
    global_id: str | None
    asked_time: int
    """Until when its state is known."""
    evidence_id: int | None = None
    among: ExaminedJobs | None = None
    """The waiting jobs that the latest poll counted it with."""
    is_presumed: bool = False
    """Its id lies among theirs, but so do others."""


def jobs_with_id(
    ledger: Ledger, cluster: int, proc: int | None, policy: Policy, *, has_waiting: bool = True
) -> list[KnownJob]:
    """Return each job that has had the id. Without `proc`, those of every process."""
    store = EvidenceStore(ledger)
    keys = (job_key(cluster, proc or 0), job_key(cluster, LAST_PROC if proc is None else proc))
    known: defaultdict[int, list[tuple[int | None, Evidence]]] = defaultdict(list)
    for stored in store.between(*keys):
        known[stored.key].append((stored.id, store.whole(stored)))
    for ad in running_ads(ledger, keys):
        rivals = known[job_key(ad.cluster, ad.proc)]
        if same := next((evidence for _, evidence in rivals if is_same_job(evidence, Evidence([ad]))), None):
            same.absorb(Evidence([ad]))
        else:
            rivals.append((None, Evidence([ad])))
    books, found = Books(ledger, learns=False), []
    polled_times = {schedd: QUEUE_TIME.get(ledger, schedd) or 0 for schedd in books.pools}
    for evidence_id, evidence in (rival for rivals in known.values() for rival in rivals):
        if is_unreadable(ledger, evidence_id):
            continue
        job, runs = reconcile(evidence, policy)
        if job is None:
            continue
        books.enter(job, runs, None)
        _take_stored_values(ledger, evidence_id, job, runs)
        for run in (run for run in runs if not run.has_ended):
            sightings = running_now(ledger, policy, job_key(job.cluster, job.proc))
            for seen in (seen.as_run(policy) for seen in sightings if seen.schedd == job.schedd):
                for name in ("stalled_seconds", "series", "peak_used_cores", "quiet_seconds"):
                    setattr(run, name, getattr(seen, name) or getattr(run, name))
        ads = evidence.observations
        times = [] if job.has_ended else [polled_times.get(job.schedd or "", 0), *(ad.asked_time or 0 for ad in ads)]
        found.append(
            KnownJob(
                job,
                runs,
                holds_of(evidence),
                ads[0].global_id if ads else None,
                max([job.end_time, *times]),
                evidence_id,
            )
        )
    if has_waiting:
        _add_waiting(ledger, cluster, proc, found)
    return found


def _add_waiting(ledger: Ledger, cluster: int, proc: int | None, found: list[KnownJob]) -> None:
    """Add the jobs that have only waited, and tell the others with which they wait."""
    latest = {
        (known.job.schedd, known.job.proc): known for known in sorted(found, key=lambda known: known.job.end_time)
    }
    for among, ids in waiting_with_id(ledger, cluster, proc):
        left = ids.jobs
        for key in range(ids.first_key, ids.last_key + 1) if proc is None else [job_key(cluster, proc)]:
            known = latest.get(place := (among.schedd, split_job_key(key)[1]))
            is_sure = ids.is_dense or key in (ids.first_key, ids.last_key)
            if known is not None and known.job.status == among.waiting.status and known.among is None:
                known.among, left = among, left - 1
            # An id can come round again, after its earlier job has ended.
            elif left > 0 and (
                known is None or (is_sure and known.job.has_ended and known.job.end_time < (ids.since_time or 0))
            ):
                job, left = among.as_job(key, ids.since_time), left - 1
                holds: list[Hold] = [(job.end_time, None)] if job.status == Status.HELD else []
                latest[place] = KnownJob(job, [], holds, None, among.time, None, among, not is_sure)
                found.append(latest[place])


def _take_stored_values(ledger: Ledger, evidence_id: int | None, job: Job, runs: list[Run]) -> None:
    """Take what follows the settings from the stored records, as only `recompute` applies new ones."""
    rows = RUNS.select(ledger, "evidence_id = ? AND NOT superseded AND outcome != 'running'", evidence_id)
    stored = {(row.record.start_time, row.record.end_time): row.record for row in rows}
    job.energy_wh = job.co2_grams = job.energy_core_seconds = None
    for run in runs:
        if (old := stored.get((run.start_time, run.end_time))) is not None:
            run.energy_wh, run.co2_grams, run.job_type, run.pool = old.energy_wh, old.co2_grams, old.job_type, old.pool
            job.job_type, job.pool = old.job_type, old.pool
        if run.energy_wh is not None:
            job.energy_wh, job.co2_grams = total(job.energy_wh, run.energy_wh), total(job.co2_grams, run.co2_grams)
            job.energy_core_seconds = total(job.energy_core_seconds, run.core_seconds)
