"""Open a ledger: to write, to read, or for one command's own use. A writer notices one that is new or restored."""

import ctypes
import os
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from condormeter import __version__
from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger, StateColumn
from condormeter.ledger.directory import FILE_NAME, locked, make_state_dir, running_daemon
from condormeter.ledger.rollups.reading import has_rollups
from condormeter.ledger.rollups.refreshing import make_empty_rollups
from condormeter.ledger.upgrade import UpgradeProgress, is_current, upgrade
from condormeter.model.units import NS_PER_SECOND

_UPGRADE_LOCK = "upgrade.lock"
_BIRTH_FILE, _OFFERS_FILE = f"{FILE_NAME}-birth", f"{FILE_NAME}-offers"
_BIRTH = StateColumn("ledger_state", "birth", tuple[int, int], (0, 0))
_OFFERS = StateColumn("ledger_state", "offers", int, 0)
UNBROKEN_SINCE = StateColumn("ledger_state", "unbroken_since_time", float, 0.0)
"""Whatever was sent about later times came from this ledger, which still has it."""
# Python has no call for statx(2).
_STATX_BYTES, _STATX_BIRTH_TIME, _BIRTH_TIME_OFFSET, _CURRENT_DIRECTORY = 256, 0x800, 80, -100


@contextmanager
def open_ledger(state_dir: Path, on_progress: UpgradeProgress = lambda *_: None) -> Iterator[Ledger]:
    """Make the ledger if there is none, and upgrades it if it is older."""
    make_state_dir(state_dir)
    with Ledger(state_dir, "rwc") as ledger:
        with locked(state_dir / _UPGRADE_LOCK):
            if not (is_ready := is_current(ledger)):
                _refuse_beside_older_daemon(state_dir)
            # `VACUUM INTO` makes a backup without a write-ahead log.
            is_new_or_copy = ledger.value("PRAGMA journal_mode") != "wal"
            # FULL, because an output must not get a record from a transaction that a power cut can undo.
            ledger.sql.executescript("""
                PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864;
                PRAGMA wal_autocheckpoint = 8000; PRAGMA cache_size = -16000; PRAGMA temp_store = MEMORY;
            """)
            if not is_ready:
                upgrade(ledger, on_progress)
            if not has_rollups(ledger):
                make_empty_rollups(ledger)
            check_continuity(ledger, is_new_or_copy=is_new_or_copy)
        yield ledger


def _refuse_beside_older_daemon(state_dir: Path) -> None:
    if (daemon := running_daemon(state_dir)) and daemon.version != __version__:
        raise CondormeterError(
            f"the ledger needs an upgrade, but a daemon of condormeter {daemon.version} is using it. Restart the daemon"
        )


@contextmanager
def scratch_ledger(copy_of: Ledger | None = None) -> Iterator[Ledger]:
    """Make a ledger that is gone afterwards. It has no rollups, which would cost more than the scan that they save."""
    with (
        tempfile.TemporaryDirectory(prefix="condormeter-") as directory,
        Ledger(Path(directory), "rwc", is_scratch=True) as ledger,
    ):
        if copy_of is not None:
            copy_of.sql.backup(ledger.sql)
        ledger.sql.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA cache_size = -16000;")
        upgrade(ledger, lambda *_: None)
        yield ledger


def require_ledger(state_dir: Path) -> None:
    if not (state_dir / FILE_NAME).exists():
        raise CondormeterError(
            f"there is no ledger in {state_dir}. Give --state-dir, ask the pool itself with --pool (for `job`, and the "
            "reports running, waiting, jobs, runs and efficiency), read HTCondor's files with --from, or start a "
            "ledger with `condormeter run` or `condormeter import`"
        )


@contextmanager
def read_ledger(state_dir: Path, warn: Callable[[str], None] = lambda _: None) -> Iterator[Ledger]:
    """Yield one moment of the ledger, while a daemon may write on. It changes nothing."""
    with read_as_it_is(state_dir) as ledger:
        if is_current(ledger):
            yield ledger
            return
        warn("The ledger has an older format, so a copy is upgraded for this report. See `condormeter upgrade`.")
        with scratch_ledger(ledger) as copy:
            yield copy


@contextmanager
def read_as_it_is(state_dir: Path) -> Iterator[Ledger]:
    require_ledger(state_dir)
    path = state_dir / FILE_NAME
    changed_ns = path.stat().st_mtime_ns
    # SQLite's readers must make the write-ahead log if no writer has, unless they promise that nothing will change.
    is_unguarded = not os.access(state_dir, os.W_OK) and not Path(f"{path}-wal").exists()
    with Ledger(state_dir, "ro&immutable=1" if is_unguarded else "ro") as ledger:
        ledger.sql.execute("BEGIN")
        try:
            yield ledger
        finally:
            if is_unguarded and path.stat().st_mtime_ns != changed_ns:
                raise CondormeterError("a writer started while the ledger was being read; run this command again")


def check_continuity(ledger: Ledger, *, is_new_or_copy: bool) -> None:
    birth_file, offers_file = ledger.state_dir / _BIRTH_FILE, ledger.state_dir / _OFFERS_FILE
    if not birth_file.exists():
        birth_file.touch()
    birth, known_birth = _birth_of(birth_file), _BIRTH.get(ledger)
    is_set_back = is_new_or_copy or _is_behind(ledger, offers_file)
    if is_set_back or known_birth != birth:
        with ledger.transaction():
            # Format 1 has no birth on record, and format 2 has the time of the file's last change.
            if is_set_back or known_birth not in ((0, 0), (birth[0], birth_file.stat().st_ctime_ns)):
                UNBROKEN_SINCE.put(ledger, time.time())
            _BIRTH.put(ledger, birth)
        offers_file.unlink(missing_ok=True)


def _is_behind(ledger: Ledger, offers_file: Path) -> bool:
    try:
        with offers_file.open() as file:
            offers, *birth = map(int, file.read().split())
            return offers > _OFFERS.get(ledger) or tuple(birth) not in ((), _birth_of(file.fileno()))
    except (FileNotFoundError, ValueError):
        return False


def _birth_of(file: Path | int) -> tuple[int, int]:
    """Return a file's inode and when that was made, as a new file can get an old one's. chmod changes neither."""
    path = f"/proc/self/fd/{file}" if isinstance(file, int) else file
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    ctypes.CDLL(None).statx(_CURRENT_DIRECTORY, os.fsencode(path), 0, _STATX_BIRTH_TIME, answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BIRTH_TIME_OFFSET)  # Zero where none is kept.
    return Path(path).stat().st_ino, seconds * NS_PER_SECOND + nanoseconds


@contextmanager
def offering(ledger: Ledger) -> Iterator[None]:
    """Begin a transaction whose rows go to an output next."""
    with ledger.transaction():
        offers = _OFFERS.add(ledger, 1)
        yield
    draft = ledger.state_dir / f"{_OFFERS_FILE}.{threading.get_native_id()}"
    draft.touch()
    draft.write_text(" ".join(map(str, (offers, *_birth_of(draft)))))
    draft.rename(ledger.state_dir / _OFFERS_FILE)
