"""A run that is still going, followed from one queue poll to the next."""

from sys import intern

from msgspec import Struct

from condormeter.model.energy import EnergyModel, watts_per_core
from condormeter.model.evidence import ACTIVE_STATUSES, SUSPENDED, TRANSFERRING_OUTPUT, Observation, job_key
from condormeter.model.records import MIB, SECONDS_PER_HOUR, Run, as_json, product, ratio, to_bytes
from condormeter.model.sample import Sample, read_sample, suspended_until

_EXECUTION_BEGINS = Sample(0, 0, 0, 0, 0)


class Concern(Struct, array_like=True, frozen=True, gc=False):
    """An alert rule that has applied to every sample since `since`."""

    rule: str
    since: Sample


class LiveRun(Struct, array_like=True, gc=False):
    """The ledger stores it as an array. Add fields only at the end, with a default."""

    fingerprint: int
    cluster: int
    proc: int
    start_time: int
    owner: str | None = None
    group: str | None = None
    batch: str | None = None
    host: str | None = None
    state: str = "running"
    """running, suspended, transferring, or stopping while a held or removed job still has its slot."""
    cores: float | None = None
    gpus: float | None = None
    requested_gpus: float | None = None
    gpu_usage: float | None = None
    gpu_memory_bytes: int | None = None
    requested_memory_bytes: int | None = None
    memory_bytes: int | None = None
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
    concern: Concern | None = None

    @classmethod
    def from_log(cls, run: Run) -> "LiveRun":
        """A log has no CPU figure until a run ends."""
        return cls(0, run.cluster, run.proc, run.start_time, run.owner, run.group, run.batch, run.host, cores=run.cores)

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

    def as_run(self, time: int, energy: EnergyModel) -> Run:
        run = Run(
            owner=self.owner,
            group=self.group,
            tags=self.tags,
            cluster=self.cluster,
            proc=self.proc,
            batch=self.batch,
            start_time=self.start_time,
            end_time=max(time, self.start_time),
            wall_seconds=float(max(0, time - self.start_time)),
            suspended_seconds=self.suspended_at(time),
            cpu_seconds=self.sample.cpu_seconds if self.sample else None,
            measured_core_seconds=self.measured_core_seconds,
            cores=self.cores,
            gpus=self.gpus,
            requested_memory_bytes=self.requested_memory_bytes,
            memory_bytes=self.memory_bytes,
            host=self.host,
            hs06_per_core=self.hs06_per_core,
            watts_per_core=self.watts_per_core,
            outcome="running",
        )
        energy.charge(run)
        return run


def used_cores(earlier: Sample | None, later: Sample | None) -> float | None:
    if earlier is None or later is None or earlier.active_seconds is None or later.active_seconds is None:
        return None
    seconds = later.active_seconds - earlier.active_seconds
    return (later.cpu_seconds - earlier.cpu_seconds) / seconds if seconds > 0 else None


def follow(
    previous: LiveRun | None,
    ad: Observation,
    fingerprint: int,
    suspended_before_seconds: float | None,
    update_seconds: float,
) -> LiveRun:
    """`previous` is the same run at an earlier poll."""
    is_first_run = ad.is_first_run
    machine = ad.machines[0] if ad.machines else None
    if ad.status == SUSPENDED:
        state = "suspended"
    elif ad.status not in ACTIVE_STATUSES:
        state = "stopping"
    else:
        state = "transferring" if ad.transferring or ad.status == TRANSFERRING_OUTPUT else "running"
    # A large pool repeats a few names a million times.
    live = LiveRun(
        fingerprint,
        ad.cluster,
        ad.proc,
        ad.start_time or 0,
        ad.owner and intern(ad.owner),
        ad.group and intern(ad.group),
        ad.batch and intern(ad.batch),
        ad.host and intern(ad.host),
        state,
        ad.cores,
        ad.gpus,
        ad.requested_gpus,
        ad.gpu_usage,
        to_bytes(ad.gpu_memory_mib, MIB),
        to_bytes(ad.requested_memory_mib, MIB),
        to_bytes(ad.resident_kib, 1024),
        machine.hs06_per_core if machine else None,
        watts_per_core(machine) if machine else None,
        as_json(ad.tags),
        as_json(ad.fields),
        0.0 if is_first_run else ad.total_wall_seconds or 0.0,
        0.0 if is_first_run else _earlier_cpu_seconds(previous, ad),
        suspended_before_seconds,
        suspended_until(ad, 0, suspended_before_seconds),
        ad.suspend_time if ad.status == SUSPENDED else None,
        ad.starter_seconds,
    )
    moved = previous is not None and previous.starter_seconds != ad.starter_seconds
    sample = read_sample(ad, suspended_before_seconds, update_seconds, starter_clock_moved=moved)
    if previous is not None:
        live.earlier_wall_seconds = previous.earlier_wall_seconds
        live.sample, live.previous_sample, live.concern = previous.sample, previous.previous_sample, previous.concern
    if sample is None:
        return live
    if (known := live.sample) is None:
        # Over a first sample, or one without any CPU, the recent rate is the whole run's.
        is_whole_story = not sample.cpu_seconds or sample.elapsed_seconds <= update_seconds
        live.sample, live.previous_sample = sample, _EXECUTION_BEGINS if is_whole_story else None
    elif sample.elapsed_seconds > known.elapsed_seconds and sample.cpu_seconds >= known.cpu_seconds:
        if ad.starter_seconds is not None or sample.cpu_seconds > known.cpu_seconds:
            live.sample, live.previous_sample = sample, known
    elif sample.elapsed_seconds == known.elapsed_seconds and sample.cpu_seconds > known.cpu_seconds:
        live.sample = sample
    return live


def _earlier_cpu_seconds(previous: LiveRun | None, ad: Observation) -> float | None:
    if previous is not None and previous.earlier_cpu_seconds is not None:
        return previous.earlier_cpu_seconds
    total_seconds = ad.total_cpu_seconds
    if total_seconds is None or (ad.execute_time is None and ad.starter_seconds is None):
        return None
    return max(0.0, total_seconds - (0 if ad.awaits_execution else ad.cpu_seconds or 0))


class Snapshot(Struct, gc=False):
    """A running job at one moment of its schedd's clock: a row of `report running`, and a point in InfluxDB."""

    job_id: str
    host: str | None
    batch: str | None
    state: str
    cores: float | None
    wall_seconds: float
    suspended_seconds: float | None
    cpu_seconds: float | None
    cpu_efficiency: float | None
    recent_cpu_efficiency: float | None
    user_cpu_efficiency: float | None
    system_cpu_efficiency: float | None
    sample_age_seconds: float | None
    idle_core_seconds: float | None
    requested_memory_bytes: int | None
    memory_bytes: int | None
    gpus: float | None
    requested_gpus: float | None
    gpu_usage: float | None
    gpu_memory_bytes: int | None
    total_wall_seconds: float
    total_cpu_seconds: float | None
    energy_wh: float | None


def snapshot(live: LiveRun, time: int, energy: EnergyModel) -> Snapshot:
    wall_seconds = max(0, time - live.start_time)
    cpu_seconds = efficiency = user = system = age_seconds = idle_core_seconds = total_cpu_seconds = None
    if (sample := live.sample) is not None:
        cpu_seconds, age_seconds = sample.cpu_seconds, max(0.0, time - sample.time)
        if live.earlier_cpu_seconds is not None:
            total_cpu_seconds = live.earlier_cpu_seconds + cpu_seconds
        if core_seconds := live.measured_core_seconds:
            efficiency, system = cpu_seconds / core_seconds, sample.system_cpu_seconds / core_seconds
            user, idle_core_seconds = efficiency - system, max(0.0, core_seconds - cpu_seconds)
    return Snapshot(
        live.job_id,
        live.host,
        live.batch,
        live.state,
        live.cores,
        wall_seconds,
        live.suspended_at(time),
        cpu_seconds,
        efficiency,
        ratio(live.recent_used_cores, live.cores),
        user,
        system,
        age_seconds,
        idle_core_seconds,
        live.requested_memory_bytes,
        live.memory_bytes,
        live.gpus,
        live.requested_gpus,
        live.gpu_usage,
        live.gpu_memory_bytes,
        live.earlier_wall_seconds + wall_seconds,
        total_cpu_seconds,
        product(energy.watts(live.cores, live.watts_per_core), wall_seconds / SECONDS_PER_HOUR),
    )
