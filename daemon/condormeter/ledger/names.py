"""The names and job ids on record, for a search."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import structs

from condormeter.ledger.database import Ledger, as_list
from condormeter.ledger.filters import Filter, dimension_name, value_of
from condormeter.ledger.queries import span_of_ends
from condormeter.ledger.rollups.reading import Query, read_totals, totals_sql
from condormeter.ledger.rollups.subjects import USAGE
from condormeter.ledger.running import stage_open_runs
from condormeter.ledger.waiting import waiting_jobs
from condormeter.model.periods import Level
from condormeter.model.runs.evidence import job_key, split_job_key
from condormeter.model.units import END_OF_TIME


class Found(NamedTuple):
    kind: str
    name: str
    owner: str | None = None
    schedd: str | None = None
    dagman_id: int | None = None


def _like(text: str) -> str:
    return "%" + re.sub("[%_!]", r"!\g<0>", text) + "%"


def find_names(ledger: Ledger, filter_: Filter, dimension: str, text: str = "", limit: int = 100_000) -> list[Found]:
    """Return the values that have the text in them, the shortest first. A batch comes with its owner."""
    groups = [dimension, *(["owner"] if dimension == "batch" else [])]
    totals = totals_sql(ledger, USAGE, Query(filter_, groups, measures=["runs"], has_open_runs=True))
    query = f"""SELECT {", ".join(f"group_{place}" for place in range(len(groups)))} FROM ({totals})
        WHERE group_0 LIKE :pattern ESCAPE '!' ORDER BY length(group_0), group_0 DESC LIMIT {limit}"""
    rows = ledger.sql.execute(query, filter_.parameters | {"pattern": _like(text)}).fetchall()
    for found in ledger.remembered(("waiting", filter_), lambda: list(waiting_jobs(ledger, filter_))):
        row = tuple(value_of(found.waiting, name) for name in groups)
        rows += [row] if row[0] and text.lower() in row[0].lower() else []
    return [Found(dimension_name(dimension), *row) for row in dict.fromkeys(rows)][:limit]


def find_dags(ledger: Ledger, filter_: Filter, text: str, limit: int) -> list[Found]:
    """Return the DAGs that have the text in their name or as their id, each with its latest submission."""
    has_node = f"""EXISTS (SELECT 1 FROM jobs INDEXED BY jobs_by_dag WHERE coalesce(dag, '') = +links.dag
        AND dag_node NOTNULL AND +owner = links.owner AND {filter_.condition()})"""
    query = f"""SELECT dag, nullif(owner, ''), nullif(schedd, ''),
            max(CASE WHEN name GLOB 'id:*' THEN CAST(substr(name, 4) AS INTEGER) END)
        FROM dag_links AS links WHERE name NOT GLOB 'sub:*' AND (dag LIKE :pattern ESCAPE '!' OR name = 'id:' || :text)
            AND dag != '' AND coalesce(owner = :owner, true)
        GROUP BY dag, owner HAVING {has_node if filter_.scope else "true"} ORDER BY 4 DESC LIMIT {limit}"""
    parameters = filter_.parameters | {"text": text, "pattern": _like(text), "owner": filter_.owner}
    return [Found("dag", *row) for row in ledger.sql.execute(query, parameters)]


def known_jobs(ledger: Ledger, filter_: Filter, ids: Iterable[tuple[int, int]]) -> Iterator[Found]:
    """Yield those of the jobs that are on record."""
    keys, is_wanted = {job_key(*id_) for id_ in ids}, "IN (SELECT value FROM json_each(:keys))"
    query = f"""SELECT cluster, proc, owner, schedd FROM jobs INDEXED BY jobs_by_evidence WHERE NOT superseded
            AND {filter_.condition()} AND evidence_id IN (SELECT id FROM evidence WHERE job_key {is_wanted})
        UNION SELECT cluster, proc, owner, schedd FROM {stage_open_runs(ledger)}
            WHERE (cluster << 32 | proc) {is_wanted} AND {filter_.condition()}"""
    rows = ledger.sql.execute(query, filter_.parameters | {"keys": as_list(keys)}).fetchall()
    for found in waiting_jobs(ledger, filter_):
        if (key := found.waiting.example_key) in keys:
            rows.append((*split_job_key(key), found.waiting.owner, found.schedd))
    return (Found("job", f"{cluster}.{proc}", *names) for cluster, proc, *names in dict.fromkeys(rows))


def last_month_with_runs(ledger: Ledger, filter_: Filter) -> int | None:
    """Return the start of the latest UTC month in which such a run has ended, whatever the filter's period."""
    first_time, last_time = span_of_ends(ledger)
    months = Level.MONTH.periods(Level.MONTH.floor(first_time), last_time + 1)
    edges = sorted({0, END_OF_TIME, *(time for month in months for time in month)})
    query = Query(structs.replace(filter_, since_time=0, until_time=END_OF_TIME), edges=edges, measures=["runs"])
    return max((month_time for month_time, runs in read_totals(ledger, USAGE, query) if runs), default=None)
