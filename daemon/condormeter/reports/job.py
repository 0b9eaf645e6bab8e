"""`condormeter job`: the verdict on one job or one cluster, and the evidence for it."""

from collections import Counter
from collections.abc import Callable, Iterator

from condormeter.errors import CondormeterError, NotFoundError
from condormeter.ledger.database import Ledger
from condormeter.ledger.gauges import pool_scarcity
from condormeter.ledger.jobs import KnownJob, jobs_with_id
from condormeter.ledger.running import running_now
from condormeter.model.diagnosis.diagnose import Standing, diagnose
from condormeter.model.diagnosis.profile import Profile
from condormeter.model.diagnosis.scarcity import Scarcity
from condormeter.model.diagnosis.waiting import Match
from condormeter.model.facts import Job, Outcome, Run, Status
from condormeter.model.running.jobs import EXECUTION_BEGINS, RunState
from condormeter.model.running.snapshot import snapshot
from condormeter.model.runs.evidence import job_key
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.reports.advice import finding_row
from condormeter.reports.cluster import cluster_report
from condormeter.reports.coverage import with_coverage_notes
from condormeter.reports.job_name import JobName
from condormeter.reports.job_tables import RUN_COLUMNS, resources_section, runs_section, whose
from condormeter.reports.report import Report, Section
from condormeter.reports.rows import keys_of, record_rows, site_values
from condormeter.reports.selection import Selection
from condormeter.reports.time_line import Stretch, lanes, time_line_chart, time_line_section
from condormeter.settings.sections import Settings
from condormeter.text import duration, energy, size

Matcher = Callable[[Job], Match | None]
_CLUSTER_SECONDS = 30 * SECONDS_PER_DAY
"""Jobs with one cluster id that were submitted further apart are of two clusters."""


@with_coverage_notes
def job_report(
    ledger: Ledger, selection: Selection, settings: Settings, name: JobName, matcher: Matcher = lambda _: None
) -> Report:
    found, uses = _find(ledger, selection, settings, name)
    scarcity = pool_scarcity(ledger) or Scarcity()
    if len(found) == 1:
        report = _one_job(found[0], _standing(ledger, settings, found[0], matcher), scarcity, settings)
        report.findings += _present_run(ledger, selection, settings, found[0].job)
    else:
        report = cluster_report(found, lambda known: _standing(ledger, settings, known, matcher), scarcity, settings)
    if uses > 1:
        report.notes.append(f"This id was used {uses} times; this is the latest. Give a GlobalJobId for another.")
    return report


def _find(ledger: Ledger, selection: Selection, settings: Settings, name: JobName) -> tuple[list[KnownJob], int]:
    """The latest job or cluster of that name, and how often the id was used."""
    known = jobs_with_id(ledger, name.cluster, name.proc, settings.policy)
    known = [each for each in known if selection.admits(each.job)]
    found = [each for each in known if name.fits(each.job, each.global_id)]
    if not found and (others := [each.global_id for each in known if each.global_id]) and name.queued_time:
        raise NotFoundError(f"there is no record of that job; the id {name} belongs to {', '.join(others[:5])}")
    if not found:
        raise NotFoundError(
            f"there is no record of job {name}. The ledger lacks a job that has only waited, or was submitted on hold. "
            "With --pool, the queue and the history are searched; with --from, a job's own log. "
            "If it was routed, its copy has another id"
        )
    schedds = sorted({each.job.schedd or "an unnamed schedd" for each in found})
    if len(schedds) > 1:
        raise CondormeterError(f"job {name} exists on {' and '.join(schedds)}; choose with --schedd")
    found.sort(key=lambda each: each.job.end_time)
    latest = found[-1].job
    by_proc = {
        each.job.proc: each
        for each in found
        if abs((each.job.submit_time or 0) - (latest.submit_time or 0)) < _CLUSTER_SECONDS or not each.job.submit_time
    }
    return [by_proc[proc] for proc in sorted(by_proc)], max(Counter(each.job.proc for each in found).values())


def _standing(ledger: Ledger, settings: Settings, known: KnownJob, matcher: Matcher) -> Standing:
    job, standing = known.job, Standing(known.job)
    if job.status == Status.IDLE:
        standing.idle_seconds, standing.match = max(0, known.asked_time - job.end_time), matcher(job)
    elif job.status == Status.RUNNING:
        limits = settings.alerts
        for each in running_now(ledger, settings.policy, job_key(job.cluster, job.proc)):
            sample, before, used = each.job.sample, each.job.previous_sample, each.job.recent_used_cores
            if (
                each.schedd != job.schedd
                or not (sample and before)
                or used is None
                or each.job.state != RunState.RUNNING
            ):
                continue
            if used < limits.stalled_cores and (sample.active_seconds or 0) >= limits.grace_seconds:
                since = (each.job.broken_rules or {}).get("stalled", before)
                standing.stalled_seconds = (sample.active_seconds or 0) - (since.active_seconds or 0)
    return standing


def _present_run(ledger: Ledger, selection: Selection, settings: Settings, job: Job) -> Iterator[str]:
    for each in running_now(ledger, settings.policy, job_key(job.cluster, job.proc)) if not job.has_ended else ():
        now = snapshot(each.job, each.time, settings.policy.energy)
        if each.schedd == job.schedd and now.cpu_efficiency is not None:
            is_whole = now.recent_cpu_efficiency is None or each.job.previous_sample == EXECUTION_BEGINS
            lately = "" if is_whole else f", and {now.recent_cpu_efficiency:.0%} lately"
            age = f"At {selection.local(each.time)}, that figure was {duration(now.sample_age_seconds or 0)} old."
            yield f"Its present run has a CPU efficiency of {now.cpu_efficiency:.0%} overall{lately}. {age}"


def _one_job(known: KnownJob, standing: Standing, scarcity: Scarcity, settings: Settings) -> Report:
    job, runs, site_names = known.job, known.runs, settings.attributes.names
    findings, stretches = (
        diagnose(Profile.of(runs), scarcity, standing),
        lanes(job, runs, known.holds, known.asked_time),
    )
    opening, history = [each.text for each in findings], _history(job, runs, stretches)
    summary = [row | {"verdict": " ".join(opening + history)} for row in record_rows(Job, [job], site_names)]
    shown_runs = runs_section(runs, site_names, {key: RUN_COLUMNS[key] for key in list(RUN_COLUMNS)[1:]})
    # The verdict has quoted this reason already.
    shown_runs.brief = [
        row | {"reason": None} if row["reason"] == job.reason else row for row in shown_runs.brief or []
    ]
    sections = [
        shown_runs,
        Section.of("findings", "", list(map(finding_row, findings)), {}),
        resources_section([job], runs),
        time_line_section(stretches, runs, place=2),
        Section("job", "", summary, keys_of(Job, list(site_values(job.tags, job.fields)), "verdict"), {}),
        _requirements_section(standing.match),
    ]
    has_failed = job.status == Status.COMPLETED and job.cause is not None
    return Report(
        f"Job {job.job_id} of {whose(job)}: {'failed' if has_failed else job.status}",
        sections,
        history,
        charts=lambda: [time_line_chart(stretches, runs)] if any(stretches) else [],
        opening=opening,
        submit_lines=[line for each in findings for line in each.submit_lines],
    )


def _requirements_section(match: Match | None) -> Section:
    rows = [
        {"machines": each.machines, "clause": each.text, "asked": each.asked, "offered": each.offered}
        for each in (match.clauses if match and match.machines else ())
    ]
    shown = {"machines": "Machines", "clause": "That meet"} if match and rows and not match.suitable else {}
    return Section("requirements", "Requirements", rows, ("clause", "machines", "asked", "offered"), shown, place=1)


def _history(job: Job, runs: list[Run], stretches: list[list[Stretch]]) -> list[str]:
    if all(run.outcome == Outcome.NOT_STARTED for run in runs):
        return []
    # A log's wait takes in the input transfer, which the time line sets apart.
    seconds = sum(
        end - start for lane in stretches[: len(runs)] for start, end, kind in lane if kind in ("waiting", "held")
    )
    waited = f", and waited for {duration(seconds)}" if seconds else ""
    wall = "an unknown time" if job.wall_seconds is None else duration(job.wall_seconds)
    verb = "ran" if job.has_ended else "has run"
    sentences = [f"It {verb} {'once' if job.runs == 1 else f'{job.runs} times'}, for {wall}{waited}."]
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
