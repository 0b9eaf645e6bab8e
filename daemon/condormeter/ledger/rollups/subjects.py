"""All that is added up over runs and jobs, and the rollups that cache it. Every text here is SQL over one record."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from condormeter.ledger.filters import record_column
from condormeter.ledger.tables import ENDED_JOB, ENDED_RUN, WAIT
from condormeter.model.declaration import Fact, facts_of
from condormeter.model.diagnosis.hosts import HostEvidence
from condormeter.model.diagnosis.profile import (
    CLOCK_ERROR_SECONDS,
    ENDINGS_BY_CAUSE,
    ENDINGS_BY_OUTCOME,
    GPU_ERROR,
    MEMORY_STEPS_BYTES,
    OUT_OF_RESOURCES_CODE,
    WELL_USED,
    Ending,
)
from condormeter.model.facts import OUTCOMES_BY_MEASURE, Cause, Usage
from condormeter.model.periods import Level
from condormeter.model.planning.slots import SIZE_STEPS_CORES
from condormeter.model.runs.causes import VACATED_BY_SCHEDD
from condormeter.model.units import GIB, MIB


class RecordSource(Struct, frozen=True, kw_only=True, eq=False):
    """What the records of one table add to a subject."""

    table: str = "runs"
    condition: str = "true"
    time: str = "end_time"
    """The last second in whose period a record has a part."""
    counts: dict[str, str] = {}
    """Added in that period alone."""
    shares: dict[str, str] = {}
    """Shared among the periods from `start_time` onwards, in proportion to time."""
    peaks: dict[str, str] = {}
    """The highest value among the records that touch a period."""
    keys: dict[str, str] = {}
    """Those that are not simply the record's column of that name."""
    victim_keys: dict[str, str] = {}
    """What they are instead for a run that failed on a black hole."""

    def column(self, name: str) -> str:
        return self.keys.get(name) or record_column(name)


class Rollup(NamedTuple):
    """A table with a row for each level, period and combination of keys."""

    name: str
    keys: tuple[str, ...]
    levels: tuple[Level, ...] = (Level.DAY, Level.MONTH)
    """The finest first."""
    measures: tuple[str, ...] = ()
    """By default, all of its subject's."""


class RollupSubject:
    def __init__(self, sources: list[RecordSource], *rollups: Rollup) -> None:
        """A query takes the first of `rollups` that has all that it needs, and else reads the records."""
        self.sources = sources
        self.peaks = {name for source in sources for name in source.peaks}
        names = (name for source in sources for name in (*source.counts, *source.shares, *source.peaks))
        self.measures = tuple(dict.fromkeys(names))
        self.rollups = [rollup._replace(measures=rollup.measures or self.measures) for rollup in rollups]

    def widest_like(self, rollup: Rollup) -> Rollup:
        """Return the rollup whose new totals also give this one's, which spares a reading of the records."""
        is_split = any(source.shares for source in self.sources)  # Then finer periods would cost more.
        return next(
            other
            for other in reversed(self.rollups)
            if {*rollup.keys, *rollup.measures} <= {*other.keys, *other.measures}
            and not (is_split and other.levels[0] != rollup.levels[0])
        )

    def total(self, measure: str) -> str:
        return f"{'max' if measure in self.peaks else 'sum'}({measure})"


def _product(fact: Fact) -> str:
    factors = " * ".join(fact.product)
    condition = f"{fact.known} NOTNULL" if fact.known else fact.given
    return f"iif({condition}, {factors}, NULL)" if condition else factors


def _if(condition: str, value: str) -> str:
    return f"coalesce(iif({condition}, {value}, 0), 0)"


def _known(*names: str) -> dict[str, str]:
    return {name: f"coalesce({name}, 0)" for name in names}


def _ceiling(value: str) -> str:
    return f"max(1, CAST({value} AS INTEGER) + ({value} > CAST({value} AS INTEGER)))"


def _choice(column: str, choices: Mapping[Any, Ending]) -> str:
    return f"CASE {column} {' '.join(f'WHEN {key.value!r} THEN {value.value!r}' for key, value in choices.items())} END"


def _steps_above(value: str, limits: list[str]) -> str:
    return f"coalesce({' + '.join(f'({value} > {limit})' for limit in limits)}, 0)"


_ORIGIN = ("pool", "schedd")
_ACCOUNT = ("owner", *_ORIGIN, "group", "job_type", "tags", "texts")
_BATCH = ("owner", "batch", *_ACCOUNT[1:])
_HOURLY = (Level.HOUR, Level.DAY, Level.MONTH)
# The hours of some time zones begin at half past.
_HALF_HOURLY = (Level.HALF_HOUR, Level.MONTH)
PRICED = ("core_seconds", "gpu_seconds", "memory_byte_seconds")

_USAGE_SHARES = {name: _product(fact) for name, fact in facts_of(Usage).items() if fact.product} | {
    name: _if(f"outcome IN ({', '.join(repr(outcome.value) for outcome in outcomes)})", "wall_seconds * cores")
    for name, outcomes in OUTCOMES_BY_MEASURE.items()
}
USAGE = RollupSubject(
    [
        RecordSource(counts={"runs": f"iif({ENDED_RUN}, attempts, 0)"}, shares=_USAGE_SHARES),
        RecordSource(table="jobs", condition=ENDED_JOB, counts={"jobs": "1"}),
    ],
    Rollup("usage_of_pool", _ORIGIN, _HALF_HOURLY, (*PRICED, "cpu_seconds")),
    Rollup("usage_by_account", _ACCOUNT, _HOURLY),
    Rollup("usage_by_host", ("host", *_ORIGIN)),
    Rollup("usage_by_batch", _BATCH),
)

_HAS_CPU = "measured_core_seconds > 0 AND cpu_seconds NOTNULL AND cores"
_HAS_GPU_USAGE = "gpus AND gpu_usage NOTNULL"
_TRANSFER = "coalesce(input_seconds, 0) + coalesce(output_seconds, 0)"
_EXECUTING = "coalesce(executing_core_seconds, measured_core_seconds)"
_MEMORY = "wall_seconds * allocated_memory_bytes"
_IS_UNNAMED = "batch ISNULL AND job_type ISNULL"
# The kernel kills with signal 9 when memory runs out, and a shell makes exit code 137 of that.
IS_CUT_OFF = f"exit_signal = 9 OR exit_code = 137 OR (cause = 'unknown' AND reason_code = {OUT_OF_RESOURCES_CODE})"
# Release 1.0.0 kept neither a run's transfers and set-up nor its other requests, so its use cannot be judged.
_IS_INCOMPLETE = """requested_cores ISNULL AND requested_disk_bytes ISNULL AND cpu_seconds NOTNULL
    AND basis != 'derived' AND (requested_memory_bytes OR cores > 1)"""
_ENDING = f"coalesce({_choice('cause', ENDINGS_BY_CAUSE)}, {_choice('outcome', ENDINGS_BY_OUTCOME)}, 'other')"
_IS_NODE_FAULT = f"cause IN ('{Cause.NODE_FAULT}', '{Cause.LOST_CONTACT}')"
OWN_MEMORY, OWN_DISK = (f"coalesce(own_{name}_bytes, requested_{name}_bytes)" for name in ("memory", "disk"))
"""What the owner asked for, whatever the site's policy made of it."""
_IS_FIRST_TRY = f"cause IS '{Cause.OUTGREW_SIZE}'"
_REQUESTED_MIB = f"{OWN_MEMORY} / {MIB}"
_READY_TIME = "start_time - CAST(coalesce(wait_seconds, 0) AS INTEGER)"
_BAD_HOST = f"'{Cause.BAD_HOST}'"
PROFILED_RUNS = RecordSource(
    condition="cores",
    time="max(start_time, end_time - 1)",
    keys={
        "gpus": "coalesce(gpus, 0)",
        "executable": f"iif({_IS_UNNAMED}, executable, NULL)",
        "memory_step": _if(_IS_UNNAMED, _steps_above(OWN_MEMORY, list(map(str, MEMORY_STEPS_BYTES)))),
        "memory_class": _steps_above("allocated_memory_bytes", [f"cores * {gib * GIB}" for gib in (4, 8, 16, 64)]),
        "ending": _ENDING,
        # Requests of one class have as many digits, and the same first two.
        "request_class": f"coalesce(length({_REQUESTED_MIB}) * 100 + substr({_REQUESTED_MIB}, 1, 2), 0)",
    },
    victim_keys={"ending": _BAD_HOST},
    counts={"ended_measured_runs": _if(_HAS_CPU, "attempts")},
    shares={
        "runs": "attempts",
        "measured_runs": _if(_HAS_CPU, "attempts"),
        "incomplete_runs": _if(_IS_INCOMPLETE, "attempts"),
        "sized_runs": _if("sized_memory_bytes", "attempts"),
        "timed_runs": _if("wall_seconds NOTNULL", "attempts"),
        "wall_seconds": "coalesce(wall_seconds, 0)",
        "slot_seconds": f"max(coalesce(wall_seconds, 0), {_TRANSFER} + coalesce(executing_seconds, 0))",
        "transfer_seconds": _TRANSFER,
        "measured_core_seconds": _if(_HAS_CPU, "measured_core_seconds"),
        "executing_core_seconds": _if(_HAS_CPU, _EXECUTING),
        "cpu_seconds": _if(_HAS_CPU, "cpu_seconds"),
        "idle_core_seconds": _if(f"{_HAS_CPU} AND NOT {_IS_FIRST_TRY}", "max(0, measured_core_seconds - cpu_seconds)"),
        "badput_seconds": _if(f"cause NOTNULL AND NOT {_IS_FIRST_TRY}", "wall_seconds"),
        "spare_core_seconds": _if(
            f"cause ISNULL AND cpu_seconds < {WELL_USED} * measured_core_seconds", "measured_core_seconds - cpu_seconds"
        ),
        "node_fault_seconds": _if(_IS_NODE_FAULT, "1 + coalesce(wall_seconds, 0)"),
        "measured_gpu_seconds": _if(_HAS_GPU_USAGE, "wall_seconds * gpus"),
        "used_gpu_seconds": _if(_HAS_GPU_USAGE, "wall_seconds * gpu_usage"),
        "memory_byte_seconds": f"coalesce({_MEMORY}, 0)",
        "measured_memory_byte_seconds": _if("memory_bytes", _MEMORY),
        "idle_memory_byte_seconds": _if("memory_bytes", "wall_seconds * max(0, allocated_memory_bytes - memory_bytes)"),
        "freed_memory_byte_seconds": _if(
            f"sized_memory_bytes AND NOT {_IS_FIRST_TRY}",
            "wall_seconds * max(0, own_memory_bytes - allocated_memory_bytes)",
        ),
        "cut_off_runs": _if(IS_CUT_OFF, "1"),
        "stalled_runs": _if("stalled_seconds", "1"),
        **_known("stalled_seconds", "quiet_seconds"),
    },
    peaks={
        "needed_cores": _if(
            _HAS_CPU,
            _ceiling(f"(cpu_seconds - {CLOCK_ERROR_SECONDS}) / ({_EXECUTING} / cores + {CLOCK_ERROR_SECONDS})"),
        ),
        # The average may take in the transfers, during which no GPU is busy.
        "needed_gpus": _if(
            _HAS_GPU_USAGE, _ceiling(f"gpu_usage * coalesce(wall_seconds / executing_seconds, 1) - {GPU_ERROR}")
        ),
        **_known("memory_bytes", "disk_bytes"),
        "requested_memory_bytes": f"coalesce({OWN_MEMORY}, 0)",
        "requested_disk_bytes": f"coalesce({OWN_DISK}, 0)",
        **_known("requested_cores", "gpu_memory_bytes", "peak_used_cores"),
        "is_parallel": "universe IS 'parallel'",
        # A derived run has the last run's size, which may have been raised since.
        "allocated_memory_bytes": _if("basis != 'derived'", "allocated_memory_bytes"),
        "last_ready_time": _READY_TIME,
        "negated_first_ready_time": f"-({_READY_TIME})",
        "negated_first_end_time": "-end_time",
        "last_cluster": "cluster",
    },
)
SLOT_SIZE = ("cores", "gpus", "memory_class")
WASTE_MEASURES = (
    *("ended_measured_runs", "wall_seconds", "measured_core_seconds", "cpu_seconds", "idle_core_seconds"),
    *("measured_gpu_seconds", "used_gpu_seconds", "memory_byte_seconds", "measured_memory_byte_seconds"),
    *("idle_memory_byte_seconds", "memory_bytes", "requested_memory_bytes", "badput_seconds", "spare_core_seconds"),
)
PROFILES = RollupSubject(
    [PROFILED_RUNS],
    Rollup("profiles_by_size", (*_ACCOUNT, *SLOT_SIZE), measures=WASTE_MEASURES),
    Rollup("profiles_by_batch", (*_BATCH, *SLOT_SIZE, "executable", "memory_step", "request_class", "ending")),
)

# An owner's own condor_vacate_job looks like these evictions, so a bill must not take them for the site's doing.
_BILLED_CAUSE = f"""CASE WHEN outcome = 'removed' THEN '{Cause.REMOVED}'
    WHEN cause = '{Cause.PREEMPTED}' AND coalesce(reason_code, {VACATED_BY_SCHEDD}) = {VACATED_BY_SCHEDD}
    THEN '{Cause.VACATED}' ELSE cause END"""
_CAUSE = ("cause", "billed_cause", "reason_pattern")
FAILED_RUNS = RecordSource(
    condition="cause NOTNULL",
    keys={"billed_cause": _BILLED_CAUSE},
    victim_keys={"billed_cause": _BAD_HOST},
    counts={"runs": "attempts"},
    shares={name: f"coalesce({_USAGE_SHARES[name]}, 0)" for name in PRICED}
    | {"unsized_seconds": _if("cores ISNULL", "wall_seconds")},
    peaks={"last_time": "end_time"},
)
FAILURES = RollupSubject(
    [FAILED_RUNS],
    Rollup("failures_by_account", (*_ACCOUNT, *_CAUSE)),
    Rollup("failures_by_host", ("host", *_ORIGIN, *_CAUSE)),
    Rollup("failures_by_batch", (*_BATCH, *_CAUSE)),
)
# Such a hold has no host, whatever the job's earlier runs had. A release ends it, so it is not worth a rollup.
HELD_JOBS = RecordSource(
    table="jobs",
    condition="is_held_without_run",
    keys={"host": "NULL"},
    counts={"holds": "1"},
    peaks={"last_time": "end_time"},
)
HOLDS = RollupSubject([HELD_JOBS])


def _wait_step(time: str, sign: int) -> RecordSource:
    """Declare a wait as a step up and a step down, so that a long one costs no more than a short one."""
    # These are whole numbers, so that the two steps cancel exactly.
    memory_mib = f"1.0 * (coalesce(requested_memory_bytes, allocated_memory_bytes, 0) / {MIB})"
    counts: dict[str, str] = {}
    for name, amount in (("cores", "cores"), ("gpus", "coalesce(gpus, 0)"), ("memory_mib", memory_mib)):
        counts |= {f"step_{name}": f"{sign} * {amount}", f"step_{name}_times": f"{sign} * {amount} * ({time})"}
    return RecordSource(condition=f"cores AND {WAIT} > 0", time=time, counts=counts)


WAITING = RollupSubject(
    [_wait_step(f"start_time - {WAIT}", 1), _wait_step("start_time", -1)],
    Rollup("waiting_of_pool", _ORIGIN, _HALF_HOURLY),
    Rollup("waiting_by_account", _ACCOUNT, _HOURLY),
)
WAITS = RollupSubject(
    [
        RecordSource(
            condition="cores AND wait_seconds NOTNULL",
            time="start_time",
            keys={
                "size": f"iif(gpus, 0, 1 + {_steps_above('cores', list(map(str, SIZE_STEPS_CORES)))})",
                "wait": WAIT,
                # Waits of one class have as many digits, and their first two differ by less than five.
                "wait_class": f"length({WAIT}) * 20 + substr({WAIT}, 1, 2) / 5",
            },
            counts={"runs": "1"},
            peaks={"negated_shortest": f"-{WAIT}", "longest": WAIT},
        )
    ],
    Rollup("waits_by_size", (*_ORIGIN, "size", "wait_class")),
    Rollup("waits_by_group", (*_ORIGIN, "group", "wait_class")),
    Rollup("waits_by_account", (*_ACCOUNT, "size", "wait_class")),
)
SUBJECTS = (USAGE, PROFILES, FAILURES, WAITING, WAITS)

HOST_TABLE = f"""CREATE TABLE host_evidence (level, first_time, dimension, name, part,
    {", ".join(HostEvidence.__struct_fields__)},
    PRIMARY KEY (level, first_time, dimension, name, part)) WITHOUT ROWID"""
"""It is no plain sum, so hosts.py fills it."""
