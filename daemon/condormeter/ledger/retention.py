"""Forget old jobs, once InfluxDB has all of their points."""

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.outbox import delivered_id
from condormeter.ledger.recorder import PRUNED_UNTIL
from condormeter.ledger.tables import NS_PER_SECOND
from condormeter.model.records import SECONDS_PER_DAY

_BATCH_JOBS = 2000
_ALL_DELIVERED = 2**62


def prune(ledger: Ledger, before_time: int, *, needs_delivery: bool = True) -> int:
    """Returns how many jobs went. Each transaction is short, so that polls go on meanwhile."""
    pruned = 0
    while True:
        with ledger.transaction() as sql:
            runs_id, jobs_id = (
                delivered_id(ledger, name) if needs_delivery else _ALL_DELIVERED for name in ("runs", "jobs")
            )
            # Roll-ups are made from runs, so runs stay until theirs are up to date.
            first_stale_day = ledger.value("SELECT min(day) FROM stale_days") if needs_delivery else None
            cutoff = before_time if first_stale_day is None else min(before_time, first_stale_day * SECONDS_PER_DAY)
            due = ledger.rows(
                """
                SELECT evidence_id, end_time FROM jobs AS job
                WHERE end_time < ?1 AND NOT superseded AND status IN ('completed', 'removed', 'unknown')
                  AND NOT EXISTS (SELECT 1 FROM live WHERE schedd = job.schedd AND job_key = cluster << 32 | proc)
                  AND NOT EXISTS (SELECT 1 FROM jobs WHERE evidence_id = job.evidence_id AND +id > ?2)
                  AND NOT EXISTS (SELECT 1 FROM runs WHERE evidence_id = job.evidence_id
                                  AND (+id > ?3 OR +stamp_ns IS NULL OR +end_time >= ?1))
                ORDER BY end_time LIMIT ?4
                """,
                cutoff,
                jobs_id,
                runs_id,
                _BATCH_JOBS,
            )
            if not due:
                rollups_id = delivered_id(ledger, "rollups")
                done_before_ns = (ledger.get(PRUNED_UNTIL, int, 0) - SECONDS_PER_DAY) * NS_PER_SECOND
                sql.execute("DELETE FROM rollups WHERE stamp_ns < ? AND +id <= ?", (done_before_ns, rollups_id))
                sql.execute("DELETE FROM gauges WHERE hour_time < ?", (before_time,))
                return pruned
            listed = as_list(evidence_id for evidence_id, _ in due)
            for table, column in (("runs", "evidence_id"), ("jobs", "evidence_id"), ("evidence", "id")):
                sql.execute(f"DELETE FROM {table} WHERE {column} {IN_LIST}", (listed,))
            ledger.put(PRUNED_UNTIL, max(due[-1][1], ledger.get(PRUNED_UNTIL, int, 0)))
        pruned += len(due)
