"""What a diagnosis looks at, and what one of its findings consists of."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from math import ceil
from typing import ClassVar, NamedTuple, Self

from msgspec import Struct

from condormeter.model.diagnosis.hosts import HostFault, HostVerdict
from condormeter.model.diagnosis.profile import Allocation, Ending, Profile, Scarcity, Totals
from condormeter.model.diagnosis.requests import BatchHistory, Request, retry_lines, submit_size
from condormeter.model.facts import Cause, Job, Run
from condormeter.model.matching import Match
from condormeter.model.units import SECONDS_PER_HOUR
from condormeter.text import Words

SOUND_ENDINGS = (Ending.COMPLETED, Ending.RUNNING, Ending.EVICTED, Ending.REMOVED, Ending.OTHER)
"""Runs that show how the job behaves. The others may have broken at once, so they only raise the peaks."""
JUDGED_SECONDS, SHORT_SECONDS = 15, 60
QUICK_FAILURE_SECONDS = 600
"""A failure weighs at least as much as this time on its slot. Quick ones waste little, and matter all the same."""
SUGGESTIONS = (
    "suggested_cores",
    "suggested_memory_bytes",
    "suggested_gpus",
    "suggested_disk_bytes",
    "suggested_retry_memory_bytes",
)
_SET_UP_SECONDS = SECONDS_PER_HOUR
"""Until a run has completed or is this old, it may only be setting up."""
_SPARE_CORES = 0.1


class UsualWait(NamedTuple):
    size: str
    runs: int
    median_seconds: float
    p90_seconds: float


class Context(Struct, frozen=True):
    """What a diagnosis knows besides the profile."""

    scarcity: Scarcity = Scarcity()
    is_settled: bool = False
    """The runs are known to be past their set-up."""
    history: BatchHistory = BatchHistory()
    host_faults: Mapping[str, Sequence[HostFault]] = {}
    runs: Sequence[Run] = ()
    """All of a job or a cluster. Of a batch, those on slow hosts."""
    job: Job | None = None
    """If the profile is that of one job. The rest tells where that job is now."""
    idle_seconds: float | None = None
    match: Match | None = None
    usual_wait: UsualWait | None = None


class Case:
    """A profile and its context, with what most findings ask of them."""

    def __init__(self, profile: Profile, context: Context) -> None:
        self.profile, self.context, self.job, self.scarcity = profile, context, context.job, context.scarcity
        self.cores, self.gpus = profile.cores, profile.gpus
        self.total = total = profile.total
        # With fewer cores than its busiest stretch used, a run would take longer.
        total.needed_cores = max(total.needed_cores, min(ceil(self.cores), ceil(total.peak_used_cores - _SPARE_CORES)))
        self.sound = profile.only(*SOUND_ENDINGS)
        self.completed = profile.only(Ending.COMPLETED)
        running = profile.only(Ending.RUNNING)
        # The first jobs to complete are the smallest, and say little of many that still run.
        self.has_shown_its_end = 0 < self.completed.runs >= running.runs / 2
        self.is_settled = context.is_settled or self.has_shown_its_end or self.sound.run_seconds >= _SET_UP_SECONDS
        # A hang spoils the mean use, so that says nothing about the request.
        self.hangs = 0 < running.stalled_runs >= (running.runs if self.job else self.sound.runs / 2)

    @cached_property
    def slowed(self) -> list[tuple[Run, HostFault]]:
        """The runs that took place on a host while it was slow."""
        return [
            (run, fault)
            for run in self.context.runs
            for fault in self.context.host_faults.get(run.host or "", ())
            if fault.verdict is HostVerdict.SLOW and run.wall_seconds and run.cause != Cause.BAD_HOST
            if fault.is_during(run.start_time + 1, run.end_time)
        ]

    def allocated_core_seconds(self, totals: Totals) -> float:
        return self.scarcity.allocated_core_seconds(Allocation(self.cores, self.gpus, totals))

    @property
    def cores_busy(self) -> str:
        sound = self.sound
        when = " while executing" if sound.executing_core_seconds < 0.95 * sound.measured_core_seconds else ""
        return _busy(sound.cpu_efficiency or 0, self.cores, "core", when)

    @property
    def gpus_busy(self) -> str:
        return _busy(min(1, self.sound.gpu_efficiency or 0), self.gpus, "GPU")


class Saving(NamedTuple):
    """What following the advice would have saved."""

    seconds: float
    unit: str
    verb: str = "would have saved"
    of_what: str = ""


class Finding(Struct, kw_only=True, eq=False):
    """Each subclass in findings/ is tried on every case."""

    name: ClassVar[str]
    is_fault: ClassVar[bool] = True
    is_aside: ClassVar[bool] = False
    """It comes after the others, and does not keep a last resort from being tried."""
    is_last_resort: ClassVar[bool] = False
    """It is tried only if nothing else was found."""

    case: Case
    wasted_core_seconds: float = 0
    """On the scale of `Scarcity`."""
    run_share: float = 0
    """Of the runs that were lost to it. It is 1 for what keeps a job from completing."""
    suggested_cores: int | None = None
    suggested_gpus: int | None = None
    suggested_memory_bytes: int | None = None
    suggested_disk_bytes: int | None = None
    suggested_retry_memory_bytes: int | None = None
    """For the few runs that outgrow `suggested_memory_bytes`."""

    @classmethod
    def find(cls, case: Case) -> Self | None:
        return None

    def words(self) -> Words:
        """Give the evidence, and what to do."""
        return None

    def evidence(self) -> Words:
        """Give the evidence alone, for a finding that another request can mend."""
        return None

    def is_mended_by(self, request: Request) -> bool:
        return False

    @property
    def mending(self) -> Words:
        """What the batch has asked for since, if that puts an end to it."""
        request = self.case.context.history.new_request
        return request if request and self.is_mended_by(request) else None

    @property
    def unmended(self) -> "Finding":
        return self

    @property
    def saving(self) -> Saving:
        return Saving(self.wasted_core_seconds, "core")

    @property
    def weight(self) -> float:
        """How much it matters, on the scale of `Scarcity`. Every view ranks by this."""
        if not self.run_share:
            return self.wasted_core_seconds
        case = self.case
        at_stake = max(case.allocated_core_seconds(case.total), QUICK_FAILURE_SECONDS * case.total.runs * case.cores)
        return max(self.wasted_core_seconds, self.run_share * at_stake)

    @property
    def submit_lines(self) -> list[str]:
        if self.suggested_memory_bytes and self.suggested_retry_memory_bytes:
            version = self.case.context.history.version
            return retry_lines(self.suggested_memory_bytes, self.suggested_retry_memory_bytes, version)
        counts = {"cpus": self.suggested_cores, "gpus": self.suggested_gpus}
        sizes = {"memory": self.suggested_memory_bytes, "disk": self.suggested_disk_bytes}
        return [
            *(f"request_{name} = {count}" for name, count in counts.items() if count),
            *(f"request_{name} = {submit_size(size_bytes)}" for name, size_bytes in sizes.items() if size_bytes),
        ]


class Mended(Finding):
    """Takes the place of a finding about a request that its owner has changed since."""

    name, is_fault = "mended", False
    earlier: Finding

    @property
    def unmended(self) -> Finding:
        return self.earlier

    def words(self) -> Words:
        return [self.earlier.evidence(), "That has been mended:", self.earlier.mending]


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Put what keeps a job from completing first, and the rest by weight."""
    return sorted(
        findings, key=lambda found: (found.run_share == 1 and bool(found.case.job), found.weight), reverse=True
    )


def suggestions(findings: Iterable[Finding]) -> dict[str, int | None]:
    """Return the sizes that the findings suggest together."""
    return {name: next(filter(None, (getattr(finding, name) for finding in findings)), None) for name in SUGGESTIONS}


def _busy(efficiency: float, count: float, noun: str, when: str = "") -> str:
    if count == 1:
        return f"The {noun} was {efficiency:.0%} busy{when}"
    used = efficiency * count
    return f"Of {count:g} {noun}s, {used:.{2 if used < 1 else 1}f} were busy{when or ' on average'} ({efficiency:.0%})"
