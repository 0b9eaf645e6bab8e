"""Record one reading of a pool's daemons."""

from collections.abc import Sequence

from msgspec import structs

from condormeter.ledger.daemons import DAEMONS, NODES
from condormeter.ledger.database import Ledger
from condormeter.model.daemons import (
    DaemonKind,
    DaemonLimits,
    DaemonStatus,
    PoolDaemons,
    Watched,
    by_version,
    follow,
    judge,
)


def note_daemons(
    ledger: Ledger, pool: str, listed: Sequence[DaemonStatus], time: int, limits: DaemonLimits
) -> PoolDaemons:
    """`time` serves if the collector does not tell its own."""
    collectors = [status for status in listed if status.daemon is DaemonKind.COLLECTOR and status.heard_time]
    collector = max(collectors, key=lambda status: status.heard_time or 0, default=None)
    time, start_time = (collector.heard_time or time, collector.start_time or 0) if collector else (time, 0)
    startds = [status for status in listed if status.daemon is DaemonKind.STARTD]
    others = [status for status in listed if status.daemon is not DaemonKind.STARTD]
    with ledger.transaction():
        old_nodes, before = NODES.get(ledger, pool), DAEMONS.get(ledger, pool).watched
        # Without their figures, the many nodes seldom change, and so are seldom written.
        steady = (structs.replace(status, duty_cycle=None, heard_time=None) for status in startds)
        if (nodes := follow(old_nodes, steady, time, start_time)) != old_nodes:
            NODES.put(ledger, nodes, pool)
        earlier = [own for own in before if own.status.daemon is not DaemonKind.STARTD]
        watched = follow(earlier, others, time, start_time)
        watched = _with_missing_negotiator(watched, pool, time, is_needed=bool(startds))
        now = PoolDaemons(time, [*watched, *by_version(nodes, startds)])
        for own in watched:
            if (verdict := judge(own, now, limits)[0]) != own.verdict:
                own.verdict, own.verdict_since_time = verdict, time
        DAEMONS.put(ledger, now, pool)
    return now


def _with_missing_negotiator(watched: list[Watched], pool: str, time: int, *, is_needed: bool) -> list[Watched]:
    """A negotiator that no poll has seen, or none for a day, goes by the pool's name."""
    negotiators = [own for own in watched if own.status.daemon is DaemonKind.NEGOTIATOR]
    if is_needed and not negotiators:
        return [*watched, Watched(DaemonStatus(DaemonKind.NEGOTIATOR, f"of {pool}", is_listed=0), [], time)]
    unnamed = [own for own in negotiators if own.status.name == f"of {pool}"]
    return [own for own in watched if own not in unnamed] if negotiators[1:] else watched
