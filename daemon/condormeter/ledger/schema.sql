-- Today's tables. A new ledger is made from this file, and migrations/ bring an older one to the same shape.
-- A text column that holds several values has them as JSON. The rollups are a cache: rollups/subjects.py declares them.

-- It has one row.
CREATE TABLE ledger_state (
    name TEXT PRIMARY KEY,
    upgrade_steps TEXT,             -- What an upgrade has yet to work out from the records.
    birth TEXT,                     -- The inode and birth time of a file beside the ledger. A copy has others.
    offers INTEGER,                 -- How many batches outputs have been given. A restored ledger has fewer.
    unbroken_since_time REAL,       -- When the ledger was made, or last restored.
    pruned_until_time INTEGER,      -- The end of the latest job that was pruned.
    whole_sums_since_time INTEGER,  -- Earlier sums lack pruned records, so no output gets them.
    merged_span TEXT,               -- For a temporary merge of ledgers: the first and last ends in those.
    rollups_checksum INTEGER,       -- Of the rollups' declarations. If it changes, they are made anew.
    rolled_up_run_id INTEGER,       -- The rollups hold the runs and the jobs up to these ids.
    rolled_up_job_id INTEGER,
    spool_items INTEGER,
    spool_bytes INTEGER,
    dropped_points INTEGER
);

-- EVIDENCE: all that was seen of each job

-- The field names of stored structs, so that no stored value depends on their order.
CREATE TABLE layouts (id INTEGER PRIMARY KEY, names TEXT NOT NULL UNIQUE);
CREATE TABLE evidence (id INTEGER PRIMARY KEY AUTOINCREMENT, job_key INTEGER NOT NULL, schedd TEXT, body BLOB NOT NULL,
    layout INTEGER NOT NULL DEFAULT 1);
CREATE INDEX evidence_by_job ON evidence (job_key, schedd);
-- The early ads of a job with very many runs are set aside, so that one more run stays cheap.
CREATE TABLE early_evidence (evidence_id INTEGER NOT NULL, layout INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX early_evidence_by_id ON early_evidence (evidence_id);
-- The jobs that ran at each schedd's latest poll, each with its latest ad.
CREATE TABLE running (schedd TEXT, job_key INTEGER, layout INTEGER NOT NULL, job BLOB NOT NULL, ad BLOB NOT NULL,
    is_doubtful INTEGER NOT NULL DEFAULT 0);
CREATE UNIQUE INDEX running_by_job ON running (schedd, job_key);
CREATE INDEX running_in_doubt ON running (schedd, job_key) WHERE is_doubtful;
-- Jobs whose last run awaits better evidence.
CREATE TABLE unsettled (evidence_id INTEGER PRIMARY KEY, schedd TEXT, polls INTEGER NOT NULL);
-- Jobs whose evidence could not be made into records.
CREATE TABLE unreadable_jobs (evidence_id INTEGER PRIMARY KEY, job_id TEXT NOT NULL, schedd TEXT, owner TEXT,
    first_time INTEGER NOT NULL, last_time INTEGER NOT NULL);

-- RECORDS: what follows from the evidence. model/facts.py explains the columns.
-- A changed row is deleted and inserted again, so one id says how far an output or a rollup has come.

CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, evidence_id INTEGER NOT NULL, is_ready INTEGER NOT NULL,
    superseded INTEGER NOT NULL, recorded_time INTEGER NOT NULL,
    pool TEXT, schedd TEXT, owner TEXT, "group" TEXT, tags TEXT, fields TEXT, cluster INTEGER, proc INTEGER,
    host TEXT, batch TEXT, universe TEXT, dag TEXT, dag_node TEXT, dagman_id INTEGER, job_type TEXT,
    executable TEXT, end_time INTEGER, wall_seconds REAL, suspended_seconds REAL, wait_seconds REAL,
    held_seconds REAL, cpu_seconds REAL, measured_core_seconds REAL, cores REAL, requested_cores REAL, gpus REAL,
    requested_memory_bytes INTEGER, memory_bytes INTEGER, disk_bytes INTEGER, requested_disk_bytes INTEGER,
    allocated_memory_bytes INTEGER, gpu_memory_bytes INTEGER, input_seconds REAL, output_seconds REAL,
    input_bytes INTEGER, output_bytes INTEGER, executing_seconds REAL, executing_core_seconds REAL, energy_wh REAL,
    co2_grams REAL, exit_code INTEGER, exit_signal INTEGER, reason TEXT, reason_code INTEGER,
    reason_subcode INTEGER, cause TEXT, reason_pattern INTEGER, remote_pool TEXT, doubt TEXT,
    start_time INTEGER, booked_end_time INTEGER, execute_time INTEGER, system_cpu_seconds REAL, gpu_usage REAL,
    hs06_per_core REAL, hs06_per_watt REAL, watts_per_core REAL, outcome TEXT, basis TEXT, attempts INTEGER,
    stalled_seconds REAL, series BLOB, peak_used_cores REAL, quiet_seconds REAL,
    sized_memory_bytes INTEGER, own_memory_bytes INTEGER, sized_disk_bytes INTEGER, own_disk_bytes INTEGER
);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, evidence_id INTEGER NOT NULL, is_ready INTEGER NOT NULL,
    superseded INTEGER NOT NULL, recorded_time INTEGER NOT NULL,
    pool TEXT, schedd TEXT, owner TEXT, "group" TEXT, tags TEXT, fields TEXT, cluster INTEGER, proc INTEGER,
    host TEXT, batch TEXT, universe TEXT, dag TEXT, dag_node TEXT, dagman_id INTEGER, job_type TEXT,
    executable TEXT, end_time INTEGER, wall_seconds REAL, suspended_seconds REAL, wait_seconds REAL,
    held_seconds REAL, cpu_seconds REAL, measured_core_seconds REAL, cores REAL, requested_cores REAL, gpus REAL,
    requested_memory_bytes INTEGER, memory_bytes INTEGER, disk_bytes INTEGER, requested_disk_bytes INTEGER,
    allocated_memory_bytes INTEGER, gpu_memory_bytes INTEGER, input_seconds REAL, output_seconds REAL,
    input_bytes INTEGER, output_bytes INTEGER, executing_seconds REAL, executing_core_seconds REAL, energy_wh REAL,
    co2_grams REAL, exit_code INTEGER, exit_signal INTEGER, reason TEXT, reason_code INTEGER,
    reason_subcode INTEGER, cause TEXT, reason_pattern INTEGER, remote_pool TEXT, doubt TEXT,
    submit_time INTEGER, status TEXT, runs INTEGER, core_seconds REAL, measured_cpu_seconds REAL,
    energy_core_seconds REAL, virtual_memory_bytes INTEGER, executing_cpu_seconds REAL, measured_gpu_seconds REAL,
    used_gpu_seconds REAL, dag_parents TEXT, is_held_without_run INTEGER,
    sized_memory_bytes INTEGER, own_memory_bytes INTEGER, sized_disk_bytes INTEGER, own_disk_bytes INTEGER
);
CREATE INDEX runs_by_evidence ON runs (evidence_id, start_time);
CREATE INDEX runs_by_start ON runs (start_time);
CREATE INDEX runs_by_end ON runs (end_time);
CREATE INDEX runs_by_owner ON runs (owner, end_time);
CREATE INDEX runs_still_going ON runs (evidence_id) WHERE outcome = 'running';
CREATE INDEX runs_of_unknown_size ON runs (end_time) WHERE cores ISNULL OR wall_seconds ISNULL;
CREATE INDEX jobs_by_evidence ON jobs (evidence_id);
CREATE INDEX jobs_by_end ON jobs (end_time);
CREATE INDEX jobs_by_owner ON jobs (owner, end_time);
CREATE INDEX jobs_by_dag ON jobs (coalesce(dag, '')) WHERE dag_node NOTNULL;
CREATE INDEX runs_by_length ON runs (length(end_time - start_time), end_time, start_time);
CREATE INDEX runs_by_wait_start ON runs (start_time - CAST(wait_seconds - coalesce(held_seconds, 0) AS INTEGER))
    WHERE cores AND CAST(wait_seconds - coalesce(held_seconds, 0) AS INTEGER) > 0;
CREATE INDEX runs_without_memory ON runs (end_time) WHERE allocated_memory_bytes ISNULL AND cores;
CREATE INDEX runs_lost ON runs (end_time) WHERE cause NOTNULL;
CREATE INDEX unfinished_jobs ON jobs (end_time) WHERE status NOT IN ('completed', 'removed');
CREATE INDEX doubtful_jobs ON jobs (end_time) WHERE doubt NOTNULL;
CREATE INDEX jobs_held_without_run ON jobs (end_time) WHERE is_held_without_run;
-- Days whose `rollups`, or whose comparison of `hosts`, must be worked out again.
CREATE TABLE stale_days (cache TEXT, first_time INTEGER, changes INTEGER NOT NULL,
    PRIMARY KEY (cache, first_time)) WITHOUT ROWID;

-- THE POOL

CREATE TABLE schedds (
    name TEXT PRIMARY KEY,
    pool TEXT,
    queue_time INTEGER,          -- The schedd's clock at its latest poll.
    first_poll_time INTEGER,
    polled_span TEXT,            -- The latest stretch in which polls followed each other closely.
    first_answer_time INTEGER,   -- The schedd's clock as the latest poll began.
    stopped_since_time INTEGER,  -- A job that stopped before then has been seen.
    options_checksum INTEGER,    -- Of the settings with which its running jobs were read.
    history_cursor TEXT,         -- The newest records that have been read.
    epoch_cursor TEXT,
    former_names TEXT,
    version TEXT,                -- Of its HTCondor.
    flocking TEXT,
    health TEXT,
    totals TEXT,                 -- Of its queue, by owner and group.
    waiting TEXT,                -- Its jobs that have no slot, by batch and request.
    examined TEXT,               -- Why each kind of them waits.
    has_had_sizes INTEGER        -- Whether it has ever advertised a policy that sizes jobs.
) WITHOUT ROWID;
CREATE TABLE collectors (name TEXT PRIMARY KEY, pool TEXT, listings TEXT);
CREATE TABLE pools (name TEXT PRIMARY KEY, slots TEXT, machines TEXT, daemons TEXT, nodes TEXT);
-- Each PER_JOB_HISTORY_DIR, with the time from which its files are new.
CREATE TABLE history_dirs (name TEXT PRIMARY KEY, since_ns INTEGER);
-- Hour by hour, each schedd's highest cluster. A higher one came later, whatever its ad says.
CREATE TABLE arrivals (schedd TEXT, cluster INTEGER, time INTEGER NOT NULL, PRIMARY KEY (schedd, cluster)) WITHOUT ROWID;
-- The one spelling of each group, by its name in lower case.
CREATE TABLE group_spellings (name TEXT PRIMARY KEY, spelling TEXT NOT NULL) WITHOUT ROWID;
-- What a schedd's history had forgotten before it was read.
CREATE TABLE gaps (id INTEGER PRIMARY KEY, schedd TEXT, kind TEXT, after_time INTEGER, before_time INTEGER, cause TEXT,
    filled INTEGER NOT NULL DEFAULT 0);
-- Hourly means of what only a poll can see: slots, quotas and waiting jobs.
CREATE TABLE gauges (name TEXT, hour_time INTEGER, source TEXT, total REAL NOT NULL, readings INTEGER NOT NULL,
    first_time INTEGER, last_time INTEGER,
    PRIMARY KEY (name, hour_time, source)) WITHOUT ROWID;

-- DAGS

-- An index of DAGs by all that can name one.
CREATE TABLE dag_links (name TEXT, dag TEXT, schedd TEXT, owner TEXT, PRIMARY KEY (name, dag, schedd, owner)) WITHOUT ROWID;
CREATE INDEX dag_links_by_dag ON dag_links (dag);
CREATE TABLE dag_files (dag TEXT PRIMARY KEY, name TEXT NOT NULL, body BLOB NOT NULL);
CREATE INDEX dag_files_by_name ON dag_files (name, dag);
CREATE TABLE dag_events (dag TEXT, kind TEXT, node TEXT, start_time INTEGER, end_time INTEGER, exit_code INTEGER,
    dagman_id INTEGER, batch TEXT, schedd TEXT, owner TEXT, PRIMARY KEY (dag, kind, node, end_time)) WITHOUT ROWID;

-- THE OUTBOX

-- How far each output has come in runs and in jobs.
CREATE TABLE cursors (output TEXT, records TEXT, row_id INTEGER NOT NULL, waiting INTEGER NOT NULL,
    PRIMARY KEY (output, records)) WITHOUT ROWID;
-- Each output's own key for a record, which the record's later versions keep.
CREATE TABLE keys_of_runs (row_id INTEGER, output TEXT, key INTEGER NOT NULL, PRIMARY KEY (row_id, output)) WITHOUT ROWID;
CREATE INDEX keys_of_runs_by_key ON keys_of_runs (key);
CREATE TABLE keys_of_jobs (row_id INTEGER, output TEXT, key INTEGER NOT NULL, PRIMARY KEY (row_id, output)) WITHOUT ROWID;
CREATE INDEX keys_of_jobs_by_key ON keys_of_jobs (key);
-- Samples and readings that await delivery, in the output's own encoding.
CREATE TABLE spool (id INTEGER PRIMARY KEY AUTOINCREMENT, is_sample INTEGER NOT NULL, recorded_time INTEGER NOT NULL,
    items INTEGER NOT NULL, bytes INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX spool_by_kind ON spool (is_sample, id, recorded_time, items, bytes);
-- What a server has refused.
CREATE TABLE refused (id INTEGER PRIMARY KEY AUTOINCREMENT, stream TEXT NOT NULL, name TEXT NOT NULL,
    key INTEGER NOT NULL, body TEXT NOT NULL, reason TEXT NOT NULL, is_expired INTEGER NOT NULL, UNIQUE (key, name));
CREATE INDEX refused_by_expiry ON refused (is_expired);
-- Days on which an owner's hourly and daily sums have changed. Here and below, an empty text stands for unknown.
CREATE TABLE changed_sums (id INTEGER PRIMARY KEY AUTOINCREMENT, pool TEXT, schedd TEXT, first_time INTEGER, owner TEXT,
    UNIQUE (pool, schedd, first_time, owner));
-- The hourly sums that an output may have. One whose records have all gone is sent as zero.
CREATE TABLE sent_sums (pool TEXT, schedd TEXT, first_time INTEGER, owner TEXT, "group" TEXT, tags TEXT, job_type TEXT,
    PRIMARY KEY (pool, schedd, first_time, owner, "group", tags, job_type)) WITHOUT ROWID;
-- What pruned records had added to each hour. It is frozen: nothing else is left of them.
CREATE TABLE pruned_sums (
    pool TEXT, schedd TEXT, first_time INTEGER, owner TEXT, "group" TEXT, tags TEXT, job_type TEXT,
    jobs, runs, core_seconds, cpu_seconds, measured_cpu_seconds, measured_core_seconds, gpu_seconds, hs06_seconds,
    hs06_core_seconds, energy_wh, energy_core_seconds, co2_grams, evicted_core_seconds, held_core_seconds,
    failed_core_seconds, removed_core_seconds, interrupted_core_seconds, measured_gpu_seconds, used_gpu_seconds,
    memory_byte_seconds, measured_memory_byte_seconds, used_memory_byte_seconds, input_seconds, output_seconds,
    PRIMARY KEY (pool, schedd, first_time, owner, "group", tags, job_type)
) WITHOUT ROWID;
-- It has one row. A mark names a bucket, and changes when that may know more than the ledger.
CREATE TABLE influx_state (name TEXT PRIMARY KEY, withheld TEXT, job_types TEXT, read_back_mark TEXT, taken_over TEXT,
    rechecked_time INTEGER);
CREATE TABLE influx_origins (name TEXT PRIMARY KEY, read_back_mark TEXT);

-- ALERTS

CREATE TABLE alerts (subject TEXT, breaches TEXT, clear_times TEXT, is_firing INTEGER, since_time INTEGER,
    announced_rules TEXT, announced_times TEXT, groups TEXT, told_time INTEGER, escalation INTEGER);
CREATE TABLE silences (id INTEGER PRIMARY KEY AUTOINCREMENT, since_time INTEGER, until_time INTEGER, comment TEXT,
    author TEXT, owner TEXT, batch TEXT, host TEXT, rule TEXT);
-- Notifications that await their route.
CREATE TABLE messages (id INTEGER PRIMARY KEY, route TEXT NOT NULL, recipient TEXT, title TEXT NOT NULL,
    body TEXT NOT NULL, is_firing INTEGER NOT NULL, created_time INTEGER NOT NULL, tries INTEGER NOT NULL,
    due_time INTEGER NOT NULL, error TEXT);
CREATE TABLE digests (since_time INTEGER, until_time INTEGER, reader TEXT, is_confirmed INTEGER NOT NULL,
    PRIMARY KEY (since_time, until_time, reader)) WITHOUT ROWID;
