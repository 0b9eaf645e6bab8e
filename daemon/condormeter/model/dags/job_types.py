"""A DAG node's job type: its name without the numbering."""

import re
from functools import lru_cache

_SEPARATOR = re.compile(r"([_.:\-+])")
# A counter, in decimal or hexadecimal, alone or after "ID": 0001, 00A3, ID0000004, or a piece of a UUID.
_NUMBERING = re.compile(r"(?:ID)?(?:\d+|(?=.*\d)[0-9A-F]{3,}|(?=.*\d)[0-9a-f]{4,})")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def job_type(node: str, pattern: re.Pattern[str] | None = None) -> str:
    """With a pattern, the type is its first group, or else the whole match."""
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
