"""The single runs from which sizes are learnt, and on which a policy is tried."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.rollups.subjects import IS_CUT_OFF, OWN_DISK, OWN_MEMORY
from condormeter.ledger.tables import ENDED_RUN, RUNS
from condormeter.model.dags.files import split_default_batch
from condormeter.model.facts import Run
from condormeter.model.sizing.batches import PastRun, SizedBatch

MOST_READ_RUNS = 1_000_000
_ENDED_THEN = f"""end_time >= :since AND end_time < :until AND NOT superseded AND {ENDED_RUN} AND cores
    AND coalesce(universe, 'vanilla') = 'vanilla'"""


def past_runs(ledger: Ledger, filter_: Filter) -> list[PastRun]:
    """Return the period's latest runs that a policy could size, in order of their ends."""
    query = f"""SELECT owner, batch, executable,
            coalesce(requested_cores, cores), coalesce(gpus, 0), {OWN_MEMORY}, dag_node NOTNULL,
            schedd, cluster, proc, "group", start_time - CAST(coalesce(wait_seconds, 0) AS INTEGER),
                start_time, end_time,
            cause, coalesce({IS_CUT_OFF}, false), coalesce(allocated_memory_bytes, {OWN_MEMORY}), memory_bytes,
            {OWN_DISK}, disk_bytes
        FROM runs WHERE {_ENDED_THEN} AND {filter_.condition()} AND owner NOTNULL AND {OWN_MEMORY}
            AND coalesce(batch, executable) NOTNULL AND outcome != 'not_started' AND sized_memory_bytes IS NOT 0
        ORDER BY end_time DESC, cluster DESC, proc DESC LIMIT {MOST_READ_RUNS}"""

    @cache
    def batch_of(values: tuple[Any, ...]) -> SizedBatch:
        batch = SizedBatch._make(values)
        name, cluster = split_default_batch(batch.batch) if batch.is_dag else (batch.batch, None)
        return batch._replace(batch=name, is_dag=cluster is not None)

    rows = ledger.sql.execute(query, filter_.parameters)
    return [PastRun._make((batch_of(row[:7]), row[7:10], *row[10:])) for row in rows][::-1]


def runs_of_low_use(ledger: Ledger, filter_: Filter, least_seconds: float, most_share: float) -> Iterator[Run]:
    """Yield the runs that executed for so long, and may have used less than that share of their cores or GPUs."""
    query = f"""SELECT {RUNS.columns} FROM runs WHERE {_ENDED_THEN} AND {filter_.condition()}
        AND coalesce(executing_seconds, wall_seconds) >= :least
        AND (series NOTNULL OR cpu_seconds < :share * measured_core_seconds OR gpu_usage < :share * gpus)
        ORDER BY end_time"""
    for row in ledger.sql.execute(query, filter_.parameters | {"least": least_seconds, "share": most_share}):
        yield Run(*row)
