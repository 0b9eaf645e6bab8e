"""Several ledgers as one. Rows are copied as they are, and only jobs that two of them know are worked out again."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from condormeter.ledger.database import BULK_JOBS, Ledger
from condormeter.ledger.evidence import EvidenceStore
from condormeter.ledger.gauges import MACHINES, latest_slots, note_latest_slots
from condormeter.ledger.opening import read_ledger, scratch_ledger
from condormeter.ledger.queries import MERGED_SPAN, PRUNED_UNTIL, span_of_ends
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.schedds import FLOCKING, QUEUE_TIME, GroupSpellings, add_gap, open_gaps
from condormeter.ledger.tables import JOBS, RUNS
from condormeter.model.runs.gaps import Gap
from condormeter.model.runs.reconcile import Policy

_AS_THEY_ARE = ("gauges", "dag_links", "dag_files", "dag_events")


@contextmanager
def merged_ledgers(
    state_dirs: Sequence[Path], policy: Policy, period: tuple[int, int], warn: Callable[[str], None]
) -> Iterator[Ledger]:
    """Yield one ledger with at least the jobs that were in the queue during the period."""
    with scratch_ledger() as merged:
        horizon, spans = 0, []
        for state_dir in state_dirs:
            with read_ledger(state_dir, warn) as other:
                merged.sql.execute("ATTACH ? AS other", (other.uri(other.reading_mode),))
                with merged.transaction():
                    _copy_jobs(merged, other, policy, period)
                    _copy_the_rest(merged, other)
                merged.sql.execute("DETACH other")
                horizon = max(horizon, PRUNED_UNTIL.get(other))
                spans.append(span_of_ends(other))
        PRUNED_UNTIL.put(merged, horizon)
        MERGED_SPAN.put(merged, [time for first, last in spans if first <= last for time in (first, last)])
        yield merged


def _copy_jobs(merged: Ledger, other: Ledger, policy: Policy, period: tuple[int, int]) -> None:
    sql, offset = merged.sql, merged.last_id("evidence")
    sql.execute("INSERT OR IGNORE INTO layouts (names) SELECT names FROM other.layouts")
    sql.execute("INSERT OR IGNORE INTO schedds (name, pool, version) SELECT name, pool, version FROM other.schedds")
    for schedd, flocking in FLOCKING.by_name(other).items():
        FLOCKING.put(merged, flocking, schedd)
    sql.execute("CREATE TEMP TABLE taken (taken_id INTEGER PRIMARY KEY, is_shared)")
    sql.execute(
        """INSERT OR IGNORE INTO taken
        SELECT theirs.id, EXISTS (SELECT 1 FROM main.evidence AS ours WHERE ours.job_key = theirs.job_key
                                  AND coalesce(ours.schedd = theirs.schedd, true))
        FROM other.jobs CROSS JOIN other.evidence AS theirs ON theirs.id = evidence_id
        WHERE end_time >= ? AND coalesce(submit_time, 0) < ?""",
        period,
    )
    for table, id_column, columns in (
        ("evidence", "id", "job_key, schedd, layout, body"),
        ("early_evidence", "evidence_id", "layout, body"),
        *(
            (records.name, "evidence_id", f"is_ready, superseded, recorded_time, {records.columns}")
            for records in (RUNS, JOBS)
        ),
    ):
        sql.execute(
            f"""INSERT INTO main.{table} ({id_column}, {columns})
            SELECT {id_column} + {offset}, {_with_own_layout(columns)}
            FROM taken CROSS JOIN other.{table} AS source ON {id_column} = taken_id WHERE NOT is_shared"""
        )
    spellings = GroupSpellings(merged)
    for records in (JOBS, RUNS):
        for (group,) in merged.rows(f'SELECT DISTINCT "group" FROM main.{records.name} WHERE evidence_id > ?', offset):
            if (spelling := spellings.of(group)) != group:
                sql.execute(f'UPDATE main.{records.name} SET "group" = ? WHERE "group" = ?', (spelling, group))
    shared_ids = [id_ for (id_,) in sql.execute("SELECT taken_id FROM taken WHERE is_shared")]
    sql.execute("DROP TABLE taken")
    store, recorder = EvidenceStore(other), Recorder(merged, policy)
    for first in range(0, len(shared_ids), BULK_JOBS):
        recorder.record_evidence(list(map(store.whole, store.by_ids(shared_ids[first : first + BULK_JOBS]))))


def _with_own_layout(columns: str) -> str:
    same = "main.layouts AS ours JOIN other.layouts AS theirs USING (names) WHERE theirs.id = source.layout"
    return re.sub(r"\blayout\b", f"(SELECT ours.id FROM {same})", columns)


def _copy_the_rest(merged: Ledger, other: Ledger) -> None:
    sql = merged.sql
    for table in _AS_THEY_ARE:
        sql.execute(f"INSERT OR IGNORE INTO main.{table} SELECT * FROM other.{table}")
    # Their ids are another ledger's, so they are kept apart from ours.
    sql.execute(
        """INSERT INTO main.unreadable_jobs SELECT -abs(random()), job_id, schedd, owner, first_time, last_time
        FROM other.unreadable_jobs"""
    )
    for gap in set(map(structs.astuple, open_gaps(other))).difference(map(structs.astuple, open_gaps(merged))):
        add_gap(merged, Gap(*gap))
    for schedd, queue_time in QUEUE_TIME.by_name(other).items():
        # The latest poll knows best what runs now.
        if queue_time > QUEUE_TIME.get(merged, schedd):
            polled = "queue_time, totals, waiting, examined, health, first_poll_time"
            sql.execute(
                f"""UPDATE main.schedds SET ({polled}) = (SELECT {polled} FROM other.schedds WHERE name = ?1)
                WHERE name = ?1""",
                (schedd,),
            )
            sql.execute("DELETE FROM main.running WHERE schedd = ?", (schedd,))
            columns = _with_own_layout("schedd, job_key, layout, job, ad, is_doubtful")
            sql.execute(
                f"INSERT INTO main.running SELECT {columns} FROM other.running AS source WHERE schedd = ?", (schedd,)
            )
    for pool, time, capacity in latest_slots(other):
        note_latest_slots(merged, pool, time, capacity, MACHINES.by_name(other).get(pool, []))
