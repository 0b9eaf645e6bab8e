"""The changes that one transaction makes to the table of runs, or of jobs."""

import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from msgspec import structs

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.outbox import count_changes
from condormeter.ledger.rollups.marking import mark_changed, mark_stale
from condormeter.ledger.tables import RecordTable, StoredRecord
from condormeter.model.facts import Job, Run
from condormeter.model.runs.published import pair

R = TypeVar("R", Run, Job)


class Revision(Generic[R]):
    def __init__(self, ledger: Ledger, table: RecordTable[R]) -> None:
        self.ledger = ledger
        self.table: RecordTable[R] = table
        self.removed: list[StoredRecord[R]] = []
        self.added: list[StoredRecord[R]] = []
        """Until they are written, each has the id of the row that it continues, or 0."""

    def replace(
        self, evidence_id: int, old_rows: list[StoredRecord[R]], records: list[R], is_settled: Callable[[R], bool]
    ) -> bool:
        """Make `records` the job's rows. Return whether one of them has ended and still awaits better evidence."""
        is_waiting = False
        continued = self._take_continued(evidence_id, old_rows, records) if old_rows else []
        for place, record in enumerate(records):
            has_ended = record.has_ended
            new = StoredRecord(0, evidence_id, has_ended and is_settled(record), False, False, record)
            if not continued or (old := continued[place]) is None:
                self.added.append(new)
            else:
                new.id, new.is_published = old.id, old.is_published
                new.is_ready = new.is_ready or old.is_published or (old.is_ready and old.record == record)
                if new != old:
                    self.removed.append(old)
                    self.added.append(new)
            is_waiting = is_waiting or (has_ended and not new.is_ready)
        return is_waiting

    def _take_continued(
        self, evidence_id: int, old_rows: list[StoredRecord[R]], records: list[R]
    ) -> list[StoredRecord[R] | None]:
        """Return the row that each record continues. The other rows go, or stay as superseded."""
        places = pair(records, [row.record for row in old_rows])
        for place in sorted(set(range(len(old_rows))).difference(places)):
            self.removed.append(unpaired := old_rows[place])
            if unpaired.is_published:
                self.added.append(structs.replace(unpaired, evidence_id=evidence_id, superseded=True))
        return [None if place is None else old_rows[place] for place in places]

    def write(self) -> None:
        if not self.removed and not self.added:
            return
        ledger, sql = self.ledger, self.ledger.sql
        table: RecordTable[R] = self.table
        now, last_id = int(time.time()), ledger.last_id(table.name)
        removed_ids = as_list(row.id for row in self.removed)
        if self.removed:
            mark_changed(ledger, table.name, f"id {IN_LIST}", removed_ids)
            mark_stale(ledger, table.name, f"id {IN_LIST}", removed_ids)
            sql.execute(f"DELETE FROM {table.name} WHERE id {IN_LIST}", (removed_ids,))
        moves = [(id_, row.id) for id_, row in enumerate(self.added, last_id + 1) if row.is_published]
        sql.executemany(f"UPDATE {table.keys_table} SET row_id = ? WHERE row_id = ?", moves)
        for id_, added in enumerate(self.added, last_id + 1):
            added.id = id_
        columns = ["id", "evidence_id", "is_ready", "superseded", "recorded_time", *table.column_names]
        ledger.insert_wide(table.name, columns, [_values(row, now) for row in self.added])
        mark_changed(ledger, table.name, "id > ?", last_id)
        count_changes(
            ledger,
            table.name,
            sum(row.is_ready for row in self.added),
            [row.id for row in self.removed if row.is_ready],
        )


def _values(row: StoredRecord[Any], recorded_time: int) -> tuple[object, ...]:
    return row.id, row.evidence_id, int(row.is_ready), int(row.superseded), recorded_time, *structs.astuple(row.record)


def write_anew(ledger: Ledger, table: RecordTable[R], ids: list[int]) -> None:
    """Give the rows later ids, so that outputs get them again."""
    with ledger.transaction():
        revision = Revision(ledger, table)
        revision.removed = table.select(ledger, f"id {IN_LIST}", as_list(ids))
        revision.added = list(map(structs.replace, revision.removed))
        revision.write()
