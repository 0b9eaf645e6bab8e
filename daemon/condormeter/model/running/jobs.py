"""A run that is still going, followed from one queue poll to the next."""

from enum import StrEnum
from operator import attrgetter
from sys import intern
from typing import Annotated

from msgspec import Struct

from condormeter.model.dags.files import job_type
from condormeter.model.declaration import Fact
from condormeter.model.facts import Outcome, Run, as_json
from condormeter.model.runs.evidence import (
    ACTIVE_STATUSES,
    AD_FACTS,
    JobStatus,
    Observation,
    Universe,
    copy_facts,
    job_key,
)
from condormeter.model.runs.measures import EnergyModel, measure_execution, watts_per_core
from condormeter.model.runs.reconcile import Policy
from condormeter.model.runs.sample import Sample, read_sample, reports_cpu_without_clock, starter_clock, suspended_until
from condormeter.model.runs.series import Point, measure_phases, packed, point_at, unpacked, with_turn
from condormeter.model.units import SECONDS_PER_HOUR, product, ratio

EXECUTION_BEGINS = Sample(0, 0, 0, 0, 0)


class RunState(StrEnum):
    RUNNING = "running"
    SUSPENDED = "suspended"
    TRANSFERRING = "transferring"
    STOPPING = "stopping"
    """The job is held or removed, and still has its slot."""


class RunningJob(Struct, array_like=True, gc=False):
    fingerprint: int
    """Of the few attributes that show whether the job's ad has changed."""
    cluster: int
    proc: int
    start_time: int
    owner: str | None = None
    group: str | None = None
    batch: str | None = None
    host: str | None = None
    job_type: str | None = None
    executable: str | None = None
    state: RunState = RunState.RUNNING
    cores: float | None = None
    requested_cores: float | None = None
    gpus: float | None = None
    requested_gpus: float | None = None
    gpu_usage: float | None = None
    gpu_memory_bytes: int | None = None
    requested_memory_bytes: int | None = None
    allocated_memory_bytes: int | None = None
    memory_bytes: int | None = None
    input_seconds: float | None = None
    execute_time: int | None = None
    left_over_gpu_usage: float | None = None
    """What the ad had before this run's first report."""
    hs06_per_core: float | None = None
    watts_per_core: float | None = None
    tags: str | None = None
    fields: str | None = None
    earlier_wall_seconds: float = 0
    earlier_cpu_seconds: float | None = None
    suspended_before_seconds: float | None = None
    suspended_seconds: float | None = None
    suspend_time: int | None = None
    starter_seconds: float | None = None
    sample: Sample | None = None
    previous_sample: Sample | None = None
    reread_time: float | None = None
    """From then on, the same ad means something new, so it must be read again even if it has not changed."""
    broken_rules: dict[str, Sample] | None = None
    """Each alert rule that has applied to every sample since the one given."""
    doubt: str | None = None
    remote_pool: str | None = None
    series: bytes | None = None
    """Of the samples before its latest."""

    @classmethod
    def from_log(cls, run: Run) -> "RunningJob":
        """Make one of a logged run, which has no CPU time until it ends."""
        names = ("cluster", "proc", "start_time", "owner", "group", "batch", "host", "cores")
        return cls(fingerprint=0, **{name: getattr(run, name) for name in names})

    @property
    def key(self) -> int:
        return job_key(self.cluster, self.proc)

    @property
    def job_id(self) -> str:
        return f"{self.cluster}.{self.proc}"

    @property
    def measured_core_seconds(self) -> float | None:
        return product(self.sample.active_seconds, self.cores) if self.sample else None

    @property
    def recent_used_cores(self) -> float | None:
        return used_cores(self.previous_sample, self.sample)

    def suspended_at(self, time: int) -> float | None:
        if self.suspended_seconds is None or self.suspend_time is None:
            return self.suspended_seconds
        return self.suspended_seconds + max(0, time - self.suspend_time)

    @property
    def executed_seconds(self) -> float:
        """Up to its latest sample."""
        return (self.sample and self.sample.active_seconds) or 0

    @property
    def latest_point(self) -> Point:
        return point_at(self.executed_seconds, self.sample.cpu_seconds if self.sample else None, self.memory_bytes)

    def as_run(self, time: int, energy: EnergyModel) -> Run:
        run = Run(**dict(zip(_SHARED_WITH_RUNS, _shared_values(self), strict=True)))
        run.end_time, run.outcome = max(time, self.start_time), Outcome.RUNNING
        run.wall_seconds, run.suspended_seconds = float(run.end_time - self.start_time), self.suspended_at(time)
        if self.sample:
            run.cpu_seconds, run.measured_core_seconds = self.sample.cpu_seconds, self.measured_core_seconds
            if self.series:
                run.series = packed([*unpacked(self.series), self.latest_point])
                measure_phases(run)
        measure_execution(run)
        energy.charge(run)
        return run


_SHARED_WITH_RUNS = [name for name in RunningJob.__struct_fields__ if name in Run.__struct_fields__]
_shared_values = attrgetter(*_SHARED_WITH_RUNS)
_FOLLOWED_FACTS = [fact for fact in AD_FACTS.values() if fact.name in RunningJob.__struct_fields__]


def used_cores(earlier: Sample | None, later: Sample | None) -> float | None:
    if earlier is None or later is None or earlier.active_seconds is None or later.active_seconds is None:
        return None
    seconds = later.active_seconds - earlier.active_seconds
    return (later.cpu_seconds - earlier.cpu_seconds) / seconds if seconds > 0 else None


def follow(
    previous: RunningJob | None,
    ad: Observation,
    fingerprint: int,
    suspended_before_seconds: float | None,
    policy: Policy,
) -> RunningJob:
    """Return a run as its latest ad shows it. `previous` is the same run at an earlier poll."""
    is_first_run = ad.is_first_run
    machine = ad.machines[0] if ad.machines else None
    # A large pool repeats a few names a million times, so they are interned.
    job = RunningJob(
        fingerprint=fingerprint,
        cluster=ad.cluster,
        proc=ad.proc,
        start_time=ad.start_time or 0,
        owner=ad.owner and intern(ad.owner),
        group=ad.group and intern(ad.group),
        batch=ad.batch and intern(ad.batch),
        executable=ad.executable and intern(ad.executable),
        host=ad.host and intern(ad.host),
        job_type=ad.job_type or (ad.dag_node and intern(job_type(ad.dag_node, policy.job_type_pattern))),
        state=_state(ad),
        cores=ad.cores,
        gpus=ad.gpus,
        requested_gpus=ad.requested_gpus,
        execute_time=None if ad.awaits_execution else ad.execute_time,
        hs06_per_core=machine.hs06_per_core if machine else None,
        watts_per_core=watts_per_core(machine) if machine else None,
        tags=as_json(ad.tags),
        fields=as_json(ad.fields),
        earlier_wall_seconds=0.0 if is_first_run else ad.total_wall_seconds or 0.0,
        earlier_cpu_seconds=0.0 if is_first_run else _earlier_cpu_seconds(previous, ad),
        suspended_before_seconds=suspended_before_seconds,
        suspended_seconds=suspended_until(ad, 0, suspended_before_seconds),
        suspend_time=ad.suspend_time if ad.status == JobStatus.SUSPENDED else None,
        starter_seconds=starter_clock(ad),
        doubt=ad.doubt,
        remote_pool=ad.remote_pool and intern(ad.remote_pool),
    )
    copy_facts(_FOLLOWED_FACTS, ad, job)
    if previous is not None:
        job.earlier_wall_seconds, job.broken_rules = previous.earlier_wall_seconds, previous.broken_rules
        job.sample, job.previous_sample, job.series = previous.sample, previous.previous_sample, previous.series
    update_seconds = policy.cpu_update_seconds
    has_moved = previous is not None and previous.starter_seconds != job.starter_seconds
    if sample := read_sample(ad, suspended_before_seconds, update_seconds, starter_clock_moved=has_moved):
        _take_sample(job, sample, ad, update_seconds)
        if previous is not None and 0 < previous.executed_seconds < job.executed_seconds:
            job.series = with_turn(job.series, previous.latest_point, job.latest_point)
    job.reread_time = _reread_time(job, ad, update_seconds)
    if ad.input_start_time and ad.input_end_time:
        job.input_seconds = float(ad.input_end_time - ad.input_start_time)
    if ad.awaits_execution or not job.allocated_memory_bytes:
        job.allocated_memory_bytes = job.requested_memory_bytes
    if not is_first_run:
        _drop_left_over_gpu_usage(job, previous)
    return job


def _drop_left_over_gpu_usage(job: RunningJob, previous: RunningJob | None) -> None:
    if job.sample is None:
        job.left_over_gpu_usage = job.gpu_usage
    elif previous is not None:
        job.left_over_gpu_usage = previous.left_over_gpu_usage
    if job.gpu_usage == job.left_over_gpu_usage:
        job.gpu_usage = job.gpu_memory_bytes = None


def _state(ad: Observation) -> RunState:
    if ad.status == JobStatus.SUSPENDED:
        return RunState.SUSPENDED
    if ad.status not in ACTIVE_STATUSES:
        return RunState.STOPPING
    is_transferring = ad.transferring or ad.status == JobStatus.TRANSFERRING_OUTPUT
    return RunState.TRANSFERRING if is_transferring else RunState.RUNNING


def _take_sample(job: RunningJob, sample: Sample, ad: Observation, update_seconds: float) -> None:
    if (known := job.sample) is None:
        # Over a first sample, or one without any CPU, the recent rate is the whole run's.
        covers_the_run = not sample.cpu_seconds or sample.elapsed_seconds <= update_seconds
        job.sample, job.previous_sample = sample, EXECUTION_BEGINS if covers_the_run else None
    elif sample.elapsed_seconds > known.elapsed_seconds and sample.cpu_seconds >= known.cpu_seconds:
        # Without a starter clock, the same CPU time is a new sample only once an update must have come through.
        has_stood_still = reports_cpu_without_clock(ad) and sample.time >= known.time + update_seconds
        if job.starter_seconds is not None or sample.cpu_seconds > known.cpu_seconds or has_stood_still:
            job.sample, job.previous_sample = sample, known
    elif sample.elapsed_seconds == known.elapsed_seconds and sample.cpu_seconds > known.cpu_seconds:
        job.sample = sample


def _reread_time(job: RunningJob, ad: Observation, update_seconds: float) -> float | None:
    seen_time = ad.seen_time or 0
    if job.starter_seconds is not None:
        if job.sample is not None:
            return None
        # CPU 0 may be left over from the previous run. Trust it once this run is older than one update interval.
        due_time = (ad.execute_time or job.start_time) + update_seconds
    elif ad.universe in (Universe.LOCAL, Universe.SCHEDULER):
        return None
    else:
        due_time = (job.sample.time if job.sample else ad.execute_time or job.start_time) + update_seconds
    return due_time if due_time > seen_time else seen_time + update_seconds


def _earlier_cpu_seconds(previous: RunningJob | None, ad: Observation) -> float | None:
    if previous is not None and previous.earlier_cpu_seconds is not None:
        return previous.earlier_cpu_seconds
    total_seconds = ad.total_cpu_seconds
    if total_seconds is None or (ad.execute_time is None and ad.starter_seconds is None):
        return None
    return max(0.0, total_seconds - (0 if ad.awaits_execution else ad.cpu_seconds or 0))


class Snapshot(Struct, gc=False):
    """A field without a declaration of its own means what it means for a run."""

    job_id: str
    host: str | None
    batch: str | None
    state: Annotated[RunState, Fact("", "`running`, `suspended` or `transferring`")]
    cores: float | None
    wall_seconds: float
    suspended_seconds: float | None
    requested_memory_bytes: int | None
    memory_bytes: int | None
    gpus: float | None
    requested_gpus: Annotated[float | None, Fact("GPUs", "RequestGPUs")]
    gpu_usage: float | None
    gpu_memory_bytes: int | None
    gpu_efficiency: float | None
    total_wall_seconds: Annotated[float, Fact("s", "Wall time of all runs so far")]
    energy_wh: float | None
    cpu_seconds: float | None = None
    cpu_efficiency: float | None = None
    recent_cpu_efficiency: Annotated[float | None, Fact("ratio", "Efficiency between the two latest CPU samples")] = (
        None
    )
    user_cpu_efficiency: Annotated[float | None, Fact("ratio", "The user share of the efficiency")] = None
    system_cpu_efficiency: Annotated[float | None, Fact("ratio", "The system share of the efficiency")] = None
    sample_age_seconds: Annotated[float | None, Fact("s", "The age of the CPU sample")] = None
    idle_core_seconds: Annotated[
        float | None, Fact("core-s", "Core time allocated and not used, up to the CPU sample")
    ] = None
    total_cpu_seconds: Annotated[float | None, Fact("s", "CPU of all runs so far")] = None
    doubt: str | None = None


def snapshot(job: RunningJob, time: int, energy: EnergyModel) -> Snapshot:
    wall_seconds = max(0, time - job.start_time)
    now = Snapshot(
        job_id=job.job_id,
        host=job.host,
        batch=job.batch,
        doubt=job.doubt,
        state=job.state,
        cores=job.cores,
        wall_seconds=wall_seconds,
        suspended_seconds=job.suspended_at(time),
        requested_memory_bytes=job.requested_memory_bytes,
        memory_bytes=job.memory_bytes,
        gpus=job.gpus,
        requested_gpus=job.requested_gpus,
        gpu_usage=job.gpu_usage,
        gpu_memory_bytes=job.gpu_memory_bytes,
        gpu_efficiency=ratio(job.gpu_usage, job.gpus),
        total_wall_seconds=job.earlier_wall_seconds + wall_seconds,
        energy_wh=product(energy.watts(job.cores, job.watts_per_core), wall_seconds / SECONDS_PER_HOUR),
    )
    if (sample := job.sample) is not None:
        now.cpu_seconds, now.sample_age_seconds = sample.cpu_seconds, max(0.0, time - sample.time)
        now.recent_cpu_efficiency = ratio(job.recent_used_cores, job.cores)
        if job.earlier_cpu_seconds is not None:
            now.total_cpu_seconds = job.earlier_cpu_seconds + sample.cpu_seconds
        if core_seconds := job.measured_core_seconds:
            now.cpu_efficiency = sample.cpu_seconds / core_seconds
            now.system_cpu_efficiency = sample.system_cpu_seconds / core_seconds
            now.user_cpu_efficiency = now.cpu_efficiency - now.system_cpu_efficiency
            now.idle_core_seconds = max(0.0, core_seconds - sample.cpu_seconds)
    return now
