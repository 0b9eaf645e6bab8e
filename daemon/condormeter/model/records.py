"""Runs and jobs, as the ledger stores them. An attribute's name is also its JSON key and its InfluxDB field."""

from msgspec import Struct, json

MIB = 2**20
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400
MAX_RUN_SECONDS = 730 * SECONDS_PER_DAY
OVERUSE_RATIO = 1.1
_encode_sorted = json.Encoder(order="sorted").encode


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def as_json(site_values: object) -> str | None:
    return _encode_sorted(site_values).decode() if site_values else None


def product(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first * second


def to_bytes(amount: float | None, unit_bytes: int) -> int | None:
    return None if amount is None else round(amount * unit_bytes)


class Record(Struct, gc=False):
    """What a run shares with its job."""

    pool: str | None = None
    schedd: str | None = None
    owner: str | None = None
    group: str | None = None
    tags: str | None = None
    """The site's own tags, as a JSON object. So are its `fields`."""
    cluster: int = 0
    proc: int = 0
    batch: str | None = None
    universe: str | None = None
    dag: str | None = None
    dag_node: str | None = None
    dagman_id: int | None = None
    job_type: str | None = None
    fields: str | None = None
    host: str | None = None
    end_time: int = 0
    wall_seconds: float | None = None
    suspended_seconds: float | None = None
    wait_seconds: float | None = None
    held_seconds: float | None = None
    cpu_seconds: float | None = None
    measured_core_seconds: float | None = None
    """The denominator of efficiency: core-seconds, net of suspension, for which CPU is known."""
    cores: float | None = None
    gpus: float | None = None
    requested_memory_bytes: int | None = None
    memory_bytes: int | None = None
    energy_wh: float | None = None
    co2_grams: float | None = None
    exit_code: int | None = None
    exit_signal: int | None = None

    @property
    def job_id(self) -> str:
        return f"{self.cluster}.{self.proc}"


class Run(Record, gc=False):
    start_time: int = 0
    booked_end_time: int | None = None
    """The end by the schedd's accounts. It outlives the epoch record, so points are stamped with it."""
    system_cpu_seconds: float | None = None
    gpu_usage: float | None = None
    hs06_per_core: float | None = None
    hs06_per_watt: float | None = None
    watts_per_core: float | None = None
    outcome: str = "unknown"
    reason: str | None = None
    basis: str = "observed"
    attempts: int = 1

    @property
    def has_ended(self) -> bool:
        return self.outcome != "running"

    @property
    def core_seconds(self) -> float | None:
        return product(self.wall_seconds, self.cores)

    @property
    def measured_cpu_seconds(self) -> float | None:
        return self.cpu_seconds if self.measured_core_seconds else None

    @property
    def cpu_efficiency(self) -> float | None:
        return ratio(self.cpu_seconds, self.measured_core_seconds)

    @property
    def overuse(self) -> bool | None:
        efficiency = self.cpu_efficiency
        return None if efficiency is None else efficiency > OVERUSE_RATIO

    def measure_over(self, seconds: float | None) -> None:
        """State for how much of the run, suspensions included, its CPU figure stands."""
        if self.cpu_seconds is None or seconds is None or self.suspended_seconds is None or self.cores is None:
            self.measured_core_seconds = None
        else:
            self.measured_core_seconds = max(0.0, seconds - self.suspended_seconds) * self.cores


class Job(Record, gc=False):
    submit_time: int | None = None
    status: str = "idle"
    runs: int = 0
    core_seconds: float | None = None
    measured_cpu_seconds: float | None = None
    energy_core_seconds: float | None = None
    virtual_memory_bytes: int | None = None
    dag_parents: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "removed")

    @property
    def cpu_efficiency(self) -> float | None:
        return ratio(self.measured_cpu_seconds, self.measured_core_seconds)

    @property
    def energy_coverage(self) -> float | None:
        return ratio(self.energy_core_seconds or 0, self.core_seconds)
