"""The part of `check` that reads HTCondor's configuration: what owners can do to bills, and whether sizes are safe."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from condormeter.sources.pool import collector
from condormeter.sources.pool.workers import QueryError, Workers
from condormeter.text import counted

Step = Iterator[tuple[Literal["ok", "note", "FAIL"], str]]
DROP_IN = "Install config/99-condormeter.conf on the schedd"
_SAFEGUARDS = (
    ("GlobalJobId QDate JobUniverse AcctGroup AccountingGroup", "edit {}, for want of IMMUTABLE_JOB_ATTRS", DROP_IN),
    ("MachineAttrCpus0 RemotePool LastRemotePool", "edit {}, for want of PROTECTED_JOB_ATTRS", DROP_IN),
    ("CondormeterNewJob", "submit a job that claims to have run already", DROP_IN),
    (
        "JobCurrentStartDate RemoteWallClockTime",
        "edit {}, and so add runs to their own bill",
        "See CONDORMETER_PROTECT_RUNS in config/99-condormeter.conf",
    ),
    (
        "VacateReason GPUsProvisioned",
        "edit {}, and so blame the site for an eviction, or add GPUs to their own bill",
        "See CONDORMETER_SECURE_EPOCHS in config/99-condormeter.conf",
    ),
    (
        "AssignAccountingGroup",
        "charge a job to any group, unless the site has a rule of its own",
        "See CONDORMETER_GROUP_MAP in config/99-condormeter.conf",
    ),
)
"""What must be among a schedd's attributes and transforms, what owners can do otherwise, and the fix."""
_SAMPLED_NODES = 10
_MEMORY_USE = re.compile("(?i)MemoryUsage|ResidentSetSize")
_ENFORCED = "memory limits are enforced"


def safeguards(workers: Workers, schedd: collector.ScheddAddress) -> Step:
    """Tell what the schedd lets owners do to their own bills."""
    names: tuple[str, ...] = (
        "IMMUTABLE_JOB_ATTRS",
        "SYSTEM_IMMUTABLE_JOB_ATTRS",
        "PROTECTED_JOB_ATTRS",
        "SECURE_JOB_ATTRS",
    )
    names += ("JOB_TRANSFORM_NAMES", "SYSTEM_PERIODIC_REMOVE")
    (settings,) = workers.call(collector.read_settings, schedd, names)
    if settings is None:
        yield "note", "does not tell its configuration, so it is unknown whether owners can change their bills"
        return
    if _MEMORY_USE.search(settings[-1]):
        yield (
            "FAIL" if schedd.has_sizes else "note",
            "SYSTEM_PERIODIC_REMOVE goes by memory, so it could remove a job that outgrows a size of `export policy`",
        )
    listed = set(" ".join(settings[:-1]).lower().replace(",", " ").split())
    lacking = [
        f"owners can {deed.format(', '.join(missing))}. {fix}"
        for words, deed, fix in _SAFEGUARDS
        if (missing := [word for word in words.split() if word.lower() not in listed])
    ]
    yield from [("note", text) for text in lacking] or [("ok", "has every safeguard against owners' edits")]


def memory_limits(workers: Workers, pool: str) -> Step:
    """Where nothing stops a job at its size, those that outgrow it could exhaust the node."""
    try:
        ((count, nodes),) = workers.call(collector.sample_nodes, pool, _SAMPLED_NODES)
    except QueryError:
        yield "note", f"they did not answer in time, so it is unknown whether {_ENFORCED}"
        return
    by_verdict = defaultdict(list)
    for name, is_in_cgroup, settings in nodes:
        by_verdict[_enforcement(settings, is_in_cgroup=is_in_cgroup)].append(name)
    for verdict, names in by_verdict.items():
        which = f"{len(names)} of {counted(len(nodes), 'node')}" + (
            f" sampled from {count:,}" if count > len(nodes) else ""
        )
        yield "ok" if verdict == _ENFORCED else "note", f"on {which}, such as {names[0]}, {verdict}"


def _enforcement(settings: list[str] | None, *, is_in_cgroup: bool) -> str:
    if settings is None:
        return _ENFORCED if is_in_cgroup else f"the configuration cannot be read, so it is unknown whether {_ENFORCED}"
    cgroup, policy, preempt = settings
    wants_cgroups = bool(cgroup) and policy.lower() in ("hard", "custom")
    if _MEMORY_USE.search(preempt) or (wants_cgroups and is_in_cgroup):
        return _ENFORCED
    if wants_cgroups:
        return (
            "cgroups are set to enforce memory limits. No running job confirms that, as one would from HTCondor 25.8.2"
        )
    return (
        "nothing enforces memory limits, which `export policy --sizes` needs. "
        "Give them cgroups, or `use POLICY : HOLD_IF_MEMORY_EXCEEDED`"
    )
