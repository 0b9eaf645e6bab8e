"""What alike runs held and used. It is all that a diagnosis needs to know of them.

The ledger keeps the same figures as sums; see ledger/sums/definitions.py. A test holds the two together.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from math import ceil
from operator import add

from msgspec import Struct, structs

from condormeter.model.diagnosis.sizing import CLOCK_ERROR_SECONDS, GPU_ERROR
from condormeter.model.facts import Basis, Cause, Job, Outcome, Run
from condormeter.text import counted

OUT_OF_RESOURCES_CODE = 34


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
    OTHER = "other"


ENDINGS_BY_CAUSE = {
    Cause.OUT_OF_MEMORY: Ending.OUT_OF_MEMORY,
    Cause.OUT_OF_DISK: Ending.OUT_OF_DISK,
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


class Figures(Struct, gc=False):
    """Sums, and from `needed_cores` on, peaks. What is unknown adds nothing, so each ratio has its own denominator."""

    measured_runs: int = 0
    runs: float = 0
    wall_seconds: float = 0
    slot_seconds: float = 0
    """The wall time, with any input transfer that an event log leaves out of it."""
    transfer_seconds: float = 0
    measured_core_seconds: float = 0
    executing_core_seconds: float = 0
    cpu_seconds: float = 0
    idle_core_seconds: float = 0
    measured_gpu_seconds: float = 0
    used_gpu_seconds: float = 0
    memory_byte_seconds: float = 0
    measured_memory_byte_seconds: float = 0
    idle_memory_byte_seconds: float = 0
    cut_off_runs: float = 0
    """Runs that may have been killed for their memory, although their cause does not say so."""
    needed_cores: int = 0
    needed_gpus: int = 0
    memory_bytes: int = 0
    requested_memory_bytes: int = 0
    allocated_memory_bytes: int = 0
    disk_bytes: int = 0
    requested_disk_bytes: int = 0
    requested_cores: float = 0
    gpu_memory_bytes: int = 0

    @classmethod
    def total(cls, parts: Sequence["Figures"]) -> "Figures":
        columns = list(zip(*map(structs.astuple, parts), strict=True))
        return cls(*map(sum, columns[:_FIRST_PEAK]), *map(max, columns[_FIRST_PEAK:]))

    def __add__(self, other: "Figures") -> "Figures":
        own, others = structs.astuple(self), structs.astuple(other)
        sums = map(add, own[:_FIRST_PEAK], others[:_FIRST_PEAK])
        return Figures(*sums, *map(max, own[_FIRST_PEAK:], others[_FIRST_PEAK:]))


_FIRST_PEAK = Figures.__struct_fields__.index("needed_cores")


def figures_of(run: Run) -> Figures:
    wall_seconds, held_bytes = run.wall_seconds or 0, run.allocated_memory_bytes or 0
    transfer_seconds = (run.input_seconds or 0) + (run.output_seconds or 0)
    figures = Figures(
        runs=run.attempts,
        wall_seconds=wall_seconds,
        slot_seconds=max(wall_seconds, transfer_seconds + (run.executing_seconds or 0)),
        transfer_seconds=transfer_seconds,
        memory_byte_seconds=wall_seconds * held_bytes,
        memory_bytes=run.memory_bytes or 0,
        requested_memory_bytes=run.requested_memory_bytes or 0,
        # A derived run has the last run's size, which may have been raised since.
        allocated_memory_bytes=0 if run.basis == Basis.DERIVED else held_bytes,
        cut_off_runs=int(is_killed(run) or (run.cause == Cause.UNKNOWN and run.reason_code == OUT_OF_RESOURCES_CODE)),
        requested_cores=run.requested_cores or 0,
        gpu_memory_bytes=run.gpu_memory_bytes or 0,
        disk_bytes=run.disk_bytes or 0,
        requested_disk_bytes=run.requested_disk_bytes or 0,
    )
    if run.measured_core_seconds and run.cpu_seconds is not None and run.cores:
        figures.measured_runs, figures.measured_core_seconds = run.attempts, run.measured_core_seconds
        figures.cpu_seconds, figures.idle_core_seconds = (
            run.cpu_seconds,
            max(0, run.measured_core_seconds - run.cpu_seconds),
        )
        figures.executing_core_seconds = run.executing_core_seconds or run.measured_core_seconds
        seconds = figures.executing_core_seconds / run.cores
        figures.needed_cores = max(1, ceil((run.cpu_seconds - CLOCK_ERROR_SECONDS) / (seconds + CLOCK_ERROR_SECONDS)))
    if run.gpus and run.gpu_usage is not None:
        figures.measured_gpu_seconds, figures.used_gpu_seconds = wall_seconds * run.gpus, wall_seconds * run.gpu_usage
        # The average may take in the transfers, during which no GPU is busy.
        stretch = wall_seconds / run.executing_seconds if run.executing_seconds else 1
        figures.needed_gpus = max(1, ceil(run.gpu_usage * stretch - GPU_ERROR))
    if run.memory_bytes:
        figures.measured_memory_byte_seconds = figures.memory_byte_seconds
        figures.idle_memory_byte_seconds = wall_seconds * max(0, held_bytes - run.memory_bytes)
    return figures


def is_killed(record: Run | Job) -> bool:
    """The kernel kills with signal 9 when memory runs out, and a shell makes exit code 137 of that."""
    return record.exit_signal == 9 or record.exit_code == 137


def ending_of(run: Run) -> Ending:
    return (run.cause and ENDINGS_BY_CAUSE.get(run.cause)) or ENDINGS_BY_OUTCOME.get(run.outcome, Ending.OTHER)


class Profile(Struct):
    """The runs of one job, or of the jobs of one batch that ask for the same cores and GPUs."""

    cores: float
    gpus: float
    by_ending: dict[Ending, Figures] = {}
    examples: dict[Ending, Run] = {}
    """The latest run of each ending, where it is at hand."""

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Profile":
        """The runs are in order of time, and the last has the size that counts."""
        last = next((run for run in reversed(runs) if run.cores), Run())
        profile, by_ending = cls(last.cores or 0, last.gpus or 0), defaultdict(list)
        for run in runs:
            ending, figures = ending_of(run), figures_of(run)
            if run.cores and run.cores != last.cores:
                # Its share of other cores says nothing of these. What it needed still counts.
                figures.cpu_seconds = figures.executing_core_seconds = figures.measured_core_seconds = 0
                figures.requested_cores = 0
            if (run.gpus or 0) != profile.gpus:
                figures.measured_gpu_seconds = figures.used_gpu_seconds = 0
            by_ending[ending].append(figures)
            profile.examples[ending] = run
        profile.by_ending = {ending: Figures.total(parts) for ending, parts in by_ending.items()}
        return profile

    @property
    def size(self) -> str:
        return counted(self.cores, "core") + (f" and {counted(self.gpus, 'GPU')}" if self.gpus else "")

    def only(self, *endings: Ending) -> Figures:
        found = [self.by_ending[each] for each in endings if each in self.by_ending]
        return sum(found[1:], found[0]) if found else Figures()

    @property
    def total(self) -> Figures:
        return self.only(*self.by_ending)


def profiles_by_size(runs: Sequence[Run]) -> list[Profile]:
    """One for each number of cores and GPUs. A run of unknown size goes with the most frequent one."""
    sizes = Counter((run.cores, run.gpus or 0) for run in runs if run.cores is not None)
    usual, by_size = max(sizes, key=sizes.__getitem__, default=None), defaultdict(list)
    for run in runs:
        by_size[usual if run.cores is None else (run.cores, run.gpus or 0)].append(run)
    return list(map(Profile.of, by_size.values()))
