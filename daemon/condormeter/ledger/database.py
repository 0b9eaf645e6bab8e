"""Open the ledger, and keep small pieces of state in it."""

import fcntl
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from condormeter.errors import CondormeterError
from condormeter.ledger.migrations import MIGRATIONS

FILE_NAME = "ledger.sqlite3"
IN_LIST = "IN (SELECT value FROM json_each(?))"
"""Takes `as_list(...)`, for any number of values."""
_APPLICATION_ID = 0x434D5452
_BUSY_SECONDS = 60
_ROWS_AT_ONCE = 100

T = TypeVar("T")


def as_list(values: Iterable[object]) -> str:
    return msgspec.json.encode(list(values)).decode()


@cache
def _places(columns: int, rows: int) -> str:
    return ",".join([f"({','.join('?' * columns)})"] * rows)


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def explain(error: sqlite3.Error, *, is_damaged: bool = False) -> str:
    if is_damaged or is_damage(error):
        return (
            f"the ledger is damaged ({error}) and was left as it is. Restore a backup, or move {FILE_NAME}* out of "
            "the state directory to start again from HTCondor's history"
        )
    return f"the ledger cannot be used: {error}. Check the state directory's free space and permissions"


class Ledger:
    """One connection. Threads take turns at it, through `transaction` or `rows`."""

    def __init__(self, state_dir: Path, *, read_only: bool = False, durable: bool = True) -> None:
        self.state_dir = state_dir
        path = state_dir.absolute() / FILE_NAME
        if not read_only:
            state_dir.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            raise CondormeterError(
                f"there is no ledger in {state_dir}. Give --state-dir, read HTCondor's files with --from, "
                "or start one with `condormeter run` or `condormeter import`"
            )
        self._lock = threading.RLock()
        self.sql = sqlite3.connect(
            f"{path.as_uri()}?mode={'ro' if read_only else 'rwc'}",
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            version = self._check_format(path)
            if not read_only:
                self._prepare(version, durable)
            elif version < len(MIGRATIONS):
                raise CondormeterError(f"{path} has an older format; `condormeter run --once` upgrades it")
        except BaseException:
            self.sql.close()
            raise

    def _check_format(self, path: Path) -> int:
        version = int(self.value("PRAGMA user_version"))
        is_empty = not self.value("SELECT count(*) FROM sqlite_master")
        if not is_empty and self.value("PRAGMA application_id") != _APPLICATION_ID:
            raise CondormeterError(f"{path} is not a condormeter ledger, and was left as it is")
        if version > len(MIGRATIONS):
            raise CondormeterError(
                f"{path} has format {version}, from a newer release; this one reads up to {len(MIGRATIONS)}. "
                "Upgrade condormeter. The ledger was left as it is"
            )
        return version

    def _prepare(self, version: int, durable: bool) -> None:
        # FULL, because a point must not reach InfluxDB from a transaction that a power cut can undo.
        self.sql.executescript(f"""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = {"FULL" if durable else "OFF"};
            PRAGMA journal_size_limit = 67108864; PRAGMA wal_autocheckpoint = 8000; PRAGMA cache_size = -16000;
        """)
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self.sql.executescript(f"""
                BEGIN IMMEDIATE; {script};
                PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {number}; COMMIT;
            """)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.sql.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Inside another transaction, it is part of that one."""
        with self._lock:
            if self.sql.in_transaction:
                yield self.sql
                return
            self.sql.execute("BEGIN IMMEDIATE")
            with self.sql:
                yield self.sql

    @contextmanager
    def snapshot(self) -> Iterator["Ledger"]:
        """A connection of its own that sees one moment, for long reads that must not hold up the writer."""
        with Ledger(self.state_dir, read_only=True) as reader:
            reader.sql.execute("BEGIN")
            yield reader

    def insert(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        """`statement` has {} for its values. One row at a time, SQLite would queue for the GIL after each."""
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = rows[first : first + _ROWS_AT_ONCE]
            # Two shapes of statement, and not one for every count, keep the cache of compiled ones small.
            if len(chunk) == _ROWS_AT_ONCE:
                self.sql.execute(statement.format(_places(len(chunk[0]), len(chunk))), list(chain.from_iterable(chunk)))
            else:
                self.sql.executemany(statement.format(_places(len(chunk[0]), 1)), chunk)

    def rows(self, query: str, *parameters: object) -> list[Any]:
        with self._lock, closing(self.sql.execute(query, parameters)) as cursor:
            return cursor.fetchall()

    def value(self, query: str, *parameters: object) -> Any:
        return next((row[0] for row in self.rows(query, *parameters)), None)

    def get(self, key: str, kind: type[T], default: T) -> T:
        stored = self.value("SELECT value FROM state WHERE key = ?", key)
        return default if stored is None else msgspec.json.decode(stored, type=kind)

    def put(self, key: str, value: object) -> None:
        with self.transaction() as sql:
            sql.execute("REPLACE INTO state VALUES (?, ?)", (key, msgspec.json.encode(value).decode()))

    def add(self, counter: str, amount: int) -> None:
        with self.transaction():
            self.put(counter, self.get(counter, int, 0) + amount)


@contextmanager
def sole_sender(state_dir: Path) -> Iterator[bool]:
    """Whether this process may poll into the ledger and deliver from it. The kernel frees the lock on any death."""
    state_dir.mkdir(parents=True, exist_ok=True)
    with (state_dir / "daemon.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
        else:
            is_ours = True
        yield is_ours
