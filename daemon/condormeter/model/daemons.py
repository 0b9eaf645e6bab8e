"""The health of HTCondor's own daemons: what their ads say, what has changed since the poll before, and the verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Annotated, Any, Protocol

from msgspec import Struct, structs

from condormeter.model.declaration import Attribute, Fact, Metric
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.text import counted, duration

_SAME_START_SECONDS = 30
"""A collector tells only its age, so its start time wavers."""
_REFILL_SECONDS = 900
"""A collector that has restarted knows no daemon until each has sent its ad again."""
_SILENT_SECONDS = 660
"""Two updates have been missed, at HTCondor's default of five minutes."""
_UPDATE_SECONDS, _LONG_CYCLES = 360, 3
_MANY_RESTARTS, _LONG_TRANSFER_WAIT_SECONDS, _MUCH_LOSS = 3, 600, 0.01
_MOST_VERSIONS, _MOST_RESTARTS = 20, 100


class DaemonKind(StrEnum):
    COLLECTOR = "collector"
    NEGOTIATOR = "negotiator"
    SCHEDD = "schedd"
    STARTD = "startd"


class DaemonVerdict(StrEnum):
    STOPPED = "stopped"
    VANISHED = "vanished"
    SILENT = "silent"
    OVERLOADED = "overloaded"
    RESTARTING = "restarting"
    AT_LIMIT = "at_limit"
    TRANSFERS_QUEUED = "transfers_queued"
    LOSING_UPDATES = "losing_updates"
    OK = "ok"


class DaemonLimits(Protocol):
    overloaded_duty_cycle: float
    negotiation_pause_seconds: float


def _fact(unit: str, meaning: str, metric: str | Metric, attribute: str | None = None) -> Fact:
    named = Metric(metric) if isinstance(metric, str) else metric
    return Fact(
        unit, meaning, Attribute(attribute) if attribute else None, metric=named._replace(name=f"daemon_{named.name}")
    )


def _transfers(kind: str, meaning: str, direction: str, attribute: str, unit: str = "transfers") -> Fact:
    metric = Metric(kind, meaning.format("file"), "direction", direction)
    return _fact(unit, meaning.format(direction), metric, f"TransferQueue{attribute}")


_ACTIVE, _QUEUED = "A schedd's {} transfers that go on", "The {} transfers that wait their turn"
_LIMIT, _WAIT = "The most {} transfers at a time", "How long the oldest queued {} transfer has waited"
_Reading = float | None


class DaemonStatus(Struct, omit_defaults=True):
    """One daemon, or all startds of one version."""

    daemon: DaemonKind
    name: str
    version: Annotated[str | None, Fact("", "Of HTCondor")] = None
    is_listed: Annotated[int, _fact("", "1 if the collector has its ad, else 0", "listed")] = 1
    duty_cycle: Annotated[
        _Reading,
        _fact("ratio", "The busy share of its last 20 minutes", "duty_cycle_ratio", "RecentDaemonCoreDutyCycle"),
    ] = None
    start_time: Annotated[
        int | None, _fact("Unix time", "When it started", "start_time_seconds", "DaemonStartTime")
    ] = None
    heard_time: Annotated[
        int | None, _fact("Unix time", "When it sent these figures", "heard_time_seconds", "LastHeardFrom")
    ] = None
    restarts: Annotated[int, _fact("restarts", "Restarts that polls have seen in the past day", "recent_restarts")] = 0
    shadows: Annotated[_Reading, _fact("shadows", "A schedd's shadows", "shadows", "ShadowsRunning")] = None
    max_shadows: Annotated[_Reading, _fact("shadows", "Their limit", "max_shadows", "MaxJobsRunning")] = None
    input_transfers: Annotated[_Reading, _transfers("transfers", _ACTIVE, "input", "NumUploading")] = None
    output_transfers: Annotated[_Reading, _transfers("transfers", _ACTIVE, "output", "NumDownloading")] = None
    max_input_transfers: Annotated[_Reading, _transfers("max_transfers", _LIMIT, "input", "MaxUploading")] = None
    max_output_transfers: Annotated[_Reading, _transfers("max_transfers", _LIMIT, "output", "MaxDownloading")] = None
    queued_input_transfers: Annotated[
        _Reading, _transfers("queued_transfers", _QUEUED, "input", "NumWaitingToUpload")
    ] = None
    queued_output_transfers: Annotated[
        _Reading, _transfers("queued_transfers", _QUEUED, "output", "NumWaitingToDownload")
    ] = None
    input_wait_seconds: Annotated[
        _Reading, _transfers("transfer_wait_seconds", _WAIT, "input", "UploadWaitTime", "s")
    ] = None
    output_wait_seconds: Annotated[
        _Reading, _transfers("transfer_wait_seconds", _WAIT, "output", "DownloadWaitTime", "s")
    ] = None
    cycle_seconds: Annotated[
        _Reading, _fact("s", "The last negotiation cycle's length", "cycle_seconds", "LastNegotiationCycleDuration0")
    ] = None
    cycle_matches: Annotated[
        _Reading, _fact("matches", "That cycle's matches", "cycle_matches", "LastNegotiationCycleMatches0")
    ] = None
    cycle_end_time: Annotated[
        int | None, _fact("Unix time", "That cycle's end", "cycle_end_time_seconds", "LastNegotiationCycleEnd0")
    ] = None
    updates: Annotated[
        _Reading,
        _fact("updates", "Ads that a collector got in its last 20 minutes", "recent_updates", "RecentUpdatesTotal"),
    ] = None
    lost_updates: Annotated[
        _Reading,
        _fact("updates", "Ads that were lost on the way in that time", "recent_lost_updates", "RecentUpdatesLost"),
    ] = None
    nodes: Annotated[int | None, _fact("nodes", "Startds of this version that are there", "nodes")] = None
    vanished_nodes: Annotated[int | None, _fact("nodes", "Those that have left in the past day", "vanished_nodes")] = (
        None
    )
    is_glidein: bool = False


class Watched(Struct, omit_defaults=True):
    """A daemon over several polls."""

    status: DaemonStatus
    restart_times: list[int] = []
    missing_since_time: int | None = None
    verdict: DaemonVerdict = DaemonVerdict.OK
    verdict_since_time: int = 0


class PoolDaemons(Struct):
    time: int = 0
    """Of the latest poll, by the collector's clock."""
    watched: list[Watched] = []
    """With a startd for each version."""


def follow(
    before: Sequence[Watched], listed: Iterable[DaemonStatus], time: int, collector_start_time: int
) -> list[Watched]:
    """Return the daemons that are listed now, and those that have gone in the past day. Glideins come and go."""
    known = {(old.status.daemon, old.status.name): old for old in before}
    found = []
    for status in {(own.daemon, own.name): own for own in listed}.values():
        old = known.pop((status.daemon, status.name), None) or Watched(status)
        restart_times = [own for own in old.restart_times[-_MOST_RESTARTS:] if time - own < SECONDS_PER_DAY]
        if status.start_time and status.start_time > (old.status.start_time or time) + _wavering(status):
            restart_times.append(status.start_time)
        status = structs.replace(status, restarts=len(restart_times))  # noqa: PLW2901
        found.append(structs.replace(old, status=status, restart_times=restart_times, missing_since_time=None))
    for old in (old for old in known.values() if not old.status.is_glidein):
        last, since_time = old.status, old.missing_since_time or time
        began_before = (last.heard_time or last.start_time or 0) < collector_start_time
        if old.missing_since_time is None and began_before and time - collector_start_time < _REFILL_SECONDS:
            found.append(old)
        elif time - since_time < SECONDS_PER_DAY:
            gone = DaemonStatus(last.daemon, last.name, last.version, 0, None, last.start_time, last.heard_time)
            found.append(structs.replace(old, status=gone, missing_since_time=since_time))
    return sorted(found, key=lambda own: (own.status.daemon, own.status.name))


def _wavering(status: DaemonStatus) -> int:
    return _SAME_START_SECONDS if status.daemon is DaemonKind.COLLECTOR else 0


def by_version(nodes: Iterable[Watched], listed: Iterable[DaemonStatus]) -> Iterator[Watched]:
    """Count startds together, since a pool can have any number. The busiest gives the duty cycle."""
    alike: defaultdict[str | None, list[DaemonStatus]] = defaultdict(list)
    statuses = [node.status for node in nodes]
    named = dict(Counter(status.version for status in statuses).most_common(_MOST_VERSIONS))
    duty_cycles = {status.name: status.duty_cycle for status in listed}
    for status in statuses:
        alike[status.version if status.version in named else None].append(status)
    for version, own in alike.items():
        there, name = sum(status.is_listed for status in own), f"nodes with {version or 'other versions'}"
        total = DaemonStatus(DaemonKind.STARTD, name, version, int(there > 0), nodes=there)
        total.vanished_nodes, total.restarts = len(own) - there, sum(status.restarts for status in own)
        total.duty_cycle = max(filter(None, (duty_cycles.get(status.name) for status in own)), default=None)
        yield Watched(total)


def judge(own: Watched, pool: PoolDaemons, limits: DaemonLimits) -> tuple[DaemonVerdict, str | None]:
    """Return the gravest verdict on a daemon, with its evidence and what to do."""
    status = own.status
    if status.daemon is DaemonKind.NEGOTIATOR and (why := _why_stopped(status, pool, limits)):
        return DaemonVerdict.STOPPED, f"{why} Jobs get no new slots. Check condor_master and the NegotiatorLog."
    if own.missing_since_time:
        ago = duration(pool.time - own.missing_since_time)
        return (
            DaemonVerdict.VANISHED,
            f"The collector has not listed it for {ago}. Check its host, unless it was retired.",
        )
    if status.vanished_nodes:
        return DaemonVerdict.VANISHED, f"{counted(status.vanished_nodes, 'node')} left the pool in the past day."
    if status.daemon is DaemonKind.SCHEDD and pool.time - (status.heard_time or pool.time) > _SILENT_SECONDS:
        ago = duration(pool.time - (status.heard_time or 0))
        return DaemonVerdict.SILENT, f"It has sent no ad for {ago}, so these figures are old. It may hang, or be down."
    return next(_troubles(status, limits), (DaemonVerdict.OK, None))


def _why_stopped(status: DaemonStatus, pool: PoolDaemons, limits: DaemonLimits) -> str | None:
    if not status.is_listed:
        # In a pool with a spare central manager, another has taken over.
        others = (own.status for own in pool.watched if own.status.daemon is DaemonKind.NEGOTIATOR)
        return None if any(other.is_listed for other in others) else "The collector lists no negotiator."
    pause_seconds = pool.time - (status.cycle_end_time or status.start_time or pool.time)
    # Its ad tells of a cycle up to five minutes late, and none is sent during a long cycle.
    long_seconds = _LONG_CYCLES * (status.cycle_seconds or 0)
    most_seconds = max(limits.negotiation_pause_seconds, long_seconds + _UPDATE_SECONDS * (long_seconds > 60))
    return f"It has reported no finished cycle for {duration(pause_seconds)}." if pause_seconds > most_seconds else None


def _troubles(status: DaemonStatus, limits: DaemonLimits) -> Iterator[tuple[DaemonVerdict, str]]:
    own: dict[str, Any] = {name: value or 0 for name, value in structs.asdict(status).items()}
    # A negotiator is meant to be busy for as long as it has jobs to match.
    if status.daemon in (DaemonKind.SCHEDD, DaemonKind.COLLECTOR) and own["duty_cycle"] > limits.overloaded_duty_cycle:
        more = (
            "a slow disk under SPOOL, very short jobs, or" if status.daemon is DaemonKind.SCHEDD else "many updates or"
        )
        busy = f"It was busy for {own['duty_cycle']:.0%} of the time, so commands may time out."
        yield DaemonVerdict.OVERLOADED, f"{busy} Look for {more} frequent queries."
    if status.nodes is None and status.restarts >= _MANY_RESTARTS:
        yield DaemonVerdict.RESTARTING, f"It has restarted {status.restarts} times in a day. See the MasterLog."
    if own["shadows"] >= own["max_shadows"] > 0:
        limit = f"MAX_JOBS_RUNNING = {own['max_shadows']:.0f}"
        yield DaemonVerdict.AT_LIMIT, f"It has reached {limit}. Raise that, if its host has the memory."
    for way, limit in (("input", "MAX_CONCURRENT_UPLOADS"), ("output", "MAX_CONCURRENT_DOWNLOADS")):
        if (seconds := own[f"{way}_wait_seconds"]) >= _LONG_TRANSFER_WAIT_SECONDS:
            jobs = counted(own[f"queued_{way}_transfers"], "job")
            waiting = f"Waiting on slots to transfer {way}, for up to {duration(seconds)}: {jobs}."
            yield DaemonVerdict.TRANSFERS_QUEUED, f"{waiting} Check its disk's load, and {limit}."
    if own["lost_updates"] > _MUCH_LOSS * (sent := own["lost_updates"] + own["updates"]):
        lost = f"{own['lost_updates'] / sent:.0%} of the ads sent to it were lost lately."
        yield DaemonVerdict.LOSING_UPDATES, f"{lost} Check its load, and that UPDATE_COLLECTOR_WITH_TCP is true."
