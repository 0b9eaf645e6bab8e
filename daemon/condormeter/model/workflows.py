"""Gather DAG node jobs into workflows, across rescues, retries, splices and sub-DAGs."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

from msgspec import Struct

from condormeter.model.records import Job

_DEFAULT_BATCH = re.compile(r".*\+(\d{1,10})")
"""DAGMan names a batch after the top DAG's file and cluster, and hands that name down."""

NodeKey = tuple[str | None, str | None]
"""A DAG file and a node in it."""


class DagLayout(Struct):
    """What a .dag file says."""

    dag: str
    statements: list[list[str]] = []
    """The parents of each PARENT statement. A thousand parents of a thousand children stay a thousand names."""
    parents: dict[str, list[int]] = {}
    """For each node, indexes into `statements`."""
    sub_dags: dict[str, str] = {}
    """File names by node."""


class Workflow(Struct):
    dag: str
    jobs: list[Job]
    submissions: int = 1
    doubtful_nodes: int = 0
    """Nodes that ran again in a later submission although their job had succeeded."""

    @property
    def dagman_ids(self) -> list[int]:
        ids = {job.dagman_id for job in self.jobs} | {_batch_cluster(job) for job in self.jobs}
        return sorted(filter(None, ids | {job.cluster for job in self.jobs if job.universe == "scheduler"}))

    @property
    def start_time(self) -> int:
        return min(map(submitted, self.jobs))

    @property
    def end_time(self) -> int:
        return max(job.end_time for job in self.jobs)


def submitted(job: Job) -> int:
    return job.submit_time or job.end_time


def has_succeeded(job: Job) -> bool:
    return job.status == "completed" and not job.exit_code and job.exit_signal is None


def find_workflows(jobs: list[Job], layouts: Iterable[DagLayout] = (), *, apart: bool = False) -> list[Workflow]:
    """With `apart`, every submission is a workflow of its own."""
    workflows = [each for family in _families(jobs, layouts) for each in _split_reruns(family, apart)]
    return sorted(workflows, key=lambda workflow: (workflow.start_time, workflow.dag))


def _batch_cluster(job: Job) -> int | None:
    found = _DEFAULT_BATCH.fullmatch(job.batch or "")
    return int(found[1]) if found else None


def _families(jobs: list[Job], layouts: Iterable[DagLayout]) -> Iterable[list[Job]]:
    """Jobs that share a DAG file or a DAGMan, directly or through others."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = leaders[above]
            key = above
        return key

    # A log names no schedd or owner. The same path has the same ones, if any record names them.
    homes = {job.dag: (job.schedd, job.owner) for job in jobs if job.schedd}

    def file_key(job: Job) -> tuple[str | None, ...]:
        return job.dag, *((job.schedd, job.owner) if job.schedd else homes.get(job.dag, (None, None)))

    links = {
        (file_key(job), job.dagman_id, _batch_cluster(job), job.cluster if job.universe == "scheduler" else None)
        for job in jobs
    }
    for key, *clusters in links:
        for cluster in filter(None, clusters):
            leaders[leader((key[1], cluster))] = leader(key)
    keys = {key for key, *_ in links}
    for layout in layouts:
        directory, names = layout.dag.rpartition("/")[0], set(layout.sub_dags.values())
        children = [
            key for key in keys if (key[0] or "").startswith(directory) and (key[0] or "").rpartition("/")[2] in names
        ]
        for parent in (key for key in keys if key[0] == layout.dag):
            for child in children:
                leaders[leader(child)] = leader(parent)
    families: defaultdict[Hashable, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=submitted):
        families[leader(file_key(job))].append(job)
    return families.values()


def _split_reruns(family: list[Job], apart: bool) -> list[Workflow]:
    """A job can succeed and its node still fail, in a POST script, and a FINAL node runs every time.

    So a submission is a fresh one only if it repeats the first node that had succeeded, or most of them.
    """
    above = {job.cluster: job.dagman_id for job in family if job.universe == "scheduler" and job.dagman_id}
    submissions: defaultdict[int | None, list[Job]] = defaultdict(list)
    unnamed, unnamed_successes = -1, dict[NodeKey, int]()
    for job in family:
        top = job.dagman_id
        for _ in above:
            if top not in above:
                break
            top = above[top]
        if (top := _batch_cluster(job) or top) is None:
            # Older nodes logs name no DAGMan. There, only a node that runs again after a success marks a submission.
            if unnamed_successes.get((job.dag, job.dag_node), job.cluster) != job.cluster:
                unnamed, unnamed_successes = unnamed - 1, {}
            if has_succeeded(job):
                unnamed_successes[job.dag, job.dag_node] = job.cluster
        submissions[top or unnamed].append(job)
    workflows: list[Workflow] = []
    succeeded: dict[NodeKey, None] = {}
    for jobs in submissions.values():
        repeated = {(job.dag, job.dag_node) for job in jobs} & succeeded.keys()
        is_rerun = bool(repeated) and (next(iter(succeeded)) in repeated or len(repeated) > len(succeeded) / 2)
        if not workflows or apart or is_rerun:
            workflows.append(Workflow(jobs[0].dag or "unknown", jobs))
            succeeded = {}
        else:
            workflows[-1].jobs += jobs
            workflows[-1].submissions += 1
            workflows[-1].doubtful_nodes += len(repeated)
        succeeded |= dict.fromkeys((job.dag, job.dag_node) for job in jobs if has_succeeded(job))
    return workflows
