"""What alike runs were allocated and what they used, for the diagnosis."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from heapq import nlargest
from operator import itemgetter
from typing import Any

from msgspec import structs

from condormeter.ledger.database import Ledger, as_list
from condormeter.ledger.filters import Filter, dimension_sql
from condormeter.ledger.rollups.hosts import with_victims
from condormeter.ledger.rollups.reading import (
    Query,
    from_records,
    read_totals,
    rows_of_stretches,
    stage_pieces,
    staged_rows,
    totals_sql,
)
from condormeter.ledger.rollups.subjects import PROFILED_RUNS, PROFILES, SLOT_SIZE, USAGE, WASTE_MEASURES
from condormeter.ledger.running import stage_open_runs, stage_runs
from condormeter.ledger.schedds import SCHEDD_VERSION
from condormeter.ledger.tables import ENDED_RUN, RUNS
from condormeter.ledger.waiting import waiting_jobs
from condormeter.model.diagnosis.finding import QUICK_FAILURE_SECONDS
from condormeter.model.diagnosis.hosts import HostFault
from condormeter.model.diagnosis.profile import Allocation, BatchName, Ending, Kind, Profile, Scarcity, Totals
from condormeter.model.diagnosis.requests import BatchHistory, Request, Version, new_request, parse_version
from condormeter.model.facts import OUTCOMES_BY_MEASURE, Run, Status
from condormeter.model.periods import Level
from condormeter.model.runs.evidence import split_job_key
from condormeter.model.units import END_OF_TIME

Names = tuple[Any, ...]
"""A value for each group of a query."""
_OF_WHOLE_BATCHES = ("group", "schedd", "texts.project")
"""Dimensions that do not cut through a submission."""
_NEEDS = ("needed_cores", "needed_gpus", "memory_bytes", "disk_bytes", "gpu_memory_bytes", "peak_used_cores")
_MOST_PEAKS, _MOST_SEARCHED_RUNS = 2000, 100_000
REQUEST_GROUPS = ("owner", "batch", "job_type", "executable", "cores", "gpus", "request_class", "ending")
REQUEST_TIMES = ("negated_first_ready_time", "last_ready_time", "negated_first_end_time", "last_cluster")
_KIND_AND_ENDING = [*Kind._fields, "ending"]


def profiles(
    ledger: Ledger,
    filter_: Filter,
    groups: Sequence[str] = (),
    batches: Sequence[BatchName] | None = None,
    *,
    has_open_runs: bool = True,
) -> dict[tuple[Names, Kind], Profile]:
    """Return a profile for each group and kind. Each run counts for its share within the period."""
    query = Query(filter_, [*groups, *_KIND_AND_ENDING], (), Totals.__struct_fields__, has_open_runs, batches)
    found = _as_profiles(read_totals(ledger, PROFILES, with_victims(ledger, query)), len(groups))
    for (names, kind), profile in found.items():
        if (lost := profile.by_ending.get(Ending.OUT_OF_MEMORY)) is not None:
            retries = (found.get((names, larger)) for larger in kind.with_more_memory)
            lost.memory_bytes = max([lost.memory_bytes, *(retry.total.memory_bytes for retry in retries if retry)])
    if found and not {*groups, *filter_.dimensions} <= {*Kind._fields, *_OF_WHOLE_BATCHES}:
        _take_peaks_of_whole_batches(ledger, query, found)
    return found


def _take_peaks_of_whole_batches(ledger: Ledger, query: Query, found: dict[tuple[Names, Kind], Profile]) -> None:
    """A submit file serves a batch's runs on all hosts and sites, so no advice may go by some of them alone."""
    whole = Filter(since_time=query.filter.since_time, until_time=query.filter.until_time)
    batches, width = list({kind[:2] for _, kind in found}), len(Kind._fields) + 1
    rows = read_totals(ledger, PROFILES, Query(whole, Kind._fields, (), _NEEDS, query.has_open_runs, batches))
    needs = {row[1:width]: row[width:] for row in rows}
    for (_, kind), profile in found.items():
        for totals in profile.by_ending.values():
            for name, peak in zip(_NEEDS, needs[kind], strict=True):
                setattr(totals, name, max(peak, getattr(totals, name)))


def request_of(cores: float, gpus: float, memory_bytes: int, times: Sequence[int]) -> Request:
    """`times` are the measures `REQUEST_TIMES`. A rollup keeps only maxima, so the first times are negated."""
    negated_ready, last_ready, negated_end, cluster = times
    return Request(cores, gpus, memory_bytes, -negated_ready, last_ready, -negated_end, cluster)


def batch_histories(ledger: Ledger, kinds: Collection[Kind], since_time: int) -> dict[Kind, BatchHistory]:
    """Return what each kind's batch has asked for from that time until now, and with which HTCondor."""
    since, batches = Filter(since_time=Level.DAY.floor(since_time)), list({kind[:2] for kind in kinds})
    requests: defaultdict[Names, dict[Names, Request]] = defaultdict(dict)
    disks: defaultdict[Names, list[tuple[int, bool, int]]] = defaultdict(list)
    measures = ["requested_memory_bytes", "requested_disk_bytes", *REQUEST_TIMES]
    for row in read_totals(ledger, PROFILES, Query(since, REQUEST_GROUPS, (), measures, True, batches)):
        cores, gpus, _, ending, memory_bytes, disk_bytes, *times = row[5:]
        own = request_of(cores, gpus, memory_bytes, times)
        own.has_run_out_of_memory = ending == Ending.OUT_OF_MEMORY
        disks[row[1:5]].append((own.last_ready_time, ending == Ending.OUT_OF_DISK, disk_bytes))
        requests[row[1:5]].setdefault(row[5:8], own).join(own)
    _add_idle_requests(ledger, requests)
    known, versions = SCHEDD_VERSION.by_name(ledger), defaultdict[Names, list[Version]](list)
    for row in read_totals(ledger, PROFILES, Query(since, ["owner", "batch", "schedd"], (), ["runs"], True, batches)):
        versions[row[1:3]].append(parse_version(known.get(row[3])) or ())
    return {
        kind: BatchHistory(
            # With none of these names, nothing tells that two submissions are the same work.
            new_request(list(requests[*kind[:3], kind.executable].values())) if kind.is_named else None,
            _raised_disk_bytes(disks[*kind[:3], kind.executable]) if kind.is_named else 0,
            min(versions[kind[:2]], default=()) or None,
        )
        for kind in kinds
    }


def _add_idle_requests(ledger: Ledger, requests: dict[Names, dict[Names, Request]]) -> None:
    """Jobs that have not started yet show a new request too."""
    for found in ledger.remembered("waiting jobs", lambda: list(waiting_jobs(ledger, Filter()))):
        own, since_time = found.waiting, found.since_time
        known = requests.get((own.owner, own.batch, None, None)) if own.batch else None
        if known and own.status == Status.IDLE and since_time:
            size, cluster = (own.cores or 1, own.gpus or 0, own.memory_bytes or 0), split_job_key(own.example_key)[0]
            idle = Request(*size, since_time, since_time, END_OF_TIME, cluster)
            same = (old for old in known.values() if (old.cores, old.gpus, old.memory_bytes) == size)
            (next(same, None) or known.setdefault((*size, Status.IDLE), idle)).join(idle)


def _raised_disk_bytes(parts: list[tuple[int, bool, int]]) -> int:
    """Each part has when its last run was ready, whether it ran out of disk, and its largest request."""
    _, has_run_out, disk_bytes = max(parts, default=(0, True, 0))
    return 0 if has_run_out else disk_bytes


def slowed_runs(ledger: Ledger, filter_: Filter, faults: Mapping[str, Sequence[HostFault]]) -> dict[Kind, list[Run]]:
    """Return the runs on these hosts in the time of their faults. In a large pool, only the latest are searched."""
    times = [(fault.evidence.start_time, fault.evidence.end_time) for own in faults.values() for fault in own]
    first_time = max(filter_.since_time, min((first for first, _ in times), default=END_OF_TIME))
    last_time = min(filter_.until_time, max((last for _, last in times), default=0))
    ids = f"""SELECT id FROM runs WHERE end_time BETWEEN :first AND :last
        ORDER BY end_time DESC LIMIT {_MOST_SEARCHED_RUNS}"""
    query = f"""SELECT {", ".join(map(PROFILED_RUNS.column, Kind._fields))}, {RUNS.columns} FROM runs NOT INDEXED
        WHERE id IN ({ids}) AND host IN (SELECT value FROM json_each(:hosts)) AND NOT superseded AND {ENDED_RUN}
            AND {filter_.condition()} ORDER BY end_time"""
    parameters = filter_.parameters | {"first": first_time, "last": last_time, "hosts": as_list(faults)}
    found, width = defaultdict[Kind, list[Run]](list), len(Kind._fields)
    for row in ledger.sql.execute(query, parameters) if faults else ():
        found[Kind(*row[:width])].append(Run(*row[width:]))
    return found


def memory_peaks(ledger: Ledger, kind: Kind, filter_: Filter) -> list[tuple[int, float]]:
    """Return the peak and the wall time of a kind's latest completed runs in the period."""
    ((_, negated_first_time, last_ready_time),) = read_totals(
        ledger,
        PROFILES,
        Query(Filter(), (), filter_.period, ["negated_first_end_time", "last_ready_time"], True, [kind[:2]]),
    )
    is_alike = " AND ".join(f"+({PROFILED_RUNS.column(name)}) IS ?" for name in Kind._fields[1:])
    # Few runs end a month after the last was ready, and to look for them would read all of the owner's later runs.
    query = f"""SELECT memory_bytes, wall_seconds FROM runs INDEXED BY runs_by_owner
        WHERE owner IS ? AND {is_alike} AND end_time >= ? AND end_time <= ? AND outcome = 'completed' AND memory_bytes
            AND wall_seconds AND NOT superseded ORDER BY end_time DESC, cluster DESC, proc DESC LIMIT {_MOST_PEAKS}"""
    return ledger.rows(query, *kind, -negated_first_time, min(filter_.until_time, last_ready_time + Level.MONTH))


def profiles_of_runs(ledger: Ledger, runs: Iterable[Run]) -> dict[Kind, Profile]:
    """Return a profile for each kind among runs that need not be in the ledger, or have a known size."""
    stage_pieces(ledger, [(0, 0, 0, END_OF_TIME)])
    query = Query(groups=_KIND_AND_ENDING, measures=Totals.__struct_fields__)
    source = structs.replace(PROFILED_RUNS, condition="true")
    rows = ledger.rows(from_records(source, query, staged_rows(source, stage_runs(ledger, runs))))
    return {kind: profile for (_, kind), profile in _as_profiles(rows, 0).items()}


def kind_of(ledger: Ledger, run: Run) -> Kind:
    (kind,) = profiles_of_runs(ledger, [run])
    return kind


def job_profile(ledger: Ledger, runs: Sequence[Run]) -> Profile:
    """Return the profile of one job's runs, which are in order of time. The last has the size that counts."""
    last = next((run for run in reversed(runs) if run.cores), Run())
    return Profile.joined(last.cores or 0, last.gpus or 0, profiles_of_runs(ledger, runs).values(), runs)


def profiles_by_size(ledger: Ledger, runs: Sequence[Run]) -> list[Profile]:
    """Return a profile for each number of cores and GPUs. A run of unknown size goes with the most frequent one."""
    sizes = Counter((run.cores, run.gpus or 0) for run in runs if run.cores is not None)
    usual, by_size = max(sizes, key=sizes.__getitem__, default=None), defaultdict(list)
    for run in runs:
        by_size[usual if run.cores is None else (run.cores, run.gpus or 0)].append(run)
    return [job_profile(ledger, own_runs) for own_runs in by_size.values()]


def _as_profiles(rows: Iterable[Any], width: int) -> dict[tuple[Names, Kind], Profile]:
    found: dict[tuple[Names, Kind], Profile] = {}
    end = width + len(_KIND_AND_ENDING)
    for row in rows:
        key = row[1 : width + 1], (kind := Kind(*row[width + 1 : end]))
        profile = found.get(key) or found.setdefault(key, Profile(kind.cores or 0, kind.gpus))
        profile.by_ending[Ending(row[end])] = Totals(*row[end + 1 :])
    return found


def allocations(ledger: Ledger, filter_: Filter, groups: Sequence[str]) -> dict[Names, list[Allocation]]:
    """Return each group's totals by the size of the slots, with only the measures that waste is made of."""
    found: defaultdict[Names, list[Allocation]] = defaultdict(list)
    width = len(groups) + 1
    for row in read_totals(
        ledger, PROFILES, Query(filter_, [*groups, *SLOT_SIZE], (), WASTE_MEASURES, has_open_runs=True)
    ):
        totals = Totals(**dict(zip(WASTE_MEASURES, row[width + len(SLOT_SIZE) :], strict=True)))
        found[row[1:width]].append(Allocation(row[width], row[width + 1], totals))
    return found


def runs_beyond(ledger: Ledger, filter_: Filter, groups: Sequence[str]) -> dict[Names, int]:
    """Count the measured runs that outlast the period. The totals count a run where it ends, so they lack these."""
    stage_pieces(ledger, [(0, 0, filter_.until_time, filter_.until_time + 1)])
    source, runs = PROFILED_RUNS, PROFILED_RUNS.counts["ended_measured_runs"]
    names = ", ".join(dimension_sql(name, source.column, filter_.group_depth) for name in groups)
    found = Counter[Names]()
    for rows in (rows_of_stretches(source), staged_rows(source, stage_open_runs(ledger))):
        statement = f"""SELECT {names}, sum({runs}) FROM {rows} AND start_time < :until AND {filter_.condition()}
            GROUP BY {names}"""
        found.update({row[:-1]: row[-1] for row in ledger.sql.execute(statement, filter_.parameters)})
    return found


def least_used_batches(
    ledger: Ledger, filter_: Filter, groups: Sequence[str], scarcity: Scarcity, most: int
) -> list[BatchName]:
    """Return, for each group, the batches with the largest difference between what was allocated and well used."""
    badput = " + ".join(name for name in OUTCOMES_BY_MEASURE if name != "provisional_core_seconds")
    terms = {
        "abs(measured_core_seconds - measured_cpu_seconds)": 1,
        "measured_gpu_seconds - used_gpu_seconds": scarcity.cores_per_gpu,
        "measured_memory_byte_seconds - used_memory_byte_seconds": 1 / scarcity.bytes_per_core,
        f"({badput}) * (1 + {QUICK_FAILURE_SECONDS} * runs / core_seconds)": 1,
    }
    difference = " + ".join(f"coalesce({term}, 0) * {factor}" for term, factor in terms.items())
    measures = [name for name in USAGE.measures if re.search(rf"\b{name}\b", difference)]
    keys = list(dict.fromkeys(["owner", "batch", *groups]))
    totals = totals_sql(ledger, USAGE, Query(filter_, keys, (), measures, has_open_runs=True))
    by_group: defaultdict[Names, list[Any]] = defaultdict(list)
    names = ", ".join(f"group_{keys.index(key)}" for key in ("owner", "batch", *groups))
    for row in ledger.sql.execute(f"SELECT round({difference}), {names} FROM ({totals})", filter_.parameters):
        by_group[row[3:]].append(row)
    return list({row[1:3]: None for rows in by_group.values() for row in nlargest(most, rows, key=itemgetter(0))})
