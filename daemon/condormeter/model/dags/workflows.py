"""Gather the tries at DAG nodes into workflows, across rescues, retries, splices and sub-DAGs."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from operator import attrgetter

from msgspec import Struct

from condormeter.model.dags.files import DagEvent, DagEventKind, DagFile, file_name, files_by_dag, split_default_batch
from condormeter.model.dags.nodes import NodeKey, NodeTry
from condormeter.model.facts import Job
from condormeter.model.units import SECONDS_PER_DAY

_MOST_NESTING = 20
_MAX_PAUSE_SECONDS = 7 * SECONDS_PER_DAY
"""After so long without any node, the same DAGMan id is taken for another DAGMan. Ids are reused."""


class Workflow(Struct):
    dag: str
    tries: list[NodeTry]
    submissions: int = 1
    doubtful_nodes: int = 0
    """Nodes that ran again in a later submission although they had succeeded."""

    @property
    def dagman_ids(self) -> list[int]:
        return sorted({id_ for node_try in self.tries for id_ in dagman_ids_of(node_try)})

    @property
    def start_time(self) -> int:
        return min(node_try.first_time for node_try in self.tries)

    @property
    def end_time(self) -> int:
        return max(node_try.end_time for node_try in self.tries)

    def exit_code(self, events: Iterable[DagEvent]) -> int | None:
        """Return the exit code of its last DAGMan, if a dagman.out has given it."""
        last_submit_time, ids = max(node_try.first_time for node_try in self.tries), {None, *self.dagman_ids}
        exits = [
            (event.end_time, event.exit_code)
            for event in events
            if event.kind == DagEventKind.EXIT and event.dag == self.dag and event.dagman_id in ids
        ]
        return min((dagman_exit for dagman_exit in exits if dagman_exit[0] >= last_submit_time), default=(0, None))[1]


def find_workflows(tries: list[NodeTry], files: Iterable[DagFile] = (), *, apart: bool = False) -> list[Workflow]:
    """Group tries into workflows. With `apart`, every submission is one of its own."""
    _set_uses_apart(tries, files := list(files))
    workflows = [workflow for family in _families(tries, files) for workflow in _split_reruns(family, apart)]
    return sorted(workflows, key=lambda workflow: (workflow.start_time, workflow.dag))


def _set_uses_apart(tries: list[NodeTry], files: list[DagFile]) -> None:
    """Where several SUBDAG nodes run one file, give each use a path of its own. Their nodes are no retries."""
    file_of = files_by_dag({node_try.dag for node_try in tries}, files)
    by_file: defaultdict[str | None, list[NodeTry]] = defaultdict(list)
    by_id: defaultdict[int | None, list[NodeTry]] = defaultdict(list)
    for node_try in tries:
        if node_try.dag in file_of and (name := file_of[node_try.dag].sub_dags.get(node_try.dag_node or "")):
            by_file[name].append(node_try)
        if node_try.is_sub_dag:
            by_id[node_try.cluster].append(node_try)
    if not by_file and not by_id:
        return
    parents: dict[int, NodeTry] = {}
    for node_try in tries:
        candidates = by_id[node_try.dagman_id] if node_try.dagman_id else by_file[file_name(node_try.dag)]
        around = [outer for outer in candidates if outer.first_time <= node_try.first_time <= outer.end_time]
        if around and (outer := max(around, key=attrgetter("first_time"))).dag != node_try.dag:
            parents[id(node_try)] = outer
    uses: defaultdict[str | None, dict[int, str]] = defaultdict(dict)
    for node_try in tries:
        names, outer = list[str](), node_try
        while id(outer) in parents and len(names) < _MOST_NESTING:
            outer = parents[id(outer)]
            names.append(outer.dag_node or "")
        if names:
            uses[node_try.dag][id(node_try)] = "+".join(reversed(names))
    shared = {dag: own for dag, own in uses.items() if len(set(own.values())) > 1}
    for node_try in tries:
        if use := shared.get(node_try.dag, {}).get(id(node_try)):
            directory, _, name = (node_try.dag or "").rpartition("/")
            node_try.dag = f"{directory}/[{use}]/{name}"


def dagman_ids_of(job: Job) -> set[int]:
    """Return the ids of a job's DAGMan, of the top DAGMan, and its own if it is a sub-DAG."""
    return set(filter(None, (job.dagman_id, _top_id(job), job.cluster if job.universe == "scheduler" else None)))


def _top_id(job: Job) -> int | None:
    return split_default_batch(job.batch)[1]


class _IdUses:
    """Tells apart the DAGMans that have had one id. It must see the tries in order of submission."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[int, int]] = {}

    def of(self, dagman: Hashable, node_try: NodeTry) -> tuple[Hashable, int]:
        use, end_time = self._latest.get(dagman, (0, node_try.end_time))
        use += node_try.first_time - end_time > _MAX_PAUSE_SECONDS
        self._latest[dagman] = use, max(end_time, node_try.end_time)
        return dagman, use


def _families(tries: list[NodeTry], files: Iterable[DagFile]) -> Iterable[list[NodeTry]]:
    """Yield tries that share a DAG file or a DAGMan, directly or through others."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = leaders[above]
            key = above
        return key

    # A log names no schedd or owner. The same path has the same ones, if any record names them.
    homes = {
        node_try.dag: (node_try.schedd, node_try.owner) for node_try in tries if node_try.schedd and node_try.owner
    }

    def file_key(node_try: NodeTry) -> tuple[str | None, ...]:
        own = node_try.schedd, node_try.owner
        return node_try.dag, *(own if all(own) else homes.get(node_try.dag, own))

    in_order, uses = sorted(tries, key=lambda own: (own.first_time, not own.is_sub_dag)), _IdUses()
    links = {
        (key := file_key(node_try), uses.of((*key[1:], id_), node_try))
        for node_try in in_order
        for id_ in dagman_ids_of(node_try)
    }
    for key, dagman in links:
        leaders[leader(dagman)] = leader(key)
    keys = set(map(file_key, tries))
    for file in files:
        children = [key for key in keys if is_sub_dag_of(key[0], file)]
        for parent in (key for key in keys if key[0] == file.dag):
            for child in children:
                leaders[leader(child)] = leader(parent)
    families: defaultdict[Hashable, list[NodeTry]] = defaultdict(list)
    for node_try in in_order:
        families[leader(file_key(node_try))].append(node_try)
    return families.values()


def is_sub_dag_of(dag: str | None, file: DagFile) -> bool:
    return (dag or "").startswith(file.dag.rpartition("/")[0]) and file_name(dag) in file.sub_dags.values()


def _split_reruns(family: list[NodeTry], apart: bool) -> list[Workflow]:
    """Tell rescues from reruns. A POST script can fail a job that succeeded, and a FINAL node always runs.

    So a submission is a fresh one only if it repeats the first node that had succeeded, or most of them.
    """
    workflows: list[Workflow] = []
    succeeded: dict[NodeKey, None] = {}
    for tries in _submissions(family):
        repeated = {node_try.key for node_try in tries} & succeeded.keys()
        is_rerun = bool(repeated) and (next(iter(succeeded)) in repeated or len(repeated) > len(succeeded) / 2)
        if not workflows or apart or is_rerun:
            workflows.append(Workflow(tries[0].dag or "unknown", tries))
            succeeded = {}
        else:
            workflows[-1].tries += tries
            workflows[-1].submissions += 1
            workflows[-1].doubtful_nodes += len(repeated)
        succeeded |= dict.fromkeys(node_try.key for node_try in tries if node_try.has_succeeded)
    return workflows


def _submissions(family: list[NodeTry]) -> Iterable[list[NodeTry]]:
    above = {node_try.cluster: node_try.dagman_id for node_try in family if node_try.is_sub_dag and node_try.dagman_id}
    submissions: defaultdict[Hashable, list[NodeTry]] = defaultdict(list)
    unnamed, unnamed_successes, uses = 0, dict[NodeKey, int](), _IdUses()
    for node_try in family:
        top = node_try.dagman_id
        for _ in above:
            if top not in above:
                break
            top = above[top]
        if (top := _top_id(node_try) or top) is not None:
            submissions[uses.of(top, node_try)].append(node_try)
            continue
        # Older nodes logs name no DAGMan. There, only a node that runs again after a success marks a submission.
        if unnamed_successes.get(node_try.key, node_try.cluster) != node_try.cluster:
            unnamed, unnamed_successes = unnamed + 1, {}
        if node_try.has_succeeded:
            unnamed_successes[node_try.key] = node_try.cluster or -node_try.end_time
        submissions[unnamed].append(node_try)
    return submissions.values()
