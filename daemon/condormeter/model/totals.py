"""Totals of a queue, and of a pool's slots."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from condormeter.model.evidence import STATUS_NAMES
from condormeter.model.live import LiveRun

Account = tuple[str | None, str | None]
"""An owner and a group."""


class WaitingJobs(Struct, frozen=True):
    """Jobs that hold no slot and are alike."""

    owner: str | None
    group: str | None
    status: int
    jobs: int
    cores: float


class QueueTotals(Struct):
    running_jobs: int = 0
    running_cores: float = 0
    suspended_jobs: int = 0
    suspended_cores: float = 0
    idle_jobs: int = 0
    idle_cores: float = 0
    held_jobs: int = 0
    held_cores: float = 0
    completed_jobs: int = 0
    completed_cores: float = 0
    removed_jobs: int = 0
    removed_cores: float = 0
    running_gpus: float = 0
    measured_cpu_seconds: float = 0
    measured_core_seconds: float = 0
    recent_used_cores: float = 0
    recent_measured_cores: float = 0
    low_efficiency_jobs: int = 0
    stalled_jobs: int = 0
    overuse_jobs: int = 0


def queue_totals(running: Iterable[LiveRun], waiting: Iterable[WaitingJobs]) -> defaultdict[Account, QueueTotals]:
    accounts: defaultdict[Account, QueueTotals] = defaultdict(QueueTotals)
    for live in running:
        if live.state == "stopping":
            continue
        totals, cores = accounts[live.owner, live.group], live.cores or 0
        if live.state == "suspended":
            totals.suspended_jobs += 1
            totals.suspended_cores += cores
            continue
        totals.running_jobs += 1
        totals.running_cores += cores
        totals.running_gpus += live.gpus or 0
        if (sample := live.sample) is not None and sample.active_seconds and cores:
            totals.measured_cpu_seconds += sample.cpu_seconds
            totals.measured_core_seconds += sample.active_seconds * cores
            if live.previous_sample is not None and (used := live.recent_used_cores) is not None:
                totals.recent_used_cores += used
                totals.recent_measured_cores += cores
    for alike in waiting:
        totals, status = accounts[alike.owner, alike.group], STATUS_NAMES[alike.status]
        for name, amount in ((f"{status}_jobs", alike.jobs), (f"{status}_cores", alike.cores)):
            setattr(totals, name, getattr(totals, name) + amount)
    return accounts


class Slot(Struct):
    name: str
    machine: str
    state: str
    is_partitionable: bool
    is_draining: bool
    cores: float
    memory_bytes: float
    gpus: float


class Capacity(Struct):
    machines: int = 0
    total_cores: float = 0
    claimed_cores: float = 0
    free_cores: float = 0
    draining_cores: float = 0
    stranded_cores: float = 0
    total_memory_bytes: float = 0
    claimed_memory_bytes: float = 0
    free_memory_bytes: float = 0
    draining_memory_bytes: float = 0
    total_gpus: float = 0
    claimed_gpus: float = 0
    free_gpus: float = 0
    draining_gpus: float = 0


def pool_capacity(slots: Iterable[Slot], usable_memory_bytes: float) -> Capacity:
    """A partitionable slot advertises only what its dynamic slots have left, so plain sums count everything once."""
    unique = {slot.name: slot for slot in slots}.values()
    capacity = Capacity(machines=len({slot.machine for slot in unique}))
    for slot in unique:
        if slot.state in ("Claimed", "Preempting", "Matched") and not slot.is_partitionable:
            shares = ["total", "claimed"]
        elif slot.is_draining or slot.state == "Drained":
            shares = ["total", "draining"]
        else:
            shares = ["total"] if slot.state == "Owner" else ["total", "free"]
        for share in shares:
            for resource in ("cores", "memory_bytes", "gpus"):
                name = f"{share}_{resource}"
                setattr(capacity, name, getattr(capacity, name) + getattr(slot, resource))
        if "free" in shares and slot.is_partitionable and slot.memory_bytes < usable_memory_bytes:
            capacity.stranded_cores += slot.cores
    return capacity
