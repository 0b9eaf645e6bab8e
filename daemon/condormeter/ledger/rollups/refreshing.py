"""Keep the rollups near the records. A write only marks days; a refresh does the work, with the readers' own SQL."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from condormeter.ledger.database import Ledger
from condormeter.ledger.directory import locked
from condormeter.ledger.rollups.hosts import compare_day
from condormeter.ledger.rollups.marking import mark_stale_hosts, touched_days
from condormeter.ledger.rollups.reading import (
    PRESENT_CHECKSUM,
    ROLLED_UP_IDS,
    ROLLUPS_CHECKSUM,
    Query,
    any_rows,
    from_records,
    rows_of_stretches,
    sources_of,
    stage_pieces,
    stale_days,
)
from condormeter.ledger.rollups.subjects import HOST_TABLE, SUBJECTS, RecordSource, Rollup, RollupSubject
from condormeter.model.periods import Level

Progress = Callable[[str, int, int], None]
_ROWS_AT_ONCE = 10_000
_SETTLING_SECONDS, _MOST_SETTLING_ROWS = 600, 20_000
"""Better evidence mostly comes within minutes. A record that it replaces before it is rolled up makes no day stale."""
_LOCK = "rollups.lock"
_ROLLUPS = [(subject, rollup) for subject in SUBJECTS for rollup in subject.rollups]


def make_empty_rollups(ledger: Ledger) -> None:
    """Drop whatever rollups there are. Until a refresh has filled the new ones, readers add up the records."""
    with locked(ledger.state_dir / _LOCK), ledger.transaction() as sql:
        for (name,) in ledger.rows(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND sql LIKE '%(level, first_time,%'"
        ):
            sql.execute(f"DROP TABLE {name}")
        for _, rollup in _ROLLUPS:
            keys = _key_columns(rollup)
            sql.execute(
                f"CREATE TABLE {rollup.name} ({keys}, {', '.join(rollup.measures)}, PRIMARY KEY ({keys})) WITHOUT ROWID"
            )
        sql.execute(HOST_TABLE)
        sql.execute("DELETE FROM stale_days")
        mark_stale_hosts(ledger, "true")
        for column in ROLLED_UP_IDS.values():
            column.put(ledger, 0)
        ROLLUPS_CHECKSUM.put(ledger, PRESENT_CHECKSUM)


def refresh_rollups(ledger: Ledger, on_progress: Progress = lambda *_: None, *, leaves_newest: bool = False) -> None:
    """Add the new records to the rollups, and work out stale days again. No writer waits long for it."""
    if ledger.is_scratch:
        return
    with locked(ledger.state_dir / _LOCK), _own_connection(ledger) as own, _own_connection(ledger) as other:
        # Hosts are compared in Python, so SQLite can add up the records meanwhile.
        with ThreadPoolExecutor(1) as thread:
            comparing = thread.submit(_refresh_days, other, "hosts", compare_day, on_progress)
            _add_new_records(own, on_progress, leaves_newest=leaves_newest)
            _refresh_days(own, "rollups", _add_up_day, on_progress)
        comparing.result()


def add_to_rollups(ledger: Ledger) -> None:
    """Add new records, and no more. Long work calls it in a thread, to leave less for the refresh at its end."""
    if not ledger.is_scratch:
        with locked(ledger.state_dir / _LOCK), _own_connection(ledger) as own:
            _add_new_records(own, lambda *_: None, leaves_newest=False)


def _add_new_records(ledger: Ledger, on_progress: Progress, *, leaves_newest: bool) -> None:
    for table, column in ROLLED_UP_IDS.items():
        last_id = _last_settled_id(ledger, table) if leaves_newest else ledger.last_id(table)
        while (done_id := column.get(ledger)) < last_id:
            _add_records(ledger, table, done_id, min(last_id, done_id + _ROWS_AT_ONCE))
            on_progress(f"adding up {table}", column.get(ledger), last_id)


def _own_connection(ledger: Ledger) -> Ledger:
    own = Ledger(ledger.state_dir, "rw")
    # A power cut may undo such a transaction without harm, so none waits for the disk.
    own.sql.executescript("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000; PRAGMA temp.cache_size = -16000")
    return own


def _last_settled_id(ledger: Ledger, table: str) -> int:
    last_id = ledger.last_id(table)
    first_new = f"SELECT min(id) FROM {table} WHERE id > ? AND recorded_time > ?"
    return int(
        (ledger.value(first_new, last_id - _MOST_SETTLING_ROWS, time.time() - _SETTLING_SECONDS) or last_id + 1) - 1
    )


def _add_records(ledger: Ledger, table: str, after_id: int, last_id: int) -> None:
    are_new = f"id > {after_id} AND id <= {last_id}"
    count = f"SELECT count(*) FROM {table} WHERE {are_new} AND NOT superseded"
    records = ledger.value(count)
    touched = {day for (day,) in ledger.rows(f"{touched_days(table, are_new)} SELECT DISTINCT day FROM days")}
    day_times = sorted(touched.difference(stale_days(ledger, "rollups")))  # Those will be worked out whole.
    _stage_totals(ledger, table, day_times, lambda source: any_rows(source, f"{table} NOT INDEXED", are_new))
    with ledger.transaction():
        if ledger.value(count) == records:  # Otherwise a writer has replaced one meanwhile.
            _add_staged(ledger, table)
            ROLLED_UP_IDS[table].put(ledger, last_id)
    ledger.give_way()


def _refresh_days(
    ledger: Ledger, cache: str, work_out: Callable[[Ledger, int], Callable[[], None]], on_progress: Progress
) -> None:
    """Refresh stale days. `work_out` holds up no writer, and returns a function that stores its result."""
    mark, day_times = "FROM stale_days WHERE cache = ? AND first_time = ?", stale_days(ledger, cache)
    for done, day_time in enumerate(day_times, 1):
        changes = ledger.value(f"SELECT changes {mark}", cache, day_time)
        store = work_out(ledger, day_time)
        ledger.give_way()
        with ledger.transaction() as sql:
            # If the day has changed meanwhile, it stays stale.
            sql.execute(f"DELETE {mark} AND changes = ?", (cache, day_time, changes))
            store()
        on_progress(f"refreshing {cache}", done, len(day_times))


def _add_up_day(ledger: Ledger, day_time: int) -> Callable[[], None]:
    for table, column in ROLLED_UP_IDS.items():
        _stage_totals(ledger, table, [day_time], partial(_rolled_up_rows, column.get(ledger)))

    def store() -> None:
        day = f"first_time >= {day_time} AND first_time < {day_time + Level.DAY}"
        month = f"first_time >= {Level.MONTH.floor(day_time)} AND first_time < {Level.MONTH.ceiling(day_time + 1)}"
        for _, rollup in _ROLLUPS:
            levels = ", ".join(str(level.value) for level in rollup.levels[:-1])
            ledger.sql.execute(f"DELETE FROM {rollup.name} WHERE level IN ({levels}) AND {day}")
        for table in ROLLED_UP_IDS:
            _add_staged(ledger, table)
        for subject, rollup in _ROLLUPS:
            ledger.sql.execute(f"DELETE FROM {rollup.name} WHERE level = {Level.MONTH} AND {month}")
            finer = f"(SELECT * FROM {rollup.name} WHERE level = {rollup.levels[-2]} AND {month})"
            _add(ledger, subject, rollup, Level.MONTH, finer)

    return store


def _rolled_up_rows(last_id: int, source: RecordSource) -> str:
    return f"{rows_of_stretches(source)} AND +id <= {last_id}"


def _stage_totals(ledger: Ledger, table: str, day_times: list[int], rows_of: Callable[[RecordSource], str]) -> None:
    """Put what some of a table's records add to those days into temporary tables, by the finest periods."""
    for subject, rollup in _rollups_of(table):
        if not (served := [own for own in subject.rollups if subject.widest_like(own).name == rollup.name]):
            continue
        step = min(own.levels[0] for own in served).value
        starts = (first for day in day_times for first in range(day, day + Level.DAY, step))
        stage_pieces(ledger, [(first, 0, first, first + step) for first in starts])
        columns = ", ".join(["first_time", *(f'"{key}"' for key in rollup.keys), *rollup.measures])
        ledger.sql.execute(f"CREATE TEMP TABLE IF NOT EXISTS new_{table}_{rollup.name} ({columns})")
        ledger.sql.execute(f"DELETE FROM new_{table}_{rollup.name}")
        for source in sources_of(subject, rollup.measures, table):
            totals = from_records(source, Query(groups=rollup.keys, measures=rollup.measures), rows_of(source))
            ledger.sql.execute(f"INSERT INTO new_{table}_{rollup.name} {totals}")


def _add_staged(ledger: Ledger, table: str) -> None:
    for subject, rollup in _rollups_of(table):
        for level in rollup.levels:
            _add(ledger, subject, rollup, level, f"new_{table}_{subject.widest_like(rollup).name}")


def _rollups_of(table: str) -> Iterator[tuple[RollupSubject, Rollup]]:
    """Yield each rollup to which a table's records add, with only the measures that they add to."""
    for subject, rollup in _ROLLUPS:
        if measures := tuple(name for name in rollup.measures if sources_of(subject, [name], table)):
            yield subject, rollup._replace(measures=measures)


def _add(ledger: Ledger, subject: RollupSubject, rollup: Rollup, level: Level, rows: str) -> None:
    month_start = "CAST(strftime('%s', first_time, 'unixepoch', 'start of month') AS INTEGER)"
    start = month_start if level is Level.MONTH else f"first_time / {level} * {level}"
    keys = ", ".join([start, *(f"""coalesce("{key}", '')""" for key in rollup.keys)])
    updates = ", ".join(
        f"{name} = max({name}, excluded.{name})"
        if name in subject.peaks
        else f"{name} = coalesce({name} + excluded.{name}, {name}, excluded.{name})"
        for name in rollup.measures
    )
    ledger.sql.execute(
        f"""INSERT INTO {rollup.name} ({_key_columns(rollup)}, {", ".join(rollup.measures)})
        SELECT {level}, {keys}, {", ".join(map(subject.total, rollup.measures))} FROM {rows} WHERE true GROUP BY {keys}
        ON CONFLICT ({_key_columns(rollup)}) DO UPDATE SET {updates}"""
    )


def _key_columns(rollup: Rollup) -> str:
    return ", ".join(["level", "first_time", *(f'"{key}"' for key in rollup.keys)])
