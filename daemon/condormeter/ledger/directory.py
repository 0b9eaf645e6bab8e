"""The state directory: locks between the processes that share it, and SQLite's errors in words that name the cause."""

import fcntl
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from condormeter import __version__
from condormeter.errors import CondormeterError
from condormeter.model.units import MIB

_DAEMON_LOCK = "daemon.lock"
_RETRY_SECONDS = 0.002
FILE_NAME = "ledger.sqlite3"
_FULL_BYTES = 16 * MIB
NEEDS_LOCAL_DISK = (
    "The ledger needs a local disk: locks do not work for it on NFS or another network file system. Move state_dir"
)
_ABOUT_LOCKS = (
    "SQLITE_IOERR_LOCK",
    "SQLITE_IOERR_RDLOCK",
    "SQLITE_IOERR_UNLOCK",
    "SQLITE_IOERR_SHMLOCK",
    "SQLITE_PROTOCOL",
)


class RunningDaemon(Struct):
    """What a daemon says about itself in its lock file. That of 1.0.0 says nothing."""

    version: str = "1.0.0"
    outputs: list[str] = []


@contextmanager
def _lock_file(path: Path) -> Iterator[int]:
    # Reading is enough to lock a file, so one that root has left behind shuts nobody out.
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, *, is_shared: bool = False) -> Iterator[None]:
    with _lock_file(path) as descriptor:
        _flock(descriptor, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)
        yield


@contextmanager
def locked_if_free(path: Path, patience_seconds: float) -> Iterator[bool]:
    deadline = time.monotonic() + patience_seconds
    with _lock_file(path) as descriptor:
        while not (is_ours := _try(descriptor, fcntl.LOCK_EX)) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        yield is_ours


def _flock(descriptor: int, mode: int) -> None:
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        raise
    except OSError as error:
        raise CondormeterError(
            f"cannot take a lock in the state directory: {error.strerror}. {NEEDS_LOCAL_DISK}"
        ) from None


def _try(descriptor: int, mode: int) -> bool:
    try:
        _flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def make_state_dir(state_dir: Path) -> None:
    """Make the directory for its user and group alone. Whoever may enter it can read all jobs."""
    state_dir.mkdir(0o750, parents=True, exist_ok=True)


@contextmanager
def sole_daemon(state_dir: Path, outputs: list[str]) -> Iterator[None]:
    make_state_dir(state_dir)
    path = state_dir / _DAEMON_LOCK
    # Other commands hold the lock for a moment, to see whether a daemon runs.
    with locked_if_free(path, 0.5) as is_ours:
        if not is_ours:
            raise CondormeterError(f"another condormeter is using {state_dir}; stop it, or give --state-dir")
        path.write_bytes(msgspec.json.encode(RunningDaemon(__version__, outputs)))
        yield


def running_daemon(state_dir: Path) -> RunningDaemon | None:
    if not (path := state_dir / _DAEMON_LOCK).exists():
        return None
    with _lock_file(path) as descriptor:
        if _try(descriptor, fcntl.LOCK_SH):
            return None
        return msgspec.json.decode(path.read_bytes() or b"{}", type=RunningDaemon)


def is_damage(error: BaseException) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def is_time_out(error: BaseException) -> bool:
    return _code(error) == sqlite3.SQLITE_INTERRUPT


def explain_damage(detail: object) -> str:
    return (
        f"the ledger is damaged ({detail}) and was left as it is. Restore a backup, or move {FILE_NAME}* out of "
        "the state directory to start again from HTCondor's history"
    )


def explain(error: sqlite3.Error, state_dir: Path | None) -> str:
    if is_damage(error):
        return explain_damage(error)
    if getattr(error, "sqlite_errorname", "") in _ABOUT_LOCKS or (state_dir and _is_on_nfs(state_dir)):
        return f"the ledger cannot be used: {error}. {NEEDS_LOCAL_DISK}"
    return f"the ledger cannot be used: {error}. {_fix(_code(error), state_dir)}"


def _is_on_nfs(directory: Path) -> bool:
    import psutil

    mounts = [
        partition
        for partition in psutil.disk_partitions(all=True)
        if directory.resolve().is_relative_to(partition.mountpoint)
    ]
    return bool(mounts) and max(mounts, key=lambda sdiskpart: len(sdiskpart.mountpoint)).fstype.startswith("nfs")


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _fix(code: int, state_dir: Path | None) -> str:
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return "Another program keeps it locked"
    about_files = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
    if code not in about_files:
        return f"This is a fault of condormeter, on SQLite {sqlite3.sqlite_version}; please report it"
    if state_dir is not None and os.access(state_dir, os.X_OK):
        if shutil.disk_usage(state_dir).free < _FULL_BYTES:
            return f"The disk of {state_dir} is full: free some space"
        paths = (state_dir, *state_dir.glob(f"{FILE_NAME}*"))
        for mode, action in ((os.R_OK, "read"), (os.W_OK, "write to")):
            if closed := next((path for path in paths if not os.access(path, mode)), None):
                return f"This user has no permission to {action} {closed}"
    if code == sqlite3.SQLITE_FULL:
        return "Free some space in the state directory, or in the one for temporary files"
    return "The system's log may have the reason"
