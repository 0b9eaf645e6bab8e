"""The jobs and runs of DAG nodes, with those that are still going."""

from collections import defaultdict

from msgspec import json

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.live import live_ads
from condormeter.ledger.tables import JOBS, RUNS
from condormeter.model.evidence import Evidence
from condormeter.model.reconcile import Rules, reconcile
from condormeter.model.records import Job, Run
from condormeter.model.workflows import DagLayout


def save_layout(ledger: Ledger, layout: DagLayout) -> None:
    ledger.put(f"layout:{layout.dag}", layout)


def load_layouts(ledger: Ledger) -> list[DagLayout]:
    return [
        json.decode(value, type=DagLayout)
        for (value,) in ledger.rows("SELECT value FROM state WHERE key GLOB 'layout:*'")
    ]


class DagRecords:
    def __init__(self, ledger: Ledger, condition: str, parameters: dict[str, object], rules: Rules) -> None:
        self.ledger = ledger
        query = (
            f"SELECT evidence_id, {JOBS.columns} FROM jobs WHERE dag_node NOTNULL AND NOT superseded AND {condition}"
        )
        self.jobs: list[Job] = []
        self._evidence_ids: dict[int, int] = {}
        for row in ledger.sql.execute(query, parameters):
            self.jobs.append(job := Job(*row[1:]))
            self._evidence_ids[id(job)] = row[0]
        self._open_runs: dict[int, Run] = {}
        self._add_running(rules)

    def runs_by_job(self, jobs: list[Job]) -> defaultdict[int, list[Run]]:
        """By the identity of each job."""
        owners = {self._evidence_ids[id(job)]: id(job) for job in jobs if id(job) in self._evidence_ids}
        runs: defaultdict[int, list[Run]] = defaultdict(list)
        query = f"SELECT evidence_id, {RUNS.columns} FROM runs WHERE evidence_id {IN_LIST} AND NOT superseded"
        for row in self.ledger.sql.execute(query, [as_list(owners)]):
            runs[owners[row[0]]].append(Run(*row[1:]))
        for job_id, run in self._open_runs.items():
            if not any(other.start_time == run.start_time and other.has_ended for other in runs[job_id]):
                runs[job_id] = [*(other for other in runs[job_id] if other.has_ended), run]
        return runs

    def _add_running(self, rules: Rules) -> None:
        ads = [ad for ad in live_ads(self.ledger) if ad.dag_node]
        known = {(job.schedd, job.cluster, job.proc): job for job in self.jobs} if ads else {}
        for ad in ads:
            job, runs = reconcile(Evidence([ad], []), rules)
            if job is None or not runs:
                continue
            if (recorded := known.get((job.schedd, job.cluster, job.proc))) is None:
                self.jobs.append(job)
            elif recorded.has_ended:
                continue
            else:
                recorded.end_time, job = job.end_time, recorded
            self._open_runs[id(job)] = runs[-1]
