-- From format 2, of release 1.1.0, to format 3: doubts, columns for the state, and rollups that are only a cache.

ALTER TABLE runs ADD remote_pool TEXT;
ALTER TABLE runs ADD doubt TEXT;
ALTER TABLE runs ADD stalled_seconds REAL;
ALTER TABLE runs ADD series BLOB;
ALTER TABLE runs ADD peak_used_cores REAL;
ALTER TABLE runs ADD quiet_seconds REAL;
ALTER TABLE runs ADD sized_memory_bytes INTEGER;
ALTER TABLE runs ADD own_memory_bytes INTEGER;
ALTER TABLE runs ADD sized_disk_bytes INTEGER;
ALTER TABLE runs ADD own_disk_bytes INTEGER;
ALTER TABLE jobs ADD sized_memory_bytes INTEGER;
ALTER TABLE jobs ADD own_memory_bytes INTEGER;
ALTER TABLE jobs ADD sized_disk_bytes INTEGER;
ALTER TABLE jobs ADD own_disk_bytes INTEGER;
ALTER TABLE jobs ADD remote_pool TEXT;
ALTER TABLE jobs ADD doubt TEXT;
ALTER TABLE running ADD is_doubtful INTEGER NOT NULL DEFAULT 0;
CREATE INDEX running_in_doubt ON running (schedd, job_key) WHERE is_doubtful;
DROP INDEX IF EXISTS runs_by_wait;
CREATE INDEX IF NOT EXISTS runs_by_length ON runs (length(end_time - start_time), end_time, start_time);
CREATE INDEX IF NOT EXISTS runs_by_wait_start ON runs (start_time - CAST(wait_seconds - coalesce(held_seconds, 0) AS INTEGER))
    WHERE cores AND CAST(wait_seconds - coalesce(held_seconds, 0) AS INTEGER) > 0;
CREATE INDEX IF NOT EXISTS runs_without_memory ON runs (end_time) WHERE allocated_memory_bytes ISNULL AND cores;
CREATE INDEX IF NOT EXISTS runs_lost ON runs (end_time) WHERE cause NOTNULL;
CREATE INDEX IF NOT EXISTS unfinished_jobs ON jobs (end_time) WHERE status NOT IN ('completed', 'removed');
CREATE INDEX IF NOT EXISTS doubtful_jobs ON jobs (end_time) WHERE doubt NOTNULL;
CREATE INDEX IF NOT EXISTS jobs_held_without_run ON jobs (end_time) WHERE is_held_without_run;
ALTER TABLE changed_sums RENAME TO old_changed_sums;
CREATE TABLE ledger_state (
    name TEXT PRIMARY KEY,
    upgrade_steps TEXT,
    birth TEXT,
    offers INTEGER,
    unbroken_since_time REAL,
    pruned_until_time INTEGER,
    whole_sums_since_time INTEGER,
    merged_span TEXT,
    rollups_checksum INTEGER,
    rolled_up_run_id INTEGER,
    rolled_up_job_id INTEGER,
    spool_items INTEGER,
    spool_bytes INTEGER,
    dropped_points INTEGER
);
CREATE TABLE collectors (name TEXT PRIMARY KEY, pool TEXT, listings TEXT);
CREATE TABLE pools (name TEXT PRIMARY KEY, slots TEXT, machines TEXT, daemons TEXT, nodes TEXT);
CREATE TABLE history_dirs (name TEXT PRIMARY KEY, since_ns INTEGER);
CREATE TABLE arrivals (schedd TEXT, cluster INTEGER, time INTEGER NOT NULL, PRIMARY KEY (schedd, cluster)) WITHOUT ROWID;
CREATE TABLE group_spellings (name TEXT PRIMARY KEY, spelling TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE unreadable_jobs (evidence_id INTEGER PRIMARY KEY, job_id TEXT NOT NULL, schedd TEXT, owner TEXT,
    first_time INTEGER NOT NULL, last_time INTEGER NOT NULL);
CREATE TABLE stale_days (cache TEXT, first_time INTEGER, changes INTEGER NOT NULL,
    PRIMARY KEY (cache, first_time)) WITHOUT ROWID;
CREATE TABLE changed_sums (id INTEGER PRIMARY KEY AUTOINCREMENT, pool TEXT, schedd TEXT, first_time INTEGER, owner TEXT,
    UNIQUE (pool, schedd, first_time, owner));
CREATE TABLE sent_sums (pool TEXT, schedd TEXT, first_time INTEGER, owner TEXT, "group" TEXT, tags TEXT, job_type TEXT,
    PRIMARY KEY (pool, schedd, first_time, owner, "group", tags, job_type)) WITHOUT ROWID;
CREATE TABLE pruned_sums (
    pool TEXT, schedd TEXT, first_time INTEGER, owner TEXT, "group" TEXT, tags TEXT, job_type TEXT,
    jobs, runs, core_seconds, cpu_seconds, measured_cpu_seconds, measured_core_seconds, gpu_seconds, hs06_seconds,
    hs06_core_seconds, energy_wh, energy_core_seconds, co2_grams, evicted_core_seconds, held_core_seconds,
    failed_core_seconds, removed_core_seconds, interrupted_core_seconds, measured_gpu_seconds, used_gpu_seconds,
    memory_byte_seconds, measured_memory_byte_seconds, used_memory_byte_seconds, input_seconds, output_seconds,
    PRIMARY KEY (pool, schedd, first_time, owner, "group", tags, job_type)
) WITHOUT ROWID;
CREATE TABLE influx_state (name TEXT PRIMARY KEY, withheld TEXT, job_types TEXT, read_back_mark TEXT, taken_over TEXT,
    rechecked_time INTEGER);
CREATE TABLE influx_origins (name TEXT PRIMARY KEY, read_back_mark TEXT);
CREATE TABLE alerts (subject TEXT, breaches TEXT, clear_times TEXT, is_firing INTEGER, since_time INTEGER,
    announced_rules TEXT, announced_times TEXT, groups TEXT, told_time INTEGER, escalation INTEGER);
CREATE TABLE silences (id INTEGER PRIMARY KEY AUTOINCREMENT, since_time INTEGER, until_time INTEGER, comment TEXT,
    author TEXT, owner TEXT, batch TEXT, host TEXT, rule TEXT);

-- The sums. A ledger that comes from format 1 has the first table, and any other has the next two.
CREATE TABLE IF NOT EXISTS format1_sums (pool, schedd, first_time, owner, "group", tags, job_type);
CREATE TABLE IF NOT EXISTS job_sums (level, pool, schedd, first_time, owner, "group", tags, job_type, is_pruned, jobs);
CREATE TABLE IF NOT EXISTS usage_sums (
    level, pool, schedd, first_time, owner, "group", tags, job_type, is_pruned, outcome, runs, core_seconds,
    cpu_seconds, measured_cpu_seconds, measured_core_seconds, gpu_seconds, hs06_seconds, hs06_core_seconds,
    energy_wh, energy_core_seconds, co2_grams, measured_gpu_seconds, used_gpu_seconds, memory_byte_seconds,
    measured_memory_byte_seconds, used_memory_byte_seconds, input_seconds, output_seconds
);
INSERT OR IGNORE INTO changed_sums (pool, schedd, first_time, owner)
SELECT pool, schedd, first_time / 86400 * 86400, iif(owner = 'none', '', owner) FROM old_changed_sums ORDER BY id;
INSERT OR IGNORE INTO sent_sums SELECT * FROM format1_sums;
WITH hours AS (
    SELECT pool, schedd, first_time, iif(owner = 'none', '', owner) AS owner, iif("group" = 'none', '', "group") AS "group",
        tags, job_type
    FROM (SELECT level, pool, schedd, first_time, owner, "group", tags, job_type FROM usage_sums
        UNION ALL SELECT level, pool, schedd, first_time, owner, "group", tags, job_type FROM job_sums)
    WHERE level = 3600
)
INSERT OR IGNORE INTO sent_sums SELECT pool, schedd, first_time, owner, "group", tags, '' FROM hours
UNION ALL SELECT pool, schedd, first_time, owner, "group", '', job_type FROM hours
WHERE job_type IN (SELECT type.value FROM state, json_each(state.value) AS type WHERE state.key = 'tagged_job_types')
UNION ALL SELECT pool, schedd, first_time, owner, "group", '', 'other' FROM hours
WHERE job_type != '' AND job_type NOT IN (SELECT type.value FROM state, json_each(state.value) AS type WHERE state.key = 'tagged_job_types')
    AND EXISTS (SELECT 1 FROM state WHERE key = 'tagged_job_types');
INSERT INTO pruned_sums SELECT
    pool, schedd, first_time, owner, "group", tags, job_type, 0, sum(runs), sum(core_seconds), sum(cpu_seconds),
    sum(measured_cpu_seconds), sum(measured_core_seconds), sum(gpu_seconds), sum(hs06_seconds),
    sum(hs06_core_seconds), sum(energy_wh), sum(energy_core_seconds), sum(co2_grams),
    total(iif(outcome = 'evicted', core_seconds, 0)), total(iif(outcome = 'held', core_seconds, 0)),
    total(iif(outcome = 'failed', core_seconds, 0)), total(iif(outcome = 'removed', core_seconds, 0)),
    total(iif(outcome IN ('lost', 'not_started', 'unknown'), core_seconds, 0)), sum(measured_gpu_seconds),
    sum(used_gpu_seconds), sum(memory_byte_seconds), sum(measured_memory_byte_seconds),
    sum(used_memory_byte_seconds), sum(input_seconds), sum(output_seconds)
FROM usage_sums WHERE level = 3600 AND is_pruned GROUP BY 1, 2, 3, 4, 5, 6, 7;
INSERT INTO pruned_sums (pool, schedd, first_time, owner, "group", tags, job_type, jobs)
SELECT pool, schedd, first_time, owner, "group", tags, job_type, jobs FROM job_sums WHERE level = 3600 AND is_pruned
ON CONFLICT (pool, schedd, first_time, owner, "group", tags, job_type) DO UPDATE SET jobs = excluded.jobs;

-- The state.
INSERT INTO ledger_state (name, upgrade_steps, birth, offers, unbroken_since_time, pruned_until_time,
    whole_sums_since_time, spool_items, spool_bytes, dropped_points)
SELECT '',
    iif(EXISTS (SELECT 1 FROM state WHERE key = 'is_from_format1'),
        '["classify", "link_dags", "join_groups"]', '["join_groups"]'),
    (SELECT value FROM state WHERE key = 'birth_file'),
    (SELECT value FROM state WHERE key = 'offers'),
    (SELECT value FROM state WHERE key = 'unbroken_since_time'),
    (SELECT value FROM state WHERE key = 'pruned_until_time'),
    (SELECT value FROM state WHERE key = 'whole_sums_since_time'),
    (SELECT value FROM state WHERE key = 'spool_items'),
    (SELECT value FROM state WHERE key = 'spool_bytes'),
    (SELECT value FROM state WHERE key = 'dropped_points');
INSERT INTO influx_state (name, withheld, job_types, read_back_mark) SELECT '',
    (SELECT value FROM state WHERE key = 'withheld_sums'),
    (SELECT value FROM state WHERE key = 'tagged_job_types'),
    (SELECT json_extract(value, '$') FROM state WHERE key = 'all_read_back');
INSERT INTO influx_origins SELECT substr(key, 11), json_extract(value, '$') FROM state WHERE key GLOB 'read_back:*';
INSERT INTO collectors (name, listings) SELECT substr(key, 10), value FROM state WHERE key GLOB 'listings:*';
INSERT INTO history_dirs SELECT substr(key, 14), value FROM state WHERE key GLOB 'cursor:files:*';
INSERT INTO pools (name, slots, machines) SELECT pool.key, pool.value,
    (SELECT own.value FROM state, json_each(state.value) AS own WHERE state.key = 'machines' AND own.key = pool.key)
FROM state, json_each(state.value) AS pool WHERE state.key = 'latest_slots';
INSERT INTO alerts SELECT
    json_extract(alert.value, '$.subject'), json_extract(alert.value, '$.breaches'),
    json_extract(alert.value, '$.clear_times'), json_extract(alert.value, '$.is_firing'),
    json_extract(alert.value, '$.since_time'), json_extract(alert.value, '$.announced_rules'),
    json_extract(alert.value, '$.announced_times'), json_extract(alert.value, '$.groups'), NULL, 0
FROM state, json_each(state.value) AS alert WHERE state.key = 'alerts';
INSERT INTO sqlite_sequence SELECT 'silences', CAST(value AS INTEGER) FROM state WHERE key = 'last_silence_id';
INSERT INTO silences SELECT
    json_extract(silence.value, '$.id'), json_extract(silence.value, '$.since_time'),
    json_extract(silence.value, '$.until_time'), json_extract(silence.value, '$.comment'),
    json_extract(silence.value, '$.author'), json_extract(silence.value, '$.owner'),
    json_extract(silence.value, '$.batch'), json_extract(silence.value, '$.host'),
    json_extract(silence.value, '$.rule')
FROM state, json_each(state.value) AS silence WHERE state.key = 'silences';

-- A cursor named its records by GlobalJobId, which an owner can edit. Now it has their cluster and process.
CREATE TEMP TABLE old_cursors AS
SELECT key, time, rtrim(substr(head, length(rtrim(head, '0123456789.')) + 1), '.') AS id FROM (
    SELECT key, time,
        iif(rtrim(global_id, '0123456789') GLOB '*#', rtrim(rtrim(global_id, '0123456789'), '#'), global_id) AS head
    FROM (SELECT state.key, json_extract(record.value, '$[0]') AS global_id, json_extract(record.value, '$[1]') AS time
        FROM state, json_each(state.value) AS record WHERE state.key GLOB 'cursor:[eh]*')
);
ALTER TABLE schedds ADD first_poll_time INTEGER;
ALTER TABLE schedds ADD polled_span TEXT;
ALTER TABLE schedds ADD first_answer_time INTEGER;
ALTER TABLE schedds ADD stopped_since_time INTEGER;
ALTER TABLE schedds ADD options_checksum INTEGER;
ALTER TABLE schedds ADD history_cursor TEXT;
ALTER TABLE schedds ADD epoch_cursor TEXT;
ALTER TABLE schedds ADD former_names TEXT;
ALTER TABLE schedds ADD version TEXT;
ALTER TABLE schedds ADD flocking TEXT;
ALTER TABLE schedds ADD health TEXT;
ALTER TABLE schedds ADD totals TEXT;
ALTER TABLE schedds ADD waiting TEXT;
ALTER TABLE schedds ADD examined TEXT;
ALTER TABLE schedds ADD has_had_sizes INTEGER;
ALTER TABLE gauges ADD first_time INTEGER;
ALTER TABLE gauges ADD last_time INTEGER;
-- With no options_checksum, the next poll reads each running job's whole ad, with the attributes that are new.
UPDATE schedds SET
    stopped_since_time = (SELECT value FROM state WHERE key = 'stopped_since:' || name),
    health = (SELECT value FROM state WHERE key = 'health:' || name),
    totals = (SELECT value FROM state WHERE key = 'totals:' || name),
    history_cursor = (
        SELECT json_group_array(json_array(CAST(id AS INTEGER), CAST(substr(id, instr(id, '.') + 1) AS INTEGER), time))
        FROM old_cursors WHERE key = 'cursor:history:' || name),
    epoch_cursor = (
        SELECT json_group_array(json_array(CAST(id AS INTEGER), CAST(substr(id, instr(id, '.') + 1) AS INTEGER), time))
        FROM old_cursors WHERE key = 'cursor:epochs:' || name);

DROP TABLE old_cursors;
DROP TABLE old_changed_sums;
DROP TABLE state;
DROP TABLE format1_sums;
DROP TABLE usage_sums;
DROP TABLE job_sums;
DROP TABLE IF EXISTS allocation_sums;
DROP TABLE IF EXISTS wait_start_sums;
DROP TABLE IF EXISTS wait_end_sums;
DROP TABLE IF EXISTS wait_length_sums;
DROP TABLE IF EXISTS owner_figures;
DROP TABLE IF EXISTS batch_figures;
DROP TABLE IF EXISTS failures_by_owner;
DROP TABLE IF EXISTS failures_by_host;
DROP TABLE IF EXISTS failures_by_batch;
DROP TABLE IF EXISTS hold_sums;
DROP TABLE IF EXISTS host_evidence;
DROP TABLE IF EXISTS stale_host_days;
