"""Write the policy, so that a schedd finds either the old file or the new one."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from condormeter.errors import CondormeterError
from condormeter.outputs.drafts import publish
from condormeter.sources.configuration import fault_in

_HEADING = (
    "# Written by `condormeter export policy`, which replaces it. To end the policy, remove it and run condor_reconfig."
)


def write_policy(path: Path, parts: Iterable[Iterable[str]]) -> bool:
    """Return whether the file has changed."""
    text = "\n\n".join([_HEADING, *("\n".join(lines) for lines in parts)]) + "\n"
    if path.is_file() and path.read_bytes() == text.encode():
        return False
    # HTCondor reads all files in its directory, but for those that begin with a dot.
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        (draft := Path(directory, "policy")).write_text(text, encoding="utf-8")
        if fault := fault_in(draft):
            raise CondormeterError(f"HTCondor's parser refuses the new policy, so {path} stays as it is: {fault}")
        draft.chmod(0o644)  # HTCondor's tools read it as any user.
        publish(draft, path)
    return True
