"""What awaits delivery to InfluxDB.

Runs, jobs and roll-ups wait in their own tables, behind a cursor, and are never dropped. Points that describe a moment
wait in the spool, whose size is bounded.
"""

import time
from collections.abc import Iterable

from isal import igzip
from msgspec import Struct

from condormeter.ledger.database import Ledger

RECORD_TABLES = ("runs", "jobs", "rollups")
BATCH_LINES = 5000
_MERGED_LINES = 2000
DROPPED_POINTS = "dropped_points"
_MAX_REFUSED_FROM_SPOOL = 100_000


class Backlog(Struct):
    backlog_points: int = 0
    backlog_age_seconds: float = 0
    refused_points: int = 0
    dropped_points: int = 0


def compress(lines: list[str]) -> bytes:
    return igzip.compress("\n".join(lines).encode(errors="replace"), 1, mtime=0)  # Several times faster than zlib.


def delivered_id(ledger: Ledger, table: str) -> int:
    return ledger.get(f"delivered:{table}", int, 0)


def offered_id(ledger: Ledger, table: str) -> int:
    """Rows up to this one may have reached InfluxDB. Later ones can still change without a trace."""
    return ledger.get(f"offered:{table}", int, 0)


def mark_offered(ledger: Ledger, table: str, row_id: int) -> None:
    if row_id > offered_id(ledger, table):
        ledger.put(f"offered:{table}", row_id)


def mark_delivered(ledger: Ledger, table: str, row_id: int) -> None:
    ledger.put(f"delivered:{table}", row_id)


def spool(ledger: Ledger, lines: list[str], limit_bytes: float, *, is_sample: bool = False) -> None:
    """When the spool is full, the oldest samples go first, and then the oldest of the rest."""
    batches = [lines[first : first + BATCH_LINES] for first in range(0, len(lines), BATCH_LINES)]
    bodies = [(len(batch), compress(batch)) for batch in batches]
    with ledger.transaction() as sql:
        sql.executemany(
            "INSERT INTO spool VALUES (NULL, ?, ?, ?, ?, ?)",
            [(is_sample, int(time.time()), count, len(body), body) for count, body in bodies],
        )
        size_bytes = ledger.get("spool_bytes", int, 0) + sum(len(body) for _, body in bodies)
        while size_bytes > limit_bytes and (oldest := oldest_spooled(ledger, True) or oldest_spooled(ledger, False)):
            row_id, count, body = oldest
            sql.execute("DELETE FROM spool WHERE id = ?", (row_id,))
            ledger.add(DROPPED_POINTS, count)
            size_bytes -= len(body)
        ledger.put("spool_bytes", size_bytes)


def oldest_spooled(ledger: Ledger, is_sample: bool) -> tuple[int, int, bytes] | None:
    rows = ledger.rows("SELECT id, lines, gzipped FROM spool WHERE is_sample = ? ORDER BY id LIMIT 1", is_sample)
    return rows[0] if rows else None


def unspool(ledger: Ledger, last_id: int, is_sample: bool) -> None:
    with ledger.transaction() as sql:
        condition = "WHERE is_sample = ? AND id <= ?"
        ledger.add("spool_bytes", -int(ledger.value(f"SELECT total(bytes) FROM spool {condition}", is_sample, last_id)))
        sql.execute(f"DELETE FROM spool {condition}", (is_sample, last_id))


def spooled_batch(ledger: Ledger, is_sample: bool) -> tuple[int, list[bytes]] | None:
    """The last id and the bodies of the oldest entries that fit one request."""
    last_id, lines = 0, 0
    for row_id, count in ledger.rows(
        "SELECT id, lines FROM spool WHERE is_sample = ? ORDER BY id LIMIT 1000", is_sample
    ):
        if lines and lines + count > _MERGED_LINES:
            break
        last_id, lines = row_id, lines + count
    rows = ledger.rows("SELECT gzipped FROM spool WHERE is_sample = ? AND id <= ? ORDER BY id", is_sample, last_id)
    return (last_id, [body for (body,) in rows]) if rows else None


def set_aside(ledger: Ledger, origin: str, refusals: Iterable[tuple[str, int, str, str]]) -> None:
    """Takes the series, stamp, line and reason of each point."""
    with ledger.transaction() as sql:
        sql.executemany(
            "REPLACE INTO refused (origin, series, stamp_ns, line, reason) VALUES (?, ?, ?, ?, ?)",
            [(origin, *refusal) for refusal in refusals],
        )
        from_spool = "SELECT id FROM refused WHERE origin IN ('samples', 'spool') ORDER BY id DESC LIMIT -1 OFFSET ?"
        if dropped := sql.execute(
            f"DELETE FROM refused WHERE id IN ({from_spool})", (_MAX_REFUSED_FROM_SPOOL,)
        ).rowcount:
            ledger.add(DROPPED_POINTS, dropped)


def backlog(ledger: Ledger) -> Backlog:
    waiting = ledger.rows("SELECT total(lines), min(recorded_time) FROM spool")
    for table in RECORD_TABLES:
        query = f"SELECT count(*), min(recorded_time) FROM {table} WHERE id > ? AND +stamp_ns IS NOT NULL"
        waiting += ledger.rows(query, delivered_id(ledger, table))
    oldest_time = min((oldest for _, oldest in waiting if oldest), default=None)
    return Backlog(
        int(sum(count for count, _ in waiting)),
        max(0.0, time.time() - oldest_time) if oldest_time else 0,
        ledger.value("SELECT count(*) FROM refused"),
        ledger.get(DROPPED_POINTS, int, 0),
    )
