"""The tables of runs and of jobs. Their columns are the fields that model/facts.py declares.

A changed row is deleted and inserted again. So `id` orders the changes, and one number says how far an output has come.
"""

from typing import Any, Generic, TypeVar

from msgspec import Struct

from condormeter.ledger.database import Ledger
from condormeter.model.facts import Job, Run

R = TypeVar("R", Run, Job)


class StoredRecord(Struct, Generic[R], gc=False):
    id: int
    evidence_id: int
    is_ready: bool
    """It has ended, and no better evidence is awaited, so outputs may have it."""
    superseded: bool
    """It no longer counts. It stays, so that an output can take it back."""
    is_published: bool
    """Some output has been given it, or an earlier version of it."""
    record: R


class RecordTable(Generic[R]):
    def __init__(self, name: str, kind: type[R]) -> None:
        self.name, self.keys_table = name, f"keys_of_{name}"
        self.kind: type[R] = kind
        self.column_names: tuple[str, ...] = kind.__struct_fields__
        self.columns = ", ".join(f'"{name}"' for name in self.column_names)

    def select(self, ledger: Ledger, condition: str, *parameters: object) -> list[StoredRecord[R]]:
        is_published = f"EXISTS (SELECT 1 FROM {self.keys_table} WHERE row_id = id)"
        query = f"SELECT id, evidence_id, is_ready, superseded, {is_published}, {self.columns} FROM {self.name}"
        return [
            StoredRecord(row[0], row[1], row[2], row[3], row[4], self.kind(*row[5:]))
            for row in ledger.rows(f"{query} WHERE {condition}", *parameters)
        ]


RUNS, JOBS = RecordTable("runs", Run), RecordTable("jobs", Job)
RECORD_TABLES: tuple[RecordTable[Any], ...] = (RUNS, JOBS)
ENDED_RUN, ENDED_JOB = "outcome != 'running'", "status IN ('completed', 'removed')"
UNFINISHED_JOB = "status NOT IN ('completed', 'removed')"
WAIT = "CAST(wait_seconds - coalesce(held_seconds, 0) AS INTEGER)"
"""The time that a run waited for a slot while it was not on hold."""
