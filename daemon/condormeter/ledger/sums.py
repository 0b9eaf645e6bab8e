"""Hourly sums for an output: on which days they have changed, and what they are now.

They include pruned runs and jobs, since the output still has those. Here an empty text stands for an unknown name.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from condormeter.ledger.database import IN_LIST, Ledger, StateColumn, as_list
from condormeter.ledger.filters import Filter
from condormeter.ledger.rollups.marking import touched_days
from condormeter.ledger.rollups.reading import Query, any_rows, from_records, read_totals, stage_pieces
from condormeter.ledger.rollups.subjects import USAGE
from condormeter.ledger.schedds import Origin
from condormeter.ledger.usage import sum_usage
from condormeter.model.facts import Usage
from condormeter.model.periods import Level

WHOLE_SINCE = StateColumn("ledger_state", "whole_sums_since_time", int, 0)
_GROUPS = ["pool", "schedd", "owner", "group", "tags", "job_type"]
_KEY_COLUMNS = 'pool, schedd, first_time, owner, "group", tags, job_type'
_MEASURES = [name for name in Usage.__struct_fields__ if name != "provisional_core_seconds"]
_DURING = "pool = ? AND schedd = ? AND first_time >= ? AND first_time < ?"


class SumKey(NamedTuple):
    first_time: int
    owner: str
    group: str
    tags: str
    job_type: str

    @classmethod
    def of(cls, first_time: int, *names: str | None) -> "SumKey":
        """Make a key. An output spells an unknown name as `none`, so whatever is called so shares its sums."""
        return cls(first_time, *("" if name in (None, "none") else name or "" for name in names))

    @property
    def published(self) -> list["SumKey"]:
        """The sums that it is part of: one by the site's tags and, for a DAG's nodes, one by job type."""
        return [self._replace(job_type=""), *([self._replace(tags="")] if self.job_type else [])]


class ChangedDay(NamedTuple):
    id: int
    first_time: int
    owner: str


def changed_origins(ledger: Ledger) -> dict[Origin, int]:
    """Return each origin whose sums have changed, with the start of the earliest such day."""
    query = "SELECT nullif(pool, ''), nullif(schedd, ''), min(first_time) FROM changed_sums GROUP BY pool, schedd"
    return {Origin(pool, schedd): first_time for pool, schedd, first_time in ledger.rows(query)}


def all_origins(ledger: Ledger) -> set[Origin]:
    with ledger.snapshot() as reader:
        rows = read_totals(reader, USAGE, Query(groups=["pool", "schedd"], measures=["runs", "jobs"]))
        kept = " UNION ".join(f"SELECT DISTINCT 0, pool, schedd FROM {table}" for table in ("sent_sums", "pruned_sums"))
        return {Origin(row[1] or None, row[2] or None) for row in rows + reader.rows(kept)}


def changed_days(ledger: Ledger, origin: Origin, since_time: int, until_time: int) -> list[ChangedDay]:
    query = f"SELECT id, first_time, owner FROM changed_sums WHERE {_DURING} ORDER BY first_time"
    return list(map(ChangedDay._make, ledger.rows(query, *origin.stored, since_time, until_time)))


def clear_changes(ledger: Ledger, days: Iterable[ChangedDay]) -> None:
    """Forget these changes. A day that has changed again meanwhile has a later id, and stays."""
    with ledger.transaction() as sql:
        sql.execute(f"DELETE FROM changed_sums WHERE id {IN_LIST}", (as_list(day.id for day in days),))


def days_with_sums(ledger: Ledger, origin: Origin, since_time: int, until_time: int) -> list[int]:
    """Return the start of each day that touches the period and has sums, or has had some."""
    during = *origin.stored, Level.DAY.floor(since_time), Level.DAY.ceiling(until_time)
    selects = (
        f"SELECT first_time / {Level.DAY} FROM {table} WHERE {_DURING}"
        for table in ("changed_sums", "sent_sums", "pruned_sums")
    )
    return [day * Level.DAY for (day,) in ledger.rows(f"{' UNION '.join(selects)} ORDER BY 1", *during * 3)]


def hourly_sums(ledger: Ledger, origin: Origin, first_time: int, stop_time: int) -> defaultdict[SumKey, Usage]:
    sums, edges = defaultdict[SumKey, Usage](Usage), range(first_time, stop_time + 1, Level.HOUR)
    with ledger.snapshot() as reader:
        query = Query(Filter(where=tuple(zip(Origin._fields, origin.stored, strict=True))), _GROUPS[2:], edges)
        for key, usage in sum_usage(reader, query).items():
            if (known := sums.setdefault(SumKey.of(*key), usage)) is not usage:
                known.add(usage)
        pruned = f"SELECT {_KEY_COLUMNS}, {', '.join(_MEASURES)} FROM pruned_sums WHERE {_DURING}"
        for row in reader.rows(pruned, *origin.stored, first_time, stop_time):
            sums[SumKey.of(*row[2:7])].add(Usage(*row[7:]))
    return sums


def sent_sums(ledger: Ledger, origin: Origin, first_time: int, stop_time: int) -> list[SumKey]:
    rows = ledger.rows(f"SELECT {_KEY_COLUMNS} FROM sent_sums WHERE {_DURING}", *origin.stored, first_time, stop_time)
    return [SumKey(*row[2:]) for row in rows]


def note_sent_sums(ledger: Ledger, origin: Origin, keys: Iterable[SumKey]) -> None:
    with ledger.transaction():
        ledger.insert("INSERT OR IGNORE INTO sent_sums VALUES {}", [(*origin.stored, *key) for key in keys])


def note_sums_of_records(ledger: Ledger, table: str, ids: list[int]) -> None:
    """Note that an output has the sums to which these rows add."""
    for row in _sums_of_rows(ledger, table, f"id {IN_LIST}", ids):
        note_sent_sums(ledger, Origin(*row[1:3]), SumKey.of(row[0], *row[3:7]).published)


def freeze_sums(ledger: Ledger, table: str, evidence_ids: list[int]) -> None:
    """Keep what these jobs' rows add to each hour, before they are pruned."""
    rows = _sums_of_rows(ledger, table, f"evidence_id {IN_LIST}", evidence_ids)
    updates = ", ".join(f"{name} = coalesce({name} + excluded.{name}, {name}, excluded.{name})" for name in _MEASURES)
    ledger.insert(
        f"INSERT INTO pruned_sums VALUES {{}} ON CONFLICT ({_KEY_COLUMNS}) DO UPDATE SET {updates}",
        [(row[1] or "", row[2] or "", *SumKey.of(row[0], *row[3:7]), *row[7:]) for row in rows],
    )


def _sums_of_rows(ledger: Ledger, table: str, condition: str, ids: list[int]) -> list[Any]:
    days = ledger.rows(
        f"{touched_days(table, condition, with_waits=False)} SELECT DISTINCT day FROM days ORDER BY 1", as_list(ids)
    )
    stage_pieces(
        ledger, [(first, 0, first, stop) for (day,) in days for first, stop in Level.HOUR.periods(day, day + Level.DAY)]
    )
    (source,) = (source for source in USAGE.sources if source.table == table)
    return ledger.rows(
        from_records(source, Query(groups=_GROUPS, measures=_MEASURES), any_rows(source, table, condition)),
        as_list(ids),
    )


def forget_sums(ledger: Ledger, before_time: int) -> None:
    """Drop what is kept for outputs alone, up to the day of that time."""
    if (before_time := Level.DAY.floor(before_time)) > WHOLE_SINCE.get(ledger):
        WHOLE_SINCE.put(ledger, before_time)
        for table in ("changed_sums", "sent_sums", "pruned_sums"):
            ledger.sql.execute(f"DELETE FROM {table} WHERE first_time < ?", (before_time,))
