"""The totals of a queue, by owner and group."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

from msgspec import Struct

from condormeter.model.declaration import Fact
from condormeter.model.facts import Status
from condormeter.model.running.jobs import RunningJob, RunState

Account = tuple[str | None, str | None]
"""An owner and a group."""


class WaitingJobs(Struct, frozen=True):
    """Jobs that hold no slot and are alike."""

    owner: str | None
    group: str | None
    status: Status | None
    """None for jobs that the schedd has not materialized yet."""
    jobs: int
    cores: float
    gpus: float = 0
    memory_bytes: float = 0


def _jobs(which: str) -> Fact:
    return Fact("jobs", f"Jobs {which}")


def _cores(which: str) -> Fact:
    return Fact("cores", f"Cores {which}")


class QueueTotals(Struct):
    running_jobs: Annotated[int, _jobs("of status running")] = 0
    running_cores: Annotated[float, _cores("of status running")] = 0
    suspended_jobs: Annotated[int, _jobs("of status suspended")] = 0
    suspended_cores: Annotated[float, _cores("of status suspended")] = 0
    idle_jobs: Annotated[int, _jobs("of status idle, blocked or preparing")] = 0
    idle_cores: Annotated[float, _cores("of status idle, blocked or preparing")] = 0
    held_jobs: Annotated[int, _jobs("of status held")] = 0
    held_cores: Annotated[float, _cores("of status held")] = 0
    completed_jobs: Annotated[int, _jobs("of status completed")] = 0
    completed_cores: Annotated[float, _cores("of status completed")] = 0
    removed_jobs: Annotated[int, _jobs("of status removed")] = 0
    removed_cores: Annotated[float, _cores("of status removed")] = 0
    unmaterialized_jobs: Annotated[int, _jobs("that are submitted, and that the schedd has yet to materialize")] = 0
    unmaterialized_cores: Annotated[float, _cores("that those jobs will ask for")] = 0
    running_gpus: Annotated[float, Fact("GPUs", "GPUs of running jobs")] = 0
    measured_gpus: Annotated[float, Fact("GPUs", "Denominator of GPU efficiency: those whose use is known")] = 0
    used_gpus: Annotated[float, Fact("GPUs", "Its numerator: GPUs kept busy, on average over each run")] = 0
    waiting_gpus: Annotated[float, Fact("GPUs", "Asked for by idle and unmaterialized jobs")] = 0
    running_memory_bytes: Annotated[float, Fact("bytes", "Memory held by running jobs")] = 0
    measured_memory_bytes: Annotated[float, Fact("bytes", "The part of it whose peak is known")] = 0
    used_memory_bytes: Annotated[float, Fact("bytes", "The sum of those peaks")] = 0
    waiting_memory_bytes: Annotated[float, Fact("bytes", "Asked for by idle and unmaterialized jobs")] = 0
    measured_cpu_seconds: float = 0
    measured_core_seconds: float = 0
    once_read_cores: float = 0
    """Cores of jobs with only one CPU figure so far. Their use is known for the whole run, but not for lately."""
    once_read_used_cores: float = 0
    recent_used_cores: Annotated[float, Fact("cores", "Numerator of recent efficiency: cores kept busy")] = 0
    recent_measured_cores: Annotated[
        float, Fact("cores", "Its denominator: cores of jobs whose recent use is known")
    ] = 0
    low_efficiency_jobs: Annotated[int, _jobs("that break the low_efficiency rule")] = 0
    stalled_jobs: Annotated[int, _jobs("that break the stalled rule")] = 0
    overuse_jobs: Annotated[int, _jobs("that break the overuse rule")] = 0
    idle_gpus_jobs: Annotated[int, _jobs("that break the idle_gpus rule")] = 0
    excess_memory_jobs: Annotated[int, _jobs("that break the excess_memory rule")] = 0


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
        for name, amount in ((f"{status}_jobs", alike.jobs), (f"{status}_cores", alike.cores)):
            setattr(totals, name, getattr(totals, name) + amount)
        if alike.status in (Status.IDLE, None):
            totals.waiting_gpus += alike.gpus
            totals.waiting_memory_bytes += alike.memory_bytes
    return accounts
