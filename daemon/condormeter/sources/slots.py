"""Read a slot's ad."""

import classad2

from condormeter.model.planning.slots import Slot
from condormeter.model.units import MIB
from condormeter.sources.ad_values import amount, read_values

SLOT_ATTRIBUTES = [
    "Name",
    "Machine",
    "State",
    "PartitionableSlot",
    "BackfillSlot",
    "Draining",
    "Offline",
    "Cpus",
    "Memory",
    "GPUs",
    "TotalSlotCpus",
    "TotalSlotMemory",
    "TotalSlotGPUs",
]
_SLOT_KEYS = frozenset(name.lower() for name in SLOT_ATTRIBUTES)
_RESOURCES = {"cores": ("cpus", 1), "memory_bytes": ("memory", MIB), "gpus": ("gpus", 1)}


def read_slot(ad: classad2.ClassAd) -> Slot | None:
    values = read_values(ad, _SLOT_KEYS)
    get = values.get
    if not get("name"):
        return None
    left, whole = (
        {name: (amount(get(prefix + key)) or 0) * unit for name, (key, unit) in _RESOURCES.items()}
        for prefix in ("", "totalslot")
    )
    slot = Slot(
        name=str(get("name")),
        machine=str(get("machine")),
        state=str(get("state")),
        is_partitionable=get("partitionableslot") is True,
        is_draining=get("draining") is True,
        cores=left["cores"],
        memory_bytes=left["memory_bytes"],
        gpus=left["gpus"],
        is_offline=get("offline") is True,
        is_backfill=get("backfillslot") is True,
    )
    has_totals = all(f"totalslot{key}" in values for key, _ in _RESOURCES.values() if key in values)
    # A backfill slot also takes off what the primary slots use, so the difference is not its own.
    if slot.is_partitionable and not slot.is_backfill and has_totals:
        slot.carved = {name: max(0, whole[name] - left[name]) for name in _RESOURCES}
    return slot
