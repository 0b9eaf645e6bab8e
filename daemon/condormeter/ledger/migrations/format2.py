"""From format 1, of release 1.0.0, to format 2: outputs' keys apart from the records, and named layouts.

No record is worked out again, and each keeps the stamp that it has in InfluxDB, so no point there changes.
"""

import json
import re
import time
from sqlite3 import Connection
from typing import Any
from urllib.parse import unquote

import msgspec

_ROWS_AT_ONCE = 10_000
# Format 1's stored structs were arrays in this order. The names are those that the fields have now.
_FORMAT_1_LAYOUT = {
    "Evidence": "observations logs",
    "Observation": """source global_id schedd cluster proc status submit_time seen_time last_status status_time
        universe owner group batch counted_elsewhere start_time first_start_time previous_start_time
        execute_time shadow_start_time completion_time vacate_time vacate_code hold_code reason
        exit_code exit_signal total_wall_seconds last_wall_seconds user_cpu_seconds system_cpu_seconds
        total_user_cpu_seconds total_system_cpu_seconds starter_seconds total_suspended_seconds
        uncommitted_suspended_seconds committed_suspended_seconds suspend_time shadow_starts job_starts
        reconnects holds transferring host cores gpus requested_gpus gpusaverageusage gpusmemoryusage
        requestmemory residentsetsize virtual_kib machines dag dag_node dagman_id dag_parents job_type
        tags fields""",
    "Machine": "cores hs06_per_core hs06_per_watt watts_per_core",
    "JobLog": "cluster proc events schedd owner batch dag dag_node dagman_id counted_elsewhere is_dagman",
    "Event": """time kind host reason exit_code exit_signal user_cpu_seconds system_cpu_seconds cores gpus
        gpususage requestmemory memoryusage""",
    "RunningJob": """fingerprint cluster proc start_time owner group batch host state cores gpus requested_gpus
        gpu_usage gpu_memory_bytes requested_memory_bytes memory_bytes hs06_per_core watts_per_core tags
        fields earlier_wall_seconds earlier_cpu_seconds suspended_before_seconds suspended_seconds
        suspend_time starter_seconds sample previous_sample broken_rules""",
    "Sample": "time elapsed_seconds active_seconds cpu_seconds system_cpu_seconds",
}

_OLD_LAYOUT = json.dumps({name: fields.split() for name, fields in _FORMAT_1_LAYOUT.items()}, separators=(",", ":"))
_SHARED_COLUMNS = """
    pool TEXT, schedd TEXT, owner TEXT, "group" TEXT, tags TEXT, fields TEXT, cluster INTEGER, proc INTEGER,
    host TEXT, batch TEXT, universe TEXT, dag TEXT, dag_node TEXT, dagman_id INTEGER, job_type TEXT,
    executable TEXT, end_time INTEGER, wall_seconds REAL, suspended_seconds REAL, wait_seconds REAL,
    held_seconds REAL, cpu_seconds REAL, measured_core_seconds REAL, cores REAL, requested_cores REAL,
    gpus REAL, requested_memory_bytes INTEGER, memory_bytes INTEGER, disk_bytes INTEGER,
    requested_disk_bytes INTEGER, allocated_memory_bytes INTEGER, gpu_memory_bytes INTEGER, input_seconds REAL,
    output_seconds REAL, input_bytes INTEGER, output_bytes INTEGER, executing_seconds REAL,
    executing_core_seconds REAL, energy_wh REAL, co2_grams REAL, exit_code INTEGER, exit_signal INTEGER,
    reason TEXT, reason_code INTEGER, reason_subcode INTEGER, cause TEXT, reason_pattern INTEGER"""
_OWN_COLUMNS = {
    "runs": """
    start_time INTEGER, booked_end_time INTEGER, execute_time INTEGER, system_cpu_seconds REAL, gpu_usage REAL,
    hs06_per_core REAL, hs06_per_watt REAL, watts_per_core REAL, outcome TEXT, basis TEXT, attempts INTEGER""",
    "jobs": """
    submit_time INTEGER, status TEXT, runs INTEGER, core_seconds REAL, measured_cpu_seconds REAL,
    energy_core_seconds REAL, virtual_memory_bytes INTEGER, executing_cpu_seconds REAL,
    measured_gpu_seconds REAL, used_gpu_seconds REAL, dag_parents TEXT, is_held_without_run INTEGER""",
}
_RECORD_TABLES = "".join(
    f"""
    DROP INDEX {table}_by_evidence; DROP INDEX {table}_by_stamp; DROP INDEX {table}_by_end;
    ALTER TABLE {table} RENAME TO old_{table};
    CREATE TABLE {table} (id INTEGER PRIMARY KEY AUTOINCREMENT, evidence_id INTEGER NOT NULL, is_ready INTEGER NOT NULL,
        superseded INTEGER NOT NULL, recorded_time INTEGER NOT NULL, owner TEXT, end_time INTEGER, {indexed});
    INSERT INTO sqlite_sequence SELECT '{table}', seq FROM sqlite_sequence WHERE name = 'old_{table}';
    CREATE INDEX {table}_by_end ON {table} (end_time);
    CREATE INDEX {table}_by_owner ON {table} (owner, end_time);
    CREATE TABLE keys_of_{table} (row_id INTEGER, output TEXT, key INTEGER NOT NULL,
        PRIMARY KEY (row_id, output)) WITHOUT ROWID;
    CREATE INDEX keys_of_{table}_by_key ON keys_of_{table} (key);
    """
    for table, indexed in (
        ("runs", "start_time INTEGER, outcome TEXT, cores REAL, wall_seconds REAL"),
        ("jobs", "dag TEXT, dag_node TEXT"),
    )
)

SCRIPT = f"""
    DROP INDEX runs_still_going; DROP INDEX runs_of_unknown_size;
    {_RECORD_TABLES}
    CREATE INDEX runs_by_evidence ON runs (evidence_id, start_time);
    CREATE INDEX runs_by_start ON runs (start_time);
    CREATE INDEX runs_still_going ON runs (evidence_id) WHERE outcome = 'running';
    CREATE INDEX runs_of_unknown_size ON runs (end_time) WHERE cores ISNULL OR wall_seconds ISNULL;
    CREATE INDEX jobs_by_evidence ON jobs (evidence_id);
    CREATE INDEX jobs_by_dag ON jobs (coalesce(dag, '')) WHERE dag_node NOTNULL;
    CREATE TABLE layouts (id INTEGER PRIMARY KEY, names TEXT NOT NULL UNIQUE);
    INSERT INTO layouts VALUES (1, '{_OLD_LAYOUT}');
    ALTER TABLE evidence ADD layout INTEGER NOT NULL DEFAULT 1;
    CREATE TABLE early_evidence (evidence_id INTEGER NOT NULL, layout INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX early_evidence_by_id ON early_evidence (evidence_id);
    CREATE TABLE running (schedd TEXT, job_key INTEGER, layout INTEGER NOT NULL, job BLOB NOT NULL, ad BLOB NOT NULL);
    CREATE UNIQUE INDEX running_by_job ON running (schedd, job_key);
    CREATE TABLE cursors (output TEXT, records TEXT, row_id INTEGER NOT NULL, waiting INTEGER NOT NULL,
        PRIMARY KEY (output, records)) WITHOUT ROWID;
    CREATE TABLE changed_sums (id INTEGER PRIMARY KEY AUTOINCREMENT, pool, schedd, first_time, level, owner,
        UNIQUE (pool, schedd, first_time, level, owner));
    CREATE TABLE dag_links (name TEXT, dag TEXT, schedd TEXT, owner TEXT,
        PRIMARY KEY (name, dag, schedd, owner)) WITHOUT ROWID;
    CREATE INDEX dag_links_by_dag ON dag_links (dag);
    CREATE TABLE dag_files (dag TEXT PRIMARY KEY, name TEXT NOT NULL, body BLOB NOT NULL);
    CREATE INDEX dag_files_by_name ON dag_files (name, dag);
    CREATE TABLE dag_events (dag TEXT, kind TEXT, node TEXT, start_time INTEGER, end_time INTEGER, exit_code INTEGER,
        dagman_id INTEGER, batch TEXT, schedd TEXT, owner TEXT, PRIMARY KEY (dag, kind, node, end_time)) WITHOUT ROWID;
    CREATE TABLE messages (id INTEGER PRIMARY KEY, route TEXT NOT NULL, recipient TEXT, title TEXT NOT NULL,
        body TEXT NOT NULL, is_firing INTEGER NOT NULL, created_time INTEGER NOT NULL, tries INTEGER NOT NULL,
        due_time INTEGER NOT NULL, error TEXT);
    CREATE TABLE digests (since_time INTEGER, until_time INTEGER, reader TEXT, is_confirmed INTEGER NOT NULL,
        PRIMARY KEY (since_time, until_time, reader)) WITHOUT ROWID;
    ALTER TABLE spool RENAME lines TO items; ALTER TABLE spool RENAME gzipped TO body;
    INSERT INTO state SELECT 'spool_items', CAST(total(items) AS INTEGER) FROM spool;
    ALTER TABLE refused RENAME TO old_refused;
    CREATE TABLE refused (id INTEGER PRIMARY KEY AUTOINCREMENT, stream TEXT NOT NULL, name TEXT NOT NULL,
        key INTEGER NOT NULL, body TEXT NOT NULL, reason TEXT NOT NULL, is_expired INTEGER NOT NULL,
        UNIQUE (key, name));
    CREATE INDEX refused_by_expiry ON refused (is_expired);
    INSERT INTO refused SELECT id, replace(origin, 'rollups', 'sums'), series, stamp_ns, line, reason,
        reason LIKE '%retention policy%' FROM old_refused;
    DROP TABLE old_refused
"""


def move_some_rows(sql: Connection) -> tuple[str, int] | None:
    """Returns what is being moved and how many rows are left, or None once all is done.

    Rows are deleted as they are moved, so their space is used again.
    """
    if not sql.execute("SELECT 1 FROM sqlite_master WHERE name = 'rollups'").fetchall():
        return None
    _add_columns(sql)
    for table, step, move in (
        ("old_jobs", "moving jobs", _move_records),
        ("old_runs", "moving runs", _move_records),
        ("live", "moving running jobs", _move_running),
        ("rollups", "moving sums", _move_sums),
    ):
        first_rows = f"SELECT rowid FROM {table} ORDER BY rowid LIMIT {_ROWS_AT_ONCE}"
        ((last_id,),) = sql.execute(f"SELECT max(rowid) FROM ({first_rows})")
        if last_id:
            move(sql, table, last_id)
            sql.execute(f"DELETE FROM {table} WHERE rowid <= ?", (last_id,))
            return step, sql.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
    _move_state(sql)
    for table in ("old_runs", "old_jobs", "live", "stale_days", "rollups"):
        sql.execute(f"DROP TABLE {table}")
    return None


def _state(sql: Connection, key: str, default: Any) -> Any:
    row = sql.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
    return json.loads(row[0]) if row else default


def _add_columns(sql: Connection) -> None:
    """Release 1.1.0 may have begun this upgrade, so some may be there."""
    for table, own_columns in _OWN_COLUMNS.items():
        present = {row[1] for row in sql.execute(f"PRAGMA table_info({table})")}
        for column in f"{_SHARED_COLUMNS}, {own_columns}".split(","):
            if column.split()[0].strip('"') not in present:
                sql.execute(f"ALTER TABLE {table} ADD {column}")
    sql.execute('CREATE TABLE IF NOT EXISTS format1_sums (pool, schedd, first_time, owner, "group", tags, job_type)')


def _move_records(sql: Connection, old_table: str, last_id: int) -> None:
    table, rows = old_table.removeprefix("old_"), f"FROM {old_table} WHERE id <= {last_id}"
    names = [row[1] for row in sql.execute(f"PRAGMA table_info({old_table})") if row[1] not in ("stamp_ns", "first_id")]
    columns = ", ".join(f'"{name}"' for name in names)
    # Format 1 had no slot's memory, so the request stands in for it.
    of_the_job = f"SELECT max(requested_memory_bytes) FROM jobs WHERE jobs.evidence_id = {old_table}.evidence_id"
    has_run = f"cores IS NOT 0 AND {'attempts' if table == 'runs' else 'runs'}"
    sql.execute(
        f"""INSERT INTO {table} (is_ready, allocated_memory_bytes, {columns})
        SELECT stamp_ns NOTNULL, iif({has_run}, coalesce(requested_memory_bytes, ({of_the_job})), NULL),
            {columns} {rows}"""
    )
    sql.execute(
        f"""INSERT INTO keys_of_{table} SELECT id, 'influx', stamp_ns {rows}
        AND stamp_ns NOTNULL AND coalesce(first_id, id) <= ?""",
        (_state(sql, f"offered:{table}", 0),),
    )


def _move_running(sql: Connection, table: str, last_id: int) -> None:
    query = f"SELECT schedd, job_key, run, ad FROM {table} WHERE rowid <= ?"
    for schedd, job_key, run, ad in sql.execute(query, (last_id,)).fetchall():
        # No ad has the fingerprint -1, so the next poll reads the job anew, with the attributes that are new.
        _, *fields, concern = msgspec.msgpack.decode(run)
        job = msgspec.msgpack.encode([-1, *fields, concern and {concern[0]: concern[1]}])
        sql.execute("INSERT INTO running VALUES (?, ?, 1, ?, ?)", (schedd, job_key, job, ad))


def _move_sums(sql: Connection, table: str, last_id: int) -> None:
    """Keep which points InfluxDB may have, and mark those that it has yet to get."""
    query = f"""SELECT series, stamp_ns / 1000000000,
        id > ? OR stamp_ns / 86400000000000 IN (SELECT day FROM stale_days) FROM {table} WHERE id <= ?"""
    for series, first_time, is_due in sql.execute(query, (_state(sql, "delivered:rollups", 0), last_id)).fetchall():
        measurement, *pairs = re.split(r"(?<!\\),", series)
        tags = {name: unquote(value.replace("\\", "")) for name, _, value in (pair.partition("=") for pair in pairs)}
        pool, schedd, owner, group, job_type = (
            "" if (value := tags.pop(name, "none")) == "none" else value
            for name in ("pool", "schedd", "owner", "group", "job_type")
        )
        if measurement.endswith("hourly"):
            site_tags = msgspec.json.encode(tags, order="sorted").decode() if tags else ""
            point = pool, schedd, first_time, owner, group, site_tags, job_type
            sql.execute("INSERT INTO format1_sums VALUES (?, ?, ?, ?, ?, ?, ?)", point)
        if is_due:
            sql.execute(
                "REPLACE INTO changed_sums (pool, schedd, first_time, level, owner) VALUES (?, ?, ?, 3600, ?)",
                (pool, schedd, first_time, owner),
            )


def _move_state(sql: Connection) -> None:
    for table in ("runs", "jobs"):
        if delivered_id := _state(sql, f"delivered:{table}", 0):
            waiting = f"SELECT count(*) FROM {table} WHERE id > ?2 AND is_ready"
            sql.execute(f"INSERT INTO cursors VALUES ('influx', ?1, ?2, ({waiting}))", (table, delivered_id))
    # A ledger that had replaced a lost one kept off the sums before these times.
    floor_time = max(_state(sql, "rollup_floors", {}).values(), default=0)
    sql.execute(
        """WITH RECURSIVE spans (pool, schedd, owner, day, last_day) AS (
            SELECT pool, schedd, owner, start_time / 86400, end_time / 86400 FROM runs WHERE NOT superseded
            UNION SELECT pool, schedd, owner, end_time / 86400, 0 FROM jobs WHERE NOT superseded
            UNION SELECT pool, schedd, owner, day + 1, last_day FROM spans WHERE day < last_day
        ) REPLACE INTO changed_sums (pool, schedd, first_time, level, owner)
        SELECT coalesce(pool, ''), coalesce(schedd, ''), day * 86400, 86400, coalesce(owner, '') FROM spans
        WHERE day IN (SELECT day FROM stale_days) OR day * 86400 <= ?""",
        (floor_time,),
    )
    values = {"alerts": list(map(_alert, _state(sql, "alerts", []))), "is_from_format1": True}
    if floor_time:
        values["unbroken_since_time"] = floor_time
    if pruned_time := _state(sql, "pruned_until_time", 0):
        values["whole_sums_since_time"] = pruned_time + 1
    for key, text in sql.execute("SELECT key, value FROM state").fetchall():
        kind, _, name = key.partition(":")
        if kind == "layout":
            dag = json.loads(text)["dag"]
            sql.execute("REPLACE INTO dag_files VALUES (?, ?, ?)", (dag, dag.rpartition("/")[2], text))
        elif kind == "accounts":
            values[f"totals:{name}"] = [(account, {}) for account in json.loads(text)]
        elif kind == "notifications":
            sql.executemany(
                "INSERT INTO messages VALUES (NULL, :route, NULL, :title, :body, :is_firing, :time, 0, 0, NULL)",
                [message | {"route": key, "time": int(time.time())} for message in json.loads(text)],
            )
    sql.executemany("REPLACE INTO state VALUES (?, ?)", [(key, json.dumps(value)) for key, value in values.items()])


def _alert(old: dict[str, Any]) -> dict[str, Any]:
    """An alert was about an owner's batch, with one finding for each schedd. The next poll fills in its advice."""
    subject = {"kind": "batch", "name": old["batch"], "owner": old["owner"]}
    breaches = {
        schedd: [
            {
                "subject": subject,
                "group": found["group"],
                "jobs": found["jobs"],
                "worst_job_ids": [job_id for _, job_id in found["worst"]],
                "summary": f"Running jobs affected: {found['jobs']}.",
                "wasted_core_seconds": found["wasted_core_seconds"] / len(found["rules"]),
                "min_wasted_core_seconds": found["min_wasted_core_seconds"],
                "rule": rule,
            }
            for rule in found["rules"]
        ]
        for schedd, found in old["findings"].items()
    }
    rules = sorted({rule for found in old["findings"].values() for rule in found["rules"]})
    announced_time = old["announced_time"]
    cooling = (rules or ["low_efficiency", "stalled", "overuse"]) if announced_time else []
    return {
        "subject": subject,
        "breaches": breaches,
        "clear_times": old["clear_times"],
        "is_firing": old["is_firing"],
        "since_time": announced_time if old["is_announced"] else None,
        "announced_rules": rules if old["is_announced"] else [],
        "announced_times": dict.fromkeys(cooling, announced_time),
        "groups": [],
    }
