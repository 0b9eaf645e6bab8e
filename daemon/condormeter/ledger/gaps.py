"""Stretches of a schedd's history that were gone before they could be read."""

from msgspec import Struct

from condormeter.ledger.database import Ledger
from condormeter.text import iso_time

CURES = {
    "rotation": "Raise {size_setting} and its number of rotations on the schedd (config/99-condormeter.conf). "
    "If the rotated files or a PER_JOB_HISTORY_DIR survive, `condormeter import` them",
    "scan_limit": "Raise HISTORY_HELPER_MAX_HISTORY on the schedd (config/99-condormeter.conf), "
    "and `condormeter import` the schedd's history files to fill the gap",
}


class RecordedGap(Struct):
    schedd: str
    kind: str
    """history, or epochs"""
    after_time: int | None
    before_time: int | None
    cause: str

    @property
    def span(self) -> str:
        before = iso_time(self.before_time or 0)
        return f"{iso_time(self.after_time)} to {before}" if self.after_time else f"everything before {before}"

    @property
    def cure(self) -> str:
        return CURES[self.cause].format(
            size_setting="MAX_HISTORY_LOG" if self.kind == "history" else "MAX_EPOCH_HISTORY_LOG"
        )


def add_gap(ledger: Ledger, gap: RecordedGap) -> None:
    ledger.sql.execute(
        "INSERT INTO gaps (schedd, kind, after_time, before_time, cause) VALUES (?, ?, ?, ?, ?)",
        (gap.schedd, gap.kind, gap.after_time, gap.before_time, gap.cause),
    )


def open_gaps(ledger: Ledger) -> list[RecordedGap]:
    rows = ledger.rows("SELECT schedd, kind, after_time, before_time, cause FROM gaps WHERE NOT filled ORDER BY id")
    return [RecordedGap(*row) for row in rows]


def count_gaps(ledger: Ledger, schedd: str) -> tuple[int, int]:
    """All that were ever found, and those that no import has filled."""
    found, unfilled = ledger.rows("SELECT count(*), total(NOT filled) FROM gaps WHERE schedd = ?", schedd)[0]
    return found, int(unfilled)


def fill_gaps(ledger: Ledger, schedd: str, kind: str, first_time: int, last_time: int) -> int:
    """Close the gaps that imported records span from edge to edge. Returns how many."""
    with ledger.transaction() as sql:
        return sql.execute(
            "UPDATE gaps SET filled = true WHERE NOT filled AND schedd = ? AND kind = ? "
            "AND coalesce(after_time, before_time) >= ? AND before_time <= ?",
            (schedd, kind, first_time, last_time),
        ).rowcount
