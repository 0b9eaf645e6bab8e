"""Hourly means of what only a poll can see: a pool's slots and quotas, and a schedd's waiting jobs."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec

from condormeter.ledger.database import Ledger, StateColumn, as_list
from condormeter.ledger.filters import Filter
from condormeter.ledger.schedds import pools_by_schedd
from condormeter.model.diagnosis.profile import Scarcity
from condormeter.model.planning.series import AccountShare
from condormeter.model.planning.slots import Capacity, Machines
from condormeter.model.running.totals import Account
from condormeter.model.runs.doubts import LONGEST_POLL_PAUSE_SECONDS
from condormeter.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, product

CAPACITY_GAUGES = ("total_cores", "claimed_cores", "free_cores", "draining_cores", "stranded_cores")
WAITING_GAUGE = "waiting_cores"
OTHER_WAITING_GAUGES = ("waiting_gpus", "waiting_memory_bytes")
_POLL_SECONDS = 60
"""For how long a single poll is taken to speak."""
_SLOTS = StateColumn("pools", "slots", tuple[int, Capacity], (0, Capacity()))
MACHINES = StateColumn("pools", "machines", list[Machines], [])
_ADDING = """ON CONFLICT (name, hour_time, source)
    DO UPDATE SET total = total + excluded.total, readings = readings + excluded.readings,
        last_time = excluded.last_time"""
_QUOTA, _ACCOUNT_WAITING = "quota_cores", "account_waiting_cores"
_HOURS = "hour_time > ?2 - 3600 AND hour_time < ?3"


def add_readings(ledger: Ledger, time: float, readings: Iterable[tuple[str, str, float]]) -> None:
    """Add to the hour's means. Each reading is a name, a source and a value."""
    hour_time = int(time) // SECONDS_PER_HOUR * SECONDS_PER_HOUR
    with ledger.transaction() as sql:
        sql.executemany(
            f"INSERT INTO gauges VALUES (?, ?, ?, ?, 1, ?5, ?5) {_ADDING}",
            [(name, hour_time, source, value, int(time)) for name, source, value in readings],
        )


def note_waiting(ledger: Ledger, schedd: str, time: float, cores: float) -> tuple[int, float] | None:
    """Note waiting cores. At an hour's first reading, return the start and the mean of the hour before."""
    query = "SELECT hour_time, total / readings FROM gauges WHERE name = ? AND source = ? AND hour_time BETWEEN ? AND ?"
    latest = ledger.rows(
        f"{query} ORDER BY hour_time DESC LIMIT 1", WAITING_GAUGE, schedd, time - SECONDS_PER_DAY, time
    )
    add_readings(ledger, time, [(WAITING_GAUGE, schedd, cores)])
    return next((row for row in latest if row[0] + SECONDS_PER_HOUR <= time), None)


def note_slots(ledger: Ledger, pool: str, time: float, capacity: Capacity, machines: list[Machines]) -> None:
    with ledger.transaction():
        names = (*CAPACITY_GAUGES, "total_gpus", "total_memory_bytes")
        add_readings(ledger, time, [(name, pool, getattr(capacity, name)) for name in names])
        note_latest_slots(ledger, pool, time, capacity, machines)


def note_latest_slots(ledger: Ledger, pool: str, time: float, capacity: Capacity, machines: list[Machines]) -> None:
    if _SLOTS.get(ledger, pool)[0] <= time:
        _SLOTS.put(ledger, (int(time), capacity), pool)
        MACHINES.put(ledger, machines, pool)


def recorded_machines(ledger: Ledger) -> tuple[int, list[Machines]]:
    """Return the time of the latest reading, and the machines of all pools."""
    pools, machines = latest_slots(ledger), MACHINES.by_name(ledger)
    return max((time for _, time, _ in pools), default=0), [
        other for pool, _, _ in pools for other in machines.get(pool, [])
    ]


def latest_slots(ledger: Ledger) -> list[tuple[str, int, Capacity]]:
    """Return each pool's capacity. One that was last seen a day before the others was renamed, or is gone."""
    latest = _SLOTS.by_name(ledger)
    newest_time = max((time for time, _ in latest.values()), default=0)
    return [(pool, time, capacity) for pool, (time, capacity) in latest.items() if newest_time - time < SECONDS_PER_DAY]


def hourly_means(ledger: Ledger, name: str, since_time: int, until_time: int) -> dict[int, float]:
    """Return a gauge's mean for each hour, summed over pools or schedds."""
    query = "SELECT hour_time, sum(total / readings) FROM gauges WHERE name = ? AND hour_time > ? AND hour_time < ?"
    return dict(ledger.rows(f"{query} GROUP BY hour_time", name, since_time - SECONDS_PER_HOUR, until_time))


def pool_scarcity(ledger: Ledger) -> Scarcity | None:
    """Return how scarce the pool's resources are, if slots have been polled or imported."""
    pools = [capacity for _, _, capacity in latest_slots(ledger) if capacity.total_cores]
    totals = (sum(getattr(pool, f"total_{name}") for pool in pools) for name in ("cores", "gpus", "memory_bytes"))
    return Scarcity.of(*totals) if pools else None


def sole_pool(ledger: Ledger) -> str | None:
    tags = {*pools_by_schedd(ledger).values(), *(pool for pool, _, _ in latest_slots(ledger))} - {None, "none"}
    return tags.pop() if len(tags) == 1 else None


def join_former_pools(ledger: Ledger, tag: str, is_former: Callable[[str], bool]) -> None:
    """Move slots that were read under another name of the same pool, lest they count beside it."""
    with ledger.transaction() as sql:
        latest = _SLOTS.by_name(ledger)
        for former in [pool for pool in latest if pool != tag and is_former(pool)]:
            # A quota's source is a list that begins with the pool.
            for old, new in ((former, tag), (as_list([former])[:-1] + ",", as_list([tag])[:-1] + ",")):
                rows = "FROM gauges WHERE name NOT LIKE '%waiting_%' AND "
                rows += "source = ?1" if old == former else "substr(source, 1, length(?1)) = ?1"
                moved = (
                    f"SELECT name, hour_time, ?2 || substr(source, length(?1) + 1), total, readings, "
                    f"first_time, last_time {rows}"
                )
                sql.execute(f"INSERT INTO gauges {moved} {_ADDING}", (old, new))
                sql.execute(f"DELETE {rows}", (old,))
            sql.execute("DELETE FROM pools WHERE name = ?", (former,))


def note_quotas(
    ledger: Ledger, pool: str, time: float, shares: list[AccountShare], owners_shares: Mapping[str, float]
) -> None:
    """Note the negotiator's quotas. Without groups, an owner's quota is a fair share of the cores."""
    found: dict[Account, float | None] = {
        (share.group, None): share.share.quota_cores for share in shares if not share.owner
    }
    if not any(group for group, _ in found):
        cores = next((capacity.total_cores for name, _, capacity in latest_slots(ledger) if name == pool), None)
        found = {(None, owner): product(fair_share, cores) for owner, fair_share in owners_shares.items()}
    add_readings(
        ledger, time, ((_QUOTA, as_list([pool, *key]), amount) for key, amount in found.items() if amount is not None)
    )


def note_waiting_accounts(ledger: Ledger, schedd: str, time: float, cores: Mapping[Account, float]) -> None:
    """Call it with `note_waiting`, which counts the polls."""
    readings = (
        (_ACCOUNT_WAITING, as_list([schedd, group, owner]), waiting_cores)
        for (owner, group), waiting_cores in cores.items()
        if waiting_cores
    )
    add_readings(ledger, time, readings)


def hourly_quotas(
    ledger: Ledger, since_time: int, until_time: int
) -> Iterator[tuple[str | None, str | None, int, float]]:
    """Group, owner, hour and mean cores."""
    query = f"SELECT source, hour_time, total / readings FROM gauges WHERE name = ?1 AND {_HOURS}"
    for source, hour_time, cores in ledger.rows(query, _QUOTA, since_time, until_time):
        _, group, owner = msgspec.json.decode(source)
        yield group, owner, hour_time, cores


def polled_waiting(ledger: Ledger, name: str, since_time: int, until_time: int) -> Iterator[tuple[float, float, float]]:
    """Yield, for each schedd and hour, the stretch that its polls speak for, and the mean that they saw waiting."""
    query = f"SELECT hour_time, first_time, last_time, readings, total FROM gauges WHERE name = ?1 AND {_HOURS}"
    for hour_time, first_time, last_time, polls, total in ledger.rows(query, name, since_time, until_time):
        yield *_polled_stretch(hour_time, first_time, last_time, polls), total / polls


def polled_waiting_accounts(
    ledger: Ledger, filter_: Filter
) -> Iterator[tuple[str | None, str | None, float, float, float]]:
    """Yield the same for the cores of each group and owner."""
    query = f"""SELECT own.source, own.total, hour_time, polls.first_time, polls.last_time, polls.readings
        FROM gauges AS own JOIN gauges AS polls USING (hour_time) WHERE own.name = ?1 AND {_HOURS}
            AND polls.name = '{WAITING_GAUGE}' AND polls.source = json_extract(own.source, '$[0]')"""
    for source, total, *polls in ledger.rows(query, _ACCOUNT_WAITING, *filter_.period):
        schedd, group, owner = msgspec.json.decode(source)
        if filter_.admits(schedd=schedd, group=group, owner=owner):
            yield group, owner, *_polled_stretch(*polls), total / polls[-1]


def _polled_stretch(hour_time: int, first_time: int | None, last_time: int | None, polls: int) -> tuple[float, float]:
    stop_time = hour_time + SECONDS_PER_HOUR
    if first_time is None or last_time is None:  # Earlier releases kept only the number of polls.
        return hour_time, min(stop_time, hour_time + polls * _POLL_SECONDS)
    # A poll speaks for the time until the next, and the first of an hour for the time since the one before.
    pause_seconds = (last_time - first_time) / (polls - 1) if last_time > first_time else _POLL_SECONDS
    pause_seconds = min(pause_seconds, LONGEST_POLL_PAUSE_SECONDS)
    is_from_the_start = polls > 1 and first_time - pause_seconds <= hour_time
    stop = last_time + pause_seconds
    return hour_time if is_from_the_start else first_time, min(stop_time, stop)
