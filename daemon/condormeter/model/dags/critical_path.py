"""The chain of nodes that a workflow really waited for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from condormeter.model.dags.files import DagFile, NodeKind, file_name
from condormeter.model.dags.nodes import Node, NodeKey
from condormeter.model.facts import Outcome

_SLACK_SECONDS = 2


class Step(Struct):
    """From the end of the step before to this node's end. Running, lost and waiting time add up to that."""

    node: Node
    start_time: int
    end_time: int
    running_seconds: float
    lost_seconds: float
    script_seconds: float
    """The part of the waiting time in which the node's PRE or POST script ran."""

    @property
    def waiting_seconds(self) -> float:
        return max(0.0, self.end_time - self.start_time - self.running_seconds - self.lost_seconds)


class CriticalPath(Struct):
    steps: list[Step]
    inferred_links: int = 0
    """Where a node's parents are unknown or have no record, the node that ended last before it stands in."""


def critical_path(nodes: dict[NodeKey, Node], files: Mapping[str | None, DagFile]) -> CriticalPath | None:
    """Return the chain of nodes that set the workflow's length, or None if no dependency is known."""
    if not files and all(node_try.dag_parents is None for node in nodes.values() for node_try in node.tries):
        return None
    # No node waits for the end of a service or a provisioner.
    awaited = {key: node for key, node in nodes.items() if node.kind in (None, NodeKind.FINAL)}
    graph, path = _Graph(awaited or nodes, files), CriticalPath([])
    backwards: list[Node] = []
    enclosing: list[Node] = []
    seen: set[Node] = set()
    node: Node | None = graph.by_end[-1]
    if outer := next((other for other in nodes.values() if other.is_sub_dag and node in graph.inside(other)), None):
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
    start_time = min(node.submit_time for node in nodes.values())
    for node in reversed(backwards):
        path.steps.append(_step(node, start_time))
        start_time = path.steps[-1].end_time
    return path


def _latest(nodes: Iterable[Node]) -> Node | None:
    return max(nodes, key=lambda node: node.end_time, default=None)


class _Graph:
    def __init__(self, nodes: dict[NodeKey, Node], files: Mapping[str | None, DagFile]) -> None:
        self.nodes, self.files = nodes, files
        self.by_end = sorted(nodes.values(), key=lambda node: node.end_time)
        self.by_dag: defaultdict[str | None, list[Node]] = defaultdict(list)
        self.by_dagman: defaultdict[int | None, list[Node]] = defaultdict(list)
        for node in self.by_end:
            self.by_dag[node.dag].append(node)
            self.by_dagman[node.tries[-1].dagman_id].append(node)

    def inside(self, node: Node) -> list[Node]:
        if children := self.by_dagman.get(node.tries[-1].cluster):
            return self.by_dag[children[0].dag]
        name = self.files[node.dag].sub_dags.get(node.name) if node.dag in self.files else None
        candidates = (node for dag, nodes in self.by_dag.items() if name and file_name(dag) == name for node in nodes)
        return [candidate for candidate in candidates if node.submit_time <= candidate.submit_time <= node.end_time]

    def latest_parent(self, node: Node, path: CriticalPath) -> Node | None:
        siblings = self.by_dag[node.dag]
        if node.kind == NodeKind.FINAL:
            return _latest(sibling for sibling in siblings if sibling is not node)
        names = self._parent_names(node)
        parents = [self.nodes[node.dag, name] for name in names or () if (node.dag, name) in self.nodes]
        if names is not None and len(parents) == len(names):
            return _latest(parents)
        earlier = siblings[: bisect_right(siblings, node.submit_time + _SLACK_SECONDS, key=lambda node: node.end_time)]
        stand_in = _latest([*parents, *(other for other in earlier[-3:] if other.submit_time < node.submit_time)])
        path.inferred_links += stand_in is not None and stand_in not in parents
        return stand_in

    def _parent_names(self, node: Node) -> list[str] | None:
        if (file := self.files.get(node.dag)) is not None and node.name in file.parents:
            return [name for name in file.parents_of(node.name) if name not in file.done]
        listed = node.tries[-1].dag_parents
        # A FINAL node's ad lists no parents. It shows itself by starting only when all other nodes have ended.
        siblings = self.by_dag[node.dag]
        may_be_final = siblings[1:] and siblings[-1] is node and siblings[-2].end_time <= node.submit_time
        return None if listed is None or (not listed and may_be_final) else list(filter(None, listed.split(",")))


def _step(node: Node, start_time: int) -> Step:
    """Divide a node's time. A second counts once, also when the node has several jobs side by side."""
    end_time = max(start_time, node.end_time)
    runs = [(run.start_time, run.end_time) for run in node.runs]
    useful = [
        (run.start_time, run.end_time)
        for run in node.judged_runs
        if run.outcome in (Outcome.COMPLETED, Outcome.RUNNING)
    ]
    running_seconds, all_seconds, with_scripts_seconds = (
        _covered_seconds(spans, start_time, end_time)
        for spans in (useful, runs, runs + [script for node_try in node.tries for script in node_try.scripts])
    )
    lost_seconds, script_seconds = all_seconds - running_seconds, with_scripts_seconds - all_seconds
    return Step(node, start_time, end_time, running_seconds, lost_seconds, script_seconds)


def _covered_seconds(spans: list[tuple[int, int]], start_time: int, end_time: int) -> float:
    seconds, reached_time = 0.0, start_time
    for first_time, last_time in sorted(spans):
        stop_time = min(last_time, end_time)
        seconds += max(0, stop_time - max(first_time, reached_time))
        reached_time = max(reached_time, stop_time)
    return seconds
