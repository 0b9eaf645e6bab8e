"""Each host's evidence, cached by day and month. So is that of each value of a site's attribute, such as `site`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter

import msgspec
from msgspec import structs

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.filters import Filter, dimension_sql
from condormeter.ledger.rollups.reading import Query, has_rollups, overlapping_runs, stage, stale_days
from condormeter.ledger.rollups.subjects import PROFILED_RUNS
from condormeter.ledger.running import RunningAt, running_now, stage_runs
from condormeter.ledger.schedds import QUEUE_TIME
from condormeter.ledger.tables import ENDED_RUN, RUNS
from condormeter.model.diagnosis.hosts import (
    HOST_CAUSES,
    LEAST_FAILED_JOBS,
    HostEvidence,
    HostFault,
    HostLimits,
    HostRun,
    HostVerdict,
    cohorts_of,
    compare_hosts,
    find_faults,
    joined_evidence,
    present_black_hole,
    start_time_of,
)
from condormeter.model.diagnosis.profile import Kind
from condormeter.model.periods import Level, cover
from condormeter.model.units import END_OF_TIME, SECONDS_PER_DAY

_SUMS = HostEvidence.__struct_fields__[:-1]
_TOTALS = ", ".join(
    {"start_time": "min(start_time)", "end_time": "max(end_time)"}.get(name, f"sum({name})") for name in _SUMS
)
_SUSPECT_PARTS = {HostVerdict.BLACK_HOLE: "failing_parts", HostVerdict.SLOW: "slow_parts"}
_MARGIN_SECONDS = 30 * SECONDS_PER_DAY
"""A verdict rests on so much time before and after a period too, so that it does not depend on the period."""
_RUN_COLUMNS = f"evidence_id, {RUNS.columns}"

Parts = dict[str, list[HostEvidence]]


def host_totals(ledger: Ledger, filter_: Filter, dimension: str = "host") -> dict[str, HostEvidence]:
    """Add up the runs that started in the period. A chosen host is still compared with all others."""
    chosen = Filter(where=tuple(pair for pair in filter_.names if pair[0] == "host"))
    filter_ = structs.replace(filter_, host=None, where=tuple(pair for pair in filter_.where if pair[0] != "host"))
    levels = (Level.DAY, Level.MONTH) if _is_cached(ledger, dimension) and not filter_.dimensions else ()
    found = defaultdict[str, list[HostEvidence]](list)
    query = f"""SELECT name, {_TOTALS} FROM host_evidence
        WHERE level = ? AND first_time >= ? AND first_time < ? AND dimension = ? GROUP BY name"""
    for level, first, stop in cover(filter_.since_time, filter_.until_time, levels, stale_days(ledger, "hosts")):
        for name, *values in ledger.rows(query, level, first, stop, dimension) if level else ():
            found[name].append(HostEvidence(*values))
        for day in () if level else _days_with_runs(ledger, filter_, first, stop):
            for name, parts in _compared(ledger, day, dimension).items():
                found[name] += parts
    totals = {name: joined_evidence(parts) for name, parts in found.items()}
    return {
        name: total
        for name, total in totals.items()
        if total.runs and (dimension != "host" or chosen.admits(host=name))
    }


def host_faults(
    ledger: Ledger,
    period: Sequence[int],
    verdicts: Sequence[HostVerdict] = tuple(_SUSPECT_PARTS),
    dimension: str = "host",
    names: Collection[str] | None = None,
) -> dict[str, list[HostFault]]:
    """Return the faults that touch a period, the latest first. Everybody's runs are the evidence."""
    margin_seconds, stop_time = _MARGIN_SECONDS, Level.DAY.ceiling(period[1] + _MARGIN_SECONDS)
    earliest_time, _ = _within_runs(ledger, 0, stop_time)
    while True:
        first_time = Level.DAY.floor(max(0, period[0] - margin_seconds))
        found = {
            name: [fault for fault in find_faults(parts) if fault.verdict in verdicts and fault.is_during(*period)]
            for name, parts in _parts_of_suspects(ledger, first_time, stop_time, verdicts, dimension, names).items()
        }
        began_times = (fault.evidence.start_time for faults in found.values() for fault in faults)
        if first_time <= earliest_time or min(began_times, default=END_OF_TIME) > first_time + _MARGIN_SECONDS / 2:
            break
        margin_seconds *= 12
    poll_time, limits = max(QUEUE_TIME.by_name(ledger).values(), default=0), ledger.policy.host_limits
    if dimension == "host" and limits and HostVerdict.BLACK_HOLE in verdicts and poll_time >= period[0]:
        # The alert looks at the last hour, across midnight, and has thresholds of its own.
        present = partial(recent_black_holes, ledger, poll_time, running_now(ledger, ledger.policy), limits)
        for host, fault in ledger.remembered("present black holes", present).items():
            if fault.is_during(*period) and (names is None or host in names):
                _add_present_fault(found.setdefault(host, []), fault)
    return {name: faults for name, faults in found.items() if faults}


def _add_present_fault(faults: list[HostFault], present: HostFault) -> None:
    for known in faults:
        if known.verdict is present.verdict and known.is_during(present.evidence.start_time, END_OF_TIME):
            victims = tuple({*known.evidence.victims, *present.evidence.victims})
            known.evidence = structs.replace(known.evidence, victims=victims)
            return
    faults.insert(0, structs.replace(present))


def victims_of(faults: Mapping[str, list[HostFault]]) -> set[int]:
    black_holes = (fault for own in faults.values() for fault in own if fault.verdict is HostVerdict.BLACK_HOLE)
    return {key for fault in black_holes for key in fault.evidence.victims}


def stage_victims(ledger: Ledger, period: Sequence[int], host: str | None = None) -> bool:
    """Put the runs that failed on black holes where `VICTIM_ROWS` finds them. Return whether there are any."""

    def find() -> set[int]:
        faults = host_faults(ledger, period, [HostVerdict.BLACK_HOLE], names=[host] if host else None)
        if not (victims := victims_of(faults)):
            return victims
        # A fault can last for months, and most of its victims then lie outside the period.
        first_time = ledger.value(f"SELECT min(start_time) FROM {overlapping_runs('?1', '?1')}", period[0]) or period[0]
        return {key for key in victims if first_time <= start_time_of(key) < period[1]}

    keys = ledger.remembered(("victims", host, *period, ledger.most_compared_runs), find)
    if keys is not ledger.staged_victims:
        stage(ledger, "victims (victim INTEGER PRIMARY KEY)", [(key,) for key in sorted(keys)])
        ledger.staged_victims = keys
    return bool(keys)


def with_victims(ledger: Ledger, query: Query) -> Query:
    """Make a query of failures or profiles give the cause `bad_host` to the runs that failed on black holes."""
    edges = query.edges or query.filter.period
    return structs.replace(query, has_victims=stage_victims(ledger, (edges[0], edges[-1]), query.filter.host))


def _is_cached(ledger: Ledger, dimension: str) -> bool:
    return has_rollups(ledger) and not dimension.startswith("numbers.")


def _parts_of_suspects(
    ledger: Ledger,
    first_time: int,
    stop_time: int,
    verdicts: Sequence[HostVerdict],
    dimension: str,
    names: Collection[str] | None,
) -> Parts:
    is_cached, counts = _is_cached(ledger, dimension), [_SUSPECT_PARTS[verdict] for verdict in verdicts]
    if is_cached:
        days = list(_affordable_days(ledger, first_time, stop_time))
    elif HostVerdict.SLOW in verdicts or _failing_owners(ledger, first_time, stop_time):
        days = list(_days_with_runs(ledger, Filter(), first_time, stop_time))
    else:
        return {}
    parts: defaultdict[str, list[HostEvidence]] = defaultdict(list)
    for day in days:
        for name, own_parts in _compared(ledger, day, dimension).items():
            parts[name] += own_parts
    suspects = {name for name, own in parts.items() if any(getattr(part, key) for part in own for key in counts)}
    if is_cached:
        query = f"""SELECT name FROM host_evidence WHERE level = {Level.MONTH} AND first_time >= ? AND first_time < ?
            AND dimension = ? AND ({" OR ".join(counts)})"""
        suspects.update(name for (name,) in ledger.rows(query, Level.MONTH.floor(first_time), stop_time, dimension))
    suspects = suspects if names is None else suspects.intersection(names)
    if is_cached and suspects:
        stored = set(range(*_within_runs(ledger, first_time, stop_time), Level.DAY)) - {day.since_time for day in days}
        query = f"""SELECT name, {", ".join(_SUMS)}, victims FROM host_evidence
            WHERE level = {Level.DAY} AND first_time {IN_LIST} AND dimension = ? AND name {IN_LIST}"""
        for name, *sums, victims in ledger.rows(query, as_list(stored), dimension, as_list(suspects)):
            parts[name].append(HostEvidence(*sums, tuple(msgspec.json.decode(victims)) if victims else ()))  # type: ignore[call-arg]
    return {name: parts[name] for name in suspects}


def _affordable_days(ledger: Ledger, first_time: int, stop_time: int) -> Iterator[Filter]:
    """Yield the stale days that are worth comparing anew, the latest first."""
    runs = 0
    for day_time in reversed(stale_days(ledger, "hosts")):
        if first_time <= day_time < stop_time:
            day = Filter(since_time=day_time, until_time=day_time + Level.DAY)
            runs += ledger.value("SELECT count(*) FROM runs WHERE start_time >= ? AND start_time < ?", *day.period)
            if runs > ledger.most_compared_runs:
                return
            yield day


def _failing_owners(ledger: Ledger, first_time: int, stop_time: int) -> list[str]:
    """Return the owners of the runs that failed on hosts with enough failures for a verdict."""
    query = f"""SELECT json_group_array(DISTINCT coalesce(owner, '')) FROM runs INDEXED BY runs_lost
        WHERE cause NOTNULL AND end_time >= ? AND end_time < ? AND +cause {IN_LIST} AND host NOTNULL
        GROUP BY host HAVING count(*) >= {LEAST_FAILED_JOBS}"""
    rows = ledger.rows(query, first_time, stop_time + Level.DAY, as_list(HOST_CAUSES))
    return sorted({owner for (owners,) in rows for owner in msgspec.json.decode(owners)})


def recent_black_holes(
    ledger: Ledger, time: int, running: Iterable[RunningAt], limits: HostLimits
) -> dict[str, HostFault]:
    """Find the hosts that fail job after job now. Jobs that still run elsewhere are evidence too."""
    # The window reaches ahead too, as schedds' clocks differ. It must end, since an import can hold much later runs.
    window = time - round(limits.window_seconds), time + round(limits.window_seconds)
    quick_failures = f"""SELECT host FROM runs INDEXED BY runs_lost WHERE cause NOTNULL AND end_time BETWEEN ? AND ?
        AND NOT superseded AND +cause {IN_LIST} AND end_time - start_time <= ? AND host NOTNULL
        GROUP BY host HAVING count(*) >= ?"""
    choices = *window, as_list(HOST_CAUSES), limits.quick_failure_seconds, limits.black_hole_failures
    if not (suspects := {host for (host,) in ledger.rows(quick_failures, *choices)}):
        return {}
    # Whoever has used those hosts has jobs that can speak for them or against them.
    users = f"SELECT DISTINCT owner FROM runs WHERE end_time BETWEEN ? AND ? AND +host {IN_LIST}"
    sightings, owners = list(running), {owner for (owner,) in ledger.rows(users, *window, as_list(suspects))}
    owners.update(sighting.job.owner for sighting in sightings if sighting.job.host in suspects)
    open_runs = stage_runs(ledger, (own.as_run(ledger.policy) for own in sightings if own.job.owner in owners))
    rows = f"""(SELECT {_RUN_COLUMNS} FROM runs WHERE end_time BETWEEN :since AND :until AND NOT superseded
        AND {ENDED_RUN} AND coalesce(owner, '') IN (SELECT coalesce(value, '') FROM json_each(:owners))
        UNION ALL SELECT NULL, {RUNS.columns} FROM {open_runs}) WHERE true"""
    chosen = {"since": window[0], "until": window[1], "owners": as_list(owners)}
    parts = compare_hosts(_cohorts(ledger, rows, "host", chosen))
    faults = {host: present_black_hole(parts.get(host, []), limits.black_hole_failures) for host in suspects}
    return {host: fault for host, fault in faults.items() if fault}


def compare_day(ledger: Ledger, day_time: int) -> Callable[[], None]:
    """Compare the hosts on one day, and return a function that stores the result."""
    day = Filter(since_time=day_time, until_time=day_time + Level.DAY)
    started = "FROM runs, json_each({}) WHERE start_time >= ?1 AND start_time < ?2 AND type = 'text'"
    names = ledger.rows(f"SELECT key {started.format('tags')} UNION SELECT key {started.format('fields')}", *day.period)
    rows = [
        (Level.DAY.value, day_time, dimension, name, place, *structs.astuple(part)[:-1], victims)
        for dimension in ("host", *(f"texts.{name}" for (name,) in names))
        for name, parts in _compare(ledger, day, dimension).items()
        for place, part in enumerate(parts)
        for victims in [as_list(part.victims) if part.victims and dimension == "host" else None]
    ]

    def store() -> None:
        month = Level.MONTH.floor(day_time), Level.MONTH.ceiling(day_time + 1)
        periods = [(Level.DAY.value, day_time), (Level.MONTH.value, month[0])]
        ledger.sql.executemany("DELETE FROM host_evidence WHERE level = ? AND first_time = ?", periods)
        ledger.insert("INSERT INTO host_evidence VALUES {}", rows)
        ledger.sql.execute(
            f"""INSERT INTO host_evidence SELECT {Level.MONTH}, ?1, dimension, name, 0, {_TOTALS}, NULL
            FROM host_evidence
            WHERE level = {Level.DAY} AND first_time >= ?1 AND first_time < ?2 GROUP BY dimension, name""",
            month,
        )

    return store


def _compared(ledger: Ledger, day: Filter, dimension: str) -> Parts:
    day = Filter(since_time=day.since_time, until_time=day.until_time) if not day.dimensions else day
    return ledger.remembered((day, dimension), partial(_compare, ledger, day, dimension))


def _compare(ledger: Ledger, filter_: Filter, dimension: str) -> Parts:
    """Compare the chosen runs. An attribute such as `site` can be a host's own, so runs without it still are peers."""
    peers = structs.replace(filter_, where=tuple(pair for pair in filter_.where if "." not in pair[0]))
    started = "start_time >= :since AND start_time < :until"
    rows = f"runs INDEXED BY runs_by_start WHERE {started} AND NOT superseded AND {ENDED_RUN} AND {peers.condition()}"
    # Failures end first. Until the others of their batch have ended too, those that still run must speak.
    if dimension == "host" and (owners := set(_failing_owners(ledger, *filter_.period))):
        going = (sighting for sighting in running_now(ledger, ledger.policy) if (sighting.job.owner or "") in owners)
        alike = (own for own in going if filter_.since_time <= own.job.start_time < filter_.until_time)
        rows = f"""(SELECT {_RUN_COLUMNS} FROM {rows} UNION ALL SELECT NULL, {RUNS.columns}
            FROM {stage_runs(ledger, (own.as_run(ledger.policy) for own in alike), "peer_runs")}
            WHERE {peers.condition()}) WHERE true"""
    # With the attributes last, both conditions number their parameters alike.
    chosen = structs.replace(filter_, where=tuple(sorted(filter_.where, key=lambda pair: "." in pair[0])))
    place = f"iif({chosen.condition()}, '+', '-') || {dimension_sql(dimension)}"
    found = compare_hosts(_cohorts(ledger, rows, place, chosen.parameters))
    return {name[1:]: parts for name, parts in found.items() if name[0] == "+"}


def _cohorts(ledger: Ledger, rows: str, place: str, parameters: dict[str, object]) -> Iterator[list[HostRun]]:
    query = f"""SELECT json_array({", ".join(map(PROFILED_RUNS.column, Kind._fields))}) AS kind,
            {place} AS place, coalesce(schedd, '') || '#' || cluster, proc,
            batch NOTNULL OR job_type NOTNULL, start_time, end_time, outcome, cause,
            coalesce(executing_seconds, wall_seconds), wall_seconds * cores, evidence_id
        FROM {rows} AND host NOTNULL AND place NOTNULL ORDER BY kind"""
    for _, alike in groupby(ledger.sql.execute(query, parameters), itemgetter(0)):
        yield from cohorts_of([HostRun(*row[1:]) for row in alike])


def _within_runs(ledger: Ledger, first_time: int, stop_time: int) -> tuple[int, int]:
    """Narrow a period to the days from the first start of a run to the last."""
    earliest_time, latest_time = (ledger.value(f"SELECT {end}(start_time) FROM runs") or 0 for end in ("min", "max"))
    return max(first_time, Level.DAY.floor(earliest_time)), min(stop_time, latest_time + 1)


def _days_with_runs(ledger: Ledger, filter_: Filter, first_time: int, stop_time: int) -> Iterator[Filter]:
    """Cut a period at midnight, and leave out the days on which no run started."""
    query = "SELECT min(start_time) FROM runs WHERE start_time >= ? AND start_time < ?"
    while (time := ledger.value(query, first_time, stop_time)) is not None:
        since_time, first_time = max(first_time, Level.DAY.floor(time)), Level.DAY.floor(time) + Level.DAY
        yield structs.replace(filter_, since_time=since_time, until_time=min(stop_time, first_time))
