"""What a DAG's own files and names say: its dependencies, DAGMan's events, and each node's job type."""

import re
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

_SEPARATOR = re.compile(r"([_.:\-+])")
# A counter, in decimal or hexadecimal, alone or after "ID": 0001, 00A3, ID0000004, or a piece of a UUID.
_NUMBERING = re.compile(r"(?:ID)?(?:\d+|(?=.*\d)[0-9A-F]{3,}|(?=.*\d)[0-9a-f]{4,})")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")

CLUSTER_IN_BATCH = "[+][0-9]{1,10}$"
"""DAGMan names a batch after the top DAG's file and cluster, and hands that name down."""


class NodeKind(StrEnum):
    """Nodes that stand outside the graph of parents and children."""

    FINAL = "final"
    SERVICE = "service"
    PROVISIONER = "provisioner"


class DagFile(Struct):
    dag: str
    statements: list[list[str]] = []
    """The parents of each PARENT statement. A thousand parents of a thousand children stay a thousand names."""
    parents: dict[str, list[int]] = {}
    """For each node, indexes into `statements`."""
    sub_dags: dict[str, str] = {}
    """File names by node."""
    kinds: dict[str, NodeKind] = {}
    done: list[str] = []
    """Nodes that the file marks as DONE."""

    def parents_of(self, node: str) -> list[str]:
        return [name for index in self.parents[node] for name in self.statements[index]]


class DagEventKind(StrEnum):
    NOOP = "noop"
    PRE_SCRIPT = "pre_script"
    PRE_SKIP = "pre_skip"
    SUBMIT_FAILURE = "submit_failure"
    POST_SCRIPT = "post_script"
    EXIT = "exit"
    """Of DAGMan itself."""


class DagEvent(Struct, gc=False):
    """Something that DAGMan did without a job."""

    dag: str
    kind: DagEventKind
    node: str
    """Empty for an exit."""
    start_time: int
    end_time: int
    exit_code: int = 0
    dagman_id: int | None = None
    batch: str | None = None
    schedd: str | None = None
    owner: str | None = None


def file_name(path: str | None) -> str:
    return (path or "").rpartition("/")[2]


def files_by_dag(dags: Iterable[str | None], files: Iterable[DagFile]) -> dict[str | None, DagFile]:
    """Find each DAG's file. It may have been copied since the run, and then the name must do."""
    by_path = {file.dag: file for file in files}
    by_name = {file_name(path): file for path, file in by_path.items()}
    return {dag: file for dag in dags if (file := by_path.get(dag or "") or by_name.get(file_name(dag)))}


def job_type(node: str, pattern: re.Pattern[str] | None = None) -> str:
    """Return a node's name without its numbering or, with a pattern, its first group or whole match."""
    if pattern is not None:
        match = pattern.search(node)
        return (match and match.group(1 if pattern.groups else 0)) or "other"
    # In a splice, a node is named splice+node.
    name = _UUID.sub("0", node.rpartition("+")[2])
    stem = name.rstrip("0123456789")
    # Most names end in a counter. Whichever it is, the type is the same, so it is worked out once.
    is_counted = stem != name and stem.endswith(tuple("_.:-"))
    return _without_numbering(f"{stem}0", "") if is_counted else _without_numbering(name, node)


@lru_cache(maxsize=1000)
def _without_numbering(text: str, node: str) -> str:
    pieces = _SEPARATOR.split(text)
    words = zip(["", *pieces[1::2]], pieces[::2], strict=True)
    name = "".join(separator + word for separator, word in words if not _NUMBERING.fullmatch(word))
    if len(pieces) == 1 or not _NUMBERING.fullmatch(pieces[-1]):
        name = (name or node).rstrip("0123456789")
    return name.strip("_.:-") or "node"


def split_default_batch(batch: str | None) -> tuple[str | None, int | None]:
    """Return a batch's name without the top DAGMan's cluster, and that cluster. Other names stay whole."""
    found = re.search(CLUSTER_IN_BATCH, batch or "")
    return (found.string[: found.start() + 1], int(found[0])) if found else (batch, None)
