"""Stretches of a schedd's history that were gone before they could be read."""

from msgspec import Struct

from condormeter.ledger.database import Ledger
from condormeter.text import iso_time

CURES = {
    "rotation": "Raise {size_setting} and its number of rotations on the schedd (config/99-condormeter.conf). "
    "If the rotated files or a PER_JOB_HISTORY_DIR survive, `condormeter import` them with the current file",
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


class GapWatch:
    """Closes the gaps for which an import brings records from before, from within and from after."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._sides_seen: list[tuple[RecordedGap, set[str]]] = [(gap, set()) for gap in open_gaps(ledger)]

    def note(self, schedd: str, kind: str, time: int) -> None:
        for gap, sides in self._sides_seen:
            if (gap.schedd, gap.kind) == (schedd, kind):
                sides.add(
                    "before"
                    if time <= (gap.after_time or 0)
                    else "within"
                    if time < (gap.before_time or 0)
                    else "after"
                )

    def close_filled(self) -> int:
        filled = [
            gap
            for gap, sides in self._sides_seen
            if "after" in sides
            and ("before" in sides or not gap.after_time)
            and ("within" in sides or (gap.before_time or 0) - (gap.after_time or 0) <= 1)
        ]
        with self.ledger.transaction() as sql:
            sql.executemany(
                "UPDATE gaps SET filled = true WHERE schedd = ? AND kind = ? AND after_time IS ? AND before_time IS ?",
                [(gap.schedd, gap.kind, gap.after_time, gap.before_time) for gap in filled],
            )
        return len(filled)
