"""Bring a ledger up to date. Every step is a transaction, so an upgrade that was cut off goes on from there."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from typing import Any

import msgspec
from msgspec import structs

from condormeter.errors import CondormeterError
from condormeter.ledger.dags import link_dags, link_running_dags, link_sub_dags
from condormeter.ledger.database import BULK_JOBS, IN_LIST, Ledger, StateColumn, as_list
from condormeter.ledger.directory import FILE_NAME
from condormeter.ledger.evidence import add_present_layout, has_present_layout, running_ads
from condormeter.ledger.migrations import format2
from condormeter.ledger.revision import Revision
from condormeter.ledger.schedds import GroupSpellings
from condormeter.ledger.tables import RECORD_TABLES, RecordTable, StoredRecord
from condormeter.model.dags.files import DagFile
from condormeter.model.facts import Job
from condormeter.model.runs.causes import classify

FORMAT = 3
UpgradeProgress = Callable[[str, int, int], None]
"""Takes the name of a step, and how much of how much is done."""
_APPLICATION_ID = 0x434D5452
_PENDING_STEPS = StateColumn("ledger_state", "upgrade_steps", list[str], [])


def is_current(ledger: Ledger) -> bool:
    """Tell whether the ledger needs no upgrade. Refuses a file that is no ledger, or is from a newer release."""
    path, version = ledger.state_dir / FILE_NAME, ledger.value("PRAGMA user_version")
    if ledger.value("SELECT count(*) FROM sqlite_master") and ledger.value("PRAGMA application_id") != _APPLICATION_ID:
        raise CondormeterError(f"{path} is not a condormeter ledger, and was left as it is")
    if version > FORMAT:
        raise CondormeterError(
            f"{path} has format {version}, from a newer release; this one reads up to {FORMAT}. "
            "Upgrade condormeter. The ledger was left as it is"
        )
    return version == FORMAT and has_present_layout(ledger) and not _PENDING_STEPS.get(ledger)


def upgrade(ledger: Ledger, on_progress: UpgradeProgress) -> None:
    """Make today's tables in an empty file, or migrate an older ledger's."""
    package = files(__package__)
    _run_script(ledger, 0, package.joinpath("schema.sql").read_text(), FORMAT)
    _run_script(ledger, 1, format2.SCRIPT, 2)
    rows_by_step: dict[str, int] = {}
    while ledger.value("PRAGMA user_version") == 2:
        with ledger.transaction() as sql:
            if (progress := format2.move_some_rows(sql)) is None:
                break
        step, rows_left = progress
        rows = rows_by_step.setdefault(step, rows_left + 1)
        on_progress(step, rows - rows_left, rows)
    _run_script(ledger, 2, package.joinpath("migrations/format3.sql").read_text(), 3)
    add_present_layout(ledger)
    # These work on today's tables, so they may use today's code.
    steps = {"classify": _classify, "link_dags": _link_all_dags, "join_groups": _join_groups}
    while pending := _PENDING_STEPS.get(ledger):
        for progress_of_step in steps[pending[0]](ledger):
            on_progress(*progress_of_step)
        _PENDING_STEPS.put(ledger, pending[1:])


def _run_script(ledger: Ledger, from_format: int, script: str, to_format: int) -> None:
    if ledger.value("PRAGMA user_version") == from_format:
        with ledger.transaction() as sql:
            ledger.run_script(script)
            sql.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            sql.execute(f"PRAGMA user_version = {to_format}")


def _in_batches(
    ledger: Ledger,
    step: str,
    table: RecordTable[Any],
    condition: str,
    change: Callable[[list[StoredRecord[Any]]], None],
) -> Iterator[tuple[str, int, int]]:
    """Change the rows that meet a condition, some in each transaction."""
    ids = [row_id for (row_id,) in ledger.rows(f"SELECT id FROM {table.name} WHERE {condition}")]
    for first in range(0, len(ids), BULK_JOBS):
        with ledger.transaction():
            change(table.select(ledger, f"id {IN_LIST}", as_list(ids[first : first + BULK_JOBS])))
        yield f"{step} {table.name}", min(first + BULK_JOBS, len(ids)), len(ids)


def _classify(ledger: Ledger) -> Iterator[tuple[str, int, int]]:
    """Give the records of format 1 their causes."""

    def set_causes(table: RecordTable[Any], rows: list[StoredRecord[Any]]) -> None:
        for row in rows:
            classify(row.record)
            values = row.record.cause, row.record.reason_pattern, row.id
            ledger.sql.execute(f"UPDATE {table.name} SET cause = ?, reason_pattern = ? WHERE id = ?", values)

    has_failed = "status = 'completed' AND (exit_code OR exit_signal NOTNULL)"
    conditions = "outcome NOT IN ('completed', 'running')", f"(status IN ('held', 'removed') OR {has_failed})"
    for table, condition in zip(RECORD_TABLES, conditions, strict=True):
        yield from _in_batches(
            ledger, "classifying", table, f"cause ISNULL AND {condition}", partial(set_causes, table)
        )


def _link_all_dags(ledger: Ledger) -> Iterator[tuple[str, int, int]]:
    """Build the index of DAGs, which format 1 lacked."""
    names = ("dag", "dag_node", "schedd", "owner", "batch", "dagman_id", "universe", "cluster")
    nodes = ledger.sql.execute(f"SELECT {', '.join(names)} FROM jobs WHERE dag_node NOTNULL")
    with ledger.transaction():
        link_dags(ledger, (Job(**dict(zip(names, node, strict=True))) for node in nodes))
        link_running_dags(ledger, running_ads(ledger))
        for (body,) in ledger.rows("SELECT body FROM dag_files"):
            link_sub_dags(ledger, msgspec.json.decode(body, type=DagFile))
    yield "indexing DAGs", 1, 1


def _join_groups(ledger: Ledger) -> Iterator[tuple[str, int, int]]:
    """Give each group its commonest spelling. An output gets the other records anew, and zeroes their old points."""
    spellings = GroupSpellings(ledger)
    used = " UNION ALL ".join(f'SELECT "group" FROM {table.name} WHERE NOT superseded' for table in RECORD_TABLES)
    with ledger.transaction():
        for (group,) in ledger.rows(f'SELECT "group" FROM ({used}) GROUP BY 1 ORDER BY count(*) DESC, 1'):
            spellings.of(group)

    def respell(table: RecordTable[Any], rows: list[StoredRecord[Any]]) -> None:
        revision = Revision(ledger, table)
        for row in rows:
            record = structs.replace(row.record, group=spellings.of(row.record.group))
            revision.replace(row.evidence_id, [row], [record], lambda _: True)
        revision.write()

    is_misspelt = 'NOT superseded AND "group" NOTNULL AND "group" NOT IN (SELECT spelling FROM group_spellings)'
    for table in RECORD_TABLES:
        yield from _in_batches(ledger, "joining the groups of", table, is_misspelt, partial(respell, table))
