"""What sizes would have done to a batch's runs, had each been learnt from what ended before its job's submission."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from condormeter.model.facts import Cause
from condormeter.model.sizing.batches import PastRun, Sizes
from condormeter.model.sizing.method import MOST_RUNS, saved_byte_seconds

_RELEARNING_SHARE = 0.1
"""To learn anew for each job would take time that grows with the square."""


class SizedTry(NamedTuple):
    run: PastRun
    memory_bytes: int
    has_outgrown: bool

    @property
    def saved_byte_seconds(self) -> float:
        run = self.run
        return saved_byte_seconds(
            run.seconds, run.batch.memory_bytes, self.memory_bytes, has_outgrown=self.has_outgrown
        )


def sized_tries(
    runs: list[PastRun], learn: Callable[[list[PastRun]], Sizes], silent_seconds: float
) -> Iterator[SizedTry]:
    """Yield the runs that would have had a size. They come in order of their ends."""
    by_job: defaultdict[object, list[PastRun]] = defaultdict(list)
    for run in runs:
        by_job[run.job].append(run)
    sizes, learnt_count = Sizes(), 0
    for own in sorted(by_job.values(), key=lambda own: own[0].ready_time):
        count = bisect_right(runs, min(own[0].ready_time, own[0].end_time - 1), key=attrgetter("end_time"))
        if count - learnt_count > _RELEARNING_SHARE * min(learnt_count, MOST_RUNS):
            sizes, learnt_count = learn(runs[max(0, count - MOST_RUNS) : count]), count
        disk = sizes.disk if sizes.requested_disk_bytes == own[0].requested_disk_bytes else None
        if not (sizes.memory or disk) or own[0].ready_time - runs[count - 1].end_time > silent_seconds:
            continue
        memory_bytes = sizes.memory.size_bytes if sizes.memory else own[0].batch.memory_bytes
        # The tries that a real policy has cost are left out, and so are runs whose peak is unknown.
        for run in (run for run in own if run.cause != Cause.OUTGREW_SIZE):
            lacks_memory = sizes.memory and (run.cause == Cause.OUT_OF_MEMORY or (run.memory_bytes or 0) > memory_bytes)
            lacks_disk = disk and (run.cause == Cause.OUT_OF_DISK or (run.disk_bytes or 0) > disk.size_bytes)
            if lacks_memory or lacks_disk:
                yield SizedTry(run, memory_bytes, has_outgrown=True)
                break
            if run.memory_bytes:
                yield SizedTry(run, memory_bytes, has_outgrown=False)
