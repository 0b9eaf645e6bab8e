"""What a batch has asked for since, and how a job can ask for more on a second try."""

import re
from collections.abc import Iterable, Sequence
from math import ceil
from operator import attrgetter

from msgspec import Struct

from condormeter.model.diagnosis.profile import Profile, Totals
from condormeter.model.runs.sized import LIMIT_HOLDS, MEMORY_WORDS
from condormeter.model.units import MIB
from condormeter.text import Words, iso_time, size

_MOST_REQUESTS = 4
_FIRST_VERSIONS = {"memory": (25, 2, 1), "disk": (25, 10, 1)}
_IS_MEMORY_HOLD = (
    f"member({{0}}HoldReasonCode ?: 0, {{{{{', '.join(map(str, LIMIT_HOLDS))}}}}}) "
    f'&& regexp("(?i){MEMORY_WORDS}", {{0}}HoldReason)'
)
"""The codes are those of the node's policy, the site's and the starter's. Only the words tell what they are about."""

Version = tuple[int, ...]


class Request(Struct):
    """A batch's runs with one request. A run is ready at its job's submission, or at the end of the run before."""

    cores: float
    gpus: float
    memory_bytes: int
    first_ready_time: int
    last_ready_time: int
    first_end_time: int
    last_cluster: int
    has_run_out_of_memory: bool = False

    def join(self, other: "Request") -> None:
        for name in ("first_ready_time", "first_end_time"):
            setattr(self, name, min(getattr(self, name), getattr(other, name)))
        for name in ("memory_bytes", "last_ready_time", "last_cluster", "has_run_out_of_memory"):
            setattr(self, name, max(getattr(self, name), getattr(other, name)))

    def answers(self, old: "Request") -> bool:
        """Tell whether it came after the old one had a result, and is no second try of the same jobs."""
        return self.first_ready_time >= old.first_end_time and self.last_cluster != old.last_cluster

    def is_one_of_many(self, earlier: Iterable["Request"]) -> bool:
        """A batch with many sizes of memory has a request for each job, and a new one is no change of mind."""
        return sum((old.cores, old.gpus) == (self.cores, self.gpus) for old in earlier) >= _MOST_REQUESTS

    def has_room_for(self, peak_bytes: int) -> bool:
        return self.memory_bytes >= peak_bytes and not self.has_run_out_of_memory

    def words(self) -> Words:
        memory = f", with {size(self.memory_bytes)} of memory" if self.memory_bytes else ""
        return (
            f"since {iso_time(self.first_ready_time)[:10]}, "
            f"such jobs ask for {Profile(self.cores, self.gpus).size}{memory}."
        )


class BatchHistory(Struct, frozen=True):
    """What is known of a batch beyond the runs that are diagnosed."""

    new_request: Request | None = None
    raised_disk_bytes: int = 0
    """What it has asked for since the last of its runs ran out of disk."""
    version: Version | None = None
    """Of the oldest HTCondor that it was submitted with."""
    memory_peaks: Sequence[tuple[int, float]] = ()
    """The peak and the wall time of its latest completed runs, where the peaks are uneven."""
    whole: Totals | None = None
    """For one job or cluster: of all like it."""


def new_request(requests: Sequence[Request]) -> Request | None:
    """Return the request that has replaced the others: one submitted after them all, and after each had a result."""
    if len(requests) < 2:
        return None
    *earlier, latest = sorted(requests, key=attrgetter("last_ready_time"))
    is_later = all(latest.first_ready_time > old.last_ready_time and latest.answers(old) for old in earlier)
    return latest if is_later and not latest.is_one_of_many(earlier) else None


def parse_version(text: str | None) -> Version | None:
    found = re.search(r"(\d{1,3})\.(\d{1,3})\.(\d{1,3})", text or "")
    return tuple(map(int, found.groups())) if found else None


def can_retry(resource: str, version: Version | None) -> bool:
    return version is not None and version >= _FIRST_VERSIONS[resource]


def retry_lines(first_bytes: int, second_bytes: int, version: Version | None) -> list[str]:
    """Return submit lines for a memory request that grows once. Those for an unknown version work with any."""
    if can_retry("memory", version):
        return [f"request_memory = {submit_size(first_bytes)}", f"retry_request_memory = {submit_size(second_bytes)}"]
    first_mib, second_mib = first_bytes // MIB, ceil(second_bytes / MIB)
    return [
        f"request_memory = {_IS_MEMORY_HOLD.format('Last')} ? {second_mib} : {first_mib}",
        f"periodic_release = {_IS_MEMORY_HOLD.format('')} && RequestMemory < {second_mib}",
    ]


def submit_size(size_bytes: int) -> str:
    """Spell a size for condor_submit, to which MB means MiB."""
    return f"{ceil(size_bytes / MIB)} MB"
