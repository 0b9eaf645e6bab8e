"""A .dag file's dependencies, with its splices and includes."""

import re
from pathlib import Path

from condormeter.model.workflows import DagLayout
from condormeter.sources.input_file import BrokenFileError, InputFile

SIGNATURE = re.compile(
    r"(?im)^[ \t]*(?:JOB|NODE|SPLICE|SUBDAG[ \t]+EXTERNAL)[ \t]+[^\s=]+[ \t]+[^\s=]|^[ \t]*INCLUDE[ \t]+\S+\s*$"
)
_MAX_FILES = 10_000


class _Scope:
    """The top DAG, or one splice in it."""

    def __init__(self, prefix: str, directory: Path) -> None:
        self.prefix, self.directory = prefix, directory
        self.nodes: list[str] = []
        self.splices: dict[str, _Scope] = {}
        self.links: list[tuple[list[str], list[str]]] = []
        self.first: list[str] = []
        self.last: list[str] = []


def read_dag_file(file: InputFile, dag: str) -> DagLayout:
    layout = DagLayout(dag)
    _read_scope(file, _Scope("", file.path.parent), layout, [], [0])
    return layout


def _read_scope(file: InputFile, scope: _Scope, layout: DagLayout, trail: list[Path], files: list[int]) -> None:
    _read_statements(file, scope, layout, trail, files)
    have_parents: set[str] = set()
    have_children: set[str] = set()
    for parent_names, child_names in scope.links:
        layout.statements.append([node for name in parent_names for node in _ends(scope, name, "last")])
        have_children.update(layout.statements[-1])
        for child in (node for name in child_names for node in _ends(scope, name, "first")):
            have_parents.add(child)
            layout.parents.setdefault(child, []).append(len(layout.statements) - 1)
    for end, linked in (("first", have_parents), ("last", have_children)):
        nodes = [*scope.nodes, *(node for splice in scope.splices.values() for node in getattr(splice, end))]
        setattr(scope, end, [node for node in nodes if node not in linked])


def _ends(scope: _Scope, name: str, end: str) -> list[str]:
    return getattr(scope.splices[name], end) if name in scope.splices else [scope.prefix + name]


def _read_statements(file: InputFile, scope: _Scope, layout: DagLayout, trail: list[Path], files: list[int]) -> None:
    files[0] += 1
    trail = [*trail, file.path.resolve()]
    statement = ""
    for number, line in file.lines():
        statement += line.strip() if line[-1] == "\n" else line
        if statement.endswith("\\"):
            statement = statement[:-1] + " "
            continue
        words, statement = statement.split(), ""
        keywords = [word.upper() for word in words]
        match keywords:
            case ["JOB" | "NODE" | "FINAL", _, _, *_]:
                scope.nodes.append(scope.prefix + words[1])
                layout.parents.setdefault(scope.nodes[-1], [])
            case ["SUBDAG", "EXTERNAL", _, _, *_]:
                scope.nodes.append(scope.prefix + words[2])
                layout.parents.setdefault(scope.nodes[-1], [])
                layout.sub_dags[scope.nodes[-1]] = Path(words[3]).name
            case ["PARENT", *_] if "CHILD" in keywords:
                split = keywords.index("CHILD")
                scope.links.append((words[1:split], words[split + 1 :]))
            case ["SPLICE", _, _, *_] | ["INCLUDE", _]:
                directory = scope.directory / (words[4] if keywords[3:4] == ["DIR"] and words[4:] else "")
                path = directory / words[2 if keywords[0] == "SPLICE" else 1]
                if not path.is_file() or path.resolve() in trail or files[0] > _MAX_FILES:
                    raise BrokenFileError(number, f"{path} is missing, or includes itself; dependencies were left out")
                if keywords[0] == "INCLUDE":
                    _read_statements(InputFile(path), scope, layout, trail, files)
                else:
                    splice = scope.splices[words[1]] = _Scope(f"{scope.prefix}{words[1]}+", directory)
                    _read_scope(InputFile(path), splice, layout, trail, files)
