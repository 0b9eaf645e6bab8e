"""The tries at DAG nodes and what DAGMan's own files said, with an index by all that can name a DAG."""

import re
from collections.abc import Iterable

import msgspec
from msgspec import structs

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.evidence import running_ads
from condormeter.ledger.tables import JOBS, RUNS
from condormeter.model.dags.files import DagEvent, DagFile, file_name
from condormeter.model.dags.nodes import NodeTry
from condormeter.model.dags.workflows import dagman_ids_of
from condormeter.model.facts import Job, Run
from condormeter.model.runs.evidence import UNIVERSE_NAMES, Evidence, Observation
from condormeter.model.runs.reconcile import Policy, reconcile

_EVENT_COLUMNS = ", ".join(DagEvent.__struct_fields__)
_BY_DAG = f"coalesce(dag, '') {IN_LIST}"
_Link = tuple[str, str, str, str]
"""A name, and the DAG's path, schedd and owner. An empty text stands for an unknown one."""
_INSERT = "INSERT OR IGNORE INTO dag_links (name, dag, schedd, owner) VALUES {}"


def save_dag_file(ledger: Ledger, file: DagFile) -> None:
    with ledger.transaction() as sql:
        sql.execute(
            "REPLACE INTO dag_files VALUES (?, ?, ?)", (file.dag, file_name(file.dag), msgspec.json.encode(file))
        )
        link_sub_dags(ledger, file)


def save_dag_events(ledger: Ledger, events: list[DagEvent]) -> None:
    """Store events. A nodes log and a dagman.out can both have one, and each adds what it knows."""
    known = ", ".join(
        f"{name} = coalesce({name}, excluded.{name})" for name in ("dagman_id", "batch", "schedd", "owner")
    )
    with ledger.transaction():
        ledger.insert(
            f"INSERT INTO dag_events ({_EVENT_COLUMNS}) VALUES {{}} ON CONFLICT (dag, kind, node, end_time) "
            f"DO UPDATE SET start_time = min(start_time, excluded.start_time), {known}",
            list(map(structs.astuple, events)),
        )
        names = ("dag", "schedd", "owner", "batch", "dagman_id")
        link_dags(
            ledger, (Job(dag_node=event.node, **{name: getattr(event, name) for name in names}) for event in events)
        )


class DagRecords:
    """All on record about the DAGs that `name` may mean. `add_runs` fetches the runs of the chosen tries."""

    def __init__(self, ledger: Ledger, name: str | None, policy: Policy) -> None:
        self.ledger = ledger
        dags = related_dags(ledger, name)
        listed = as_list(dags)
        query = f"SELECT {JOBS.columns}, evidence_id FROM jobs WHERE {_BY_DAG} AND dag_node NOTNULL AND NOT superseded"
        self.jobs = [NodeTry(*row) for row in ledger.sql.execute(f"{query} ORDER BY +id", (listed,))]
        self.events = [
            DagEvent(*row)
            for row in ledger.rows(f"SELECT {_EVENT_COLUMNS} FROM dag_events WHERE dag {IN_LIST}", listed)
        ]
        self.files = self._files(dags)
        self._add_running(dags, policy)

    def add_runs(self, tries: list[NodeTry]) -> None:
        by_id = {node_try.evidence_id: node_try for node_try in tries if node_try.evidence_id}
        # Until now, a try has no run but the one that the latest poll saw.
        going = {id_: node_try.job_runs.pop() for id_, node_try in by_id.items() if node_try.job_runs}
        query = f"SELECT evidence_id, {RUNS.columns} FROM runs WHERE evidence_id {IN_LIST} AND NOT superseded"
        for row in self.ledger.sql.execute(query, [as_list(by_id)]):
            by_id[row[0]].job_runs.append(Run(*row[1:]))
        for id_, run in going.items():
            ended = [other for other in by_id[id_].job_runs if other.has_ended]
            is_new = all(other.start_time != run.start_time for other in ended)
            by_id[id_].job_runs = [*ended, run] if is_new else ended

    def _files(self, dags: set[str]) -> list[DagFile]:
        """Return the DAGs' files. They may have been copied since the run, so one of the same name will do."""
        rows = self.ledger.rows(f"SELECT dag, body FROM dag_files WHERE dag {IN_LIST}", as_list(dags))
        for name in {file_name(dag) for dag in dags.difference(dag for dag, _ in rows)}:
            rows += self.ledger.rows("SELECT dag, body FROM dag_files WHERE name = ? ORDER BY dag DESC LIMIT 1", name)
        return [msgspec.json.decode(body, type=DagFile) for body in dict(rows).values()]

    def _add_running(self, dags: set[str], policy: Policy) -> None:
        ads = [ad for ad in running_ads(self.ledger) if ad.dag_node and (ad.dag or "") in dags]
        known = {(job.schedd, job.cluster, job.proc, job.submit_time): job for job in self.jobs} if ads else {}
        for ad in ads:
            job, runs = reconcile(Evidence([ad]), policy)
            if job is None or not runs:
                continue
            if (recorded := known.get((job.schedd, job.cluster, job.proc, job.submit_time))) is None:
                self.jobs.append(NodeTry(**structs.asdict(job), job_runs=runs[-1:]))
            elif not recorded.has_ended:
                recorded.end_time, recorded.job_runs = job.end_time, runs[-1:]


def link_dags(ledger: Ledger, jobs: Iterable[Job]) -> None:
    alike = {
        (job.dag, job.schedd, job.owner, job.batch, job.dagman_id, job.universe == "scheduler" and job.cluster): job
        for job in jobs
        if job.dag_node
    }
    links: set[_Link] = set()
    for job in alike.values():
        names = [f"file:{file_name(job.dag)}", f"batch:{job.batch or ''}", *(f"id:{id_}" for id_ in dagman_ids_of(job))]
        links.update((name, job.dag or "", job.schedd or "", job.owner or "") for name in names)
    ledger.insert(_INSERT, list(links))


def link_running_dags(ledger: Ledger, ads: Iterable[Observation]) -> None:
    names = ("dag", "dag_node", "schedd", "owner", "batch", "dagman_id", "cluster")
    nodes = (ad for ad in ads if ad.dag_node)
    link_dags(
        ledger,
        (Job(universe=UNIVERSE_NAMES.get(ad.universe), **{name: getattr(ad, name) for name in names}) for ad in nodes),
    )


def link_sub_dags(ledger: Ledger, file: DagFile) -> None:
    ledger.insert(_INSERT, [(f"sub:{name}", file.dag, "", "") for name in set(file.sub_dags.values())])


def related_dags(ledger: Ledger, name: str | None) -> set[str]:
    """Return the DAGs that `name` may mean, and all that may be in one workflow with them. Without a name, all."""
    if name is None:
        return {dag for (dag,) in ledger.rows("SELECT DISTINCT dag FROM dag_links")}
    if cluster := re.fullmatch(r"(\d{1,10})(?:\.0)?", name):
        names = [f"id:{int(cluster[1])}"]
    else:
        names = [f"file:{file_name(name)}", f"file:{file_name(name)}.dag", f"batch:{name}"]
    query = f"SELECT dag, name FROM dag_links WHERE name {IN_LIST}"
    ends = (f"/{name.lstrip('/')}", f"/{name.lstrip('/')}.dag")
    new = {dag for dag, by in ledger.rows(query, as_list(names)) if by[:5] != "file:" or f"/{dag}".endswith(ends)}
    found: set[str] = set()
    while new:
        found |= new
        new = _neighbours(ledger, new) - found
    return found


def _neighbours(ledger: Ledger, dags: set[str]) -> set[str]:
    """Return DAGs that share a DAGMan with one of these, and those that a SUBDAG statement may join to one."""
    query = f"""
        SELECT own.name, own.dag, other.dag FROM dag_links AS own CROSS JOIN dag_links AS other ON other.name = CASE
            WHEN own.name GLOB 'id:*' THEN own.name
            WHEN own.name GLOB 'sub:*' THEN 'file:' || substr(own.name, 5)
            WHEN own.name GLOB 'file:*' THEN 'sub:' || substr(own.name, 6) END
        WHERE own.dag {IN_LIST} AND (own.schedd = other.schedd OR '' IN (own.schedd, other.schedd))
            AND (own.owner = other.owner OR '' IN (own.owner, other.owner))
    """
    found = set()
    for name, own, other in ledger.rows(query, as_list(dags)):
        parent, child = (own, other) if name.startswith("sub:") else (other, own)
        if name.startswith("id:") or child.startswith(parent.rpartition("/")[0]):
            found.add(other)
    return found
