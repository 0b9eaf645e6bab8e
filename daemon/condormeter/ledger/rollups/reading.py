"""Totals over any periods: from a rollup where its periods fit, and from the records for the rest.

A rollup holds the records up to some id. A reader adds the newer ones itself, and passes over stale days.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any
from zlib import crc32

from msgspec import Struct, structs

from condormeter.ledger.database import Ledger, StateColumn, as_list
from condormeter.ledger.filters import Filter, dimension_sql
from condormeter.ledger.rollups.subjects import HOST_TABLE, SUBJECTS, USAGE, RecordSource, Rollup, RollupSubject
from condormeter.ledger.running import stage_open_runs
from condormeter.ledger.tables import ENDED_RUN
from condormeter.model.diagnosis.profile import BatchName
from condormeter.model.periods import cover
from condormeter.model.units import END_OF_TIME

ROLLED_UP_IDS = {table: StateColumn("ledger_state", f"rolled_up_{table[:-1]}_id", int, 0) for table in ("runs", "jobs")}
ROLLUPS_CHECKSUM = StateColumn("ledger_state", "rollups_checksum", int, 0)
PRESENT_CHECKSUM = crc32(repr([HOST_TABLE, *((subject.sources, subject.rollups) for subject in SUBJECTS)]).encode())


VICTIM_ROWS = "victims CROSS JOIN runs ON evidence_id = victim >> 32 AND +start_time = victim & 0xFFFFFFFF"
IS_VICTIM = "(evidence_id << 32 | start_time) IN victims"


class Query(Struct, frozen=True):
    filter: Filter = Filter()
    groups: Sequence[str] = ()
    """Dimensions, or keys of the subject."""
    edges: Sequence[int] = ()
    """Ascending times that cut it into periods. They replace the filter's own times."""
    measures: Sequence[str] = ()
    """By default, all of the subject's."""
    has_open_runs: bool = False
    batches: Sequence[BatchName] | None = None
    """Only these."""
    has_victims: bool = False
    """See `with_victims`."""

    @property
    def columns(self) -> set[str]:
        dimensions = {*self.groups, *self.filter.dimensions, *(() if self.batches is None else ("owner", "batch"))}
        return {dimension.partition(".")[0] for dimension in dimensions}


def has_rollups(ledger: Ledger) -> bool:
    """Tell whether the ledger's rollups are those that this release declares."""
    names = as_list(rollup.name for subject in SUBJECTS for rollup in subject.rollups)
    is_whole = not ledger.value("SELECT 1 FROM json_each(?) WHERE value NOT IN (SELECT name FROM sqlite_master)", names)
    return is_whole and ROLLUPS_CHECKSUM.get(ledger) == PRESENT_CHECKSUM


def stale_days(ledger: Ledger, cache: str) -> list[int]:
    return [time for (time,) in ledger.rows("SELECT first_time FROM stale_days WHERE cache = ? ORDER BY 1", cache)]


def read_totals(ledger: Ledger, subject: RollupSubject, query: Query) -> list[Any]:
    """Return rows of a period's start, the groups and the measures. Needs a connection that no other thread uses."""
    return ledger.sql.execute(totals_sql(ledger, subject, query), query.filter.parameters).fetchall()


def totals_sql(ledger: Ledger, subject: RollupSubject, query: Query) -> str:
    """Return a statement that takes the filter's parameters. It holds until the next one is made."""
    query = structs.replace(
        query, edges=query.edges or query.filter.period, measures=query.measures or subject.measures
    )
    rollup = _fitting_rollup(ledger, subject, query)
    levels, stale_times = rollup.levels if rollup else (), stale_days(ledger, "rollups")
    condition = "true" if rollup else _narrowed_to_owners(ledger, query)
    is_of_few_owners = not rollup and (query.filter.owner is not None or condition != "true")
    stage_pieces(
        ledger,
        [(first, *piece) for first, stop in pairwise(query.edges) for piece in cover(first, stop, levels, stale_times)],
    )
    if query.batches is not None:
        stage(
            ledger,
            "chosen (chosen_owner, chosen_batch)",
            [(owner or "", batch or "") for owner, batch in query.batches],
        )
        condition += " AND (coalesce(owner, ''), coalesce(batch, '')) IN (SELECT * FROM chosen)"
    parts = [_from_rollup(rollup, query)] if rollup else []
    for source in sources_of(subject, query.measures):
        if is_of_few_owners:
            # The index of owners finds fewer rows than that of times.
            rows = any_rows(
                source, f"{source.table} INDEXED BY {source.table}_by_owner", f"end_time >= {query.edges[0]}"
            )
        else:
            rows = rows_of_stretches(source)
        parts.append(from_records(source, query, f"{rows} AND {condition}"))
        if rollup:
            is_new = f"id > {ROLLED_UP_IDS[source.table].get(ledger)} AND piece_level"
            parts.append(
                from_records(
                    source, query, f"{any_rows(source, f'{source.table} NOT INDEXED', is_new)} AND {condition}"
                )
            )
        if query.has_open_runs and source.table == "runs":
            parts.append(from_records(source, query, f"{staged_rows(source, stage_open_runs(ledger))} AND {condition}"))
        if query.has_victims and source.victim_keys:
            parts.append(_moved_victims(source, query, condition))
    amounts = [f"round(sum({name}), 4)" for name in query.measures if name in ("runs", "core_seconds", "wall_seconds")]
    return added_up(subject, query, parts) + (f" HAVING {' OR '.join(amounts)}" if query.has_victims else "")


def _moved_victims(source: RecordSource, query: Query, condition: str) -> str:
    """Return a SELECT that takes the victims out, and adds them again under their verdict, which no rollup has."""
    totals = from_records(source, query, any_rows(source, VICTIM_ROWS, f"cause NOTNULL AND {condition}"))
    groups = [
        f"iif(sign > 0, {source.victim_keys[name]}, group_{place})" if name in source.victim_keys else f"group_{place}"
        for place, name in enumerate(query.groups)
    ]
    amounts = [name if name in source.peaks else f"sign * {name}" for name in query.measures]
    signs = "(SELECT 1 AS sign UNION ALL SELECT -1)"
    return f"SELECT {', '.join(['period', *groups, *amounts])} FROM ({totals}) CROSS JOIN {signs}"


def sources_of(subject: RollupSubject, measures: Iterable[str], table: str | None = None) -> list[RecordSource]:
    return [
        source
        for source in subject.sources
        if table in (None, source.table) and {*source.counts, *source.shares, *source.peaks}.intersection(measures)
    ]


def added_up(subject: RollupSubject, query: Query, parts: list[str]) -> str:
    keys = ", ".join(["period", *(f"group_{place}" for place in range(len(query.groups)))])
    totals = ", ".join(f"{subject.total(name)} AS {name}" for name in query.measures)
    return f"""WITH parts ({keys}, {", ".join(query.measures)}) AS ({" UNION ALL ".join(parts)})
        SELECT {keys}, {totals} FROM parts GROUP BY {keys}"""


def stage_pieces(ledger: Ledger, pieces: Sequence[tuple[int, int, int, int]]) -> None:
    """Put the pieces where the SQL below finds them. Each is its period's start, a level, a start and a stop."""
    stretches: list[list[int]] = []
    for _, level, first, stop in pieces:
        if not level and stretches and stretches[-1][1] == first:
            stretches[-1][1] = stop
        elif not level:
            stretches.append([first, stop])
    stage(ledger, "pieces (period INTEGER, piece_level INTEGER, first INTEGER PRIMARY KEY, stop INTEGER)", pieces)
    stage(ledger, "stretches (since INTEGER, until INTEGER)", stretches)


def stage(ledger: Ledger, table: str, rows: Sequence[Sequence[object]]) -> None:
    name = table.partition(" ")[0]
    ledger.sql.execute(f"CREATE TEMP TABLE IF NOT EXISTS {table}")
    ledger.sql.execute(f"DELETE FROM {name}")
    ledger.insert(f"INSERT INTO {name} VALUES {{}}", rows)


def _fitting_rollup(ledger: Ledger, subject: RollupSubject, query: Query) -> Rollup | None:
    for rollup in subject.rollups if has_rollups(ledger) else ():
        if query.columns <= set(rollup.keys) and set(query.measures) <= set(rollup.measures):
            return rollup
    return None


def _narrowed_to_owners(ledger: Ledger, query: Query) -> str:
    """Return SQL that keeps a query which no rollup fits to the few owners of the chosen group, batch or attribute."""
    wider = structs.replace(
        query.filter, host=None, where=tuple(pair for pair in query.filter.where if pair[0] != "host")
    )
    owners_query = Query(wider, ["owner"], [0, END_OF_TIME], ["runs", "jobs"], query.has_open_runs)
    if wider.owner or wider.dimensions <= {"pool", "schedd"} or not _fitting_rollup(ledger, USAGE, owners_query):
        return "true"
    owners = [(owner,) for _, owner, *_ in read_totals(ledger, USAGE, owners_query)]
    stage(ledger, "owners (name)", owners)
    return "true" if (None,) in owners else "owner IN owners"


def overlapping_runs(first: str, stop: str) -> str:
    """Return a FROM clause for the runs that touch a period. The index groups them by the digits of their length."""
    lengths = " UNION ALL ".join(f"SELECT {digits} AS digits, {10**digits} AS longest" for digits in range(1, 11))
    return f"""({lengths}) CROSS JOIN runs INDEXED BY runs_by_length ON length(end_time - start_time) = digits
        AND end_time >= {first} AND end_time < {stop} + longest AND start_time < {stop}"""


def _touched_pieces(source: RecordSource, since: str = "0", last: str = str(END_OF_TIME)) -> str:
    start = "start_time" if source.shares else f"({source.time})"
    first_touched = f"coalesce((SELECT max(first) FROM pieces WHERE first <= {start}), 0)"
    return f"pieces ON first BETWEEN max({since}, {first_touched}) AND min({last}, {source.time}) AND stop > {start}"


def _counts(source: RecordSource) -> str:
    return f"NOT superseded AND {ENDED_RUN}" if source.table == "runs" else "NOT superseded"


def rows_of_stretches(source: RecordSource) -> str:
    """Return a FROM and a WHERE clause that pair the records with the pieces without a level, by an index of times."""
    if source.shares:
        pieces = _touched_pieces(source, "since", "until - 1")
        return f"stretches CROSS JOIN {overlapping_runs('since', 'until')} CROSS JOIN {pieces} WHERE {_counts(source)}"
    during = f"{source.time} >= +first AND {source.time} < +stop"
    return f"pieces CROSS JOIN {source.table} ON {during} WHERE NOT piece_level AND {_counts(source)}"


def any_rows(source: RecordSource, table: str, condition: str) -> str:
    """Return the same for the records that meet a condition, and for pieces of any level."""
    return f"{staged_rows(source, table)} AND {condition} AND {_counts(source)}"


def staged_rows(source: RecordSource, table: str) -> str:
    return f"{table} CROSS JOIN {_touched_pieces(source)} WHERE true"


def from_records(source: RecordSource, query: Query, rows: str) -> str:
    """Return a SELECT of what these records add to each period and group."""
    groups = [dimension_sql(name, source.column, query.filter.group_depth) for name in query.groups]
    share = "coalesce((min(end_time, stop) - max(start_time, first)) * 1.0 / (end_time - start_time), 1)"
    parts = {name: (f"iif({source.time} < stop, {value}, 0)", f"sum({name})") for name, value in source.counts.items()}
    parts |= {name: (value, f"sum({name} * share)") for name, value in source.shares.items()}
    parts |= {name: (value, f"max({name})") for name, value in source.peaks.items()}
    keys = ["period", *(f"group_{place}" for place in range(len(groups)))]
    values = [f"{value} AS {key}" for key, value in zip(keys, ["period", *groups], strict=True)]
    values += [f"{parts[name][0]} AS {name}" for name in query.measures if name in parts]
    values += [f"{share} AS share"] if source.shares else []
    totals = [f"{parts[name][1] if name in parts else 'NULL'} AS {name}" for name in query.measures]
    # The LIMIT keeps SQLite from merging the two queries, and so from working out the share anew for each measure.
    return f"""SELECT {", ".join(keys + totals)} FROM (
            SELECT {", ".join(values)} FROM {rows} AND {source.condition}
                AND {query.filter.condition(source.column)} LIMIT -1
        ) GROUP BY {", ".join(keys)}"""


def rollup_column(name: str) -> str:
    """Return SQL for a rollup's key. An unknown one is stored as an empty text, since a key cannot be null."""
    return f"""nullif("{name}", '')"""


def _from_rollup(rollup: Rollup, query: Query) -> str:
    groups = [dimension_sql(name, rollup_column, query.filter.group_depth) for name in query.groups]
    rows = f"pieces CROSS JOIN {rollup.name} ON level = +piece_level AND first_time >= +first AND first_time < +stop"
    if query.batches is not None:
        # To look a batch up takes the exact start of its period. This hops from each start that has rows to the next.
        following = f"(SELECT min(first_time) FROM {rollup.name} WHERE level = +piece_level AND first_time > +time)"
        rows = f"""(
            WITH starts AS (
                SELECT period, piece_level, first AS time, stop FROM pieces WHERE piece_level
                UNION ALL SELECT period, piece_level, {following}, stop FROM starts WHERE time < stop
            ) SELECT * FROM starts WHERE time < stop
        ) CROSS JOIN chosen CROSS JOIN {rollup.name}
            ON level = +piece_level AND first_time = +time AND owner = +chosen_owner AND batch = +chosen_batch"""
    return (
        f"SELECT {', '.join(['period', *groups, *query.measures])} FROM {rows} "
        f"WHERE {query.filter.condition(rollup_column)}"
    )
