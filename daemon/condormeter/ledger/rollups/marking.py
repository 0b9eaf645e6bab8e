"""All that a write does for the rollups and for outputs' sums: it marks the days that its rows touch."""

from condormeter.ledger.database import Ledger
from condormeter.ledger.tables import ENDED_JOB, ENDED_RUN, WAIT
from condormeter.model.periods import Level

_MARK_AGAIN = "ON CONFLICT (cache, first_time) DO UPDATE SET changes = changes + 1"


def touched_days(table: str, condition: str, *, with_waits: bool = True) -> str:
    """Return a WITH clause for `days`: those on which the ended records that meet the condition count, by owner."""
    start, has_ended = ("start_time", ENDED_RUN) if table == "runs" else ("end_time", ENDED_JOB)
    # A wait counts where it begins and where it ends, and not on the days between.
    wait_start = f"start_time - max(0, coalesce({WAIT}, 0))" if table == "runs" and with_waits else start
    first, last, waited = (f"max(0, {time}) / {Level.DAY} * {Level.DAY}" for time in (start, "end_time", wait_start))
    return f"""WITH RECURSIVE spans AS (
            SELECT DISTINCT pool, schedd, owner, {first} AS day, {last} AS last_day, {waited} AS wait_day
            FROM {table} WHERE ({condition}) AND NOT superseded AND {has_ended}
        ), days AS (
            SELECT pool, schedd, owner, day, last_day FROM spans
            UNION SELECT pool, schedd, owner, wait_day, 0 FROM spans
            UNION SELECT pool, schedd, owner, day + {Level.DAY}, last_day FROM days WHERE day < last_day
        )"""


def mark_changed(ledger: Ledger, table: str, condition: str, *parameters: object) -> None:
    """Note rows that have just come or are about to go, for outputs and for the comparison of hosts."""
    if not ledger.is_scratch:
        ledger.sql.execute(
            f"""{touched_days(table, condition, with_waits=False)}
            REPLACE INTO changed_sums (pool, schedd, first_time, owner)
            SELECT DISTINCT coalesce(pool, ''), coalesce(schedd, ''), day, coalesce(nullif(owner, 'none'), '')
                FROM days""",
            parameters,
        )
        if table == "runs":
            mark_stale_hosts(ledger, condition, *parameters)


def mark_stale(ledger: Ledger, table: str, condition: str, *parameters: object) -> None:
    """Note rows that are about to go. A rollup can take in more records, but it cannot give one back."""
    are_rolled_up = f"({condition}) AND +id <= (SELECT rolled_up_{table[:-1]}_id FROM ledger_state)"
    ledger.sql.execute(
        f"""{touched_days(table, are_rolled_up)}
        INSERT INTO stale_days SELECT DISTINCT 'rollups', day, 1 FROM days WHERE true {_MARK_AGAIN}""",
        parameters,
    )


def mark_stale_hosts(ledger: Ledger, condition: str, *parameters: object) -> None:
    """Note the days on which these runs started. One run changes the evidence of every host that ran its batch."""
    ledger.sql.execute(
        f"""INSERT INTO stale_days SELECT DISTINCT 'hosts', start_time / {Level.DAY} * {Level.DAY}, 1 FROM runs
        WHERE ({condition}) AND host NOTNULL {_MARK_AGAIN}""",
        parameters,
    )
