"""The alert rules. config/condormeter.toml explains their thresholds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter

from condormeter.alerts.commands import hold_commands, hold_idle_commands
from condormeter.alerts.rule import BadputRule, Rule, RunningRule, advice_on_loss, batch_breach, diagnosis_of, job_name
from condormeter.alerts.scene import Scene
from condormeter.ledger.alerts import load_alerts
from condormeter.ledger.daemons import DAEMONS
from condormeter.ledger.rollups.hosts import host_faults
from condormeter.ledger.usage import lost_runs, restarting_jobs
from condormeter.ledger.waiting import polled_waiting_jobs
from condormeter.model.alerts import DAEMON_ADS, WORST_JOBS, Breach, Subject, SubjectKind
from condormeter.model.daemons import DaemonKind, DaemonVerdict, judge
from condormeter.model.diagnosis.findings.badput import Failed, Held, OutOfDisk, OutOfMemory, TransferFailed
from condormeter.model.diagnosis.findings.cores import IdleCores, IdlePhase, Overuse
from condormeter.model.diagnosis.findings.gpus import IdleGpus
from condormeter.model.diagnosis.findings.memory import ExcessMemory
from condormeter.model.diagnosis.findings.stalled import Stalled, stalled_seconds, uses_no_cpu
from condormeter.model.diagnosis.findings.transfers import TransferBound
from condormeter.model.diagnosis.findings.waiting import Unmatchable
from condormeter.model.diagnosis.hosts import HOST_CAUSES, HostVerdict
from condormeter.model.diagnosis.profile import Ending, Profile, Scarcity
from condormeter.model.facts import Run
from condormeter.model.matching import why_unmatchable
from condormeter.model.running.jobs import RunningJob, used_cores
from condormeter.model.runs.causes import typical_message
from condormeter.model.runs.evidence import job_key
from condormeter.model.runs.sample import Sample
from condormeter.model.units import GIB, SECONDS_PER_DAY, SECONDS_PER_HOUR, product
from condormeter.settings.alerts import Thresholds
from condormeter.text import size, spell

_HYSTERESIS = 1.25
"""A job that breaks a rule must get this much better than the threshold to be clear of it."""
_GRACES_WITHOUT_COMPLETION = 6
"""The peak of memory may come at the end. Until one of the batch's runs has shown its end, the rule waits longer."""
_SLOW_LATELY_SECONDS = 2 * SECONDS_PER_DAY


def _has_idle_cores(job: RunningJob, limits: Thresholds, was_past: bool) -> bool:
    threshold = limits.low_efficiency * (_HYSTERESIS if was_past else 1)
    return (job.recent_used_cores or 0) < threshold * (job.cores or 0) and not (job.gpus and limits.exempt_gpu_jobs)


def _takes_more_cores(job: RunningJob, limits: Thresholds, was_past: bool) -> bool:
    return (job.recent_used_cores or 0) > max(1, limits.overuse_efficiency / (_HYSTERESIS if was_past else 1)) * (
        job.cores or 0
    )


def _unused_core_seconds(
    job: RunningJob, since: Sample, grace_seconds: float, sustained_seconds: float
) -> float | None:
    seconds = job.executed_seconds - (since.active_seconds or 0)
    has_lasted = job.executed_seconds >= grace_seconds and seconds >= sustained_seconds
    return abs((job.cores or 0) - (used_cores(since, job.sample) or 0)) * seconds if has_lasted else None


def _overused_core_seconds(job: RunningJob, since: Sample, limits: Thresholds, _: Scarcity) -> float | None:
    # Setting up never makes a job look too busy, and its neighbours suffer at once.
    seconds = min(limits.overuse_grace_seconds, limits.grace_seconds)
    return _unused_core_seconds(job, since, seconds, seconds)


def _is_old_enough(job: RunningJob, limits: Thresholds) -> bool:
    return job.executed_seconds >= max(limits.grace_seconds, limits.sustained_seconds)


def _used_gpus(job: RunningJob) -> float:
    # HTCondor's mean may take in the input transfer, during which no GPU is busy.
    return (job.gpu_usage or 0) * (1 + (job.input_seconds or 0) / (job.executed_seconds or 1))


def _idle_gpu_core_seconds(job: RunningJob, _: Sample, limits: Thresholds, scarcity: Scarcity) -> float | None:
    idle_gpus = (job.gpus or 0) - _used_gpus(job)
    return idle_gpus * job.executed_seconds * scarcity.cores_per_gpu if _is_old_enough(job, limits) else None


def _excess_bytes(job: RunningJob, peak_bytes: int | None, limits: Thresholds, share_bytes: float = 0) -> float:
    asked_bytes = job.requested_memory_bytes or 0
    if not peak_bytes or peak_bytes >= limits.low_memory_use * asked_bytes:
        return 0
    excess_bytes = asked_bytes - max(peak_bytes, share_bytes)
    return excess_bytes if excess_bytes >= limits.excess_memory_gib * GIB else 0


def _excess_memory_core_seconds(job: RunningJob, _: Sample, limits: Thresholds, scarcity: Scarcity) -> float | None:
    excess_bytes = _excess_bytes(
        job, job.memory_bytes, limits, scarcity.memory_share_bytes(job.cores or 0, job.gpus or 0)
    )
    return (
        excess_bytes * job.executed_seconds / scarcity.bytes_per_core
        if excess_bytes and _is_old_enough(job, limits)
        else None
    )


def _batch_has_excess(worst: RunningJob, profile: Profile, limits: Thresholds, scarcity: Scarcity) -> bool:
    share_bytes, endings = scarcity.memory_share_bytes(profile.cores, profile.gpus), profile.by_ending
    has_shown_its_peak = (
        Ending.COMPLETED in endings or worst.executed_seconds >= _GRACES_WITHOUT_COMPLETION * limits.grace_seconds
    )
    has_excess = bool(_excess_bytes(worst, profile.total.memory_bytes, limits, share_bytes))
    return has_excess and has_shown_its_peak and Ending.OUT_OF_MEMORY not in endings


def _wasted(hours: float, _: Scarcity) -> str:
    return f"Core-hours wasted since it was first seen: {hours:.2f}."


RUNNING_RULES = (
    RunningRule(
        Stalled.name,
        (Stalled,),
        is_past_threshold=lambda job, limits, _: uses_no_cpu(job, limits),
        wasted_core_seconds=lambda job, _, limits, __: product(stalled_seconds(job, limits), job.cores),
        summary=_wasted,
        other_advice=lambda _: "They use no CPU at all. Check whether they hang.",
    ),
    RunningRule(
        "low_efficiency",
        (TransferBound, IdlePhase, IdleCores),
        is_past_threshold=_has_idle_cores,
        wasted_core_seconds=lambda job, since, limits, _: _unused_core_seconds(
            job, since, limits.grace_seconds, limits.sustained_seconds
        ),
        summary=_wasted,
        other_advice=lambda profile: (
            "The cores may be needed to keep the GPU fed."
            if profile.gpus
            else (
                "Over their whole runs, such jobs use their cores, so keep the request. Look for what they wait on now."
            )
        ),
    ),
    RunningRule(
        Overuse.name,
        (Overuse,),
        is_past_threshold=_takes_more_cores,
        wasted_core_seconds=_overused_core_seconds,
        summary=lambda hours, _: f"Core-hours taken in excess since it was first seen: {hours:.2f}.",
        other_advice=lambda _: "That slows other jobs. Limit the threads to request_cpus, or ask for more.",
    ),
    RunningRule(
        IdleGpus.name,
        (TransferBound, IdleGpus),
        is_past_threshold=lambda job, limits, _: (
            job.gpu_usage is not None and _used_gpus(job) < limits.idle_gpu_efficiency * (job.gpus or 0)
        ),
        wasted_core_seconds=_idle_gpu_core_seconds,
        summary=lambda hours, scarcity: f"GPU-hours idle so far: {hours / scarcity.cores_per_gpu:.2f}.",
        other_advice=lambda _: (
            "Other such jobs keep their GPUs busy, so keep the request. Check that these have found theirs."
        ),
        judges_whole_run=True,
    ),
    RunningRule(
        ExcessMemory.name,
        (ExcessMemory,),
        is_past_threshold=lambda job, limits, _: bool(_excess_bytes(job, job.memory_bytes, limits)),
        wasted_core_seconds=_excess_memory_core_seconds,
        summary=lambda hours, scarcity: (
            f"GiB-hours of memory in excess so far: {hours * scarcity.bytes_per_core / GIB:,.0f}."
        ),
        other_advice=lambda profile: (
            f"Of {size(profile.total.requested_memory_bytes)} asked for, at most "
            f"{size(profile.total.memory_bytes)} was used so far. Unless the peak comes late, lower request_memory."
        ),
        judges_whole_run=True,
        is_confirmed=_batch_has_excess,
    ),
)


class _Restarts(Rule):
    """A job starts again and again, and never completes."""

    name, when_over = "restarts", "These jobs have ended, or restart less often."

    def breaches(self, scene: Scene) -> Iterator[Breach]:
        least_runs = min(limits.restarts_per_day for limits in scene.settings.alerts.all_limits)
        by_batch: defaultdict[object, list[tuple[Run, int, float]]] = defaultdict(list)
        for run, count, core_seconds in restarting_jobs(scene.ledger, scene.time - SECONDS_PER_DAY, least_runs):
            if (limits := scene.thresholds(run)).has_rule(self.name) and count >= limits.restarts_per_day:
                by_batch[run.owner, run.group, run.batch].append((run, count, core_seconds))
        for jobs in by_batch.values():
            runs, counts, core_seconds_of_jobs = zip(*sorted(jobs, key=itemgetter(1), reverse=True), strict=True)
            wasted = sum(core_seconds_of_jobs)
            summary = (
                f"Jobs that restart again and again: {len(jobs):,}, with up to {counts[0]:,} lost runs in 24 hours. "
                f"Core-hours in those runs: {wasted / SECONDS_PER_HOUR:.2f}."
            )
            advice = advice_on_loss(runs[0], diagnosis_of(scene, runs[0]))
            breach = batch_breach(runs[0], len(jobs), list(map(job_name, runs)), summary, advice, wasted)
            breach.commands = hold_commands(self.name, [(run.schedd, run.job_id) for run in runs])
            yield breach


class _CannotMatch(Rule):
    """Idle jobs that no machine in the pool would ever take. collect/waiting.py finds them."""

    name, when_over = Unmatchable.name, "These jobs can match now, or are no longer idle."

    def breaches(self, scene: Scene) -> Iterator[Breach]:
        firing = {alert.subject for alert in load_alerts(scene.ledger) if alert.is_firing and self.name in alert.rules}
        for found in polled_waiting_jobs(scene.ledger):
            if not (tested := found.examination) or not tested.match or not tested.unmatchable_since_time:
                continue
            job, limits = (
                found.as_job(job_key(tested.job.cluster, tested.job.proc), None),
                scene.thresholds(found.waiting),
            )
            # The one machine that suits them may only be rebooting.
            has_lasted = tested.time - tested.unmatchable_since_time >= limits.sustained_seconds
            is_due = (has_lasted and tested.time - job.end_time >= limits.grace_seconds) or Subject.of_batch(
                job.owner, job.batch
            ) in firing
            # If a twin of theirs runs, they flock to a pool that is not polled.
            twins = (
                (twin.cluster, twin.requested_memory_bytes) for twin in scene.running_by_batch[job.owner, job.batch]
            )
            if limits.has_rule(self.name) and is_due and (job.cluster, job.requested_memory_bytes) not in twins:
                summary = f"Idle jobs that cannot start: {found.waiting.jobs:,}."
                advice = f"Job {job.job_id}, for one: {why_unmatchable(tested.match)}"
                breach = batch_breach(job, found.waiting.jobs, [job_name(job)], summary, advice, 0)
                breach.commands = hold_idle_commands(self.name, [(job.schedd, job.job_id)])
                yield breach


class _BlackHole(Rule):
    name = "black_hole"
    when_over = "It no longer fails job after job. It has been mended, or it gets no such jobs now."

    def breaches(self, scene: Scene) -> Iterator[Breach]:
        failures = []
        for on_black_holes in (False, True) if scene.black_holes else ():
            failures += lost_runs(scene.ledger, scene.window_time, HOST_CAUSES, on_black_holes=on_black_holes)
        failures.sort(key=attrgetter("end_time"))
        for host, fault in scene.black_holes.items():
            own = [
                run for run in reversed(failures) if run.host == host and run.start_time >= fault.evidence.start_time
            ]
            job_ids = list(dict.fromkeys(map(job_name, own)))
            advice = f"The last: {typical_message(own[0]) or 'no reason is known'}. "
            advice += "Stop it from taking jobs, and check its job wrapper, file systems and StarterLog."
            yield Breach(
                Subject(SubjectKind.HOST, host), None, len(job_ids), job_ids[:WORST_JOBS], spell(fault), advice
            )


class _SlowHost(Rule):
    name, when_over = "slow_host", "Its latest runs were not slow, or it has had none to compare."

    def breaches(self, scene: Scene) -> Iterator[Breach]:
        lately = scene.time - _SLOW_LATELY_SECONDS, scene.time + 1
        for host, (fault, *_) in host_faults(scene.ledger, lately, [HostVerdict.SLOW]).items():
            if (fault.evidence.relative_run_time or 0) >= scene.settings.alerts.slow_host_factor:
                advice = "Look for throttled CPUs, swapping, a failing disk, or processes outside HTCondor."
                yield Breach(Subject(SubjectKind.HOST, host), None, fault.evidence.timed_runs, [], spell(fault), advice)


@dataclass
class _DaemonRule(Rule):
    name: str
    kind: DaemonKind
    verdict: DaemonVerdict
    when_over: str
    scope = DAEMON_ADS

    def breaches(self, scene: Scene) -> Iterator[Breach]:
        limits = scene.settings.alerts
        for pool in DAEMONS.by_name(scene.ledger).values():
            for own in pool.watched if scene.time - pool.time < SECONDS_PER_HOUR else ():
                has_lasted = pool.time - own.verdict_since_time >= limits.daemon_fault_seconds
                if (own.status.daemon, own.verdict) == (self.kind, self.verdict) and has_lasted:
                    subject = Subject(SubjectKind(self.kind), own.status.name)
                    yield Breach(subject, None, 0, [], judge(own, pool, limits)[1] or "")


_ALL: tuple[Rule, ...] = (
    *RUNNING_RULES,
    BadputRule("failing", (Failed,), "failed"),
    BadputRule(
        "holds", (OutOfMemory, OutOfDisk, TransferFailed, Held), "ran into a hold", counts_holds_without_run=True
    ),
    *(_Restarts(), _CannotMatch(), _BlackHole(), _SlowHost()),
    _DaemonRule("overloaded_schedd", DaemonKind.SCHEDD, DaemonVerdict.OVERLOADED, "It no longer reports such a load."),
    _DaemonRule("stopped_negotiator", DaemonKind.NEGOTIATOR, DaemonVerdict.STOPPED, "The pool negotiates again."),
)
RULES = {rule.name: rule for rule in _ALL}
