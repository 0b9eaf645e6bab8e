"""What a pool has: its capacity from its slots, and its kinds of machines, as recorded or as a user writes them."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from operator import add
from typing import Annotated

from msgspec import Struct, structs

from condormeter.errors import ParameterError
from condormeter.model.declaration import Fact, Metric
from condormeter.model.units import MIB

_STATES = {
    "total": "Present",
    "claimed": "Claimed or matched",
    "free": "Unclaimed, and neither draining, hibernating nor kept for the machine's owner",
    "draining": "Unclaimed on a draining node",
    "offline": "On a hibernating node",
    "reserved": "Kept for the machine's owner",
}
_RESOURCES = ("cores", "memory_bytes", "gpus")
_DYNAMIC_NUMBER = re.compile(r"_\d+$")
MOST_MACHINES, _MOST_CORES = 100_000, 100_000
_SPEC = re.compile(r"(\d{1,9}) ?[x×*] ?(\d{1,9})(?::(\d{1,9}(?:\.\d+)?)?(?::(\d{1,4}))?)?", re.ASCII)  # noqa: RUF001


class Slot(Struct):
    name: str
    machine: str
    state: str
    is_partitionable: bool
    is_draining: bool
    cores: float
    memory_bytes: float
    gpus: float
    is_offline: bool = False
    is_backfill: bool = False
    """It offers a second time what the machine's primary slots already count."""
    carved: dict[str, float] | None = None
    """What a partitionable slot says that its dynamic slots hold, by resource."""


def _in_state(state: str, resource: str) -> Fact:
    unit, noun = {"cores": ("cores", "Cores"), "gpus": ("GPUs", "GPUs")}.get(resource, ("bytes", "Memory"))
    metric = Metric(f"slot_{resource}", f"{noun} of the pool's slots", "state", "" if state == "total" else state)
    return Fact(unit, _STATES[state], metric=metric)


_STRANDED = "Free cores on nodes with less than `condor.usable_memory_mib` left"


class Capacity(Struct):
    machines: Annotated[int, Fact("machines", "Execute nodes", metric=Metric("machines"))] = 0
    total_cores: Annotated[float, _in_state("total", "cores")] = 0
    claimed_cores: Annotated[float, _in_state("claimed", "cores")] = 0
    free_cores: Annotated[float, _in_state("free", "cores")] = 0
    draining_cores: Annotated[float, _in_state("draining", "cores")] = 0
    stranded_cores: Annotated[float, Fact("cores", _STRANDED, metric=Metric("stranded_cores"))] = 0
    total_memory_bytes: Annotated[float, _in_state("total", "memory_bytes")] = 0
    claimed_memory_bytes: Annotated[float, _in_state("claimed", "memory_bytes")] = 0
    free_memory_bytes: Annotated[float, _in_state("free", "memory_bytes")] = 0
    draining_memory_bytes: Annotated[float, _in_state("draining", "memory_bytes")] = 0
    total_gpus: Annotated[float, _in_state("total", "gpus")] = 0
    claimed_gpus: Annotated[float, _in_state("claimed", "gpus")] = 0
    free_gpus: Annotated[float, _in_state("free", "gpus")] = 0
    draining_gpus: Annotated[float, _in_state("draining", "gpus")] = 0
    offline_cores: Annotated[float, _in_state("offline", "cores")] = 0
    offline_memory_bytes: Annotated[float, _in_state("offline", "memory_bytes")] = 0
    offline_gpus: Annotated[float, _in_state("offline", "gpus")] = 0
    reserved_cores: Annotated[float, _in_state("reserved", "cores")] = 0
    reserved_memory_bytes: Annotated[float, _in_state("reserved", "memory_bytes")] = 0
    reserved_gpus: Annotated[float, _in_state("reserved", "gpus")] = 0


def pool_capacity(slots: Iterable[Slot], usable_memory_bytes: float) -> Capacity:
    unique = list(_each_once(slots))
    capacity = Capacity(machines=len({slot.machine for slot in unique}))
    for slot in _with_backfill_claims(unique):
        share = _share(slot)
        for resource in _RESOURCES:
            for name in (f"{state}_{resource}" for state in ("total", share)):
                setattr(capacity, name, getattr(capacity, name) + getattr(slot, resource))
        if share == "free" and slot.is_partitionable and slot.memory_bytes < usable_memory_bytes:
            capacity.stranded_cores += slot.cores
    return capacity


def _each_once(slots: Iterable[Slot]) -> Iterator[Slot]:
    """Yield slots that add up to their machines. A partitionable one advertises only what is left.

    Its dynamic slots' ads reach the collector at other moments, so its own account of them comes first.
    """
    by_name = {slot.name: slot for slot in slots}
    for slot in by_name.values():
        own_name, at, startd = slot.name.partition("@")
        parent = by_name.get(_DYNAMIC_NUMBER.sub("", own_name) + at + startd)
        if slot.carved:
            yield slot
            yield structs.replace(slot, state="Claimed", is_partitionable=False, **slot.carved)
        elif not (parent and parent.carved):
            yield slot


def _with_backfill_claims(slots: Collection[Slot]) -> Iterator[Slot]:
    """Yield the primary slots. What backfill jobs have claimed of a free one comes as a claimed slot of its own."""
    lent: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for slot in slots:
        if slot.is_backfill and _share(slot) == "claimed":
            lent[slot.machine].update({name: getattr(slot, name) for name in _RESOURCES})
    for slot in (slot for slot in slots if not slot.is_backfill):
        if slot.machine not in lent or _share(slot) != "free":
            yield slot
            continue
        taken = {name: min(getattr(slot, name), lent[slot.machine][name]) for name in _RESOURCES}
        lent[slot.machine].subtract(taken)
        yield structs.replace(slot, state="Claimed", is_partitionable=False, **taken)
        yield structs.replace(slot, **{name: getattr(slot, name) - taken[name] for name in _RESOURCES})


def _share(slot: Slot) -> str:
    if slot.is_offline:
        return "offline"
    if slot.state in ("Claimed", "Preempting", "Matched") and not slot.is_partitionable:
        return "claimed"
    if slot.is_draining or slot.state == "Drained":
        return "draining"
    return "reserved" if slot.state == "Owner" else "free"


class Machines(Struct, frozen=True):
    count: int
    cores: int
    memory_mib: int | None = None
    """None for as much as jobs ask for."""
    gpus: int = 0

    @classmethod
    def parse(cls, text: str, option: str) -> "Machines":
        if not (found := _SPEC.fullmatch(text.strip().lower())):
            raise ParameterError(option, "write COUNTxCORES[:MEMORY_GIB[:GPUS]], as in 10x64:256 or 2x32:512:4", text)
        memory_mib = round(float(found[3]) * 1024) if found[3] else None
        machines = cls(int(found[1]), int(found[2]), memory_mib, int(found[4] or 0))
        if not (1 <= machines.count <= MOST_MACHINES and 1 <= machines.cores <= _MOST_CORES and memory_mib != 0):
            raise ParameterError(option, f"give 1 to {MOST_MACHINES:,} machines and cores, and some memory", text)
        return machines

    def __str__(self) -> str:
        memory = "" if self.memory_mib is None else f"{round(self.memory_mib / 1024, 1):.10g}"
        return f"{self.count}x{self.cores}:{memory}:{self.gpus or ''}".rstrip(":")

    def fits(self, cores: int, memory_mib: int, gpus: int) -> bool:
        return cores <= self.cores and gpus <= self.gpus and memory_mib <= (self.memory_mib or memory_mib)


def machines_of(slots: Iterable[Slot]) -> list[Machines]:
    """Add up each machine's slots, and count the machines that are alike."""
    totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * 3)
    for slot in _each_once(slot for slot in slots if not slot.is_backfill):
        totals[slot.machine] = list(map(add, totals[slot.machine], (slot.cores, slot.memory_bytes / MIB, slot.gpus)))
    sizes = Counter(tuple(map(round, total)) for total in totals.values() if 1 <= total[0] <= _MOST_CORES)
    return [
        Machines(count, cores, memory_mib or None, gpus) for (cores, memory_mib, gpus), count in sorted(sizes.items())
    ]


SIZE_STEPS_CORES = (1, 4, 8, 32)
SIZE_LABELS = {
    1: "1 core",
    2: "2 to 4 cores",
    3: "5 to 8 cores",
    4: "9 to 32 cores",
    5: "33 or more cores",
    0: "with GPUs",
}
"""By 1 + the number of steps that a job's cores exceed, and 0 for a job with GPUs."""


def size_class(cores: float | None, gpus: float | None) -> int:
    return 0 if gpus else 1 + bisect_left(SIZE_STEPS_CORES, cores or 1)
