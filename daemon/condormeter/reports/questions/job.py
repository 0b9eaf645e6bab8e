"""`condormeter job`: the verdict on one job or one cluster, and the evidence for it."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from msgspec import Struct, structs

from condormeter.errors import CondormeterError, NotFoundError, ParameterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.jobs import KnownJob, jobs_with_id
from condormeter.ledger.queries import unreadable_job_ids
from condormeter.ledger.running import running_now
from condormeter.ledger.schedds import QUEUE_TIME
from condormeter.model.diagnosis.finding import Finding
from condormeter.model.diagnosis.hosts import with_bad_hosts
from condormeter.model.facts import Job, Outcome, Run, site_values
from condormeter.model.running.jobs import EXECUTION_BEGINS, snapshot
from condormeter.model.runs.evidence import job_key
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.reports.cluster import (
    FINDINGS,
    JOB,
    RESOURCES,
    RUNS_OF_JOB,
    cluster_report,
    findings_section,
    resources_section,
    runs_section,
    whose,
)
from condormeter.reports.columns import columns, headings
from condormeter.reports.coverage import coverage_notes, doubt_notes, stale_notes
from condormeter.reports.diagnoses import context_of_runs, diagnose_job
from condormeter.reports.listings import record_columns, record_rows
from condormeter.reports.question import Asked, Question, parameter
from condormeter.reports.report import Report, Section
from condormeter.reports.selection import Selection
from condormeter.reports.time_line import (
    SERIES,
    TIME_LINE,
    Stretch,
    lanes,
    series_charts,
    series_section,
    time_line_chart,
    time_line_section,
)
from condormeter.settings.sections import Settings
from condormeter.text import Hint, Words, duration, energy, size

_SHOWN_RUNS = 10
_REQUIREMENTS = Section(
    "requirements",
    columns("NAME clause NUMBER machines NAME asked offered"),
    headings("machines: Machines, clause: That meet this clause"),
    "Requirements",
    place=1,
    is_optional=True,
)
_CLUSTER_SECONDS = 30 * SECONDS_PER_DAY
"""Jobs with one cluster id that were submitted further apart are of two clusters."""


class JobName(Struct, frozen=True):
    cluster: int
    proc: int | None
    """None for a whole cluster."""
    schedd: str | None = None
    queued_time: int | None = None
    """The end of a GlobalJobId. It tells apart the jobs that have had one id."""

    @classmethod
    def parse(cls, text: str) -> "JobName":
        parts = re.fullmatch(r"(?:([^#]+)#)?(\d{1,10})(?:\.(\d{1,10}))?(?(1)(?:#(\d{1,10}))?)", text.strip())
        if parts is None or max(int(parts[2]), int(parts[3] or 0)) >= 2**31:
            raise ParameterError("id", f"{text!r} is not a job id such as 1234.0", is_argument=True)
        return cls(int(parts[2]), int(parts[3]) if parts[3] else None, parts[1], int(parts[4]) if parts[4] else None)

    def __str__(self) -> str:
        return str(self.cluster) if self.proc is None else f"{self.cluster}.{self.proc}"

    def fits(self, job: Job, global_id: str | None) -> bool:
        times = (None, job.submit_time) if global_id is None else (None, int(global_id.rpartition("#")[2]))
        return self.schedd in (None, job.schedd) and self.queued_time in times


class OneJob(Question):
    """The verdict on a job or a cluster, and what to change. For an idle job, why it waits."""

    example = "1234.0 --pool cm.example.org"
    sections = (RUNS_OF_JOB, FINDINGS, RESOURCES, TIME_LINE, SERIES, _REQUIREMENTS, JOB)
    argument, asks_pool_for, has_period = "id", "job", False
    id: str = parameter(..., "ID", "As in 1234.0, a whole cluster as in 1234, or a GlobalJobId.", max_length=1024)

    @property
    def job_id(self) -> tuple[int, int | None]:
        name = JobName.parse(self.id)
        return name.cluster, name.proc

    def selection(self, settings: Settings) -> Selection:
        return structs.replace(super().selection(settings), schedd=JobName.parse(self.id).schedd or self.schedd)

    def answer(self, asked: Asked) -> Report:
        found, uses = _find(asked.ledger, asked.selection, asked.settings, JobName.parse(self.id))
        context, victims = context_of_runs(asked.ledger, (run for known in found for run in known.runs))
        diagnose_one = partial(diagnose_job, asked, context, victims)
        if len(found) == 1:
            report = _one_job(asked, found[0], diagnose_one(found[0]))
            report.summary += _present_run(asked.ledger, asked.selection, asked.settings, found[0].job)
        else:
            runs = (run for known in found for run in with_bad_hosts(known.runs, known.evidence_id, victims))
            context = structs.replace(context, runs=sorted(runs, key=lambda run: run.end_time))
            report = cluster_report(asked, found, context, diagnose_one)
        report.notes += doubt_notes([known.job for known in found if known.job.doubt])
        if presumed := next((known.among for known in found if known.is_presumed), None):
            report.notes.append(
                [
                    "In a long queue, polls count jobs together. This one is taken to be among "
                    f"{presumed.waiting.jobs:,} whose ids lie around its own. It may be of another kind, or not exist.",
                    Hint("--pool asks for the job itself."),
                ]
            )
        if any(not known.job.has_ended for known in found) and not asked.is_one_reading:
            report.notes += stale_notes(
                {name: time for name, time in QUEUE_TIME.by_name(asked.ledger).items() if name == found[0].job.schedd}
            )
        if uses > 1:
            report.notes.append(f"This id was used {uses} times; this is the latest. Give a GlobalJobId for another.")
        return report

    def notes(self, asked: Asked) -> list[Words]:
        return coverage_notes(asked.ledger, asked.selection, is_about_one_job=True)


def _find(ledger: Ledger, selection: Selection, settings: Settings, name: JobName) -> tuple[list[KnownJob], int]:
    """Return the latest job or cluster of that name, and how often the id was used."""
    known = jobs_with_id(ledger, name.cluster, name.proc, settings.reconciling)
    known = [other for other in known if selection.admits(other.job)]
    found = [other for other in known if name.fits(other.job, other.global_id)]
    if not found and (others := [other.global_id for other in known if other.global_id]) and name.queued_time:
        raise NotFoundError(f"there is no record of that job; the id {name} belongs to {', '.join(others[:5])}")
    if not found and str(name) in unreadable_job_ids(ledger, selection):
        raise CondormeterError(
            f"job {name} could not be worked out, which is a fault of condormeter's; please report it"
        )
    if not found and selection.where:
        raise NotFoundError(f"no job {name} with those attributes is on record")
    if not found:
        raise NotFoundError(
            [
                f"there is no record of job {name}. A ledger has a job from the first poll after its submission, "
                "or with max_idle or max_materialize, after the schedd has made it.",
                Hint("With --pool, the queue and the history are searched; with --from, a job's own log."),
                "If it was routed, its copy has another id",
            ]
        )
    schedds = sorted({known.job.schedd or "an unnamed schedd" for known in found})
    if len(schedds) > 1:
        raise CondormeterError(
            [f"job {name} exists on {' and '.join(schedds)};", Hint("choose with --schedd", "choose a schedd")]
        )
    found.sort(key=lambda known: known.job.end_time)
    latest = found[-1].job
    by_proc = {
        known.job.proc: known
        for known in found
        if abs((known.job.submit_time or 0) - (latest.submit_time or 0)) < _CLUSTER_SECONDS or not known.job.submit_time
    }
    return [by_proc[proc] for proc in sorted(by_proc)], max(Counter(known.job.proc for known in found).values())


def _present_run(ledger: Ledger, selection: Selection, settings: Settings, job: Job) -> Iterator[str]:
    for sighting in (
        running_now(ledger, settings.reconciling, job_key(job.cluster, job.proc)) if not job.has_ended else ()
    ):
        now = snapshot(sighting.job, sighting.time, settings.reconciling.energy)
        if sighting.schedd == job.schedd and now.cpu_efficiency is not None:
            is_whole = now.recent_cpu_efficiency is None or sighting.job.previous_sample == EXECUTION_BEGINS
            lately = "" if is_whole else f", and {now.recent_cpu_efficiency:.0%} lately"
            age = f"At {selection.local(sighting.time)}, that sample was {duration(now.sample_age_seconds or 0)} old."
            yield f"Its present run has a CPU efficiency of {now.cpu_efficiency:.0%} overall{lately}. {age}"


def _one_job(asked: Asked, known: KnownJob, findings: list[Finding]) -> Report:
    job, runs, attributes, case = known.job, known.runs, asked.settings.attributes, findings[0].case
    stretches, match = lanes(job, runs, known.holds, known.asked_time), case.context.match
    history, shown_runs = _history(job, runs, stretches), runs_section(runs, attributes, is_of_one_job=True)
    clauses = [
        structs.asdict(clause) | {"clause": clause.text}
        for clause in (match.clauses if match and match.machines else ())
    ]
    own_names = [name for name in site_values(job.tags, job.fields) if name in attributes.own_names]
    sections = [
        # The verdict has quoted the job's own reason already.
        shown_runs.of(
            shown_runs.rows,
            brief=lambda rows: [
                row | {"reason": None} if row["reason"] == job.reason else row for row in rows[-_SHOWN_RUNS:]
            ],
        ),
        findings_section(findings, findings),
        resources_section([job], case.total),
        time_line_section(stretches, runs),
        series_section(runs),
        JOB.of(
            [row | {"verdict": [findings, history]} for row in record_rows(Job, [job], attributes)],
            columns=record_columns(Job, attributes, [*own_names, "verdict"]),
        ),
        _REQUIREMENTS.of(clauses, shown={} if match and match.suitable else _REQUIREMENTS.shown),
    ]
    return Report(
        f"Job {job.job_id} of {whose(job)}: {job.outcome}",
        sections,
        [*history],
        charts=lambda: [time_line_chart(stretches, runs), *series_charts(runs)] if any(stretches) else [],
        opening=[*findings],
        submit_lines=[line for finding in findings for line in finding.submit_lines],
    )


def _history(job: Job, runs: list[Run], stretches: list[list[Stretch]]) -> list[str]:
    if all(run.outcome == Outcome.NOT_STARTED for run in runs):
        return []
    # A log's wait takes in the input transfer, which the time line sets apart.
    idle_seconds, held_seconds = (
        sum(end - start for lane in stretches for start, end, kind in lane if kind == state)
        for state in ("waiting", "held")
    )
    waited = f", and waited for {duration(idle_seconds)}" if idle_seconds else ""
    wall = "an unknown time" if job.wall_seconds is None else duration(job.wall_seconds)
    verb = "ran" if job.has_ended else "has run"
    sentences = [f"It {verb} {'once' if job.runs == 1 else f'{job.runs} times'}, for {wall}{waited}."]
    if held_seconds:
        sentences.append(f"It was on hold for {duration(held_seconds)}{' besides' if idle_seconds else ''}.")
    if moved := [
        f"{size(amount)} {way}" for amount, way in ((job.input_bytes, "in"), (job.output_bytes, "out")) if amount
    ]:
        sentences.append(f"It transferred {' and '.join(moved)}.")
    if job.energy_wh:
        covered = (
            f", for the {job.energy_coverage:.0%} of its core-hours with a benchmark"
            if (job.energy_coverage or 1) < 0.995
            else ""
        )
        sentences.append(f"Energy is an estimate: {energy(job.energy_wh)}{covered}.")
    return [" ".join(sentences)]
