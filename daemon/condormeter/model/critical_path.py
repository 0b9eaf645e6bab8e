"""The chain of nodes that a workflow really waited for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from condormeter.model.records import Job, Run
from condormeter.model.workflows import DagLayout, NodeKey, Workflow, submitted

_SLACK_SECONDS = 2


class Node(Struct, eq=False):
    """All the jobs that ran one node, over its retries and rescues."""

    dag: str | None
    name: str
    job_type: str
    jobs: list[Job] = []
    runs: list[Run] = []
    submit_time: int = 0
    end_time: int = 0

    @property
    def is_sub_dag(self) -> bool:
        return self.jobs[-1].universe == "scheduler"


class Step(Struct):
    """From the end of the step before to this node's end. The three parts add up to that."""

    node: Node
    start_time: int
    end_time: int
    running_seconds: float
    lost_seconds: float

    @property
    def waiting_seconds(self) -> float:
        return max(0.0, self.end_time - self.start_time - self.running_seconds - self.lost_seconds)


class CriticalPath(Struct):
    steps: list[Step]
    inferred_links: int = 0
    """Where a node's parents are unknown or ran no job, the node that ended last before its submission stands in."""


def gather_nodes(workflow: Workflow, runs: Mapping[int, list[Run]], job_type: Mapping[int, str]) -> dict[NodeKey, Node]:
    """`runs` and `job_type` go by the identity of a job."""
    nodes: dict[NodeKey, Node] = {}
    for job in workflow.jobs:
        if (node := nodes.get((job.dag, job.dag_node))) is None:
            node = nodes[job.dag, job.dag_node] = Node(
                job.dag, job.dag_node or "", job_type[id(job)], [], [], submitted(job)
            )
        node.jobs.append(job)
        node.runs += runs.get(id(job), ())
        node.end_time = max(node.end_time, job.end_time)
    return nodes


def critical_path(nodes: dict[NodeKey, Node], layouts: Iterable[DagLayout]) -> CriticalPath | None:
    """None if no dependency is known."""
    graph = _Graph(nodes, layouts)
    if not graph.layouts and all(job.dag_parents is None for node in nodes.values() for job in node.jobs):
        return None
    path = CriticalPath([])
    backwards: list[Node] = []
    enclosing: list[Node] = []
    seen: set[Node] = set()
    node: Node | None = graph.by_end[-1]
    if outer := next((each for each in nodes.values() if each.is_sub_dag and node in graph.inside(each)), None):
        node = outer
    while node is not None and node not in seen:
        seen.add(node)
        if node.is_sub_dag and (inside := graph.inside(node)):
            enclosing.append(node)
            node = _latest(inside)
            continue
        backwards.append(node)
        node = graph.latest_parent(node, path)
        while node is None and enclosing:
            node = graph.latest_parent(enclosing.pop(), path)
    start_time = graph.start_time
    for each in reversed(backwards):
        path.steps.append(_step(each, start_time))
        start_time = path.steps[-1].end_time
    return path


def _latest(nodes: Iterable[Node]) -> Node | None:
    return max(nodes, key=lambda node: node.end_time, default=None)


class _Graph:
    def __init__(self, nodes: dict[NodeKey, Node], layouts: Iterable[DagLayout]) -> None:
        self.nodes = nodes
        self.by_end = sorted(nodes.values(), key=lambda node: node.end_time)
        self.start_time = min(node.submit_time for node in self.by_end)
        self.by_dag: defaultdict[str | None, list[Node]] = defaultdict(list)
        self.by_dagman: defaultdict[int | None, list[Node]] = defaultdict(list)
        for node in self.by_end:
            self.by_dag[node.dag].append(node)
            self.by_dagman[node.jobs[-1].dagman_id].append(node)
        by_path = {layout.dag: layout for layout in layouts}
        by_name = {_file_name(path): layout for path, layout in by_path.items()}
        found = {dag: by_path.get(dag or "") or by_name.get(_file_name(dag)) for dag in self.by_dag}
        self.layouts = {dag: layout for dag, layout in found.items() if layout}

    def inside(self, node: Node) -> list[Node]:
        if children := self.by_dagman.get(node.jobs[-1].cluster):
            return self.by_dag[children[0].dag]
        name = self.layouts[node.dag].sub_dags.get(node.name) if node.dag in self.layouts else None
        candidates = (each for dag, nodes in self.by_dag.items() if name and _file_name(dag) == name for each in nodes)
        return [each for each in candidates if node.submit_time <= each.submit_time <= node.end_time]

    def latest_parent(self, node: Node, path: CriticalPath) -> Node | None:
        layout, listed = self.layouts.get(node.dag), node.jobs[-1].dag_parents
        if layout is not None and node.name in layout.parents:
            names = [name for index in layout.parents[node.name] for name in layout.statements[index]]
        elif listed is not None:
            names = list(filter(None, listed.split(",")))
        else:
            names = [""]
        parents = [self.nodes[node.dag, name] for name in names if (node.dag, name) in self.nodes]
        if len(parents) == len(names):
            return _latest(parents)
        siblings = self.by_dag[node.dag]
        earlier = siblings[: bisect_right(siblings, node.submit_time + _SLACK_SECONDS, key=lambda each: each.end_time)]
        stand_in = _latest([*parents, *(each for each in earlier[-3:] if each.submit_time < node.submit_time)])
        path.inferred_links += stand_in is not None and stand_in not in parents
        return stand_in


def _file_name(path: str | None) -> str:
    return (path or "").rpartition("/")[2]


def _step(node: Node, start_time: int) -> Step:
    """A second counts once, also when the node has several jobs side by side."""
    end_time = max(start_time, node.end_time)
    useful = [run for run in node.runs if run.outcome in ("completed", "running")]
    running_seconds = _covered_seconds(useful, start_time, end_time)
    return Step(
        node, start_time, end_time, running_seconds, _covered_seconds(node.runs, start_time, end_time) - running_seconds
    )


def _covered_seconds(runs: list[Run], start_time: int, end_time: int) -> float:
    seconds, reached_time = 0.0, start_time
    for run in sorted(runs, key=lambda each: each.start_time):
        stop_time = min(run.end_time, end_time)
        seconds += max(0, stop_time - max(run.start_time, reached_time))
        reached_time = max(reached_time, stop_time)
    return seconds
