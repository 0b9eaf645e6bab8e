"""Runs and jobs as Parquet files, one for each UTC month."""

import filecmp
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from importlib.util import find_spec
from itertools import islice, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct

from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.queries import PRUNED_UNTIL
from condormeter.ledger.scans import columns_of_month, month_marks
from condormeter.ledger.tables import JOBS, RUNS, RecordTable
from condormeter.model.declaration import fields_of
from condormeter.model.facts import site_values
from condormeter.outputs.drafts import drafts_in, publish
from condormeter.reports.columns import Unit
from condormeter.reports.listings import record_columns
from condormeter.settings.sections import AttributeSettings
from condormeter.text import iso_time

_ROWS_AT_ONCE, _BATCHES_IN_A_GROUP = 512, 64
_MARKS_FILE = ".months.json"
_PROCESSES = 2
_Types = dict[str, type]
"""By JSON key. A site's own have their place among them."""


class Exported(Struct):
    written: int = 0
    unchanged: int = 0
    kept: int = 0
    """Files of months that the ledger has pruned in part."""


def export_parquet(ledger: Ledger, directory: Path, attributes: AttributeSettings) -> Exported:
    if not find_spec("pyarrow"):
        raise CondormeterError("this needs pyarrow: pip install 'condormeter[parquet]'")
    result, horizon, marks_path = Exported(), PRUNED_UNTIL.get(ledger), directory / _MARKS_FILE
    # The other processes must not inherit this one's connection to the ledger.
    processes = ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("spawn"), _follow_parent)
    with drafts_in(directory) as folder, processes:
        known = msgspec.json.decode(marks_path.read_bytes(), type=dict[str, str]) if marks_path.exists() else {}
        marks, tasks = {}, {}
        for table in (RUNS, JOBS):
            types = (
                {name: field.type for name, field in fields_of(table.kind).items()}
                | {"outcome": str}
                | attributes.types
            )
            units = record_columns(table.kind, attributes)
            columns = {key: datetime if unit is Unit.TIME else types.get(key, float) for key, unit in units.items()}
            for first_time, mark in month_marks(ledger, table):
                name = f"{table.name}/month={iso_time(first_time)[:7]}/data.parquet"
                marks[name], exists = f"{mark} {crc32(repr(columns).encode())}", (directory / name).exists()
                if exists and first_time <= horizon:
                    result.kept += 1
                elif exists and known.get(name) == marks[name]:
                    result.unchanged += 1
                else:
                    draft = folder / f"{table.name}-{first_time}"
                    month = (ledger.state_dir, ledger.reading_mode), table.name, first_time
                    tasks[name] = draft, processes.submit(_write_month, *month, columns, set(attributes.types), draft)
        own_ending = f" {ledger.state_dir.absolute()}"
        own = {name for name, mark in known.items() if mark.rpartition(" ")[0].endswith(own_ending)}
        try:
            for name in sorted(tasks.keys() - own):
                _refuse_to_shrink(directory / name, tasks[name][1].result())
            for name, (draft, task) in tasks.items():
                path = directory / name
                if not task.result():
                    path.unlink(missing_ok=True)
                elif path.exists() and filecmp.cmp(draft, path, shallow=False):
                    result.unchanged += 1
                else:
                    publish(draft, path)
                    result.written += 1
        finally:
            processes.shutdown(cancel_futures=True)
        # A month's only records can move to another. Months that this ledger never wrote are left alone.
        for name in own - marks.keys():
            if name.split("=")[1][:7] > iso_time(horizon)[:7]:
                (directory / name).unlink(missing_ok=True)
        (folder / _MARKS_FILE).write_bytes(msgspec.json.encode(marks))
        publish(folder / _MARKS_FILE, marks_path)
    return result


def _refuse_to_shrink(path: Path, rows: int) -> None:
    if path.exists():
        import pyarrow.parquet as pq

        if (before := pq.read_metadata(path).num_rows) > rows:
            raise CondormeterError(
                f"{path} has {before:,} rows from another ledger, and this one has {rows:,}. Nothing was written. "
                "Give every --state-dir, or remove the file"
            )


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _write_month(
    place: tuple[Path, str], table_name: str, first_time: int, columns: _Types, site_names: set[str], path: Path
) -> int:
    """Write one file, and return its number of rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    gc.disable()
    table: RecordTable[Any] = RUNS if table_name == RUNS.name else JOBS
    arrow_types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    arrow_types[datetime] = pa.timestamp("s", "UTC")
    schema = pa.schema((key, arrow_types[kind]) for key, kind in columns.items())

    def as_batch(values: dict[str, Sequence[Any]]) -> Any:
        records = list(map(table.kind, *(values.get(name) or repeat(None) for name in table.column_names)))
        if site_names:
            own = [site_values(record.tags, record.fields) for record in records]
            values |= {name: [_as(columns[name], site.get(name)) for site in own] for name in site_names}
        arrays = [
            pa.array(
                values[field.name] if field.name in values else list(map(attrgetter(field.name), records)), field.type
            )
            for field in schema
        ]
        return pa.record_batch(arrays, schema=schema)

    needed = {*columns, "cluster", "proc", *(("tags", "fields") if site_names else ())}
    names, count = [name for name in table.column_names if name in needed], 0
    options = {"compression": "zstd", "use_dictionary": [key for key, kind in columns.items() if kind is str]}
    with Ledger(*place) as ledger, pq.ParquetWriter(path, schema, **options) as writer:
        batches = map(as_batch, columns_of_month(ledger, table, names, first_time, _ROWS_AT_ONCE))
        while group := list(islice(batches, _BATCHES_IN_A_GROUP)):
            writer.write_table(pa.Table.from_batches(group))
            count += sum(map(len, group))
    return count


def _as(kind: type, value: object) -> object:
    """Convert a value to its column's type, since a site may have changed a field from text to number."""
    return value if value is None or isinstance(value, kind) else str(value) if kind is str else None
