"""All the evidence about one job, made into that job and its runs."""

import re
from collections.abc import Callable
from itertools import pairwise
from operator import attrgetter
from typing import Any

from msgspec import Struct, structs

from condormeter.model.dags.files import job_type
from condormeter.model.declaration import Scope, Total, facts_of
from condormeter.model.facts import MAX_RUN_SECONDS, Cause, Job, Run, Status, as_json
from condormeter.model.runs.attempts import GPU_REPORT_SECONDS
from condormeter.model.runs.causes import Reason, classify
from condormeter.model.runs.chain import in_time_order, runs_from_ads
from condormeter.model.runs.doubts import believed_ads, drop_impossible_runs, drop_unseen_runs
from condormeter.model.runs.events import Hold, LoggedJob, merge_events, runs_from_events
from condormeter.model.runs.evidence import (
    AD_FACTS,
    FINAL_STATUSES,
    STATUS_NAMES,
    UNIVERSE_NAMES,
    Evidence,
    JobLog,
    JobStatus,
    Observation,
    Source,
    copy_facts,
    first_doubt,
)
from condormeter.model.runs.matching import in_right_zone
from condormeter.model.runs.measures import EnergyModel, add_last_hold, add_waits, all_holds, measure_execution
from condormeter.model.runs.merging import improve_from_log, merge_runs
from condormeter.model.runs.outcomes import last_hold
from condormeter.model.runs.published import add_restored_runs
from condormeter.model.runs.sample import DEFAULT_UPDATE_SECONDS, is_possible_cpu
from condormeter.model.runs.series import end_series, measure_phases
from condormeter.model.runs.sized import apply_sizes
from condormeter.model.units import KIB, to_bytes, total

_INHERITED = ("owner", "cluster", "proc", "batch", "universe", "dag", "dag_node", "dagman_id", "job_type", "executable")
inherited = attrgetter(*_INHERITED)
"""What all of a job's runs take from the job."""
_MOST_GPU_EFFICIENCY = 1.2
"""A GPU cannot be more than busy. The monitor's timing can add a little."""
_JOB_FACTS = facts_of(Job)
_SUMMED = [name for name, fact in _JOB_FACTS.items() if fact.total is Total.SUM]
_PEAKS_AND_LASTS = [
    (name, fact.total is Total.LAST) for name, fact in _JOB_FACTS.items() if fact.total in (Total.PEAK, Total.LAST)
]
_OF_RUNS_ALONE = [(name, is_last) for name, is_last in _PEAKS_AND_LASTS if _JOB_FACTS[name].scope is Scope.THIS_RUN]
_OF_THE_LAST_AD = [fact for fact in AD_FACTS.values() if fact.name in _JOB_FACTS and fact.scope is not Scope.THIS_RUN]
TOTALS = ("runs", "measured_core_seconds", "energy_core_seconds", *_SUMMED, *dict(_OF_RUNS_ALONE))
"""The totals that `add_up` sets for a job that has ads."""


class Policy(Struct, frozen=True):
    """The settings that bear on what is made of evidence."""

    energy: EnergyModel = EnergyModel()
    job_type_pattern: re.Pattern[str] | None = None
    cpu_update_seconds: float = DEFAULT_UPDATE_SECONDS
    limits_of: Callable[[Any], Any] | None = None
    """Gives the alert thresholds for a job."""
    host_limits: Any = None


def reconcile(evidence: Evidence, policy: Policy) -> tuple[Job | None, list[Run]]:
    """Work out a job and its runs. There is no job when a routed copy counts in its place."""
    ads, logs, earliest_time = _believed(evidence)
    last_ad = _last_ad(ads) if ads else None
    if _is_counted_elsewhere(ads, logs):
        return None, []
    if not ads and not logs:
        runs = add_restored_runs([], evidence.restored_runs)
        return structs.replace(evidence.restored_job or _job_of(runs)), runs
    job = _job_from_ad(last_ad) if last_ad else Job(cluster=logs[0].cluster, proc=logs[0].proc)
    runs = runs_from_ads([ad for ad in ads if not ad.counted_elsewhere])
    job.doubt = first_doubt(ads)
    if runs[1:] and (doubt := drop_impossible_runs(runs, earliest_time)):
        job.doubt = job.doubt or doubt
    if evidence.earlier is None and (doubt := drop_unseen_runs(runs, ads)):
        job.doubt = job.doubt or doubt
    logged = _add_logs(job, runs, logs, ads) if logs else None
    if evidence.restored_runs:
        runs = add_restored_runs(runs, evidence.restored_runs)
    if job.dag_node and not job.job_type:
        job.job_type = job_type(job.dag_node, policy.job_type_pattern)
    if logged is not None:
        _drop_repeated_gpu_usage(runs)
    add_waits(job, runs, ads, logged)
    if evidence.earlier is not None:
        runs = [run for run in runs if run.start_time >= evidence.earlier.before_time]
        job = structs.replace(job, **evidence.earlier.totals)
    if job.universe == "scheduler":
        job.cores = 0.0
    for run in runs:
        _finish(run, job, policy)
    if (job.sized_memory_bytes is not None or job.sized_disk_bytes) and evidence.earlier is None:
        apply_sizes(job, runs)
    add_up(job, runs, has_ads=bool(ads))
    add_last_hold(job, runs, ads, logged)
    _explain(job, runs, last_ad, logged)
    if evidence.restored_job is not None and not job.has_ended:
        return structs.replace(evidence.restored_job), [run for run in runs if run.has_ended]
    return job, runs


def holds_of(evidence: Evidence) -> list[Hold]:
    """Return a job's holds in order of time."""
    ads, logs, _ = _believed(evidence)
    submit_time = ads[-1].submit_time if ads else min(filter(None, (log.submit_time for log in logs)), default=None)
    return all_holds(ads, _read_logs(logs, ads, submit_time) if logs else None)


def _believed(evidence: Evidence) -> tuple[list[Observation], list[JobLog], int]:
    """Return the ads in order of time, the logs, and the time before which nothing happened to the job."""
    if not evidence.observations:
        return [], evidence.logs, 0
    ads, earliest_time = believed_ads(evidence.observations)
    # An owner can write anything into a log, so another's has no say.
    logs = [log for log in evidence.logs if None in (log.owner, ads[0].owner) or log.owner == ads[0].owner]
    return in_time_order(ads), logs, earliest_time


def _is_counted_elsewhere(ads: list[Observation], logs: list[JobLog]) -> bool:
    if not ads:
        return any(log.counted_elsewhere for log in logs)
    return _last_ad(ads).counted_elsewhere and not any(ad.host and not ad.counted_elsewhere for ad in ads)


def _read_logs(logs: list[JobLog], ads: list[Observation], submit_time: int | None) -> LoggedJob:
    return runs_from_events(merge_events([in_right_zone(log, ads, submit_time) for log in logs]))


def _last_ad(ads: list[Observation]) -> Observation:
    """Return the ad that tells how the job stands. An older snapshot does not reopen a job that has ended."""
    return next((ad for ad in ads if ad.is_final), ads[-1]) if len(ads) > 1 else ads[0]


def _job_from_ad(ad: Observation) -> Job:
    is_final = ad.is_final
    is_stopping = not is_final and (ad.status in FINAL_STATUSES or ad.source is not Source.QUEUE)
    has_exited = is_final and ad.status == JobStatus.COMPLETED
    job = Job(
        schedd=ad.schedd,
        owner=ad.owner,
        group=ad.group,
        tags=as_json(ad.tags),
        fields=as_json(ad.fields),
        cluster=ad.cluster,
        proc=ad.proc,
        batch=ad.batch,
        executable=ad.executable,
        universe=UNIVERSE_NAMES.get(ad.universe),
        dag=ad.dag,
        dag_node=ad.dag_node,
        dagman_id=ad.dagman_id,
        job_type=ad.job_type,
        end_time=ad.completion_time or ad.seen_time or ad.submit_time or 0,
        cores=ad.cores,
        gpus=ad.gpus,
        exit_code=ad.exit_code if has_exited else None,
        exit_signal=ad.exit_signal if has_exited else None,
        submit_time=ad.submit_time,
        status=Status.UNKNOWN if is_stopping else STATUS_NAMES[ad.status],
        virtual_memory_bytes=to_bytes(ad.virtual_kib, KIB),
        dag_parents=ad.dag_parents,
        remote_pool=ad.remote_pool,
    )
    copy_facts(_OF_THE_LAST_AD, ad, job)
    return job


def _explain(job: Job, runs: list[Run], ad: Observation | None, logged: LoggedJob | None) -> None:
    """Give the job the reason for which it is held, or was removed. One that was held until then keeps the hold's."""
    if job.status in (Status.HELD, Status.REMOVED):
        if ad is not None and STATUS_NAMES[ad.status] == job.status:
            hold = last_hold(ad) if JobStatus.HELD in (ad.status, ad.last_status) else Reason()
            (hold if any(hold) else Reason(ad.remove_reason)).give_to(job)
            has_ended_a_run = bool(runs) and (runs[-1].reason, runs[-1].reason_code) == hold[:2]
            job.is_held_without_run = (any(hold) and not has_ended_a_run) or None
        elif logged is not None and (event := logged.standing_hold or logged.final):
            Reason(event.reason, event.reason_code, event.reason_subcode).give_to(job)
            job.is_held_without_run = (event is logged.standing_hold and not logged.has_hold_ended_a_run) or None
    classify(job)
    if job.status == Status.HELD and runs and runs[-1].cause == Cause.OUTGREW_SIZE and not job.is_held_without_run:
        job.cause = Cause.OUTGREW_SIZE


def _job_of(runs: list[Run]) -> Job:
    """Make a job of restored runs, where nothing else is known of it."""
    names = (*_INHERITED, "pool", "schedd", "group", "tags", "fields", "end_time")
    job = Job(status=Status.UNKNOWN, **{name: getattr(runs[-1], name) for name in names})
    add_up(job, runs, has_ads=False)
    return job


def _add_logs(job: Job, runs: list[Run], logs: list[JobLog], ads: list[Observation]) -> LoggedJob:
    for name in ("schedd", "owner", "batch", "dag", "dag_node", "dagman_id", "submit_time"):
        if getattr(job, name) is None:
            for log in logs:
                if (value := getattr(log, name)) and value <= (getattr(job, name) or value):
                    setattr(job, name, value)
    if not (ads and ads[0].dag):
        # A job's own log names only the directory that it lies in.
        job.dag = min((log.dag for log in logs if (log.dag or "").endswith(".dag") and log.dag), default=job.dag)
    if not ads and any(log.is_dagman or log.is_parallel for log in logs):
        job.universe = "scheduler" if any(log.is_dagman for log in logs) else "parallel"
    logged = _read_logs(logs, ads, job.submit_time)
    if not job.has_ended and (not ads or logged.final or logged.last_time > job.end_time):
        job.status, job.end_time = logged.status, logged.last_time
        if logged.final is not None:
            job.exit_code, job.exit_signal = logged.final.exit_code, logged.final.exit_signal
    runs[:] = merge_runs(runs, logged.runs, improve_from_log) if runs else logged.runs
    return logged


def _drop_repeated_gpu_usage(runs: list[Run]) -> None:
    """Drop GPU usage that a short run has only repeated from the run before. A log gives two decimals."""
    for earlier, run in reversed(list(pairwise(runs))):
        is_repeated = run.gpu_usage is not None and abs(run.gpu_usage - (earlier.gpu_usage or -1)) < 0.01
        if is_repeated and run.end_time - run.start_time < GPU_REPORT_SECONDS:
            run.gpu_usage = run.gpu_memory_bytes = None


def _finish(run: Run, job: Job, policy: Policy) -> None:
    if job.universe == "scheduler":
        run.cores, run.cpu_seconds, run.measured_core_seconds = 0.0, None, None
    if run.end_time - run.start_time > MAX_RUN_SECONDS:
        run.start_time, run.wall_seconds, run.measured_core_seconds = run.end_time, None, None
    if run.cpu_seconds and not is_possible_cpu(run.cpu_seconds, run.wall_seconds or MAX_RUN_SECONDS, run.cores):
        run.cpu_seconds = run.system_cpu_seconds = run.measured_core_seconds = None
    run.pool = None  # That of a restored run gives way to the ledger's own.
    if run.remote_pool is None:
        run.remote_pool = job.remote_pool
    if run.schedd is None:  # It has no ad of its own.
        run.group, run.tags, run.fields = job.group, job.tags, job.fields
    run.schedd = job.schedd or run.schedd
    for name in _INHERITED:
        setattr(run, name, getattr(job, name))
    if run.cores != 0:
        run.allocated_memory_bytes = (
            run.allocated_memory_bytes or run.requested_memory_bytes or job.requested_memory_bytes
        )
    if run.gpus and (run.gpu_usage or 0) > run.gpus * _MOST_GPU_EFFICIENCY:
        run.gpu_usage = None
    measure_execution(run)
    if run.series:
        end_series(run)
        measure_phases(run)
    classify(run)
    if run.energy_wh is None:  # A restored run has its energy, and not the watts from which that came.
        policy.energy.charge(run)


def add_up(job: Job, runs: list[Run], *, has_ads: bool) -> None:
    """Add the runs to the job's totals. What an ad says of the whole job is not taken from its runs."""
    if not runs and not job.runs:
        job.wall_seconds = job.core_seconds = 0.0
    for run in runs:
        job.runs += run.attempts
        for name in _SUMMED:
            if (amount := getattr(run, name)) is not None:
                setattr(job, name, (getattr(job, name) or 0) + amount)
        for name, is_last in _OF_RUNS_ALONE if has_ads else _PEAKS_AND_LASTS:
            value = getattr(run, name)
            if is_last or (value is not None and value >= (getattr(job, name) or 0)):
                setattr(job, name, value)
        if run.measured_core_seconds:
            job.measured_core_seconds = total(job.measured_core_seconds, run.measured_core_seconds)
        if run.energy_wh is not None:
            job.energy_core_seconds = total(job.energy_core_seconds, run.core_seconds)
