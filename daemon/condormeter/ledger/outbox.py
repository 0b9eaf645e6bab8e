"""What is on its way to an output: runs and jobs behind its cursors, readings in the spool, and what it has refused."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct, structs

from condormeter.ledger.database import IN_LIST, Ledger, StateColumn, as_list
from condormeter.ledger.schedds import Origin
from condormeter.ledger.tables import JOBS, RUNS, RecordTable, StoredRecord
from condormeter.model.facts import Job, Run
from condormeter.model.units import END_OF_TIME

R = TypeVar("R", Run, Job)
DROPPED_ITEMS = StateColumn("ledger_state", "dropped_points", int, 0)
_BYTES, _ITEMS = (StateColumn("ledger_state", f"spool_{unit}", int, 0) for unit in ("bytes", "items"))
_MOST_ENTRIES = 1000
SPOOLED = ("samples", "spool")
"""The streams whose refusals are bounded in number, as the spool is."""
_MOST_FROM_SPOOL = 100_000


def open_cursors(ledger: Ledger, output: str) -> None:
    """Give an output its cursors. One that is new to the ledger has all records before it."""
    for table in (RUNS, JOBS):
        if ledger.value("SELECT 1 FROM cursors WHERE output = ? AND records = ?", output, table.name) is None:
            with ledger.transaction() as sql:
                waiting = f"SELECT count(*) FROM {table.name} WHERE is_ready"
                sql.execute(f"INSERT OR IGNORE INTO cursors VALUES (?, ?, 0, ({waiting}))", (output, table.name))


def delivered_id(ledger: Ledger, output: str, table: RecordTable[R]) -> int:
    return ledger.value("SELECT row_id FROM cursors WHERE output = ? AND records = ?", output, table.name) or 0


def mark_delivered(ledger: Ledger, output: str, table: RecordTable[R], row_id: int) -> None:
    passed = f"SELECT count(*) FROM {table.name} WHERE id > row_id AND id <= ?1 AND is_ready"
    with ledger.transaction() as sql:
        sql.execute(
            f"UPDATE cursors SET row_id = ?1, waiting = waiting - ({passed}) WHERE output = ?2 AND records = ?3",
            (row_id, output, table.name),
        )


def count_changes(ledger: Ledger, table_name: str, added: int, removed_ids: list[int]) -> None:
    """Keep each cursor's count of the ready rows that lie before it."""
    undelivered = "SELECT count(*) FROM json_each(?) WHERE value > row_id"
    statement = f"UPDATE cursors SET waiting = waiting + ? - ({undelivered}) WHERE records = ?"
    ledger.sql.execute(statement, (added, as_list(removed_ids), table_name))


def waiting_records(ledger: Ledger, output: str) -> tuple[int, int | None]:
    """Return how many records wait, and when the oldest was recorded."""
    count, times = 0, []
    for table in (RUNS, JOBS):
        cursor = ledger.rows("SELECT row_id, waiting FROM cursors WHERE output = ? AND records = ?", output, table.name)
        row_id, waiting = (
            cursor[0] if cursor else (0, ledger.value(f"SELECT count(*) FROM {table.name} WHERE is_ready"))
        )
        count += waiting
        if waiting:
            times.append(
                ledger.value(
                    f"SELECT recorded_time FROM {table.name} WHERE id > ? AND is_ready ORDER BY id LIMIT 1", row_id
                )
            )
    return count, min(times, default=None)


def ready_records(
    ledger: Ledger,
    output: str,
    table: RecordTable[R],
    after_id: int,
    limit: int,
    end_times: tuple[int, int] = (0, END_OF_TIME),
) -> list[tuple[int | None, StoredRecord[R]]]:
    """Return records in the order of their changes, each with its key if it has one."""
    condition = "id > ? AND is_ready AND +end_time >= ? AND +end_time < ? ORDER BY id LIMIT ?"
    if not (rows := table.select(ledger, condition, after_id, *end_times, limit)):
        return []
    query = f"SELECT row_id, key FROM {table.keys_table} WHERE row_id {IN_LIST} AND output = ?"
    keys = dict(ledger.rows(query, as_list(row.id for row in rows if row.is_published), output))
    return [(keys.get(row.id), row) for row in rows]


def present_ids(ledger: Ledger, table: RecordTable[R], first_id: int, last_id: int) -> set[int]:
    listed = ledger.value(f"SELECT json_group_array(id) FROM {table.name} WHERE id BETWEEN ? AND ?", first_id, last_id)
    return msgspec.json.decode(listed, type=set[int])


def save_keys(ledger: Ledger, output: str, table: RecordTable[R], keys_by_id: list[tuple[int, int]]) -> None:
    rows = [(row_id, output, key) for row_id, key in keys_by_id]
    ledger.insert(f"INSERT INTO {table.keys_table} (row_id, output, key) VALUES {{}}", rows)


def records_by_key(
    ledger: Ledger, output: str, table: RecordTable[R], keys: Iterable[int]
) -> list[tuple[int, StoredRecord[R]]]:
    query = f"SELECT row_id, key FROM {table.keys_table} WHERE key {IN_LIST} AND +output = ?"
    found = dict(ledger.rows(query, as_list(keys), output))
    return [(found[row.id], row) for row in table.select(ledger, f"id {IN_LIST}", as_list(found))]


def totals_by_key(
    ledger: Ledger, output: str, table: RecordTable[R], origin: Origin, keys: tuple[int, int], facts: Sequence[str]
) -> Iterator[tuple[R, tuple[float, ...]]]:
    """Add up facts over the records whose key is at least the first, and less than the second.

    There is a total for each owner, group, site's tags and outcome or status. It comes with a record that has those.
    """
    names = ("pool", "schedd", "owner", "group", "tags", "outcome" if table.kind is Run else "status")
    by = ", ".join(f'"{name}"' for name in names)
    query = f"""
        SELECT {by}, {", ".join(f'total("{name}")' for name in facts)}
        FROM {table.keys_table} CROSS JOIN {table.name} ON id = row_id
        WHERE key >= ? AND key < ? AND +output = ? AND NOT superseded AND pool IS ? AND schedd IS ? GROUP BY {by}
    """
    for row in ledger.rows(query, *keys, output, *origin):
        yield table.kind(**dict(zip(names, row, strict=False))), row[len(names) :]


def earliest_ends(ledger: Ledger, recorded_since_time: int) -> dict[Origin, int]:
    """Return each origin's earliest end among the records that were written from that time on."""
    # Ids grow with the time of writing, which has no index.
    recent = " UNION ALL ".join(
        f"""SELECT pool, schedd, end_time FROM {table.name} WHERE is_ready
        AND id > coalesce((SELECT id FROM {table.name} WHERE recorded_time < ?1 ORDER BY id DESC LIMIT 1), 0)"""
        for table in (RUNS, JOBS)
    )
    with ledger.snapshot() as reader:
        rows = reader.rows(f"SELECT pool, schedd, min(end_time) FROM ({recent}) GROUP BY 1, 2", recorded_since_time)
    return {Origin(pool, schedd): end_time for pool, schedd, end_time in rows}


def add_to_spool(ledger: Ledger, entries: list[tuple[int, bytes]], limit_bytes: float, *, is_sample: bool) -> None:
    """Store entries, each a count of items and a body. When the spool is full, the oldest samples go."""
    with ledger.transaction() as sql:
        sql.executemany(
            "INSERT INTO spool VALUES (NULL, ?, ?, ?, ?, ?)",
            [(is_sample, int(time.time()), items, len(body), body) for items, body in entries],
        )
        _ITEMS.add(ledger, sum(items for items, _ in entries))
        _BYTES.add(ledger, sum(len(body) for _, body in entries))
        for kind in (True, False):
            oldest = "SELECT min(id) FROM spool WHERE is_sample = ?"
            while _BYTES.get(ledger) > limit_bytes and (row_id := ledger.value(oldest, kind)):
                DROPPED_ITEMS.add(ledger, remove_from_spool(ledger, row_id, is_sample=kind))


def oldest_in_spool(ledger: Ledger, most_items: int, *, is_sample: bool) -> tuple[int, list[bytes]] | None:
    """Return the last id and the bodies of as many entries as fit, and at least one."""
    last_id, taken = 0, 0
    query = "SELECT id, items FROM spool WHERE is_sample = ? ORDER BY id LIMIT ?"
    for row_id, items in ledger.rows(query, is_sample, _MOST_ENTRIES):
        if taken and taken + items > most_items:
            break
        last_id, taken = row_id, taken + items
    rows = ledger.rows("SELECT body FROM spool WHERE is_sample = ? AND id <= ? ORDER BY id", is_sample, last_id)
    return (last_id, [body for (body,) in rows]) if rows else None


def remove_from_spool(ledger: Ledger, last_id: int, *, is_sample: bool) -> int:
    """Remove delivered entries, and return how many items they had."""
    with ledger.transaction() as sql:
        entries = "FROM spool WHERE is_sample = ? AND id <= ?"
        items, size_bytes = map(int, ledger.rows(f"SELECT total(items), total(bytes) {entries}", is_sample, last_id)[0])
        sql.execute(f"DELETE {entries}", (is_sample, last_id))
        _ITEMS.add(ledger, -items)
        _BYTES.add(ledger, -size_bytes)
    return items


def waiting_in_spool(ledger: Ledger) -> tuple[int, int | None]:
    """Return how many items wait, and when the oldest came."""
    return _ITEMS.get(ledger), ledger.value("SELECT recorded_time FROM spool ORDER BY id LIMIT 1")


class RefusedItem(Struct):
    name: str
    key: int
    """With the name, it identifies the item. A later version of the item takes this one's place."""
    body: str
    reason: str
    is_expired: bool
    """It is older than the server keeps anything, which is no fault."""


def set_aside(ledger: Ledger, stream: str, items: list[RefusedItem]) -> None:
    with ledger.transaction() as sql:
        sql.executemany(
            "REPLACE INTO refused (stream, name, key, body, reason, is_expired) VALUES (?, ?, ?, ?, ?, ?)",
            [(stream, *structs.astuple(item)) for item in items],
        )
        if stream in SPOOLED:
            excess = (
                f"SELECT id FROM refused WHERE stream {IN_LIST} ORDER BY id DESC LIMIT -1 OFFSET {_MOST_FROM_SPOOL}"
            )
            if dropped := sql.execute(f"DELETE FROM refused WHERE id IN ({excess})", (as_list(SPOOLED),)).rowcount:
                DROPPED_ITEMS.add(ledger, dropped)


def forget_refusals(ledger: Ledger, identities: Iterable[tuple[str, int]]) -> None:
    if ledger.value("SELECT 1 FROM refused LIMIT 1"):
        with ledger.transaction() as sql:
            sql.executemany("DELETE FROM refused WHERE name = ? AND key = ?", identities)


def count_refused(ledger: Ledger, *, is_expired: bool) -> tuple[int, str | None]:
    """Count the refused items, and give the reason for one of them."""
    items = "FROM refused WHERE is_expired = ?"
    return ledger.value(f"SELECT count(*) {items}", is_expired), ledger.value(
        f"SELECT reason {items} LIMIT 1", is_expired
    )


def last_refused_ids(ledger: Ledger) -> dict[str, int]:
    return dict(ledger.rows("SELECT stream, max(id) FROM refused GROUP BY stream"))


def refused_bodies(ledger: Ledger, stream: str, last_id: int, limit: int) -> list[str]:
    """Return the oldest refused items. To be refused again gives an item a later id."""
    query = "SELECT body FROM refused WHERE stream = ? AND id <= ? ORDER BY id LIMIT ?"
    return [body for (body,) in ledger.rows(query, stream, last_id, limit)]
