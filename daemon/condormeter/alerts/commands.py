"""Commands with which an administrator can act on an alert. They name jobs by their ids alone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import ceil
from shlex import join

from condormeter.model.diagnosis.finding import Finding, suggestions
from condormeter.model.units import KIB, MIB

_MOST_IDS = 200
_REASON = "Held by an administrator, after the alert {}"
_REQUESTS = {
    "suggested_cores": ("RequestCpus", 1),
    "suggested_gpus": ("RequestGPUs", 1),
    "suggested_memory_bytes": ("RequestMemory", MIB),
    "suggested_disk_bytes": ("RequestDisk", KIB),
}
JobOfSchedd = tuple[str | None, str]


def hold_commands(rule: str, jobs: Sequence[JobOfSchedd]) -> list[str]:
    """The jobs come worst first."""
    which = "these jobs" if len(jobs) <= _MOST_IDS else f"the worst {_MOST_IDS}"
    commands = (join(["condor_hold", *place, "-reason", _REASON.format(rule), *ids]) for place, ids in _by_schedd(jobs))
    return [f"# To hold {which}. What they have not checkpointed is lost.", *commands]


def hold_idle_commands(rule: str, jobs: Sequence[JobOfSchedd]) -> list[str]:
    commands = (
        join(
            ["condor_hold", *place, "-reason", _REASON.format(rule), "-constraint", f"JobStatus == 1 && {_among(ids)}"]
        )
        for place, ids in _by_schedd(jobs)
    )
    return ["# To keep the idle jobs of the same clusters from starting.", *commands]


def edit_commands(jobs: Sequence[JobOfSchedd], findings: Iterable[Finding]) -> list[str]:
    """A size that counts on a second try is left out, as an edit gives none."""
    advice = [finding for finding in findings if finding.submit_lines and not finding.suggested_retry_memory_bytes]
    sizes = suggestions(advice)
    edits = [f"{name}={ceil(size / unit)}" for key, (name, unit) in _REQUESTS.items() if (size := sizes[key])]
    if not edits:
        return []
    case = advice[0].case
    is_alike = f"member(JobStatus, {{1, 5}}) && RequestCpus == {case.total.requested_cores or case.cores:g}"
    commands = (
        join(["condor_qedit", *place, "-constraint", f"{is_alike} && {_among(ids)}", *edits])
        for place, ids in _by_schedd(jobs)
    )
    return ["# To give the advised request to the idle and held jobs of the same clusters.", *commands]


def _by_schedd(jobs: Sequence[JobOfSchedd]) -> list[tuple[list[str], list[str]]]:
    ids = defaultdict(list)
    for schedd, job_id in list(dict.fromkeys(jobs))[:_MOST_IDS]:
        ids[schedd].append(job_id)
    return [(["-name", schedd] if schedd else [], own) for schedd, own in ids.items()]


def _among(job_ids: list[str]) -> str:
    clusters = sorted({int(job_id.partition(".")[0]) for job_id in job_ids})
    return f"member(ClusterId, {{{', '.join(map(str, clusters))}}})"
