"""All the evidence about one job, made into that job and its runs."""

import re
from bisect import bisect_right
from operator import attrgetter

from msgspec import Struct, structs

from condormeter.model.chain import in_time_order, runs_from_ads
from condormeter.model.energy import EnergyModel
from condormeter.model.events import Hold, Story, merge_events, tell
from condormeter.model.evidence import (
    COMPLETED,
    HELD,
    REMOVED,
    STATUS_NAMES,
    UNIVERSE_NAMES,
    Evidence,
    JobLog,
    Observation,
    Source,
)
from condormeter.model.job_types import job_type
from condormeter.model.matching import zone_error_seconds
from condormeter.model.merging import merge_runs
from condormeter.model.records import MAX_RUN_SECONDS, MIB, Job, Run, as_json, to_bytes


class Rules(Struct, frozen=True):
    energy: EnergyModel = EnergyModel()
    job_type_pattern: re.Pattern[str] | None = None


def reconcile(evidence: Evidence, rules: Rules) -> tuple[Job | None, list[Run]]:
    """There is no job when a routed copy counts in its place."""
    ads, logs = in_time_order(evidence.observations), evidence.logs
    if _last_word(ads).counted_elsewhere if ads else any(log.counted_elsewhere for log in logs):
        return None, []
    job = _job_from_ad(_last_word(ads)) if ads else Job(cluster=logs[0].cluster, proc=logs[0].proc)
    runs = runs_from_ads([ad for ad in ads if not ad.counted_elsewhere])
    story = _add_logs(job, runs, logs, has_ads=bool(ads)) if logs else None
    if job.universe == "scheduler":
        job.cores = 0.0
        for run in runs:
            run.cores, run.cpu_seconds, run.measured_core_seconds = 0.0, None, None
    if job.dag_node and not job.job_type:
        job.job_type = job_type(job.dag_node, rules.job_type_pattern)
    _add_waits(job, runs, ads, story)
    for run in runs:
        if run.end_time - run.start_time > MAX_RUN_SECONDS:
            run.start_time, run.wall_seconds, run.measured_core_seconds = run.end_time, None, None
        _inherit(run, job)
        rules.energy.charge(run)
    _add_up(job, runs)
    return job, runs


def _last_word(ads: list[Observation]) -> Observation:
    if len(ads) == 1:
        return ads[0]
    final = [ad for ad in ads if ad.is_stopped and ad.status in (COMPLETED, REMOVED)]
    return final[0] if final else ads[-1]


def _job_from_ad(ad: Observation) -> Job:
    is_final = ad.is_stopped and ad.status in (COMPLETED, REMOVED)
    still_stopping = not is_final and (ad.status in (COMPLETED, REMOVED) or ad.source is not Source.QUEUE)
    exited = is_final and ad.status == COMPLETED
    return Job(
        schedd=ad.schedd,
        owner=ad.owner,
        group=ad.group,
        tags=as_json(ad.tags),
        cluster=ad.cluster,
        proc=ad.proc,
        batch=ad.batch,
        universe=UNIVERSE_NAMES.get(ad.universe or 0),
        dag=ad.dag,
        dag_node=ad.dag_node,
        dagman_id=ad.dagman_id,
        job_type=ad.job_type,
        fields=as_json(ad.fields),
        end_time=ad.completion_time or ad.seen_time or ad.submit_time or 0,
        cores=ad.cores,
        gpus=ad.gpus,
        requested_memory_bytes=to_bytes(ad.requested_memory_mib, MIB),
        memory_bytes=to_bytes(ad.resident_kib, 1024),
        exit_code=ad.exit_code if exited else None,
        exit_signal=ad.exit_signal if exited else None,
        submit_time=ad.submit_time,
        status="unknown" if still_stopping else STATUS_NAMES[ad.status],
        virtual_memory_bytes=to_bytes(ad.virtual_kib, 1024),
        dag_parents=ad.dag_parents,
    )


def _add_logs(job: Job, runs: list[Run], logs: list[JobLog], *, has_ads: bool) -> Story:
    for name in ("schedd", "owner", "batch", "dag", "dag_node", "dagman_id"):
        if getattr(job, name) is None:
            setattr(job, name, min(filter(None, map(attrgetter(name), logs)), default=None))
    if not has_ads and any(log.is_dagman for log in logs):
        job.universe = "scheduler"
    submit_times = [log.submit_time for log in logs]
    if job.submit_time is None:
        job.submit_time = min(filter(None, submit_times), default=None)
    errors = [zone_error_seconds(submit_time, job.submit_time) for submit_time in submit_times]
    story = tell(merge_events([_shifted(log, -error) for log, error in zip(logs, errors, strict=True)]))
    if not job.has_ended and (not has_ads or story.final or story.last_time > job.end_time):
        job.status, job.end_time = story.status, story.last_time
        if story.final is not None:
            job.exit_code, job.exit_signal = story.final.exit_code, story.final.exit_signal
    runs[:] = merge_runs(runs, story.runs) if runs else story.runs
    if not has_ads and runs:
        job.cores, job.gpus, job.requested_memory_bytes = runs[-1].cores, runs[-1].gpus, runs[-1].requested_memory_bytes
        job.memory_bytes = max((run.memory_bytes for run in runs if run.memory_bytes is not None), default=None)
    return story


def _shifted(log: JobLog, seconds: int) -> JobLog:
    if not seconds:
        return log
    return structs.replace(log, events=[structs.replace(event, time=event.time + seconds) for event in log.events])


def _add_waits(job: Job, runs: list[Run], ads: list[Observation], story: Story | None) -> None:
    """A run's wait is all the time since the job was submitted or last ran. Its held part is not always known."""
    holds = story.holds if story else _holds_seen(ads)
    since = job.submit_time
    holds_before = 0
    hold_counts = {ad.start_time: ad.holds or 0 for ad in reversed(ads)}
    for run in runs:
        holds_now = hold_counts.get(run.start_time, holds_before)
        if since is not None:
            run.wait_seconds = float(max(0, run.start_time - since))
            overlaps = [min(end or run.start_time, run.start_time) - max(begin, since) for begin, end in holds]
            held_seconds = float(sum(seconds for seconds in overlaps if seconds > 0))
            is_known = (
                story
                or held_seconds
                or (holds_now == holds_before if run.start_time in hold_counts else not ads[-1].holds)
            )
            run.held_seconds = held_seconds if is_known else None
        since, holds_before = run.end_time, holds_now


def _holds_seen(ads: list[Observation]) -> list[Hold]:
    """A release that no poll saw is taken to be the next start, which is less than a poll later."""
    changes = sorted({(ad.status_time, ad.status) for ad in ads if ad.status_time and ad.is_stopped})
    ends = [time for time, _ in changes[1:]]
    holds: list[Hold] = []
    for index, (time, status) in enumerate(changes):
        if status == HELD:
            later = bisect_right(ads, time, key=lambda ad: ad.start_time or 0)
            starts = [ad.start_time or 0 for ad in ads[later : later + 1]]
            holds.append((time, min(starts + ends[index : index + 1], default=None)))
    return holds


def _inherit(run: Run, job: Job) -> None:
    if run.schedd is None:  # It has no ad of its own.
        run.schedd, run.group, run.tags, run.fields = job.schedd, job.group, job.tags, job.fields
    run.cluster, run.proc, run.batch, run.universe = job.cluster, job.proc, job.batch, job.universe
    run.dag, run.dag_node, run.dagman_id = job.dag, job.dag_node, job.dagman_id
    run.job_type, run.owner = job.job_type, job.owner


def _add_up(job: Job, runs: list[Run]) -> None:
    if not runs:
        job.wall_seconds = job.core_seconds = 0.0
    for run in runs:
        core_seconds = run.core_seconds
        job.runs += run.attempts
        job.host = run.host
        job.wall_seconds = _add(job.wall_seconds, run.wall_seconds)
        job.suspended_seconds = _add(job.suspended_seconds, run.suspended_seconds)
        job.wait_seconds = _add(job.wait_seconds, run.wait_seconds)
        job.held_seconds = _add(job.held_seconds, run.held_seconds)
        job.cpu_seconds = _add(job.cpu_seconds, run.cpu_seconds)
        job.core_seconds = _add(job.core_seconds, core_seconds)
        if run.measured_core_seconds:
            job.measured_cpu_seconds = _add(job.measured_cpu_seconds, run.cpu_seconds)
            job.measured_core_seconds = _add(job.measured_core_seconds, run.measured_core_seconds)
        if run.energy_wh is not None:
            job.energy_wh = _add(job.energy_wh, run.energy_wh)
            job.co2_grams = _add(job.co2_grams, run.co2_grams)
            job.energy_core_seconds = _add(job.energy_core_seconds, core_seconds)


def _add(total: float | None, part: float | None) -> float | None:
    return total if part is None else part if total is None else total + part
