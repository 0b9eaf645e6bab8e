"""What HTCondor has said about a job: ads and log events, as they were, before any interpretation.

The ledger stores these structs as arrays. Add fields only at the end, with a default.
"""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct

# Job owners can write anything into most attributes. A value outside these bounds counts as unknown.
LAST_TIME = 2**32
Time = Annotated[int, Meta(ge=1, le=LAST_TIME)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Code = Annotated[int, Meta(ge=-(2**32), le=2**32)]
Seconds = Annotated[float, Meta(ge=0, le=2**30)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
SiteValue = str | float | int | bool

IDLE, RUNNING, REMOVED, COMPLETED, HELD, TRANSFERRING_OUTPUT, SUSPENDED = range(1, 8)
ACTIVE_STATUSES = (RUNNING, TRANSFERRING_OUTPUT, SUSPENDED)
STATUS_NAMES = {
    IDLE: "idle",
    RUNNING: "running",
    REMOVED: "removed",
    COMPLETED: "completed",
    HELD: "held",
    TRANSFERRING_OUTPUT: "running",
    SUSPENDED: "suspended",
}

VANILLA, SCHEDULER, GRID, PARALLEL, LOCAL = 5, 7, 9, 11, 12
UNIVERSE_NAMES = {
    1: "standard",
    VANILLA: "vanilla",
    SCHEDULER: "scheduler",
    GRID: "grid",
    10: "java",
    PARALLEL: "parallel",
    LOCAL: "local",
    13: "vm",
}


class Source(IntEnum):
    QUEUE = 0
    LAST_SEEN = 1
    """The final queue snapshot of a run that a later poll no longer found."""
    EPOCH = 2
    HISTORY = 3


class Machine(Struct, array_like=True, frozen=True, gc=False):
    cores: Amount | None = None
    hs06_per_core: Amount | None = None
    hs06_per_watt: Amount | None = None
    watts_per_core: Amount | None = None


class Observation(Struct, array_like=True, gc=False):
    """One job ad. Most attributes outlive the run that they describe, so read them through `model.attempts`."""

    source: Source
    global_id: str
    schedd: str
    cluster: Count
    proc: Count
    status: Annotated[int, Meta(ge=1, le=7)]
    submit_time: Time | None = None
    seen_time: Time | None = None
    last_status: Count | None = None
    status_time: Time | None = None
    universe: Count | None = None
    owner: str | None = None
    group: str | None = None
    batch: str | None = None
    counted_elsewhere: bool = False
    start_time: Time | None = None
    first_start_time: Time | None = None
    previous_start_time: Time | None = None
    execute_time: Time | None = None
    shadow_start_time: Time | None = None
    completion_time: Time | None = None
    vacate_time: Time | None = None
    vacate_code: Code | None = None
    hold_code: Code | None = None
    reason: str | None = None
    exit_code: Code | None = None
    exit_signal: Code | None = None
    total_wall_seconds: Seconds | None = None
    last_wall_seconds: Seconds | None = None
    user_cpu_seconds: Amount | None = None
    system_cpu_seconds: Amount | None = None
    total_user_cpu_seconds: Amount | None = None
    total_system_cpu_seconds: Amount | None = None
    starter_seconds: Seconds | None = None
    total_suspended_seconds: Seconds | None = None
    uncommitted_suspended_seconds: Seconds | None = None
    committed_suspended_seconds: Seconds | None = None
    suspend_time: Time | None = None
    shadow_starts: Count | None = None
    job_starts: Count | None = None
    reconnects: Count | None = None
    holds: Count | None = None
    transferring: bool = False
    host: str | None = None
    cores: Amount | None = None
    gpus: Amount | None = None
    requested_gpus: Amount | None = None
    gpu_usage: Amount | None = None
    gpu_memory_mib: Amount | None = None
    requested_memory_mib: Amount | None = None
    resident_kib: Amount | None = None
    virtual_kib: Amount | None = None
    machines: tuple[Machine, ...] = ()
    """MachineAttrX0, MachineAttrX1 and so on: the newest match first."""
    dag: str | None = None
    dag_node: str | None = None
    dagman_id: Count | None = None
    dag_parents: str | None = None
    job_type: str | None = None
    tags: dict[str, str] | None = None
    fields: dict[str, SiteValue] | None = None

    @property
    def is_stopped(self) -> bool:
        """Whether the schedd has added the run to the job's totals, which it does once the shadow is gone."""
        if self.source is Source.HISTORY:
            return True
        return self.source is Source.QUEUE and self.status not in ACTIVE_STATUSES and self.shadow_start_time is None

    @property
    def cpu_seconds(self) -> float | None:
        if self.user_cpu_seconds is None:
            return self.system_cpu_seconds
        return self.user_cpu_seconds + (self.system_cpu_seconds or 0)

    @property
    def total_cpu_seconds(self) -> float | None:
        """CPU of all runs, where HTCondor's figure can be trusted: a reconnect adds the same CPU twice."""
        if (
            self.total_user_cpu_seconds is None
            or self.reconnects
            or self.universe in (LOCAL, GRID, PARALLEL, SCHEDULER)
        ):
            return None
        return self.total_user_cpu_seconds + (self.total_system_cpu_seconds or 0)

    @property
    def is_first_run(self) -> bool:
        if self.first_start_time and self.start_time:
            return self.first_start_time >= self.start_time
        if self.is_stopped:
            return self.last_wall_seconds is None or (self.total_wall_seconds or 0) <= self.last_wall_seconds
        return not self.total_wall_seconds

    @property
    def awaits_execution(self) -> bool:
        """Whether the execute time is an earlier run's, and the CPU figures with it."""
        return self.execute_time is not None and self.execute_time < (self.start_time or 0)


class EventKind(IntEnum):
    SUBMIT = 0
    RELEASE = 1
    EXECUTE = 2
    SUSPEND = 3
    RESUME = 4
    REQUEUE = 5
    EVICT = 6
    LOSE = 7
    TERMINATE = 8
    HOLD = 9
    ABORT = 10
    STILL_RUNS = 11
    """No event of HTCondor's: the log went on until then, without an end of this run."""


class Event(Struct, array_like=True, gc=False):
    """One entry of an event log or a dagman.out."""

    time: int
    kind: EventKind
    host: str | None = None
    reason: str | None = None
    exit_code: Code | None = None
    exit_signal: Code | None = None
    user_cpu_seconds: Amount | None = None
    system_cpu_seconds: Amount | None = None
    cores: Amount | None = None
    gpus: Amount | None = None
    gpu_usage: Amount | None = None
    requested_memory_mib: Amount | None = None
    resident_mib: Amount | None = None


class JobLog(Struct, array_like=True, gc=False):
    """Some or all of one job's events. A log names the job by its id alone; the rest is known at times."""

    cluster: int
    proc: int
    events: list[Event]
    schedd: str | None = None
    owner: str | None = None
    batch: str | None = None
    dag: str | None = None
    dag_node: str | None = None
    dagman_id: int | None = None
    counted_elsewhere: bool = False
    is_dagman: bool = False

    @property
    def submit_time(self) -> int | None:
        return next((event.time for event in self.events if event.kind is EventKind.SUBMIT), None)


class Evidence(Struct, array_like=True):
    """All that is known about one job. It only grows, and as a set, so the order of arrival cannot matter."""

    observations: list[Observation] = []
    logs: list[JobLog] = []

    def absorb(self, other: "Evidence") -> bool:
        """Returns whether anything was new."""
        observations = [each for each in other.observations if each not in self.observations]
        logs = [each for each in other.logs if each not in self.logs]
        self.observations += observations
        self.logs += logs
        return bool(observations or logs)


def job_key(cluster: int, proc: int) -> int:
    return cluster << 32 | proc


def split_job_key(key: int) -> tuple[int, int]:
    return key >> 32, key & 0xFFFFFFFF
