"""The tables of `condormeter job`, and the report on a whole cluster."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from heapq import nlargest
from statistics import median

from condormeter.ledger.jobs import KnownJob
from condormeter.ledger.profiles import job_profile, profiles_by_size
from condormeter.model.diagnosis.finding import Context, Finding, ranked, suggestions
from condormeter.model.diagnosis.findings.waiting import Waiting
from condormeter.model.diagnosis.profile import Totals
from condormeter.model.facts import Cause, Job, Outcome, Run, Status
from condormeter.model.units import SECONDS_PER_HOUR, product, ratio
from condormeter.reports.columns import SUGGESTED_COLUMNS, Unit, columns, headings
from condormeter.reports.diagnoses import diagnose_runs
from condormeter.reports.listings import record_columns, record_rows
from condormeter.reports.question import Asked
from condormeter.reports.report import Report, Row, Section
from condormeter.settings.sections import AttributeSettings
from condormeter.text import Words, counted, duration, size

_SHOWN_LOSSES, _MOST_STANDINGS = 5, 8
_RUN_HEADINGS = headings("""job_id: Job, start_time: Start, wall_seconds: Wall, host, cores,
    cpu_efficiency: Effic., outcome, cause,
        reason:""")
RUNS_OF_JOB = Section(
    "runs", record_columns(Run), _RUN_HEADINGS, "Runs", spare="cores cause host", place=3, is_optional=True
)
FINDINGS = Section("findings", {"finding": Unit.WORD, "text": Unit.SENTENCE} | SUGGESTED_COLUMNS)
RESOURCES = Section(
    "resources",
    columns("WORD resource unit NUMBER asked used RATIO share"),
    headings("name:, asked_text: Asked for, used_text: Used, share"),
    for_tables=columns("NAME name SPELT asked_text used_text"),
    place=1,
    is_optional=True,
)
JOB = Section("job", record_columns(Job))


def cluster_report(
    asked: Asked, found: list[KnownJob], context: Context, diagnose_job: Callable[[KnownJob], list[Finding]]
) -> Report:
    jobs, attributes = [known.job for known in found], asked.settings.attributes
    runs = sorted((run for known in found for run in known.runs), key=lambda run: run.end_time)
    sizes = profiles_by_size(asked.ledger, context.runs)
    labels = {
        finding: f"Jobs with {profile.size}:" if sizes[1:] else None
        for profile in sizes
        for finding in diagnose_runs(asked.ledger, profile, context)
    }
    given = {finding.name for finding in labels}
    labels |= {
        finding: label for finding, label in _standings(found, context.runs, diagnose_job) if finding.name not in given
    }
    has_fault = any(finding.is_fault and not isinstance(finding, Waiting) for finding in labels)
    findings = ranked(finding for finding in labels if finding.unmended.is_fault or finding.is_aside or not has_fault)
    texts: list[Words] = [[labels[finding], finding] for finding in findings]
    losses = runs_section(runs, attributes, is_of_one_job=False)
    sections = [
        losses.of(
            losses.rows,
            title="Runs: the last that did not complete",
            shown=losses.shown if any(run.cause for run in runs) else {},
            brief=lambda rows: [row for row in rows if row["cause"]][-_SHOWN_LOSSES:],
        ),
        findings_section(findings, texts),
        resources_section(jobs, (sizes[0] if len(sizes) == 1 else job_profile(asked.ledger, runs)).total),
        JOB.of(list(record_rows(Job, jobs, attributes)), columns=record_columns(Job, attributes)),
    ]
    states = Counter(job.outcome for job in jobs)
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    submit_lines = [] if sizes[1:] else [line for finding in findings for line in finding.submit_lines]
    title = f"Cluster {jobs[0].cluster} of {whose(jobs[0])}: {counts}"
    return Report(title, sections, _totals(jobs, runs), opening=texts, submit_lines=submit_lines)


def _standings(
    found: list[KnownJob], runs: Sequence[Run], diagnose_job: Callable[[KnownJob], list[Finding]]
) -> Iterator[tuple[Finding, str]]:
    """Let one job speak for all that stand alike: idle with the same requests, or held or failed for one cause."""
    alike: defaultdict[object, list[KnownJob]] = defaultdict(list)
    last_causes = {run.proc: run.cause for run in runs}
    for known in found:
        if (job := known.job).status in (Status.IDLE, Status.HELD) or (job.status == Status.COMPLETED and job.cause):
            requests = (job.cores, job.gpus, job.requested_memory_bytes, job.requested_disk_bytes)
            alike[
                job.status,
                job.cause,
                last_causes.get(job.proc) == Cause.BAD_HOST,
                job.status == Status.IDLE and requests,
            ].append(known)
    for members in nlargest(_MOST_STANDINGS, alike.values(), key=len):
        first, others = diagnose_job(members[0])[0], f" and {len(members) - 1:,} like it" if members[1:] else ""
        first.run_share = len(members) / len(found)
        yield first, f"Job {members[0].job.job_id}{others}:"


def _totals(jobs: list[Job], runs: list[Run]) -> list[Words]:
    if not runs:
        return []
    counts = f"{counted(len(jobs), 'job')} had {counted(sum(job.runs for job in jobs), 'run')}"
    core_hours = f"{sum(run.core_seconds or 0 for run in runs) / SECONDS_PER_HOUR:,.1f} core-hours"
    if unsized := [run.wall_seconds for run in runs if run.cores is None and run.wall_seconds]:
        core_hours = f"{duration(sum(unsized))} on an unknown number of cores, besides {core_hours}"
    sentences: list[Words] = [f"{counts}, and {core_hours}."]
    if seconds := sorted(run.wall_seconds or 0 for run in runs if run.outcome == Outcome.COMPLETED):
        span = f"{duration(seconds[0])} to {duration(seconds[-1])}"
        span = (
            f"{span}, and the median {duration(median(seconds))}" if seconds[0] < seconds[-1] else duration(seconds[0])
        )
        sentences.append(f"Completed runs took {span}.")
    return sentences


def whose(job: Job) -> str:
    return f"{job.owner or 'an unknown owner'} on {job.schedd or 'an unnamed schedd'}"


def runs_section(runs: list[Run], attributes: AttributeSettings, *, is_of_one_job: bool) -> Section:
    needless = {"job_id": is_of_one_job, "cores": len({run.cores for run in runs}) < 2}
    shown = {key: heading for key, heading in _RUN_HEADINGS.items() if not needless.get(key)}
    return RUNS_OF_JOB.of(
        list(record_rows(Run, runs, attributes)), columns=record_columns(Run, attributes), shown=shown
    )


def findings_section(findings: list[Finding], texts: Sequence[Words]) -> Section:
    return FINDINGS.of(
        [
            {"finding": finding.name, "text": text} | suggestions([finding])
            for finding, text in zip(findings, texts, strict=True)
        ]
    )


def resources_section(jobs: list[Job], total: Totals) -> Section:
    """Set requests against use. Cores and GPUs are means while executing, and the rest are peaks."""

    def most(name: str) -> float | None:
        return max(filter(None, (getattr(job, name) for job in jobs)), default=None)

    cores, gpus = most("cores"), most("gpus")
    # A parallel job's RequestCpus is that of each node.
    requested_cores = None if total.is_parallel else most("requested_cores")
    amounts = {
        "cores": (min(cores or 0, requested_cores or cores or 0) or None, product(total.cpu_efficiency, cores)),
        "memory": (
            most("own_memory_bytes") or most("requested_memory_bytes"),
            most("memory_bytes") if total.runs else None,
        ),
        "gpus": (gpus, product(total.gpu_efficiency, gpus)),
        "gpu_memory": (None, most("gpu_memory_bytes")),
        "disk": (most("own_disk_bytes") or most("requested_disk_bytes"), most("disk_bytes")),
    }
    rows: list[Row] = []
    for resource, (asked, used) in amounts.items():
        if asked or used:
            unit = resource if resource in ("cores", "gpus") else "bytes"
            texts = [
                amount if amount is None else size(amount) if unit == "bytes" else f"{round(amount, 2):g}"
                for amount in (asked, used)
            ]
            row = {"resource": resource, "unit": unit, "asked": asked, "used": used, "share": ratio(used, asked)}
            rows.append(
                row
                | {
                    "name": resource.replace("gpu", "GPU").replace("_", " "),
                    "asked_text": texts[0],
                    "used_text": texts[1],
                }
            )
    return RESOURCES.of(rows)
