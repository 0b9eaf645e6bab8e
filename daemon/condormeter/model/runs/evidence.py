"""What HTCondor has said about a job: ads and log events, as they were, before any interpretation."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self, TypeVar

from msgspec import Meta, Struct, defstruct, structs

from condormeter.model.declaration import Attribute, Scope, fields_of
from condormeter.model.facts import Job, Run, Status

# Job owners can write anything into most attributes. A value outside these bounds counts as unknown.
LAST_TIME = 2**32
Time = Annotated[int, Meta(ge=1, le=LAST_TIME)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Code = Annotated[int, Meta(ge=-(2**32), le=2**32)]
Seconds = Annotated[float, Meta(ge=0, le=2**30)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
LAST_PROC = 2**31 - 1
SiteValue = str | float | int | bool

CLOCK_SLACK_SECONDS = 5
"""How far two of HTCondor's own readings of one moment may differ."""
_UNNOTICED_END_SECONDS = 900
"""Polls that only count the running jobs may take one for running this long after its end."""


class JobStatus(IntEnum):
    IDLE = 1
    RUNNING = 2
    REMOVED = 3
    COMPLETED = 4
    HELD = 5
    TRANSFERRING_OUTPUT = 6
    SUSPENDED = 7
    BLOCKED = 9
    PREPARING = 10


ACTIVE_STATUSES = (JobStatus.RUNNING, JobStatus.TRANSFERRING_OUTPUT, JobStatus.SUSPENDED)
WAITING_STATUSES = (JobStatus.IDLE, JobStatus.BLOCKED, JobStatus.PREPARING)
FINAL_STATUSES = (JobStatus.COMPLETED, JobStatus.REMOVED)
STATUS_NAMES = {
    **dict.fromkeys(WAITING_STATUSES, Status.IDLE),
    JobStatus.RUNNING: Status.RUNNING,
    JobStatus.TRANSFERRING_OUTPUT: Status.RUNNING,
    JobStatus.SUSPENDED: Status.SUSPENDED,
    JobStatus.HELD: Status.HELD,
    JobStatus.COMPLETED: Status.COMPLETED,
    JobStatus.REMOVED: Status.REMOVED,
}


class Universe(IntEnum):
    STANDARD = 1
    VANILLA = 5
    SCHEDULER = 7
    GRID = 9
    JAVA = 10
    PARALLEL = 11
    LOCAL = 12
    VM = 13


UNIVERSE_NAMES: dict[int | None, str] = {universe: universe.name.lower() for universe in Universe}
_WITHOUT_CUMULATIVE_CPU = (Universe.LOCAL, Universe.GRID, Universe.PARALLEL, Universe.SCHEDULER)


class Source(IntEnum):
    QUEUE = 0
    LAST_SEEN = 1
    """The final queue snapshot of a run that a later poll no longer found."""
    EPOCH = 2
    HISTORY = 3


class Copied(NamedTuple):
    """Marks a field that is one attribute of the job ad, unchanged."""

    attribute: str


class ReadFact(NamedTuple):
    """A fact that model/facts.py takes straight from an attribute."""

    name: str
    attribute: Attribute
    field: str
    """Where an observation or an event keeps the attribute's value: under its name in lower case."""
    type: type
    scope: Scope

    def read(self, evidence: object) -> Any:
        value = getattr(evidence, self.field)
        if value is None or (not value and self.attribute.zero_is_unknown):
            return None
        return round(value * self.attribute.factor) if self.type is int else value * self.attribute.factor


def copy_facts(facts: Iterable[ReadFact], evidence: object, record: object) -> None:
    """Copy facts into a record that has none of them yet."""
    for name, attribute, field, kind, _ in facts:
        if (value := getattr(evidence, field)) or (value is not None and not attribute.zero_is_unknown):
            setattr(record, name, round(value * attribute.factor) if kind is int else value * attribute.factor)


def _read_facts(source: str) -> dict[str, ReadFact]:
    return {
        name: ReadFact(name, attribute, attribute.name.lower(), field.type, field.fact.scope)
        for name, field in fields_of(Run).items()
        if field.fact and (attribute := getattr(field.fact, source))
    }


AD_FACTS, EVENT_FACTS = _read_facts("ad"), _read_facts("event")


def _with_facts(name: str, base: type[Struct], facts: dict[str, ReadFact]) -> Any:
    fields = [(fact.field, Amount | None, None) for fact in facts.values()]
    return defstruct(name, fields, bases=(base,), module=__name__, gc=False)


class Machine(Struct, array_like=True, frozen=True, gc=False):
    cores: Amount | None = None
    hs06_per_core: Amount | None = None
    hs06_per_watt: Amount | None = None
    watts_per_core: Amount | None = None


class _Observation(Struct, array_like=True, gc=False):
    """One job ad. Most attributes outlive the run that they describe, so read them through `Attempt`."""

    source: Source
    global_id: str
    schedd: str
    cluster: Count
    proc: Count
    status: Annotated[JobStatus, Copied("JobStatus")]
    submit_time: Time | None = None
    seen_time: Time | None = None
    asked_time: Time | None = None
    """When the queue showed this very ad, if `seen_time` is another time.

    Off a slot, `seen_time` is when the job got its status. On a slot, it may be that of a later poll without news.
    """
    last_status: Annotated[Count | None, Copied("LastJobStatus")] = None
    status_time: Annotated[Time | None, Copied("EnteredCurrentStatus")] = None
    universe: Annotated[Count | None, Copied("JobUniverse")] = None
    owner: str | None = None
    group: str | None = None
    batch: str | None = None
    executable: str | None = None
    counted_elsewhere: bool = False
    is_docker: bool = False
    start_time: Annotated[Time | None, Copied("JobCurrentStartDate")] = None
    first_start_time: Annotated[Time | None, Copied("JobStartDate")] = None
    previous_start_time: Annotated[Time | None, Copied("JobLastStartDate")] = None
    execute_time: Annotated[Time | None, Copied("JobCurrentStartExecutingDate")] = None
    shadow_start_time: Annotated[Time | None, Copied("ShadowBday")] = None
    completion_time: Time | None = None
    vacate_time: Annotated[Time | None, Copied("LastVacateTime")] = None
    vacate_code: Annotated[Code | None, Copied("VacateReasonCode")] = None
    vacate_subcode: Annotated[Code | None, Copied("VacateReasonSubCode")] = None
    hold_code: Annotated[Code | None, Copied("HoldReasonCode")] = None
    hold_subcode: Annotated[Code | None, Copied("HoldReasonSubCode")] = None
    last_hold_code: Annotated[Code | None, Copied("LastHoldReasonCode")] = None
    last_hold_subcode: Annotated[Code | None, Copied("LastHoldReasonSubCode")] = None
    hold_reason: str | None = None
    """Of the present hold, or else of the last."""
    remove_reason: str | None = None
    reason: str | None = None
    """Why the run ended, as far as this ad alone can tell."""
    exit_code: Annotated[Code | None, Copied("ExitCode")] = None
    exit_signal: Code | None = None
    total_wall_seconds: Annotated[Seconds | None, Copied("RemoteWallClockTime")] = None
    last_wall_seconds: Annotated[Seconds | None, Copied("LastRemoteWallClockTime")] = None
    user_cpu_seconds: Annotated[Amount | None, Copied("RemoteUserCpu")] = None
    system_cpu_seconds: Annotated[Amount | None, Copied("RemoteSysCpu")] = None
    total_user_cpu_seconds: Annotated[Amount | None, Copied("CumulativeRemoteUserCpu")] = None
    total_system_cpu_seconds: Annotated[Amount | None, Copied("CumulativeRemoteSysCpu")] = None
    used_cores: Annotated[Amount | None, Copied("CpusUsage")] = None
    starter_seconds: Annotated[Seconds | None, Copied("StatsLifetimeStarter")] = None
    total_suspended_seconds: Annotated[Seconds | None, Copied("CumulativeSuspensionTime")] = None
    uncommitted_suspended_seconds: Annotated[Seconds | None, Copied("UncommittedSuspensionTime")] = None
    committed_suspended_seconds: Annotated[Seconds | None, Copied("CommittedSuspensionTime")] = None
    suspend_time: Time | None = None
    shadow_starts: Annotated[Count | None, Copied("NumShadowStarts")] = None
    job_starts: Annotated[Count | None, Copied("NumJobStarts")] = None
    reconnects: Annotated[Count | None, Copied("NumJobReconnects")] = None
    holds: Annotated[Count | None, Copied("NumHolds")] = None
    transferring: bool = False
    input_start_time: Time | None = None
    """These four are absent if they were an earlier run's."""
    input_end_time: Time | None = None
    output_start_time: Time | None = None
    output_end_time: Time | None = None
    total_input_bytes: float | None = None
    total_output_bytes: float | None = None
    last_input_bytes: float | None = None
    """Of the last run that moved any."""
    last_output_bytes: float | None = None
    host: str | None = None
    cores: Amount | None = None
    gpus: Amount | None = None
    requested_gpus: Annotated[Amount | None, Copied("RequestGPUs")] = None
    virtual_kib: Amount | None = None
    machines: tuple[Machine, ...] = ()
    """MachineAttrX0, MachineAttrX1 and so on: the newest match first."""
    dag: str | None = None
    dag_node: str | None = None
    dagman_id: Annotated[Count | None, Copied("DAGManJobId")] = None
    dag_parents: Annotated[str | None, Copied("DAGParentNodeNames")] = None
    job_type: str | None = None
    tags: dict[str, str] | None = None
    fields: dict[str, SiteValue] | None = None
    submitted_procs: Annotated[Count | None, Copied("TotalSubmitProcs")] = None
    """The schedd gives this to every job that it accepts, and no owner can change it."""
    arrived_after_time: Time | None = None
    """A poll at that time found that the schedd did not have the job yet."""
    doubt: str | None = None
    remote_pool: str | None = None
    polled_since_time: Time | None = None
    polled_until_time: Time | None = None
    """Between these two, polls of the schedd followed each other closely."""
    series: bytes | None = None
    """The run's earlier samples, in the last ad that polls saw of it."""

    @property
    def identity(self) -> tuple[object, ...]:
        """Two observations of one job with the same identity are readings of the same ad."""
        return self.source, self.status, self.start_time, self.seen_time, self.shadow_start_time, self.schedd

    def confirmed_at(self, poll_time: int | None) -> Self:
        """Date the ad of a job on a slot at a later poll, which had no news of it."""
        return structs.replace(self, asked_time=self.seen_time, seen_time=max(self.seen_time or 0, poll_time or 0))

    @property
    def claimed_schedd(self) -> str:
        """`schedd` is the one that answered. A job keeps the name that its schedd had when it was submitted."""
        return self.global_id.rsplit("#", 2)[0]

    @property
    def witnessed_time(self) -> int:
        """The last moment at which the ad was surely true."""
        if self.is_stopped or not (self.asked_time or self.source is Source.LAST_SEEN):
            return self.seen_time or 0
        return max(self.asked_time or 0, (self.seen_time or 0) - _UNNOTICED_END_SECONDS)

    @property
    def has_slot_size(self) -> bool:
        """Whether its cores are surely those of its present run's slot, and no request or left-over."""
        is_matched = bool(self.machines) and self.machines[0].cores == self.cores
        return self.universe == Universe.LOCAL or (is_matched and bool(self.execute_time) and not self.awaits_execution)

    @property
    def queued_time(self) -> int:
        """When the job entered the queue. With late materialization, that is after its cluster's QDate."""
        return int(self.global_id.rpartition("#")[2])

    @property
    def is_stopped(self) -> bool:
        """Whether the schedd has added the run to the job's totals, which it does once the shadow is gone."""
        if self.source is Source.HISTORY:
            return True
        return self.source is Source.QUEUE and self.status not in ACTIVE_STATUSES and self.shadow_start_time is None

    @property
    def is_final(self) -> bool:
        return self.status in FINAL_STATUSES and self.is_stopped

    @property
    def status_ended_the_run(self) -> bool:
        """Whether the job was still on its slot when it got its present status."""
        if self.last_status in ACTIVE_STATUSES:
            return True
        # A second hold or removal overwrites LastJobStatus. Then the times must tell.
        if self.last_status != self.status or not self.start_time or not self.status_time:
            return False
        own_seconds = self.last_wall_seconds or (self.total_wall_seconds if self.is_first_run else None) or 0
        return max(self.vacate_time or 0, self.start_time + own_seconds) >= self.status_time - CLOCK_SLACK_SECONDS

    @property
    def cpu_seconds(self) -> float | None:
        return None if self.user_cpu_seconds is None else self.user_cpu_seconds + (self.system_cpu_seconds or 0)

    @property
    def total_cpu_seconds(self) -> float | None:
        """CPU of all runs, where HTCondor's total can be trusted: a reconnect adds the same CPU twice."""
        if self.total_user_cpu_seconds is None or self.reconnects or self.universe in _WITHOUT_CUMULATIVE_CPU:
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
        """Whether the execute time is an earlier run's, and the CPU times with it."""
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
    INPUT_STARTS = 12
    INPUT_ENDS = 13
    OUTPUT_STARTS = 14
    OUTPUT_ENDS = 15
    MEMORY_UPDATE = 16

    @property
    def is_progress(self) -> bool:
        """Whether it only tells how a run goes, and changes no job's state."""
        return self >= EventKind.INPUT_STARTS


class _Event(Struct, array_like=True, gc=False):
    """One entry of an event log or a dagman.out."""

    time: int
    kind: EventKind
    host: str | None = None
    reason: str | None = None
    exit_code: Code | None = None
    exit_signal: Code | None = None
    user_cpu_seconds: Amount | None = None
    system_cpu_seconds: Amount | None = None
    used_cores: Amount | None = None
    cores: Amount | None = None
    gpus: Amount | None = None
    reason_code: Code | None = None
    reason_subcode: Code | None = None
    input_bytes: float | None = None
    output_bytes: float | None = None

    @property
    def identity(self) -> tuple[int, EventKind]:
        return self.time, self.kind


if TYPE_CHECKING:
    Observation = _Observation
    Event = _Event
else:
    Observation, Event = _with_facts("Observation", _Observation, AD_FACTS), _with_facts("Event", _Event, EVENT_FACTS)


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
    zone: str | None = None
    """In which its dates were read. It is empty if they name their own."""
    is_dated_late: bool = False
    """An old dagman.out has the time at which DAGMan read an event, and not the event's own."""
    is_parallel: bool = False

    @property
    def submit_time(self) -> int | None:
        for event in self.events:
            if event.kind is EventKind.SUBMIT:
                return event.time
        return None

    @property
    def identity(self) -> tuple[object, ...]:
        """Two logs of one job with the same identity are readings of one file, which may have grown."""
        return self.submit_time, self.schedd, self.owner, self.batch, self.dag, self.dag_node, self.dagman_id


class EarlierRuns(Struct, frozen=True):
    """Stands for the early part of the evidence of a job with very many runs. See archive.py."""

    before_time: int
    totals: dict[str, Any]
    """The job's totals over the runs that began before that time."""


class Evidence(Struct, array_like=True):
    """All that is known about one job. It only grows, and the order of arrival does not matter."""

    observations: list[Observation] = []
    logs: list[JobLog] = []
    restored_runs: list[Run] = []
    """Records that a lost ledger had published, as an output has given them back."""
    restored_job: Job | None = None
    earlier: EarlierRuns | None = None

    @property
    def job_id(self) -> tuple[int, int]:
        named = next(self._parts())
        return named.cluster, named.proc

    @property
    def schedd(self) -> str | None:
        if self.observations:
            return schedd_of(self.observations)
        return min((part.schedd for part in self._parts() if part.schedd), default=None)

    def _parts(self) -> Iterator[Observation | JobLog | Run | Job]:
        yield from self.observations
        yield from self.logs
        yield from self.restored_runs
        yield from filter(None, [self.restored_job])

    def absorb(self, other: "Evidence") -> bool:
        """Add other evidence of the same job, and return whether anything was new."""
        before = structs.astuple(self)
        if other.observations:
            self.observations = merged([*self.observations, *other.observations])
        if other.logs:
            self.logs = merged([*self.logs, *other.logs])
        if other.restored_runs:
            runs = [*self.restored_runs, *other.restored_runs]
            self.restored_runs = list({structs.astuple(run): run for run in runs}.values())
        self.restored_job = other.restored_job or self.restored_job
        return structs.astuple(self) != before


def first_doubt(ads: list[Observation]) -> str | None:
    for ad in ads:
        if ad.doubt:
            return ad.doubt
    return None


def schedd_names(ads: list[Observation]) -> set[str]:
    return {name for ad in ads for name in (ad.schedd, ad.claimed_schedd)}


def schedd_of(ads: list[Observation]) -> str:
    """Return the schedd that answered. A job that was on record before a renaming keeps the old name."""
    if not (answers := [ad for ad in ads if ad.schedd != ad.claimed_schedd]):
        return min(ad.schedd for ad in ads)
    is_renamed = not any(ad.doubt or ad.arrived_after_time for ad in answers)
    return min(ad.schedd for ad in (is_renamed and [ad for ad in ads if ad.schedd == ad.claimed_schedd]) or answers)


Mergeable = TypeVar("Mergeable", Observation, Event, JobLog)
_FOLLOW_THE_SETTINGS = ("cores", "machines", "job_type")


def merged(readings: Iterable[Mergeable]) -> list[Mergeable]:
    """Join readings with the same identity into one, field by field."""
    by_identity: dict[object, Mergeable] = {}
    for reading in readings:
        known = by_identity.setdefault(reading.identity, reading)
        if known is not reading and known != reading:
            fields = zip(known.__struct_fields__, structs.astuple(known), structs.astuple(reading), strict=True)
            by_identity[reading.identity] = type(known)(*(_merged_field(*field, reading) for field in fields))
    return list(by_identity.values())


def _merged_field(name: str, known: Any, new: Any, reading: object) -> Any:
    if new is None or new == () or known == new:
        return known
    if known is None:
        return new
    if name == "events":
        return sorted(merged([*known, *new]), key=lambda event: event.identity)
    if isinstance(known, dict):
        return known | new
    # These differ between two readings of an ad when a setting has changed, and the present setting should win.
    if name in _FOLLOW_THE_SETTINGS and isinstance(reading, _Observation):
        return new
    if name in ("arrived_after_time", "polled_since_time", "polled_until_time"):
        return min(known, new)
    # Any rule would do that ignores the order of arrival. Counters and peaks only rise.
    return max(known, new)


def job_key(cluster: int, proc: int) -> int:
    return cluster << 32 | proc


def split_job_key(key: int) -> tuple[int, int]:
    return key >> 32, key & 0xFFFFFFFF
