"""A connection to the ledger. See opening.py to get one."""

import sqlite3
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from functools import cache
from itertools import chain
from pathlib import Path
from types import NoneType
from typing import Any, Generic, Self, TypeVar, cast

import msgspec

from condormeter.errors import CondormeterError
from condormeter.ledger.directory import FILE_NAME, explain_damage, locked, locked_if_free
from condormeter.model.accounts import at_depth
from condormeter.model.facts import Basis, Cause, Outcome, Status
from condormeter.model.runs.reconcile import Policy

IN_LIST = "IN (SELECT value FROM json_each(?))"
"""Takes `as_list(...)`, for any number of values."""
BULK_JOBS = 500
"""Long work writes this many jobs in a transaction, so that the daemon never waits long for its turn."""
_BUSY_SECONDS = 60
_ROWS_AT_ONCE = 100
_STEPS_BETWEEN_CHECKS = 200_000
_WRITERS_LOCK = "writers.lock"

T = TypeVar("T")

# For these types, sqlite3 would search for an adapter at every value, in vain. That takes a microsecond each time.
sqlite3.register_adapter(NoneType, lambda _: None)
sqlite3.register_adapter(bytes, bytearray)
for _words in (Basis, Cause, Outcome, Status):
    sqlite3.register_adapter(_words, str.__str__)


def as_list(values: Iterable[object]) -> str:
    return msgspec.json.encode(list(values)).decode()


@cache
def _places(columns: int, rows: int) -> str:
    return ",".join([f"({','.join('?' * columns)})"] * rows)


class Ledger:
    """Threads take turns at the connection, through `transaction` or `rows`. Only this package uses `sql`."""

    def __init__(self, state_dir: Path, mode: str = "ro", *, is_scratch: bool = False) -> None:
        self.state_dir, self.is_scratch = state_dir, is_scratch
        self._lock = threading.RLock()
        self._writer: int | None = None
        self.has_staged_open_runs = False
        self.staged_victims: set[int] | None = None
        self.policy = Policy()
        """By which a query makes runs of the jobs that are running."""
        self.most_compared_runs: float = 30_000
        """For a verdict on hosts. Beyond so many, a day that has changed counts as the daemon last compared it."""
        self._remembered: tuple[object, dict[Hashable, Any]] = (None, {})
        self.reading_mode = mode if mode.startswith("ro") else "ro"
        self.sql = sqlite3.connect(
            self.uri(mode),
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        self.sql.create_function("at_depth", 2, at_depth, deterministic=True)

    def uri(self, mode: str) -> str:
        return f"{(self.state_dir.absolute() / FILE_NAME).as_uri()}?mode={mode}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.sql.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Begin a write transaction. Inside another, it is part of that one."""
        if self._writer == threading.get_ident():
            yield self.sql
            return
        with locked(self.state_dir / _WRITERS_LOCK, is_shared=True), self._lock:
            self.sql.execute("BEGIN IMMEDIATE")
            self._writer = threading.get_ident()
            try:
                with self.sql:
                    yield self.sql
            finally:
                self._writer = None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep this process's other users of the ledger waiting, for a fraction of a second of busy work.

        The sqlite3 module lets go of the GIL for each value that it reads. Beside a busy thread, that takes twenty
        times the CPU.
        """
        with self._lock:
            yield

    def give_way(self) -> None:
        """Call it between the transactions of long work. SQLite alone would let that work starve other writers."""
        with locked_if_free(self.state_dir / _WRITERS_LOCK, 1):
            pass

    @contextmanager
    def snapshot(self) -> Iterator["Ledger"]:
        """Yield a connection that sees one moment. It neither waits for the writer nor holds it up."""
        with Ledger(self.state_dir, is_scratch=self.is_scratch) as reader:
            reader.sql.execute("BEGIN")
            yield reader

    def limit_time(self, seconds: float) -> None:
        """Make every long statement fail once so many seconds have passed."""
        deadline = time.monotonic() + seconds
        self.sql.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CHECKS)

    def insert(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        """Insert many rows at once, or SQLite would queue for the GIL after each. `statement` has {} for them."""
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = rows[first : first + _ROWS_AT_ONCE]
            # Two shapes of statement, and not one for every count, keep the cache of compiled ones small.
            if len(chunk) == _ROWS_AT_ONCE:
                self.sql.execute(statement.format(_places(len(chunk[0]), len(chunk))), list(chain.from_iterable(chunk)))
            else:
                self.sql.executemany(statement.format(_places(len(chunk[0]), 1)), chunk)

    def insert_wide(self, table: str, names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Insert rows without the columns that are null in all, since a null takes longer to pass than a number."""
        if len(rows) >= _ROWS_AT_ONCE:
            columns = dict(zip(names, zip(*rows, strict=True), strict=True))
            names = [
                name for name, column in columns.items() if column[0] is not None or column.count(None) < len(column)
            ]
            rows = list(zip(*map(columns.__getitem__, names), strict=True))
        listed = ", ".join(f'"{name}"' for name in names)
        self.insert(f"INSERT INTO {table} ({listed}) VALUES {{}}", rows)

    def rows(self, query: str, *parameters: object) -> list[Any]:
        with self._lock, closing(self.sql.execute(query, parameters)) as cursor:
            return cursor.fetchall()

    def value(self, query: str, *parameters: object) -> Any:
        return next((row[0] for row in self.rows(query, *parameters)), None)

    def remembered(self, key: Hashable, work: Callable[[], T]) -> T:
        """Return what `work` gave before under that key, unless a run has changed or a poll has come since."""
        mark = self.last_id("runs"), self.value("SELECT total(queue_time) FROM schedds")
        if self._remembered[0] != mark:
            self._remembered = mark, {}
        known = self._remembered[1]
        if key not in known:
            known[key] = work()
        return cast(T, known[key])

    def last_id(self, table: str) -> int:
        """Return the highest id that the table has ever given out."""
        return self.value("SELECT seq FROM sqlite_sequence WHERE name = ?", table) or 0

    def run_script(self, script: str) -> None:
        """Run several statements as part of the present transaction, which `executescript` would end."""
        statement = ""
        for part in script.split(";"):
            if sqlite3.complete_statement(statement := f"{statement}{part};"):
                self.sql.execute(statement)
                statement = ""

    def check_integrity(self) -> None:
        if (verdict := self.value("PRAGMA quick_check(1)")) != "ok":
            raise CondormeterError(explain_damage(verdict))


class StateColumn(Generic[T]):
    """A column of a table whose rows go by a `name`. In a table of one row, that name is empty."""

    def __init__(self, table: str, column: str, kind: type[T], default: T) -> None:
        self.table, self.column, self.kind, self.default = table, column, kind, default
        self._is_json = kind not in (int, float, str)

    def get(self, ledger: Ledger, name: str = "") -> T:
        return self._decoded(ledger.value(f"SELECT {self.column} FROM {self.table} WHERE name = ?", name))

    def by_name(self, ledger: Ledger) -> dict[str, T]:
        """Return the value of each row that has one."""
        rows = ledger.rows(f"SELECT name, {self.column} FROM {self.table} WHERE {self.column} NOTNULL ORDER BY name")
        return {name: self._decoded(stored) for name, stored in rows}

    def put(self, ledger: Ledger, value: T, name: str = "") -> None:
        with ledger.transaction() as sql:
            sql.execute(
                f"INSERT INTO {self.table} (name, {self.column}) VALUES (?1, ?2) "
                f"ON CONFLICT (name) DO UPDATE SET {self.column} = ?2",
                (name, msgspec.json.encode(value).decode() if self._is_json else value),
            )

    def add(self: "StateColumn[int]", ledger: Ledger, amount: int) -> int:
        """Add to a counter, and return its new value."""
        with ledger.transaction():
            self.put(ledger, count := self.get(ledger) + amount)
        return count

    def _decoded(self, stored: Any) -> T:
        if stored is None:
            return copy(self.default)
        return msgspec.json.decode(stored, type=self.kind) if self._is_json else cast(T, stored)
