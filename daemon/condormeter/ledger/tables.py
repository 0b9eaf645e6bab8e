"""The tables of runs and of jobs, and how a record becomes, and stays, one point in InfluxDB."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from msgspec import Struct, structs

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.outbox import offered_id
from condormeter.model.records import Job, Run

NS_PER_SECOND = 10**9
_SAME_END_SECONDS = 5
_SUMMED = (
    "wall_seconds",
    "suspended_seconds",
    "wait_seconds",
    "held_seconds",
    "cpu_seconds",
    "measured_core_seconds",
    "cores",
    "energy_wh",
    "co2_grams",
)

R = TypeVar("R", Run, Job)


class Row(Struct, Generic[R], gc=False):
    id: int | None
    evidence_id: int
    stamp_ns: int | None
    first_id: int | None
    superseded: bool
    record: R


def id_nanoseconds(cluster: int, proc: int, start_time: int = 0) -> int:
    """Sets apart points of one series and second. The multipliers share no factor with 10^9."""
    return (cluster * 100_003 + proc + start_time * 618_033_989) % NS_PER_SECOND


def natural_stamp_ns(record: Run | Job) -> int:
    """Depends on the record alone, so that any daemon, at any time, gives it the same."""
    if isinstance(record, Job):
        return record.end_time * NS_PER_SECOND + id_nanoseconds(record.cluster, record.proc)
    second = record.booked_end_time or record.end_time
    return second * NS_PER_SECOND + id_nanoseconds(record.cluster, record.proc, record.start_time)


def series_of(record: Run | Job) -> tuple[str | None, ...]:
    result = record.outcome if isinstance(record, Run) else record.status
    return record.pool, record.schedd, record.owner, record.group, record.tags, result


class Table(Generic[R]):
    def __init__(self, name: str, kind: type[R]) -> None:
        self.name = name
        self.kind: type[R] = kind
        self.columns = ", ".join(f'"{field}"' for field in kind.__struct_fields__)
        own_columns = "evidence_id, stamp_ns, first_id, superseded, recorded_time"
        self.insert = f"INSERT INTO {name} ({own_columns}, {self.columns}) VALUES {{}}"

    def select(self, ledger: Ledger, condition: str, *parameters: object) -> list[Row[R]]:
        query = (
            f"SELECT id, evidence_id, stamp_ns, first_id, superseded, {self.columns} FROM {self.name} WHERE {condition}"
        )
        return [
            Row(row[0], row[1], row[2], row[3], row[4], self.kind(*row[5:])) for row in ledger.rows(query, *parameters)
        ]

    def stream(self, ledger: Ledger, condition: str, parameters: Any = (), order: str = "end_time") -> Iterator[R]:
        """For a connection that no other thread uses."""
        query = f"SELECT {self.columns} FROM {self.name} WHERE NOT superseded AND ({condition}) ORDER BY {order}"
        return (self.kind(*row) for row in ledger.sql.execute(query, parameters))

    def current(self, ledger: Ledger, evidence_ids: list[int]) -> defaultdict[int, list[Row[R]]]:
        rows: defaultdict[int, list[Row[R]]] = defaultdict(list)
        for row in self.select(ledger, f"evidence_id {IN_LIST} AND NOT superseded ORDER BY id", as_list(evidence_ids)):
            rows[row.evidence_id].append(row)
        return rows


RUNS, JOBS = Table("runs", Run), Table("jobs", Job)


class Revision(Generic[R]):
    """The changes to one table in one transaction."""

    def __init__(self, table: Table[R], ledger: Ledger) -> None:
        self.table: Table[R] = table
        self._offered_id = offered_id(ledger, table.name)
        self.removed: list[Row[R]] = []
        self.added: list[Row[R]] = []
        self._unstamped: list[Row[R]] = []

    def replace(self, evidence_id: int, old_rows: list[Row[R]], records: list[R], settled: list[bool]) -> bool:
        """Make `records` the job's rows. Returns whether one of them has ended but is not published yet."""
        waits, pairs = False, _pair(records, old_rows)
        for record, is_settled, old in zip(records, settled, pairs, strict=True):
            stamp_ns = old.stamp_ns if old and (old.record == record or self._may_be_in_influx(old)) else None
            publish = is_settled and stamp_ns is None and record.has_ended
            waits = waits or (record.has_ended and stamp_ns is None and not publish)
            if old is not None:
                if old.record == record and old.evidence_id == evidence_id and not publish:
                    continue
                self.removed.append(old)
            first_id = old.first_id or old.id if old and stamp_ns is not None else None
            self.added.append(Row(None, evidence_id, stamp_ns, first_id, False, record))
            if publish:
                self._unstamped.append(self.added[-1])
        paired_ids = {old.id for old in pairs if old}
        for old in (each for each in old_rows if each.id not in paired_ids):
            self.removed.append(old)
            if self._may_be_in_influx(old):
                self.added.append(Row(None, evidence_id, old.stamp_ns, old.first_id or old.id, True, old.record))
        return waits

    def _may_be_in_influx(self, row: Row[R]) -> bool:
        return row.stamp_ns is not None and (row.first_id or row.id or 0) <= self._offered_id

    def write(self, ledger: Ledger) -> None:
        now = int(time.time())
        ledger.sql.executemany(f"DELETE FROM {self.table.name} WHERE id = ?", [(row.id,) for row in self.removed])
        self._stamp(ledger)
        ledger.insert(
            self.table.insert,
            [
                (row.evidence_id, row.stamp_ns, row.first_id, row.superseded, now) + structs.astuple(row.record)  # noqa: RUF005
                for row in self.added
            ],
        )

    def _stamp(self, ledger: Ledger) -> None:
        def points(rows: list[Row[R]]) -> set[tuple[int | None, tuple[str | None, ...]]]:
            return {(each.stamp_ns, series_of(each.record)) for each in rows if each.stamp_ns}

        def stored(stamps_ns: list[int]) -> set[tuple[int | None, tuple[str | None, ...]]]:
            return points(self.table.select(ledger, f"stamp_ns {IN_LIST}", as_list(stamps_ns)))

        natural_stamps_ns = [natural_stamp_ns(row.record) for row in self._unstamped]
        taken = stored(natural_stamps_ns) | points(self.added)
        for row, stamp_ns in zip(self._unstamped, natural_stamps_ns, strict=True):
            row.stamp_ns, series = stamp_ns, series_of(row.record)
            while (row.stamp_ns, series) in taken:
                row.stamp_ns += 1
                taken |= stored([row.stamp_ns])
            taken.add((row.stamp_ns, series))


def _pair(records: list[R], old_rows: list[Row[R]]) -> list[Row[R] | None]:
    """For each record, the row whose point it can take over."""
    if not old_rows:
        return [None] * len(records)
    unchanged = {structs.astuple(row.record): row for row in old_rows}
    pairs = [unchanged.pop(structs.astuple(record), None) for record in records]
    free = list(unchanged.values())
    for index, record in enumerate(records):
        if pairs[index] is None and (found := [each for each in free if _can_rewrite(each.record, record)]):
            pairs[index] = found[0]
            free.remove(found[0])
    return pairs


def _can_rewrite(old: R, new: R) -> bool:
    """A rewrite can neither change a point's tags nor take a field away."""
    if series_of(old) != series_of(new):
        return False
    if any(getattr(old, name) is not None and getattr(new, name) is None for name in _SUMMED):
        return False
    if isinstance(old, Job):
        return True
    overlap = old.start_time < new.end_time and new.start_time < old.end_time
    return overlap or old.start_time == new.start_time or abs(old.end_time - new.end_time) <= _SAME_END_SECONDS
