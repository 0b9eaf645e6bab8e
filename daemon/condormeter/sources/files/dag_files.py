"""A .dag file's dependencies, with its splices and includes."""

import re
from pathlib import Path

from condormeter.model.dags.files import DagFile, NodeKind
from condormeter.sources.files.input_file import BrokenFileError, InputFile

_SIGNATURE = re.compile(
    r"(?im)^[ \t]*(?:JOB|NODE|FINAL|SPLICE|SUBDAG[ \t]+EXTERNAL)[ \t]+[^\s=]+[ \t]+[^\s=]|^[ \t]*INCLUDE[ \t]+\S+\s*$"
)
_COMMAND = re.compile(
    r"(?i)(JOB|NODE|FINAL|SERVICE|PROVISIONER|SPLICE|SUBDAG|INCLUDE|PARENT|VARS|RETRY|SCRIPT|PRIORITY|CATEGORY|MAXJOBS"
    r"|CONFIG|DOT|DONE|ENV|ABORT-DAG-ON|PRE_SKIP|SET_JOB_ATTR|NODE_STATUS_FILE|JOBSTATE_LOG|SUBMIT-DESCRIPTION)\s"
)
_MAX_FILES = 10_000
_NODE_COMMANDS = {"JOB": None, "NODE": None} | {kind.upper(): kind for kind in NodeKind}


class _Scope:
    """The top DAG, or one splice in it."""

    def __init__(self, prefix: str, directory: Path) -> None:
        self.prefix, self.directory = prefix, directory
        self.nodes: list[str] = []
        self.splices: dict[str, _Scope] = {}
        self.links: list[tuple[list[str], list[str]]] = []
        self.first: list[str] = []
        self.last: list[str] = []


def is_dag_file(name: str, head: str) -> bool:
    """Tell a DAG from prose, where a line may begin with "job" too. Unless its name tells, its lines must."""
    # The others are comments, inline submit descriptions and continued lines.
    lines = [line.strip() for line in head.replace("\\\n", " ").splitlines()]
    statements = [line for line in lines if len(line.split()) > 1 and line[0] != "#" and "=" not in line]
    is_named = ".dag" in name.rpartition("/")[2].lower()
    fitting = sum(bool(_COMMAND.match(line)) for line in statements)
    return bool(_SIGNATURE.search(head)) and (is_named or fitting >= 0.9 * len(statements))


def read_dag_file(file: InputFile, dag: str) -> DagFile:
    found = DagFile(dag)
    _read_scope(file, _Scope("", file.path.parent), found, [], [0])
    return found


def _read_scope(file: InputFile, scope: _Scope, found: DagFile, trail: list[Path], files: list[int]) -> None:
    _read_statements(file, scope, found, trail, files)
    have_parents: set[str] = set()
    have_children: set[str] = set()
    for parent_names, child_names in scope.links:
        found.statements.append([node for name in parent_names for node in _ends(scope, name, "last")])
        have_children.update(found.statements[-1])
        for child in (node for name in child_names for node in _ends(scope, name, "first")):
            have_parents.add(child)
            found.parents.setdefault(child, []).append(len(found.statements) - 1)
    for end, linked in (("first", have_parents), ("last", have_children)):
        nodes = [*scope.nodes, *(node for splice in scope.splices.values() for node in getattr(splice, end))]
        setattr(scope, end, [node for node in nodes if node not in linked])


def _ends(scope: _Scope, name: str, end: str) -> list[str]:
    return getattr(scope.splices[name], end) if name in scope.splices else [scope.prefix + name]


def _add_node(found: DagFile, scope: _Scope, name: str, kind: NodeKind | None, options: list[str]) -> None:
    name = scope.prefix + name
    found.parents.setdefault(name, [])
    if kind is None:
        scope.nodes.append(name)
    else:
        found.kinds[name] = kind
    if "DONE" in options:
        found.done.append(name)


def _read_statements(file: InputFile, scope: _Scope, found: DagFile, trail: list[Path], files: list[int]) -> None:
    files[0] += 1
    trail = [*trail, file.path.resolve()]
    statement, block_end = "", None
    for number, line in file.lines():
        if block_end is not None:
            block_end = None if line.strip() == block_end else block_end
            continue
        statement += line.strip() if line[-1] == "\n" else line
        if statement.endswith("\\"):
            statement = statement[:-1] + " "
            continue
        words, statement = statement.split(), ""
        keywords = [word.upper() for word in words]
        # An inline submit description has words of its own, such as "include".
        if words and keywords[0] in (*_NODE_COMMANDS, "SUBMIT-DESCRIPTION"):
            opener = next((word for word in words[2:] if word == "{" or word.startswith("@=")), None)
            block_end = opener and ("}" if opener == "{" else f"@{opener[2:]}")
        match keywords:
            case [command, _, _, *options] if command in _NODE_COMMANDS:
                _add_node(found, scope, words[1], _NODE_COMMANDS[command], options)
            case ["SUBDAG", "EXTERNAL", _, _, *options]:
                _add_node(found, scope, words[2], None, options)
                found.sub_dags[scope.nodes[-1]] = Path(words[3]).name
            case ["DONE", _]:
                found.done.append(scope.prefix + words[1])
            case ["PARENT", *_] | ["WEAK", "PARENT", *_] if "CHILD" in keywords:
                split = keywords.index("CHILD")
                scope.links.append((words[keywords.index("PARENT") + 1 : split], words[split + 1 :]))
            case ["SPLICE", _, _, *_] | ["INCLUDE", _]:
                directory = scope.directory / (words[4] if keywords[3:4] == ["DIR"] and words[4:] else "")
                path = directory / words[2 if keywords[0] == "SPLICE" else 1]
                if not path.is_file() or path.resolve() in trail or files[0] > _MAX_FILES:
                    raise BrokenFileError(number, f"{path} is missing, or includes itself; dependencies were left out")
                if keywords[0] == "INCLUDE":
                    _read_statements(InputFile(path), scope, found, trail, files)
                else:
                    splice = scope.splices[words[1]] = _Scope(f"{scope.prefix}{words[1]}+", directory)
                    _read_scope(InputFile(path), splice, found, trail, files)
