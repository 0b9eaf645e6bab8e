"""Hourly and daily sums of ended runs, made again for every day that has changed."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import structs

from condormeter.influx import schema
from condormeter.influx.lines import identify
from condormeter.influx.points import WRITERS, point
from condormeter.ledger.database import Ledger
from condormeter.ledger.recorder import PRUNED_UNTIL
from condormeter.ledger.tables import NS_PER_SECOND
from condormeter.ledger.usage import Key, Usage, UsageQuery, sum_usage
from condormeter.model.records import SECONDS_PER_DAY, SECONDS_PER_HOUR

if TYPE_CHECKING:
    from condormeter.influx.client import Influx

_DAYS_AT_ONCE = 7
_FLOORS = "rollup_floors"
_JOB_TYPES = "tagged_job_types"
_GROUPS = ("pool", "schedd", "owner", '"group"', "tags", "job_type")


def update_rollups(ledger: Ledger, influx: "Influx", max_job_types: int, most_days: int = -1) -> bool:
    """Returns whether it stopped at `most_days`."""
    stale = dict(ledger.rows("SELECT day, changes FROM stale_days ORDER BY day LIMIT ?", most_days))
    if not stale:
        return False
    floors = _floors(ledger, influx)
    for days in _stretches(list(stale)):
        edges = range(days[0] * SECONDS_PER_DAY, (days[-1] + 1) * SECONDS_PER_DAY + 1, SECONDS_PER_HOUR)
        # Pruning has taken runs from the days up to here, so their sums can no longer be made.
        pruned_until_time = ledger.get(PRUNED_UNTIL, int, -1)
        with ledger.snapshot() as reader:
            usage = sum_usage(reader, UsageQuery(edges, _GROUPS))
        job_types = ledger.get(_JOB_TYPES, list[str], [])
        lines = {identify(line): line for line in _lines(usage, floors, job_types, max_job_types)}
        with ledger.transaction() as sql:
            query = "SELECT series, stamp_ns, line FROM rollups WHERE stamp_ns > ? AND stamp_ns <= ?"
            bounds = edges[0] * NS_PER_SECOND, edges[-1] * NS_PER_SECOND
            stored = {(series, stamp_ns): line for series, stamp_ns, line in ledger.rows(query, *bounds)}
            zeros = dict.fromkeys(Usage.__struct_fields__, 0)
            for series, stamp_ns in stored.keys() - lines.keys():
                writer = WRITERS[schema.USAGE_HOURLY]
                lines[series, stamp_ns] = writer.line(series, [zeros[name] for name in writer.names], stamp_ns)
            sql.executemany(
                "REPLACE INTO rollups VALUES (NULL, ?, ?, ?, ?)",
                [
                    (int(time.time()), stamp_ns, series, line)
                    for (series, stamp_ns), line in lines.items()
                    if stored.get((series, stamp_ns)) != line and stamp_ns // NS_PER_SECOND > pruned_until_time
                ],
            )
            ledger.put(_JOB_TYPES, job_types)
            sql.executemany("DELETE FROM stale_days WHERE day = ? AND changes = ?", [(day, stale[day]) for day in days])
    return len(stale) == most_days


def _stretches(days: list[int]) -> Iterator[list[int]]:
    stretch: list[int] = []
    for day in days:
        if stretch and (day != stretch[-1] + 1 or len(stretch) == _DAYS_AT_ONCE):
            yield stretch
            stretch = []
        stretch.append(day)
    yield stretch


def _lines(usage: dict[Key, Usage], floors: dict[str, int], job_types: list[str], max_job_types: int) -> Iterator[str]:
    sums: defaultdict[tuple[Any, ...], Usage] = defaultdict(Usage)
    tagged = set(job_types)
    for key, totals in usage.items():
        hour_time, *account, site_tags, job_type = key
        targets: list[tuple[Any, ...]] = [
            (schema.USAGE_HOURLY, hour_time, site_tags, *account),
            (schema.USAGE_DAILY, hour_time // SECONDS_PER_DAY * SECONDS_PER_DAY, site_tags, *account),
        ]
        if job_type is not None:
            if job_type not in tagged and len(tagged) < max_job_types:
                tagged.add(job_type)
                job_types.append(job_type)
            targets.append(
                (schema.JOB_TYPE_HOURLY, hour_time, None, *account, job_type if job_type in tagged else "other")
            )
        for target in targets:
            if target[1] >= floors.get(account[1] or "none", 0):
                sums[target].add(structs.asdict(totals).items())
    for (measurement, period_time, site_tags, *tags), totals in sums.items():
        # Every field is written, since a rewrite cannot take one away. The coverage fields tell 0 from unknown.
        fields = {name: amount or 0 for name, amount in structs.asdict(totals).items()}
        # One nanosecond in, so that a range which ends on the period's first second leaves it out.
        yield point(measurement, tags, fields, period_time * NS_PER_SECOND + 1, site_tags)


def _floors(ledger: Ledger, influx: "Influx") -> dict[str, int]:
    """For each schedd, the time before which InfluxDB's roll-ups are not this ledger's to write.

    A ledger that replaces a lost one knows only what history still held, so its sums for earlier periods would
    overwrite whole ones with partial ones.
    """
    floors = ledger.get(_FLOORS, dict[str, int], {})
    new_schedds = [name for (name,) in ledger.rows("SELECT name FROM schedds") if name not in floors]
    if new_schedds:
        statement = f'SELECT first("jobs") FROM "{schema.USAGE_HOURLY.name}" GROUP BY "schedd"'
        series = influx.query(influx.settings.bucket, statement) or []
        first_times = {
            each["tags"]["schedd"]: each["values"][0][0] for each in series if "schedd" in each.get("tags", {})
        }
        for name in new_schedds:
            floors[name] = 0
            if name in first_times:
                known_since = ledger.value("SELECT min(end_time) FROM jobs WHERE schedd = ? AND stamp_ns NOTNULL", name)
                if known_since is None:
                    floors[name] = int(time.time())
                elif first_times[name] < known_since:
                    floors[name] = known_since
        ledger.put(_FLOORS, floors)
    return floors
