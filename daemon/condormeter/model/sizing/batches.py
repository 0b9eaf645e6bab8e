"""What a batch's runs say of its needs. A size is learnt for one owner, name and request."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from condormeter.model.diagnosis.profile import Scarcity
from condormeter.model.facts import Cause
from condormeter.model.runs.sized import NEAR_THE_LIMIT
from condormeter.model.sizing.method import GROWTH, LEAST_RUNS, MOST_RUNS, Peak, Size, best_size


class SizedBatch(NamedTuple):
    owner: str
    batch: str | None
    executable: str | None
    """It stands for the name, where there is none."""
    cores: float
    gpus: float
    memory_bytes: int
    is_dag: bool
    """DAGMan names each submission after the file and its own cluster. Then `batch` lacks that number."""


class PastRun(NamedTuple):
    batch: SizedBatch
    job: tuple[str | None, int, int]
    group: str | None
    ready_time: int
    start_time: int
    end_time: int
    cause: str | None
    may_be_cut_off: bool
    """It was killed as the kernel does when memory runs out."""
    allocated_memory_bytes: int
    memory_bytes: int | None
    requested_disk_bytes: int | None
    disk_bytes: int | None

    @property
    def seconds(self) -> int:
        return self.end_time - self.start_time


class Sizes(NamedTuple):
    memory: Size | None = None
    disk: Size | None = None
    requested_disk_bytes: int | None = None
    """The one for which `disk` was learnt."""


def by_batch(runs: Iterable[PastRun]) -> dict[SizedBatch, list[PastRun]]:
    found = defaultdict(list)
    for run in runs:
        found[run.batch].append(run)
    return found


def learn(runs: list[PastRun], scarcity: Scarcity, *, sizes_disk: bool) -> Sizes:
    """Return a batch's sizes. Its runs are in order of their ends."""
    batch, runs = runs[0].batch, runs[-MOST_RUNS:]
    if sum(run.cause is None and bool(run.memory_bytes) for run in runs) < LEAST_RUNS:
        return Sizes()
    share_bytes = scarcity.memory_share_bytes(batch.cores, batch.gpus)
    memory = best_size(peaks_of(runs, "memory"), batch.memory_bytes, share_bytes)
    ((disk_bytes, _),) = Counter(run.requested_disk_bytes for run in runs).most_common(1)
    if not sizes_disk or not disk_bytes:
        return Sizes(memory)
    alike = [run for run in runs if run.requested_disk_bytes == disk_bytes]
    return Sizes(
        memory, best_size(peaks_of(alike, "disk"), disk_bytes, max(share_bytes, batch.memory_bytes)), disk_bytes
    )


def peaks_of(runs: list[PastRun], resource: str) -> list[Peak]:
    """Return a peak for each job. Only a run that has completed shows it, and any other gives a lower bound."""
    found: dict[object, Peak] = {}
    is_memory, stopped = resource == "memory", Cause(f"out_of_{resource}")
    peaks = [(run.memory_bytes if is_memory else run.disk_bytes) or 0 for run in runs]
    most_bytes = max((peak for run, peak in zip(runs, peaks, strict=True) if run.cause is None), default=0)
    for run, peak in zip(runs, peaks, strict=True):
        is_at_limit = is_memory and peak >= NEAR_THE_LIMIT * run.allocated_memory_bytes
        if run.cause == stopped or (run.may_be_cut_off and is_at_limit):
            found[run.job] = Peak(inf, run.seconds)
        elif run.cause == Cause.OUTGREW_SIZE and is_memory:  # The second try will tell more.
            found[run.job] = Peak(max(peak, GROWTH * run.allocated_memory_bytes), run.seconds)
        elif peak and (run.cause is None or peak > most_bytes):
            found[run.job] = Peak(peak, run.seconds)
    return list(found.values())
