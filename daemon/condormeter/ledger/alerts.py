"""The state of alerts, silences, the notifications that await their service, and the digests that have gone out."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct, structs

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.model.alerts import Alert, Silence

_ALERT_COLUMNS, _SILENCE_COLUMNS = Alert.__struct_fields__, ", ".join(Silence.__struct_fields__)
_MOST_WAITING = 100_000


def load_alerts(ledger: Ledger) -> list[Alert]:
    rows = ledger.rows(f"SELECT {', '.join(_ALERT_COLUMNS)} FROM alerts ORDER BY rowid")
    values = ([msgspec.json.decode(value) if isinstance(value, str) else value for value in row] for row in rows)
    return [msgspec.convert(dict(zip(_ALERT_COLUMNS, own, strict=True)), Alert, strict=False) for own in values]


def save_alerts(ledger: Ledger, alerts: list[Alert]) -> None:
    rows = [
        [
            value if isinstance(value, int | None) else msgspec.json.encode(value).decode()
            for value in structs.astuple(alert)
        ]
        for alert in alerts
    ]
    with ledger.transaction() as sql:
        sql.execute("DELETE FROM alerts")
        ledger.insert(f"INSERT INTO alerts ({', '.join(_ALERT_COLUMNS)}) VALUES {{}}", rows)


def active_silences(ledger: Ledger, now: float) -> list[Silence]:
    return [Silence(*row) for row in ledger.rows(f"SELECT {_SILENCE_COLUMNS} FROM silences WHERE until_time > ?", now)]


def add_silence(ledger: Ledger, silence: Silence) -> None:
    """Store a silence, and give it its id."""
    with ledger.transaction() as sql:
        sql.execute("DELETE FROM silences WHERE until_time <= ?", (silence.since_time,))
        silence.id = ledger.last_id("silences") + 1
        ledger.insert(f"INSERT INTO silences ({_SILENCE_COLUMNS}) VALUES {{}}", [structs.astuple(silence)])


def lift_silence(ledger: Ledger, silence_id: int, now: float) -> bool:
    """End a silence. Return whether there was one with this id."""
    with ledger.transaction() as sql:
        return bool(
            sql.execute("DELETE FROM silences WHERE id = ? AND until_time > ?", (min(silence_id, 2**62), now)).rowcount
        )


class Message(Struct):
    route: str
    recipient: str | None
    """For mail."""
    title: str
    body: str
    is_firing: bool
    created_time: int
    id: int | None = None
    tries: int = 0
    due_time: int = 0
    """A message that a working service has refused is put off until then."""
    error: str | None = None


_COLUMNS = ", ".join(Message.__struct_fields__)


def add_messages(ledger: Ledger, messages: list[Message]) -> int:
    """Return how many of the oldest had to make room."""
    with ledger.transaction() as sql:
        ledger.insert(f"INSERT INTO messages ({_COLUMNS}) VALUES {{}}", list(map(structs.astuple, messages)))
        return sql.execute(
            "DELETE FROM messages WHERE id <= (SELECT max(id) FROM messages) - ?", [_MOST_WAITING]
        ).rowcount


def next_message(ledger: Ledger, route: str, now: float, *, other_than: Message | None = None) -> Message | None:
    """Return the oldest that is due. With `other_than`, the one of the others that has been tried least."""
    order = "tries, id" if other_than else "id"
    query = (
        f"SELECT {_COLUMNS} FROM messages WHERE route = ? AND due_time <= ? AND id IS NOT ? ORDER BY {order} LIMIT 1"
    )
    return next((Message(*row) for row in ledger.rows(query, route, now, other_than and other_than.id)), None)


def update_message(ledger: Ledger, message: Message) -> None:
    with ledger.transaction() as sql:
        changes = message.tries, message.due_time, message.error, message.id
        sql.execute("UPDATE messages SET tries = ?, due_time = ?, error = ? WHERE id = ?", changes)


def remove_message(ledger: Ledger, message: Message) -> None:
    with ledger.transaction() as sql:
        sql.execute("DELETE FROM messages WHERE id = ?", (message.id,))


def forget_other_routes(ledger: Ledger, routes: Iterable[str], before_time: float) -> None:
    """Drop old messages for other routes. One that was misspelt only for a while still gets its own."""
    with ledger.transaction() as sql:
        sql.execute(
            f"DELETE FROM messages WHERE route NOT {IN_LIST} AND created_time < ?", (as_list(routes), before_time)
        )


def failed_messages(ledger: Ledger) -> list[Message]:
    return [Message(*row) for row in ledger.rows(f"SELECT {_COLUMNS} FROM messages WHERE error NOTNULL ORDER BY id")]


def count_messages(ledger: Ledger) -> int:
    return int(ledger.value("SELECT count(*) FROM messages"))


def digests_of_period(ledger: Ledger, since_time: int, until_time: int) -> dict[str, bool]:
    """Return, by reader, whether the mail was confirmed. `--since 7d` moves, so near periods count too."""
    query = "SELECT reader, max(is_confirmed) FROM digests WHERE max(abs(since_time - ?), abs(until_time - ?)) <= ?"
    return dict(ledger.rows(f"{query} GROUP BY reader", since_time, until_time, (until_time - since_time) / 4))


def note_digest(ledger: Ledger, since_time: int, until_time: int, reader: str, *, is_confirmed: bool | None) -> None:
    """Note that a digest is being sent, or has been. None takes the note back."""
    with ledger.transaction() as sql:
        key = since_time, until_time, reader
        sql.execute("DELETE FROM digests WHERE since_time = ? AND until_time = ? AND reader = ?", key)
        if is_confirmed is not None:
            sql.execute("INSERT INTO digests VALUES (?, ?, ?, ?)", (*key, is_confirmed))
