"""What a diagnosis needs to know: what alike runs were allocated and used, and how scarce each resource is."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from operator import add
from typing import NamedTuple

from msgspec import Struct, structs

from condormeter.model.facts import Cause, Job, Outcome, Run
from condormeter.model.units import GIB, ratio
from condormeter.text import counted

OUT_OF_RESOURCES_CODE = 34
CLOCK_ERROR_SECONDS = 2
"""HTCondor cuts user and system CPU to whole seconds, and both ends of a run."""
GPU_ERROR = 0.02
MEMORY_STEPS_BYTES = [GIB * 2**power for power in range(11)]
_RETRY_STEPS = 2
_NEGLIGIBLE_SHARE = 0.1
BatchName = tuple[str | None, str | None]
"""An owner, and a name for a batch."""
WELL_USED, WELL_USED_GPU = 0.7, 0.5
_MEMORY_SLACK = 2
"""Memory is what a job ties up most only once it has this many times the share that goes with its cores."""


class Kind(NamedTuple):
    """A batch's jobs of one type and size. Without a batch name, the executable and the memory request must do."""

    owner: str | None
    batch: str | None
    job_type: str | None
    cores: float
    gpus: float
    executable: str | None = None
    memory_step: int = 0

    @property
    def is_named(self) -> bool:
        return bool(self.batch or self.job_type or self.executable)

    @property
    def with_more_memory(self) -> list["Kind"]:
        """Where its jobs may have gone after they ran out of memory."""
        steps = () if self.batch or self.job_type else range(1, _RETRY_STEPS + 1)
        return [self._replace(memory_step=self.memory_step + step) for step in steps]


class Ending(StrEnum):
    """Ways for a run to end, as far as they call for different advice."""

    COMPLETED = "completed"
    RUNNING = "running"
    EVICTED = "evicted"
    FAILED = "failed"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_DISK = "out_of_disk"
    TRANSFER_FAILED = "transfer_failed"
    HELD = "held"
    REMOVED = "removed"
    BAD_HOST = "bad_host"
    OUTGREW_SIZE = "outgrew_size"
    OTHER = "other"


ENDINGS_BY_CAUSE = {
    Cause.OUT_OF_MEMORY: Ending.OUT_OF_MEMORY,
    Cause.OUT_OF_DISK: Ending.OUT_OF_DISK,
    Cause.BAD_HOST: Ending.BAD_HOST,
    Cause.OUTGREW_SIZE: Ending.OUTGREW_SIZE,
    **dict.fromkeys((Cause.MISSED_START_TIME, Cause.CHECKPOINT_FAILED), Ending.HELD),
    **dict.fromkeys((Cause.INPUT_TRANSFER, Cause.OUTPUT_TRANSFER), Ending.TRANSFER_FAILED),
    **dict.fromkeys((Cause.EXIT_CODE, Cause.SIGNAL), Ending.FAILED),
    **dict.fromkeys((Cause.PREEMPTED, Cause.VACATED, Cause.NODE_FAULT, Cause.LOST_CONTACT), Ending.EVICTED),
    **dict.fromkeys((Cause.TIME_LIMIT, Cause.CANNOT_START, Cause.JOB_POLICY, Cause.SITE_POLICY), Ending.HELD),
}


ENDINGS_BY_OUTCOME = {
    Outcome.COMPLETED: Ending.COMPLETED,
    Outcome.RUNNING: Ending.RUNNING,
    Outcome.HELD: Ending.HELD,
    Outcome.REMOVED: Ending.REMOVED,
}
"""For the other causes."""


class Totals(Struct, gc=False):
    """Sums, and from `needed_cores` on, peaks. What is unknown adds nothing, so each ratio has its own denominator.

    ledger/rollups/subjects.py says what a run adds to each.
    """

    runs: float = 0
    measured_runs: float = 0
    timed_runs: float = 0
    incomplete_runs: float = 0
    """Their records do not tell execution from transfer."""
    sized_runs: float = 0
    ended_measured_runs: int = 0
    """Unlike those above, it counts a run wholly in the period of its end."""
    wall_seconds: float = 0
    slot_seconds: float = 0
    """The wall time, with any input transfer that an event log leaves out of it."""
    transfer_seconds: float = 0
    measured_core_seconds: float = 0
    executing_core_seconds: float = 0
    cpu_seconds: float = 0
    idle_core_seconds: float = 0
    spare_core_seconds: float = 0
    """The part of it in runs that are no badput, and did not use their cores well."""
    badput_seconds: float = 0
    node_fault_seconds: float = 0
    """With a second more for each such run, so that those which never executed count."""
    quiet_seconds: float = 0
    measured_gpu_seconds: float = 0
    used_gpu_seconds: float = 0
    memory_byte_seconds: float = 0
    measured_memory_byte_seconds: float = 0
    idle_memory_byte_seconds: float = 0
    freed_memory_byte_seconds: float = 0
    """What the site's policy has taken off the requests of runs that it did not cost their slot."""
    cut_off_runs: float = 0
    """Runs that may have been killed for their memory, although their cause does not say so."""
    stalled_runs: float = 0
    stalled_seconds: float = 0
    needed_cores: int = 0
    needed_gpus: int = 0
    memory_bytes: int = 0
    requested_memory_bytes: int = 0
    allocated_memory_bytes: int = 0
    disk_bytes: int = 0
    requested_disk_bytes: int = 0
    requested_cores: float = 0
    gpu_memory_bytes: int = 0
    peak_used_cores: float = 0
    is_parallel: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        own, others = structs.astuple(self), structs.astuple(other)
        sums = map(add, own[:_FIRST_PEAK], others[:_FIRST_PEAK])
        return Totals(*sums, *map(max, own[_FIRST_PEAK:], others[_FIRST_PEAK:]))

    @property
    def run_seconds(self) -> float:
        """For how long an average run executed."""
        return ratio(self.slot_seconds - self.transfer_seconds, self.timed_runs) or 0

    @property
    def mean_peak_bytes(self) -> float:
        return ratio(self.measured_memory_byte_seconds - self.idle_memory_byte_seconds, self.wall_seconds) or 0

    @property
    def is_incomplete(self) -> bool:
        return self.incomplete_runs > _NEGLIGIBLE_SHARE * self.runs

    @property
    def cpu_efficiency(self) -> float | None:
        """While executing, as is `gpu_efficiency`."""
        return None if self.is_incomplete else _steady(ratio(self.cpu_seconds, self.executing_core_seconds))

    @property
    def gpu_efficiency(self) -> float | None:
        executing_share = 1 - (ratio(self.transfer_seconds, self.slot_seconds) or 0)
        executing_gpu_seconds = self.measured_gpu_seconds * executing_share
        return None if self.is_incomplete else _steady(ratio(self.used_gpu_seconds, executing_gpu_seconds))


_FIRST_PEAK = Totals.__struct_fields__.index("needed_cores")


class Allocation(NamedTuple):
    """Runs on slots of one size."""

    cores: float
    gpus: float
    totals: Totals


class Profile(Struct):
    """The runs of one job, or of the jobs of one batch that ask for the same cores and GPUs."""

    cores: float
    gpus: float
    by_ending: dict[Ending, Totals] = {}
    examples: dict[Ending, Run | Job] = {}
    """The latest run of each ending, where it is at hand."""

    @classmethod
    def joined(cls, cores: float, gpus: float, parts: Iterable["Profile"], runs: Sequence[Run]) -> "Profile":
        """Make one profile of runs that may have had other sizes than this."""
        profile = cls(cores, gpus, {}, {ending_of(run): run for run in runs})
        for part in parts:
            for ending, totals in part.by_ending.items():
                if part.cores and part.cores != cores:
                    # Their share of other cores says nothing of these. What they needed still counts.
                    totals.cpu_seconds = totals.executing_core_seconds = totals.measured_core_seconds = 0
                    totals.requested_cores = totals.quiet_seconds = 0
                if part.gpus != gpus:
                    totals.measured_gpu_seconds = totals.used_gpu_seconds = 0
                profile.by_ending[ending] = profile.only(ending) + totals
        return profile

    @property
    def size(self) -> str:
        return counted(self.cores, "core") + (f" and {counted(self.gpus, 'GPU')}" if self.gpus else "")

    @property
    def total(self) -> Totals:
        return self.only(*self.by_ending)

    def only(self, *endings: Ending) -> Totals:
        found = [self.by_ending[ending] for ending in endings if ending in self.by_ending]
        return sum(found[1:], found[0]) if found else Totals()


def ending_of(run: Run) -> Ending:
    return (run.cause and ENDINGS_BY_CAUSE.get(run.cause)) or ENDINGS_BY_OUTCOME.get(run.outcome, Ending.OTHER)


def _steady(share: float | None) -> float | None:
    """Drop the last digits, which depend on the order of a sum's parts and must not decide a verdict."""
    return share and round(share, 9)


class Scarcity(Struct, frozen=True):
    """How many cores a GPU stands for, and how much memory a core does."""

    cores_per_gpu: float = 32
    bytes_per_core: float = 2 * GIB

    @classmethod
    def of(cls, cores: float, gpus: float, memory_bytes: float) -> "Scarcity":
        """Weigh by what a pool has, or has had in use. Bounds keep a pool's one GPU from outweighing all else."""
        usual = cls()
        return cls(
            min(100, max(10, ratio(cores, gpus) or usual.cores_per_gpu)),
            min(8 * GIB, max(2 * GIB, ratio(memory_bytes, cores) or usual.bytes_per_core)),
        )

    def allocated_core_seconds(self, allocation: Allocation) -> float:
        """Return the time of the scarcest thing allocated, counted in cores."""
        cores, gpus, totals = allocation
        return max(
            max(cores, gpus * self.cores_per_gpu) * totals.wall_seconds,
            totals.memory_byte_seconds / self.bytes_per_core,
        )

    def wasted_core_seconds(self, allocation: Allocation) -> float:
        """Return the idle part of that time. A GPU or memory that is well used, or was not measured, has none."""
        cores, gpus, totals = allocation
        allocated, core_seconds = self.allocated_core_seconds(allocation), cores * totals.wall_seconds
        if gpus:
            idle_share = ratio(totals.measured_gpu_seconds - totals.used_gpu_seconds, gpus * totals.wall_seconds) or 0
        elif allocated > _MEMORY_SLACK * core_seconds:
            idle_memory = totals.idle_memory_byte_seconds / self.bytes_per_core
            idle_share = min(idle_memory, allocated - core_seconds + totals.idle_core_seconds) / allocated
        else:
            return totals.idle_core_seconds
        return idle_share * allocated if idle_share > 1 - (WELL_USED_GPU if gpus else WELL_USED) else 0

    def savable_core_seconds(self, allocation: Allocation) -> float:
        """Return all of the badput, and the idle time of the other runs that were not well used."""
        totals, allocated = allocation.totals, self.allocated_core_seconds(allocation)
        lost_share = ratio(totals.badput_seconds, totals.wall_seconds) or 0
        if allocation.gpus or allocated > _MEMORY_SLACK * allocation.cores * totals.wall_seconds:
            return lost_share * allocated + (1 - lost_share) * self.wasted_core_seconds(allocation)
        return lost_share * allocated + totals.spare_core_seconds

    def memory_share_bytes(self, cores: float, gpus: float) -> float:
        """Return the memory that goes with so many cores or GPUs. It would lie idle without the job too."""
        return max(cores, gpus * self.cores_per_gpu) * self.bytes_per_core
