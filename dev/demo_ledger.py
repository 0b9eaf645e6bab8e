"""Fill a ledger with the made-up pool: its runs, machines, quotas, running jobs and alerts."""

import tempfile
import time
from pathlib import Path

from condormeter.collect.importer import Importer
from condormeter.ledger.gauges import MACHINES, latest_slots, note_quotas, note_slots
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.rollups.refreshing import refresh_rollups
from condormeter.ledger.running import RunningStore
from condormeter.ledger.schedds import QUEUE_TIME, QUEUE_TOTALS
from condormeter.ledger.waiting import WAITING_JOBS
from condormeter.model.facts import Status
from condormeter.model.planning.series import AccountShare, Share
from condormeter.model.running.totals import queue_totals
from condormeter.model.runs.evidence import Source, job_key
from condormeter.model.waiting import IdRange, WaitingJobs, gathered
from condormeter.settings.sections import Settings
from condormeter.sources.files.input_file import LogOptions
from dev.alert_watch import AlertWatch
from dev.made_up import DAY, HOUR, save
from dev.made_up_pool import OWNERS, QUOTAS, SCHEDD, MadeUpPool
from dev.stand_in import as_classad

CONFIG = """
[web]
banner = "A demonstration: the owners, jobs and prices of ap.made-up.example are made up."

[billing]
currency = "EUR"
issuer = "The made-up computing centre"

[[prices]]
since = 2020-01-01
core_hour = 0.02
gpu_hour = 0.50
memory_gib_hour = 0.001
"""
_WATCHED_SECONDS = 3 * HOUR


def _waiting(batch, proc):
    key = job_key(batch.cluster, proc)
    ids = [IdRange(key, key, 1, batch.submit_time)]
    return WaitingJobs(batch.owner, OWNERS[batch.owner], Status.IDLE, 1, batch.cores, batch=batch.name, ids=ids)


def fill_ledger(state_dir, days):
    """Returns the settings' file."""
    now = int(time.time())
    pool = MadeUpPool(now - days * DAY, days, has_troubles=True)
    with open_ledger(state_dir) as ledger, tempfile.TemporaryDirectory() as directory:
        ledger.sql.execute("PRAGMA synchronous = OFF")
        watch, first_time = AlertWatch(ledger, Settings(), SCHEDD), now - _WATCHED_SECONDS
        files = [
            save(
                Path(directory, "history"),
                *(attempt.end_ad() for attempt in pool.attempts if attempt.end <= first_time),
            ),
            save(Path(directory, "slots"), *pool.slot_ads()),
        ]
        Importer(ledger, Settings(pool_name="made-up"), LogOptions(), print).run(files, lambda *_: None)
        ((_, _, capacity),) = (slots for slots in latest_slots(ledger) if slots[0] == "made-up")
        shares = [AccountShare(group, None, Share(quota_cores=cores)) for group, cores in QUOTAS.items()]
        with ledger.transaction():
            for hour_time in range(pool.first_time, now + 1, HOUR):
                note_slots(ledger, "made-up", hour_time, capacity, MACHINES.by_name(ledger)["made-up"])
                note_quotas(ledger, "made-up", hour_time, shares, {})
        for poll_time in range(first_time, now + 1, 900):
            watch.record(attempt.end_ad() for attempt in pool.attempts if poll_time - 900 < attempt.end <= poll_time)
            queue = [
                attempt.queue_ad(poll_time) for attempt in pool.attempts if attempt.start <= poll_time < attempt.end
            ]
            watch.poll(poll_time, queue)
        with ledger.transaction():
            ads = [watch.reader.read(as_classad(ad), Source.QUEUE) for ad in queue]
            RunningStore(ledger, SCHEDD).save(list(zip(watch.running.values(), ads, strict=True)))
            QUEUE_TIME.put(ledger, now, SCHEDD)
            WAITING_JOBS.put(ledger, idle := gathered([_waiting(*job) for job in pool.waiting]), SCHEDD)
            QUEUE_TOTALS.put(ledger, list(queue_totals(watch.running.values(), idle).items()), SCHEDD)
        refresh_rollups(ledger)
    (config := Path(state_dir, "condormeter.toml")).write_text(f'state_dir = "{Path(state_dir).resolve()}"\n{CONFIG}')
    return config
