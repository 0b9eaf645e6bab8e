"""A connection to the ledger, and the small pieces of state that it keeps. See opening.py to get one."""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from types import NoneType
from typing import Any, Self, TypeVar

import msgspec

from condormeter.errors import CondormeterError
from condormeter.ledger.errors import FILE_NAME, explain_damage
from condormeter.ledger.locks import locked, locked_if_free
from condormeter.model.facts import Basis, Cause, Outcome, Status
from condormeter.model.groups import at_depth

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

    def __init__(self, state_dir: Path, mode: str = "ro", *, keeps_sums: bool = True) -> None:
        self.state_dir, self.keeps_sums = state_dir, keeps_sums
        self._lock = threading.RLock()
        self._writer: int | None = None
        self.has_staged_open_runs = False
        uri = f"{(state_dir.absolute() / FILE_NAME).as_uri()}?mode="
        self.read_only_uri = uri + (mode if mode.startswith("ro") else "ro")
        self.sql = sqlite3.connect(
            uri + mode,
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        self.sql.create_function("at_depth", 2, at_depth, deterministic=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.sql.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Inside another transaction, it is part of that one."""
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
        """Keeps this process's other users of the ledger waiting, for a fraction of a second of busy work.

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
        """A connection of its own that sees one moment. It neither waits for the writer nor holds it up."""
        with Ledger(self.state_dir, keeps_sums=self.keeps_sums) as reader:
            reader.sql.execute("BEGIN")
            yield reader

    def limit_time(self, seconds: float) -> None:
        """Afterwards every long statement fails."""
        deadline = time.monotonic() + seconds
        self.sql.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CHECKS)

    def insert(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        """`statement` has {} for its values. One row at a time, SQLite would queue for the GIL after each."""
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = rows[first : first + _ROWS_AT_ONCE]
            # Two shapes of statement, and not one for every count, keep the cache of compiled ones small.
            if len(chunk) == _ROWS_AT_ONCE:
                self.sql.execute(statement.format(_places(len(chunk[0]), len(chunk))), list(chain.from_iterable(chunk)))
            else:
                self.sql.executemany(statement.format(_places(len(chunk[0]), 1)), chunk)

    def insert_wide(self, table: str, names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Most facts are unknown for all of a batch's rows, and to pass SQLite a null takes longer than a number."""
        if len(rows) >= _ROWS_AT_ONCE:
            columns = dict(zip(names, zip(*rows, strict=True), strict=True))
            names = [name for name, each in columns.items() if each[0] is not None or each.count(None) < len(each)]
            rows = list(zip(*map(columns.__getitem__, names), strict=True))
        listed = ", ".join(f'"{name}"' for name in names)
        self.insert(f"INSERT INTO {table} ({listed}) VALUES {{}}", rows)

    def rows(self, query: str, *parameters: object) -> list[Any]:
        with self._lock, closing(self.sql.execute(query, parameters)) as cursor:
            return cursor.fetchall()

    def value(self, query: str, *parameters: object) -> Any:
        return next((row[0] for row in self.rows(query, *parameters)), None)

    def last_id(self, table: str) -> int:
        """The highest id that the table has ever given out."""
        return self.value("SELECT seq FROM sqlite_sequence WHERE name = ?", table) or 0

    def get(self, key: str, kind: type[T], default: T) -> T:
        stored = self.value("SELECT value FROM state WHERE key = ?", key)
        return default if stored is None else msgspec.json.decode(stored, type=kind)

    def put(self, key: str, value: object) -> None:
        with self.transaction() as sql:
            sql.execute("REPLACE INTO state VALUES (?, ?)", (key, msgspec.json.encode(value).decode()))

    def add(self, counter: str, amount: int) -> int:
        with self.transaction():
            self.put(counter, count := self.get(counter, int, 0) + amount)
        return count

    def check_integrity(self) -> None:
        if (verdict := self.value("PRAGMA quick_check(1)")) != "ok":
            raise CondormeterError(explain_damage(verdict))
