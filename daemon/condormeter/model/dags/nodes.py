"""A DAG's nodes, and each try at one: a job, or a step of DAGMan's that needed none."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter

from msgspec import Struct, structs

from condormeter.model.dags.files import DagEvent, DagEventKind, DagFile, NodeKind, job_type
from condormeter.model.facts import Job, Outcome, Run, Status

_SLACK_SECONDS = 2

NodeKey = tuple[str | None, str | None]
"""A DAG file and a node in it."""


class NodeTry(Job):
    """Once `add_dag_events` has seen it, its times and exit code are the node's, scripts included."""

    evidence_id: int | None = None
    job_runs: list[Run] = []
    scripts: list[tuple[int, int]] = []
    """The start and end of each PRE and POST script."""

    @property
    def key(self) -> NodeKey:
        return self.dag, self.dag_node

    @property
    def first_time(self) -> int:
        return self.submit_time or self.end_time

    @property
    def has_succeeded(self) -> bool:
        return self.status == Status.COMPLETED and not self.exit_code and self.exit_signal is None

    @property
    def is_sub_dag(self) -> bool:
        return self.universe == "scheduler"


class Node(Struct, eq=False):
    """All tries at one node, over its retries and rescues."""

    dag: str | None
    name: str
    job_type: str
    kind: NodeKind | None = None
    tries: list[NodeTry] = []
    runs: list[Run] = []
    submit_time: int = 0
    end_time: int = 0

    @property
    def is_sub_dag(self) -> bool:
        return self.tries[-1].is_sub_dag

    @property
    def has_ended(self) -> bool:
        return bool(self.tries) and self.tries[-1].has_ended

    @property
    def failures(self) -> int:
        """Jobs that failed. When one does, DAGMan removes the others of its cluster, and those do not count."""
        by_try: defaultdict[int, int] = defaultdict(int)
        for node_try in filter(self._is_failure, self.tries):
            has_exited = any(run.outcome == Outcome.FAILED for run in node_try.job_runs[-1:])
            by_try[node_try.cluster or -node_try.end_time] += has_exited
        return sum(max(1, jobs) for jobs in by_try.values())

    @property
    def has_failed(self) -> bool:
        """Whether its last try failed. A try can have several jobs."""
        if len(self.tries) == 1 or not (cluster := self.tries[-1].cluster):
            return self._is_failure(self.tries[-1])
        return any(self._is_failure(node_try) for node_try in self.tries if node_try.cluster == cluster)

    def _is_failure(self, node_try: NodeTry) -> bool:
        if node_try.has_succeeded or not node_try.has_ended:
            return False
        # DAGMan removes a service or provisioner node when all else is done.
        return node_try.status != Status.REMOVED or self.kind not in (NodeKind.SERVICE, NodeKind.PROVISIONER)

    @property
    def judged_runs(self) -> list[Run]:
        """Its runs as DAGMan sees them. After a POST script that succeeds, a job's exit code is no failure."""
        if Outcome.FAILED not in [run.outcome for run in self.runs]:
            return self.runs
        forgiven = {
            id(node_try.job_runs[-1]) for node_try in self.tries if node_try.has_succeeded and node_try.job_runs
        }
        return [
            structs.replace(run, outcome=Outcome.COMPLETED, cause=None)
            if run.outcome == Outcome.FAILED and id(run) in forgiven
            else run
            for run in self.runs
        ]

    @property
    def retries(self) -> int:
        return max(0, len({node_try.cluster or -node_try.end_time for node_try in self.tries}) - 1)


def add_dag_events(jobs: list[NodeTry], events: Iterable[DagEvent]) -> list[NodeTry]:
    """Join DAGMan's events to the jobs, and return all tries. Those without a job have cluster 0."""
    events = sorted((event for event in events if event.kind != DagEventKind.EXIT), key=attrgetter("end_time"))
    if not events:
        return jobs
    by_node: defaultdict[NodeKey, list[NodeTry]] = defaultdict(list)
    by_dag: defaultdict[str | None, list[NodeTry]] = defaultdict(list)
    for job in sorted(jobs, key=attrgetter("first_time")):
        by_node[job.key].append(job)
        by_dag[job.dag].append(job)
    skips = {(event.dag, event.node, event.end_time) for event in events if event.kind == DagEventKind.PRE_SKIP}
    near = range(_SLACK_SECONDS + 1)
    scripts, jobless = [], []
    for event in events:
        is_pre_script = event.kind == DagEventKind.PRE_SCRIPT
        is_skip = is_pre_script and any((event.dag, event.node, event.end_time + late) in skips for late in near)
        if event.kind == DagEventKind.POST_SCRIPT or (is_pre_script and (is_skip or not event.exit_code)):
            scripts.append(event)
        else:
            jobless.append(_jobless_try(event, by_dag[event.dag]))
            by_node[event.dag, event.node].append(jobless[-1])
    for tries in by_node.values():
        tries.sort(key=attrgetter("first_time"))
    owners = [_script_owners(script, by_node[script.dag, script.node]) for script in scripts]
    for script, tries in zip(scripts, owners, strict=True):
        _add_script(script, tries)
    return jobs + jobless


def _jobless_try(event: DagEvent, jobs_of_dag: list[NodeTry]) -> NodeTry:
    dagman_id, batch = event.dagman_id, event.batch
    if dagman_id is None and jobs_of_dag:
        # A nodes log names no DAGMan. The job that was submitted nearest in time has the same one.
        place = bisect_left(jobs_of_dag, event.end_time, key=attrgetter("first_time"))
        neighbours = jobs_of_dag[max(0, place - 1) : place + 1]
        nearest = min(neighbours, key=lambda job: max(job.first_time - event.end_time, event.end_time - job.end_time))
        dagman_id, batch = nearest.dagman_id, nearest.batch
    return NodeTry(
        schedd=event.schedd,
        owner=event.owner,
        dag=event.dag,
        dag_node=event.node,
        dagman_id=dagman_id,
        batch=batch,
        submit_time=event.start_time,
        end_time=event.end_time,
        status=Status.COMPLETED,
        exit_code=event.exit_code,
        scripts=[(event.start_time, event.end_time)] if event.kind == DagEventKind.PRE_SCRIPT else [],
    )


def _script_owners(script: DagEvent, tries: list[NodeTry]) -> list[NodeTry]:
    """Return a script's tries: the next for a PRE script, and the one before for a POST script."""
    if script.kind == DagEventKind.PRE_SCRIPT:
        place = bisect_left(tries, script.end_time, key=attrgetter("first_time"))
    else:
        place = bisect_right(tries, script.end_time, key=attrgetter("first_time")) - 1
    if not 0 <= place < len(tries):
        return []
    found = tries[place]
    return [node_try for node_try in tries if node_try.cluster == found.cluster] if found.cluster else [found]


def _add_script(script: DagEvent, tries: list[NodeTry]) -> None:
    if not tries:
        return
    if script.kind == DagEventKind.PRE_SCRIPT:
        tries[0].submit_time = script.start_time
        tries[0].scripts.append((script.start_time, script.end_time))
        return
    # A nodes log has only the script's end.
    start_time = (
        script.start_time if script.start_time < script.end_time else max(node_try.end_time for node_try in tries)
    )
    tries[0].scripts.append((min(start_time, script.end_time), script.end_time))
    for node_try in tries:
        node_try.status, node_try.exit_code, node_try.exit_signal = Status.COMPLETED, script.exit_code, None
        node_try.end_time = max(node_try.end_time, script.end_time)


def gather_nodes(
    tries: Iterable[NodeTry], files: Mapping[str | None, DagFile], pattern: re.Pattern[str] | None
) -> dict[NodeKey, Node]:
    nodes: dict[NodeKey, Node] = {}
    for node_try in tries:
        if (node := nodes.get(node_try.key)) is None:
            name = node_try.dag_node or ""
            kind = files[node_try.dag].kinds.get(name) if node_try.dag in files else None
            node = nodes[node_try.key] = Node(node_try.dag, name, "", kind, submit_time=node_try.first_time)
        # A job's type may have come from an attribute, which a try without a job lacks.
        if node_try.job_type and not pattern:
            node.job_type = node_try.job_type
        node.job_type = node.job_type or job_type(node.name, pattern)
        node.tries.append(node_try)
        node.runs += node_try.job_runs
        node.end_time = max(node.end_time, node_try.end_time)
    return nodes


def untried_nodes(nodes: Mapping[NodeKey, Node], dag: str | None, file: DagFile) -> tuple[list[str], list[str]]:
    """Return the nodes of the file that have no record and were not needed by one that has.

    First come those that wait for a failed or unfinished node, so they were never submitted. The others may also have
    been done in an earlier submission, whose log is gone.
    """
    tried = {name: node for name in file.parents if (node := nodes.get((dag, name)))}
    if len(tried) == len(file.parents):
        return [], []
    children: defaultdict[str | int, list[str | int]] = defaultdict(list)
    parents: defaultdict[str | int, list[str | int]] = defaultdict(list)
    # A statement stands between its parents and its children, which keeps the graph as small as the file.
    links: list[tuple[str | int, str | int]] = [(at, name) for name, indexes in file.parents.items() for at in indexes]
    links += [(name, at) for at, names in enumerate(file.statements) for name in names]
    for parent, child in links:
        children[parent].append(child)
        parents[child].append(parent)
    settled = _reachable(tried, parents) | set(file.done)
    blocked = _reachable([name for name, node in tried.items() if node.has_failed or not node.has_ended], children)
    missing = [name for name in file.parents if name not in settled]
    return [name for name in missing if name in blocked], [name for name in missing if name not in blocked]


def _reachable(starts: Iterable[str], links: Mapping[str | int, list[str | int]]) -> set[str | int]:
    found: set[str | int] = set(starts)
    waiting = list(found)
    while waiting:
        new = set(links.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found
