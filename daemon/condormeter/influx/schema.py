"""Every measurement, tag and field, declared once. docs/schema.md is generated from this."""

from functools import cache
from typing import Literal, NamedTuple

from condormeter.model.outcomes import OUTCOMES

Kind = Literal["float", "integer", "string", "boolean"]


class Field(NamedTuple):
    name: str
    kind: Kind
    unit: str
    meaning: str


class Measurement(NamedTuple):
    name: str
    meaning: str
    tags: tuple[str, ...]
    fields: tuple[Field, ...]
    has_site_attributes: bool = False


TAGS = {
    "pool": "`pool_name`, or else the collector as configured",
    "schedd": "The schedd's name",
    "owner": "The job's Owner",
    "group": "AcctGroup, or else AccountingGroup without its user name",
    "outcome": "How the run ended: " + "; ".join(f"`{name}`, {meaning}" for name, meaning in OUTCOMES.items()),
    "status": "`completed` or `removed`",
    "job_type": "A DAG node's job type. Types beyond the first `dag.max_job_types` share the value `other`",
}

_ALL_FIELDS = [
    Field("job_id", "string", "", "Cluster and process, as in `12.0`"),
    Field("host", "string", "", "The execute node; for a job, that of its last run"),
    Field("batch", "string", "", "JobBatchName"),
    Field("universe", "string", "", "Container jobs are `vanilla`"),
    Field("dag", "string", "", "The path of the DAG file"),
    Field("dag_node", "string", "", "The DAG node's name"),
    Field("dagman_id", "integer", "", "The cluster of the DAGMan job that submitted the node"),
    Field("job_type", "string", "", "The node's name without its numbering"),
    Field("state", "string", "", "`running`, `suspended` or `transferring`"),
    Field("submit_time", "integer", "Unix time", "When the job was submitted"),
    Field("start_time", "integer", "Unix time", "When the run got its slot"),
    Field("end_time", "integer", "Unix time", "When it ended"),
    Field("wall_seconds", "float", "s", "Time on a slot, with file transfer and suspension"),
    Field("suspended_seconds", "float", "s", "The suspended part of the wall time"),
    Field("wait_seconds", "float", "s", "Time off a slot, since the submission or the run before"),
    Field("held_seconds", "float", "s", "The held part of the wait"),
    Field("cpu_seconds", "float", "s", "User and system CPU"),
    Field("system_cpu_seconds", "float", "s", "The system part of the CPU"),
    Field("cores", "float", "cores", "Cores held"),
    Field("core_seconds", "float", "core-s", "Wall time times cores"),
    Field("measured_cpu_seconds", "float", "s", "Numerator of efficiency: CPU for which the denominator is known"),
    Field("measured_core_seconds", "float", "core-s", "Denominator of efficiency: unsuspended time with known CPU"),
    Field("cpu_efficiency", "float", "ratio", "Never clamped. Do not average it: divide the sums of its parts"),
    Field("recent_cpu_efficiency", "float", "ratio", "Efficiency between the two latest CPU figures"),
    Field("user_cpu_efficiency", "float", "ratio", "The user share of the efficiency"),
    Field("system_cpu_efficiency", "float", "ratio", "The system share of the efficiency"),
    Field("sample_age_seconds", "float", "s", "The age of the CPU figure"),
    Field("idle_core_seconds", "float", "core-s", "Core time held and not used, up to the CPU figure"),
    Field("overuse", "boolean", "", "Whether the efficiency is above 1.1"),
    Field("requested_memory_bytes", "integer", "bytes", "RequestMemory"),
    Field("memory_bytes", "integer", "bytes", "Peak resident memory, over this and earlier runs"),
    Field("virtual_memory_bytes", "integer", "bytes", "Peak image size"),
    Field("gpus", "float", "GPUs", "GPUs held"),
    Field("requested_gpus", "float", "GPUs", "RequestGPUs"),
    Field("gpu_usage", "float", "GPUs", "GPUs kept busy, on average"),
    Field("gpu_memory_bytes", "integer", "bytes", "Peak GPU memory"),
    Field("gpu_seconds", "float", "GPU-s", "Wall time times GPUs"),
    Field("total_wall_seconds", "float", "s", "Wall time of all runs so far"),
    Field("total_cpu_seconds", "float", "s", "CPU of all runs so far"),
    Field("hs06_per_core", "float", "HS06", "The machine's benchmark score per core"),
    Field("hs06_per_watt", "float", "HS06/W", "The machine's benchmark score per watt"),
    Field("hs06_seconds", "float", "HS06-s", "Core time times the benchmark score, where that is known"),
    Field("hs06_core_seconds", "float", "core-s", "The core time that has a benchmark score"),
    Field("energy_wh", "float", "Wh", "Estimated energy"),
    Field("energy_core_seconds", "float", "core-s", "The core time that the energy covers"),
    Field("co2_grams", "float", "g", "Estimated emissions"),
    Field("exit_code", "integer", "", "If it exited"),
    Field("exit_signal", "integer", "", "If a signal killed it"),
    Field("reason", "string", "", "HTCondor's reason for an eviction, hold or removal"),
    Field("basis", "string", "", "`measured`, `observed` or `derived`"),
    Field("attempts", "integer", "runs", "1, or more for a derived run. Sum it to count runs"),
    Field("runs", "integer", "runs", "Runs that ended"),
    Field("jobs", "integer", "jobs", "Jobs. Sum it to count them"),
    Field("superseded", "boolean", "", "Better evidence has replaced this point, and its numbers are now 0"),
    *(
        Field(f"{outcome}_core_seconds", "float", "core-s", f"Core time of {outcome} runs")
        for outcome in ("evicted", "held", "failed", "removed")
    ),
    Field("interrupted_core_seconds", "float", "core-s", "Core time of lost, not_started and unknown runs"),
    *(
        Field(f"{status}_{unit}", kind, unit, f"{unit.capitalize()} of status {status}")
        for status in ("running", "suspended", "idle", "held", "completed", "removed")
        for unit, kind in dict[str, Kind](jobs="integer", cores="float").items()
    ),
    Field("waiting_cores", "float", "cores", "The mean over the hour's polls"),
    Field("running_gpus", "float", "GPUs", "GPUs of running jobs"),
    Field("recent_used_cores", "float", "cores", "Numerator of recent efficiency: cores kept busy"),
    Field("recent_measured_cores", "float", "cores", "Its denominator: cores of jobs whose recent use is known"),
    *(
        Field(f"{rule}_jobs", "integer", "jobs", f"Jobs that break the {rule} rule")
        for rule in ("low_efficiency", "stalled", "overuse")
    ),
    Field("machines", "integer", "machines", "Execute nodes"),
    *(
        Field(f"{share}_{resource}", "float", unit, meaning)
        for resource, unit in (("cores", "cores"), ("memory_bytes", "bytes"), ("gpus", "GPUs"))
        for share, meaning in (
            ("total", "Present"),
            ("claimed", "Claimed or matched"),
            ("free", "Unclaimed, and neither draining nor kept for the machine's owner"),
            ("draining", "Unclaimed on a draining node"),
        )
    ),
    Field("stranded_cores", "float", "cores", "Free on nodes with less than `condor.usable_memory_mib` left"),
    Field("firing", "integer", "", "1 while the alert fires, 0 as it resolves"),
    Field("rules", "string", "", "The rules that are broken"),
    Field("wasted_core_seconds", "float", "core-s", "Left idle, or taken in excess, while the rules were broken"),
    Field("worst_job_ids", "string", "", "Up to five"),
    Field("advice", "string", "", "What to request instead"),
    Field("up", "integer", "", "1 if the latest poll succeeded, else 0"),
    Field("last_success_time", "integer", "Unix time", "The end of the last poll that succeeded"),
    Field("poll_seconds", "float", "s", "How long the latest poll took"),
    Field("ads_read", "integer", "ads", "Whole ads that the latest poll read"),
    Field("ads_skipped", "integer", "ads", "Ads that it could not read"),
    Field("gaps", "integer", "gaps", "History gaps ever found"),
    Field("open_gaps", "integer", "gaps", "Those that no import has filled"),
    Field("error", "string", "", "Why the latest poll failed"),
    Field("backlog_points", "integer", "points", "Awaiting delivery, in the whole daemon"),
    Field("backlog_age_seconds", "float", "s", "How long the oldest of them has waited"),
    Field("refused_points", "integer", "points", "Set aside because InfluxDB refused them"),
    Field("dropped_points", "integer", "points", "Ever dropped from a full buffer. Never runs or jobs"),
    Field("ok", "boolean", "", "Always true"),
]
FIELDS = {field.name: field for field in _ALL_FIELDS}


def _measurement(name: str, meaning: str, tags: str, fields: str, *, site: bool = False) -> Measurement:
    return Measurement(name, meaning, tuple(tags.split()), tuple(FIELDS[each] for each in fields.split()), site)


_ACCOUNT = "pool schedd owner group"
_RECORD = """job_id host batch universe dag dag_node dagman_id job_type end_time wall_seconds suspended_seconds
    wait_seconds held_seconds cpu_seconds cores core_seconds measured_cpu_seconds measured_core_seconds cpu_efficiency
    requested_memory_bytes memory_bytes gpus energy_wh co2_grams exit_code exit_signal"""
_USAGE = """jobs runs core_seconds cpu_seconds measured_cpu_seconds measured_core_seconds gpu_seconds hs06_seconds
    hs06_core_seconds energy_wh energy_core_seconds co2_grams evicted_core_seconds held_core_seconds failed_core_seconds
    removed_core_seconds interrupted_core_seconds"""

RUN = _measurement(
    "condor_run",
    "One run that has ended, stamped with the second of its end.",
    f"{_ACCOUNT} outcome",
    f"{_RECORD} start_time system_cpu_seconds overuse gpu_usage hs06_per_core hs06_per_watt reason basis attempts "
    "superseded",
    site=True,
)
JOB = _measurement(
    "condor_job",
    "One job that has ended, with the sums of its runs.",
    f"{_ACCOUNT} status",
    f"{_RECORD} submit_time runs energy_core_seconds virtual_memory_bytes jobs superseded",
    site=True,
)
RUNNING = _measurement(
    "condor_running",
    "A running job's current run, every `sample_every_polls` polls. Goes to `influx.samples_bucket`.",
    _ACCOUNT,
    """job_id host batch state cores wall_seconds suspended_seconds cpu_seconds cpu_efficiency recent_cpu_efficiency
    user_cpu_efficiency system_cpu_efficiency sample_age_seconds idle_core_seconds requested_memory_bytes memory_bytes
    gpus requested_gpus gpu_usage gpu_memory_bytes total_wall_seconds total_cpu_seconds energy_wh""",
    site=True,
)
QUEUE = _measurement(
    "condor_queue",
    "Queue totals at each successful poll. An account that has emptied gets one point of zeros.",
    _ACCOUNT,
    """running_jobs running_cores suspended_jobs suspended_cores idle_jobs idle_cores held_jobs held_cores
    completed_jobs completed_cores removed_jobs removed_cores running_gpus measured_cpu_seconds measured_core_seconds
    recent_used_cores recent_measured_cores low_efficiency_jobs stalled_jobs overuse_jobs""",
)
SLOTS = _measurement(
    "condor_slots",
    "The pool's capacity at each poll.",
    "pool",
    """machines total_cores claimed_cores free_cores draining_cores stranded_cores total_memory_bytes
    claimed_memory_bytes free_memory_bytes draining_memory_bytes total_gpus claimed_gpus free_gpus draining_gpus""",
)
USAGE_HOURLY = _measurement(
    "condor_usage_hourly",
    "Ended runs, split over hours as `report usage` splits them. Stamped 1 ns into the hour. Carries a site's tags.",
    _ACCOUNT,
    _USAGE,
)
USAGE_DAILY = _measurement("condor_usage_daily", "The same by UTC day.", _ACCOUNT, _USAGE)
JOB_TYPE_HOURLY = _measurement(
    "condor_job_type_hourly", "The same by hour, for DAG nodes, by job type.", f"{_ACCOUNT} job_type", _USAGE
)
WAITING_HOURLY = _measurement(
    "condor_waiting_hourly",
    "Idle jobs' cores, once an hour has passed. Stamped 1 ns into it.",
    "pool schedd",
    "waiting_cores",
)
ALERT = _measurement(
    "condor_alert",
    "One owner's batch, at each poll while its alert fires and once as it resolves.",
    _ACCOUNT,
    "firing batch rules jobs wasted_core_seconds worst_job_ids advice",
)
HEALTH = _measurement(
    "condormeter_health",
    "The daemon's own state, after each poll of a schedd.",
    "pool schedd",
    """up last_success_time poll_seconds ads_read ads_skipped gaps open_gaps error backlog_points backlog_age_seconds
    refused_points dropped_points""",
)
PROBE = _measurement(
    "condormeter_probe", "A harmless write, by `check` and to tell a bad line from a failing server.", "", "ok"
)
MEASUREMENTS = (
    RUN,
    JOB,
    RUNNING,
    QUEUE,
    SLOTS,
    USAGE_HOURLY,
    USAGE_DAILY,
    JOB_TYPE_HOURLY,
    WAITING_HOURLY,
    ALERT,
    HEALTH,
    PROBE,
)


@cache
def reserved_names() -> frozenset[str]:
    """What a site cannot call its own tags and fields."""
    return frozenset({*TAGS, *FIELDS, "time", "day", "month"})
