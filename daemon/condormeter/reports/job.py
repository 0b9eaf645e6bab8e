"""`condormeter job`: one job, run by run."""

from collections import defaultdict

from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.live import live_ads
from condormeter.ledger.recorder import decode_evidence
from condormeter.model.evidence import Evidence, job_key
from condormeter.model.matching import is_same_job
from condormeter.model.reconcile import Rules, reconcile
from condormeter.model.records import MIB, OVERUSE_RATIO, Job, Run
from condormeter.model.sizing import cores_to_request, memory_to_request_bytes
from condormeter.reports.listings import JOB_KEYS, RUN_KEYS, record_rows
from condormeter.reports.report import Report, Section, TimeLine
from condormeter.reports.selection import Selection
from condormeter.text import counted, duration

_GOOD_EFFICIENCY = 0.7
_BAR_CHARACTERS = 30
_COLUMNS = {
    "wait_seconds": "Waited",
    "start_time": "Start",
    "wall_seconds": "Wall",
    "time_line": "Time line",
    "host": "Host",
    "cores": "Cores",
    "cpu_efficiency": "Effic.",
    "energy_wh": "Est. Wh",
    "outcome": "Outcome",
    "reason": "Reason",
}


def job_report(ledger: Ledger, selection: Selection, cluster: int, proc: int, rules: Rules) -> Report:
    found = [
        (job, runs)
        for job, runs in _find(ledger, cluster, proc, rules)
        if selection.admits(job.owner, job.group, job.schedd)
    ]
    if not found:
        raise CondormeterError(f"there is no record of job {cluster}.{proc}. If it was routed, its copy has another id")
    schedds = sorted({job.schedd or "an unnamed schedd" for job, _ in found})
    if len(schedds) > 1:
        raise CondormeterError(f"job {cluster}.{proc} exists on {' and '.join(schedds)}; choose with --schedd")
    job, runs = max(found, key=lambda each: each[0].end_time)
    verdict = _verdict(job, runs)
    first_time = job.submit_time or (runs[0].start_time if runs else job.end_time)
    rows = [
        row | {"time_line": _bar(run, first_time, max(job.end_time, runs[-1].end_time))}
        for run, row in zip(runs, record_rows(runs, RUN_KEYS), strict=True)
    ]
    summary = [row | {"verdict": " ".join(verdict)} for row in record_rows([job], JOB_KEYS)]
    return Report(
        f"Job {job.job_id} of {job.owner or 'an unknown owner'} on {schedds[0]}: {job.status}",
        [Section("runs", "", rows, RUN_KEYS, _COLUMNS), Section.of("job", "", summary, {})],
        verdict,
        [f"This id was used {len(found)} times; this is the latest job."] if len(found) > 1 else [],
        lambda: [
            TimeLine(
                "Time line",
                [(f"{number}. {run.host or 'unknown host'}", _stretches(run)) for number, run in enumerate(runs, 1)],
            )
        ],
    )


def _find(ledger: Ledger, cluster: int, proc: int, rules: Rules) -> list[tuple[Job, list[Run]]]:
    known = [
        decode_evidence(body)
        for (body,) in ledger.rows("SELECT body FROM evidence WHERE job_key = ?", job_key(cluster, proc))
    ]
    for ad in live_ads(ledger, (cluster, proc)):
        latest = Evidence([ad], [])
        if same := next((evidence for evidence in known if is_same_job(evidence, latest)), None):
            same.absorb(latest)
        else:
            known.append(latest)
    pools = dict(ledger.rows("SELECT name, pool FROM schedds"))
    found = [(job, runs) for job, runs in (reconcile(evidence, rules) for evidence in known) if job]
    for job, runs in found:
        for record in (job, *runs):
            record.pool = pools.get(job.schedd)
    return found


def _stretches(run: Run) -> list[tuple[int, int, str]]:
    return [
        (run.start_time - round(run.wait_seconds or 0), run.start_time, "waiting"),
        (run.start_time, run.end_time, run.outcome),
    ]


def _bar(run: Run, first_time: int, last_time: int) -> str:
    waited, began, ended = (
        max(0, (time - first_time) * (_BAR_CHARACTERS - 1) // max(1, last_time - first_time))
        for time in (run.start_time - round(run.wait_seconds or 0), run.start_time, run.end_time)
    )
    return " " * waited + "·" * (began - waited) + "█" * (ended - began + 1)


def _verdict(job: Job, runs: list[Run]) -> list[str]:
    if not runs:
        return [f"It {'never ran' if job.has_ended else 'has not run yet'}."]
    waited = "" if job.wait_seconds is None else f", and waited for {duration(job.wait_seconds)}"
    wall = "an unknown time" if job.wall_seconds is None else duration(job.wall_seconds)
    verdict = [f"It ran {'once' if job.runs == 1 else f'{job.runs} times'}, for {wall}{waited}."]
    lost: defaultdict[str, float] = defaultdict(float)
    for run in runs:
        if run.outcome not in ("completed", "running") and run.wall_seconds:
            lost[run.outcome] += run.wall_seconds
    if lost:
        parts = ", ".join(f"{duration(seconds)} {outcome}" for outcome, seconds in lost.items())
        verdict.append(
            f"{sum(lost.values()) / (job.wall_seconds or 1):.0%} of that went to runs that did not complete ({parts})."
        )
    verdict.append(_judge_cpu(job))
    if (
        job.memory_bytes
        and (memory_bytes := memory_to_request_bytes(job.memory_bytes)) < (job.requested_memory_bytes or 0) / 2
    ):
        verdict.append(f"It asked for far more memory than it used: request_memory = {memory_bytes // MIB} would do.")
    if job.energy_wh is not None:
        verdict.append(
            f"Energy is an estimate: {job.energy_wh:,.2f} Wh, covering {job.energy_coverage or 0:.0%} of core-hours."
        )
    return verdict


def _judge_cpu(job: Job) -> str:
    efficiency, cores = job.cpu_efficiency, job.cores
    if efficiency is None or not cores:
        return "Its CPU efficiency is unknown: HTCondor has given no figure."
    used = f"It kept {efficiency * cores:.2f} of its {counted(cores, 'core')} busy ({efficiency:.0%})"
    needed = cores_to_request(efficiency * cores)
    if efficiency > OVERUSE_RATIO:
        return f"{used}, which is more than it held. Set request_cpus = {needed}."
    if efficiency >= _GOOD_EFFICIENCY:
        return f"{used}, which is good."
    return f"{used}. " + (
        f"Set request_cpus = {needed}." if needed < cores else "Look for waits on disks or the network."
    )
