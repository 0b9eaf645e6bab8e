"""Every fact about a run or a job, declared once.

A declaration here gives the attribute that is asked of the schedd, the ledger's column, the InfluxDB field, the JSON
key and the row in docs/schema.md. They all have the fact's name. None means unknown.
"""

from enum import StrEnum
from typing import Annotated, Any

from msgspec import Struct, json

from condormeter.model.declaration import Attribute, Fact, Metric, Scope, Total
from condormeter.model.units import KIB, MIB, SECONDS_PER_DAY, product, ratio

MAX_RUN_SECONDS = 730 * SECONDS_PER_DAY
OVERUSE_RATIO = 1.1
_encode_sorted = json.Encoder(order="sorted").encode


class Outcome(StrEnum):
    """How a run ended."""

    COMPLETED = "completed"
    FAILED = "failed"
    EVICTED = "evicted"
    HELD = "held"
    REMOVED = "removed"
    LOST = "lost"
    NOT_STARTED = "not_started"
    UNKNOWN = "unknown"
    RUNNING = "running"


OUTCOME_MEANINGS = {
    Outcome.COMPLETED: "exited with code 0",
    Outcome.FAILED: "exited with another code, or died of a signal",
    Outcome.EVICTED: "was vacated or preempted",
    Outcome.HELD: "was ended by a hold",
    Outcome.REMOVED: "was ended by the job's removal",
    Outcome.LOST: "lost its shadow or its execute node",
    Outcome.NOT_STARTED: "had a slot but never executed",
    Outcome.UNKNOWN: "left no record of its end, as every derived run",
}


class Cause(StrEnum):
    """Why a run or a job did not complete."""

    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_DISK = "out_of_disk"
    OUTGREW_SIZE = "outgrew_size"
    """A first try, with less than its owner had asked for."""
    TIME_LIMIT = "time_limit"
    INPUT_TRANSFER = "input_transfer"
    OUTPUT_TRANSFER = "output_transfer"
    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    CANNOT_START = "cannot_start"
    MISSED_START_TIME = "missed_start_time"
    CHECKPOINT_FAILED = "checkpoint_failed"
    JOB_POLICY = "job_policy"
    SITE_POLICY = "site_policy"
    USER_HOLD = "user_hold"
    SUBMITTED_ON_HOLD = "submitted_on_hold"
    REMOVED = "removed"
    VACATED = "vacated"
    PREEMPTED = "preempted"
    CLAIM_REFUSED = "claim_refused"
    NODE_FAULT = "node_fault"
    LOST_CONTACT = "lost_contact"
    UNKNOWN = "unknown"
    BAD_HOST = "bad_host"
    """No record has it. Diagnoses and bills give it to the runs that failed on a black hole."""


class Basis(StrEnum):
    """What a run is known from."""

    MEASURED = "measured"
    """A record of its end."""
    OBSERVED = "observed"
    """Queue polls only."""
    DERIVED = "derived"
    """The job's totals, less its known runs."""


class Status(StrEnum):
    """Where a job stands."""

    IDLE = "idle"
    RUNNING = "running"
    SUSPENDED = "suspended"
    HELD = "held"
    COMPLETED = "completed"
    REMOVED = "removed"
    UNKNOWN = "unknown"


ENDED_STATUSES = (Status.COMPLETED, Status.REMOVED)


def as_json(site_values: object) -> str | None:
    return _encode_sorted(site_values).decode() if site_values else None


def site_values(tags: str | None, fields: str | None) -> dict[str, Any]:
    """Return a record's tags and fields by the site's names for them."""
    return json.decode(tags or "{}") | json.decode(fields or "{}") if tags or fields else {}


def _policys(meaning: str, name: str, factor: int) -> Fact:
    attribute = Attribute(f"Condormeter{name}", factor, zero_is_unknown=name != "SizedMemory")
    meaning += ", if the site's policy has sized it" + ("" if attribute.zero_is_unknown else ". 0 if it opts out")
    return Fact("bytes", meaning, attribute, scope=Scope.JOB, total=Total.LAST)


SIZING_FACTS = ("sized_memory_bytes", "own_memory_bytes", "sized_disk_bytes", "own_disk_bytes")


class Record(Struct, gc=False, omit_defaults=True):
    """What a run shares with its job."""

    pool: str | None = None
    schedd: str | None = None
    owner: str | None = None
    group: str | None = None
    tags: str | None = None
    """The site's own tags, as a JSON object. So are its `fields`."""
    fields: str | None = None
    cluster: int = 0
    proc: int = 0
    host: Annotated[str | None, Fact("", "The execute node; for a job, that of its last run", total=Total.LAST)] = None
    batch: Annotated[str | None, Fact("", "JobBatchName")] = None
    universe: Annotated[str | None, Fact("", "Container jobs are `vanilla`")] = None
    dag: Annotated[str | None, Fact("", "The path of the DAG file")] = None
    dag_node: Annotated[str | None, Fact("", "The DAG node's name")] = None
    dagman_id: Annotated[int | None, Fact("", "The cluster of the DAGMan job that submitted the node")] = None
    job_type: Annotated[str | None, Fact("", "The node's name without its numbering")] = None
    executable: str | None = None
    """Without its directory. It tells apart jobs that have no batch name."""
    end_time: Annotated[int, Fact("Unix time", "When it ended")] = 0
    wall_seconds: Annotated[
        float | None, Fact("s", "Time on a slot, with file transfer and suspension", total=Total.SUM)
    ] = None
    suspended_seconds: Annotated[float | None, Fact("s", "The suspended part of the wall time", total=Total.SUM)] = None
    wait_seconds: Annotated[
        float | None, Fact("s", "Time off a slot, since the submission or the run before", total=Total.SUM)
    ] = None
    held_seconds: Annotated[float | None, Fact("s", "The held part of the wait", total=Total.SUM)] = None
    cpu_seconds: Annotated[float | None, Fact("s", "User and system CPU", total=Total.SUM)] = None
    measured_core_seconds: Annotated[
        float | None,
        Fact(
            "core-s",
            "Denominator of efficiency: unsuspended time with known CPU",
            metric=Metric("run_measured_core_seconds_total", "The core time for which that CPU time stands"),
        ),
    ] = None
    cores: Annotated[float | None, Fact("cores", "Cores allocated", scope=Scope.JOB, total=Total.LAST)] = None
    requested_cores: Annotated[
        float | None,
        Fact(
            "cores",
            "RequestCpus. A slot can be larger",
            ad=Attribute("RequestCpus"),
            event=Attribute("RequestCpus"),
            scope=Scope.JOB,
            total=Total.LAST,
        ),
    ] = None
    gpus: Annotated[float | None, Fact("GPUs", "GPUs allocated", scope=Scope.JOB, total=Total.LAST)] = None
    requested_memory_bytes: Annotated[
        int | None,
        Fact(
            "bytes",
            "RequestMemory",
            ad=Attribute("RequestMemory", MIB),
            event=Attribute("RequestMemory", MIB),
            scope=Scope.JOB,
            total=Total.LAST,
        ),
    ] = None
    memory_bytes: Annotated[
        int | None,
        Fact(
            "bytes",
            "Peak resident memory, over this and earlier runs",
            ad=Attribute("ResidentSetSize", KIB, is_rounded=True, zero_is_unknown=True),
            event=Attribute("MemoryUsage", MIB, zero_is_unknown=True),
            scope=Scope.ALL_RUNS,
            total=Total.PEAK,
        ),
    ] = None
    disk_bytes: Annotated[
        int | None,
        Fact(
            "bytes",
            "Peak size of the scratch directory",
            ad=Attribute("DiskUsage", KIB, is_rounded=True),
            event=Attribute("DiskUsage", KIB),
            total=Total.PEAK,
        ),
    ] = None
    requested_disk_bytes: Annotated[
        int | None,
        Fact(
            "bytes",
            "RequestDisk",
            ad=Attribute("RequestDisk", KIB),
            event=Attribute("RequestDisk", KIB),
            scope=Scope.JOB,
            total=Total.LAST,
        ),
    ] = None
    allocated_memory_bytes: Annotated[
        int | None,
        Fact(
            "bytes",
            "Memory allocated: the slot's, or else the request",
            ad=Attribute("MemoryProvisioned", MIB, zero_is_unknown=True),
            event=Attribute("Memory", MIB, zero_is_unknown=True),
            total=Total.LAST,
        ),
    ] = None
    sized_memory_bytes: Annotated[int | None, _policys("The memory of its first try", "SizedMemory", MIB)] = None
    own_memory_bytes: Annotated[int | None, _policys("The memory that its owner asked for", "OwnMemory", MIB)] = None
    sized_disk_bytes: Annotated[int | None, _policys("The disk of its first try", "SizedDisk", KIB)] = None
    own_disk_bytes: Annotated[int | None, _policys("The disk that its owner asked for", "OwnDisk", KIB)] = None
    gpu_memory_bytes: Annotated[
        int | None,
        Fact(
            "bytes",
            "Peak memory on the fullest GPU",
            ad=Attribute("GPUsMemoryUsage", MIB),
            event=Attribute("GPUsMemoryUsage", MIB),
            total=Total.PEAK,
        ),
    ] = None
    input_seconds: Annotated[
        float | None, Fact("s", "Input transfer, with its wait in the transfer queue", total=Total.SUM)
    ] = None
    output_seconds: Annotated[float | None, Fact("s", "Output transfer, likewise", total=Total.SUM)] = None
    input_bytes: Annotated[int | None, Fact("bytes", "Transferred to the execute node", total=Total.SUM)] = None
    output_bytes: Annotated[int | None, Fact("bytes", "Transferred from it", total=Total.SUM)] = None
    executing_seconds: Annotated[
        float | None, Fact("s", "Wall time without set-up, transfers and suspension", total=Total.SUM)
    ] = None
    executing_core_seconds: Annotated[
        float | None, Fact("core-s", "Denominator of the efficiency while executing", total=Total.SUM)
    ] = None
    energy_wh: Annotated[float | None, Fact("Wh", "Estimated energy", total=Total.SUM)] = None
    co2_grams: Annotated[float | None, Fact("g", "Estimated emissions", total=Total.SUM)] = None
    exit_code: Annotated[int | None, Fact("", "If it exited")] = None
    exit_signal: Annotated[int | None, Fact("", "If a signal killed it")] = None
    reason: Annotated[str | None, Fact("", "HTCondor's reason for an eviction, hold or removal")] = None
    reason_code: Annotated[int | None, Fact("", "Its HoldReasonCode or VacateReasonCode")] = None
    reason_subcode: Annotated[int | None, Fact("", "Its subcode")] = None
    cause: Annotated[
        Cause | None, Fact("", f"Why it did not complete: {', '.join(f'`{cause}`' for cause in list(Cause)[:-1])}")
    ] = None
    reason_pattern: int | None = None
    """The same for reasons that differ only in their particulars."""
    remote_pool: str | None = None
    """RemotePool, which is empty for a run in the schedd's own pool."""
    doubt: Annotated[str | None, Fact("", "A false claim in the job's ad, which is not counted")] = None

    @property
    def job_id(self) -> Annotated[str, Fact("", "Cluster and process, as in `12.0`")]:
        return f"{self.cluster}.{self.proc}"


_CORE_SECONDS = Fact(
    "core-s",
    "Wall time times cores",
    total=Total.SUM,
    product=("wall_seconds", "cores"),
    metric=Metric("run_core_seconds_total", "Wall time times cores, of runs that ended"),
)
_MEASURED_CPU_SECONDS = Fact(
    "s",
    "Numerator of efficiency: CPU for which the denominator is known",
    total=Total.SUM,
    product=("cpu_seconds",),
    given="measured_core_seconds",
    metric=Metric("run_cpu_seconds_total", "CPU time of runs that ended, where it is known"),
)
_ENERGY_CORE_SECONDS = Fact(
    "core-s", "The core time that the energy covers", product=("wall_seconds", "cores"), given="energy_wh"
)
_EXECUTING_CPU_SECONDS = Fact("s", "Numerator of the efficiency while executing", total=Total.SUM)
_EXECUTING_CPU_EFFICIENCY = Fact("ratio", "CPU efficiency while executing")
_MEASURED_GPU_SECONDS = Fact(
    "GPU-s",
    "Denominator of GPU efficiency: GPU time whose use is known",
    total=Total.SUM,
    product=("wall_seconds", "gpus"),
    known="gpu_usage",
)
_USED_GPU_SECONDS = Fact(
    "GPU-s", "Its numerator: GPU time kept busy", total=Total.SUM, product=("wall_seconds", "gpu_usage"), given="gpus"
)
_GPU_EFFICIENCY = Fact("ratio", "GPUs kept busy, of those allocated")
_CPU_EFFICIENCY = Fact("ratio", "Never clamped. Do not average it: divide the sums of its parts")


class Run(Record, gc=False):
    """One attempt of one job on one slot."""

    start_time: Annotated[int, Fact("Unix time", "When the run got its slot")] = 0
    booked_end_time: int | None = None
    """The end by the schedd's accounts. Unlike an epoch record's time, every source agrees on it."""
    execute_time: int | None = None
    system_cpu_seconds: Annotated[float | None, Fact("s", "The system part of the CPU")] = None
    gpu_usage: Annotated[
        float | None,
        Fact("GPUs", "GPUs kept busy, on average", ad=Attribute("GPUsAverageUsage"), event=Attribute("GPUsUsage")),
    ] = None
    hs06_per_core: Annotated[float | None, Fact("HS06", "The machine's benchmark score per core")] = None
    hs06_per_watt: Annotated[float | None, Fact("HS06/W", "The machine's benchmark score per watt")] = None
    watts_per_core: float | None = None
    outcome: Outcome = Outcome.UNKNOWN
    basis: Annotated[Basis, Fact("", "`measured`, `observed` or `derived`")] = Basis.OBSERVED
    attempts: Annotated[int, Fact("runs", "1, or more for a derived run. Sum it to count runs")] = 1
    stalled_seconds: float | None = None
    """For how long a run that is still going has hung."""
    series: bytes | None = None
    """Its CPU and memory over time. model/runs/series.py packs it, and works out the next two."""
    peak_used_cores: float | None = None
    quiet_seconds: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.outcome != Outcome.RUNNING

    @property
    def core_seconds(self) -> Annotated[float | None, _CORE_SECONDS]:
        return product(self.wall_seconds, self.cores)

    @property
    def measured_cpu_seconds(self) -> Annotated[float | None, _MEASURED_CPU_SECONDS]:
        return self.cpu_seconds if self.measured_core_seconds else None

    @property
    def cpu_efficiency(self) -> Annotated[float | None, _CPU_EFFICIENCY]:
        return ratio(self.cpu_seconds, self.measured_core_seconds)

    @property
    def overuse(self) -> Annotated[bool | None, Fact("", f"Whether the efficiency is above {OVERUSE_RATIO}")]:
        efficiency = self.cpu_efficiency
        return None if efficiency is None else efficiency > OVERUSE_RATIO

    @property
    def executing_cpu_seconds(self) -> Annotated[float | None, _EXECUTING_CPU_SECONDS]:
        return self.cpu_seconds if self.executing_core_seconds else None

    @property
    def executing_cpu_efficiency(self) -> Annotated[float | None, _EXECUTING_CPU_EFFICIENCY]:
        return ratio(self.cpu_seconds, self.executing_core_seconds)

    @property
    def measured_gpu_seconds(self) -> Annotated[float | None, _MEASURED_GPU_SECONDS]:
        return None if self.gpu_usage is None else product(self.wall_seconds, self.gpus)

    @property
    def used_gpu_seconds(self) -> Annotated[float | None, _USED_GPU_SECONDS]:
        return product(self.wall_seconds, self.gpu_usage) if self.gpus else None

    @property
    def gpu_efficiency(self) -> Annotated[float | None, _GPU_EFFICIENCY]:
        return ratio(self.gpu_usage, self.gpus)

    def measure_over(self, seconds: float | None) -> None:
        """State for how much of the run, suspensions included, its CPU time stands."""
        if self.cpu_seconds is None or seconds is None or self.suspended_seconds is None or self.cores is None:
            self.measured_core_seconds = None
        else:
            self.measured_core_seconds = max(0.0, seconds - self.suspended_seconds) * self.cores


class Job(Record, gc=False):
    submit_time: Annotated[int | None, Fact("Unix time", "When the job was submitted")] = None
    status: Status = Status.IDLE
    runs: Annotated[int, Fact("runs", "Runs that ended")] = 0
    core_seconds: Annotated[float | None, _CORE_SECONDS] = None
    measured_cpu_seconds: Annotated[float | None, _MEASURED_CPU_SECONDS] = None
    energy_core_seconds: Annotated[float | None, _ENERGY_CORE_SECONDS] = None
    virtual_memory_bytes: Annotated[int | None, Fact("bytes", "Peak image size")] = None
    executing_cpu_seconds: Annotated[float | None, _EXECUTING_CPU_SECONDS] = None
    measured_gpu_seconds: Annotated[float | None, _MEASURED_GPU_SECONDS] = None
    used_gpu_seconds: Annotated[float | None, _USED_GPU_SECONDS] = None
    dag_parents: str | None = None
    is_held_without_run: bool | None = None
    """Its reason is that of a hold which ended no run."""

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED_STATUSES

    @property
    def cpu_efficiency(self) -> Annotated[float | None, _CPU_EFFICIENCY]:
        return ratio(self.measured_cpu_seconds, self.measured_core_seconds)

    @property
    def executing_cpu_efficiency(self) -> Annotated[float | None, _EXECUTING_CPU_EFFICIENCY]:
        return ratio(self.executing_cpu_seconds, self.executing_core_seconds)

    @property
    def gpu_efficiency(self) -> Annotated[float | None, _GPU_EFFICIENCY]:
        return ratio(self.used_gpu_seconds, self.measured_gpu_seconds)

    @property
    def outcome(self) -> str:
        """Its status, but that HTCondor calls a job completed whatever its exit code."""
        return Outcome.FAILED if self.status == Status.COMPLETED and self.cause else self.status

    @property
    def energy_coverage(self) -> float | None:
        return ratio(self.energy_core_seconds or 0, self.core_seconds)


def _same_as(name: str) -> Fact:
    fact: Fact = Record.__annotations__[name].__metadata__[0]
    return fact._replace(product=(name,))


def _memory_time(which: str, amount: str, given: str | None = None) -> Fact:
    return Fact("byte-s", f"Wall time times memory {which}", product=("wall_seconds", amount), given=given)


def _badput_of(kind: str) -> Fact:
    return Fact("core-s", f"Core time of {kind} runs")


class Usage(Struct):
    """Sums over runs. Each `product` is shared among periods in proportion to the time that the run spent in them."""

    jobs: Annotated[int, Fact("jobs", "Jobs. Sum it to count them")] = 0
    runs: Annotated[int, Fact("runs", "Runs that ended", metric=Metric("ended_runs_total"))] = 0
    core_seconds: Annotated[float | None, _CORE_SECONDS] = None
    cpu_seconds: Annotated[float | None, _same_as("cpu_seconds")] = None
    measured_cpu_seconds: Annotated[float | None, _MEASURED_CPU_SECONDS] = None
    measured_core_seconds: Annotated[float | None, _same_as("measured_core_seconds")] = None
    gpu_seconds: Annotated[float | None, Fact("GPU-s", "Wall time times GPUs", product=("wall_seconds", "gpus"))] = None
    hs06_seconds: Annotated[
        float | None,
        Fact(
            "HS06-s",
            "Core time times the benchmark score, where that is known",
            product=("wall_seconds", "cores", "hs06_per_core"),
        ),
    ] = None
    hs06_core_seconds: Annotated[
        float | None,
        Fact(
            "core-s",
            "The core time that has a benchmark score",
            product=("wall_seconds", "cores"),
            given="hs06_per_core",
        ),
    ] = None
    energy_wh: Annotated[float | None, _same_as("energy_wh")] = None
    energy_core_seconds: Annotated[float | None, _ENERGY_CORE_SECONDS] = None
    co2_grams: Annotated[float | None, _same_as("co2_grams")] = None
    evicted_core_seconds: Annotated[float | None, _badput_of("evicted")] = 0
    held_core_seconds: Annotated[float | None, _badput_of("held")] = 0
    failed_core_seconds: Annotated[float | None, _badput_of("failed")] = 0
    removed_core_seconds: Annotated[float | None, _badput_of("removed")] = 0
    interrupted_core_seconds: Annotated[float | None, _badput_of("lost, not_started and unknown")] = 0
    measured_gpu_seconds: Annotated[float | None, _MEASURED_GPU_SECONDS] = None
    used_gpu_seconds: Annotated[float | None, _USED_GPU_SECONDS] = None
    memory_byte_seconds: Annotated[float | None, _memory_time("allocated", "allocated_memory_bytes")] = None
    measured_memory_byte_seconds: Annotated[
        float | None, _memory_time("allocated, where the peak is known", "allocated_memory_bytes", "memory_bytes")
    ] = None
    used_memory_byte_seconds: Annotated[
        float | None, _memory_time("at its peak", "memory_bytes", "allocated_memory_bytes")
    ] = None
    input_seconds: Annotated[float | None, _same_as("input_seconds")] = None
    output_seconds: Annotated[float | None, _same_as("output_seconds")] = None
    provisional_core_seconds: float | None = 0
    """Of runs that are still going."""

    def add(self, other: "Usage") -> None:
        for name in self.__struct_fields__:
            if (amount := getattr(other, name)) is not None:
                setattr(self, name, (getattr(self, name) or 0) + amount)


OUTCOMES_BY_MEASURE = {
    "evicted_core_seconds": [Outcome.EVICTED],
    "held_core_seconds": [Outcome.HELD],
    "failed_core_seconds": [Outcome.FAILED],
    "removed_core_seconds": [Outcome.REMOVED],
    "interrupted_core_seconds": [Outcome.LOST, Outcome.NOT_STARTED, Outcome.UNKNOWN],
    "provisional_core_seconds": [Outcome.RUNNING],
}
