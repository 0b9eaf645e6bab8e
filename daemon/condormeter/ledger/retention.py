"""Forget old jobs, once the outputs have them."""

from typing import Any

from condormeter.ledger.database import BULK_JOBS, IN_LIST, Ledger, as_list
from condormeter.ledger.evidence import EvidenceStore
from condormeter.ledger.outbox import count_changes, delivered_id
from condormeter.ledger.queries import PRUNED_UNTIL
from condormeter.ledger.reviser import forget_unreadable
from condormeter.ledger.rollups.marking import mark_stale, mark_stale_hosts
from condormeter.ledger.rollups.refreshing import refresh_rollups
from condormeter.ledger.sums import forget_sums, freeze_sums
from condormeter.ledger.tables import JOBS, RECORD_TABLES, RUNS, RecordTable
from condormeter.model.facts import MAX_RUN_SECONDS

_ALL_DELIVERED = 2**62
_DUE = """
    SELECT evidence_id, end_time FROM jobs AS old
    WHERE end_time < ?1 AND NOT superseded AND status IN ('completed', 'removed', 'unknown')
      AND NOT EXISTS (SELECT 1 FROM running WHERE schedd = old.schedd AND job_key = cluster << 32 | proc)
      AND NOT EXISTS (SELECT 1 FROM jobs WHERE evidence_id = old.evidence_id AND +id > ?2 AND is_ready)
      AND NOT EXISTS (SELECT 1 FROM runs WHERE evidence_id = old.evidence_id
                      AND (+id > ?3 OR NOT is_ready OR +end_time >= ?1))
    ORDER BY end_time LIMIT ?4
"""


def prune(ledger: Ledger, before_time: int, outputs: list[str]) -> int:
    """Forget old jobs once all of `outputs` have them, and return how many went."""
    pruned, store = 0, EvidenceStore(ledger)
    while True:
        with ledger.transaction():
            jobs_id = min((delivered_id(ledger, output, JOBS) for output in outputs), default=_ALL_DELIVERED)
            runs_id = min((delivered_id(ledger, output, RUNS) for output in outputs), default=_ALL_DELIVERED)
            if not (due := ledger.rows(_DUE, before_time, jobs_id, runs_id, BULK_JOBS)):
                _prune_the_rest(ledger, before_time)
                break
            ids = [evidence_id for evidence_id, _ in due]
            for table in RECORD_TABLES:
                _delete_rows(ledger, table, ids)
            store.delete(ids)
            forget_unreadable(ledger, ids)
            PRUNED_UNTIL.put(ledger, max(due[-1][1], PRUNED_UNTIL.get(ledger)))
        pruned += len(due)
        ledger.give_way()
    if pruned:
        refresh_rollups(ledger, leaves_newest=True)
    return pruned


def _delete_rows(ledger: Ledger, table: RecordTable[Any], evidence_ids: list[int]) -> None:
    are_pruned, listed = f"evidence_id {IN_LIST}", as_list(evidence_ids)
    rows = f"FROM {table.name} WHERE {are_pruned}"
    count_changes(
        ledger, table.name, 0, [row_id for (row_id,) in ledger.rows(f"SELECT id {rows} AND is_ready", listed)]
    )
    freeze_sums(ledger, table.name, evidence_ids)
    mark_stale(ledger, table.name, are_pruned, listed)
    if table is RUNS:
        mark_stale_hosts(ledger, are_pruned, listed)
    ledger.sql.execute(f"DELETE FROM {table.keys_table} WHERE row_id IN (SELECT id {rows})", (listed,))
    ledger.sql.execute(f"DELETE {rows}", (listed,))


def _prune_the_rest(ledger: Ledger, before_time: int) -> None:
    horizon, sql = PRUNED_UNTIL.get(ledger), ledger.sql
    sql.execute("DELETE FROM gauges WHERE hour_time < ?", (before_time,))
    sql.execute("DELETE FROM dag_events WHERE end_time <= ?", (horizon,))
    # No run is long enough to change sums from before then.
    forget_sums(ledger, horizon - MAX_RUN_SECONDS)
