"""A year's ledger of any size: one imported day, copied with other times, owners and ids.

Each copy has batches of its own, so that their number grows with the runs. A test holds the result against an import.
"""

import random
import tempfile
from pathlib import Path

from msgspec import structs

from condormeter.collect.importer import Importer
from condormeter.ledger.dags import link_dags
from condormeter.ledger.evidence import EvidenceStore, StoredEvidence
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.rollups.refreshing import make_empty_rollups, refresh_rollups
from condormeter.ledger.tables import JOBS, RUNS
from condormeter.model.runs.evidence import Evidence, Observation, job_key
from condormeter.settings.sections import Settings
from condormeter.sources.files.input_file import LogOptions
from dev.made_up import DAY, HOUR, T0, finished, save

OWNERS, HOSTS, BATCHES, BATCH_JOBS = 200, 500, 25, 100
DAY_RUNS = BATCHES * BATCH_JOBS
YEAR = ("--since", "2026-01-01", "--until", "2027-01-01")
_AD_TIMES = [name for name in Observation.__struct_fields__ if name.endswith("_time")]


def one_day(copy=0, shift_seconds=0):
    """Jobs of one run each. The first batch is a DAG."""
    chance = random.Random(1)
    for number in range(BATCHES):
        cores, gpus = chance.choice([1, 1, 1, 4, 8]), int(number % 12 == 11)
        efficiency, seconds = chance.uniform(0.1, 1), chance.choice([300, HOUR, 3 * HOUR])
        owner, submit_time = (number * 8 + copy) % OWNERS, T0 + shift_seconds + chance.randrange(DAY // 2)
        batch = {"Owner": f"user{owner}", "AcctGroup": f"group{owner % 20}", "JobBatchName": f"batch{number}-{copy}"}
        batch |= {"QDate": submit_time, "RequestCpus": cores, "RequestMemory": chance.choice([2048, 2048, 16_384])}
        batch |= {"RequestGPUs": gpus, "GPUsAverageUsage": efficiency if gpus else None}
        for proc in range(BATCH_JOBS):
            wall, start = (
                round(seconds * chance.lognormvariate(0, 0.3)),
                submit_time + round(chance.expovariate(1 / HOUR)),
            )
            own = {"LastRemoteHost": f"slot1@node{chance.randrange(HOSTS)}", "ExitCode": int(chance.random() < 0.05)}
            own |= {"ResidentSetSize": chance.randrange(10**5, 10**6), "JobCurrentStartExecutingDate": start + 5}
            if number == 0:
                own |= {"DAGManNodesLog": f"/flow{copy}.dag.nodes.log", "DAGNodeName": f"step_{proc}"}
            yield finished(
                wall, round(wall * cores * efficiency), copy * BATCHES + number + 1, start, proc=proc, **batch | own
            )


def shifts_seconds(runs):
    copies = max(1, runs // DAY_RUNS)
    return [copy * 362 * DAY // max(1, copies - 1) for copy in range(copies)]


def fill(state_dir, runs):
    with open_ledger(state_dir) as ledger, tempfile.TemporaryDirectory() as directory:
        ledger.sql.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -800000")
        history = save(Path(directory, "history"), *one_day())
        Importer(ledger, Settings(pool_name="test"), LogOptions(), print).run([history], lambda *_: None)
        store = EvidenceStore(ledger)
        originals = store.after(0, DAY_RUNS)
        for copy, shift_seconds in list(enumerate(shifts_seconds(runs)))[1:]:
            with ledger.transaction():
                store.save(_copied_evidence(original, copy, shift_seconds) for original in originals)
                for table in (RUNS, JOBS):
                    _copy_rows(ledger, table, copy, shift_seconds)
                link_dags(ledger, (row.record for row in JOBS.select(ledger, "id = ?", copy * DAY_RUNS + 1)))
        make_empty_rollups(ledger)
        refresh_rollups(ledger)


def _copied_evidence(stored, copy, shift_seconds):
    (ad,) = stored.evidence.observations
    owner = (int(ad.owner[4:]) + copy) % OWNERS
    ad = structs.replace(
        ad,
        cluster=ad.cluster + copy * BATCHES,
        owner=f"user{owner}",
        group=f"group{owner % 20}",
        batch=f"{ad.batch[:-1]}{copy}",
        dag=ad.dag and f"/flow{copy}.dag",
        **{name: time + shift_seconds for name in _AD_TIMES if (time := getattr(ad, name))},
    )
    ad.global_id = f"ap#{ad.cluster}.{ad.proc}#{ad.submit_time}"
    return StoredEvidence(stored.id + copy * DAY_RUNS, job_key(ad.cluster, ad.proc), Evidence([ad]))


def _copy_rows(ledger, table, copy, shift_seconds):
    owner = f"((substr(owner, 5) + {copy}) % {OWNERS})"
    values = {
        name: f"{name} + {shift_seconds}" if name.endswith("_time") else f'"{name}"' for name in table.column_names
    }
    values |= {
        "cluster": f"cluster + {copy * BATCHES}",
        "owner": f"'user' || {owner}",
        "group": f"'group' || ({owner} % 20)",
        "batch": f"substr(batch, 1, length(batch) - 1) || {copy}",
        "dag": f"replace(dag, '0', {copy})",
    }
    offset = copy * DAY_RUNS
    ledger.sql.execute(
        f"""INSERT INTO {table.name} (id, evidence_id, is_ready, superseded, recorded_time, {table.columns})
        SELECT id + {offset}, evidence_id + {offset}, is_ready, superseded, recorded_time, {", ".join(values.values())}
        FROM {table.name} WHERE id <= {DAY_RUNS}"""
    )
