"""`report waiting`: the jobs that have no slot, and why."""

from collections import Counter

from condormeter.ledger.filters import value_of
from condormeter.ledger.jobs import KnownJob, jobs_with_id
from condormeter.ledger.waiting import waiting_jobs
from condormeter.model.diagnosis.finding import Finding
from condormeter.model.facts import Status
from condormeter.model.matching import WaitCause
from condormeter.model.waiting import ExaminedJobs
from condormeter.reports.columns import columns, headings
from condormeter.reports.coverage import coverage_notes, freshness_notes
from condormeter.reports.diagnoses import context_of_runs, diagnose_job
from condormeter.reports.question import Asked, Keys, Question, parameter
from condormeter.reports.report import Report, Row, Section, bars
from condormeter.text import Words, spell

_MOST_EXPLAINED = 300
_UNMATERIALIZED = "The schedd makes these jobs as earlier ones start or end, by their max_idle or max_materialize."
_WAITING = Section(
    "waiting",
    columns("""NAME owner batch WORD status NUMBER jobs SECONDS oldest_seconds WORD cause SENTENCE advice NAME
        group schedd
        NUMBER cores gpus BYTES requested_memory_bytes SECONDS idle_seconds held_seconds usual_wait_seconds
        WORD example_job_id NAME example_schedd"""),
    headings("""owner, batch, status, jobs, cores, gpus: GPUs, requested_memory_bytes: Memory, idle_seconds: Idle for,
        held_seconds: Held for, cause, example_job_id: Example, advice:"""),
    spare="example_job_id requested_memory_bytes gpus cores status",
)


class WaitingAndHeld(Question):
    """Idle and held jobs by batch and request, with the cause and what to do."""

    tab = 25, "Waiting"
    example, sections = "--pool cm.example.org --owner alice", (_WAITING,)
    asks_pool_for, has_period, when_empty = "waiting", False, ""

    by: Keys = parameter([], "KEYS", "Also split the rows by project, or another attribute.")

    def answer(self, asked: Asked) -> Report:
        by = {name: asked.dimension(name, ("owner", "group", "schedd", "batch")) for name in self.by}
        found = [
            own
            for own in waiting_jobs(asked.ledger, asked.selection)
            if own.waiting.status in (Status.IDLE, Status.HELD, None)
        ]
        rows: dict[tuple[object, ...], Row] = {}
        for place, own in enumerate(sorted(found, key=lambda own: (-own.waiting.jobs, own.since_time or 0))):
            row = _row(asked, own, is_explained=place < _MOST_EXPLAINED or bool(own.time))
            row |= {name: value_of(own.waiting, dimension) for name, dimension in by.items() if "." in dimension}
            request = (
                "owner",
                "batch",
                "status",
                "group",
                "schedd",
                "cores",
                "gpus",
                "requested_memory_bytes",
                "cause",
                "obstacle",
            )
            if (first := rows.setdefault(key := tuple(row[name] for name in (*request, *by)), row)) is not row:
                oldest = max(first, row, key=lambda own: own["oldest_seconds"] or 0)
                rows[key] = oldest | {"jobs": first["jobs"] + row["jobs"]}
        ordered = sorted(
            rows.values(), key=lambda row: (-row["jobs"], -(row["oldest_seconds"] or 0), row["example_job_id"] or "")
        )
        jobs = Counter[str]()
        for row in ordered:
            jobs[row["status"]] += row["jobs"]
            if row["jobs"] > 1 and isinstance(row["advice"], Finding):
                row["advice"] = [f"Job {row['example_job_id']}, for one:", row["advice"]]
        counts = ", ".join(f"{count:,} {status}" for status, count in jobs.most_common())
        summary = f"Jobs without a slot: {counts}." if jobs else "No job is idle or held."
        causes = [(f"{row['status']}: {row['cause'] or 'not examined'}", row["jobs"]) for row in ordered]
        section = _WAITING.by(self.by).of(ordered, is_optional=True)
        return Report("Waiting and held jobs", [section], [summary], charts=lambda: bars("By cause", "jobs", causes))

    def notes(self, asked: Asked) -> list[Words]:
        notes = coverage_notes(asked.ledger, asked.selection, knows_finished_jobs=False)
        return notes if asked.is_one_reading else [*notes, *freshness_notes(asked.ledger)]


def _row(asked: Asked, found: ExaminedJobs, *, is_explained: bool) -> Row:
    own = found.waiting
    row: Row = dict.fromkeys([*_WAITING.columns, "obstacle"]) | {
        "owner": own.owner,
        "batch": own.batch,
        "group": own.group,
    }
    row |= {"schedd": found.schedd, "status": own.status or "unmaterialized", "jobs": own.jobs}
    row |= {"cores": own.cores, "gpus": own.gpus or 0, "requested_memory_bytes": own.memory_bytes}
    if own.status is None:
        return row | {"cause": "not_materialized", "advice": _UNMATERIALIZED}
    known = _example(asked, found)
    seconds = None if found.since_time is None else max(0, known.asked_time - found.since_time)
    row |= {"oldest_seconds": seconds, f"{own.status}_seconds": seconds}
    row |= {"example_job_id": known.job.job_id, "example_schedd": found.schedd}
    if found.examination is None or not is_explained:
        return row | {"advice": "These have not been examined yet."}
    context, victims = context_of_runs(asked.ledger, known.runs)
    first = diagnose_job(asked, context, victims, known)[0]
    match, usual = first.case.context.match, first.case.context.usual_wait
    if own.status == Status.HELD:
        row["cause"] = first.case.job and first.case.job.cause
    elif match is not None:
        row |= {"cause": match.cause, "obstacle": spell(first) if match.cause is WaitCause.UNMATCHABLE else None}
    return row | {"advice": first, "usual_wait_seconds": usual and usual.median_seconds}


def _example(asked: Asked, found: ExaminedJobs) -> KnownJob:
    """Return the oldest of them. If it is held, or known from files, its runs and dates are looked up."""
    job = found.as_job(found.waiting.example_key, found.since_time)
    if job.status == Status.HELD or not found.time:
        for known in jobs_with_id(asked.ledger, job.cluster, job.proc, asked.settings.reconciling, has_waiting=False):
            if (known.job.schedd, known.job.status) == (job.schedd, job.status):
                return known
    return KnownJob(job, [], [], None, found.time, among=found)
