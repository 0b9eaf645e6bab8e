"""The totals of a queue, by owner and group."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

from msgspec import Struct

from condormeter.model.declaration import Fact, Metric
from condormeter.model.facts import Status
from condormeter.model.running.jobs import RunningJob, RunState
from condormeter.model.waiting import WaitingJobs

Account = tuple[str | None, str | None]
"""An owner and a group."""


_JOBS = Metric("jobs", "Jobs in the queue", "status")
_WAITING = Metric("waiting_cores", "Cores that waiting jobs ask for", "status")
_MEASURED = Metric("measured_cores", "Allocated cores whose use is known, lately or only over the whole run", "window")
_USED = Metric("used_cores", "Those of them that are kept busy", "window")
_BREAKING = Metric("rule_breaking_jobs", "Running jobs that break an alert rule", "rule")


def _jobs(status: str, meaning: str = "") -> Fact:
    return Fact("jobs", meaning or f"Jobs of status {status}", metric=_JOBS.of(status))


def _breaking(rule: str) -> Fact:
    return Fact("jobs", f"Jobs that break the {rule} rule", metric=_BREAKING.of(rule))


def _cores(which: str, metric: Metric | None = None) -> Fact:
    return Fact("cores", f"Cores {which}", metric=metric)


def _gpus(meaning: str, kind: str) -> Fact:
    return Fact("GPUs", meaning, metric=Metric(f"{kind}_gpus"))


def _memory(meaning: str, kind: str) -> Fact:
    return Fact("bytes", meaning, metric=Metric(f"{kind}_memory_bytes"))


class QueueTotals(Struct):
    running_jobs: Annotated[int, _jobs("running")] = 0
    running_cores: Annotated[float, _cores("allocated to running jobs", Metric("allocated_cores"))] = 0
    suspended_jobs: Annotated[int, _jobs("suspended")] = 0
    suspended_cores: Annotated[float, _cores("of suspended jobs", Metric("suspended_cores"))] = 0
    idle_jobs: Annotated[int, _jobs("idle", "Jobs of status idle, blocked or preparing")] = 0
    idle_cores: Annotated[float, _cores("that those jobs ask for", _WAITING.of("idle"))] = 0
    held_jobs: Annotated[int, _jobs("held")] = 0
    held_cores: Annotated[float, _cores("that held jobs ask for", Metric("held_cores"))] = 0
    completed_jobs: Annotated[int, _jobs("completed")] = 0
    completed_cores: Annotated[float, _cores("of status completed")] = 0
    removed_jobs: Annotated[int, _jobs("removed")] = 0
    removed_cores: Annotated[float, _cores("of status removed")] = 0
    unmaterialized_jobs: Annotated[int, _jobs("unmaterialized", "Jobs that the schedd has yet to materialize")] = 0
    unmaterialized_cores: Annotated[float, _cores("that those jobs will ask for", _WAITING.of("unmaterialized"))] = 0
    running_gpus: Annotated[float, _gpus("GPUs allocated to running jobs", "allocated")] = 0
    measured_gpus: Annotated[float, _gpus("Denominator of GPU efficiency: GPUs whose use is known", "measured")] = 0
    used_gpus: Annotated[float, _gpus("GPUs kept busy, on average over each run", "used")] = 0
    waiting_gpus: Annotated[float, _gpus("GPUs that idle and unmaterialized jobs ask for", "waiting")] = 0
    running_memory_bytes: Annotated[float, _memory("Memory allocated to running jobs", "allocated")] = 0
    measured_memory_bytes: Annotated[float, _memory("Allocated memory whose peak is known", "measured")] = 0
    used_memory_bytes: Annotated[float, _memory("The sum of the running jobs' peaks", "used")] = 0
    waiting_memory_bytes: Annotated[float, _memory("Memory that idle and unmaterialized jobs ask for", "waiting")] = 0
    measured_cpu_seconds: float = 0
    measured_core_seconds: float = 0
    once_read_cores: Annotated[float, _cores("of jobs with only one CPU sample so far", _MEASURED.of("run"))] = 0
    once_read_used_cores: Annotated[float, _cores("that those have kept busy over the run", _USED.of("run"))] = 0
    recent_used_cores: Annotated[float, _cores("kept busy: numerator of recent efficiency", _USED.of("recent"))] = 0
    recent_measured_cores: Annotated[
        float, _cores("of jobs whose recent use is known: its denominator", _MEASURED.of("recent"))
    ] = 0
    low_efficiency_jobs: Annotated[int, _breaking("low_efficiency")] = 0
    stalled_jobs: Annotated[int, _breaking("stalled")] = 0
    overuse_jobs: Annotated[int, _breaking("overuse")] = 0
    idle_gpus_jobs: Annotated[int, _breaking("idle_gpus")] = 0
    excess_memory_jobs: Annotated[int, _breaking("excess_memory")] = 0


def queue_totals(running: Iterable[RunningJob], waiting: Iterable[WaitingJobs]) -> defaultdict[Account, QueueTotals]:
    accounts: defaultdict[Account, QueueTotals] = defaultdict(QueueTotals)
    stopping, suspended = RunState.STOPPING, RunState.SUSPENDED
    for job in running:
        if job.state is stopping:
            continue
        totals, cores = accounts[job.owner, job.group], job.cores or 0
        if job.state is suspended:
            totals.suspended_jobs += 1
            totals.suspended_cores += cores
            continue
        totals.running_jobs += 1
        totals.running_cores += cores
        if job.gpus:
            totals.running_gpus += job.gpus
            if job.gpu_usage is not None:
                totals.measured_gpus += job.gpus
                totals.used_gpus += job.gpu_usage
        if held_bytes := job.allocated_memory_bytes:
            totals.running_memory_bytes += held_bytes
            if job.memory_bytes:
                totals.measured_memory_bytes += held_bytes
                totals.used_memory_bytes += job.memory_bytes
        if (sample := job.sample) is not None and sample.active_seconds and cores:
            totals.measured_cpu_seconds += sample.cpu_seconds
            totals.measured_core_seconds += sample.active_seconds * cores
            if job.previous_sample is not None and (used := job.recent_used_cores) is not None:
                totals.recent_used_cores += used
                totals.recent_measured_cores += cores
            else:
                totals.once_read_cores += cores
                totals.once_read_used_cores += sample.cpu_seconds / sample.active_seconds
    for alike in waiting:
        totals, status = accounts[alike.owner, alike.group], alike.status or "unmaterialized"
        for name, amount in ((f"{status}_jobs", alike.jobs), (f"{status}_cores", alike.jobs * (alike.cores or 0))):
            setattr(totals, name, getattr(totals, name) + amount)
        if alike.status in (Status.IDLE, None):
            totals.waiting_gpus += alike.jobs * (alike.gpus or 0)
            totals.waiting_memory_bytes += alike.jobs * (alike.memory_bytes or 0)
    return accounts
